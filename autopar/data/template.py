"""A chat template: the form in which it takes messages, and where it puts each thing that the user wrote.

To see where a string lands, the conversation is rendered a second time with private-use characters around
each string. A search for the string itself would be fooled by short answers, which also occur in headers.
"""

import json
import re
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, compress
from typing import Any

from autopar.data.messages import IMAGE_MARK, Conversation, Message
from autopar.errors import InputError, one_line

GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
WAY_OUT = "change the row, or set data.chat_template to a template that can hold it"

_OPEN, _NAMED, _CLOSE = "\U0010fff0", "\U0010fff1", "\U0010fff2"
_MARKED = re.compile(f"{_OPEN}([-0-9x]+){_NAMED}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
# Templates look for these in a message's content, and may move or rewrite them.
_SWITCHES = re.compile(rf"(</?think>|</?tool_response>|(?<!\S)/(?:no_?)?think(?!\S)|{IMAGE_MARK})")
# Roles that some templates know. For the others, they get the usual name.
_USUAL_ROLES = {"developer": "system"} | dict.fromkeys(
    ("observation", "function", "function_response", "tool_response", "ipython"), "tool"
)
_QUESTION, _ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "find", "arguments": {"what": "it"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "Here.", "name": "find", "tool_call_id": "call00001"}


@dataclass(frozen=True)
class Piece:
    """One string of a row."""

    turn: int  # the place of its message; -1 for the row's tools
    part: str  # such as "content" or "reasoning"
    text: str


@dataclass(frozen=True)
class Rendering:
    text: str
    pieces: dict[str, Piece]  # all that were given, by a name that is the same in every rendering
    spans: dict[str, tuple[int, int]]  # where each piece first appears, if it appears whole

    def spans_of(self, turn: int) -> list[tuple[int, int]]:
        return sorted(span for name, span in self.spans.items() if self.pieces[name].turn == turn)

    def missing(self) -> list[Piece]:
        return [piece for name, piece in self.pieces.items() if name not in self.spans]

    def agrees_until(self, other: "Rendering") -> int:
        """Find where this text first differs from the other's, after the last piece that both have."""
        shared = [(span[1], self.spans[name][1]) for name, span in other.spans.items() if name in self.spans]
        theirs, place = max(shared, default=(0, 0))
        for character in other.text[theirs:]:
            if self.text[place : place + 1] != character:
                break
            place += 1
        return place


class ChatTemplate:
    """Learns the template's habits from a few sample conversations."""

    def __init__(self, tokenizer: Any, source: str, stop_ids: frozenset[int], image_mark: str = "") -> None:
        """`image_mark` is what the template writes for an image, and the processor replaces."""
        self.tokenizer, self.source, self._image_mark = tokenizer, source, image_mark
        self.has_tags = bool(GENERATION_TAG.search(source))
        self._roles = {
            role: usual for role, usual in _USUAL_ROLES.items() if not re.search(f"['\"]{role}['\"]", source)
        }
        self._wants_parts = self._wants_json_text = False
        if not self._holds(_ANSWER):
            self._wants_parts = True
            self._wants_parts = self._holds(_ANSWER)
        if not self._holds(_CALLING):
            self._wants_json_text = True
            self._wants_json_text = self._holds(_CALLING)
        self.has_generation_prompt = False
        with suppress(InputError):
            asking = Conversation([_QUESTION], [])
            self.has_generation_prompt = self.text(asking, prompt=True) != self.text(asking)
        self.stop_ids = stop_ids | self._end_of_turn(stop_ids)
        # Where the next role's mark ends a turn, as in GLM, the last turn of a row needs that mark too.
        self._last_stops = [
            next(
                (token for token in self._marks_after(*pair) if token in self.stop_ids),
                tokenizer.eos_token_id,
            )
            for pair in ((_ANSWER, _QUESTION), (_CALLING, _RESULT))
        ]

    def stop_after(self, message: Message) -> int | None:
        """The token to put after a last answer that the template leaves open."""
        return self._last_stops["tool_calls" in message]

    def text(self, conversation: Conversation, prompt: bool = False) -> str:
        stretches = self._between_images(conversation, prompt)
        images = (image.text for image in conversation.images)
        return stretches[0] + "".join(
            image + text for image, text in zip(images, stretches[1:], strict=False)
        )

    def _between_images(self, conversation: Conversation, prompt: bool = False) -> list[str]:
        """Renders the conversation, and returns the text before, between and after its images."""
        text = self._apply(conversation, tokenize=False, add_generation_prompt=prompt)
        stretches = text.split(self._image_mark) if conversation.images else [text]
        if len(stretches) - 1 != conversation.image_count:
            raise InputError(
                f"the chat template gives {self._image_mark} {len(stretches) - 1} times for "
                f"{conversation.image_count} images, so it drops one or a message has that text; {WAY_OUT}"
            )
        return stretches

    def tagged_tokens(self, conversation: Conversation) -> list[int]:
        """Whether each token lies within the template's generation tags."""
        offsets = {"verbose": False, "return_offsets_mapping": True}
        options = {"return_assistant_tokens_mask": True, "tokenizer_kwargs": offsets}
        encoded = self._apply(conversation, return_dict=True, **options)
        if not conversation.images:
            return encoded["assistant_masks"]
        # Those tokens have only a mark for each image, so the tags are carried over by where tokens end.
        stretches, mark = self._between_images(conversation), len(self._image_mark)
        mark_ends = list(accumulate(len(text) + mark for text in stretches[:-1]))
        growth = list(accumulate((len(image.text) - mark for image in conversation.images), initial=0))
        ends = (end for _, end in compress(encoded["offset_mapping"], encoded["assistant_masks"]))
        tagged = {end + growth[bisect_right(mark_ends, end)] for end in ends}
        whole = self.tokenizer(self.text(conversation), add_special_tokens=False, **offsets)
        return [int(end in tagged) for _, end in whole["offset_mapping"]]

    def rendering(self, conversation: Conversation, prompt: bool = False) -> Rendering:
        marker = _Marker()
        messages = [
            marker.message(message, turn, self._wants_json_text)
            for turn, message in enumerate(conversation.messages)
        ]
        tools = conversation.tools and [marker.tool(tool) for tool in conversation.tools]
        return marker.read(self.text(replace(conversation, messages=messages, tools=tools), prompt))

    def _apply(self, conversation: Conversation, **options: Any) -> Any:
        messages = [self._in_form(message, bool(conversation.images)) for message in conversation.messages]
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=conversation.tools, chat_template=self.source, **options
            )
        except Exception as error:
            raise InputError(
                f"the chat template cannot take these messages ({one_line(error)}); {WAY_OUT}"
            ) from error

    def _in_form(self, message: Message, has_images: bool) -> Message:
        formed = message | {"role": self._roles.get(message["role"], message["role"])}
        if has_images and IMAGE_MARK in message["content"]:
            formed["content"] = [
                {"type": "image"} if text == IMAGE_MARK else {"type": "text", "text": text}
                for text in re.split(f"({IMAGE_MARK})", message["content"])
                if text
            ]
        elif self._wants_parts:
            formed["content"] = [{"type": "text", "text": message["content"]}]
        if "reasoning_content" in message:  # Templates read it under any of three names.
            formed["reasoning"] = formed["thinking"] = message["reasoning_content"]
        if self._wants_json_text and "tool_calls" in message:
            formed["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": _as_text(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        return formed

    def _holds(self, answer: Message) -> bool:
        with suppress(InputError):
            return not self.rendering(Conversation([_QUESTION, answer], [])).missing()
        return False

    def _marks_after(self, answer: Message, *later: Message) -> list[int]:
        """The special tokens between a sample answer and the next message, or the end."""
        with suppress(InputError):
            sample = self.rendering(Conversation([_QUESTION, answer, *later], []))
            if spans := sample.spans_of(1):
                stop = min((start for start, _ in sample.spans_of(2)), default=None)
                ids = self.tokenizer.encode(sample.text[spans[-1][1] : stop], add_special_tokens=False)
                added = self.tokenizer.added_tokens_decoder
                return [token for token in ids if token in added and added[token].content.strip()]
        return []

    def _end_of_turn(self, stop_ids: frozenset[int]) -> set[int]:
        """The template's end mark, if the model does not stop at it yet, as is usual in a base model."""
        marks = self._marks_after(_ANSWER)
        if not stop_ids.isdisjoint(marks):
            return set()
        # A template that ignores `add_generation_prompt` may always end by opening another turn.
        return set(marks[-1:] if self.has_generation_prompt else marks[:1])


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


class _Marker:
    """Puts marks around the strings of one conversation, and finds them in the rendered text."""

    def __init__(self) -> None:
        self._pieces: dict[str, Piece] = {}
        self._counts: dict[int, int] = {}
        self._may_be_escaped: set[str] = set()

    def message(self, message: Message, turn: int, wants_json_text: bool) -> Message:
        is_speech = message["role"] in ("system", "user", "assistant")
        stretches = _SWITCHES.split(message["content"])
        for place in range(0, len(stretches), 2):
            is_thought = message["role"] == "assistant" and "</think>" in stretches[place:]
            part = "reasoning" if is_thought else "content"
            stretches[place] = self._marked(stretches[place], turn, part, may_be_escaped=not is_speech)
        marked = message | {"content": "".join(stretches)}
        for key in ("reasoning_content", "functions", "function_calls"):
            if isinstance(message.get(key), str):
                marked[key] = self._marked(message[key], turn, key.removesuffix("_content"))
        if "tool_calls" in message:
            marked["tool_calls"] = [
                call | {"function": self._function(call["function"], turn, wants_json_text)}
                for call in message["tool_calls"]
            ]
        return marked

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), dict):
            return tool | {"function": self.tool(tool["function"])}
        if isinstance(tool.get("name"), str):
            return tool | {"name": self._marked_name(tool["name"], -1, "tools")}
        return tool

    def _function(self, function: dict[str, Any], turn: int, wants_json_text: bool) -> dict[str, Any]:
        name, arguments = self._marked_name(function["name"], turn, "tool call"), function["arguments"]
        if wants_json_text:
            return {"name": name, "arguments": self._marked(_as_text(arguments), turn, "arguments")}
        values = {
            key: self._marked(value, turn, "arguments", may_be_escaped=True)
            if isinstance(value, str)
            else value
            for key, value in arguments.items()
        }
        return {"name": name, "arguments": values}

    def _marked_name(self, name: str, turn: int, part: str) -> str:
        """Some templates split a tool's name at its dots, to find its namespace."""
        namespace, dot, last = name.rpartition(".")
        return namespace + dot + self._marked(last, turn, part)

    def _marked(self, text: str, turn: int, part: str, may_be_escaped: bool = False) -> str:
        """The marks go inside any surrounding white space, which templates may trim."""
        if not (core := text.strip()):
            return text
        self._counts[turn] = self._counts.get(turn, 0) + 1
        name = f"{turn}x{self._counts[turn]}"
        self._pieces[name] = Piece(turn, part, core)
        if may_be_escaped:
            self._may_be_escaped.add(name)
        return text.replace(core, f"{_OPEN}{name}{_NAMED}{core}{_CLOSE}", 1)

    def read(self, marked_text: str) -> Rendering:
        stretches = _MARKED.split(marked_text)  # the template's text, a name, a piece, and so on
        text = stretches[0]
        spans: dict[str, tuple[int, int]] = {}
        for name, found, after in zip(stretches[1::3], stretches[2::3], stretches[3::3], strict=True):
            if name in self._pieces and self._is_whole(name, found):
                spans.setdefault(name, (len(text), len(text) + len(found)))
            text += found + after
        return Rendering(text, self._pieces, spans)

    def _is_whole(self, name: str, found: str) -> bool:
        given = self._pieces[name].text
        if found == given or name not in self._may_be_escaped:
            return found == given
        # Arguments and tool results may stand in a JSON or a Python string.
        return found in (json.dumps(given, ensure_ascii=False)[1:-1], repr(given + '"')[1:-2])
