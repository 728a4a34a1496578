"""A model's twin: tiny and random, with every feature of its config."""

import copy
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

WINDOW, TRAINED_LENGTH = 96, 256
"""What a longer sliding window, and the length at which longrope switches, become."""
_VOCAB, _MOST_PARAMETERS = 320, 100_000_000
_SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
_WIDTHS = re.compile(r"(.*_)?intermediate_size(_mlp)?|block_ff_dim|ffn_dim|n_inner|.*_lora_rank")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_DROPPED = ("auto_map", "quantization_config", "architectures", "_name_or_path")

Config = dict[str, Any]


def twin_config(config: Config) -> Config:
    """The text model's config.json with small sizes. Heads keep their width, and the other keys
    their spelling, since an exporter may misread either."""
    whole = _parsed(config)
    real = whole.get_text_config()
    small = copy.deepcopy(config if real is whole else config["text_config"])
    small = {key: value for key, value in small.items() if key not in _DROPPED}

    def put(key: str, value: object) -> None:
        if key in small or key not in real.attribute_map:
            small[key] = value
        if key in real.attribute_map:
            small[real.attribute_map[key]] = value

    heads = real.num_attention_heads
    shared = getattr(real, "num_key_value_heads", None) or heads
    width = getattr(real, "head_dim", None) or real.hidden_size // heads
    small_shared = min(shared, 2)
    small_heads = small_shared * min(heads // shared, 2)
    square = width * heads == real.hidden_size
    put("model_type", real.model_type)
    put("hidden_size", small_heads * width if square else 192)
    put("num_attention_heads", small_heads)
    put("vocab_size", _VOCAB)
    if getattr(real, "num_key_value_heads", None):
        put("num_key_value_heads", small_shared)
    for number, name in enumerate(_SPECIAL):
        put(f"{name}_id", number)
    for key, value in (real.to_dict() | small).items():
        if type(value) is not int:
            continue
        if _WIDTHS.fullmatch(key):
            put(key, min(value, 128))
        elif key in _EXPERTS:
            put(key, min(value, max(4, 2 * (getattr(real, "n_group", None) or 1))))
        elif key == "num_experts_per_tok":
            put(key, min(value, 2))
    _shorten(small, real)
    layers, depth = real.num_hidden_layers, _depth(_parsed(small))
    put("num_hidden_layers", depth)
    return {k: v[:depth] if _per_layer(k, v, layers) else v for k, v in small.items()}


def write_twin(config: Config, folder: Path) -> Any:
    """Save a `twin_config` as a Hugging Face folder, and return its model in float32.

    The weights are exact in float16 and in bfloat16, so a 16-bit export rounds nothing.
    """
    parsed = _parsed(config)
    stored = parsed.dtype or torch.float32
    model = _made(parsed).eval()
    random = torch.Generator().manual_seed(0)
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            noise = torch.randn(weight.shape, generator=random)
            # Large, so that attention is sharp and a wrong position or mask moves the logits far.
            matrix = 1.5 * noise / weight.shape[-1] ** 0.5 if weight.ndim > 1 else None
            weight.copy_((weight + 0.2 * noise if matrix is None else matrix).bfloat16().half())
    copy.deepcopy(model).to(stored).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    _byte_tokenizer().save_pretrained(folder)
    return model


def _parsed(config: Config) -> Any:
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))


def _made(config: Any) -> Any:
    auto: Any = transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return auto.from_config(config, dtype=torch.float32, trust_remote_code=False)


def _shorten(small: Config, real: Any) -> None:
    """Bring what happens far into a text within reach of a short one."""
    context = getattr(real, "max_position_embeddings", None) or 2**31
    for key in ("sliding_window", "attention_chunk_size"):
        if WINDOW < (getattr(real, key, None) or 0) < context:
            small[key] = WINDOW
    rope, key = getattr(real, "rope_parameters", None) or {}, "original_max_position_embeddings"
    if rope.get("rope_type") == "longrope" and rope[key] > TRAINED_LENGTH:
        for holder in (small, small.get("rope_parameters"), small.get("rope_scaling")):
            if holder is small or (holder and key in holder):
                holder[key] = TRAINED_LENGTH


def _per_layer(key: str, value: object, layers: int) -> bool:
    return isinstance(value, list) and len(value) == layers and not key.endswith("_id")


def _depth(config: Any) -> int:
    """How many of the first layers hold one of each kind."""
    layers: int = config.num_hidden_layers
    with torch.device("meta"):
        weights = _made(config).state_dict()
    lists = [value for key, value in config.to_dict().items() if _per_layer(key, value, layers)]
    kinds = defaultdict(str, {n: repr([values[n] for values in lists]) for n in range(layers)})
    for name, weight in weights.items():
        if found := re.search(r"\.(\d+)\.(.*)", name):
            kinds[int(found[1])] += f"{found[2]}{weight.shape}"
    in_order = [kinds[number] for number in range(layers)]
    depth = max(min(2, layers), 1 + max(map(in_order.index, in_order)))
    if getattr(config, "num_kv_shared_layers", 0):  # these are counted from the end
        depth = layers
    if sum(weight.numel() for weight in weights.values()) * depth / layers > _MOST_PARAMETERS:
        raise ValueError("its config has sizes that we cannot make small")
    return depth


def _byte_tokenizer() -> Any:
    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    pieces = [*_SPECIAL.values(), *sorted(bytes_.alphabet())]
    model = tokenizers.models.BPE({piece: number for number, piece in enumerate(pieces)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = bytes_(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    wrapper: Any = transformers.PreTrainedTokenizerFast
    return wrapper(tokenizer_object=tokenizer, **_SPECIAL)
