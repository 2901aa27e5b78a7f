"""Packing of padded text batches, so that per-token layers skip the padding."""

import torch
from torch import Tensor


def get_attention_mask(ids: Tensor) -> Tensor:
    """Return (B, L) bool: true up to and including the end token, which has the highest id."""
    return torch.arange(ids.shape[1], device=ids.device) <= ids.argmax(dim=1, keepdim=True)


class TextPadding:
    """Converts between (B, L, D) and the (T, D) non-padding tokens. Unless `packed`, both methods are the identity."""

    def __init__(self, ids: Tensor, *, packed: bool) -> None:
        self.attention_mask = get_attention_mask(ids)
        self._packed = packed
        if packed:
            self._token_indices = self.attention_mask.flatten().nonzero()[:, 0]
            self._packed_indices = self.attention_mask.flatten().cumsum(0) - 1

    def pack_tokens(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._token_indices) if self._packed else x

    def unpack_tokens(self, x: Tensor) -> Tensor:
        """Return (B, L, D). Padding positions repeat the text's last token."""
        return (
            x.index_select(0, self._packed_indices).view(*self.attention_mask.shape, -1)
            if self._packed
            else x
        )
