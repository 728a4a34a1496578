"""A transformers model, as parts that are copied to float32 and run one at a time."""

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn

from edgewise_core.errors import ModelError
from edgewise_core.source.checkpoint import Checkpoint
from edgewise_core.source.model import SourceModel
from edgewise_quant.target import HEAD, TABLE, Matrix

_FINAL_NORMS = ("norm", "embedding_norm", "final_layernorm", "final_layer_norm", "ln_f")
# A router's small errors pick other experts.
_ROUTERS = ("gate", "router", "shared_expert_gate")


class _Finished(Exception):
    pass


@dataclass(frozen=True)
class Batch:
    """What the model would give its layers for some tokens."""

    tokens: Tensor
    hidden: Tensor
    """[rows, length, width], for the first layer."""
    arguments: list[tuple[Any, Any]]
    """Each layer's masks and positions."""

    def run(self, index: int, part: Any, hidden: Tensor) -> Tensor:
        args, kwargs = self.arguments[index] if index < len(self.arguments) else ((), {})
        output = part(hidden, *args, **kwargs)
        return output[0] if isinstance(output, tuple) else output


class Network:
    """Part i is layer i. The last part is the tail: the final norm, and the head.

    The source stays on the CPU. Parts and batches are made on `device`.
    """

    def __init__(self, checkpoint: Checkpoint, threads: int) -> None:
        self.checkpoint, self.device = checkpoint, "cpu"
        source = SourceModel(checkpoint.folder, threads, mapped="all", gpu=False)
        self.model = source.model.requires_grad_(False)
        self.config = self.model.config.get_text_config()
        self.table = self.model.get_input_embeddings()
        self.head = self.model.get_output_embeddings()
        self.tied = self.head.weight is self.table.weight
        self.keys = {module: name for name, module in self.model.named_modules()}
        """Where each module lies in the checkpoint."""
        decoder = self.model.get_decoder()
        lists = [m for m in decoder.children() if isinstance(m, nn.ModuleList)]
        norms = [getattr(decoder, name) for name in _FINAL_NORMS if hasattr(decoder, name)]
        if len(lists) != 1 or not norms:
            raise self.unfit()
        self.layers, self.norm = lists[0], norms[0]
        # Pictures enter the residual stream by a way of their own.
        self.text_only = self.config is self.model.config

    def unfit(self) -> ModelError:
        return ModelError(
            f"A model of type {self.checkpoint.model_type} cannot be run a layer at a time, so it "
            "cannot be calibrated. Export it with --effort none."
        )

    def matrices(self, *, untie: bool) -> list[Matrix]:
        named: list[tuple[str, int | None, Any]] = []
        if untie or not self.tied:
            named.append((TABLE, None, self.table))
        for index, layer in enumerate(self.layers):
            named += [(name, index, m) for name, m in self.linears(index, layer).items()]
        named.append((HEAD, None, self.head))
        return [
            Matrix(name, len(m.weight), m.weight.shape[1], name.rpartition(".")[2], index)
            for name, index, m in named
        ]

    def linears(self, index: int, part: Any) -> dict[str, Any]:
        prefix = f"model.layers.{index}." if index < len(self.layers) else ""
        return {
            prefix + name: module
            for name, module in part.named_modules()
            if isinstance(module, nn.Linear) and name.rpartition(".")[2] not in _ROUTERS
        }

    def part(self, index: int) -> Any:
        """A float32 copy, free to be changed."""
        if index < len(self.layers):
            return self._copy(self.layers[index])
        return nn.Sequential(
            OrderedDict([("norm", self._copy(self.norm)), (HEAD, self._copy(self.head))])
        )

    def release(self) -> None:
        """Give back the memory of all that `part` can read again. The whole model is then wrong."""
        for module in [self.layers] if self.tied else [self.layers, self.head]:
            for name, weight in module.named_parameters(self.keys[module]):
                if name in self._shards:
                    weight.data = weight.new_zeros(()).expand(weight.shape)

    def _copy(self, module: Any) -> Any:
        copies: dict[int, Any] = {}
        for name, weight in module.named_parameters(self.keys[module]):
            values = weight.data
            if name in self._shards:
                # Opened anew, so that the pages of finished layers do not stay in this process.
                with safetensors.safe_open(self._shards[name], framework="pt") as file:
                    values = file.get_tensor(name)
            values = values.to(self.device).to(torch.float32, copy=True)
            if not values.sum().isfinite():
                raise ModelError(f"{name} has NaN or infinite values. Download the model again.")
            copies[id(weight)] = nn.Parameter(values, requires_grad=False)
        return copy.deepcopy(module, copies).to(self.device)

    @functools.cached_property
    def _shards(self) -> dict[str, Any]:
        shards: dict[str, Any] = {}
        # The weights of a model that transformers converts as it loads are not those on disk.
        conversions = getattr(self.model, "_weight_conversions", None) or []
        if not any(getattr(conversion, "operations", None) for conversion in conversions):
            for shard in self.checkpoint.shards:
                with safetensors.safe_open(shard, framework="pt") as file:
                    shards |= dict.fromkeys(file.keys(), shard)
        return shards

    def batch(self, tokens: Tensor) -> Batch:
        """Runs no layer."""
        hidden, arguments = [], []

        def record(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            hidden.append(x)
            arguments.append((args, kwargs))
            if len(arguments) == len(self.layers):
                raise _Finished
            return (x,) if self._gives_tuples else x

        _ = self._gives_tuples
        try:
            for layer in self.layers:
                layer.forward = record
            self.model(tokens, use_cache=False)
        except _Finished:
            return Batch(tokens, hidden[0].to(self.device), _sent(arguments, self.device))
        finally:
            for layer in self.layers:
                del layer.forward
        raise self.unfit()

    @functools.cached_property
    def _gives_tuples(self) -> bool:
        kinds = []

        def note(_: Any, __: Any, output: Any) -> None:
            kinds.append(isinstance(output, tuple))
            raise _Finished

        with self.layers[0].register_forward_hook(note), contextlib.suppress(_Finished):
            self.model(torch.zeros(1, 2, dtype=torch.long))
        return any(kinds)

    def logits(self, scores: Tensor) -> Tensor:
        """From what the head gives."""
        scale = getattr(self.config, "logit_scale", None) or 1
        scale /= getattr(self.config, "logits_scaling", None) or 1
        scores = scores if scale == 1 else scores * scale
        cap = getattr(self.config, "final_logit_softcapping", None)
        return (scores / cap).tanh() * cap if cap else scores


def _sent(value: Any, device: str) -> Any:
    """With every tensor in it on `device`."""
    if isinstance(value, dict):
        return {key: _sent(item, device) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(_sent(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor) else value


@contextlib.contextmanager
def watching(modules: Mapping[str, Any], see: Callable[[str, Tensor], Any]) -> Iterator[None]:
    """Call `see` with each module's name and input. A tensor that it returns is used instead."""
    with contextlib.ExitStack() as hooks:
        for name, module in modules.items():
            hook = functools.partial(lambda name, _, args: see(name, args[0]), name)
            hooks.enter_context(module.register_forward_pre_hook(hook))
        yield


@contextlib.contextmanager
def torch_settings() -> Iterator[None]:
    """Quiet, and without gradients. A calling program gets its own settings back."""
    threads, bars = torch.get_num_threads(), transformers.logging.is_progress_bar_enabled()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        transformers.logging.set_verbosity(verbosity)
        if bars:
            transformers.logging.enable_progress_bar()
