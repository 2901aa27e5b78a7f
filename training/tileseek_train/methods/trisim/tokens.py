"""A cache of the frozen backbone's tokens, so that a training step runs only the refiner layers."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from tileseek_train.datasets.pairs import Example, read_pixels
from tileseek_train.models.dual_encoder import DualEncoder
from tileseek_train.models.padding import get_attention_mask
from tileseek_train.runtime.cache import StepCache
from tileseek_train.runtime.device import DeviceConfig

_STORAGE_DTYPE = np.dtype("<f2")
_IMAGE_BATCH_SIZE = 32
_TEXT_BATCH_SIZE = 128


class TokenCache:
    def __init__(self, model: DualEncoder, weights_hash: str, device_config: DeviceConfig) -> None:
        self._model, self._device_config = model, device_config
        cache_key_fields = [
            weights_hash,
            model.spec.backbone,
            model.spec.mean,
            model.spec.std,
            device_config.precision,
        ]
        self._image_cache = StepCache("image-tokens", cache_key_fields)
        self._text_cache = StepCache("text-tokens", cache_key_fields)

    def populate_cache(self, examples: list[Example]) -> None:
        images = [example for example in examples if example.digest not in self._image_cache]
        texts = self._text_cache.find_missing_keys(
            caption for example in examples for caption in example.captions
        )
        with torch.no_grad(), self._device_config.autocast():
            self._image_cache.populate("Caching image tokens", images, self._encode_images, _IMAGE_BATCH_SIZE)
            self._text_cache.populate(
                "Caching text tokens", sorted(texts, key=len), self._encode_texts, _TEXT_BATCH_SIZE
            )

    def get_image_tokens(self, examples: Iterable[Example]) -> Tensor:
        """Return (B, N, D) fp16 tokens."""
        return self._decode_and_pad([self._image_cache[example.digest] for example in examples])

    def get_text_tokens(self, captions: Iterable[str]) -> Tensor:
        """Return (B, L, D) fp16 tokens, zero at padding."""
        return self._decode_and_pad([self._text_cache[caption] for caption in captions])

    def _decode_and_pad(self, blobs: Sequence[bytes]) -> Tensor:
        max_length = max(map(len, blobs))
        joined = bytearray().join(blob.ljust(max_length, b"\0") for blob in blobs)
        return torch.from_numpy(np.frombuffer(joined, _STORAGE_DTYPE)).view(
            len(blobs), -1, self._model.dimension
        )

    def _encode_images(self, examples: Sequence[Example]) -> dict[str, bytes]:
        pixels = torch.from_numpy(read_pixels(examples, self._model.image_size))
        tokens = self._model.encode_image_tokens(pixels.to(self._device_config.device))
        return {
            example.digest: _serialize_tokens(image_tokens)
            for example, image_tokens in zip(examples, tokens, strict=True)
        }

    def _encode_texts(self, captions: Sequence[str]) -> dict[str, bytes]:
        ids = self._model.tokenize(captions).to(self._device_config.device)
        entries = zip(captions, self._model.encode_text_tokens(ids), get_attention_mask(ids), strict=True)
        return {
            caption: _serialize_tokens(tokens[attention_mask]) for caption, tokens, attention_mask in entries
        }


def _serialize_tokens(tokens: Tensor) -> bytes:
    return tokens.half().cpu().numpy().astype(_STORAGE_DTYPE).tobytes()
