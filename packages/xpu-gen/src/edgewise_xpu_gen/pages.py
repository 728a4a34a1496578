"""Which pages of a cache hold each slot's sequence."""

from collections import Counter
from collections.abc import Callable, Iterable

from edgewise_xpu_gen.weights.layout import pieces


class Pages:
    """Slots may share pages. One that writes to a shared page first gets a copy of it."""

    def __init__(
        self, size: int, grow: Callable[[], Iterable[int]], copy: Callable[[int, int], None]
    ) -> None:
        """A page holds `size` tokens. `grow` makes new ones, and `copy` takes (source, target)."""
        self.size, self._grow, self._copy = size, grow, copy
        self._lists: dict[int, list[int]] = {}
        self._users: Counter[int] = Counter()
        self._free: list[int] = []

    def reserve(self, slot: int, start: int, end: int) -> list[int]:
        """The slot's pages, ready for writing from `start` to `end`."""
        if len(self._lists.setdefault(slot, [])) > pieces(start, self.size):
            self.share(slot, slot, start)
        pages = self._lists[slot]
        if start % self.size and self._users[last := pages[-1]] > 1:
            own = self._take()
            self._copy(last, own)
            pages[-1] = own
            self._users[last] -= 1
        while len(pages) < pieces(end, self.size):
            pages.append(self._take())
        return pages

    def share(self, slot: int, source: int, length: int) -> None:
        """Give the slot the pages of the source's first `length` tokens, in place of its own."""
        old = self._lists.get(slot, [])
        self._lists[slot] = self._lists.get(source, [])[: pieces(length, self.size)]
        self._users.update(self._lists[slot])
        self._users.subtract(old)
        self._free += [page for page in reversed(old) if not self._users[page]]

    def _take(self) -> int:
        if not self._free:
            self._free += self._grow()
        page = self._free.pop()
        self._users[page] = 1
        return page
