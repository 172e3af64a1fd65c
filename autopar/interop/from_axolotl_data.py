"""The datasets of an axolotl file. A job has one source of rows, whose kind autopar sees for itself."""

import os
import reprlib
from typing import Any

from autopar.errors import InputError
from autopar.interop.draft import Draft
from autopar.interop.fields import Fields, refusal, stated

_TYPES = ("", "chat_template", "completion", "alpaca", "pretrain")
# A dataset's settings, with the values at which autopar reads the rows in the same way.
_USUAL: dict[str, tuple[Any, ...]] = {
    "field_messages": ("messages", "conversations"),
    "field": ("text",),
    "text_column": ("text",),
    "message_property_mappings": (
        {"role": "role", "content": "content"},
        {"role": "from", "content": "value"},
    ),
    "message_field_role": ("role", "from"),
    "message_field_content": ("content", "value"),
    "roles_to_train": (["assistant"],),
    "train_on_eos": ("turn",),
    "chat_template": ("tokenizer_default",),
}


def read_data(fields: Fields, draft: Draft) -> None:
    is_ordered = fields.flag("curriculum_sampling")
    too_long = {"drop": "drop", "truncate": "truncate", "raise": None}
    draft.data = stated(
        packing=fields.flag("sample_packing") or None,
        shuffle=False if is_ordered else None,
        too_long=fields.choice(too_long, "excess_length_strategy", default="drop"),
        tokenizer=fields.text("tokenizer_config") or None,
        chat_template=fields.text("chat_template_jinja") or None,
    )
    template = fields.word("chat_template", default="tokenizer_default")
    if template != "jinja" and not template.startswith("tokenizer_default"):
        draft.notes.append(
            f"axolotl's chat template {template!r} became the tokenizer's own (--set data.chat_template=FILE)"
        )
    if draft.given.keys() & {"data.path", "data.dataset", "data.synthetic"}:
        fields.ignore("datasets", "pretraining_dataset")
    else:
        draft.data |= _source(fields, draft, "datasets", "pretraining_dataset")
    if not draft.data.keys() & {"path", "dataset"}:
        return
    held_out = _source(fields, draft, "test_datasets")
    if "path" in held_out:
        draft.data["validation_path"] = held_out["path"]
    elif held_out and held_out.get("dataset") == draft.data.get("dataset"):
        draft.data["validation_split"] = held_out.get("split", "train")
    elif held_out:
        draft.notes.append("test_datasets is left out, as it is no file and no split of the training dataset")
    elif 0 < (share := fields.number("val_set_size", default=0)) < 1:
        draft.data["validation_fraction"] = share
    elif share:
        draft.notes.append(
            "val_set_size is a count of rows, and is left out (--set data.validation_fraction=F)"
        )


def _source(fields: Fields, draft: Draft, *keys: str) -> dict[str, Any]:
    key, entries = fields.find(*keys)
    if not entries:
        return {}
    entries = [{"path": entries}] if isinstance(entries, str) else entries
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise refusal(key, entries, "a list of datasets, each with a path")
    entry = Fields(entries[0])
    kind = "a format of its own" if isinstance(entry.peek("type"), dict) else entry.word("type")
    if kind == "_synthetic":
        return {"synthetic": True}
    if len(entries) > 1 or kind not in _TYPES:
        why = (
            f"it mixes {len(entries)} sources" if len(entries) > 1 else f"autopar does not read {kind!r} rows"
        )
        draft.notes.append(f"{key} is left out, since {why} (--set data.path=FILE)")
        return {}
    if kind == "alpaca":
        draft.notes.append("Alpaca rows go through the chat template, not through axolotl's Alpaca prompt")
    try:
        name, subset, split = entry.text("path"), entry.text("name"), entry.text("split")
    except InputError as error:
        raise InputError(f"in {key}, {error}") from None
    if files := entry.get("data_files"):
        files = files if isinstance(files, list) else [files]
        if len(files) > 1 or not os.path.isfile(str(files[0])):
            draft.notes.append(
                f"{key} is left out, since its data_files are not one local file (--set data.path=FILE)"
            )
            return {}
        name = str(files[0])
    entry.ignore("type", "ds_type")
    draft.notes += [
        f"{key}.0.{setting} {reprlib.repr(value)} is not carried over, and may change what is learned"
        for setting, value in entry.unread().items()
        if value not in _USUAL.get(setting, (False,))
    ]
    if name.lower().endswith((".jsonl", ".parquet")) and split in ("", "train"):
        return {"path": name}
    name = os.path.abspath(name) if os.path.exists(name) else name
    return stated(dataset=name or None, dataset_config=subset or None, split=split or None)
