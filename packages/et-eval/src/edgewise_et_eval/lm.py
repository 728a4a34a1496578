"""An exported file as a model for lm-eval's Python API."""

from pathlib import Path
from typing import Any

from edgewise_core.evaluation.adapter import EdgewiseLM
from edgewise_et_eval.backends import open_file


class ExecuTorchLM(EdgewiseLM):
    """`path` is a .pte or .pt2 file. The other arguments are et-eval's options of those names."""

    def __init__(
        self,
        path: str | Path,
        *,
        tokenizer: str | Path | None = None,
        tokenizer_bin: str | Path | None = None,
        ptd: str | Path | None = None,
        runner: bool = False,
        max_length: int | None = None,
        share: bool = True,
        image_splitting: bool = True,
        method: str | None = None,
        **options: Any,
    ) -> None:
        backend = open_file(
            Path(path),
            tokenizer=tokenizer,
            tokenizer_bin=Path(tokenizer_bin) if tokenizer_bin else None,
            ptd=Path(ptd) if ptd else None,
            runner=runner,
            max_length=max_length,
            share=share,
            image_splitting=image_splitting,
            method=method,
        )
        super().__init__(backend, max_length=max_length, share=share, **options)
