import numpy as np
import pytest

from edgewise_core.engine import Facts
from edgewise_core.errors import ModelError
from edgewise_core.probes import rewind_is_exact
from edgewise_core.testing import FakeEngine


class Ring:
    """Each row is a sum over what the ring still holds of the token's window."""

    def __init__(self, context, size, window):
        self.facts = Facts(vocab_size=1000, context_length=context, max_call=4)
        self.size, self.window, self.slots, self.tokens_run = size, window, {}, 0

    def forward(self, tokens, start, rows):
        self.tokens_run += len(tokens)
        for position, token in enumerate(tokens, start):
            self.slots[position % self.size] = (position, token)
        seen = range(position - self.window + 1, position + 1)
        total = sum(t + 1 for p, t in self.slots.values() if p in seen) if rows else 0
        return np.float32([[total, -1, 0]] * rows)


@pytest.mark.parametrize("cache", ["unknown", "takes gaps"])
@pytest.mark.parametrize("context", [64, 256, 1024])
@pytest.mark.parametrize("window", [2, 4, 8, 9, 15, 16, 17, 31])
def test_a_ring_of_any_size_is_found(cache, context, window):
    # ExecuTorch's rings hold two windows, transformers' one, and others a window and a call.
    others = range(window, context - 10, 7) if window > 8 else []
    for size in {window, 2 * window, *others} & set(range(context - 10)):
        assert not rewind_is_exact(Ring(context, size, window), cache), size


@pytest.mark.parametrize("context", [None, 32768])
def test_the_documented_call_finds_two_windows_of_4096(context):
    assert not rewind_is_exact(Ring(context, 8192, 4096))


@pytest.mark.parametrize(
    ("cache", "most"), [("unknown", 4200), ("takes gaps", 250), ("never wraps", 16)]
)
def test_a_window_in_a_whole_cache_passes_at_the_stated_cost(cache, most):
    engine = Ring(4096, 4096, 16)
    assert rewind_is_exact(engine, cache)
    assert engine.tokens_run <= most


@pytest.mark.parametrize("cache", ["unknown", "never wraps"])
@pytest.mark.parametrize("context", [None, 2, 24])
def test_an_engine_that_takes_no_gaps_is_given_none(cache, context):
    facts = Facts(vocab_size=50, context_length=context, rewind=True, max_call=5, all_rows=False)
    assert rewind_is_exact(FakeEngine(facts), cache)


def test_an_engine_that_refuses_to_go_back_fails_without_an_error():
    class Onward(FakeEngine):
        def forward(self, tokens, start, rows):
            if 0 < start < len(self._slots.get(0, [])):
                raise ModelError("no")
            return super().forward(tokens, start, rows)

    assert not rewind_is_exact(Onward(Facts(vocab_size=50, context_length=64)))
