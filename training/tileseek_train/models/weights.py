"""Resolution of a MODEL argument to a weights file. Presets and runs are resolved without importing torch."""

import logging
from dataclasses import dataclass
from pathlib import Path

from tileseek.encoders.bundle import is_bundle
from tileseek.errors import InvalidRequestError, ModelError, ModelUnavailableError
from tileseek.files import path_exists

_log = logging.getLogger(__name__)

DEFAULT_MODEL = "remoteclip"
FALLBACK_MODEL = "clip"

SPEC_FILE = "model.json"
WEIGHTS_FILE = "model.safetensors"
TRAINING_DIGESTS_FILE = "trained-on.txt"


@dataclass(frozen=True)
class Preset:
    architecture: str
    repository: str
    file: str


# OpenAI's weights need QuickGELU, as does GeoRSCLIP, which is fine-tuned from them. RemoteCLIP's authors use GELU.
PRESETS = {
    "clip": Preset(
        "ViT-B-32-quickgelu", "timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors"
    ),
    "remoteclip": Preset("ViT-B-32", "chendelong/RemoteCLIP", "RemoteCLIP-ViT-B-32.pt"),
    "georsclip": Preset("ViT-B-32-quickgelu", "Zilun/GeoRSCLIP", "ckpt/RS5M_ViT-B-32.pt"),
}


@dataclass(frozen=True)
class Weights:
    name: str
    file: Path
    architecture: str | None = None
    """The open_clip architecture name; None for a run, whose `model.json` specifies it."""
    tag: str | None = None


def is_run_directory(directory: Path) -> bool:
    return path_exists(directory / SPEC_FILE) and path_exists(directory / WEIGHTS_FILE)


def read_training_digests(directory: Path) -> set[str]:
    """Return the digests of the training images of the run in `directory` and of the runs that it started from."""
    path = directory / TRAINING_DIGESTS_FILE
    return set(path.read_text(encoding="ascii").split()) if path.is_file() else set()


def needs_open_clip(model: str) -> bool:
    """Return whether `resolve_weights(model)` imports open_clip, and therefore torch."""
    return "/" in model and not path_exists(Path(model))


def resolve_weights(model: str) -> Weights:
    """Resolve a preset, a run directory, `architecture/tag` or `architecture/FILE`, downloading if necessary."""
    if preset := PRESETS.get(model):
        return Weights(model, _download_preset(model, preset), preset.architecture)
    if needs_open_clip(model):
        return _resolve_open_clip_weights(model)
    if is_run_directory(directory := Path(model)):
        return Weights(directory.resolve().name, directory / WEIGHTS_FILE)
    raise _create_unknown_model_error(model)


def resolve_default_weights() -> Weights:
    """Resolve `DEFAULT_MODEL`, or `FALLBACK_MODEL` with a warning if the download fails."""
    try:
        return resolve_weights(DEFAULT_MODEL)
    except ModelUnavailableError as error:
        _log.warning(
            "%s\nUsing %s instead, which was not trained on overhead imagery and has lower recall on it.",
            error,
            FALLBACK_MODEL,
        )
        return resolve_weights(FALLBACK_MODEL)


def resolve_initial_weights(model: str | None) -> Weights:
    """Resolve the weights that training starts from. None selects the default model."""
    if model is not None and is_bundle(Path(model)):
        raise InvalidRequestError(f"{model} is a bundle, which cannot be trained; use its source model.")
    return resolve_default_weights() if model is None else resolve_weights(model)


def _download_preset(model: str, preset: Preset) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(preset.repository, preset.file), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(preset.repository, preset.file))
    except Exception as error:  # huggingface_hub raises its HTTP library's errors as well as its own.
        raise _create_unavailable_error(model, f"{preset.repository}/{preset.file}", error) from error


def _resolve_open_clip_weights(model: str) -> Weights:
    import open_clip

    architecture, _, tag = model.partition("/")
    if architecture not in open_clip.list_models():
        raise _create_unknown_model_error(model)
    if pretrained_config := open_clip.get_pretrained_cfg(architecture, tag):
        try:
            return Weights(model, Path(open_clip.download_pretrained(pretrained_config)), architecture, tag)
        except Exception as error:
            raise _create_unavailable_error(
                model, pretrained_config.get("hf_hub") or pretrained_config["url"], error
            ) from error
    if (file := Path(tag)).is_file():
        return Weights(f"{architecture}/{file.name}", file, architecture)
    tags = ", ".join(open_clip.list_pretrained_tags_by_model(architecture)) or "none"
    raise ModelError(f"{tag!r} is neither a file nor one of open_clip's tags for {architecture} ({tags}).")


def _create_unavailable_error(model: str, location: str, error: BaseException) -> ModelUnavailableError:
    reason = str(error.__cause__ or error).strip().splitlines() or [type(error).__name__]
    return ModelUnavailableError(f"Cannot download the weights of {model} ({location}): {reason[0]}")


def _create_unknown_model_error(model: str) -> ModelError:
    return ModelError(
        f"{model!r} is not a model. Use a preset ({', '.join(PRESETS)}), an open_clip architecture/tag, "
        f"a training run directory (with {WEIGHTS_FILE}) or a bundle."
    )
