"""Folders as MNN's own exporter writes them. These functions run in the exporter's worker."""

import contextlib
import sys


def export(source, output, *, last_row_only=False, **flags):
    import torch

    from edgewise_mnn_eval.export.worker import _llmexport

    llmexport, sys.argv = _llmexport(), ["llmexport"]
    model = llmexport.LlmModel
    forward = model.forward

    def as_of_3_0_5(self, embeddings, mask, positions, _):
        last = torch.tensor([-1], dtype=torch.int32)
        logits, *others = forward(self, embeddings, mask, positions, last)
        return logits.view(-1), *others

    model.forward = as_of_3_0_5 if last_row_only else forward
    flags = {"export": "mnn", "dst_path": output.name, "quant_bit": 16, "mnnconvert": "", **flags}
    try:
        with contextlib.chdir(output.parent):
            llmexport.export(source.name, **flags)
    finally:
        model.forward = forward
