"""The trainers that autopar prices, as data."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from autopar.config.files import read_packaged_yaml


@dataclass(frozen=True)
class Engine:
    name: str
    zero_stages: tuple[int, ...]
    schedules: tuple[str, ...]
    cp_methods: tuple[str, ...]  # its default first
    replicates_kv_heads: bool  # so tp may exceed their number
    has_async_tp: bool
    builds_mtp: bool
    fused: tuple[str, ...]  # fusion groups that are one kernel even without compilation
    has_own_models: bool  # which weight each expert's input, and so keep none of its output
    has_tuned_attention: bool
    launches_per_kernel: float  # its host time for each kernel, against plain PyTorch's
    loops_over_experts: bool  # a launch for each local expert's product
    keeps_fp8_inputs: bool  # a float8 product keeps its input as it multiplied it
    has_kernel_for_every_mixer: bool  # for windows, soft-capping, sinks and scans
    selective: str  # attention_core is redone, or alternate_products and attention are kept
    recompute_stops_early: bool  # at the last tensor that backward needs
    regathers_inputs: bool  # sequence parallelism keeps a shard of a block's input, not all of it
    loss_kept_bytes: float  # for each logit, besides itself, until backward
    loss_scratch_bytes: float  # for each logit, besides its gradient, during backward
    loss_passes: float  # times that the loss and its backward move the logits' bytes
    eager_bytes_per_score: float  # kept by unfused attention, without dropout
    shards_master_weights: bool  # FSDP2: the stored weights are the fp32 ones, cast when gathered
    gathers_each_micro_batch: bool  # at stage 2, without a pipeline
    keeps_pipeline_buffers: bool  # one to receive each micro-batch and one for its gradient
    boundaries_in_flight: int  # a stage's input and output, where it holds them until backward
    skips_idle_fsdp: bool
    fp8_experts: bool  # under precision fp8
    merges_expert_copies: bool  # a token crosses to a node once, for all of its experts there
    # The share of the work beside it that each kind of traffic can hide behind.
    tp_backward_overlap: float
    async_tp_overlap: float
    cp_overlap: float
    ep_overlap: float
    pp_overlap: float
    dp_overlap: float
    allocator_slack: float  # reserved but unused, as a share of the tensors


@cache
def engine_named(name: str) -> Engine:
    entry = read_packaged_yaml(Path(__file__).with_name("engines.yaml"))[name]
    return Engine(name, **entry | {key: tuple(v) for key, v in entry.items() if isinstance(v, list)})
