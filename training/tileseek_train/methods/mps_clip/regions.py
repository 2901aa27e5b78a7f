"""Preprocessing step 2: a mask for each keyword of each training image."""

import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from pydantic import Field

from tileseek.types import Pixels
from tileseek_train.datasets.pairs import Example, read_pixels
from tileseek_train.methods.mps_clip.keywords import KeywordExtractor, KeywordSettings
from tileseek_train.methods.mps_clip.relevance import PROMPT, RelevanceMapper
from tileseek_train.models.dual_encoder import DualEncoder
from tileseek_train.runtime.cache import StepCache
from tileseek_train.runtime.config import StrictModel
from tileseek_train.runtime.device import DeviceConfig

if TYPE_CHECKING:
    from tileseek_train.methods.mps_clip.sam import Segmenter

_IMAGE_BATCH_SIZE = 32


class RegionSettings(StrictModel):
    proposer: Literal["auto", "clip", "sam"] = "auto"
    """`auto` is SAM on a GPU, and CLIP alone on a CPU."""
    sam_model: str = "facebook/sam-vit-base"
    threshold: float = Field(0.5, gt=0, lt=1)
    """The mask threshold on the relevance map, whose values are in [0, 1]."""


class RegionProposer:
    def __init__(
        self,
        model: DualEncoder,
        weights_hash: str,
        keywords: KeywordSettings,
        settings: RegionSettings,
        device_config: DeviceConfig,
    ) -> None:
        self.keywords = KeywordExtractor(keywords)
        # Use the backbone without adapters: it is frozen, so the masks are the same when a run resumes.
        backbone = DualEncoder(model.spec, model.clip).to(device_config.device).eval()
        self._relevance, self._image_size = RelevanceMapper(backbone), model.image_size
        self._settings, self._device_config = settings, device_config
        on_gpu = device_config.device.type == "cuda"
        self._use_sam = settings.proposer == "sam" or (settings.proposer == "auto" and on_gpu)
        cache_key_fields = [
            weights_hash,
            self._image_size,
            PROMPT,
            settings.threshold,
            self._use_sam and settings.sam_model,
        ]
        self._cache = StepCache("regions", cache_key_fields)

    def populate_cache(self, examples: list[Example]) -> None:
        self.keywords.populate_cache(caption for example in examples for caption in example.captions)
        jobs = [
            (example, missing)
            for example in examples
            if (
                missing := [
                    word
                    for word in self.get_example_keywords(example)
                    if _get_cache_key(example, word) not in self._cache
                ]
            )
        ]
        with torch.no_grad(), self._device_config.autocast():
            self._cache.populate(
                "Finding regions", jobs, self._propose_masks, 1 if self._use_sam else _IMAGE_BATCH_SIZE
            )

    def get_example_keywords(self, example: Example) -> list[str]:
        return list(
            dict.fromkeys(
                word for caption in example.captions for word in self.keywords.get_keywords(caption)
            )
        )

    def extract_region(self, pixels: Pixels, example: Example, keyword: str) -> Pixels:
        """Return `pixels` with everything outside the mask of `keyword` set to zero."""
        bits = np.frombuffer(zlib.decompress(self._cache[_get_cache_key(example, keyword)]), np.uint8)
        region: Pixels = pixels * np.unpackbits(bits, count=self._image_size**2).reshape(
            self._image_size, self._image_size, 1
        )
        return region

    def _propose_masks(self, jobs: Sequence[tuple[Example, list[str]]]) -> dict[str, bytes]:
        examples, keywords = zip(*jobs, strict=True)
        pixels = torch.from_numpy(read_pixels(examples, self._image_size)).to(self._device_config.device)
        threshold, results = self._settings.threshold, {}
        for (example, words), image, maps in zip(
            jobs, pixels, self._relevance.compute_maps(pixels, keywords), strict=True
        ):
            masks = (
                self._segmenter.predict_masks(image, maps, threshold) if self._use_sam else maps >= threshold
            )
            for word, mask in zip(words, masks.cpu().numpy(), strict=True):
                results[_get_cache_key(example, word)] = zlib.compress(np.packbits(mask).tobytes())
        return results

    @cached_property
    def _segmenter(self) -> Segmenter:
        from tileseek_train.methods.mps_clip.sam import Segmenter

        return Segmenter(self._settings.sam_model, self._device_config.device)


def _get_cache_key(example: Example, keyword: str) -> str:
    return f"{example.digest} {keyword}"
