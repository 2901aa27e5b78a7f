"""Conversion of a graph to fp16, for GPUs. Inputs remain integers and outputs remain fp32."""

import numpy as np
import onnx_ir as ir

from tileseek_train.export.graphs import GraphEditor, get_constant_array

_FP16_MAX = float(np.finfo(np.float16).max)


def convert_to_fp16(source: ir.Model) -> ir.Model:
    model = source.clone()
    editor = GraphEditor(model.graph)
    fp16_constants: dict[ir.Value, ir.Value] = {}
    for node in model.graph:
        for index, value in enumerate(node.inputs):
            array = get_constant_array(value)
            if value is not None and array is not None and array.dtype == np.float32:
                if value not in fp16_constants:
                    fp16_constants[value] = editor.add_constant(
                        np.clip(array, -_FP16_MAX, _FP16_MAX).astype(np.float16)
                    )
                node.replace_input_with(index, fp16_constants[value])
        if node.op_type == "Cast" and node.attributes["to"].value == ir.DataType.FLOAT:
            node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT16)
        for output in node.outputs:
            if output.dtype == ir.DataType.FLOAT:
                output.type = ir.TensorType(ir.DataType.FLOAT16)
    for index, fp16_output in enumerate(list(model.graph.outputs)):
        fp32_output = editor.add_node("Cast", fp16_output, to=ir.DataType.FLOAT)
        name, fp16_output.name = fp16_output.name, f"{fp16_output.name}_fp16"
        fp32_output.name = name
        fp32_output.shape = fp16_output.shape
        fp32_output.type = ir.TensorType(ir.DataType.FLOAT)
        model.graph.outputs[index] = fp32_output
    return model
