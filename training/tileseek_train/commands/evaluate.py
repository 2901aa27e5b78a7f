"""`tileseek evaluate`. Evaluating a bundle does not import torch."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tileseek.captions.records import SPLIT_NAMES
from tileseek.encoders.bundle import Bundle, is_bundle
from tileseek.encoders.encoder import Encoder
from tileseek.errors import InvalidRequestError
from tileseek.extras import require_extra
from tileseek.hardware import Device
from tileseek_train.datasets.pairs import CaptionDataset
from tileseek_train.evaluation.recall import RECALL_K_VALUES, Recalls
from tileseek_train.evaluation.scoring import Scorer
from tileseek_train.models.weights import read_training_digests, resolve_weights

_log = logging.getLogger(__name__)


def evaluate_model(
    model: str,
    caption_file: Path,
    image_directory: Path,
    split: str = "test",
    alphas: Sequence[float] = (),
    *,
    device: Device = "auto",
    skip_missing: bool = False,
) -> dict[float, Recalls]:
    """Return the recalls for each of `alphas` (default: the model's α). `split` is train, val, test or `all`."""
    split = split.lower()
    if split != "all" and split not in SPLIT_NAMES:
        raise InvalidRequestError(f"{split!r} is not a split; use train, val, test or all.")
    if not all(0 <= alpha <= 1 for alpha in alphas):
        raise InvalidRequestError(f"--alpha must be from 0 to 1; got {list(alphas)}.")
    dataset = CaptionDataset(caption_file, image_directory, skip_missing=skip_missing)
    examples = dataset.get_all_examples() if split == "all" else dataset.get_split(SPLIT_NAMES[split])
    scorer, model_alpha = _load_scorer(model, device)

    caption_count = sum(len(example.captions) for example in examples)
    _log.info("Scoring %d images and %d captions (split: %s)", len(examples), caption_count, split)
    if len(examples) <= max(RECALL_K_VALUES):
        _log.warning(
            "With only %d images, text-to-image R@%d is 100%% for any model.",
            len(examples),
            max(RECALL_K_VALUES),
        )
    training_digests = read_training_digests(Path(model))
    if overlap_count := sum(example.digest in training_digests for example in examples):
        _log.warning("%s was trained on %d of these %d images.", model, overlap_count, len(examples))
    return scorer.compute_recalls(examples, alphas or [model_alpha])


def _load_scorer(model: str, device: Device) -> tuple[Scorer, float]:
    """Return a scorer for `model`, and the model's α."""
    if is_bundle(Path(model)):
        encoder = Encoder(Bundle.open(model), device)
        manifest = encoder.manifest
        return Scorer(encoder, manifest.image_size, manifest.local), manifest.alpha

    require_extra("train", "Evaluating anything but a bundle")
    from tileseek_train.evaluation.torch_towers import create_scorer
    from tileseek_train.models.loading import load_model
    from tileseek_train.runtime.device import DeviceConfig

    device_config = DeviceConfig.configure(device, "fp32")
    torch_model = load_model(resolve_weights(model)).to(device_config.device)
    return create_scorer(torch_model, device_config), torch_model.spec.alpha
