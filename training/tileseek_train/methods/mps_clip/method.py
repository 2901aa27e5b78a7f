"""MPS-CLIP's settings, batches and losses."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from tileseek.imagery.whole_image import read_image
from tileseek_train.datasets.augment import Augmentation
from tileseek_train.datasets.pairs import Example
from tileseek_train.datasets.sampling import Sample
from tileseek_train.methods.base import Method, StepContext, TensorDict, add_method_layers
from tileseek_train.methods.losses import compute_cross_entropies, compute_hinges, compute_perspective_scores
from tileseek_train.methods.mps_clip.keywords import KeywordSettings
from tileseek_train.methods.mps_clip.regions import RegionProposer, RegionSettings
from tileseek_train.methods.settings import Betas, NonNegative, Positive, Schedule, TrainingSettings
from tileseek_train.models.adapted import AdaptedEncoder
from tileseek_train.models.dual_encoder import DualEncoder
from tileseek_train.models.layers import l2_normalize
from tileseek_train.models.spec import AdapterSpec
from tileseek_train.runtime.device import DeviceConfig

LOSS_TERMS = ("contrastive", "perspective_contrastive", "triplet", "perspective_triplet")
"""L₁ to L₄."""


class MpsClipSettings(TrainingSettings):
    max_default_batch_size: ClassVar[int] = 128

    learning_rate: Positive = 1e-3
    weight_decay: NonNegative = 0.04
    betas: Betas = (0.9, 0.98)
    schedule: Schedule = "linear"
    max_warmup_steps: int | None = Field(None, ge=0)
    augmentation: Augmentation = Augmentation()

    adapters: AdapterSpec = AdapterSpec()
    keywords: KeywordSettings = KeywordSettings()
    regions: RegionSettings = RegionSettings()
    region_share: float = Field(0.5, ge=0, le=0.5)
    """The fraction of samples whose heads take regions. The others take the whole image, as at inference."""
    max_regions: int = Field(2, ge=1)
    region_gradient: bool = False

    temperature: Positive = 0.07
    margin: NonNegative = 0.2
    learn_loss_weights: bool = True
    perspective_contrastive: NonNegative = 1
    perspective_triplet: NonNegative = 1
    base_only_epochs: int = Field(0, ge=0)


def compute_multi_positive_loss(logits: Tensor, image_indices: Tensor) -> Tensor:
    """L₁: cross-entropy whose targets are uniform over the rows that have the same image."""
    same_image = image_indices[:, None] == image_indices
    targets = same_image / same_image.sum(dim=1, keepdim=True)
    return -(targets * (logits.log_softmax(dim=1) + logits.log_softmax(dim=0))).sum() / (2 * len(logits))


def compute_weighted_triplet_loss(scores: Tensor, margin: float) -> Tensor:
    """Tri(Z): half the sum of φ(h) = (1 − e^(−h))² h over the hinges of both directions."""
    hinges = compute_hinges(scores, margin)
    return (torch.expm1(-hinges).square() * hinges).sum() / 2


class MpsClip(Method[MpsClipSettings]):
    settings_class = MpsClipSettings
    model: AdaptedEncoder

    def __init__(self, model: DualEncoder, weights_hash: str, settings: MpsClipSettings) -> None:
        super().__init__(add_method_layers(model, adapters=settings.adapters), weights_hash, settings)
        self.model.clip.requires_grad_(False)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.temperature)))
        self.log_variances = nn.Parameter(
            torch.zeros(len(LOSS_TERMS)), requires_grad=settings.learn_loss_weights
        )

    def prepare_data(self, examples: list[Example], device_config: DeviceConfig) -> None:
        settings = self.settings
        self.regions = RegionProposer(
            self.model, self.weights_hash, settings.keywords, settings.regions, device_config
        )
        if settings.region_share and self._should_train_heads(settings.epochs - 1):
            self.regions.populate_cache(examples)

    def load_batch(self, samples: Sequence[Sample], epoch: int) -> TensorDict:
        settings, images, regions, region_sample_indices = self.settings, [], [], []
        for sample_index, sample in enumerate(samples):
            pixels = read_image(sample.example.file, self.model.image_size)
            images.append(settings.augmentation(pixels, sample.rng))
            if self._should_train_heads(epoch) and sample.rng.random() < settings.region_share:
                words = self.regions.keywords.get_keywords(sample.caption)
                for index in sample.rng.permutation(len(words))[: settings.max_regions]:
                    region = self.regions.extract_region(pixels, sample.example, words[index])
                    regions.append(settings.augmentation(region, sample.rng))
                    region_sample_indices.append(sample_index)
        return {
            "pixels": torch.from_numpy(np.stack(images + regions)),
            "region_sample_indices": torch.tensor(region_sample_indices, dtype=torch.int64),
            "ids": self.model.tokenize(sample.caption for sample in samples),
            "image_indices": torch.tensor([sample.image_index for sample in samples]),
        }

    def encode_batch(self, batch: TensorDict) -> TensorDict:
        batch_size, region_sample_indices = len(batch["ids"]), batch["region_sample_indices"]
        images = head_inputs = self.model.encode_images(batch["pixels"][:batch_size]).global_vectors
        if len(region_sample_indices):
            with torch.set_grad_enabled(self.settings.region_gradient):
                regions = self.model.encode_images(batch["pixels"][batch_size:]).global_vectors
            head_inputs = images.index_fill(0, region_sample_indices, 0).index_add(
                0, region_sample_indices, regions
            )
        texts = self.model.encode_texts(batch["ids"]).global_vectors
        encoded = {"images": images, "texts": texts, "image_indices": batch["image_indices"]}
        if self.model.heads:
            encoded["perspectives"] = self.model.compute_perspectives(l2_normalize(head_inputs))
        return encoded

    def compute_losses(self, encoded: TensorDict, step: StepContext) -> TensorDict:
        settings, scores = self.settings, encoded["images"] @ encoded["texts"].T
        terms = {
            "contrastive": compute_multi_positive_loss(
                scores / self.log_temperature.exp(), encoded["image_indices"]
            ),
            "triplet": compute_weighted_triplet_loss(scores, settings.margin),
        }
        if self._should_train_heads(step.epoch):
            local = compute_perspective_scores(encoded["perspectives"], encoded["texts"])
            terms["perspective_contrastive"] = (
                compute_cross_entropies(self.model.clip.logit_scale.exp() * local).mean() / 2
            )
            terms["perspective_triplet"] = compute_weighted_triplet_loss(local, settings.margin)
        weights = (1, settings.perspective_contrastive, 1, settings.perspective_triplet)
        parts = [
            (weight * terms[name] * (-log_variance).exp() + log_variance) / 2
            if settings.learn_loss_weights
            else weight * terms[name]
            for name, weight, log_variance in zip(LOSS_TERMS, weights, self.log_variances, strict=True)
            if weight and name in terms
        ]
        return {"loss": torch.stack(parts).sum(), **terms}

    def _should_train_heads(self, epoch: int) -> bool:
        return bool(self.model.heads) and epoch >= self.settings.base_only_epochs
