"""Converts OpenAI's and ShareGPT's messages and tools to the form that chat templates take."""

import json
from typing import Any

from lmstream.data.texts.fields import as_number, as_text, kind_of, value_of
from lmstream.data.texts.records import BadRecordError, Reason

Message = dict[str, Any]

ASSISTANT, TOOL = "assistant", "tool"
ROLES = frozenset({"system", "developer", "user", ASSISTANT, TOOL, "ipython"})
# Logs of real models hold such calls even in undamaged files, so they do not count as bad texts.
BROKEN_CALL = "with a tool call whose arguments are not JSON"
UNWANTED = 'with "label": false'
HAS_MEDIA = "with an image, a sound or a video"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
MEDIA_FIELDS = ("image", "images", "image_url", "audio", "audios", "video", "videos")

_MEDIA_PARTS = (*MEDIA_FIELDS, "input_image", "input_audio", "audio_url", "video_url")
_CALL = "function_call"
_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(["gpt", "model", "bot", "chatgpt", "bard", "bing", "ai"], ASSISTANT),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], TOOL),
    "tool_call": _CALL,
}
_WEIGHT_FIELDS = ("weight", "train", "loss")  # OpenAI's name, and those of other trainers
_HOW_TO_WRITE = 'write each message as {"role": "user", "content": "…"}'


def read_messages(given: list[Any]) -> list[Message]:
    messages: list[Message] = []
    for message in map(_read_message, given):
        if message["role"] == _CALL:
            calls = _read_calls(from_json(message["content"], _CALL))
            message |= {"role": ASSISTANT, "content": "", "tool_calls": calls}
            last = messages[-1] if messages else {}
            # Join the call to the reply before it. The model would stop at an end token between them.
            if last.get("role") == ASSISTANT and weight_of(last) == weight_of(message):
                last["tool_calls"] = [*last.get("tool_calls", ()), *calls]
                continue
        messages.append(message)
    return messages


def read_tools(given: Any, field: str, bare: bool) -> list[Any] | None:
    """Parses a list of tools. With `bare`, it wraps plain function descriptions, as ShareGPT writes them."""
    if not given or not (tools := from_json(given, field)):
        return None
    if not isinstance(tools, list):
        raise BadRecordError(Reason.MALFORMED, f'"{field}" holds {kind_of(tools)}, not a list')
    tools = [_parse_object(each, field) for each in tools]
    return [_as_function(each) for each in tools] if bare else tools


def from_json(given: Any, field: str, reason: str = Reason.MALFORMED) -> Any:
    """Parses a value if it is JSON text, as table cells and OpenAI's `arguments` are."""
    if not isinstance(given, str):
        return given
    try:
        return json.loads(given, strict=False)
    except (ValueError, RecursionError):
        advice = f'"{field}" holds text that is not JSON; write it with json.dumps'
        raise BadRecordError(reason, advice) from None


def weight_of(message: Message) -> float | None:
    """Returns the message's loss weight: 1 if it has none, and None if the weight is not a number."""
    for name in _WEIGHT_FIELDS:
        if name in message:
            weight = message[name]
            return float(weight) if isinstance(weight, bool) else as_number(str(weight))
    return 0.0 if is_unwanted(message) else 1.0


def refuse_media(record: dict[str, Any]) -> None:
    """Raises if a record or a message has more than text. The reply would describe what the model lacks."""
    parts = record.get("content")
    kinds = [part.get("type") for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
    found = [name for name in MEDIA_FIELDS if record.get(name)] + [x for x in kinds if x in _MEDIA_PARTS]
    if found:
        raise BadRecordError(HAS_MEDIA, f'it has "{found[0]}", and task=chat trains on text alone')


def is_unwanted(record: dict[str, Any]) -> bool:
    """Whether a record or a message is labelled as a bad example, as in KTO's data. CSV has it as text."""
    return "label" in record and str(record["label"]).lower() == "false"


def function_of(call: Any) -> dict[str, Any]:
    """Returns the dict with the function's name and other details, from a tool or a tool call."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {"name": call}


def with_arguments(call: Any, arguments: Any) -> Any:
    function = function_of(call) | {"arguments": arguments}
    return call | {"function": function} if "function" in call else function


def _read_message(given: Any) -> Message:
    message = _without_nulls(_parse_object(given, "messages"))
    if len(message) > 2 or isinstance(message.get("content"), list):
        refuse_media(message)
    if calls := message.pop("tool_calls", None):
        calls = [_with_parsed_arguments(each) for each in _as_list(from_json(calls, "tool_calls"))]
    elif call := message.pop(_CALL, None):
        calls = _read_calls(from_json(call, _CALL))
    if calls:
        message["tool_calls"] = calls
    role, key = message.get("role") or message.get("from"), "content" if "content" in message else "value"
    if not isinstance(content := message.get(key, ""), str) and not _is_text_parts(content):
        role = as_text(role, "role").strip().lower()
        if _ROLE_ALIASES.get(role, role) in (TOOL, _CALL):
            message[key] = json.dumps(content, ensure_ascii=False)
    return _normalise(message)


def _without_nulls(given: Any) -> Message:
    if not isinstance(given, dict):
        raise BadRecordError(Reason.MALFORMED, _HOW_TO_WRITE)
    return {name: value for name, value in given.items() if value is not None}


def _normalise(message: Message) -> Message:
    role = as_text(message.pop("role", None) or message.pop("from", None), "role").strip().lower()
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    if isinstance(content, list):
        content = "".join(as_text(value_of(part, "text", ""), "text") for part in content)
    return {"role": _ROLE_ALIASES.get(role, role), "content": as_text(content, "content"), **message}


def _is_text_parts(content: Any) -> bool:
    parts = content if isinstance(content, list) else []
    return bool(parts) and all(isinstance(each, dict) and each.keys() <= {"type", "text"} for each in parts)


def _read_calls(given: Any) -> list[Any]:
    calls = _as_list(given)
    if not calls or not all(isinstance(each, dict) and "name" in function_of(each) for each in calls):
        raise BadRecordError(Reason.MALFORMED, f'write a {_CALL} as {{"name": "…", "arguments": {{…}}}}')
    return [_with_parsed_arguments(_as_function(each)) for each in calls]


def _with_parsed_arguments(call: Any) -> Any:
    call = _parse_object(call, "tool_calls")
    arguments = function_of(call).get("arguments")
    if not isinstance(arguments, str):
        return call
    if isinstance(arguments := from_json(arguments.strip() or "{}", "arguments", BROKEN_CALL), str):
        raise BadRecordError(BROKEN_CALL, '"arguments" is encoded twice; write it as an object')
    return with_arguments(call, arguments)


def _as_function(given: Any) -> Any:
    is_bare = isinstance(given, dict) and "function" not in given
    return {"type": "function", "function": given} if is_bare else given


def _parse_object(given: Any, field: str) -> Any:
    """Parses an object that is stored as JSON text, as the items of a Parquet list may be."""
    return from_json(given, field) if isinstance(given, str) and given.startswith("{") else given


def _as_list(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]
