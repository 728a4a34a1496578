"""Inputs added to an exported graph, so that it does less work for the same logits."""

from typing import Any

import numpy as np

from edgewise_xpu_gen.ov.runtime import ov

op = ov.opset13
WANTED, HIDDEN = "edgewise_wanted", "edgewise_hidden"
# What follows the head in some families, such as a bias or a soft cap.
_ROW_BY_ROW = {"Add", "Convert", "Divide", "Multiply", "Tanh"}


def add_wanted_rows(network: Any) -> None:
    """Let the head run only on the tokens whose indices are in WANTED, if it can be found."""
    node = network.output("logits").node.input_value(0).node
    while node.get_type_name() in _ROW_BY_ROW:
        varying = [x for x in node.input_values() if x.partial_shape.is_dynamic]
        if len(varying) != 1:
            return
        node = varying[0].node
    if node.get_type_name() != "MatMul" or node.get_attributes()["transpose_a"]:
        return
    hidden = node.input_value(0)
    shape = hidden.partial_shape
    if shape.rank == 3 and shape[1].is_dynamic:
        wanted = _parameter(network, WANTED, [-1], np.int64)
        node.input(0).replace_source_output(op.gather(hidden, wanted, 1).output(0))


def add_tree_mask(network: Any) -> None:
    """Add HIDDEN, 0 or -inf, to the mask of every attention that has one."""
    nodes = [n for n in network.get_ops() if n.get_type_name() == "ScaledDotProductAttention"]
    if not nodes or any(n.get_input_size() < 4 or n.get_attributes()["causal"] for n in nodes):
        return
    hidden = _parameter(network, HIDDEN, [1, 1, -1, -1], np.float32)
    masks: dict[Any, Any] = {}
    for node in nodes:
        if (mask := node.input_value(3)) not in masks:
            if mask.element_type == ov.Type.boolean:
                masks[mask] = op.logical_and(mask, op.equal(hidden, np.float32(0)))
            else:
                masks[mask] = op.add(mask, op.convert(hidden, mask.element_type))
        node.input(3).replace_source_output(masks[mask].output(0))


def _parameter(network: Any, name: str, shape: list[int], kind: type) -> Any:
    parameter = op.parameter(shape, kind, name=name)
    parameter.output(0).set_names({name})
    network.add_parameters([parameter])
    return parameter
