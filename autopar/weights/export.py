"""Saving the ranks' shards as one folder that `from_pretrained` reads."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autopar.errors import AutoparError
from autopar.models.build import is_transformers
from autopar.weights.adapters import adapt, no_values
from autopar.weights.companions import copy_companions
from autopar.weights.files import MODEL_FILES, Writer
from autopar.weights.fill import by_layer, first_names
from autopar.weights.gather import Gatherer
from autopar.weights.ranks import from_first_rank, own_rank
from autopar.weights.shards import Shard
from autopar.weights.staging import StagedFolder

FILE_BYTES = 5 * 10**9


@torch.no_grad()
def save_pretrained(
    skeleton: nn.Module,
    shards: list[Shard],
    folder: Path,
    source_folder: Path | None = None,
    adapter: Any = None,
    file_bytes: int = FILE_BYTES,
) -> None:
    """Write the model in fp32. Collective. An older model is replaced once the new one is complete."""
    first = first_names(skeleton)
    state = {name: tensor for name, tensor in skeleton.state_dict().items() if name in first}
    saved = {first[name]: _widened(tensor.to("meta")) for name, tensor in state.items()}
    gatherer = Gatherer([shard for shard in shards if shard.name in saved])
    for name, header in saved.items():
        if name not in gatherer.wholes or gatherer.wholes[name].shape != tuple(header.shape):
            raise AutoparError(f"cannot save the model: no rank holds {name} of shape {list(header.shape)}")
    output = _Output(Path(folder), file_bytes if is_transformers(skeleton) else math.inf)
    try:
        if adapter is None:
            _stream(gatherer, saved, output)
        else:
            _stream_adapted(gatherer, saved, {name: first[name] for name in state}, adapter, output)
        if is_transformers(skeleton):
            output.attempt(_write_companions, skeleton, output.staged.partial, source_folder)
        output.attempt(output.staged.finish)
        output.agree()
    finally:
        if own_rank() == 0:
            output.staged.discard()


def _stream(gatherer: Gatherer, saved: dict[str, Tensor], output: "_Output") -> None:
    output.attempt(output.start, saved)
    for name in saved:
        output.agree()
        for piece in gatherer.pieces(name):
            output.attempt(output.append, name, piece)


def _stream_adapted(
    gatherer: Gatherer, saved: dict[str, Tensor], first: dict[str, str], adapter: Any, output: "_Output"
) -> None:
    def to_hf(real: dict[str, Tensor]) -> dict[str, Tensor]:
        return adapt(adapter, "to_hf", {name: real.get(tied, saved[tied]) for name, tied in first.items()})

    once: dict[int, tuple[str, Tensor]] = {}
    for key, header in to_hf({}).items():
        once.setdefault(id(header), (key, header))
    waiting = {key: _widened(header.to("meta")) for key, header in once.values()}

    def write(real: dict[str, Tensor]) -> None:
        for key, tensor in to_hf(real).items():
            if key in waiting and not tensor.is_meta:
                output.append(key, tensor)
                del waiting[key]

    def check_all_are_written() -> None:
        if waiting:
            raise no_values("to_hf", next(iter(waiting)))

    output.attempt(output.start, waiting)
    for names in by_layer(saved):
        output.agree()
        output.attempt(write, {name: gatherer.whole(name) for name in names})
    output.attempt(check_all_are_written)


class _Output:
    """Rank 0 writes. It keeps a failure until the ranks next agree, so none is left waiting to send."""

    def __init__(self, folder: Path, file_bytes: float) -> None:
        self.staged, self._file_bytes = StagedFolder(folder, "model", MODEL_FILES), file_bytes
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

    def start(self, headers: dict[str, Tensor]) -> None:
        self.staged.start()
        self._writer = Writer(self.staged.partial, headers, self._file_bytes)
        self._dtypes = {key: header.dtype for key, header in headers.items()}

    def append(self, key: str, piece: Tensor) -> None:
        self._writer.append(key, piece.to(self._dtypes[key]))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _write_companions(model: Any, folder: Path, source_folder: Path | None) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    _state_fp32(config)
    config.to_json_file(folder / "config.json")
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
    copy_companions(source_folder, folder)


def _state_fp32(config: Any) -> None:
    config.dtype = "float32"
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            _state_fp32(inner)
