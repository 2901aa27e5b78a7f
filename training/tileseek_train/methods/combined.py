"""The default method: multi-positive contrastive fine-tuning that tolerates noise. See docs/methods/combined.md."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from tileseek_train.datasets.pairs import Example
from tileseek_train.datasets.sampling import Sample
from tileseek_train.evaluation.torch_towers import create_scorer
from tileseek_train.methods.base import StepContext, TensorDict
from tileseek_train.methods.caption_filter import filter_mismatched_captions
from tileseek_train.methods.full_fine_tuning import FullFineTuning, FullFineTuningSettings
from tileseek_train.methods.settings import Betas, Fraction, NonNegative, Positive
from tileseek_train.models.dual_encoder import DualEncoder
from tileseek_train.runtime.device import DeviceConfig

_MASKED_LOGIT = -1e4
_EM_ITERATIONS = 30


class CombinedSettings(FullFineTuningSettings):
    epoch_over: Literal["images"] = "images"
    learning_rate: Positive = 6e-5
    betas: Betas = (0.9, 0.98)
    alphas: tuple[Fraction, ...] = Field((1.0,), min_length=1)
    hubness: NonNegative = 35

    captions: int = Field(5, ge=1)
    scale: Positive = 50
    most_mismatched: Annotated[Fraction, Field(lt=1)] = 0.8
    sift: bool = True
    frozen_share: Annotated[Fraction, Field(lt=1)] = 0.25
    lowest_rate: Annotated[Fraction, Field(gt=0)] = 0.14
    patch_share: Annotated[Fraction, Field(gt=0)] = 0.5
    whole_epochs: int = Field(1, ge=0)
    word_share: Annotated[Fraction, Field(gt=0)] = 0.9
    start_share: Annotated[Fraction, Field(lt=1)] = 0.15


def drop_words(caption: str, keep_probability: float, rng: np.random.Generator) -> str:
    """Keep each word with `keep_probability`. Return `caption` unchanged if no word would remain."""
    return " ".join(word for word in caption.split() if rng.random() < keep_probability) or caption


def compute_pair_losses(logits: Tensor, positive: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return three tensors with one entry per true element of `positive`, which is (B, T) like `logits`.

    They are the text-to-image cross-entropy against the images without that text, the image-to-text cross-entropy
    against the texts that the image does not have, and the number of candidate images in the first.
    """
    images, texts = positive.nonzero(as_tuple=True)
    positive_logits, negatives = logits[images, texts], logits.masked_fill(positive, _MASKED_LOGIT)
    return (
        F.softplus(negatives.logsumexp(dim=0)[texts] - positive_logits),
        F.softplus(negatives.logsumexp(dim=1)[images] - positive_logits),
        (~positive).sum(dim=0)[texts] + 1,
    )


def estimate_match_probability(likelihood_ratios: Tensor, max_mismatch_fraction: float) -> Tensor:
    """Return each pair's posterior probability of being correct, if a fraction ε of all pairs is random.

    EM estimates ε, up to `max_mismatch_fraction`. `likelihood_ratios` is the model's probability of each pair
    divided by its probability under a uniform choice.
    """
    mismatch_fraction = likelihood_ratios.new_tensor(max_mismatch_fraction / 2)
    likelihood_ratios = likelihood_ratios.clamp(min=1e-20)
    for _ in range(_EM_ITERATIONS):
        match_weights = (1 - mismatch_fraction) * likelihood_ratios
        match_probability = match_weights / (match_weights + mismatch_fraction)
        mismatch_fraction = (1 - match_probability.mean()).clamp(max=max_mismatch_fraction)
    return match_probability


class Combined(FullFineTuning[CombinedSettings]):
    settings_class = CombinedSettings

    def __init__(self, model: DualEncoder, weights_hash: str, settings: CombinedSettings) -> None:
        super().__init__(model, weights_hash, settings)
        clip = self.model.clip
        self._relative_depths: dict[Tensor, float] = {}
        towers = [
            (clip.visual, ("conv1", "class_embedding", "positional_embedding", "ln_pre")),
            (clip, ("token_embedding", "positional_embedding")),
        ]
        for tower, embedding_names in towers:
            blocks = tower.transformer.resblocks
            self._relative_depths |= {
                parameter: 0.0
                for name, parameter in tower.named_parameters()
                if name.startswith(embedding_names)
            }
            for index, block in enumerate(blocks, 1):
                self._relative_depths |= dict.fromkeys(block.parameters(), index / len(blocks))
        for parameter, relative_depth in self._relative_depths.items():
            parameter.requires_grad_(relative_depth > settings.frozen_share or not settings.frozen_share)
        self._initial_weights = {
            parameter: parameter.detach().clone()
            for parameter in clip.parameters()
            if parameter.requires_grad
        }
        self._filtered_examples: list[Example] = []

    def prepare_data(self, examples: list[Example], device_config: DeviceConfig) -> None:
        if self.settings.sift:
            self._filtered_examples = filter_mismatched_captions(
                examples, create_scorer(self.model, device_config), self.settings.most_mismatched
            )

    def get_lr_factor(self, parameter: Tensor) -> float:
        return float(self.settings.lowest_rate ** (1 - self._relative_depths.get(parameter, 1)))

    @contextmanager
    def use_eval_weights(self) -> Iterator[None]:
        trained_weights = {parameter: parameter.data for parameter in self._initial_weights}
        for parameter, initial in self._initial_weights.items():
            parameter.data = parameter.data.lerp(initial.to(parameter.device), self.settings.start_share)
        try:
            yield
        finally:
            for parameter, data in trained_weights.items():
                parameter.data = data

    def load_batch(self, samples: Sequence[Sample], epoch: int) -> TensorDict:
        """`text_indices` (rows of `ids`) and `text_hashes` (0 for padding) are both (B, captions)."""
        settings, pixels, texts = self.settings, self.load_pixels(samples), dict[int, tuple[int, str]]()
        text_indices, text_hashes = np.zeros((2, len(samples), settings.captions), np.int64)
        for index, sample in enumerate(samples):
            example = (
                self._filtered_examples[sample.image_index] if self._filtered_examples else sample.example
            )
            captions_by_hash = {self._hash_caption(caption): caption for caption in example.captions}
            for slot, text_hash in enumerate(
                sample.rng.permutation(list(captions_by_hash))[: settings.captions].tolist()
            ):
                text = drop_words(captions_by_hash[text_hash], settings.word_share, sample.rng)
                text_index, _ = texts.setdefault(text_hash, (len(texts), text))
                text_indices[index, slot], text_hashes[index, slot] = text_index, text_hash
        arrays = {"text_indices": text_indices, "text_hashes": text_hashes}
        if epoch < settings.epochs - settings.whole_epochs:
            patch_count = len(self.model.clip.visual.positional_embedding) - 1
            patch_indices = [
                1 + sample.rng.permutation(patch_count)[: round(settings.patch_share * patch_count)]
                for sample in samples
            ]
            arrays["patch_indices"] = np.pad(patch_indices, ((0, 0), (1, 0)))  # The class token stays first.
        ids = self.model.tokenize(caption for _, caption in texts.values())
        return {"pixels": pixels, "ids": ids} | {
            name: torch.from_numpy(array) for name, array in arrays.items()
        }

    def encode_batch(self, batch: TensorDict) -> TensorDict:
        embedded = self.model.embed_pixels(batch["pixels"])
        if "patch_indices" in batch:
            embedded = embedded.take_along_dim(batch["patch_indices"][..., None], dim=1)
        texts = self.model.encode_texts(batch["ids"]).global_vectors
        return {
            "images": self.model.encode_class_token(embedded),
            "texts": F.embedding(batch["text_indices"], texts),
            "text_hashes": batch["text_hashes"],
        }

    def compute_losses(self, encoded: TensorDict, step: StepContext) -> TensorDict:
        text_hashes = encoded["text_hashes"].flatten()
        unique_hashes, first_indices = (
            torch.from_numpy(array).to(text_hashes)
            for array in np.unique(text_hashes.cpu(), return_index=True)
        )
        texts = encoded["texts"].flatten(0, 1).index_select(0, first_indices[unique_hashes != 0])
        positive = (encoded["text_hashes"][..., None] == unique_hashes[unique_hashes != 0]).any(dim=1)
        text_to_image, image_to_text, candidate_counts = compute_pair_losses(
            self.settings.scale * encoded["images"] @ texts.T, positive
        )
        match_probability = estimate_match_probability(
            candidate_counts * (-text_to_image.detach()).exp(), self.settings.most_mismatched
        )
        return {
            "loss": (match_probability * (text_to_image + image_to_text)).sum() / match_probability.sum() / 2,
            "mismatched_share": 1 - match_probability.mean(),
        }

    def _hash_caption(self, caption: str) -> int:
        """Return a nonzero hash that ignores letter case, whitespace and a final period."""
        ids = np.array(self.model.tokenizer(caption.rstrip(" .")).ids)
        return 1 + int.from_bytes(hashlib.blake2b(ids.tobytes(), digest_size=7).digest())
