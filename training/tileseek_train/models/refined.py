"""TriSim's model: a few Transformer layers over each tower's projected tokens, with IGDO in the last image layer."""

from typing import NamedTuple

from torch import Tensor, nn

from tileseek.errors import InvalidRequestError
from tileseek_train.models.dual_encoder import DualEncoder, Features, pool_image, pool_text
from tileseek_train.models.layers import apply_attention, zero_init
from tileseek_train.models.padding import TextPadding
from tileseek_train.models.spec import ModelSpec, RefinerSpec

_GAIN_HIDDEN_WIDTH = 128


class IgdoOutput(NamedTuple):
    """IGDO's outputs for the N tokens that enter the last image layer."""

    queries: Tensor
    """(B, N, D). Their product with an image's `keys` is each token's saliency for that image."""
    keys: Tensor
    """(B, D), summed over tokens, and scaled so that the product is the mean of the heads' logits."""
    salient: Tensor
    """(B, N) bool, m₁."""
    gain: Tensor
    """(B, N), g."""


class RefinerOutput(NamedTuple):
    penultimate_tokens: Tensor
    tokens: Tensor
    igdo_output: IgdoOutput | None = None


def compute_saliency(queries: Tensor, keys: Tensor) -> Tensor:
    """Return each token's summed logits minus its image's mean: `queries` (B, N, D), `keys` (B, D, M) to (B, N, M)."""
    return (queries - queries.mean(dim=1, keepdim=True)) @ keys


class RefinedEncoder(DualEncoder):
    def __init__(self, spec: ModelSpec, clip: nn.Module | None = None) -> None:
        super().__init__(spec, clip)
        assert spec.refiner is not None
        refiner, width = spec.refiner, self.dimension
        if width % refiner.heads:
            raise InvalidRequestError(f"refiner.heads must divide the model's width, {width}.")
        self.image_layers, self.text_layers = (
            nn.ModuleList(_RefinerLayer(width, refiner) for _ in range(refiner.layers)) for _ in range(2)
        )
        self.igdo = _Igdo(width, refiner.heads) if refiner.igdo else None
        self._gain_scale = refiner.gain

    def encode_images(self, pixels: Tensor) -> Features:
        return pool_image(self.refine_images(self.encode_image_tokens(pixels)).tokens)

    def encode_texts(self, ids: Tensor) -> Features:
        return pool_text(self.refine_texts(self.encode_text_tokens(ids), ids).tokens, ids)

    def refine_images(self, x: Tensor) -> RefinerOutput:
        igdo_output = None
        for layer in self.image_layers:
            assert isinstance(layer, _RefinerLayer)
            layer_input, qkv = x, layer.qkv(x)
            if self.igdo and layer is self.image_layers[-1]:
                igdo_output = self.igdo(x, qkv)
            key_bias = self._gain_scale * igdo_output.gain if igdo_output else None
            x = layer(x, apply_attention(qkv, layer.heads, key_bias=key_bias))
        return RefinerOutput(layer_input, x, igdo_output)

    def refine_texts(self, x: Tensor, ids: Tensor) -> RefinerOutput:
        padding = TextPadding(ids, packed=self.training)
        x = padding.pack_tokens(x)
        for layer in self.text_layers:
            assert isinstance(layer, _RefinerLayer)
            layer_input, qkv = x, padding.unpack_tokens(layer.qkv(x))
            x = layer(
                x,
                padding.pack_tokens(apply_attention(qkv, layer.heads, attention_mask=padding.attention_mask)),
            )
        return RefinerOutput(padding.unpack_tokens(layer_input), padding.unpack_tokens(x))


class _RefinerLayer(nn.Module):
    """A pre-norm Transformer layer. The caller computes attention from `qkv` and passes the result to `forward`."""

    def __init__(self, width: int, spec: RefinerSpec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = zero_init(nn.Linear(width, width))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, spec.hidden),
            nn.GELU(),
            zero_init(nn.Linear(spec.hidden, width)),
        )

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended)
        result: Tensor = x + self.mlp(x)
        return result


class _Igdo(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(width, _GAIN_HIDDEN_WIDTH), nn.ReLU(), nn.Linear(_GAIN_HIDDEN_WIDTH, 1)
        )
        self._scale = (width // heads) ** -0.5 / heads

    def forward(self, x: Tensor, qkv: Tensor) -> IgdoOutput:
        queries, keys, _ = qkv.detach().float().chunk(3, dim=-1)
        keys = keys.sum(dim=1) * self._scale
        salient = compute_saliency(queries, keys[..., None]) > 0
        return IgdoOutput(queries, keys, salient[..., 0], self.mlp(x * salient)[..., 0].sigmoid())
