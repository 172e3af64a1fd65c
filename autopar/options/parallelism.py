"""The options that split the work over devices."""

from math import isqrt
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from autopar.options.option import Option
from autopar.options.rule import Rule
from autopar.options.values import Count, Section, Whole, whole_number

SINGLE_STAGE = ("1f1b", "gpipe")
LOOPED = ("interleaved_1f1b", "interleaved_zero_bubble")
V_SHAPED = ("zbv", "dualpipev")


class PipelineSplit(Section):
    layers: tuple[Whole, ...] = Field(min_length=1)


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def batch_divisors(workload: Any) -> list[int]:
    return divisors(workload.global_batch_size)


def _divisors_of_fewest(workload: Any, counted: str) -> list[int]:
    counts = {getattr(block, counted) for block in workload.graph.blocks} - {0}
    return divisors(min(counts, default=workload.hardware.devices))


def _stage_counts(workload: Any) -> list[int]:
    """The first and the last stage may hold only the embedding and the head."""
    return list(range(1, len(workload.topology.layers) + 3))


def _degree(axis: str, meaning: str, domain: Any) -> Option:
    return Option(
        key=f"accelerator.{axis}_size",
        meaning=meaning,
        level="layout",
        values=(1,),
        domain=domain,
        annotation=Count,
        is_essential=True,
        needs_engine=False,
    )


def _sharding_words(plan: Any) -> str:
    """The field's name for how data parallelism keeps the states."""
    if plan.dp_size * plan.cp_size == 1:
        return ""
    if plan.zero_stage == 0 or plan.dp_shard_size * plan.cp_size == 1:
        return "DDP"
    is_hybrid = plan.dp_shard_size != plan.dp_size
    name = f"ZeRO-{plan.zero_stage}" if plan.zero_stage < 3 else "HSDP" if is_hybrid else "FSDP"
    return name + f" over {plan.dp_shard_size}" * is_hybrid


def _schedule_words(plan: Any) -> str:
    stages = f" x{plan.pp_virtual_stages}" * (plan.pp_virtual_stages > 1)
    return (plan.pp_schedule + stages) * (plan.pp_size > 1)


OPTIONS = (
    _degree("tp", "Tensor parallelism", lambda workload: _divisors_of_fewest(workload, "units")),
    _degree("cp", "Context parallelism", lambda workload: divisors(workload.seq_len)),
    _degree("pp", "Pipeline parallelism", _stage_counts),
    _degree(
        "dp",
        "Data parallelism. dp x tp x cp x pp = devices; by default, the devices that remain",
        batch_divisors,
    ),
    _degree(
        "ep",
        "Expert parallelism, on the dp, cp and tp ranks",
        lambda workload: _divisors_of_fewest(workload, "experts"),
    ),
    Option(
        key="accelerator.etp_size",
        meaning="Tensor parallelism within an expert, under ep. Without ep, tp splits the experts",
        level="layout",
        values=(1,),
        domain=lambda workload: _divisors_of_fewest(workload, "units"),
        annotation=Count,
        active=lambda ep_size: ep_size > 1,
        rules=(Rule("etp must divide tp", lambda etp_size, tp_size: tp_size % etp_size == 0),),
        needs_engine=False,
    ),
    Option(
        key="accelerator.zero_stage",
        meaning="What dp shards: 0 nothing, 1 the optimizer states, 2 the gradients too, "
        "3 the parameters too. By default, as much as the engine can",
        level="layout",
        values=(0, 1, 2, 3),
        annotation=Annotated[Literal[0, 1, 2, 3], BeforeValidator(whole_number)],
        defaults=(3, 1),
        is_essential=True,
        words=_sharding_words,
    ),
    Option(
        key="accelerator.dp_shard_size",
        meaning="How many dp ranks share one copy of the states; by default, all",
        level="layout",
        values=(1,),
        domain=batch_divisors,
        annotation=Count,
        is_essential=True,
        needs_engine=False,
    ),
    Option(
        key="accelerator.sequence_parallel",
        meaning="Split the tokens between blocks over tp; by default on, where the model allows",
        level="candidate",
        values=(False, True),
        active=lambda tp_size: tp_size > 1,
        defaults=(True, False),
        is_essential=True,
        words=lambda plan: "sp" * plan.sequence_parallel,
    ),
    Option(
        key="accelerator.cp_method",
        meaning="How attention sees the whole sequence under cp. `ulysses` exchanges heads for tokens, "
        "`gather_kv` gathers the keys and values, and `hierarchical` is Ulysses within a node and a ring "
        "across nodes. By default, the engine's own way",
        level="candidate",
        values=("ulysses", "gather_kv", "ring", "hierarchical"),
        active=lambda cp_size: cp_size > 1,
        is_essential=True,
        words=lambda plan: plan.cp_method * (plan.cp_size > 1),
    ),
    Option(
        key="accelerator.loss_parallel",
        meaning="Keep the logits split over tp; by default on, where the model allows",
        level="candidate",
        values=(False, True),
        active=lambda tp_size: tp_size > 1,
        ranking=(True, False),
        defaults=(True, False),
        is_essential=True,
        words=lambda plan: "",  # It is on wherever it can be, so naming it would tell no plans apart.
    ),
    Option(
        key="accelerator.pp_schedule",
        meaning="The order of a pipeline's forward and backward passes",
        level="schedule",
        values=(*SINGLE_STAGE, *LOOPED, *V_SHAPED),
        active=lambda pp_size: pp_size > 1,
        is_essential=True,
        words=_schedule_words,
    ),
    Option(
        key="accelerator.pp_virtual_stages",
        meaning="Stages on each pipeline rank; by default, the fewest that the schedule takes",
        level="schedule",
        values=(1,),
        domain=_stage_counts,
        annotation=Count,
        active=lambda pp_size: pp_size > 1,
        is_essential=True,
        needs_engine=False,
    ),
    Option(
        key="accelerator.pp_split",
        meaning="`{layers: [...]}`: the layers in each stage; by default, an even split",
        level="layer",
        values=(None,),
        domain=lambda workload: list(range(len(workload.topology.layers) + 1)),
        annotation=PipelineSplit,
        is_essential=True,
        needs_engine=False,
    ),
)
