"""TriSim's settings, batches and losses."""

from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tileseek_train.datasets.pairs import Example
from tileseek_train.datasets.sampling import EpochOver, Sample
from tileseek_train.methods.base import Method, StepContext, TensorDict, add_method_layers
from tileseek_train.methods.losses import compute_hinges
from tileseek_train.methods.settings import NonNegative, Positive, TrainingSettings
from tileseek_train.methods.trisim.detector import Detection, Detector, StageSettings, detect_false_negatives
from tileseek_train.methods.trisim.tokens import TokenCache
from tileseek_train.models.dual_encoder import DualEncoder, pool_text
from tileseek_train.models.layers import l2_normalize
from tileseek_train.models.refined import IgdoOutput, RefinedEncoder, compute_saliency
from tileseek_train.models.spec import RefinerSpec
from tileseek_train.runtime.device import DeviceConfig


class TriSimSettings(TrainingSettings):
    max_default_batch_size: ClassVar[int] = 700

    epoch_over: EpochOver = "captions"
    learning_rate: Positive = 2.5e-4
    weight_decay: NonNegative = 0

    refiner: RefinerSpec = RefinerSpec()
    margin: NonNegative = 0.1
    damping: NonNegative = 10
    mask_weight: NonNegative = 0.1
    detector: Detector = "tail"
    false_negatives: Literal["drop", "down-weight"] = "drop"
    stage1: StageSettings = StageSettings(quantile=0.9, outlier_level=0.1, tail_level=0.1)
    stage2: StageSettings = StageSettings(quantile=0.99, outlier_level=0.01, tail_level=0.01)


def compute_triplet_loss(scores: Tensor, pair_weights: Tensor, margin: float, damping: float = 0) -> Tensor:
    """L_tri. `pair_weights`: (B, B), r_ij. A `damping` d maps each image's or caption's sum x to ln(1 + dx) / d."""
    image_hinges, caption_hinges = pair_weights * compute_hinges(scores, margin)
    sums = torch.cat([image_hinges.sum(dim=1), caption_hinges.sum(dim=0)])
    return ((damping * sums).log1p() / damping if damping else sums).mean()


def compute_mask_loss(igdo_output: IgdoOutput, flagged: Tensor) -> Tensor:
    """L_mask: for each flagged (i, j), the distance of i's gains from the mask of tokens salient for i but not j."""
    first, second = flagged.nonzero(as_tuple=True)
    non_salient = compute_saliency(igdo_output.queries, igdo_output.keys.T)[first, :, second] < 0
    errors = igdo_output.gain.index_select(0, first) - (igdo_output.salient[first] & non_salient).float()
    # Both masks repeat a column N times, so their distance over N is the root mean square of that column.
    distances: Tensor = torch.linalg.vector_norm(errors, dim=1) / errors.shape[1] ** 0.5
    return distances.sum() / max(len(first), 1)


class TriSim(Method[TriSimSettings]):
    settings_class = TriSimSettings
    model: RefinedEncoder

    def __init__(self, model: DualEncoder, weights_hash: str, settings: TriSimSettings) -> None:
        super().__init__(add_method_layers(model, refiner=settings.refiner), weights_hash, settings)
        self.model.clip.requires_grad_(False)

    def prepare_data(self, examples: list[Example], device_config: DeviceConfig) -> None:
        self._token_cache = TokenCache(self.model.train(), self.weights_hash, device_config)
        self._token_cache.populate_cache(examples)

    def load_batch(self, samples: Sequence[Sample], epoch: int) -> TensorDict:
        return {
            "image_tokens": self._token_cache.get_image_tokens(sample.example for sample in samples),
            "text_tokens": self._token_cache.get_text_tokens(sample.caption for sample in samples),
            "ids": self.model.tokenize(sample.caption for sample in samples),
            "image_indices": torch.tensor([sample.image_index for sample in samples]),
        }

    def encode_batch(self, batch: TensorDict) -> TensorDict:
        images = self.model.refine_images(batch["image_tokens"].float())
        texts = self.model.refine_texts(batch["text_tokens"].float(), batch["ids"])
        return {
            "images": l2_normalize(images.tokens[:, 0]),
            "texts": pool_text(texts.tokens, batch["ids"]).global_vectors,
            "penultimate_images": l2_normalize(images.penultimate_tokens[:, 0].detach()),
            "penultimate_texts": pool_text(texts.penultimate_tokens.detach(), batch["ids"]).global_vectors,
            "image_indices": batch["image_indices"],
            **(images.igdo_output._asdict() if images.igdo_output else {}),
        }

    def compute_losses(self, encoded: TensorDict, step: StepContext) -> TensorDict:
        settings, scores = self.settings, encoded["images"] @ encoded["texts"].T
        negatives = encoded["image_indices"][:, None] != encoded["image_indices"]
        stage2 = self._detect_false_negatives(encoded["images"], encoded["texts"], negatives, settings.stage2)
        pair_weights = 1 - stage2.discard
        if settings.false_negatives == "drop":
            pair_weights = (step.rng.random(pair_weights.shape) < pair_weights).astype(float)
        weights = negatives * torch.from_numpy(pair_weights).to(scores)
        triplet = compute_triplet_loss(scores, weights, settings.margin, settings.damping)
        losses = {"loss": triplet, "triplet": triplet, "discarded": torch.tensor((1 - pair_weights).sum())}
        if settings.refiner.igdo:
            stage1 = self._detect_false_negatives(
                encoded["penultimate_images"], encoded["penultimate_texts"], negatives, settings.stage1
            )
            flagged = torch.from_numpy(stage1.flagged).to(scores.device)
            mask = compute_mask_loss(IgdoOutput(*(encoded[name] for name in IgdoOutput._fields)), flagged)
            losses |= {"loss": triplet + settings.mask_weight * mask, "mask": mask, "stressed": flagged.sum()}
        return losses

    def _detect_false_negatives(
        self, images: Tensor, texts: Tensor, negatives: Tensor, stage: StageSettings
    ) -> Detection:
        image_vectors, text_vectors = (vectors.detach().cpu().double().numpy() for vectors in (images, texts))
        return detect_false_negatives(
            image_vectors, text_vectors, negatives.cpu().numpy(), stage, self.settings.detector
        )
