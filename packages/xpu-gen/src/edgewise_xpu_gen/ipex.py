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


def find_xpu() -> tuple[str, int, bool] | None:
    """As `ov.runtime.describe`. ipex-llm keeps experts compressed on every GPU."""
    _auto_model()
    import torch

    if not (hasattr(torch, "xpu") and torch.xpu.is_available()):
        return None
    found = torch.xpu.get_device_properties(0)
    return f"{found.name}, torch {torch.__version__}", int(found.total_memory), True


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
    _held: Sequence[int] = ()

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
        options: dict[str, Any] = {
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
                options |= source.legacy_rope
                model = auto.from_pretrained(folder, use_safetensors=True, **form, **options)
            self.model = model.to("xpu") if device == "xpu" else model
        self._device = device
        self.facts = Facts(vocab_size=model.config.vocab_size, context_length=source.context_length)
        self.forward([0], 0, 0)
        kind = str(self._cache[0][0].dtype).removeprefix("torch.")
        self.cache_precision = kind.replace("float", "f").replace("uint", "u")
        self.facts = replace(self.facts, rewind=True)
        self.facts = replace(self.facts, rewind=rewind_is_exact(self, "never wraps"))

    def _cut(self, length: int) -> bool:
        """False if the cache does not hold every position, as when a window has dropped some."""
        if any(part.shape[2] != len(self._held) for layer in self._cache for part in layer):
            return False
        if hasattr(self._cache, "crop"):
            self._cache.crop(length)
        else:
            self._cache = tuple(tuple(part[:, :, :length] for part in x) for x in self._cache)
        return True

    def forward(self, tokens: Sequence[int], start: int, rows: int) -> Logits:
        import torch

        check_tokens(self.facts, tokens, start)
        whole = [*self._held[:start], *tokens]
        end, device = len(whole), self._device
        with _explained("run the model", "Try the default engine."), torch.inference_mode():
            if 0 < start < len(self._held) and not self._cut(start):
                start = 0
            output = self.model(
                input_ids=torch.tensor([whole[start:]], device=device),
                attention_mask=torch.ones((1, end), dtype=torch.long, device=device),
                position_ids=torch.arange(start, end, device=device)[None],
                past_key_values=self._cache if start else None,
                use_cache=True,
            )
            self._cache, self._held = output.past_key_values, whole
            if device == "xpu":
                torch.xpu.synchronize()
            return np.asarray(output.logits[0, end - start - rows :].float().cpu().numpy())
