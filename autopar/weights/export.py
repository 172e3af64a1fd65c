"""Saving the ranks' shards as one folder that `from_pretrained` reads."""

import copy
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autopar.errors import AutoparError, InputError, one_line
from autopar.models.build import is_transformers
from autopar.weights.adapters import adapt, no_values
from autopar.weights.files import Writer, flush_to_disk, has_safetensors
from autopar.weights.fill import by_layer, first_names
from autopar.weights.gather import Gatherer
from autopar.weights.pretrained import COMPANION_FILES
from autopar.weights.ranks import from_first_rank, own_rank
from autopar.weights.shards import Shard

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
    """Write the model in fp32. Collective. An older `folder` is replaced once the new one is complete."""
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
            output.attempt(_write_companions, skeleton, output.partial, source_folder)
        output.attempt(output.finish)
        output.agree()
    finally:
        output.discard()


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
        self._folder, self._file_bytes = folder.resolve(), file_bytes
        self.partial = self._folder.with_name(f".{self._folder.name}.partial")
        self._older = self._folder.with_name(f".{self._folder.name}.older")
        self._failure: AutoparError | None = None

    def attempt(self, step: Callable[..., None], *args: Any) -> None:
        if own_rank() != 0 or self._failure is not None:
            return
        try:
            step(*args)
        except AutoparError as error:
            self._failure = error
        except OSError as error:
            self._failure = AutoparError(
                f"cannot save the model to {self._folder}: {error.strerror or one_line(error)}. "
                "What was there is unchanged; free some space or choose another folder."
            )

    def agree(self) -> None:
        if (failure := from_first_rank(self._failure)) is not None:
            raise failure

    def start(self, headers: dict[str, Tensor]) -> None:
        if self._older.exists() and not self._folder.exists():  # an earlier save was killed between renames
            self._older.rename(self._folder)
        if self._folder.exists() and not has_safetensors(self._folder) and any(self._folder.iterdir()):
            raise InputError(
                f"{self._folder} holds files but no model, and saving would replace it; move it away"
            )
        for stale in (self.partial, self._older):
            shutil.rmtree(stale, ignore_errors=True)
        self.partial.mkdir(parents=True)
        self._writer = Writer(self.partial, headers, self._file_bytes)
        self._dtypes = {key: header.dtype for key, header in headers.items()}

    def append(self, key: str, piece: Tensor) -> None:
        self._writer.append(key, piece.to(self._dtypes[key]))

    def finish(self) -> None:
        flush_to_disk([*self.partial.rglob("*"), self.partial])
        if self._folder.exists():
            self._folder.rename(self._older)
        try:
            self.partial.rename(self._folder)
        except OSError:
            if self._older.exists():
                self._older.rename(self._folder)
            raise
        flush_to_disk([self._folder.parent])
        shutil.rmtree(self._older, ignore_errors=True)

    def discard(self) -> None:
        if own_rank() == 0:
            shutil.rmtree(self.partial, ignore_errors=True)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _write_companions(model: Any, folder: Path, source_folder: Path | None) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    _state_fp32(config)
    config.to_json_file(folder / "config.json")
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
    if source_folder is None:
        return
    for path in {path for pattern in COMPANION_FILES for path in Path(source_folder).glob(pattern)}:
        if path.is_file():
            target = folder / path.relative_to(source_folder)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)


def _state_fp32(config: Any) -> None:
    config.dtype = "float32"
    for name in config.sub_configs:
        if (inner := getattr(config, name, None)) is not None:
            _state_fp32(inner)
