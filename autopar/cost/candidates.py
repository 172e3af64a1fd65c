"""Many plans at once, without their schedule, split and recomputation."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from autopar.options import registered_options
from autopar.options.rule import column_of

CANDIDATE_KEYS = tuple(
    option.name for level in ("layout", "candidate") for option in registered_options(level)
)
_MOST_COUNTED = 1 << 16


class UndeclaredOptionError(AttributeError):
    """A cost term read an option that it does not declare, so its cached results would be wrong."""


class Candidates:
    """Each option is an attribute: a column [candidates, 1], which broadcasts against rows of ops or parts.

    With `expert_imbalance`, the rows are one plan under different assumptions: of the experts' load, or of
    hardware whose figures are columns too. Such rows are never merged, although their options are equal.
    """

    def __init__(
        self, columns: Mapping[str, np.ndarray], count: int, expert_imbalance: np.ndarray | None = None
    ) -> None:
        self.__dict__.update(columns)
        self.columns, self.expert_imbalance, self._count = columns, expert_imbalance, count
        self._codes: dict[str, tuple[np.ndarray, int]] = {}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Candidates":
        """From one plan's values, or from a sequence of values for each option."""
        columns = {
            key: np.atleast_1d(column_of(values[key]))[:, None] for key in CANDIDATE_KEYS if key in values
        }
        return cls(columns, len(next(iter(columns.values()))))

    @classmethod
    def assuming(cls, plan: Any, expert_imbalances: np.ndarray) -> "Candidates":
        same = cls.of(vars(plan)).take(np.zeros(len(expert_imbalances), int))
        return cls(same.columns, len(same), expert_imbalances.reshape(-1, 1))

    def __getattr__(self, name: str) -> Any:
        if name in CANDIDATE_KEYS:
            raise UndeclaredOptionError(
                f"this cost term reads {name}; add it to the options that it declares"
            )
        raise AttributeError(name)

    def __len__(self) -> int:
        return self._count

    def take(self, rows: np.ndarray, names: Iterable[str] | None = None) -> "Candidates":
        """These rows, by their indexes, with only the named options."""
        columns = {
            name: rows_in(self.columns[name], rows) for name in (self.columns if names is None else names)
        }
        imbalance = None if self.expert_imbalance is None else self.expert_imbalance[rows]
        return Candidates(columns, len(rows), imbalance)

    def distinct(self, names: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
        """One row for each combination of these options, and for every row, the place of its combination."""
        if self._count == 1 or self.expert_imbalance is not None:
            return np.arange(self._count), np.arange(self._count)
        combined = np.zeros(self._count, np.int64)
        for name in self.varying(names):
            codes, count = self._codes[name]
            combined = combined * count + codes
        return np.unique(combined, return_index=True, return_inverse=True)[1:]

    def varying(self, names: Iterable[str]) -> tuple[str, ...]:
        """Those of these options in which some rows differ."""
        names = tuple(names) if self._count > 1 else ()
        for name in names:
            if name not in self._codes:
                self._codes[name] = codes_of(self.columns[name][:, 0])
        return tuple(name for name in names if self._codes[name][1] > 1)

    def by_value(self, name: str) -> Iterator[tuple[Any, np.ndarray]]:
        """Each value of an option, with the rows that have it."""
        column = self.columns[name][:, 0]
        return ((value, np.flatnonzero(column == value)) for value in np.unique(column).tolist())

    def row(self, index: int) -> dict[str, Any]:
        return {name: column.item(index, 0) for name, column in self.columns.items()}


def repeated(value: np.ndarray, count: int) -> np.ndarray:
    """A column of one row, as `count` rows that share its memory. Most options have one value in a search."""
    return np.ndarray((count, *value.shape[1:]), value.dtype, value, 0, (0, *value.strides[1:]))


def rows_in(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """These rows of a column, by their indexes."""
    is_repeated = len(column) > 1 and column.strides[0] == 0
    return repeated(column[:1], len(rows)) if is_repeated else column.take(rows, 0)


def codes_of(column: np.ndarray) -> tuple[Any, int]:
    """A small number for each value, which rises with it, and how many such numbers there are."""
    if len(column) == 0 or column.strides[0] == 0 or (column == column[0]).all():
        return 0, 1
    if column.dtype == bool:
        return column, 2
    if column.dtype.kind == "i" and column.max() < _MOST_COUNTED:  # Counting is far quicker than sorting.
        places = (np.bincount(column) > 0).cumsum()
        return places[column] - 1, int(places[-1])
    values, codes = np.unique(column.astype(str) if column.dtype == object else column, return_inverse=True)
    return codes, len(values)
