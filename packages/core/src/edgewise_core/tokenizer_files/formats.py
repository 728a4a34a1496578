"""The three vocabulary formats, each read by the library that owns it."""

import base64
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgewise_core.errors import ModelError
from edgewise_core.tokenizer_files.config import MOST_TOKENS, TokenizerConfig


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    size: int
    encode: Callable[[str], list[int]]
    """Adds nothing, and reads special tokens in the text as such."""
    decode: Callable[[list[int]], str]
    """Spells special tokens out."""
    token_id: Callable[[str], int | None]
    special_ids: frozenset[int]
    before: Sequence[int] = ()
    after: Sequence[int] = ()
    """What the model expects before and after a text."""
    bos_id: int | None = None
    stop_ids: Sequence[int] = ()
    """BOS and the stop ids, EOS first, where the format itself gives them."""


def read_tokenizer_json(path: Path, config: TokenizerConfig) -> Vocabulary:
    from tokenizers import AddedToken, Tokenizer, pre_tokenizers

    tokenizer = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # lm-eval's scores come from transformers' ids, so follow it where it overrules the file.
    if config.rebuilt_as == "GPT2Tokenizer":
        space = bool(config.settings.get("add_prefix_space"))
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=space)
    elif config.rebuilt_as == "LlamaTokenizer" and "ByteLevel" not in str(tokenizer.decoder):
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", config.llama_space, split=False)
    flags = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")
    tokenizer.add_tokens(
        [
            AddedToken(**{flag: token[flag] for flag in flags if flag in token})
            for _, token in sorted(config.added.items())
        ]
    )
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_special_tokens([t for t in config.named_tokens.values() if t not in known])

    added = tokenizer.get_added_tokens_decoder()
    sample = tokenizer.encode("a")
    own = [index for index, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    before, after = sample.ids[: own[0]], sample.ids[own[-1] + 1 :]
    return Vocabulary(
        size=max(tokenizer.get_vocab().values()) + 1,
        encode=lambda text: tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids,
        decode=lambda ids: tokenizer.decode(ids, skip_special_tokens=False),
        token_id=tokenizer.token_to_id,
        special_ids=frozenset(id_ for id_, token in added.items() if token.special),
        before=before,
        after=after,
        bos_id=before[0] if before else None,
    )


def read_sentencepiece(path: Path, config: TokenizerConfig) -> Vocabulary:
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=path.read_bytes())
    # Protocol buffers merge what is appended: normalizer_spec.add_dummy_prefix = false.
    unspaced = SentencePieceProcessor(model_proto=path.read_bytes() + b"\x1a\x02\x18\x00")
    count = model.get_piece_size()
    marks = [id_ for id_ in range(count) if model.is_control(id_) or model.is_unknown(id_)]
    added = {id_: model.id_to_piece(id_) for id_ in marks}
    added |= {id_: token["content"] for id_, token in config.added.items()}
    added_ids = {text: id_ for id_, text in added.items()}
    splitter = re.compile(f"({'|'.join(map(re.escape, sorted(added_ids, key=len)[::-1]))})")

    def encode(text: str) -> list[int]:
        ids = []
        for index, part in enumerate(splitter.split(text)):
            if index % 2:
                ids.append(added_ids[part])
            elif config.rebuilt_as != "LlamaTokenizer":
                ids += model.encode(part)
            elif part:
                spaced = config.llama_space in (("always", "first") if index == 0 else ("always",))
                ids += unspaced.encode(" " + part.removeprefix(" ") if spaced else part)
        return ids

    def decode(ids: list[int]) -> str:
        text, start = "", 0
        for end in [*(index for index, id_ in enumerate(ids) if id_ in added), len(ids)]:
            text += (unspaced if start else model).decode(ids[start:end])
            text += added[ids[end]] if end < len(ids) else ""
            start = end + 1
        return text

    def token_id(text: str) -> int | None:
        id_: int = added_ids.get(text, model.piece_to_id(text))
        return id_ if text in added_ids or model.id_to_piece(id_) == text else None

    bos = [model.bos_id()] if model.bos_id() >= 0 else []
    eos = [model.eos_id()] if model.eos_id() >= 0 else []
    return Vocabulary(
        size=max(count, max(added) + 1),
        encode=encode,
        decode=decode,
        token_id=token_id,
        special_ids=frozenset(marks) | {i for i, t in config.added.items() if t.get("special")},
        # Models that ship this file alone are of Llama 2's kind, trained with BOS.
        before=bos if config.settings.get("add_bos_token", not config.settings) else [],
        after=eos if config.settings.get("add_eos_token") else [],
        bos_id=bos[0] if bos else None,
        stop_ids=eos,
    )


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_NOT_WORDS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LLAMA3_PATTERN = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_NOT_WORDS}"
MOONLIGHT_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?"
    rf"|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|{_NOT_WORDS}"
)
_LLAMA3_RANKS = 128_000
_LLAMA3_NAMES = (
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
    *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
    *("eom_id", "eot_id", "python_tag", *(f"reserved_special_token_{n}" for n in range(3, 248))),
)


def read_tiktoken(path: Path, config: TokenizerConfig) -> Vocabulary:
    """The file holds ranks only. The split pattern and special tokens belong to the model."""
    import tiktoken

    # tiktoken's own loader caches by path, and would return an edited file's old ranks.
    fields = path.read_text(encoding="utf-8-sig").split()
    pairs = zip(fields[::2], fields[1::2], strict=True)
    ranks = {base64.b64decode(piece, validate=True): int(rank) for piece, rank in pairs}
    added = {id_: token["content"] for id_, token in config.added.items()}
    pattern, llama3 = config.settings.get("split_pattern"), False
    if pattern is None and "<|im_middle|>" in added.values():
        pattern = MOONLIGHT_PATTERN
    elif pattern is None and len(ranks) == _LLAMA3_RANKS:
        pattern, llama3 = LLAMA3_PATTERN, True
        added = added or {len(ranks) + n: f"<|{name}|>" for n, name in enumerate(_LLAMA3_NAMES)}
    elif pattern is None:
        raise ModelError(
            f"{path} is a tiktoken file, which does not say how text is split, and it is not "
            "Llama 3's, nor Moonlight's with its tokenizer_config.json. Use the model's "
            'tokenizer.json, or put its regular expression under "split_pattern" in a '
            "tokenizer_config.json beside the file."
        )
    count = max(ranks.values()) + 1
    # tiktoken panics on these, past any handler of exceptions.
    if count > MOST_TOKENS or min(ranks.values()) < 0 or len(set(ranks.values())) < len(ranks):
        raise ValueError(f"its ranks must differ, and lie from 0 to {MOST_TOKENS - 1:,}")
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError("some bytes have no token")
    size = max(count, max(added, default=0) + 1)
    names = {added.get(id_, f"<|reserved_token_{id_}|>"): id_ for id_ in range(count, size)}
    encoding = tiktoken.Encoding(
        path.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=names
    )
    plain = {id_ for id_, token in config.added.items() if token.get("special") is False}
    return Vocabulary(
        size=size,
        encode=lambda text: encoding.encode(text, allowed_special="all"),
        decode=encoding.decode,
        token_id=lambda text: names.get(text, ranks.get(text.encode())),
        special_ids=frozenset(names.values()) - plain,
        before=[count] if llama3 else [],
        bos_id=count if llama3 else None,
        stop_ids=[count + 1, count + 8, count + 9] if llama3 else [],
    )
