"""Score arc_challenge with a float32 source model. Usage: source_pass.py ours|hf SOURCE LIMIT

Both sides get the same ready-made requests, so lm-eval's slow task index counts for neither.
"""

import json
import os
import sys
import time

from edgewise_core.evaluation.options import Options
from edgewise_core.harness.tasks import Tasks

side, source, limit = sys.argv[1:]
options = Options(tasks=["arc_challenge"], limit=int(limit), fresh=True)
instances = Tasks(options, print).build(None)["arc_challenge"]
started = time.perf_counter()
if side == "hf":
    from lm_eval.models.huggingface import HFLM

    batch_size = int(os.environ.get("BATCH_SIZE", "16"))
    answers = HFLM(source, dtype="float32", device="cpu", batch_size=batch_size).loglikelihood(
        instances
    )
else:
    from edgewise_core.evaluation.jobs import run_works
    from edgewise_core.evaluation.requests import Rules, prepare
    from edgewise_core.evaluation.source_pass import open_source
    from edgewise_core.evaluation.work import Windows
    from edgewise_core.source.backend import SourceBackend

    model = open_source(SourceBackend(source), options, print)
    work = prepare("arc_challenge", instances, model, Rules(Windows(2048, 2048)))
    answers = work.answers(run_works(model, [work], as_reference=True)[0])
    model.close()
print(json.dumps({"answers": [a[0] for a in answers], "seconds": time.perf_counter() - started}))
