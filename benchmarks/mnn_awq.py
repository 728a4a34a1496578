"""The folder that llmexport's --awq writes at 4 bits, for export_quality.py to measure.

Usage: mnn_awq.py SOURCE OUTPUT    It needs wikitext in EDGEWISE_DATA_DIR.

Like upstream, it calibrates on the first 512 tokens of wikitext's test split. export_quality.py
scores some of that text, which favours this folder. Its search for clippings took over a minute for
each layer of SmolLM2-135M. THP_MEM_ALLOC_ENABLE=1 may shorten that.
"""

import contextlib
import json
import os
import sys
from pathlib import Path

from edgewise_core.source.checkpoint import Checkpoint
from edgewise_mnn_eval.export.worker import _llmexport

WIKITEXT = "EleutherAI/wikitext_document_level/wikitext-2-raw-v1/test.jsonl"

source, output = Checkpoint.find(sys.argv[1]), Path(sys.argv[2]).resolve()
source.files()
folder = source.folder.resolve()
with Path(os.environ["EDGEWISE_DATA_DIR"], WIKITEXT).open(encoding="utf-8") as pages:
    lines = [line for page in pages for line in json.loads(page)["page"].splitlines()]

llmexport, sys.argv = _llmexport(), ["llmexport"]
attention = sys.modules["utils.transformers"].Attention
# Unrepaired, attention keeps its KV cache from one calibration pass to the next, and crashes.
attention.past_key_value = property(lambda _: None, lambda *_: None)
output.mkdir(parents=True)
with contextlib.chdir(output.parent):
    llmexport.export(
        str(folder), export="mnn", dst_path=output.name, mnnconvert="", awq=True, calib_data=lines
    )
