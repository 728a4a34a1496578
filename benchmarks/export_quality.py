"""Mean KL of exports from their source, on text that no calibration saw.

Usage: export_quality.py SOURCE MODEL...    It needs wikitext in EDGEWISE_DATA_DIR.
mnn_awq.py writes upstream's best MNN folder, to be one of the models.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

from edgewise_core.backend import Opening
from edgewise_core.check.builtin import builtin_samples
from edgewise_core.check.measure import Yardstick
from edgewise_core.check.samples import Sample
from edgewise_core.runtimes import open_model
from edgewise_core.source.backend import SourceBackend

WIKITEXT = "EleutherAI/wikitext_document_level/wikitext-2-raw-v1/test.jsonl"

source, *models = sys.argv[1:]
lines = Path(os.environ["EDGEWISE_DATA_DIR"], WIKITEXT).read_text(encoding="utf-8").splitlines()
pages = [json.loads(line)["page"][:1100] for line in lines[:8]]
samples = [Sample(place="wikitext", kind="wikitext", text=page) for page in pages]
yardstick = Yardstick(SourceBackend(source), samples + builtin_samples(), 1)
print("| File | MB | wikitext | Chats | Other texts |\n|---|---|---|---|---|")
for model in models:
    backend = open_model(model, Opening(share=False))
    kl = {"wikitext": [], "chat": [], "other": []}
    for one in yardstick.measure(backend).whole:
        kl.get(one.sample.kind, kl["other"]).extend(one.kl)
    size = sum(file.stat().st_size for file in backend.files()) / 1e6
    cells = " | ".join(f"{np.mean(values):.3g}" for values in kl.values())
    print(f"| {Path(model).name} | {size:.1f} | {cells} |", flush=True)
