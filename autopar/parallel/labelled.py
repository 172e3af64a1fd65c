"""Batches of Transformers' bidirectional and encoder-decoder models, whose labels are not shifted."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from autopar.data.documents import IGNORED
from autopar.errors import InputError, suggest


def check_labelled(
    batch: Mapping[str, Any], arguments: Collection[str], vocab_size: int, seq_len: int, has_own_loss: bool
) -> None:
    """`arguments` are those that the model's forward names. Other keys would not reach it."""
    labels = batch.get("labels")
    if not has_own_loss:
        if not isinstance(labels, Tensor):
            raise InputError(f"the batch needs labels: the token wanted at each place, or {IGNORED}")
        for key in (key for key in batch if key not in arguments):
            raise InputError(
                f"the batch has {key!r}, which the model does not take; {suggest(key, arguments)}"
            )
    if isinstance(labels, Tensor) and (((labels < 0) & (labels != IGNORED)) | (labels >= vocab_size)).any():
        raise InputError(f"in the batch, labels must be {IGNORED} or from 0 to {vocab_size - 1}")
    for key in ("input_ids", "decoder_input_ids", "labels"):
        if key in batch and batch[key].shape[-1] > seq_len:
            raise InputError(
                f"the batch's {key} has {batch[key].shape[-1]} tokens, over training.seq_len {seq_len}"
            )


def without_labels(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Takes the labels out of the model's inputs, as it would compute a loss of its own from them."""
    rest = {key: value for key, value in inputs.items() if key != "labels"}
    if not getattr(model.config, "is_encoder_decoder", False):
        return rest
    rest = {"use_cache": False} | rest
    if "decoder_input_ids" in rest:
        return rest
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return rest | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(inputs["labels"])}
    return rest | {"labels": inputs["labels"]}  # Only its forward knows how to shift them.
