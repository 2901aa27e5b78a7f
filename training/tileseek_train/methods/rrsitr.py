"""RRSITR: self-paced fine-tuning for training sets with mismatched pairs. See docs/methods/rrsitr.md."""

import math
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import model_validator
from torch import Tensor

from tileseek_train.methods.base import StepContext, TensorDict
from tileseek_train.methods.full_fine_tuning import FullFineTuning, FullFineTuningSettings
from tileseek_train.methods.losses import compute_cross_entropies, compute_token_scores, create_diagonal_mask
from tileseek_train.methods.settings import NonNegative, Positive

_PUBLISHED_BATCH_SIZE = 100


class RrsitrSettings(FullFineTuningSettings):
    scale: Positive = math.exp(2.996)
    local_scale: Positive | None = None
    clean_below: Positive = 5
    noisy_from: Positive = 18
    scale_thresholds: bool = True
    margin: NonNegative = 0.6
    ambiguous_weight: NonNegative = 0.8
    noisy_weight: NonNegative = 0.9

    local: bool = True
    pacing: Literal["easy-first", "hard-first", "random", "none"] = "easy-first"
    ambiguous_group: bool = True
    triplet: bool = True
    soft_margin: bool = True

    @model_validator(mode="after")
    def _check_threshold_order(self) -> Self:
        if self.clean_below > self.noisy_from:
            raise ValueError("clean_below must not exceed noisy_from")
        return self

    def get_thresholds(self, batch_size: int) -> tuple[float, float]:
        """Return γ₁ and γ₂, scaled like the loss at chance level: ln B per cross-entropy."""
        factor = 1.0
        if self.scale_thresholds:
            factor = math.log(batch_size) / math.log(_PUBLISHED_BATCH_SIZE) * (1 if self.local else 0.5)
        noisy_from = self.noisy_from if self.ambiguous_group else self.clean_below
        return factor * self.clean_below, factor * noisy_from


class PairGroups(NamedTuple):
    loss: Tensor
    """ℓ, (B,)."""
    threshold: Tensor
    """(B,): γ₁ for a clean pair, and γ₂ for any other."""
    clean: Tensor
    noisy: Tensor


def group_pairs(scores: Tensor, local_scores: Tensor | None, settings: RrsitrSettings) -> PairGroups:
    loss = compute_cross_entropies(settings.scale * scores)
    if local_scores is not None:
        loss = loss + compute_cross_entropies((settings.local_scale or settings.scale) * local_scores)
    clean_threshold, noisy_threshold = settings.get_thresholds(len(scores))
    return PairGroups(
        loss,
        torch.where(loss < clean_threshold, clean_threshold, noisy_threshold),
        loss < clean_threshold,
        loss >= noisy_threshold,
    )


def compute_self_paced_loss(loss: Tensor, threshold: Tensor, pacing: str, rng: np.random.Generator) -> Tensor:
    """f(ℓ, γ) = wℓ − (2γ/π)(w arccos w − √(1−w²)), which w = cos(πℓ/2γ) minimizes."""
    weight = torch.cos(math.pi / 2 * (loss.detach() / threshold).clamp(0, 1))
    if pacing == "hard-first":
        weight = 1 - weight
    elif pacing == "random":
        weight = torch.from_numpy(rng.random(len(loss))).to(loss)
    return weight * loss - 2 * threshold / math.pi * (weight * weight.acos() - (1 - weight.square()).sqrt())


def compute_hard_triplet_loss(scores: Tensor, margin: float, *, soft: bool) -> Tensor:
    """T_i, against the batch's hardest caption and hardest image: (B,)."""
    negatives = scores.masked_fill(create_diagonal_mask(scores), -math.inf)
    gaps = torch.stack([negatives.amax(dim=1), negatives.amax(dim=0)]) - scores.diagonal()
    return ((margin * (1 + gaps.relu()) if soft else margin) + gaps).relu().sum(dim=0)


def compute_rrsitr_losses(
    scores: Tensor, local_scores: Tensor | None, settings: RrsitrSettings, rng: np.random.Generator
) -> TensorDict:
    loss, threshold, clean, noisy = group_pairs(scores, local_scores, settings)
    terms = loss
    if settings.pacing != "none":
        self_paced_loss = compute_self_paced_loss(loss, threshold, settings.pacing, rng)
        terms = self_paced_loss * torch.where(clean, 1, settings.ambiguous_weight) * ~noisy
    if settings.triplet:
        hinges = compute_hard_triplet_loss(scores, settings.margin, soft=settings.soft_margin)
        terms = terms + settings.noisy_weight * hinges * noisy
    return {
        "loss": terms.mean(),
        "contrastive": loss.mean(),
        "clean_share": clean.float().mean(),
        "noisy_share": noisy.float().mean(),
    }


class Rrsitr(FullFineTuning[RrsitrSettings]):
    settings_class = RrsitrSettings

    def compute_losses(self, encoded: TensorDict, step: StepContext) -> TensorDict:
        local = compute_token_scores(encoded["patches"], encoded["words"]) if self.settings.local else None
        return compute_rrsitr_losses(encoded["images"] @ encoded["texts"].T, local, self.settings, step.rng)
