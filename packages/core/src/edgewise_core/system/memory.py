"""What a model's workers will take, and how many of them this machine holds."""

import sys
from dataclasses import dataclass
from typing import Self

from edgewise_core.engine import BATCH_BYTES, MOST_SLOTS
from edgewise_core.errors import EdgewiseError
from edgewise_core.system import machine

SPARE = 0.8
"""The share of the free memory that is planned with."""
# The command itself, with lm-eval and a task's data.
_PARENT = 200 * 2**20
_SHORTEST = 64


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """A loaded model's memory in bytes, by how it grows with workers and with text."""

    shared: int = 0
    """What `load` allocates, with the runtime's own imports. Forked workers hold it once."""
    mapped: int = 0
    """Weights that stay in their files. The system holds them once, and may drop them."""
    own: int = 0
    """What each worker adds on a short request: logits and scratch space."""
    per_token: int = 0
    """And for each token that it holds: the KV cache, and attention's scratch space."""
    extension: int = 0
    """What `Model.extend` would add to `shared`."""
    reserved: bool = False
    """True when `load` allocates the whole cache, so that only a fork's share of it grows."""
    forks: bool = False
    """True when a model that was loaded with one thread goes on working in a fork."""

    @property
    def one(self) -> int:
        """One worker on a short request."""
        return self.shared + self.mapped + self.own

    def held(self, longest: int, sequences: int) -> int:
        """The most tokens in a worker, where up to so many sequences are written at once."""
        most = BATCH_BYTES // max(self.per_token, 1)
        return max(longest, min(most, longest * min(sequences, MOST_SLOTS)))


@dataclass(frozen=True)
class Crew:
    workers: int
    threads: int
    forked: bool = False

    def private(self, size: Footprint, tokens: int) -> int:
        """The bytes that must be had, when each worker holds so many tokens."""
        cache = 0 if size.reserved and not self.forked else size.per_token * tokens
        copies = 1 if self.forked else self.workers
        return copies * size.shared + self.workers * (size.own + cache)


@dataclass(frozen=True, kw_only=True)
class Room:
    """A machine, before the model is loaded."""

    cores: int
    free: int
    total: int
    forks: bool

    @classmethod
    def here(cls, forks: bool = sys.platform == "linux") -> Self:
        """macOS has a fork too, but its system libraries do not survive one."""
        return cls(
            cores=machine.cores(),
            free=machine.free_memory(),
            total=machine.total_memory(),
            forks=forks,
        )

    def holds(self, *needs: int) -> bool:
        """Whether so many bytes can be taken together, and leave some for other programs."""
        return sum(needs) <= SPARE * self.free

    def crew(self, size: Footprint, tokens: int, workers: int | None, threads: int | None) -> Crew:
        """Fill in what is not given. Single-thread workers are fastest, while memory lasts."""
        most = max(1, self.cores // (threads or 1))
        for count in [workers] if workers else range(most, 0, -1):
            each = threads or max(1, self.cores // count)
            # A fork has none of its parent's other threads.
            crew = Crew(count, each, self.forks and size.forks and count > 1 and each == 1)
            if self.holds(crew.private(size, tokens), size.mapped):
                break
        return crew

    def check(self, size: Footprint, crew: Crew, longest: int, held: int, whose: str) -> None:
        """Refuse what cannot fit even with all else closed. `held` is `longest`, or a group's."""
        room, need = self.total - _PARENT, crew.private(size, held)
        if need <= room:
            return
        alone = Crew(1, crew.threads)
        cause = f"{whose} needs about {in_words(need + _PARENT)} of memory"
        if longest:
            cause += f" for requests of up to {longest:,} tokens"
        if crew.workers > 1:
            cause += f" on {crew.workers} workers"
        if alone.private(size, held) <= room:
            cure = "Give fewer --workers, or leave that option out"
        elif alone.private(size, longest) <= room:
            cure = "Give --no-share, so that one text is written at a time"
        elif alone.private(size, _SHORTEST) <= room:
            fitting = (room - alone.private(size, 0)) // size.per_token
            cure = f"Give --max-length {fitting - fitting % _SHORTEST}"
            cure += ", and leave out --workers" * (crew.workers > 1)
        else:
            cure = "Use a smaller file or a larger machine"
        raise EdgewiseError(
            f"{cause}, and there are {in_words(self.total)} in all. {cure}. If that figure for the "
            "machine is wrong, set EDGEWISE_MEMORY_GB."
        )


def board_room() -> Room:
    """Called through ssh, where a reply is checked against the type that is named here."""
    return Room.here(forks=False)


def in_words(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
