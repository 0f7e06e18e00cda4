"""A builder of ONNX graphs, in which a tensor is its name."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from duckdb_tree.runtime.jit import Array

type Tensor = str
type Operand = Tensor | Array | float  # a Python float is a double, and an int an int64

_ML_DOMAIN = "ai.onnx.ml"
_ML_OPERATORS = ("LabelEncoder", "TreeEnsemble")
OPSETS = (helper.make_opsetid("", 21), helper.make_opsetid(_ML_DOMAIN, 5))


class Graph:
    def __init__(self, reserved_names: list[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._prefix = "_"
        while any(name.startswith(self._prefix) for name in reserved_names):
            self._prefix += "_"

    def add_node(self, operator: str, *operands: Operand, output: Tensor | None = None, **attributes: Any) -> Tensor:
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        output = output or f"{self._prefix}{operator}{len(self.nodes)}"
        domain = _ML_DOMAIN if operator in _ML_OPERATORS else ""
        for name, value in attributes.items():
            if isinstance(value, np.ndarray):
                attributes[name] = numpy_helper.from_array(value)
        self.nodes.append(helper.make_node(operator, inputs, [output], domain=domain, **attributes))
        return output

    def add_constant(self, value: Array | float) -> Tensor:
        name = f"{self._prefix}constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def cast_tensor(self, tensor: Tensor, dtype: type) -> Tensor:
        return self.add_node("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def take_rows(self, matrix: Array, indices: Tensor) -> Tensor:
        """Return (row_count, width) for a `matrix` of that width, and int64 (row_count, 1) `indices`."""
        return self.add_node("GatherND", matrix, indices)

    def find_positions(self, values: Tensor, keys: Array) -> Tensor:
        """Return each value's int64 position in the distinct `keys`, from 1, or 0 if it is not among them."""
        if not len(keys):
            return self.add_node("Expand", 0, self.add_node("Shape", values))
        positions = np.arange(1, len(keys) + 1)
        return self.add_node(
            "LabelEncoder", values, keys_tensor=keys, values_tensor=positions, default_tensor=np.array([0])
        )
