"""Running a ModelSpec's `state_dict_adapter` without holding the whole model.

The adapter always sees every key. It runs once on meta tensors alone, which gives the names and shapes,
and then once for each layer, with that layer's tensors real and the others on meta.
"""

from typing import Any

from torch import Tensor

from autopar.errors import InputError, one_line

_RULE = "it is given one layer's tensors at a time, with the others on the meta device"


def adapt(adapter: Any, method: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    try:
        adapted = dict(getattr(adapter, method)(dict(state)))
    except Exception as error:
        raise InputError(f"state_dict_adapter.{method} failed ({one_line(error)}); {_RULE}") from error
    for name, value in adapted.items():
        if not isinstance(value, Tensor):
            raise InputError(
                f"state_dict_adapter.{method} gave a {type(value).__name__} for {name}, not a tensor"
            )
    return adapted


def no_values(method: str, name: str) -> InputError:
    return InputError(f"state_dict_adapter.{method} gave no values for {name}; {_RULE}")
