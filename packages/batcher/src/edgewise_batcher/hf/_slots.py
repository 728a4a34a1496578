"""How many sequences run at once when the caller does not say."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from edgewise_core.generation.sequence import Request
from edgewise_core.source.cache_size import cache_values

FEWEST = 64
_MOST, _MOST_ON_CUDA = 256, 1024
_BYTES = 2 * 2**30


def default_slots(model: Any, requests: Iterable[Request]) -> int:
    """Every step reads all the weights, so as many as fit, even if they are the longest."""
    import torch

    most, room = _MOST, _BYTES
    if model.device.type == "cuda":
        idle = torch.cuda.memory_reserved(model.device) - torch.cuda.memory_allocated(model.device)
        # The cache reserves twice what it uses, and a pass needs room too.
        most, room = _MOST_ON_CUDA, (torch.cuda.mem_get_info(model.device)[0] + idle) // 4
    elif model.device.type != "cpu":
        return FEWEST
    # Keys may be kept in float32.
    tokens = room // (cache_values(model.config.to_dict()) // 2 * (4 + model.dtype.itemsize))
    sizes = sorted((len(r.prompt) + r.max_new_tokens for r in requests), reverse=True)
    return max(FEWEST, sum(total <= tokens for total in accumulate(sizes[:most])))
