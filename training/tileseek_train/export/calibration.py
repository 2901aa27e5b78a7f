"""Calibration of each linear layer's per-channel scaling and activation zero point."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from tileseek.encoders.runtime import open_session
from tileseek.hardware import get_cpu_count
from tileseek.types import Floats
from tileseek_train.export.graphs import get_constant_array, save_graph

EPSILON = np.float32(1e-12)

_ZERO_POINTS = (128, 96, 64, 32, 16, 8)
_SMOOTHING_EXPONENTS = (0.25, 0.5)
# Per-channel scaling costs an extra Mul unless it is folded into a layer norm. In that case it is used only if it
# reduces the error to less than this ratio.
_MAX_UNFOLDED_ERROR_RATIO = 0.75


@dataclass(frozen=True)
class LinearLayer:
    """An `x @ weight + bias` subgraph. `norm` is the layer norm that produces `x`, if `x` has no other consumer."""

    matmul: ir.Node
    add: ir.Node
    x: ir.Value
    weight: Floats
    bias: Floats
    norm: ir.Node | None


@dataclass(frozen=True)
class QuantizationParams:
    """Parameters for quantizing the activations `(x - shift) / divisor`."""

    mean: Floats
    shift: Floats
    divisor: Floats
    zero_point: int
    error: float
    """The expected squared error, relative to the squared norm of the output."""


def find_linear_layers(model: ir.Model) -> list[LinearLayer]:
    layers = []
    for matmul in model.graph:
        consumers = matmul.outputs[0].consumers()
        if matmul.op_type != "MatMul" or [consumer.op_type for consumer in consumers] != ["Add"]:
            continue
        x = matmul.inputs[0]
        weight = get_constant_array(matmul.inputs[1])
        bias = get_constant_array(consumers[0].inputs[1])
        if x is None or weight is None or bias is None or bias.shape != weight.shape[1:]:
            continue
        norm = x.producer()
        if norm is not None and (norm.op_type != "LayerNormalization" or len(x.uses()) > 1):
            norm = None
        layers.append(LinearLayer(matmul, consumers[0], x, weight, bias, norm))
    return layers


def compute_column_scales(weight: Floats) -> Floats:
    """Return the smallest scale per column of `weight` (inputs, outputs) that cannot saturate on any CPU.

    Without VNNI, x86 adds the 8-bit products of two adjacent inputs in a saturating int16. The sum cannot saturate
    if the two quantized weights add up to at most 128 in magnitude.
    """
    max_pair_sum = np.abs(weight[:-1:2] + weight[1::2]).max(axis=0)
    scales: Floats = np.maximum(np.abs(weight).max(axis=0), max_pair_sum) / 127 + EPSILON
    return scales


def calibrate_layers(model: ir.Model, samples: Sequence[NDArray[Any]]) -> list[QuantizationParams]:
    """Return the quantization parameters of each layer in `find_linear_layers(model)`."""
    return [
        _select_params(layer, x)
        for layer, x in zip(find_linear_layers(model), _collect_activations(model, samples), strict=True)
    ]


def _collect_activations(model: ir.Model, samples: Sequence[NDArray[Any]]) -> list[Floats]:
    """Return each linear layer's input on `samples`, as (tokens, width)."""
    probe = model.clone()
    inputs = [layer.x for layer in find_linear_layers(probe)]
    probe.graph.outputs[:] = list(dict.fromkeys(inputs))
    with tempfile.TemporaryDirectory() as directory:
        save_graph(probe, Path(directory, "probe.onnx"))
        session = open_session(Path(directory, "probe.onnx"), cuda=False, threads=get_cpu_count())
        names = [value.name for value in probe.graph.outputs]
        outputs = [session.run(names, {probe.graph.inputs[0].name: sample[None]}) for sample in samples]
    activations = {
        name: np.concatenate([x.reshape(-1, x.shape[-1]) for x in parts])
        for name, *parts in zip(names, *outputs, strict=True)
    }
    return [activations[value.name] for value in inputs]


def _select_params(layer: LinearLayer, x: Floats) -> QuantizationParams:
    """Return the parameters with the lowest expected error. Rounding with scale s adds a variance of s²/12."""
    weight, mean = layer.weight, x.mean(axis=0)
    shift = mean if layer.norm else np.zeros_like(mean)
    shifted, squared_deviation = x - shift, np.square(x - mean)
    # Outlier tokens are about 100 times larger than the others, and are down-weighted so that they do not dominate.
    energy = np.square(x @ weight).sum(axis=1)
    importance = 1 / (np.maximum(energy, np.median(energy)) + EPSILON)
    row_energy = np.square(weight).sum(axis=1)
    channel_max = np.abs(shifted * np.sqrt(importance)[:, None]).max(axis=0)
    ratio = (channel_max + EPSILON) / (np.abs(weight).max(axis=1) + EPSILON)
    ratio /= np.median(ratio)

    def list_candidates(divisor: Floats) -> list[QuantizationParams]:
        scaled = shifted / divisor
        high, low = scaled.max(axis=1), scaled.min(axis=1)
        weight_scales = compute_column_scales(weight * divisor[:, None])
        weight_error = (squared_deviation @ divisor**-2) * np.square(weight_scales).sum()
        candidates = []
        for zero_point in _ZERO_POINTS:
            scales = np.maximum(high / (255 - zero_point), -low / zero_point)
            error = np.mean(importance * (weight_error + scales**2 * (row_energy @ divisor**2))) / 12
            candidates.append(QuantizationParams(mean, shift, divisor, zero_point, float(error)))
        return candidates

    unsmoothed = min(list_candidates(np.ones_like(mean)), key=lambda params: params.error)
    divisors = (np.maximum(ratio**power, floor) for power, floor in product(_SMOOTHING_EXPONENTS, (0.25, 1)))
    smoothed = min(
        (params for divisor in divisors for params in list_candidates(divisor)),
        key=lambda params: params.error,
    )
    return (
        smoothed
        if smoothed.error < unsmoothed.error * (1 if layer.norm else _MAX_UNFOLDED_ERROR_RATIO)
        else unsmoothed
    )
