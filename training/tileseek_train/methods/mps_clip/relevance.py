"""Keyword relevance maps from CLIP, at one image tower pass per image for any number of keywords."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tileseek_train.models.dual_encoder import DualEncoder
from tileseek_train.models.layers import l2_normalize

PROMPT = "an aerial photo of {}."


class RelevanceMapper:
    def __init__(self, model: DualEncoder) -> None:
        self._model = model
        self._directions: dict[str, Tensor] = {}

    def compute_maps(self, pixels: Tensor, keywords: Sequence[Sequence[str]]) -> list[Tensor]:
        """Return one (keywords, S, S) tensor with values in [0, 1] for each image in `pixels`, (B, S, S, 3)."""
        self._cache_directions([word for words in keywords for word in words], pixels.device)
        grid, maps = self._model.clip.visual.grid_size, []
        for patches, words in zip(self._compute_patch_vectors(pixels), keywords, strict=True):
            cosines = (torch.stack([self._directions[word] for word in words])[:, None] * patches).sum(dim=-1)
            upsampled = F.interpolate(cosines.view(-1, 1, *grid), pixels.shape[1:3], mode="bicubic")
            upsampled = upsampled[:, 0].float()
            upsampled = upsampled - upsampled.amin(dim=(1, 2), keepdim=True)
            maps.append(upsampled / upsampled.amax(dim=(1, 2), keepdim=True).clamp(min=1e-12))
        return maps

    def _compute_patch_vectors(self, pixels: Tensor) -> Tensor:
        """Return each patch's projected value vector in the last block, as if the class token attended only to it.

        The tower's patch outputs are mixed with the whole image by attention, and do not localize objects.
        """
        model = self._model
        *blocks, last_block = model.clip.visual.transformer.resblocks
        x = last_block.ln_1(model.run_blocks(blocks, model.embed_pixels(pixels))[:, 1:])
        values = F.linear(
            x, last_block.attn.in_proj_weight.chunk(3)[2], last_block.attn.in_proj_bias.chunk(3)[2]
        )
        return l2_normalize(model.project_image(last_block.attn.out_proj(values)))

    def _cache_directions(self, words: list[str], device: torch.device) -> None:
        """Cache each word's direction: the embedding of `PROMPT` with the word, minus that with "something"."""
        if new_words := [word for word in dict.fromkeys(words) if word not in self._directions]:
            ids = self._model.tokenize(PROMPT.format(word) for word in ["something", *new_words])
            vectors = self._model.encode_texts(ids.to(device)).global_vectors
            self._directions.update(zip(new_words, vectors[1:] - vectors[0], strict=True))
