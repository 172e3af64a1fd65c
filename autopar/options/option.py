"""What an option declares, and the registry of all of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from autopar.options.rule import Rule
from autopar.options.values import AnyCase, Flag, choice_of

# Where the search decides an option, from the outermost loop to the innermost:
#   layout     one Optuna trial for each combination
#   candidate  priced together, as arrays, within a trial
#   schedule   the pipeline's schedule, tried for each candidate
#   layer      solved for each layer or stage
Level = Literal["layout", "candidate", "schedule", "layer"]
LEVELS: tuple[Level, ...] = ("layout", "candidate", "schedule", "layer")


@dataclass(frozen=True, kw_only=True, eq=False)
class Option:
    """One key of a job that the search may choose."""

    key: str  # Its dotted key in the job. The last part is its name in a plan, and in rules.
    meaning: str  # For the schema and the manual.
    level: Level
    # The first is the plain value. A count lists only that one, and its `domain` gives the rest.
    values: tuple[Any, ...]
    domain: Callable[[Any], list[Any]] | None = None  # From the workload, the values that may be legal.
    annotation: Any = None  # How the job spells one value, where that does not follow from `values`.
    # Where this fails, the option has no effect and takes its plain value. It reads only earlier options.
    active: Callable[..., Any] | None = None
    rules: tuple[Rule, ...] = ()
    # The option changes numbers or needs software that may be absent, so it keeps its plain value unless
    # the job says `auto` or lists candidates.
    opt_in: bool = False
    # The values from best to worst, where one is never slower and never needs more memory than the next.
    # The search then prices only the best that is legal, and any value that is not listed here.
    ranking: tuple[Any, ...] = ()
    # Outside a search, a free option takes the first legal one of these instead of its plain value.
    defaults: tuple[Any, ...] = ()
    # Every plan states it. The other options are written only where they differ from their plain value.
    is_essential: bool = False
    needs_engine: bool = True  # False where every engine has all of its values.
    words: Callable[[Any], str] | None = None  # From a plan, how descriptions name its value; "" for nothing.

    @cached_property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    @property
    def section(self) -> str:
        return self.key.rpartition(".")[0]

    @property
    def plain(self) -> Any:
        return self.values[0]

    @cached_property
    def condition(self) -> Rule | None:
        return self.active and Rule(f"{self.name} has an effect", self.active)

    def is_active_in(self, plan: Any) -> bool:
        return self.condition is None or bool(self.condition.holds(vars(plan)))

    @property
    def job_type(self) -> Any:
        """The type of its key in a job, which takes one value, a list of candidates, or `auto`."""
        is_flag = all(isinstance(value, bool) for value in self.values)
        return choice_of(self.annotation or (Flag if is_flag else Annotated[Literal[self.values], AnyCase]))

    def undominated(self, values: Sequence[Any]) -> list[Any]:
        """Return these values without those that `ranking` puts behind another of them."""
        best = next((value for value in self.ranking if value in values), None)
        return [value for value in values if value == best or value not in self.ranking]

    def describe(self, plan: Any) -> str:
        if self.words:
            return self.words(plan)
        value = getattr(plan, self.name)
        # `Plan.describe` names the essential counts, and the policies by layer.
        if (self.is_essential and self.domain) or value == self.plain:
            return ""
        return (
            {True: self.name, False: f"no {self.name}"}[value]
            if type(value) is bool
            else f"{self.name} {value}"
        )


_options: dict[str, Option] = {}
_is_in_use = False


def register_option(option: Option) -> None:
    """Add an option. This must come before `autopar.config` is imported, which builds the job's schema."""
    if _is_in_use:
        raise RuntimeError(f"{option.key} must be registered before autopar.config is imported")
    if option.name in _options:
        raise ValueError(f"an option is named {option.name} already")
    if option.level in ("schedule", "layer") and not option.is_essential:
        raise ValueError(f"the solver cannot choose {option.key} by {option.level}; make it a candidate's")
    for key in option.condition.keys if option.condition else ():
        if key not in _options or LEVELS.index(_options[key].level) > LEVELS.index(option.level):
            raise ValueError(f"whether {option.key} is active depends on {key}, which is decided after it")
    _options[option.name] = option


def registered_options(level: Level | None = None) -> tuple[Option, ...]:
    """Return the options, or those of one level, in the order in which the search decides them."""
    global _is_in_use
    _is_in_use = True
    return tuple(option for option in _options.values() if level in (None, option.level))


def option_named(name: str) -> Option:
    return _options[name]
