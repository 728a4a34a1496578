"""What `edgewise check` asks about a .pte file: its matrices, and how to better it."""

import collections
import contextlib
import struct
from dataclasses import dataclass
from pathlib import Path

from edgewise_core.check.inside import UNROUNDED, Making, Question, Twin, UnreadableError
from edgewise_core.errors import reason
from edgewise_core.source.record import Record
from edgewise_et_eval.pte.matrices import Matrix, Program
from edgewise_quant.matching import Stored

_QUANTIZE = {4: "8da4w", 8: "8da8w", UNROUNDED: "none"}
_USUAL_CONTEXT = 2048


@dataclass(frozen=True)
class PteInside:
    path: Path
    ptd: Path | None
    method: str | None

    def making(self, context: int | None) -> Making:
        fields, counts = Record.read(self.path).fields, collections.Counter[int]()
        recorded = [bits for bits, name in _QUANTIZE.items() if name == fields.get("quantize")]
        with contextlib.suppress(UnreadableError):
            for (rows, columns, _), bits, _ in [] if recorded else self._weights()[0]:
                counts[min(bits, UNROUNDED)] += rows * columns
        longer = ["--max-length", str(context)] if (context or 0) > _USUAL_CONTEXT else []
        options = {bits: ["--quantize", name, *longer] for bits, name in _QUANTIZE.items()}
        recipe = fields.get("quantisation") or {}
        return Making(
            exporter="et-export",
            options=options | {4: longer},
            bits=recorded[0] if recorded else max(counts, key=counts.__getitem__, default=None),
            effort=recipe.get("effort", "none"),
            max_mb=recipe.get("max_mb"),
            file_name=self.path.name,
        )

    def twin(self, question: Question) -> Twin:
        from edgewise_quant.twin import twin

        matrices, tables = self._weights()
        return twin(
            question,
            [matrix.stored for matrix in matrices],
            tables,
            record=Record.read(self.path).fields.get("quantisation"),
            activations=0 if any(matrix.rounds_inputs for matrix in matrices) else None,
        )

    def _weights(self) -> tuple[list[Matrix], list[Stored]]:
        try:
            program = Program(self.path, self.ptd, self.method)
            return list(program.matrices()), list(program.tables())
        except (ValueError, LookupError, TypeError, struct.error) as error:
            raise UnreadableError(
                f"The file's weights are in a form that cannot be read ({reason(error)}), so no "
                "matrix can be blamed."
            ) from error
