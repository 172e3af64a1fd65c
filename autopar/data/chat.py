"""A conversation's tokens under the chat template, and which of them are learned.

An answer is learned from the end of its header through a token that stops generation. Many templates
rewrite an answer once another turn follows it: they drop its reasoning, or close it with a mark that stops
nothing. Such an answer is learned in a sequence that ends with it, as it does when the model writes it.
"""

from dataclasses import dataclass, replace

import numpy as np

from autopar.data.messages import Conversation
from autopar.data.template import WAY_OUT, ChatTemplate, Piece, Rendering
from autopar.errors import InputError, one_line


@dataclass(frozen=True)
class ChatSequence:
    ids: list[int]
    is_learned: np.ndarray
    stop_ids: frozenset[int]  # the tokens that end its learned answers
    images: int  # how many of the conversation's images it has, which are the first ones


def chat_sequences(conversation: Conversation, template: ChatTemplate) -> list[ChatSequence]:
    """Tokenizes a conversation into the fewest sequences that learn each answer whole, and only once."""
    sequences: list[ChatSequence] = []
    waiting = conversation.learned
    while True:
        transcript = _Transcript(conversation, template)
        waiting = [turn for turn in waiting if not transcript.learn(turn)]
        if transcript.stop_ids or not waiting:
            sequences.insert(0, transcript.sequence())
        if not waiting:
            return sequences
        conversation = _first(conversation, waiting[-1] + 1)


def _first(conversation: Conversation, count: int) -> Conversation:
    return replace(conversation, messages=conversation.messages[:count])


class _Transcript:
    """One rendering of a conversation, whose answers are marked as learned one by one."""

    def __init__(self, conversation: Conversation, template: ChatTemplate) -> None:
        self._conversation, self._template = conversation, template
        self._rendering = template.rendering(conversation)
        self._missing = self._rendering.missing()
        for piece in self._missing:
            if not self._may_be_absent(piece):
                raise self._refusal(piece)
        text = self._rendering.text
        if text != template.text(conversation):
            raise InputError(
                f"the chat template rewrites the messages, so their answers cannot be found; {WAY_OUT}"
            )
        try:
            encoded = template.tokenizer(
                text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
        except Exception as error:
            raise InputError(f"the tokenizer refused the text: {one_line(error)}") from error
        if "offset_mapping" not in encoded:
            raise InputError("only a fast tokenizer says where each token lies; set data.tokenizer to one")
        self._ids: list[int] = encoded["input_ids"]
        self._offsets: list[tuple[int, int]] = encoded["offset_mapping"]
        self._ends = np.array([end for _, end in self._offsets])
        self._is_tagged = template.tagged_tokens(conversation) if template.has_tags else None
        self._learned: list[slice] = []
        self.stop_ids: set[int] = set()

    def learn(self, turn: int) -> bool:
        """Marks an answer as learned, unless the template renders it whole only as the last turn."""
        spans, is_last = self._rendering.spans_of(turn), turn == len(self._conversation.messages) - 1
        if any(piece.turn == turn for piece in self._missing):
            return False
        start = self._rendering.agrees_until(self._prompt_for(turn))
        start, body_end = (min(start, spans[0][0]), spans[-1][1]) if spans else (start, start)
        closed = len(self._rendering.text)
        if not is_last:
            closed = self._rendering.agrees_until(
                self._template.rendering(_first(self._conversation, turn + 1))
            )
        if self._has_other_message(turn, start, closed) or not self._has_argument_names(turn, start, closed):
            if is_last:
                raise self._refusal(Piece(turn, "answer", ""))
            return False
        ending = self._ending(self._token_at(body_end), self._token_at(closed))
        if ending is None and not is_last:
            return False
        stop_id, end = ending or self._added_ending(turn)
        self.stop_ids.add(stop_id)
        self._learned += self._within_tags(turn, slice(self._token_at(start), end), self._token_at(body_end))
        return True

    def sequence(self) -> ChatSequence:
        is_learned = np.zeros(len(self._ids), dtype=bool)
        for tokens in self._learned:
            is_learned[tokens] = True
        bos = self._template.tokenizer.bos_token_id
        first = int(self._ids[:2] == [bos, bos])
        images = self._conversation.image_count
        return ChatSequence(self._ids[first:], is_learned[first:], frozenset(self.stop_ids), images)

    def _may_be_absent(self, piece: Piece) -> bool:
        messages = self._conversation.messages
        if piece.turn < 0:  # some rows also list their tools in the system turn
            return messages[0]["role"] == "system" and piece.text in messages[0]["content"]
        if piece.turn in self._conversation.learned:  # an earlier answer gets a sequence of its own
            return piece.turn < len(messages) - 1
        return piece.part == "reasoning"  # the model is not shown earlier reasoning when it is used either

    def _refusal(self, piece: Piece) -> InputError:
        what = "the row's tools"
        if piece.turn >= 0:
            role = self._conversation.messages[piece.turn]["role"]
            what = f"the {piece.part} of message {piece.turn + 1} ({role:.40})"
        return InputError(f"the chat template drops or changes {what}; {WAY_OUT}")

    def _prompt_for(self, turn: int) -> Rendering:
        """Renders the conversation up to and including the header of an answer."""
        before, template = _first(self._conversation, turn), self._template
        if turn and template.has_generation_prompt:
            prompt = template.rendering(before, prompt=True)
            if prompt.text != template.text(before):
                return prompt
        sample = template.rendering(
            replace(before, messages=[*before.messages, {"role": "assistant", "content": "?"}])
        )
        if not (spans := sample.spans_of(turn)):
            raise self._refusal(Piece(turn, "content", ""))
        earlier = {name: span for name, span in sample.spans.items() if span < spans[0]}
        return Rendering(sample.text[: spans[0][0]], sample.pieces, earlier)

    def _has_other_message(self, turn: int, start: int, stop: int) -> bool:
        pieces, spans = self._rendering.pieces, self._rendering.spans
        return any(pieces[name].turn != turn and start <= span[0] < stop for name, span in spans.items())

    def _has_argument_names(self, turn: int, start: int, stop: int) -> bool:
        """Whether a tool call's argument names appear, which shows that no number or list was dropped."""
        calls, text = (
            self._conversation.messages[turn].get("tool_calls", ()),
            self._rendering.text[start:stop],
        )
        names = (name for call in calls for name in call["function"]["arguments"])
        return all(name in text for name in names if name.isidentifier())

    def _token_at(self, place: int) -> int:
        """Finds the token at a character by token ends, as a token may start with the space after a role."""
        return int(np.searchsorted(self._ends, place, side="right"))

    def _after_space(self, token: int, limit: int) -> int:
        while token < limit and not self._rendering.text[slice(*self._offsets[token])].strip():
            token += 1
        return token

    def _ending(self, body_end: int, closed: int) -> tuple[int, int] | None:
        """The stop token among the closing marks or just after them, and where the learned tokens end."""
        ids, stop_ids = self._ids, self._template.stop_ids
        if stops := [token for token in range(body_end, closed) if ids[token] in stop_ids]:
            return ids[stops[-1]], self._after_space(stops[-1] + 1, closed)
        token = self._after_space(closed, len(ids))
        return (ids[token], token + 1) if token < len(ids) and ids[token] in stop_ids else None

    def _added_ending(self, turn: int) -> tuple[int, int]:
        stop_id = self._template.stop_after(self._conversation.messages[turn])
        if stop_id is None:
            raise InputError(
                f"the chat template ends message {turn + 1} with no token that stops generation, and the "
                "tokenizer has no end-of-text token; set data.chat_template or data.tokenizer"
            )
        self._ids = [*self._ids, stop_id]
        return stop_id, len(self._ids)

    def _within_tags(self, turn: int, answer: slice, body_end: int) -> list[slice]:
        """Narrows an answer to the template's generation tags. The marks that end it are always learned."""
        if self._is_tagged is None:
            return [answer]
        for name, (start, stop) in self._rendering.spans.items():
            piece = self._rendering.pieces[name]
            if piece.turn == turn and not all(self._is_tagged[self._token_at(start) : self._token_at(stop)]):
                raise InputError(
                    f"the chat template's generation tags leave out the {piece.part} of message {turn + 1}, "
                    f"so it would not be learned; {WAY_OUT}"
                )
        edges = np.flatnonzero(np.diff([0, *self._is_tagged, 0])).reshape(-1, 2)
        runs = [slice(start, stop) for start, stop in edges if start < answer.stop and stop > answer.start]
        places = ((self._offsets[run.start][0], self._offsets[run.stop - 1][1]) for run in runs)
        if any(
            self._has_other_message(turn, *place) for place in places
        ):  # one pair of tags holds two answers
            return [answer]
        return [*runs, slice(body_end, answer.stop)]
