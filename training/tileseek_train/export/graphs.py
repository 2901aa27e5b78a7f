"""Tracing a tower to ONNX, and editing and saving graphs."""

import itertools
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common
import onnxscript.optimizer
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from tileseek.encoders.bundle import Tower
from tileseek_train.models.dual_encoder import DualEncoder

OPSET = 21


class _TowerModule(nn.Module):
    def __init__(self, model: DualEncoder, tower: Tower) -> None:
        super().__init__()
        self.model, self.tower = model, tower

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        encode = self.model.encode_images if self.tower == "image" else self.model.encode_texts
        return tuple(encode(inputs))


def trace_tower(model: DualEncoder, tower: Tower) -> ir.Model:
    """Trace `tower` to an fp32 graph with dynamic batch size and text length."""
    axes = {0: torch.export.Dim("batch")}
    if tower == "image":
        name, example = "pixels", torch.zeros(2, model.image_size, model.image_size, 3, dtype=torch.uint8)
    else:
        name, example = "ids", torch.arange(10).reshape(2, 5)
        axes[1] = torch.export.Dim("length", min=2, max=model.context_length)
    for logger_name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            _TowerModule(model, tower).eval(),
            (example,),
            input_names=[name],
            output_names=["global", "local"],
            dynamic_shapes=(axes,),
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    graph: ir.Model = program.model
    # The raised limits let the optimizer fold weight transposes, so that each MatMul has a constant operand.
    onnxscript.optimizer.optimize(graph, input_size_limit=2**31, output_size_limit=2**31)
    for node in graph.graph:
        node.metadata_props.clear()  # Stack traces, with the exporting machine's paths.
    return graph


def get_constant_array(value: ir.Value | None) -> Any:
    """Return `value` as an array if it is a constant, or else None."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


class GraphEditor:
    """Appends constants and nodes to a graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._names = (f"added_{number}" for number in itertools.count())

    def add_constant(self, array: ArrayLike) -> ir.Value:
        tensor = ir.tensor(np.asarray(array), name=next(self._names))
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def add_node(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        """Append a node and return its output. Each input is a graph value, an array (a constant) or None (omitted)."""
        values = [
            value if isinstance(value, ir.Value | None) else self.add_constant(value) for value in inputs
        ]
        node = ir.node(operator, values, attributes, domain=domain, name=next(self._names))
        node.outputs[0].name = f"{node.name}_output"
        self.graph.append(node)
        return node.outputs[0]


def save_graph(model: ir.Model, path: Path) -> None:
    """Save `model` with its weights in `<path>.data`, which avoids ONNX's 2 GB limit."""
    ir.passes.common.RemoveUnusedNodesPass()(model)
    ir.passes.common.NameFixPass()(model)
    ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=1024)
