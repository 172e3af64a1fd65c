"""From a row of any kind to its token ids and labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from autopar.errors import InputError, one_line
from autopar.parallel.batch import IGNORED
from autopar.training.data.chat import chat_tokens
from autopar.training.data.sources import Rows, may_mask
from autopar.training.data.tokenizer import JobTokenizer

_TEXTS_AT_ONCE, _CHARACTERS_AT_ONCE = 256, 1 << 20  # a tokenizer spreads a list over the cores


def documents(rows: Rows, tokenizer: JobTokenizer, vocab_size: int) -> Iterator[np.ndarray]:
    """Each row as [ids and labels, token]."""
    texts: list[tuple[str, str]] = []
    characters = 0
    for where, row in rows:
        kind = _kind_of(row, where)
        if kind == "text":
            texts.append((where, _checked_text(row["text"], where)))
            characters += len(row["text"])
        if texts and (kind != "text" or len(texts) >= _TEXTS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE):
            yield from _from_texts(texts, tokenizer, vocab_size)
            texts, characters = [], 0
        if kind == "input_ids":
            yield _from_ids(row, where, vocab_size)
        elif kind == "messages":
            ids, is_target = chat_tokens(row, where, tokenizer.loaded)
            yield _tokenized(ids, is_target, where, vocab_size)
    if texts:
        yield from _from_texts(texts, tokenizer, vocab_size)


def _kind_of(row: Any, where: str) -> str:
    if not isinstance(row, dict):
        raise InputError(f'{where} is not an object; write one row on each line, such as {{"text": "..."}}')
    for kind in ("input_ids", "messages", "text"):
        if row.get(kind) is not None:
            return kind
    found = ", ".join(key for key, value in row.items() if value is not None)[:200]
    raise InputError(f"{where} needs text, messages or input_ids, and has {found or 'no values'}")


def _checked_text(text: Any, where: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{where}: text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{where}: text has half of a surrogate pair at {error.start}; remove it") from None
    return text


def _from_texts(
    texts: list[tuple[str, str]], tokenizer: JobTokenizer, vocab_size: int
) -> Iterator[np.ndarray]:
    loaded = tokenizer.loaded
    try:
        encoded = loaded([text for _, text in texts], verbose=False)["input_ids"]
    except Exception as error:
        if len(texts) == 1:
            raise InputError(f"{texts[0][0]}: the tokenizer refused the text: {one_line(error)}") from error
        for text in texts:  # to find its line
            yield from _from_texts([text], tokenizer, vocab_size)
        return
    end = loaded.eos_token_id
    for (where, _), ids in zip(texts, encoded, strict=True):
        yield _tokenized(ids if end is None or ids[-1:] == [end] else [*ids, end], True, where, vocab_size)


def _tokenized(ids: list[int], is_target: Any, where: str, vocab_size: int) -> np.ndarray:
    if not ids:
        raise InputError(f"{where} gives no tokens; remove it")
    if max(ids) >= vocab_size:
        raise InputError(
            f"{where}: the tokenizer gave token {max(ids)}, and the model's end at {vocab_size - 1}; "
            "set data.tokenizer to the model's own"
        )
    return np.stack([ids, np.where(is_target, ids, IGNORED)])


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
