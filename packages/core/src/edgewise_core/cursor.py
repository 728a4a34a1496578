"""Feeding a sequence to any engine, within the limits of its facts."""

from collections.abc import Iterator, Sequence

from edgewise_core.engine import Engine, Logits, check_answer, check_tokens


class Cursor:
    """Knows which tokens an engine holds, and cuts long input into calls that it accepts."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.held: list[int] = []
        self.tokens_run = 0

    def feed(self, tokens: Sequence[int], start: int, rows: int) -> Iterator[Logits]:
        """Put `tokens` after the first `start` held ones; yield the last `rows` rows in blocks.

        An engine that cannot start there runs the kept tokens again. Each block is valid until
        the next is asked for, and the iterator must be run to its end.
        """
        facts = self.engine.facts
        check_tokens(facts, tokens, start)
        held = self.held
        resumable = facts.cached and (facts.rewind or start == len(held))
        held[start:] = tokens
        position = start if resumable else 0
        end = len(held)
        first_row = end - rows
        if not facts.cached:
            # Every call runs the whole prefix, so make as few as the engine allows.
            for stop in range(first_row + 1, end + 1) if not facts.all_rows else [end] * (rows > 0):
                self.tokens_run += stop
                yield self._forward(held[:stop], 0, rows if facts.all_rows else 1)
            return
        while position < end:
            stop = min(end, max(position, first_row) + facts.max_rows)
            if facts.max_call is not None:
                stop = min(stop, position + facts.max_call)
            wanted = max(0, stop - max(position, first_row))
            self.tokens_run += stop - position
            logits = self._forward(held[position:stop], position, wanted)
            position = stop
            if wanted:
                yield logits

    def last_row(self, tokens: Sequence[int], start: int) -> Logits:
        """Feed `tokens`, and return the [vocab] logits that follow them."""
        (block,) = self.feed(tokens, start, 1)
        row: Logits = block[0]
        return row

    def _forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        try:
            return check_answer(self.engine.facts, self.engine.forward(tokens, start, rows), rows)
        except BaseException:
            self.held.clear()  # nobody knows how far the engine came
            raise
