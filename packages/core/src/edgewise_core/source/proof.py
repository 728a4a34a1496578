"""Proof, before the long work, that an exporter writes the model that a config describes.

The config's twin is exported without rounding, and must give the logits of transformers.
"""

import contextlib
import hashlib
import importlib.util
import json
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from edgewise_core.cursor import Cursor
from edgewise_core.engine import Engine, Logits
from edgewise_core.errors import EdgewiseError, reason
from edgewise_core.probes import probe_tokens
from edgewise_core.system.files import cache_folder, content_hash

LENGTH = 400
"""The tokens that are run: past the twin's window, and past the length where longrope switches."""
TOLERANCE = 0.01
"""The largest error, over the logits' standard deviation. A wrong RoPE base gives about 1."""
_STEPS = 4
_NO_FEATURE = re.compile(
    r"_.*|.*(_id|_ids|_size|_dim|dtype|_version|drop|dropout|_eps|_epsilon|_range|_heads)"
    r"|architectures|auto_map|model_type|use_cache|num_hidden_layers|max_position_embeddings"
    r"|tie_word_embeddings|hidden_act|rope_theta|pretraining_tp|return_dict|id2label|label2id"
)


def prove(
    config: Mapping[str, Any],
    build: Callable[[Path, Path], Engine],
    *,
    exporter: str,
    cure: str,
    packages: Sequence[str] = (),
    libraries: Sequence[str] = (),
) -> None:
    """Raise, ending with `cure`, unless `build` is right for the model with this config.json.

    `build(twin, output)` exports the Hugging Face folder `twin` to the new path `output`, in 16
    bits or more, and returns its engine, with a context of `LENGTH` unless real files get a shorter
    one too. It runs in this process. A proof is kept for the config, the `exporter` (name any
    option that changes the graph), the code of our `packages` and the versions of the `libraries`.
    """
    proof = cache_folder("proofs") / _key(config, exporter, packages, libraries)
    if proof.exists():
        return
    refusal = f"{exporter} cannot write this {config.get('model_type')} model"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        from edgewise_core.source import twin

        try:
            small = twin.twin_config(dict(config))
            model = twin.write_twin(small, Path(scratch, "twin"))
        except Exception as error:  # a config can fail in transformers in any way
            raise EdgewiseError(
                f"{refusal}: transformers cannot make a small copy of it to prove the export on "
                f"({reason(error)[:200]}). {cure}"
            ) from error
        try:
            errors = _errors(build(Path(scratch, "twin"), Path(scratch, "export")), model)
        except OSError:
            raise
        except Exception as error:
            raise EdgewiseError(
                f"{refusal}: the export of a small copy failed ({reason(error)})."
                f"{_features(config)} {cure}"
            ) from error
    if len(wrong := np.flatnonzero(~(errors <= TOLERANCE))):
        raise EdgewiseError(
            f"{refusal} truly: in a small copy, {_suspect(int(wrong[0]), small)}."
            f"{_features(config)} {cure}"
        )
    with contextlib.suppress(OSError):  # without a cache, it is proved each time
        proof.parent.mkdir(parents=True, exist_ok=True)
        proof.touch()


def _errors(engine: Engine, model: Any) -> Logits:
    """Each position's error, over a prompt, a second one that follows it, and single steps."""
    import torch

    limits = engine.facts.context_length, getattr(model.config, "max_position_embeddings", None)
    length = min(LENGTH, *(limit or LENGTH for limit in limits))
    tokens, cursor = probe_tokens(engine.facts, length, seed=0), Cursor(engine)
    starts = [0, length // 2, *range(length - _STEPS, length)]
    got = [
        block.copy()
        for start, end in zip(starts, [*starts[1:], length], strict=True)
        for block in cursor.feed(tokens[start:end], start, end - start)
    ]
    with torch.inference_mode():
        want = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
    errors: Logits = np.abs(np.concatenate(got) - want).max(axis=1) / want.std()
    return errors


def _suspect(first: int, small: Mapping[str, Any]) -> str:
    window = small.get("sliding_window") or LENGTH
    if first == 0:
        return "even the first token's logits are wrong, so a scale, a norm or a layer is lost"
    if window <= first < window + 8:
        return "the logits are wrong once the text is longer than the sliding window"
    return "the logits are wrong after the first token, so its RoPE or its attention is misread"


def _features(config: Mapping[str, Any]) -> str:
    named = [
        f"{key}={value}" if len(str(value)) < 24 else key
        for key, value in config.get("text_config", config).items()
        if value and not _NO_FEATURE.fullmatch(key)
    ]
    return f" Its config sets {', '.join(named[:12])}." if named else ""


def _key(
    config: Mapping[str, Any], exporter: str, packages: Sequence[str], libraries: Sequence[str]
) -> str:
    specs = map(importlib.util.find_spec, ["edgewise_core", *packages])
    roots = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    code = content_hash(path for root in roots for path in sorted(root.rglob("*.py")))
    versions = [*map(metadata.version, ["torch", "transformers", *libraries])]
    text = json.dumps([dict(config), exporter, code, versions], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()
