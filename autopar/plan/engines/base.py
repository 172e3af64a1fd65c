"""What an engine declares about the plans that it can run. Its costs are in cost/engines."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from autopar.options import Option, Rule
from autopar.options.policy import Policy

if TYPE_CHECKING:
    from autopar.plan.workload import Workload

# How the recompute policy may differ between layers:
#   any      each layer has its own
#   uniform  all layers have the same
#   leading  also `full` on equally many first layers of each stage, and `none` on the rest
RecomputePattern = Literal["any", "uniform", "leading"]


class Engine:
    """A trainer that plans are made for: the options that it runs, and the rules that it enforces."""

    name: ClassVar[str]
    # By option, the values that it runs, its default first. An option that is absent keeps its plain value.
    supports: ClassVar[dict[str, tuple[Any, ...]]]
    policies: ClassVar[tuple[Policy, ...]]  # `none` first.
    recompute_pattern: ClassVar[RecomputePattern] = "any"
    # The replacements of `plan_overrides` that it has an equivalent of; None where it runs them all.
    replacements: ClassVar[tuple[str, ...] | None] = ()
    # The model types that `export` can write for it; None where it builds the job's own model.
    model_types: ClassVar[tuple[str, ...] | None] = None
    has_own_models: ClassVar[bool] = False  # It has its own code for each model, not that of Transformers.
    builds_mtp: ClassVar[bool] = False  # It trains the layers for multi-token prediction.
    splits_experts_under_ep: ClassVar[bool] = False  # It has etp.
    repeats_pipeline: ClassVar[bool] = False  # A step may have several runs of the pipeline.
    is_external: ClassVar[bool] = True  # Other people's code, of which forks may have other rules.

    def values_of(self, option: Option) -> tuple[Any, ...] | None:
        """Return the values of an option that the engine runs, or None if it runs them all."""
        if option.name == "recompute":
            return tuple(policy.name for policy in self.policies)
        return self.supports.get(option.name, (option.plain,)) if option.needs_engine else None

    def plain(self, option: Option) -> Any:
        """The value that an option takes where it has no effect."""
        return (self.values_of(option) or option.values)[0]

    def policy(self, name: str) -> Policy:
        return next(policy for policy in self.policies if policy.name == name)

    def searched_policies(self, workload: "Workload") -> list[str]:
        """Name the recompute policies that a search tries where the job leaves recomputation free."""
        return [policy.name for policy in self.policies]

    def rules(self, workload: "Workload") -> Iterator[Rule]:
        """What the trainer asserts as it starts, beyond the rules that every engine has."""
        raise NotImplementedError


def kv_heads_of(workload: "Workload") -> int:
    """Return the fewest KV heads of any attention block, or 0 for a model without attention."""
    return min((block.kv_heads for block in workload.graph.blocks if block.kv_heads), default=0)


def micro_batches_of(workload: "Workload", dp_size: Any, micro_batch_size: Any) -> Any:
    return -(-workload.global_batch_size // (dp_size * micro_batch_size))
