"""An adapter that gives a torch model the interface of a bundle's encoder."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tileseek.encoders.encoder import Embeddings
from tileseek_train.evaluation.scoring import Scorer
from tileseek_train.models.dual_encoder import DualEncoder, Features
from tileseek_train.runtime.device import DeviceConfig


class TorchTowers:
    def __init__(self, model: DualEncoder, device_config: DeviceConfig) -> None:
        self._model, self._device_config = model, device_config
        self.tokenizer, self.hubness = model.tokenizer, model.hubness

    def encode_images(self, pixels: NDArray[np.uint8]) -> Embeddings:
        return self._encode_inputs(self._model.encode_images, pixels)

    def encode_tokens(self, ids: NDArray[np.int64]) -> Embeddings:
        return self._encode_inputs(self._model.encode_texts, ids)

    def _encode_inputs(self, encode: Callable[[torch.Tensor], Features], inputs: NDArray[Any]) -> Embeddings:
        with torch.no_grad(), self._device_config.autocast():
            features = encode(torch.from_numpy(inputs).to(self._device_config.device))
        return Embeddings(*(vectors.cpu().numpy() for vectors in features))


def create_scorer(model: DualEncoder, device_config: DeviceConfig) -> Scorer:
    """Put `model` in evaluation mode, and return a scorer for it."""
    return Scorer(TorchTowers(model.eval(), device_config), model.image_size, model.local_kind)
