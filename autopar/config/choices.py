"""The plan's keys. Each holds one value, a list of candidates, or `auto` (None)."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, ValidatorFunctionWrapHandler, WrapValidator

from autopar.config.values import AnyCase, Count, Flag, Section, Whole, whole_number

RECOMPUTE_MODES = ("none", "selective", "full")
MAX_LAYERS = 4096


def _read_choice(value: Any, as_tuple: ValidatorFunctionWrapHandler) -> Any:
    if value is None or (isinstance(value, str) and value.strip().lower() == "auto"):
        return None
    if not isinstance(value, list | tuple):
        return as_tuple((value,))[0]
    if not value:
        raise ValueError("a list of candidates cannot be empty; write auto to leave the key free")
    return as_tuple(tuple(value))


def _write_choice(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_write_choice(item) for item in value]
    return value.model_dump(mode="json") if isinstance(value, Section) else value


def _choice(kind: Any) -> Any:
    return Annotated[tuple[kind, ...], WrapValidator(_read_choice), PlainSerializer(_write_choice)]


def _mode(value: Any) -> str:
    mode = "none" if value is False else str(value).strip().lower()
    mode = "none" if mode in ("off", "no") else mode
    if mode not in RECOMPUTE_MODES:
        raise ValueError('expected none, selective, full, or a mapping of layers such as {"0-7": full}')
    return mode


def layer_range(text: str) -> range:
    match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", text)
    layers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not layers or layers[-1] >= MAX_LAYERS:
        raise ValueError(f'"{text}" is not a layer or a range of layers, such as "3" or "0-7"')
    return layers


def _recompute(value: Any) -> str | dict[str, str]:
    if not isinstance(value, dict):
        return _mode(value)
    taken: set[int] = set()
    for key in value:
        layers = layer_range(str(key))
        if repeated := taken.intersection(layers):
            raise ValueError(f"layer {min(repeated)} is in two ranges; keep it in one")
        taken.update(layers)
    return {str(key): _mode(mode) for key, mode in value.items()}


class PipelineSplit(Section):
    layers: tuple[Whole, ...] = Field(min_length=1)


_Schedule = Literal["gpipe", "1f1b", "interleaved_1f1b", "interleaved_zero_bubble", "zbv", "dualpipev"]

CountChoice: Any = _choice(Count)
FlagChoice: Any = _choice(Flag)
_StageChoice: Any = _choice(Annotated[Literal[0, 1, 2, 3], BeforeValidator(whole_number)])
_MethodChoice: Any = _choice(Annotated[Literal["ulysses", "gather_kv"], AnyCase])
_ScheduleChoice: Any = _choice(Annotated[_Schedule, AnyCase])
_SplitChoice: Any = _choice(PipelineSplit)
_Mode = Literal["none", "selective", "full", "off", "no", False]
_RecomputeChoice: Any = _choice(
    Annotated[str | dict[str, str], BeforeValidator(_recompute, _Mode | dict[str, _Mode])]
)


class PlanChoices(Section):
    dp_size: CountChoice = None
    dp_shard_size: CountChoice = None
    zero_stage: _StageChoice = None
    tp_size: CountChoice = None
    cp_size: CountChoice = None
    cp_method: _MethodChoice = None
    ep_size: CountChoice = None
    pp_size: CountChoice = None
    pp_schedule: _ScheduleChoice = None
    pp_virtual_stages: CountChoice = None
    pp_split: _SplitChoice = None
    sequence_parallel: FlagChoice = None
    loss_parallel: FlagChoice = None
    recompute: _RecomputeChoice = None


def candidates(choice: Any) -> tuple[Any, ...] | None:
    """What a key allows; None when it is free."""
    return choice if choice is None or isinstance(choice, tuple) else (choice,)
