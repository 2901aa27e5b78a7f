"""CLIP's two towers with global and local outputs. Training, evaluation and export share this forward pass."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import open_clip
import torch
from open_clip.transformer import ResidualAttentionBlock, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from tileseek.encoders.bundle import LocalKind
from tileseek.encoders.hubness import Hubness
from tileseek.encoders.tokenizer import Tokenizer, pad_token_ids
from tileseek.errors import ModelError
from tileseek_train.models.layers import QuickGELU, apply_attention, l2_normalize
from tileseek_train.models.padding import TextPadding, get_attention_mask
from tileseek_train.models.spec import ModelSpec
from tileseek_train.models.vocabulary import build_tokenizer_json


class Features(NamedTuple):
    global_vectors: Tensor
    """(B, D), unit length."""
    local_vectors: Tensor
    """(B, L, D), unit length, or zero at padding."""


def pool_image(tokens: Tensor) -> Features:
    """Use the class token as the global vector, and the patch tokens as the local vectors."""
    tokens = l2_normalize(tokens)
    return Features(tokens[:, 0], tokens[:, 1:])


def pool_text(tokens: Tensor, ids: Tensor) -> Features:
    """Use the end token as the global vector, and all non-padding tokens as the local vectors."""
    tokens = l2_normalize(tokens)
    end_indices = ids.argmax(dim=1)[:, None, None].expand(-1, 1, tokens.shape[2])
    return Features(tokens.gather(1, end_indices)[:, 0], tokens * get_attention_mask(ids)[..., None])


class DualEncoder(nn.Module):
    local_kind: LocalKind = "tokens"
    mean: Tensor
    std: Tensor

    def __init__(self, spec: ModelSpec, clip: Any = None) -> None:
        """`clip` is an existing backbone to wrap. Without it, a randomly initialized one is built."""
        super().__init__()
        self.spec = spec
        self.hubness: Hubness | None = None
        self.clip: Any = clip or _build_backbone(spec.backbone)
        self.image_size: int = self.clip.visual.image_size[0]
        self.context_length: int = self.clip.context_length
        self.dimension: int = spec.backbone["embed_dim"]
        self.register_buffer("mean", 255 * torch.tensor(spec.mean), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(spec.std), persistent=False)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(build_tokenizer_json(), self.context_length)

    def tokenize(self, texts: Iterable[str]) -> Tensor:
        return torch.from_numpy(pad_token_ids([self.tokenizer(text).ids for text in texts]))

    def encode_images(self, pixels: Tensor) -> Features:
        """pixels: (B, S, S, 3) uint8."""
        return pool_image(self.encode_image_tokens(pixels))

    def encode_texts(self, ids: Tensor) -> Features:
        """ids: (B, L), zero after each end token."""
        return pool_text(self.encode_text_tokens(ids), ids)

    def encode_image_tokens(self, pixels: Tensor) -> Tensor:
        """Return the backbone's projected tokens, (B, 1 + patches, D), class token first."""
        visual = self.clip.visual
        return self.project_image(self.run_blocks(visual.transformer.resblocks, self.embed_pixels(pixels)))

    def encode_class_token(self, embedded: Tensor) -> Tensor:
        """Return the global vectors for `embed_pixels` output. The last block skips the patch tokens' MLP."""
        blocks = self.clip.visual.transformer.resblocks
        return l2_normalize(self.project_image(self.run_blocks(blocks, embedded, class_only=True)[:, 0]))

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """Return the input of the image tower's first block: (B, 1 + patches, width)."""
        visual = self.clip.visual
        grid, patch = visual.grid_size[0], visual.patch_size[0]
        patches = pixels.reshape(-1, grid, patch, grid, patch * 3).transpose(2, 3).flatten(3).flatten(1, 2)
        # The patch convolution as a linear layer, which is faster and is quantized like the other layers. Pixel
        # normalization is folded into it, except for the subtraction of 128, which keeps inputs exact in low
        # precision.
        weight = (visual.conv1.weight.permute(0, 2, 3, 1) / self.std).flatten(1)
        bias = (weight * (128 - self.mean).repeat(patch * patch)).sum(dim=1)
        x = F.linear(patches.float() - 128, weight, bias)
        x = torch.cat([visual.class_embedding.expand(x.shape[0], 1, -1), x], dim=1)
        embedded: Tensor = visual.ln_pre(x + visual.positional_embedding)
        return embedded

    def project_image(self, x: Tensor) -> Tensor:
        tokens: Tensor = self.clip.visual.ln_post(x) @ self.clip.visual.proj
        return tokens

    def encode_text_tokens(self, ids: Tensor) -> Tensor:
        """Return the backbone's projected tokens, (B, L, D). Attention is causal, so padding affects no other token."""
        clip, padding = self.clip, TextPadding(ids, packed=self.training)
        x = padding.pack_tokens(clip.token_embedding(ids) + clip.positional_embedding[: ids.shape[1]])
        x = self.run_blocks(clip.transformer.resblocks, x, padding)
        return padding.unpack_tokens(clip.ln_final(x) @ clip.text_projection)

    def run_blocks(
        self, blocks: Any, x: Tensor, padding: TextPadding | None = None, *, class_only: bool = False
    ) -> Tensor:
        """Run `blocks` on `x`: with causal attention if `padding` is given (text), or else with full attention."""
        for block_index, block in enumerate(blocks):
            qkv = F.linear(block.ln_1(x), block.attn.in_proj_weight, block.attn.in_proj_bias)
            if padding is None:
                attended = apply_attention(qkv, block.attn.num_heads)
            else:
                attended = padding.pack_tokens(
                    apply_attention(padding.unpack_tokens(qkv), block.attn.num_heads, causal=True)
                )
            if class_only and block is blocks[-1]:
                x, attended = x[:, :1], attended[:, :1]
            x = x + block.ls_1(block.attn.out_proj(attended))
            x = x + self._apply_adapter(block.ls_2(block.mlp(block.ln_2(x))), block_index, padding)
        return x

    def _apply_adapter(self, mlp_output: Tensor, block_index: int, padding: TextPadding | None) -> Tensor:
        return mlp_output


def _build_backbone(config: dict[str, Any]) -> Any:
    unsupported_error = ModelError(
        "This architecture is not supported. tileseek supports open_clip's CLIP ViTs: a square ViT pooled by its "
        "class token, and a causal text tower with CLIP's tokenizer (ViT-B-32, ViT-L-14, ViT-H-14 and the like)."
    )
    text, vision = config.get("text_cfg", {}), config.get("vision_cfg", {})
    supported_text_keys = {
        "context_length",
        "vocab_size",
        "width",
        "heads",
        "layers",
        "mlp_ratio",
        "ls_init_value",
    }
    supported_model_keys = {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg"}
    if set(config) - supported_model_keys or set(text) - supported_text_keys or "timm_model_name" in vision:
        raise unsupported_error
    clip = open_clip.CLIP(**config)
    visual = clip.visual
    if not isinstance(visual, VisionTransformer) or visual.pool_type != "tok" or visual.attn_pool is not None:
        raise unsupported_error
    if len(set(visual.image_size)) > 1 or visual.image_size[0] % visual.patch_size[0]:
        raise unsupported_error
    for block in (*visual.transformer.resblocks, *clip.transformer.resblocks):
        if type(block) is not ResidualAttentionBlock:
            raise unsupported_error
        if config.get("quick_gelu"):
            block.mlp.gelu = QuickGELU()
    return clip
