"""The table of pages against a list of tokens for each slot."""

from hypothesis import given
from hypothesis import strategies as st

from edgewise_xpu_gen.pages import Pages

SLOTS = st.integers(0, 3)


@given(st.lists(st.tuples(SLOTS, SLOTS | st.none(), st.floats(0, 1), st.integers(1, 9))))
def test_slots_keep_their_tokens_and_no_page_is_lost(calls):
    memory, held = [], {slot: [] for slot in range(4)}

    def grow():
        memory.append([None] * 4)
        return [len(memory) - 1]

    def copy(source, target):
        memory[target] = list(memory[source])

    pages = Pages(4, grow, copy)
    for number, (slot, source, share, count) in enumerate(calls):
        if source is not None:
            held[slot] = held[source][: int(share * len(held[source]))]
            pages.share(slot, source, len(held[slot]))
            continue
        start = int(share * len(held[slot]))
        own = pages.reserve(slot, start, start + count)
        held[slot][start:] = [number] * count
        for at in range(start, start + count):
            memory[own[at // 4]][at % 4] = number
    for slot, tokens in held.items():
        own = pages.reserve(slot, len(tokens), len(tokens))
        assert [token for page in own for token in memory[page]][: len(tokens)] == tokens
    for slot in held:
        pages.share(slot, slot, 0)
    made = len(memory)
    assert sorted(pages.reserve(0, 0, 4 * made)) == list(range(made))
