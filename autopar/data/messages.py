"""One form for a conversation, whichever way its row spells it."""

import json
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any
from unicodedata import normalize

from autopar.data.sources import IMAGE_COLUMNS, JSON_DECODER, may_mask
from autopar.errors import InputError
from autopar.models.images import IMAGE_FAMILIES

Message = dict[str, Any]

_ROLES = ("system", "user", "assistant")
_OTHER_NAMES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model"), "assistant")
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT gives a tool call as a message of its own
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_WEIGHT_KEYS = ("weight", "train", "training", "loss")
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_PLACES = (
    "image",
    "image_url",
    "path",
    "url",
)  # The keys under which a part may say where its image is.
_IMAGE_TAG = "<image>"  # LLaVA's and LLaMA-Factory's rows write this in a message's text.
IMAGE_MARK = "\U0010fff3"  # A private-use character, which stands for an image in a message's content.


@dataclass(frozen=True)
class Conversation:
    """Every message has a role and a string as its content.

    Reasoning is under `reasoning_content`, and a tool call's arguments are an object.
    """

    messages: list[Message]
    learned: list[int]  # the places of the answers to learn
    tools: list[dict[str, Any]] | None = None
    images: tuple[Any, ...] = ()  # One for each IMAGE_MARK: as the row gives it, or once read, a RowImage.

    @property
    def image_count(self) -> int:
        return sum(message["content"].count(IMAGE_MARK) for message in self.messages) if self.images else 0


def _images_in(row: dict[str, Any]) -> list[Any]:
    """Lists the images in a row's own column."""
    given = _take({key: row[key] for key in IMAGE_COLUMNS if key in row}, "the row")
    return given if isinstance(given, list) else [given] if given else []


def conversation_of(row: dict[str, Any], kind: str, takes_images: bool = False) -> Conversation:
    """The conversation in a row, where `kind` is the key by which the row was recognised."""
    prompt_length, in_parts = 0, list[Any]() if takes_images else None
    if kind == "prompt":
        prompt = _messages_under(row, "prompt", "user")
        given, prompt_length = prompt + _messages_under(row, "completion", "assistant"), len(prompt)
    else:
        given = _alpaca_messages(row) if kind == "instruction" else _messages_under(row, kind)
    messages, learned = [], []
    for place, each in enumerate(given):
        message, has_weight = _normalised(each, f"message {place + 1}", in_parts)
        messages.append(message)
        if message["role"] == "assistant" and has_weight and place >= prompt_length:
            learned.append(place)
    if not any(message["role"] == "assistant" for message in messages[prompt_length:]):
        raise InputError("no message has the role assistant, so there is nothing to learn")
    if kind != "messages" and row.get("system"):
        system = _normalised({"role": "system", "content": row["system"]}, "system")[0]
        if messages[0]["role"] != "system":
            messages, learned = [system, *messages], [place + 1 for place in learned]
        elif messages[0] != system:
            raise InputError("system differs from the first message, whose role is system too; keep one")
    tools = _decoded(row.get("tools"), "tools") or None
    if tools and isinstance(tools, list):
        tools = [_decoded(tool, "tools") for tool in tools]
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise InputError("tools must be a list of objects, each a tool's JSON schema")
    _check_is_json([messages, tools])
    images = () if in_parts is None else _placed_images(messages, in_parts, _images_in(row))
    return Conversation(messages, learned, tools, images)


def _placed_images(messages: list[Message], in_parts: list[Any], listed: list[Any]) -> tuple[Any, ...]:
    """Returns the images in order, and marks where those of the row's column stand, unless parts do.

    `in_parts` has each image part's own image, or None where it takes the next of those `listed`.
    """
    if listed and not in_parts:
        tags = sum(message["content"].count(_IMAGE_TAG) for message in messages)
        for message in messages:
            message["content"] = message["content"].replace(_IMAGE_TAG, IMAGE_MARK)
        if not tags and (first := next((each for each in messages if each["role"] == "user"), None)):
            first["content"], tags = IMAGE_MARK * len(listed) + first["content"], len(listed)
        in_parts = [None] * tags
    if (places := in_parts.count(None)) != len(listed) and listed != in_parts:
        raise InputError(
            f"the row lists {len(listed)} images, and its messages have a place for {places}; "
            f'give each an {_IMAGE_TAG} or a part {{"type": "image"}}'
        )
    if in_parts and sum(message["content"].count(IMAGE_MARK) for message in messages) != len(in_parts):
        raise InputError(f"a message has the private-use character {IMAGE_MARK!a}; remove it")
    for place, message in enumerate(messages if in_parts else (), 1):
        if message["role"] == "assistant" and IMAGE_MARK in message["content"]:
            raise InputError(
                f"message {place} is an answer with an image, which a model cannot learn to write"
            )
    waiting = iter(listed)
    return tuple(next(waiting) if image is None else image for image in in_parts)


def _messages_under(row: dict[str, Any], key: str, role_of_text: str | None = None) -> list[Any]:
    value = row.get(key)
    if isinstance(value, str) and role_of_text:
        return [{"role": role_of_text, "content": value}]
    if not isinstance(value, list):
        raise InputError(f"{key} must be a list of objects with role and content")
    return value


def _alpaca_messages(row: dict[str, Any]) -> list[Message]:
    extra, history = row.get("input"), row.get("history") or []
    texts = {"instruction": row["instruction"], "input": "" if extra is None else extra}
    for key, text in (texts | {"output": row.get("output")}).items():
        if not isinstance(text, str):
            raise InputError(f"a row with instruction needs {key} as a string")
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise InputError("history must be a list of [question, answer] pairs")
    pairs = [*history, ["\n\n".join(filter(None, texts.values())), row["output"]]]
    return [
        {"role": role, "content": text}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _normalised(given: Any, name: str, images: list[Any] | None = None) -> tuple[Message, bool]:
    """The message in the one form, and whether its weight lets it be learned."""
    # Templates ask whether a key is there, so a null counts as absent.
    rest = (
        {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    )
    role = _role(_take(rest, name, "role", "from"), name)
    content, calls = _take(rest, name, "content", "value"), _take(rest, name, "tool_calls", "function_call")
    reasoning, weight = _take(rest, name, *_REASONING_KEYS), _take(rest, name, *_WEIGHT_KEYS)
    if weight not in (None, 0, 1):
        raise InputError(f"{name} has the weight {weight!r:.40}; give 1 to learn it, or 0 not to")
    for key in rest:
        if role == "assistant" and (may_mask(key) or key.strip().lower() in _WEIGHT_KEYS):
            raise InputError(f"{name} has {key}, which is not read; remove it, or give weight, 1 or 0")
    if role in _CALL_ROLES and not calls:
        content, calls = None, content
    if role == "tool" and isinstance(content, dict):
        _check_is_json(content)
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        content, thoughts = _joined_parts(content, name, images)
        reasoning = _take({"reasoning": reasoning, "thinking parts": thoughts}, name)
    if content is None and (calls or reasoning or rest.get("function_calls")):
        content = ""
    if not isinstance(content, str) or not isinstance(reasoning, str | None):
        raise InputError(f"{name} needs content, and any reasoning, as a string")
    message = {"role": "assistant" if role in _CALL_ROLES else role, "content": content} | rest
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls := _decoded(calls, f"the tool calls of {name}"):
        message["tool_calls"] = [
            _call(call, name) for call in (calls if isinstance(calls, list) else [calls])
        ]
    return message, weight != 0


def _take(values: dict[str, Any], name: str, *keys: str) -> Any:
    """Removes a value that has several names: the `keys`, or all. An empty one yields to another."""
    found = {key: values.pop(key) for key in keys or list(values) if key in values}
    filled = {key: value for key, value in found.items() if value not in (None, "", [])}
    first = next(iter((filled or found).values()), None)
    if any(value is not first and value != first for value in filled.values()):
        raise InputError(f"{name} has {' and '.join(filled)}, which differ; keep one")
    return first


def _role(given: Any, name: str) -> str:
    if not isinstance(given, str):
        raise InputError(f"{name} needs a role, such as user or assistant")
    role = given.strip().lower()
    role = _OTHER_NAMES.get(role, role)
    # Templates have roles of their own, but would also take a misspelt one.
    if role not in _ROLES and (near := get_close_matches(normalize("NFKC", role), _ROLES, n=1, cutoff=0.85)):
        raise InputError(f"{name} has the role {role!r}; did you mean {near[0]}?")
    return role


def _joined_parts(parts: list[Any], name: str, images: list[Any] | None) -> tuple[str, str]:
    """The text and the reasoning of content that is given as a list. Its images are added to `images`."""
    texts: list[str] = []
    thoughts: list[str] = []
    for given in parts:
        part = given if isinstance(given, dict) else {"text": given}
        kind = part.get("type") or "text"
        if kind in _IMAGE_PARTS and images is not None:
            images.append(_take({key: part.get(key) for key in _IMAGE_PLACES}, f"an image of {name}") or None)
            texts.append(IMAGE_MARK)
            continue
        text = part.get("text") if part.get("text") is not None else part.get(str(kind))
        if kind not in (*_TEXT_PARTS, *_REASONING_KEYS):
            raise InputError(
                f"the content of {name} has a part of type {kind!r:.40}; only text can be learned"
                f", and images with the model types {', '.join(IMAGE_FAMILIES)}"
            )
        if not isinstance(text, str):
            raise InputError(
                f"the content of {name} has a part without text; give each part a string as text"
            )
        (texts if kind in _TEXT_PARTS else thoughts).append(text)
    return "".join(texts), "".join(thoughts)


def _call(given: Any, name: str) -> dict[str, Any]:
    call = (
        {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    )
    function = call.pop("function", None) or {key: call.pop(key, None) for key in ("name", "arguments")}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call of {name} needs a name and arguments")
    arguments = _decoded(function.get("arguments"), f"the arguments of a tool call of {name}")
    if arguments is None and (function.get("parameters") or call.keys() - {"id", "type", "index"}):
        raise InputError(f"a tool call of {name} has no arguments; give its values under that key")
    if not isinstance(arguments, dict | None):
        raise InputError(f"the arguments of a tool call of {name} must be a JSON object")
    return (
        {"type": "function"} | call | {"function": {"name": function["name"], "arguments": arguments or {}}}
    )


def _decoded(value: Any, name: str) -> Any:
    """Logs and tables often hold an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return JSON_DECODER.decode(value) if value.strip() else None
    except ValueError as error:
        raise InputError(f"{name} are text that is not JSON ({error}); correct them") from None


def _check_is_json(tree: Any) -> None:
    try:
        json.dumps(tree, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InputError("a message has half of a surrogate pair; remove it") from None
    except TypeError as error:  # such as a date that a table made of a string
        raise InputError(
            f"a message has a value that is not text or a number ({error}); store it as text"
        ) from None
