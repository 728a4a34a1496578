"""ExecuTorch's C++ tokenizers, which are what a device runs."""

import contextlib
import dataclasses
import re
import struct
from pathlib import Path
from typing import Any

from edgewise_core.errors import ModelError
from edgewise_core.tokenizer_files import FileTokenizer, load_tokenizer
from edgewise_core.tokenizer_files.formats import Vocabulary


def read_tokenizer(path: Path, device_file: Path | None = None) -> FileTokenizer:
    """The tokenizer at `path`, llama2.c's included. With `device_file`, C++ encodes by that."""
    tokenizer = _read(path)
    if device_file is None:
        return tokenizer
    if device_file != path and (size := _read(device_file).vocab_size) != tokenizer.vocab_size:
        raise ModelError(
            f"{device_file} has {size:,} tokens and {path} has {tokenizer.vocab_size:,}. "
            "Give two forms of the same tokenizer, or --tokenizer_bin alone."
        )
    native = load_native(device_file)
    vocabulary = dataclasses.replace(tokenizer.vocabulary, encode=lambda text: encode(native, text))
    return dataclasses.replace(tokenizer, vocabulary=vocabulary)


def load_native(path: Path) -> Any:
    import pytorch_tokenizers

    # The runner's own order.
    for kind in ("CppHFTokenizer", "CppTiktoken", "CppSPTokenizer", "CppLlama2cTokenizer"):
        native = getattr(pytorch_tokenizers, kind)()
        if kind == "CppLlama2cTokenizer" and _llama2c_pieces(path) is None:
            break  # it takes any bytes for a vocabulary
        with contextlib.suppress(RuntimeError):
            native.load(str(path))
            return native
    raise ModelError(
        f"ExecuTorch's C++ tokenizers cannot load {path}, so a device cannot either. Give another "
        "form of the tokenizer, or drop --runner and --tokenizer_bin."
    )


def encode(native: Any, text: str, bos_count: int = 0) -> list[int]:
    try:
        return list(native.encode(text, bos_count, 0)) if text else []
    except RuntimeError as error:
        raise ModelError(
            f"ExecuTorch's C++ tokenizer cannot encode the text that starts {text[:60]!r}, so a "
            "device cannot either. Drop --runner and --tokenizer_bin to score it."
        ) from error


def _read(path: Path) -> FileTokenizer:
    # Llama 3's tiktoken file is often renamed tokenizer.bin, so the name does not settle it.
    if path.suffix.lower() != ".bin" or (pieces := _llama2c_pieces(path)) is None:
        return load_tokenizer(path)
    _, bos, eos = struct.unpack_from("<3I", path.read_bytes())
    native = load_native(path)
    ids = {piece.decode(errors="replace").strip("\n"): id_ for id_, piece in enumerate(pieces)}
    spelled = [
        bytes.fromhex(byte[1].decode()) if (byte := re.fullmatch(rb"<0x(\w\w)>", piece)) else piece
        for piece in pieces
    ]

    def decode(tokens: list[int]) -> str:
        # The C++ decoder cannot return a token that is part of a character.
        return b"".join(spelled[id_] for id_ in tokens).decode(errors="replace").removeprefix(" ")

    vocabulary = Vocabulary(
        size=len(pieces),
        encode=lambda text: encode(native, text),
        decode=decode,
        token_id=ids.get,
        special_ids=frozenset({0, bos, eos}),
        before=[bos],
    )
    return FileTokenizer(
        vocabulary=vocabulary, bos_id=bos, eos_id=eos, stop_ids=frozenset({eos}), chat=None
    )


def _llama2c_pieces(path: Path) -> list[bytes] | None:
    """Four uint32 (size, BOS, EOS, longest), then each piece's score, length and bytes."""
    data, offset = path.read_bytes(), 16
    pieces: list[bytes] = []
    with contextlib.suppress(struct.error):
        size, bos, eos, _ = struct.unpack_from("<4I", data)
        while offset < len(data):
            (length,) = struct.unpack_from("<I", data, offset + 4)
            pieces.append(data[offset + 8 : offset + 8 + length])
            offset += 8 + length
        if offset == len(data) and max(bos, eos) < size == len(pieces):
            return pieces
    return None
