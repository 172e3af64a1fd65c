"""From a row of any kind to its token ids and labels."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from autopar.data import chat_version_1
from autopar.data.chat import chat_sequences
from autopar.data.images import RowImage
from autopar.data.messages import conversation_of
from autopar.data.sources import IMAGE_COLUMNS, ROW_KINDS, Rows, may_mask
from autopar.data.tokenizer import JobTokenizer
from autopar.errors import InputError, one_line

IGNORED = -100  # The label of a token that is not learned.
_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 1 << 20  # a tokenizer spreads a list over the cores


@dataclass(frozen=True)
class Document:
    """Tokens that the model reads as one. A row gives one, and some conversations give several."""

    where: str
    tokens: np.ndarray  # [ids and labels, token]
    is_text: bool = False  # every token is learned, so it may be split anywhere
    stop_ids: frozenset[int] = frozenset()  # the tokens that end its learned answers
    images: tuple[tuple[range, RowImage], ...] = ()  # each with the places from its first token to its last

    def cut(self, seq_len: int) -> "Document":
        """Returns its first `seq_len` tokens, or fewer where that would cut an image in two."""
        stop = min([seq_len, *(places.start for places, _ in self.images if places.stop > seq_len)])
        images = tuple(pair for pair in self.images if pair[0].stop <= stop)
        return replace(self, tokens=self.tokens[:, :stop], images=images)


def documents(
    rows: Rows,
    tokenizer: JobTokenizer,
    vocab_size: int,
    is_version_1: bool = False,
    folder: Path | None = None,
) -> Iterator[Document]:
    """The rows' documents, in order. The paths of images are relative to `folder`."""
    texts: list[tuple[str, str]] = []
    characters = 0
    for where, row in rows:
        kind = _kind_of(row, where)
        is_pair = kind == "prompt" and not any(isinstance(row.get(key), list) for key in (kind, "completion"))
        if tokenizer.image_family and not is_version_1 and (is_pair or kind in ("text", "input_ids")):
            _refuse_images(row, where)
        if kind == "text":
            texts.append((where, _checked_text(row, "text", where)))
            characters += len(row["text"])
        if texts and (kind != "text" or len(texts) >= _TEXTS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE):
            yield from _from_texts(texts, tokenizer.loaded, vocab_size, is_version_1)
            texts, characters = [], 0
        if kind == "input_ids":
            yield Document(where, _from_ids(row, where, vocab_size), is_text=row.get("labels") is None)
        elif kind == "messages" and is_version_1:
            ids, is_learned = chat_version_1.chat_tokens(row, where, tokenizer.loaded, tokenizer.clock)
            yield Document(where, _labelled(ids, is_learned, where, vocab_size))
        elif is_pair:
            yield _from_completion(row, where, tokenizer.loaded, vocab_size)
        elif kind != "text":
            yield from _from_conversation(row, kind, where, tokenizer, vocab_size, folder)
    if texts:
        yield from _from_texts(texts, tokenizer.loaded, vocab_size, is_version_1)


def _kind_of(row: Any, where: str) -> str:
    if not isinstance(row, dict):
        raise InputError(f'{where} is not an object; write one row on each line, such as {{"text": "..."}}')
    for kind in ROW_KINDS:
        if row.get(kind) is not None:
            return kind
    found = ", ".join(key for key, value in row.items() if value is not None)[:200]
    raise InputError(
        f"{where} needs text, messages, prompt and completion, conversations, instruction and output, "
        f"or input_ids, and has {found or 'no values'}"
    )


def _checked_text(row: dict[str, Any], key: str, where: str) -> str:
    text = row.get(key)
    if text is None:
        raise InputError(f"{where} has no {key}; add it")
    if not isinstance(text, str):
        raise InputError(f"{where}: {key} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where}: {key} has half of a surrogate pair at {error.start}; remove it") from None
    return text


def _refuse_images(row: dict[str, Any], where: str) -> None:
    if any(row.get(key) for key in IMAGE_COLUMNS):
        raise InputError(f"{where} has an image but is no conversation; write it as messages, or remove that")


def _from_conversation(
    row: dict[str, Any], kind: str, where: str, tokenizer: JobTokenizer, vocab_size: int, folder: Path | None
) -> Iterator[Document]:
    try:
        conversation = conversation_of(row, kind, takes_images=bool(tokenizer.image_family))
        given = enumerate(conversation.images, 1)
        images = tuple(tokenizer.processor.read(image, number, where, folder) for number, image in given)
        template = tokenizer.template(conversation.tools, has_images=bool(images))
        sequences = chat_sequences(replace(conversation, images=images), template)
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    except RecursionError:
        raise InputError(f"{where} is nested too deeply to be a row") from None
    for each in sequences:
        tokens = _labelled(each.ids, each.is_learned, where, vocab_size)
        placed = _placed(tokens, images[: each.images], tokenizer.processor.token_id, where) if images else ()
        yield Document(where, tokens, stop_ids=each.stop_ids, images=placed)


def _placed(
    tokens: np.ndarray, images: tuple[RowImage, ...], token_id: int, where: str
) -> tuple[tuple[range, RowImage], ...]:
    """Finds each image among a sequence's tokens."""
    places, stops = np.flatnonzero(tokens[0] == token_id), list(accumulate(image.tokens for image in images))
    if len(places) != sum(image.tokens for image in images):
        raise stray_image_token(where)
    return tuple(
        (range(places[stop - image.tokens], places[stop - 1] + 1), image)
        for stop, image in zip(stops, images, strict=True)
    )


def stray_image_token(where: str) -> InputError:
    return InputError(f"{where} has the model's image token in its text, with no image for it; remove it")


def _from_texts(
    texts: list[tuple[str, str]], tokenizer: Any, vocab_size: int, is_version_1: bool
) -> Iterator[Document]:
    try:
        encoded = tokenizer([text for _, text in texts], return_special_tokens_mask=True, verbose=False)
    except Exception as error:
        if len(texts) == 1:
            raise InputError(f"{texts[0][0]}: the tokenizer refused the text: {one_line(error)}") from error
        for text in texts:  # to find its line
            yield from _from_texts([text], tokenizer, vocab_size, is_version_1)
        return
    for (where, _), ids, is_added in zip(
        texts, encoded["input_ids"], encoded["special_tokens_mask"], strict=True
    ):
        kept = slice(None) if is_version_1 else _without_doubled_marks(ids, is_added)
        yield Document(where, _labelled(_ended(ids[kept], tokenizer), True, where, vocab_size), is_text=True)


def _from_completion(row: dict[str, Any], where: str, tokenizer: Any, vocab_size: int) -> Document:
    """Tokenizes a prompt and its completion as one text. A token across the join is learned."""
    prompt, completion = (_checked_text(row, key, where) for key in ("prompt", "completion"))
    try:
        encoded = tokenizer(
            prompt + completion, return_special_tokens_mask=True, return_offsets_mapping=True, verbose=False
        )
        offsets = encoded["offset_mapping"]
    except Exception as error:
        raise InputError(f"{where}: the tokenizer refused the text: {one_line(error)}") from error
    kept = _without_doubled_marks(encoded["input_ids"], encoded["special_tokens_mask"])
    ids = _ended(encoded["input_ids"][kept], tokenizer)
    is_learned = np.ones(len(ids), dtype=bool)
    is_learned[: len(offsets[kept])] = [end > len(prompt) for _, end in offsets[kept]]
    stop_ids = frozenset() if tokenizer.eos_token_id is None else frozenset(ids[-1:])
    is_learned[-1:] |= bool(stop_ids)
    return Document(where, _labelled(ids, is_learned, where, vocab_size), stop_ids=stop_ids)


def _without_doubled_marks(ids: list[int], is_added: list[int]) -> slice:
    """Leaves out a BOS or EOS that the tokenizer added to a text which already has it."""
    if len(ids) < 2:
        return slice(None)
    start = 1 if is_added[0] and ids[0] == ids[1] else 0
    return slice(start, -1 if len(ids) - start > 1 and is_added[-1] and ids[-1] == ids[-2] else None)


def _ended(ids: list[int], tokenizer: Any) -> list[int]:
    end = tokenizer.eos_token_id
    return ids if end is None or ids[-1:] == [end] else [*ids, end]


def _labelled(ids: list[int], is_learned: Any, where: str, vocab_size: int) -> np.ndarray:
    if not ids:
        raise InputError(f"{where} gives no tokens; remove it")
    if max(ids) >= vocab_size:
        raise InputError(
            f"{where}: the tokenizer gave token {max(ids)}, and the model's end at {vocab_size - 1}; "
            "set data.tokenizer to the model's own"
        )
    return np.stack([ids, np.where(is_learned, ids, IGNORED)])


def _from_ids(row: dict[str, Any], where: str, vocab_size: int) -> np.ndarray:
    expected = f"whole numbers from 0 to {vocab_size - 1}"
    ids = labels = _numbers(row, "input_ids", where, expected, vocab_size)
    if row.get("labels") is not None:
        labels = _numbers(row, "labels", where, f"{expected}, or {IGNORED}", vocab_size, IGNORED)
    else:
        _refuse_other_masks(row, where)
    document = np.stack([ids, labels])
    if row.get("attention_mask") is not None:
        document = document[:, _numbers(row, "attention_mask", where, "0 and 1", 2) == 1]
    if not document.size:
        raise InputError(f"{where}: input_ids has no tokens; remove the row")
    return document


def _refuse_other_masks(row: dict[str, Any], where: str) -> None:
    for key, value in row.items():
        if key != "attention_mask" and may_mask(key) and isinstance(value, list):
            raise InputError(
                f"{where} has {key}, which is not read, so every token would be learned; "
                f"remove it, or give labels, where {IGNORED} masks a token"
            )


def _numbers(
    row: dict[str, Any], key: str, where: str, expected: str, stop: int, other: int = 0
) -> np.ndarray:
    values = row[key]
    if not isinstance(values, list):
        raise InputError(f"{where}: {key} must be a list of {expected}")
    if len(values) != len(row["input_ids"]):
        raise InputError(f"{where}: {key} has {len(values)} items, and input_ids {len(row['input_ids'])}")
    for value in values:
        if type(value) not in (int, float) or not (0 <= value < stop or value == other) or value % 1:
            raise InputError(f"{where}: {key} has {value!r:.40}, and takes only {expected}")
    return np.array(values, dtype=np.int64)
