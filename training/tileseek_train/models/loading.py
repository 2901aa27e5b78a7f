"""Loading and saving of model weights. Neither executes pickled code."""

import shutil
from pathlib import Path

import open_clip
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tileseek.encoders.hubness import Hubness
from tileseek.errors import ModelError
from tileseek.files import write_atomically
from tileseek_train.models.adapted import AdaptedEncoder
from tileseek_train.models.dual_encoder import DualEncoder
from tileseek_train.models.refined import RefinedEncoder
from tileseek_train.models.spec import ModelSpec
from tileseek_train.models.weights import SPEC_FILE, WEIGHTS_FILE, Weights

_HUBNESS_PREFIX = "hubness."


def read_spec(weights: Weights) -> ModelSpec:
    if weights.architecture is None:
        return ModelSpec.from_file(weights.file.with_name(SPEC_FILE))
    backbone = open_clip.get_model_config(weights.architecture)
    pretrained_config = open_clip.get_pretrained_cfg(weights.architecture, weights.tag) if weights.tag else {}
    # Without this, ViT-B-32 would run OpenAI's weights with the wrong activation.
    if pretrained_config.get("quick_gelu"):
        backbone["quick_gelu"] = True
    return ModelSpec(
        backbone=backbone,
        mean=pretrained_config.get("mean", open_clip.OPENAI_DATASET_MEAN),
        std=pretrained_config.get("std", open_clip.OPENAI_DATASET_STD),
    )


def build_model(spec: ModelSpec, clip: nn.Module | None = None) -> DualEncoder:
    model_class = AdaptedEncoder if spec.adapters else RefinedEncoder if spec.refiner else DualEncoder
    return model_class(spec, clip)


def load_model(weights: Weights) -> DualEncoder:
    model = build_model(read_spec(weights))
    try:
        if weights.architecture is None:
            load_run_weights(model, weights.file)
        else:
            open_clip.load_checkpoint(model.clip, str(weights.file), strict=True, weights_only=True)
    except Exception as error:  # An invalid file raises in torch, pickle, zipfile or safetensors.
        reason = " ".join(str(error).split())[:300]
        raise ModelError(
            f"{weights.file} does not contain the weights of {weights.name}: {reason}"
        ) from error
    return model.eval()


def load_run_weights(model: DualEncoder, file: Path) -> None:
    """Load a run's weights and hubness correction. They share `file`, so they are always replaced together."""
    tensors = load_file(file)
    names = [name for name in tensors if name.startswith(_HUBNESS_PREFIX)]
    arrays = {name.removeprefix(_HUBNESS_PREFIX): tensors.pop(name).numpy() for name in names}
    model.load_state_dict(tensors)
    model.hubness = Hubness.from_arrays(arrays) if arrays else None


def save_model(model: DualEncoder, directory: Path) -> None:
    arrays = model.hubness.to_arrays() if model.hubness else {}
    tensors = model.state_dict() | {
        _HUBNESS_PREFIX + name: torch.from_numpy(array) for name, array in arrays.items()
    }
    with write_atomically(directory / WEIGHTS_FILE) as temporary_path:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, temporary_path)
    with write_atomically(directory / SPEC_FILE) as temporary_path:
        temporary_path.write_text(model.spec.model_dump_json(indent=2))
    # safetensors creates its file with mode 0600.
    shutil.copymode(directory / SPEC_FILE, directory / WEIGHTS_FILE)
