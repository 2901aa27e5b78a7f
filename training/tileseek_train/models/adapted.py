"""MPS-CLIP's model: a G2A adapter in every block of both towers, and the perspective heads."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import stochastic_depth

from tileseek_train.models.dual_encoder import DualEncoder, Features
from tileseek_train.models.layers import SelfAttention, l2_normalize, zero_init
from tileseek_train.models.padding import TextPadding
from tileseek_train.models.spec import AdapterSpec, ModelSpec

_HEAD_COUNT = 8
_INITIAL_GATE_LOGIT = 0.6
_DROPOUT = 0.1
_KERNEL_SIZE = 5


class AdaptedEncoder(DualEncoder):
    def __init__(self, spec: ModelSpec, clip: nn.Module | None = None) -> None:
        super().__init__(spec, clip)
        assert spec.adapters is not None
        self.image_adapters, self.text_adapters = (
            nn.ModuleList(Adapter(tower.width, spec.adapters, length) for _ in tower.resblocks)
            for tower, length in (
                (self.clip.visual.transformer, None),
                (self.clip.transformer, self.context_length),
            )
        )
        self.heads = nn.ModuleList(
            _PerspectiveHead(self.dimension, spec.adapters) for _ in range(spec.adapters.perspectives)
        )
        self.local_kind = "perspectives" if self.heads else "tokens"
        self._use_mean_pooling = spec.adapters.pooling == "mean"

    def encode_images(self, pixels: Tensor) -> Features:
        """The heads take the whole image's vector, because regions need captions, which only training has."""
        global_vectors, tokens = self._apply_pooling(super().encode_images(pixels))
        return Features(global_vectors, self.compute_perspectives(global_vectors) if self.heads else tokens)

    def encode_texts(self, ids: Tensor) -> Features:
        global_vectors, tokens = self._apply_pooling(super().encode_texts(ids))
        return Features(global_vectors, global_vectors[:, None] if self.heads else tokens)

    def compute_perspectives(self, pooled: Tensor) -> Tensor:
        """Apply the K heads to `pooled` (B, D), and return (B, K, D) unit vectors."""
        return l2_normalize(torch.stack([head(pooled) for head in self.heads], dim=1))

    def _apply_pooling(self, features: Features) -> Features:
        tokens = features.local_vectors
        return Features(l2_normalize(tokens.sum(dim=1)), tokens) if self._use_mean_pooling else features

    def _apply_adapter(self, mlp_output: Tensor, block_index: int, padding: TextPadding | None) -> Tensor:
        adapters = self.image_adapters if padding is None else self.text_adapters
        adapted: Tensor = mlp_output + adapters[block_index](mlp_output, padding)
        return adapted


class Adapter(nn.Module):
    """sigmoid(g₁) Up(z + H(MHA(z))) for z = GELU(Down(m)). H is the identity without a `context_length`."""

    def __init__(self, width: int, spec: AdapterSpec, context_length: int | None) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, spec.width), zero_init(nn.Linear(spec.width, width))
        self.attention = SelfAttention(spec.width, _HEAD_COUNT) if spec.attention else None
        self.mixer = _TextMixer(spec.width, context_length) if spec.attention and context_length else None
        self.gate = nn.Parameter(torch.tensor(_INITIAL_GATE_LOGIT)) if spec.gate else None

    def forward(self, mlp_output: Tensor, padding: TextPadding | None) -> Tensor:
        z = F.gelu(self.down(mlp_output))
        if self.attention and self.mixer and padding:
            attended = self.attention(padding.unpack_tokens(z), padding.attention_mask)
            z = z + padding.pack_tokens(self.mixer(attended, padding.attention_mask))
        elif self.attention:
            z = z + self.attention(z)
        residual: Tensor = self.up(z)
        return residual if self.gate is None else residual * self.gate.sigmoid()


class _TextMixer(nn.Module):
    """H(y) = y + Lin₂(b G(u) + (1−b) GELU(u)) for u = Lin₁(y) and b = sigmoid(g₂)."""

    positions: Tensor

    def __init__(self, width: int, context_length: int) -> None:
        super().__init__()
        inner_width = width // 2
        self.narrow, self.widen = nn.Linear(width, inner_width), zero_init(nn.Linear(inner_width, width))
        self.gate = nn.Parameter(torch.tensor(_INITIAL_GATE_LOGIT))
        self.before, self.after = nn.LayerNorm(inner_width), nn.LayerNorm(inner_width)
        self.attention = SelfAttention(inner_width, _HEAD_COUNT)
        self.expand = nn.Linear(inner_width, width, bias=False)
        self.reduce = nn.Linear(width, inner_width, bias=False)
        self.convolution = nn.Conv1d(width, width, _KERNEL_SIZE, padding="same", groups=width)
        angles = torch.arange(context_length)[:, None] / 10_000 ** (
            torch.arange(0, inner_width, 2) / inner_width
        )
        encodings = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)
        self.register_buffer("positions", encodings, persistent=False)

    def forward(self, y: Tensor, attention_mask: Tensor) -> Tensor:
        u, gate_value = self.narrow(y), self.gate.sigmoid()
        mixed: Tensor = y + self.widen(
            gate_value * self._mix_tokens(u, attention_mask) + (1 - gate_value) * F.gelu(u)
        )
        return mixed

    def _mix_tokens(self, u: Tensor, attention_mask: Tensor) -> Tensor:
        attended = self.attention(self.before(u) + self.positions[: u.shape[1]], attention_mask)
        u = u + self._apply_dropout(self.after(u + attended))
        expanded = (self.expand(u) * attention_mask[..., None]).transpose(1, 2)
        return u + self._apply_dropout(self.reduce(self.convolution(expanded).transpose(1, 2).relu()))

    def _apply_dropout(self, branch: Tensor) -> Tensor:
        return stochastic_depth(F.dropout(branch, _DROPOUT), _DROPOUT, "row") if self.training else branch


class _PerspectiveHead(nn.Module):
    def __init__(self, width: int, spec: AdapterSpec) -> None:
        super().__init__()
        self._residual = spec.residual_heads
        self.first, self.second = zero_init(nn.Linear(width, width)), zero_init(nn.Linear(width, width))
        nn.init.xavier_uniform_(self.first.weight)
        if not self._residual:
            nn.init.xavier_uniform_(self.second.weight)

    def forward(self, pooled: Tensor) -> Tensor:
        residual: Tensor = self.second(F.gelu(self.first(pooled)))
        return pooled + residual if self._residual else residual
