"""The base class of methods that fine-tune the backbone of both towers."""

from collections.abc import Sequence

import numpy as np
import torch

from tileseek.imagery.whole_image import read_image
from tileseek_train.datasets.augment import Augmentation
from tileseek_train.datasets.sampling import Sample
from tileseek_train.methods.base import Method, TensorDict, add_method_layers
from tileseek_train.methods.settings import TrainingSettings
from tileseek_train.models.dual_encoder import DualEncoder


class FullFineTuningSettings(TrainingSettings):
    augmentation: Augmentation = Augmentation()


class FullFineTuning[SettingsType: FullFineTuningSettings](Method[SettingsType]):
    def __init__(self, model: DualEncoder, weights_hash: str, settings: SettingsType) -> None:
        super().__init__(add_method_layers(model), weights_hash, settings)

    def load_batch(self, samples: Sequence[Sample], epoch: int) -> TensorDict:
        return {
            "pixels": self.load_pixels(samples),
            "ids": self.model.tokenize(sample.caption for sample in samples),
        }

    def load_pixels(self, samples: Sequence[Sample]) -> torch.Tensor:
        augment, size = self.settings.augmentation, self.model.image_size
        return torch.from_numpy(
            np.stack([augment(read_image(sample.example.file, size), sample.rng) for sample in samples])
        )

    def encode_batch(self, batch: TensorDict) -> TensorDict:
        images, patches = self.model.encode_images(batch["pixels"])
        texts, words = self.model.encode_texts(batch["ids"])
        return {"images": images, "patches": patches, "texts": texts, "words": words}
