"""Loading a .pte file in a worker."""

from importlib.metadata import version
from pathlib import Path

from edgewise_core.backend import Model
from edgewise_core.errors import UsageError
from edgewise_et_eval.engine.device_tokenizer import read_tokenizer
from edgewise_et_eval.engine.embedder import Sight
from edgewise_et_eval.engine.probes import prove, prove_restart, skipping_is_exact
from edgewise_et_eval.engine.vocabulary import fit
from edgewise_et_eval.pte.methods import engine_of, language_models
from edgewise_et_eval.pte.runtime import PteFile

# Longer calls fall out of the processor's cache and work through more of attention's masked
# triangle; shorter ones starve the matrix kernels, the float32 ones first.
_FASTEST_QUANTISED_CALL, _FASTEST_FLOAT_CALL = 64, 128


def load(
    *,
    path: Path,
    tokenizer: Path,
    ptd: Path | None,
    device_tokenizer: Path | None,
    max_length: int | None,
    share: bool,
    scoring: bool,
    image_splitting: bool,
    method: str | None,
    threads: int,
) -> Model:
    # Proving that the model can go back takes a single thread, and more mean loading it again.
    file = PteFile(path, ptd, 1 if scoring else threads)
    sight = Sight(folder=tokenizer.parent, split=image_splitting)
    engine = engine_of(file, max_length, sight, method)
    fitted, notices = fit(
        read_tokenizer(tokenizer, device_tokenizer), engine.facts.vocab_size, file.metadata
    )
    if scoring or engine.min_call > 1:  # padding must be forgotten
        file.set_threads(1)
        notices += prove(engine)
    else:
        prove_restart(engine)
    facts = engine.facts
    skip = None
    if scoring and share and facts.rewind and facts.all_rows and engine.min_call == 1:
        skip = file.early_end(engine.callee.name)
    if skip and not skipping_is_exact(engine, skip):
        skip = None
    file.set_threads(threads)
    engine.without_logits = file.early_end(engine.callee.name) if skip and threads > 1 else skip
    widest = facts.max_call or 1
    if facts.cached and share:
        fastest = _FASTEST_QUANTISED_CALL if file.quantised else _FASTEST_FLOAT_CALL
        engine.amend(max_call=max(engine.min_call, min(widest, fastest)))
    if scoring and widest > 1 and not facts.all_rows:
        notices.append(
            "The file gives logits for a call's last token only, so each scored token takes a "
            "call. An export with full logits scores faster, perplexity most of all."
        )
    if not method and (ran := engine.callee.method):
        notices.append(
            f"The file has the methods {', '.join(language_models(file))}. Every token runs "
            f"through {ran}; --set method=NAME takes another."
        )
    if facts.cached and facts.context_length != (stated := engine.callee.context_length):
        notices.append(
            f"The file's cache holds {facts.context_length} tokens, not {stated}, so that is the "
            "context. An app that goes past it will fail."
        )
    elif facts.cached and file.context_length is None:
        notices.append(
            f"The file does not record the length of its cache, so {facts.context_length} is "
            "taken. --max-length sets it."
        )
    generate = None
    if device_tokenizer:
        from edgewise_et_eval.pte.runner import RunnerLoop

        if engine.callee.embedder:
            raise UsageError("--runner and --tokenizer_bin are for text-only files. Drop them.")
        if engine.callee.method not in (None, "forward") or "forward" not in file.methods:
            raise UsageError("ExecuTorch's runner calls the method `forward` only. Drop --runner.")

        # The runner cuts a prompt by get_max_seq_len, which upstream sets one too high.
        bound = engine.callee.inputs[0][0][1]
        cuts_right = bound == 1 or file.metadata.get("get_max_seq_len") == [bound]
        longest = None if cuts_right else bound
        generate = RunnerLoop(
            (path, device_tokenizer, ptd), fitted, engine, longest, notices.append
        )
    return Model(
        engine=engine,
        tokenizer=fitted,
        runtime="executorch",
        version=version("executorch"),
        settings={**engine.form(), "runner": generate is not None},
        notices=notices,
        generate=generate,
        **engine.for_pictures(),
    )
