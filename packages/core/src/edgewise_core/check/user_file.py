"""Reading the user's own conversations or text."""

import collections
import dataclasses
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgewise_core.check.samples import Sample
from edgewise_core.errors import UsageError
from edgewise_core.system.text import check_nesting, json_values, read_text

MOST_MB, MOST_SAMPLES = 64, 200_000
MOST_CHARACTERS = 1_000_000
"""Of one conversation, which is tokenised whole."""
_STARTS_AS_JSON = re.compile(r'[\s\ufeff]*(\[\s*)*\{\s*"')
# Up to 4,000 characters, which end with a line if they can, or else with a word.
_PIECE = re.compile(r".{1,4000}\Z|.{2000,3999}\n|.{2000,4000}(?=\s)|.{4000}", re.DOTALL)
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "developer": "system",
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "function": "tool",
    "observation": "tool",
}
_FORMS = 'Write {"messages": [{"role": "user", "content": "..."}]} or {"text": "..."} on each line.'


def read_samples(path: Path) -> list[Sample]:
    """From JSON Lines or a JSON list, in OpenAI's or ShareGPT's form; or from plain text, of which
    each paragraph is a sample."""
    text = read_text(path, MOST_MB, "Give a part of it.")
    samples = list(itertools.islice(_samples(text, path), MOST_SAMPLES + 1))
    if len(samples) > MOST_SAMPLES:
        raise UsageError(f"{path} has over {MOST_SAMPLES:,} texts. Give a part of it.")
    if not samples:
        raise UsageError(f"{path} is empty. Give text, or conversations as JSON Lines.")
    # A place names its sample, and a line can hold several.
    counts = collections.Counter[str]()
    for index, sample in enumerate(samples):
        counts[sample.place] += 1
        if (count := counts[sample.place]) > 1:
            samples[index] = dataclasses.replace(sample, place=f"{sample.place}, part {count}")
    return samples


def _samples(text: str, path: Path) -> Iterator[Sample]:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or _STARTS_AS_JSON.match(text):
        for place, value in json_values(text, path):
            try:
                sample = _sample(place, value)
            except UsageError as error:
                raise UsageError(f"{place}: {error}") from None
            yield from [sample] if sample.messages else _pieces(place, sample.text)
        return
    line, start = 1, 0
    for gap in re.finditer(r"\n\s*\n|\Z", text):
        if words := text[start : gap.start()].replace("\ufeff", "").strip("\n").rstrip():
            yield from _pieces(f"{path}, line {line}", words)
        line, start = line + text.count("\n", start, gap.end()), gap.end()


def _pieces(place: str, text: str) -> list[Sample]:
    """A book in one paragraph would count as one text, and only as far as the context goes."""
    pieces = filter(str.strip, _PIECE.findall(text))
    return [Sample(place=place, kind="text", text=piece) for piece in pieces]


def _sample(place: str, value: Any) -> Sample:
    fields = _lower(value) if isinstance(value, dict) else {"text": value}
    turns = fields.get("messages") or fields.get("conversations")
    if not turns and isinstance(text := fields.get("text"), str) and text.strip():
        return Sample(place=place, kind="text", text=text)
    if not turns or not isinstance(turns, list):
        raise UsageError(f"This is neither a conversation nor a text. {_FORMS}")
    messages = [_message(turn) for turn in turns]
    if sum(len(message["content"]) + 1 for message in messages) > MOST_CHARACTERS:
        raise UsageError(f"This conversation has over {MOST_CHARACTERS:,} characters. Shorten it.")
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _content(fields["system"])})
    if not any(message["role"] == "user" for message in messages):
        raise UsageError("This conversation has no turn of the user's. Add one.")
    tools = _objects(fields.get("tools") or [], "tools")
    # ShareGPT lists bare functions, and templates expect OpenAI's wrapping.
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]
    kind = "chat with tools" if tools else "chat"
    return Sample(place=place, kind=kind, messages=messages, tools=tools or None)


def _message(turn: Any) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise UsageError(f"A message must be an object in braces. {_FORMS}")
    fields = _lower(turn)
    speaker = str(fields.pop("role", fields.pop("from", None))).strip().lower()
    if speaker not in _ROLES:
        raise UsageError(f"A message has the role {speaker!r}. Use one of {', '.join(_ROLES)}.")
    content = fields.pop("content", fields.pop("value", None))
    calls = fields.pop("tool_calls", None)
    if speaker == "function_call":
        calls, content = content, None
    if calls:
        fields["tool_calls"] = [_call(call) for call in _objects(calls, "tool calls")]
        content = content or ""
    return {"role": _ROLES[speaker], "content": _content(content), **fields}


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError('A tool call has no name. Write {"name": "...", "arguments": {...}}.')
    # OpenAI keeps the arguments as JSON text, which a template would quote a second time.
    arguments, *_ = _objects(function.get("arguments") or {}, "arguments of a tool call") or [{}]
    function = {"name": function["name"], "arguments": arguments}
    return {
        **({"id": call["id"]} if "id" in call else {}),
        "type": "function",
        "function": function,
    }


def _content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise UsageError(f"A message has no text as its content. {_FORMS}")
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise UsageError("A message has a part that is not text, such as a picture. Remove it.")
    return "".join(map(str, texts))


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """One object or a list of them, which may be written as JSON text."""
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UsageError(f"The {what} are not valid JSON. Mend them.") from None
    check_nesting(value, f"In the {what}")
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise UsageError(f"The {what} must be objects in braces.")
    return items


def _lower(fields: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in fields.items()}
