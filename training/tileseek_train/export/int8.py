"""int8 quantization of linear layers that tolerates CLIP's activation outliers.

The graph computes one activation scale per token. No value is clipped, an outlier token does not reduce the
resolution of the others, and no scale depends on the rest of the batch.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tileseek.encoders.bundle import Tower
from tileseek.types import Floats
from tileseek_train.export.calibration import (
    LinearLayer,
    QuantizationParams,
    compute_column_scales,
    find_linear_layers,
)
from tileseek_train.export.graphs import GraphEditor, get_constant_array

_CONTRIB_DOMAIN = "com.microsoft"
_MAX_LAYER_ERROR = 1e-3
"""A layer with at least this relative error always stays in fp32."""


def quantize_to_int8(
    source: ir.Model, tower: Tower, layer_params: Sequence[QuantizationParams], fp32_fraction: float = 0
) -> ir.Model:
    """Return an int8 copy of `source`. The `fp32_fraction` of layers with the largest error stay in fp32."""
    model = source.clone()
    editor = GraphEditor(model.graph)
    layers = list(zip(find_linear_layers(model), layer_params, strict=True))
    if tower == "image":
        _quantize_patch_embedding(editor, layers.pop(0)[0])
    zero_points: dict[object, ir.Value] = {}
    by_descending_error = sorted(range(len(layers)), key=lambda index: -layers[index][1].error)
    for index in sorted(by_descending_error[round(fp32_fraction * len(layers)) :]):
        layer, params = layers[index]
        if params.error < _MAX_LAYER_ERROR:
            _quantize_per_token(editor, layer, params, zero_points)
    _convert_embeddings_to_fp16(editor)
    model.graph.sort()
    return model


def _quantize_weight(weight: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Return the int8 weight and its per-column scales."""
    scales = compute_column_scales(weight)
    return np.rint(weight / scales).astype(np.int8), scales


def _fold_into_norm(editor: GraphEditor, norm: ir.Node, params: QuantizationParams) -> None:
    gain, offset = (get_constant_array(value) for value in norm.inputs[1:])
    norm.replace_input_with(1, editor.add_constant(gain / params.divisor))
    norm.replace_input_with(2, editor.add_constant((offset - params.shift) / params.divisor))


def _quantize_patch_embedding(editor: GraphEditor, layer: LinearLayer) -> None:
    """Multiply the uint8 pixels directly. The weight is sensitive to rounding, so it gets two int8 terms."""
    pixels = next(
        node.inputs[0] for node in editor.graph if node.op_type == "Cast" and _has_uint8_input(node)
    )
    coarse, coarse_scales = _quantize_weight(layer.weight)
    parts = [
        editor.add_node(
            "MatMulIntegerToFloat",
            pixels,
            quantized_weight,
            np.float32(1),
            scales,
            np.uint8(128),
            domain=_CONTRIB_DOMAIN,
        )
        for quantized_weight, scales in (
            (coarse, coarse_scales),
            _quantize_weight(layer.weight - coarse * coarse_scales),
        )
    ]
    layer.add.replace_input_with(0, editor.add_node("Add", *parts))


def _has_uint8_input(node: ir.Node) -> bool:
    return node.inputs[0] is not None and node.inputs[0].dtype == ir.DataType.UINT8


def _quantize_per_token(
    editor: GraphEditor, layer: LinearLayer, params: QuantizationParams, zero_points: dict[object, ir.Value]
) -> None:
    """`zero_points` caches the per-token zero point tensors, which layers with the same token shape reuse."""
    quantized_weight, scales = _quantize_weight(layer.weight * params.divisor[:, None])
    # Fold the shift into the bias, and correct the bias for the weight rounding error on the mean input.
    mean_input = (params.mean - params.shift) / params.divisor
    bias = layer.bias + params.mean @ layer.weight - mean_input @ (quantized_weight * scales)
    x = layer.x
    if layer.norm:
        _fold_into_norm(editor, layer.norm, params)
    elif (params.divisor != 1).any():
        x = editor.add_node("Mul", x, 1 / params.divisor)

    # `max_value = scale * (255 - zero_point)`, where `scale` is the per-token quantization scale.
    positive_levels, last_axis = 255 - params.zero_point, np.array([-1])
    negative_bound = editor.add_node(
        "Mul", editor.add_node("ReduceMin", x, last_axis), np.float32(-positive_levels / params.zero_point)
    )
    max_value = editor.add_node("Max", editor.add_node("ReduceMax", x, last_axis), negative_bound)
    zero_point, inverse_levels = np.uint8(params.zero_point), np.float32(1 / positive_levels)
    zero_point_key = (params.zero_point, layer.x.shape[:-1] if layer.x.shape else layer.x)
    if zero_point_key not in zero_points:
        zero_points[zero_point_key] = editor.add_node(
            "Expand", zero_point, editor.add_node("Shape", max_value)
        )
    scale = editor.add_node("Mul", max_value, inverse_levels)
    quantized_input = editor.add_node(
        "QuantizeLinear", x, scale, zero_points[zero_point_key], axis=-1, block_size=len(quantized_weight)
    )

    def add_matmul(columns: NDArray[np.int8], column_scales: Floats) -> ir.Value:
        return editor.add_node(
            "MatMulIntegerToFloat",
            quantized_input,
            columns,
            max_value,
            column_scales * inverse_levels,
            zero_point,
            domain=_CONTRIB_DOMAIN,
        )

    if attention := _find_attention_consumer(layer):
        # MultiHeadAttention adds the bias while it transposes its inputs, so three MatMuls save an Add and a Split.
        parts = map(add_matmul, np.split(quantized_weight, 3, axis=1), np.split(scales, 3), strict=True)
        attention.resize_inputs(4)
        for index, value in enumerate([*parts, editor.add_constant(bias)]):
            attention.replace_input_with(index, value)
    else:
        layer.add.replace_input_with(0, add_matmul(quantized_weight, scales))
        layer.add.replace_input_with(1, editor.add_constant(bias))


def _find_attention_consumer(layer: LinearLayer) -> ir.Node | None:
    """Return the MultiHeadAttention node that is the only consumer of the layer's queries, keys and values."""
    match layer.add.successors():
        case [split] if split.op_type == "Split" and len(consumers := split.successors()) == 1:
            return consumers[0] if consumers[0].op_type == "MultiHeadAttention" else None
    return None


def _convert_embeddings_to_fp16(editor: GraphEditor) -> None:
    """Store the token embedding table in fp16. In fp32 it would be larger than the rest of the text tower."""
    for gather in [node for node in editor.graph if node.op_type == "Gather"]:
        table = get_constant_array(gather.inputs[0])
        if table is not None and table.dtype == np.float32:
            rows = editor.add_node("Gather", table.astype(np.float16), gather.inputs[1])
            gather.outputs[0].replace_all_uses_with(editor.add_node("Cast", rows, to=ir.DataType.FLOAT))
