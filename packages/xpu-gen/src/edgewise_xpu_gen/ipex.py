"""ipex-llm, called as its own Moonlight example calls it."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from edgewise_core.engine import Facts, Logits, check_tokens
from edgewise_core.errors import EdgewiseError, ModelError, reason
from edgewise_core.probes import rewind_is_exact
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.system.hub import no_telemetry

_INSTALL = (
    "ipex-llm needs an environment of its own, with transformers 4.45: install xpu-gen there "
    "(docs/xpu-gen.md says how), or leave out --engine."
)


def has_xpu() -> bool:
    """Stops unless ipex-llm can be imported."""
    _auto_model()
    import torch

    return hasattr(torch, "xpu") and bool(torch.xpu.is_available())


def require() -> None:
    if importlib.util.find_spec("ipex_llm") is None:
        raise EdgewiseError(f"ipex-llm is not installed. {_INSTALL}")


def _auto_model() -> Any:
    require()
    no_telemetry()
    # Otherwise it gives logits for the last token only.
    os.environ["IPEX_LLM_LAST_LM_HEAD"] = "0"
    # Otherwise the GPU's kernels are compiled again at every start, for minutes.
    os.environ.setdefault("SYCL_CACHE_PERSISTENT", "1")
    try:
        with contextlib.redirect_stdout(sys.stderr):
            from ipex_llm.transformers import AutoModelForCausalLM
    except (ImportError, OSError, RuntimeError) as error:
        raise EdgewiseError(f"ipex-llm cannot be imported ({error}). {_INSTALL}") from error
    return AutoModelForCausalLM


@contextlib.contextmanager
def _explained(doing: str, cure: str) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Exception as error:  # it raises whatever its patches to transformers run into
        raise ModelError(f"ipex-llm could not {doing} ({reason(error)}). {cure}") from error


class IpexEngine:
    _cache: Any = None
    _held = 0

    def __init__(
        self,
        source: Checkpoint,
        *,
        saved: bool,
        bits: int,
        device: str,
        threads: int,
        trust_remote_code: bool,
    ) -> None:
        auto = _auto_model()
        import torch

        torch.set_num_threads(threads)
        folder = str(source.folder)
        options = {
            "optimize_model": True,
            "use_cache": True,
            "trust_remote_code": trust_remote_code,
        }
        with _explained(
            f"load {source.name}",
            "For Moonlight it needs --trust-remote-code and the folder that its convert.py wrote. "
            "The default engine needs neither.",
        ):
            if saved:
                model = auto.load_low_bit(folder, **options)
            else:
                form = {"load_in_4bit": True} if bits == 4 else {"load_in_low_bit": "sym_int8"}
                model = auto.from_pretrained(folder, use_safetensors=True, **form, **options)
            self.model = model.to("xpu") if device == "xpu" else model
        self._device = device
        self.facts = Facts(vocab_size=model.config.vocab_size, context_length=source.context_length)
        self.forward([0], 0, 0)
        kind = str(self._cache[0][0].dtype).removeprefix("torch.")
        self.cache_precision = kind.replace("float", "f").replace("uint", "u")
        self.facts = replace(self.facts, rewind=True)
        try:
            exact = rewind_is_exact(self)
        except ModelError:  # its caches have other forms for some families
            exact = False
        self.facts = replace(self.facts, rewind=exact)

    def _past(self, start: int) -> Any:
        """The cache, cut to `start` positions. Its tensors are views, so nothing is copied."""
        if start in (0, self._held):
            return self._cache if start else None
        if hasattr(self._cache, "crop"):
            self._cache.crop(start)
            return self._cache
        return tuple(tuple(part[:, :, :start] for part in layer) for layer in self._cache)

    def forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        import torch

        check_tokens(self.facts, tokens, start)
        end, device = start + len(tokens), self._device
        with _explained("run the model", "Try the default engine."), torch.inference_mode():
            output = self.model(
                input_ids=torch.tensor([list(tokens)], device=device),
                attention_mask=torch.ones((1, end), dtype=torch.long, device=device),
                position_ids=torch.arange(start, end, device=device)[None],
                past_key_values=self._past(start),
                use_cache=True,
            )
            self._cache, self._held = output.past_key_values, end
            if device == "xpu":
                torch.xpu.synchronize()
            return np.asarray(output.logits[0, len(tokens) - rows :].float().cpu().numpy())
