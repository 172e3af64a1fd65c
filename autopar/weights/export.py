"""Saving the ranks' shards as one folder that `from_pretrained` reads."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autopar.compat.hugging_face import is_transformers
from autopar.errors import AutoparError
from autopar.weights.adapters import adapt, no_values
from autopar.weights.base import Base
from autopar.weights.files import MODEL_FILES, Writer, flush_to_disk, narrowed_to
from autopar.weights.fill import by_layer, first_names
from autopar.weights.gather import Amend, Gatherer
from autopar.weights.layout import Layout, adapted_layout, layout_of, saved_tensors
from autopar.weights.ranks import from_first_rank, on_every_rank, own_rank
from autopar.weights.shards import Shard
from autopar.weights.staging import StagedFolder

FILE_BYTES = 5 * 10**9
Progress = Callable[[str], None]


@torch.no_grad()
def save_pretrained(
    skeleton: nn.Module,
    shards: list[Shard],
    folder: Path,
    base: Base | None = None,
    adapter: Any = None,
    file_bytes: int = FILE_BYTES,
    progress: Progress | None = None,
    amends: Sequence[Amend] = (),
) -> None:
    """Write the model as its `base` is written. Collective.

    An older model is replaced once the new one is complete. Every rank calls `progress` with what comes
    next, before each tensor and each file. `amends` change the values on their way, in order.
    """
    base, saved = base or Base(), saved_tensors(skeleton)
    gatherer = Gatherer([shard for shard in shards if shard.name in saved], amends=amends)
    for name, header in saved.items():
        if name not in gatherer.wholes or gatherer.wholes[name].shape != tuple(header.shape):
            raise AutoparError(f"cannot save the model: no rank holds {name} of shape {list(header.shape)}")
    to_hf = _adapting(skeleton, saved, adapter)
    layouts: list[Layout] = []
    on_every_rank(
        lambda: layouts.append(
            layout_of(skeleton, base) if adapter is None else adapted_layout(skeleton, base, to_hf({}))
        )
    )
    layout, output = layouts[0], _Output(Path(folder), progress)
    try:
        output.attempt(output.start, layout.headers, file_bytes if is_transformers(skeleton) else math.inf)
        if adapter is None:
            _stream(gatherer, layout, output)
        else:
            _stream_adapted(gatherer, layout, by_layer(saved), to_hf, output)
        for key in layout.carried:
            output.begin(f"saving {key}")
            output.attempt(lambda key: output.append(key, layout.reader.read(key)), key)
        output.flush()
        if is_transformers(skeleton):
            output.attempt(base.write_config, skeleton, output.staged.partial, layout.main_dtype)
        output.attempt(base.companions.write, output.staged.partial, skeleton)
        output.attempt(output.staged.finish)
        output.agree()
    finally:
        if own_rank() == 0:
            output.staged.discard()


def _stream(gatherer: Gatherer, layout: Layout, output: "_Output") -> None:
    for name, blocks in layout.blocks.items():
        output.begin(f"saving {name}")
        for key, block in blocks:
            for piece in gatherer.pieces(name, block):
                output.attempt(output.append, key, piece)

    def write(convert: Callable[..., dict[str, Tensor]], real: dict[str, Tensor]) -> None:
        for key, tensor in convert(real).items():
            output.append(key, tensor)

    for names, convert in layout.conversions:
        output.begin(f"saving {names[0]}")
        output.attempt(write, convert, {name: gatherer.whole(name) for name in names})


def _adapting(
    skeleton: nn.Module, saved: dict[str, Tensor], adapter: Any
) -> Callable[..., dict[str, Tensor]]:
    """Returns a function that runs the adapter's `to_hf`, with only the tensors that it is given real."""
    first = first_names(skeleton)
    names = [name for name in skeleton.state_dict() if name in first]
    return lambda real: adapt(
        adapter, "to_hf", {name: real.get(first[name], saved[first[name]]) for name in names}
    )


def _stream_adapted(
    gatherer: Gatherer,
    layout: Layout,
    layers: list[list[str]],
    to_hf: Callable[..., dict[str, Tensor]],
    output: "_Output",
) -> None:
    waiting = layout.headers.keys() - layout.carried

    def write(real: dict[str, Tensor]) -> None:
        for key, tensor in to_hf(real).items():
            if key in waiting and not tensor.is_meta:
                output.append(key, tensor)
                waiting.remove(key)

    def check_all_are_written() -> None:
        if waiting:
            raise no_values("to_hf", min(waiting))

    for names in layers:
        output.begin(f"saving {names[0]}")
        output.attempt(write, {name: gatherer.whole(name) for name in names})
    output.attempt(check_all_are_written)


class _Output:
    """The files that rank 0 writes.

    A failure is held back until all ranks next call `agree`, so that none is left waiting in a collective.
    """

    def __init__(self, folder: Path, progress: Progress | None) -> None:
        self.staged, self._progress = StagedFolder(folder, "model", MODEL_FILES), progress
        self._failure: AutoparError | None = None

    def attempt(self, step: Callable[..., None], *args: Any) -> None:
        if own_rank() != 0 or self._failure is not None:
            return
        try:
            with self.staged.plain_errors():
                step(*args)
        except AutoparError as error:
            self._failure = error

    def agree(self) -> None:
        if (failure := from_first_rank(self._failure)) is not None:
            raise failure

    def begin(self, what: str) -> None:
        self.agree()
        if self._progress:
            self._progress(what)

    def start(self, headers: dict[str, Tensor], file_bytes: float) -> None:
        self.staged.start()
        self._writer, self._headers = Writer(self.staged.partial, headers, file_bytes), headers

    def append(self, key: str, piece: Tensor) -> None:
        self._writer.append(key, narrowed_to(self._headers[key].dtype, piece, key))

    def flush(self) -> None:
        """Flushes the files to disk one at a time, and reports each, as a large model takes long."""
        self.agree()
        for path in from_first_rank(self._writer.paths if own_rank() == 0 else None):
            self.begin(f"writing {path.name} to disk")
            self.attempt(flush_to_disk, [path])
