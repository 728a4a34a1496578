"""Expanding quantised weights once. torch would do it in every call, at many times the call's cost.

The values are the same, so no logit changes.
"""

import operator
from collections import defaultdict
from typing import Any

import torch


@torch.no_grad()  # type: ignore[untyped-decorator]
def expand_weights(module: Any) -> None:
    if isinstance(module, torch.fx.GraphModule):
        _expand_in_graph(module)
    for weight in module.parameters():
        if hasattr(weight, "qdata"):  # torchao's linear and embedding call this method
            weight.dequantize = lambda dense=weight.dequantize(): dense  # noqa: B008


def _expand_in_graph(module: Any) -> None:
    readers = defaultdict(set)
    for node in module.graph.find_nodes(op="get_attr"):
        readers[node.target].update(node.users)
    # A quantised KV cache is dequantised too, but something else writes to it.
    constant = {name for name, nodes in readers.items() if all(map(_dequantises, nodes))}

    def value(node: Any) -> Any:
        return operator.attrgetter(node.target)(module)

    for node in list(filter(_dequantises, module.graph.nodes)):
        if all(one.op == "get_attr" and one.target in constant for one in node.all_input_nodes):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)
            module.register_buffer(name := f"expanded_{node.name}", node.target(*args, **kwargs))
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.get_attr(name))
            module.graph.erase_node(node)
    module.recompile()


def _dequantises(node: Any) -> bool:
    return getattr(node.target, "__name__", "").startswith("dequantize_")
