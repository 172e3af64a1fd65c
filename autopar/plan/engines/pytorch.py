"""The engines that are built on FSDP2 and torch.distributed.pipelining: autopar's own, and torchtitan."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from autopar.modules.families import CHUNKED_LOSS
from autopar.options import Rule
from autopar.options.checkpointed_modules import checkpoint_policies
from autopar.options.module_policies import modules_in
from autopar.options.parallelism import LOOPED, SINGLE_STAGE, V_SHAPED
from autopar.options.recompute import FULL, NONE, SELECTIVE_BY_OP, SELECTIVE_KEEPING_DISPATCH
from autopar.plan.engines.async_tp import async_tp_rules
from autopar.plan.engines.base import Engine, kv_heads_of, micro_batches_of
from autopar.plan.engines.nf4 import nf4_rules
from autopar.plan.engines.shared_rules import (
    dispatcher_suits_device,
    float8_alignment,
    frozen_formats,
    gradients_follow_master_weights,
    tp_overlap_needs_sp,
    tp_splits_logits,
)
from autopar.plan.recomputing import module_rules, searched_modules
from autopar.plan.schedules import micro_batches_per_round
from autopar.plan.sharding import OVERLAPPED_EXPERT_GROUPS

if TYPE_CHECKING:
    from autopar.plan.workload import Workload

_FLAG = (False, True)


class Torch(Engine):
    name = "torch"
    supports: ClassVar = {
        "zero_stage": (0, 2, 3),
        "sequence_parallel": _FLAG,
        "loss_parallel": _FLAG,
        "cp_method": ("ulysses", "gather_kv"),
        "ep_overlap": _FLAG,
        "pp_schedule": (*SINGLE_STAGE, *LOOPED, *V_SHAPED),
        "offload": _FLAG,
        "compile": _FLAG,
        "async_tp": _FLAG,
        "loss_kernel": ("plain", "chunked"),
        "master_weights": ("fp32", "none"),
        "gradients": ("fp32", "bf16"),
        "optimizer_states": ("fp32", "bf16", "int8"),
    }
    policies = (NONE, SELECTIVE_BY_OP, FULL, *checkpoint_policies())
    replacements = None
    is_external = False

    def searched_policies(self, workload: "Workload") -> list[str]:
        whole = [policy.name for policy in self.policies if not modules_in(policy.name)]
        return whole + searched_modules(workload)

    def rules(self, workload: "Workload") -> Iterator[Rule]:
        yield from module_rules(workload)
        yield _enough_micro_batches(workload)
        yield Rule(
            "FSDP2 stores gradients as it stores the weights, so they are in bf16 where there are no "
            "master weights; for that, set training.dtypes to {master_weights: none, gradients: bf16}",
            lambda gradients, master_weights: (gradients == "bf16") | (master_weights == "fp32"),
        )
        yield from async_tp_rules(workload)
        if (name := workload.job.optimizer.name) != "adamw":
            reason = f"only adamw runs in narrow formats, and optimizer.name is {name}"
            yield Rule(reason, lambda optimizer_states: optimizer_states == "fp32")
            yield Rule(reason, lambda master_weights: master_weights == "fp32")
        frozen = workload.job.training.dtypes.frozen_weights
        yield Rule(
            "int4 means a base that GPTQ has quantized, which it cannot load; "
            "set training.dtypes.frozen_weights to nf4, which quantizes a plain base",
            lambda: frozen != "int4",
        )
        if frozen == "nf4":
            yield from nf4_rules(workload)
        yield from _ep_overlap_rules(workload)


def _ep_overlap_rules(workload: "Workload") -> Iterator[Rule]:
    groups = OVERLAPPED_EXPERT_GROUPS
    experts = math.gcd(*(block.experts for block in workload.graph.blocks if block.kind == "moe"))
    yield Rule(
        f"ep_overlap runs a rank's experts in {groups} groups, "
        f"so {groups} x ep must divide the {experts} experts",
        lambda ep_overlap, ep_size: ~ep_overlap | (experts % (groups * ep_size) == 0),
    )
    yield Rule(
        "ep_overlap needs a schedule that does not defer weight gradients, such as 1f1b or interleaved_1f1b",
        lambda ep_overlap, pp_schedule: (
            ~ep_overlap | np.isin(pp_schedule, (*SINGLE_STAGE, "interleaved_1f1b"))
        ),
    )


class Torchtitan(Engine):
    """As of torchtitan 0.3.0."""

    name = "torchtitan"
    supports: ClassVar = Torch.supports | {
        "cp_method": ("gather_kv",),
        "ep_overlap": (False,),
        "master_weights": ("fp32", "none"),
        "gradients": ("fp32", "bf16"),
        "optimizer_states": ("fp32", "bf16", "int8"),
        "activation_offload": (0.0, 1.0),
        "fp8_weights": _FLAG,
        "fp8_recipe": ("default", "tensorwise", "mxfp8"),
        "loss_kernel": ("plain", "fused", "chunked"),
        "ep_dispatcher": ("alltoall", "deepep", "hybridep"),
    }
    policies = (NONE, SELECTIVE_KEEPING_DISPATCH, FULL)
    repeats_pipeline = True
    recompute_pattern = "uniform"
    replacements = (CHUNKED_LOSS,)
    model_types = ("llama", "qwen3", "qwen3_moe", "deepseek_v3", "gpt_oss")
    has_own_models = True

    def rules(self, workload: "Workload") -> Iterator[Rule]:
        job, seq_len = workload.job, workload.seq_len
        yield Rule("it has no fp16; set training.precision to bf16", lambda: job.training.precision != "fp16")
        yield Rule(
            "it has no eager attention; set model.attn_implementation to sdpa",
            lambda: job.model.attn_implementation != "eager",
        )
        yield Rule("it has only AdamW; set optimizer.name to adamw", lambda: job.optimizer.name == "adamw")
        yield _enough_micro_batches(workload)
        yield tp_splits_logits()
        yield tp_overlap_needs_sp()
        yield from float8_alignment(workload)
        if kv_heads := kv_heads_of(workload):
            yield Rule(f"tp must divide the {kv_heads} KV heads", lambda tp_size: kv_heads % tp_size == 0)
        yield Rule(
            f"cp with sequence parallelism needs tp x 2 x cp to divide training.seq_len {seq_len}",
            lambda sequence_parallel, tp_size, cp_size: (
                ~sequence_parallel | (cp_size == 1) | (seq_len % (tp_size * 2 * cp_size) == 0)
            ),
        )
        yield Rule(
            "cp and ep need sharded states",
            lambda zero_stage, cp_size, ep_size: (zero_stage > 0) | (cp_size * ep_size == 1),
        )
        yield Rule("async_tp needs training.compile", lambda async_tp, compile: ~async_tp | compile)
        yield gradients_follow_master_weights()
        yield Rule(
            "without master weights, the moments are in bf16 too",
            lambda optimizer_states, master_weights: (
                (master_weights == "fp32") | (optimizer_states == "bf16")
            ),
        )
        # torchtune, which is priced as this engine, has these three.
        yield frozen_formats(workload, "auto")
        yield Rule("there is no 8-bit optimizer", lambda optimizer_states: optimizer_states != "int8")
        yield Rule("activations stay on the device", lambda activation_offload: activation_offload == 0)
        # Earlier releases had these two, and published runs used them.
        yield Rule("weights are not gathered in float8", lambda fp8_weights: ~fp8_weights)
        yield Rule(
            "float8 is scaled by row, which is its default, or as mxfp8",
            lambda fp8_recipe: fp8_recipe != "tensorwise",
        )
        yield Rule(
            f"deepep and hybridep need tp x cp to divide training.seq_len {seq_len}",
            lambda ep_dispatcher, tp_size, cp_size: (
                (ep_dispatcher == "alltoall") | (seq_len % (tp_size * cp_size) == 0)
            ),
        )
        yield dispatcher_suits_device(workload)
        if workload.topology.ties_ends:
            yield Rule("a pipeline cannot hold tied embeddings", lambda pp_size: pp_size == 1)


def _enough_micro_batches(workload: "Workload") -> Rule:
    """What the schedules of torch.distributed.pipelining assert."""

    def test(
        pp_schedule: Any, pp_size: Any, micro_batch_size: Any, dp_size: Any, pp_micro_batches: Any
    ) -> Any:
        m = np.where(
            pp_micro_batches > 0, pp_micro_batches, micro_batches_of(workload, dp_size, micro_batch_size)
        )
        in_rounds = micro_batches_per_round(pp_size, m) * np.maximum(m // pp_size, 1) == m
        least = pp_size * ((pp_schedule == "1f1b") + 2 * (pp_schedule == "dualpipev"))
        return (pp_size == 1) | ((m >= least) & (~np.isin(pp_schedule, LOOPED) | in_rounds))

    return Rule(
        f"with m = {workload.global_batch_size} / (dp x micro_batch_size) micro-batches, 1f1b needs m >= pp, "
        "dualpipev m >= 2 x pp, and the interleaved schedules m divisible by m // pp",
        test,
    )
