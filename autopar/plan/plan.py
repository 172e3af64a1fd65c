"""A plan: one value for each option of the registry."""

from collections.abc import Collection
from dataclasses import field, make_dataclass
from typing import TYPE_CHECKING, Any

from autopar.models.spec import AXES
from autopar.options import registered_options
from autopar.options.recompute import NONE, as_ranges
from autopar.plan.schedules import Schedule

PLAN_KEYS = tuple(option.name for option in registered_options())


class _PlanMethods:
    """`pp_split` holds the number of layers in each stage, and `recompute` each layer's policy."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.pp_schedule, self.pp_size, self.pp_virtual_stages)

    @property
    def devices(self) -> int:
        return int(self.dp_size * self.tp_size * self.cp_size * self.pp_size)

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes whose degree is above 1."""
        return tuple(axis for axis in AXES if getattr(self, f"{axis}_size") > 1)

    def changed(self, **values: Any) -> "Plan":
        return Plan(**vars(self) | values)

    def micro_batches(self, global_batch_size: int) -> int:
        return int(global_batch_size // (self.dp_size * self.micro_batch_size))

    def micro_batches_per_run(self, global_batch_size: int) -> int:
        """Count the micro-batches in one run of the pipeline. A step may have several runs."""
        return int(self.pp_micro_batches) or self.micro_batches(global_batch_size)

    def layers_in(self, stage: int) -> range:
        start = sum(self.pp_split[:stage])
        return range(start, start + self.pp_split[stage])

    def describe(self) -> str:
        """Name the plan's degrees, its micro-batch and its recomputation."""
        words = [f"{axis} {getattr(self, f'{axis}_size')}" for axis in self.axes] or ["one device"]
        return ", ".join(
            [*words, f"micro-batch {self.micro_batch_size}", f"recompute {self.describe_recompute()}"]
        )

    def describe_options(self, without: Collection[str] = ()) -> str:
        """Name the options that `describe` leaves out, except those in `without`."""
        options = (option for option in registered_options() if option.name not in without)
        return ", ".join(filter(None, (option.describe(self) for option in options)))

    def describe_recompute(self) -> str:
        names = sorted(set(self.recompute))
        if len(names) == 1:
            return str(names[0])
        return " + ".join(f"{self.recompute.count(name)} {name}" for name in names if name != NONE.name)

    def stated(self) -> dict[str, Any]:
        """Return the options by name, leaving out each inessential one that has its plain value."""
        return {
            option.name: getattr(self, option.name)
            for option in registered_options()
            if option.is_essential or getattr(self, option.name) != option.plain
        }

    def job_values(self) -> dict[str, Any]:
        """The stated options, under their dotted keys and as a job writes them."""
        values = self.stated()
        values |= {"pp_split": {"layers": list(self.pp_split)}, "recompute": as_ranges(self.recompute)}
        return {option.key: values[option.name] for option in registered_options() if option.name in values}


if TYPE_CHECKING:

    class Plan(_PlanMethods):
        def __init__(self, **values: Any) -> None: ...

else:
    Plan = make_dataclass(
        "Plan",
        [
            (option.name, Any) if option.is_essential else (option.name, Any, field(default=option.plain))
            for option in registered_options()
        ],
        bases=(_PlanMethods,),
        namespace={"__module__": __name__, "__doc__": _PlanMethods.__doc__},
        frozen=True,
        kw_only=True,
    )
    Plan.__module__ = __name__  # So that a plan can be pickled.
