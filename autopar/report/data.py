"""A job's rows and their totals, for the terminal."""

import re
from itertools import groupby
from typing import Any

from rich.text import Text

from autopar.report.terminal import console, say, show_table

_OPEN, _CLOSE = "⟦", "⟧"
_MOST_SEQUENCES = 4  # shown of one row, since a long text may give thousands
# A terminal would act on these instead of showing them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def show_data(preview: dict[str, Any]) -> None:
    if preview["rows"]:
        say(f"Learned tokens stand between {_OPEN} and {_CLOSE}.\n")
    for where, group in groupby(preview["rows"], key=lambda row: row["where"]):
        sequences = list(group)
        for number, row in enumerate(sequences[:_MOST_SEQUENCES], 1):
            _show_sequence(
                f"{where}, sequence {number} of {len(sequences):,}" if sequences[1:] else where, row
            )
    _show_totals(preview)


def _show_sequence(title: str, row: dict[str, Any]) -> None:
    cut = f", {row['tokens_cut']:,} cut" if row["tokens_cut"] else ""
    say(f"{title}: {row['tokens']:,} tokens, {row['tokens_learned']:,} learned{cut}")
    text = Text()
    for span in row["spans"]:
        shown = _visible(span["text"])
        text.append(
            f"{_OPEN}{shown}{_CLOSE}" if span["learned"] else shown, "green" if span["learned"] else None
        )
    console().print(text, soft_wrap=True)
    say()


def _visible(text: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def _show_totals(preview: dict[str, Any]) -> None:
    totals, room = preview["totals"], max(preview["sequences"] * preview["seq_len"], 1)
    lengths = ", ".join(f"{name} {length:,}" for name, length in totals["lengths"].items())
    lines = {
        "Rows": f"{totals['rows']:,}",
        "Lengths in tokens": lengths,
        "Sequences": f"{preview['sequences']:,} of {preview['seq_len']:,} tokens, "
        f"{1 - totals['tokens'] / room:.0%} padding at most",
        "Steps in one pass": f"{preview['steps']:,}",
        "Tokens": f"{totals['tokens']:,}",
        "Tokens learned": f"{totals['tokens_learned']:,}",
        "Tokens cut": f"{totals['tokens_cut']:,}, of which {totals['tokens_to_learn_cut']:,} to learn",
        "Images": totals["images"] and f"{totals['images']:,}, with {totals['image_tokens']:,} tokens",
        "Texts split": f"{totals['texts_split']:,}",
        "Answers end in": _visible(" ".join(preview["stop_tokens"])),
    }
    show_table(("Total", ""), (line for line in lines.items() if line[1]))
