"""The options that say how each rank does its share of the work."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from autopar.options.option import Option
from autopar.options.parallelism import batch_divisors
from autopar.options.recompute import NONE, RecomputeValue, policy_names
from autopar.options.rule import Rule
from autopar.options.values import Count, Whole, flag, real_number

# The lengths of a pipeline's run that `auto` tries. Between them, time and memory change smoothly.
_RUN_LENGTHS = (16, 64, 256)


def _offload_value(value: Any) -> Any:
    if str(value).strip().lower() == "optimizer":
        return "optimizer"
    try:
        return flag(value)
    except ValueError:
        raise ValueError("expected false, optimizer or true") from None


def _share(value: Any) -> float:
    try:
        return float(flag(value))
    except ValueError:
        return real_number(value)


_AnyShare: Any = Annotated[float, Field(ge=0, le=1)]


def offloads_parameters(offload: Any) -> Any:
    return np.asarray(offload) == np.True_


def offloads_only_optimizer(offload: Any) -> Any:
    return np.asarray(offload) == "optimizer"


OPTIONS = (
    Option(
        key="accelerator.offload",
        meaning="What to keep in host memory. With `optimizer`, its states and its update; with `true`, the "
        "parameters and gradients too",
        level="layout",
        values=(False, "optimizer", True),
        annotation=Annotated[Literal[False, "optimizer", True], BeforeValidator(_offload_value)],
        rules=(
            Rule(
                "offloading the parameters needs a plan without a pipeline",
                lambda offload, pp_size: ~offloads_parameters(offload) | (pp_size == 1),
            ),
        ),
    ),
    Option(
        key="training.compile",
        meaning="Compile the layers, which fuses their elementwise ops",
        level="candidate",
        values=(False, True),
        opt_in=True,
        ranking=(True, False),
    ),
    Option(
        key="training.kernels",
        meaning="With `liger`, norms, rotary embeddings and gated activations are fused kernels",
        level="candidate",
        values=("none", "liger"),
        opt_in=True,
        ranking=("liger", "none"),
    ),
    Option(
        key="accelerator.async_tp",
        meaning="Overlap tp traffic with the matmuls beside it",
        level="candidate",
        values=(False, True),
        active=lambda tp_size: tp_size > 1,
        opt_in=True,
        ranking=(True, False),
    ),
    Option(
        key="accelerator.dp_overlap",
        meaning="Hide dp traffic behind the layers' work",
        level="candidate",
        values=(True, False),
        ranking=(True, False),
    ),
    Option(
        key="accelerator.ep_dispatcher",
        meaning="How tokens reach their experts. `deepep` and `hybridep` send a token to each node once, "
        "and not once for each expert there",
        level="candidate",
        values=("alltoall", "deepep", "hybridep"),
        active=lambda ep_size: ep_size > 1,
        opt_in=True,
        ranking=("deepep", "hybridep"),
    ),
    Option(
        key="accelerator.ep_overlap",
        meaning="Hide the experts' all-to-alls behind work. `megatron` uses another micro-batch's work, and "
        "so holds one more forward pass. `torch` uses that of the rank's other experts, so it needs an even "
        "number on each rank, and a schedule that does not defer weight gradients",
        level="candidate",
        values=(False, True),
        active=lambda ep_size: ep_size > 1,
    ),
    Option(
        key="accelerator.permute_fusion",
        meaning="Sort the tokens by expert in fused kernels",
        level="candidate",
        values=(True, False),
        ranking=(True, False),
    ),
    Option(
        key="accelerator.cuda_graphs",
        meaning="Replay each layer's kernels from a CUDA graph, except those of routed experts",
        level="candidate",
        values=(False, True),
        opt_in=True,
    ),
    Option(
        key="accelerator.activation_offload",
        meaning="The share of the layers whose activations wait in host memory; `true` is all but the last. "
        "On `megatron` it needs a plan without a pipeline or recomputation",
        level="candidate",
        values=(0.0, 0.25, 0.5, 0.75, 1.0),
        annotation=Annotated[_AnyShare, BeforeValidator(_share, bool | _AnyShare)],
        opt_in=True,
    ),
    Option(
        key="training.micro_batch_size",
        meaning="Sequences in one forward pass of a rank",
        level="candidate",
        values=(1,),
        domain=batch_divisors,
        annotation=Count,
        is_essential=True,
        needs_engine=False,
    ),
    Option(
        key="accelerator.pp_micro_batches",
        meaning="Micro-batches in one run of the pipeline; 0 is the whole step's. Shorter runs need fewer "
        "receive buffers, and each has a bubble. `auto` also tries 16, 64 and 256",
        level="candidate",
        values=(0,),
        domain=lambda workload: [0, *(size for size in batch_divisors(workload) if size in _RUN_LENGTHS)],
        annotation=Whole,
        active=lambda pp_size: pp_size > 1,
        opt_in=True,
        needs_engine=False,
    ),
    Option(
        key="accelerator.recompute",
        meaning="Activation checkpointing: `none`, `selective`, `full`, or modules joined by +, such as "
        '`layernorm+moe`. Layers may differ, as in `{"0-7": full}`, which counts from 0 and includes both '
        "ends",
        level="layer",
        values=(NONE.name,),
        domain=lambda workload: list(policy_names()),
        annotation=RecomputeValue,
        is_essential=True,
    ),
)
