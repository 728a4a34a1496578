"""Lowering a model to XNNPACK in the time of a single layer.

ExecuTorch traces a graph about ten times on its way to a file, so its time grows with the number
of layers. Layers share a graph: one is lowered, and linked once for each layer's weights.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from edgewise_et_eval.export import modules
from edgewise_et_eval.export.link import Filled, Linker
from edgewise_et_eval.export.parts import decoder_part, lower_part, stored, stored_weights
from edgewise_et_eval.export.recipe import Recipe
from edgewise_et_eval.pre_export.huggingface import Converted
from edgewise_et_eval.pre_export.image_encoder import ImageEncoder, to_8_bits
from edgewise_quant import Grid, Quantised, round_matrix

Step = Callable[[str], None]
_TABLE, _HEAD = "tok_embeddings.weight", "output.weight"
_SAME_INPUT = (
    ("attention.wq", "attention.wk", "attention.wv"),
    ("attention.wo",),
    ("feed_forward.w1", "feed_forward.w3"),
    ("feed_forward.w2",),
)


@dataclasses.dataclass(frozen=True)
class _Weights:
    """The calibrated codes where there are any, or else the source on the recipe's grids."""

    source: Converted
    recipe: Recipe
    quantised: Quantised | None

    def grid(self, name: str) -> Grid | None:
        if self.source.weights[name].ndim < 2:
            return None
        chosen = self.quantised.grids if self.quantised else {}
        usual = self.recipe.table if name == _TABLE else self.recipe.linear
        return chosen.get(self.source.origins[name][0], usual)

    def linear(self, module: str) -> tuple[int, int, Grid | None, bool]:
        rows, columns = self.source.weights[f"{module}.weight"].shape
        return rows, columns, self.grid(f"{module}.weight"), f"{module}.bias" in self.source.weights

    def stored(self, prefix: str, *names: str) -> dict[str, bytes]:
        """These weights, or all that start with `prefix`, by the rest of their names."""
        found: dict[str, bytes] = {}
        for name in names or [name for name in self.source.weights if name.startswith(prefix)]:
            (module, rows), values = self.source.origins[name], self.source.weights[name]
            if (grid := self.grid(name)) is None:
                found |= stored(name.removeprefix(prefix), values.float())
                continue
            if self.quantised and module in self.quantised.grids:
                rounded = self.quantised.matrix(module).take(rows)
            else:
                rounded = round_matrix(values.float().numpy(), grid)
            codes, scales = map(torch.from_numpy, (rounded.codes, rounded.scales))
            found |= stored(name.removeprefix(prefix), codes, scales, grid.bits)
        return found


def step_count(source: Converted) -> int:
    return 2 + len(source.structure.ropes) + (len(source.encoder.blocks) if source.encoder else 0)


def lower(source: Converted, recipe: Recipe, quantised: Quantised | None, step: Step) -> Any:
    """The .pte file's bytes, as a Cord. `step` is told of each of `step_count` steps."""
    step("lowering to XNNPACK")
    shape, weights = source.structure, _Weights(source, recipe, quantised)
    block, length, size = shape.block, shape.length, shape.config.vocab_size
    part = functools.partial(decoder_part, max_call=recipe.max_call)
    table = part(modules.Table, size, block.dim, weights.grid(_TABLE), shape.embedding_scale)
    angles = part(modules.Angles, block.dim, block.rotary_dim, length)
    windows = {w: part(modules.Window, block.dim, w, length) for w in shape.windows if w}
    layers = {w: part(modules.Layer, block, recipe.linear, length, bool(w)) for w in shape.windows}
    head = weights.grid(_HEAD), shape.logit_scale, recipe.all_rows
    tail = part(modules.Tail, size, block.dim, block.norm_eps, *head)
    decoder = [angles, *windows.values(), *layers.values(), tail]

    linker = Linker()
    if source.encoder:
        _link_encoder(linker, source.encoder, bool(recipe.linear), step)
        linker.begin(table)
        inputs = linker.inputs_of(table)
        rows = linker.call(table, inputs, weights.stored("tok_embeddings."))
        linker.end("token_embedding", inputs, rows, (table, table))
        linker.begin(*decoder)
        hidden, start = inputs = linker.inputs_of(angles)
    else:
        linker.begin(table, *decoder)
        tokens, start = inputs = [*linker.inputs_of(table), linker.inputs_of(angles)[1]]
        (hidden,) = linker.call(table, [tokens], weights.stored("tok_embeddings."), at="table")
    turns = {}
    for kind in dict.fromkeys(shape.ropes):
        cos, sin = source.angles[kind]
        tables = stored("cos", cos) | stored("sin", sin)
        turns[kind] = linker.call(angles, [hidden, start], tables, at=("angles", kind))
    masks = {w: linker.call(one, [hidden, start], at=("mask", w)) for w, one in windows.items()}

    for index, (window, kind) in enumerate(zip(shape.windows, shape.ropes, strict=True)):
        step(f"layer {index + 1}")
        prefix = f"layers.{index}."
        own, others = weights.stored(prefix), dict[tuple[str, ...], Filled]()
        for names in _SAME_INPUT:
            each = [weights.linear(prefix + name) for name in names]
            if any(grid != recipe.linear for _, _, grid, _ in each):
                others[names] = (
                    part(modules.Linears, *each),
                    {
                        key.replace(name, str(number)): own.pop(key)
                        for number, name in enumerate(names)
                        for key in list(own)
                        if key.startswith(name)
                    },
                )
        (hidden,) = linker.call(
            layers[window],
            [hidden, start, *turns[kind], *masks.get(window or 0, [])],
            own,
            at=index % 2,
            instead=others,
        )
    step("writing")
    logits = linker.call(tail, [hidden], weights.stored("", "norm.weight", _HEAD))
    linker.end("text_decoder" if source.encoder else "forward", inputs, logits, (angles, tail))
    notes = lower_part(torch.nn.Identity(), (torch.zeros(1),), metadata=dict(recipe.metadata))
    return linker.serialise(notes)


def _link_encoder(linker: Linker, encoder: ImageEncoder, quantise: bool, step: Step) -> None:
    def ready(module: Any) -> Any:
        return to_8_bits(module) if quantise else module

    # The linker finds weights by content, so no two may be alike.
    stand_in, random = copy.deepcopy(encoder.blocks[0]), torch.Generator().manual_seed(1)
    for weight in stand_in.parameters():
        weight.normal_(generator=random)
    pixels = torch.zeros(encoder.shape)
    patches = encoder.stem(pixels).contiguous()
    stem = lower_part(encoder.stem, (pixels,))
    block, top = (lower_part(ready(module), (patches,)) for module in (stand_in, encoder.top))
    linker.begin(stem, block, top)
    inputs = linker.inputs_of(stem)
    hidden = linker.call(stem, inputs, at="stem")
    for index, real in enumerate(encoder.blocks):
        step(f"image layer {index + 1}")
        hidden = linker.call(block, hidden, stored_weights(ready(real)), at=index % 2)
    linker.end("vision_encoder", inputs, linker.call(top, hidden), (stem, top))
