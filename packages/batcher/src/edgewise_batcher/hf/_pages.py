"""Which pages of the KV cache hold which tokens. Plain integers only."""

from array import array
from bisect import bisect_left, insort
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter, eq

PAGE = 16
"""Tokens in a page. Cell `page * PAGE + offset` holds one token's keys and values."""

_PROMPT = attrgetter("prompt")


@dataclass(slots=True, eq=False)
class Chain:
    """One sequence's pages. It may see only the first cells of a page that it shares."""

    prompt: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    """The position of each page's first cell."""
    cells: "array[int]" = field(default_factory=lambda: array("q"))
    """The cell of each position, in a form that NumPy copies at once."""
    room: int = 0
    """Free cells in the last page."""

    def first(self, size: int) -> "Chain":
        """The first `size` positions, to read."""
        if size == len(self.cells):
            return self
        pages = bisect_left(self.starts, size)
        return Chain([], self.pages[:pages], self.starts[:pages], self.cells[:size])


@dataclass(slots=True)
class Span:
    """Tokens of one sequence, from position `start`."""

    chain: Chain
    start: int
    tokens: list[int]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class PageTable:
    """A chain for each slot. It outlives its sequence, so that the next can share its prefix."""

    def __init__(self) -> None:
        self.chains: dict[int, Chain] = {}
        self._by_prompt: list[Chain] = []
        self._users: list[int] = []
        self._free: list[int] = []

    @property
    def size(self) -> int:
        """The most pages that were ever in use at once."""
        return len(self._users)

    def open(self, slot: int, prompt: list[int] | None = None) -> Chain:
        """Give `slot` a new chain, with the longest prefix of `prompt` that another holds."""
        chain = Chain(prompt or [])
        if prompt:
            self._share(chain)
            insort(self._by_prompt, chain, key=_PROMPT)
        if old := self.chains.get(slot):
            if old.prompt:
                self._by_prompt.remove(old)
            for page in old.pages:
                self._users[page] -= 1
                if not self._users[page]:
                    self._free.append(page)
        self.chains[slot] = chain
        return chain

    def extend(self, chain: Chain, count: int) -> None:
        """Add cells for `count` more tokens."""
        while count:
            if chain.room:
                first = chain.cells[-1] + 1
            else:
                if not self._free:
                    self._free.append(len(self._users))
                    self._users.append(0)
                page = self._free.pop()
                self._users[page] = 1
                chain.pages.append(page)
                chain.starts.append(len(chain.cells))
                first, chain.room = page * PAGE, PAGE
            taken = min(count, chain.room)
            chain.cells.extend(range(first, first + taken))
            chain.room -= taken
            count -= taken

    def _share(self, chain: Chain) -> None:
        # In sorted order, the longest common prefix is with a neighbour.
        place = bisect_left(self._by_prompt, chain.prompt, key=_PROMPT)
        wanted = chain.prompt[:-1]  # the last token must run, for its logits
        for other in self._by_prompt[max(0, place - 1) : place + 1]:
            size = sum(takewhile(bool, map(eq, wanted, other.prompt)))
            if size > len(chain.cells):
                pages = bisect_left(other.starts, size)
                chain.pages, chain.starts = other.pages[:pages], other.starts[:pages]
                chain.cells = other.cells[:size]
        for page in chain.pages:
            self._users[page] += 1
