"""Shared layers. During ONNX export they emit ONNX Runtime's fused operators where those exist."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def apply_attention(
    qkv: Tensor,
    head_count: int,
    *,
    causal: bool = False,
    attention_mask: Tensor | None = None,
    key_bias: Tensor | None = None,
) -> Tensor:
    """Multi-head self-attention on `qkv`, (B, L, 3 D).

    Pass at most one of `attention_mask`, (B, L) bool, which marks the keys that may be attended to, and `key_bias`,
    (B, L), which is added to each key's logits.
    """
    key_mask = key_bias if attention_mask is None else attention_mask
    query, key, value = qkv.chunk(3, dim=-1)
    if torch.onnx.is_in_onnx_export() and key_mask is None:
        return torch.onnx.ops.symbolic(
            "com.microsoft::MultiHeadAttention",
            (query, key, value),
            {"num_heads": head_count, "unidirectional": int(causal)},
            dtype=query.dtype,
            shape=query.shape,
            version=1,
        )
    query, key, value = (
        torch.unflatten(part, -1, (head_count, -1)).transpose(1, 2) for part in (query, key, value)
    )
    mask = None if key_mask is None else key_mask[:, None, None, :]
    # On a CPU, the backward pass of torch's fused attention is five times slower than the unfused one.
    needs_cpu_gradient = qkv.requires_grad and qkv.is_cpu
    attention = _apply_unfused_attention if needs_cpu_gradient else F.scaled_dot_product_attention
    return attention(query, key, value, mask, is_causal=causal).transpose(1, 2).flatten(2)


def _apply_unfused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, is_causal: bool
) -> Tensor:
    logits: Tensor = query @ key.mT * query.shape[-1] ** -0.5
    if is_causal:
        mask = torch.ones(logits.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        logits = logits + mask if mask.is_floating_point() else logits.masked_fill(~mask, -torch.inf)
    return logits.softmax(dim=-1) @ value


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        attended: Tensor = self.out(apply_attention(self.qkv(x), self.heads, attention_mask=attention_mask))
        return attended


def zero_init(layer: nn.Linear) -> nn.Linear:
    """Zero `layer`'s parameters, so that a residual block that ends in it starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class QuickGELU(nn.Module):
    """x sigmoid(1.702 x)."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.onnx.is_in_onnx_export():
            return torch.onnx.ops.symbolic(
                "com.microsoft::QuickGelu", (x,), {"alpha": 1.702}, dtype=x.dtype, shape=x.shape, version=1
            )
        return F.silu(1.702 * x) / 1.702


def l2_normalize(vectors: Tensor) -> Tensor:
    vectors = vectors.float()
    norms: Tensor = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / norms
