"""Megatron-LM, as of version 0.16."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from autopar.options import Option, Rule
from autopar.options.execution import offloads_only_optimizer
from autopar.options.module_policies import SELECTIVE_CORE_ATTENTION, module_policies, modules_in, name_of
from autopar.options.recompute import FULL, NONE
from autopar.plan.engines.base import Engine, kv_heads_of, micro_batches_of
from autopar.plan.engines.shared_rules import (
    dispatcher_suits_device,
    float8_alignment,
    frozen_formats,
    tp_overlap_needs_sp,
    tp_splits_logits,
)
from autopar.plan.sharding import is_latent_attention, ulysses_ranks

if TYPE_CHECKING:
    from autopar.plan.workload import Workload

_FLAG = (False, True)
_DELAYED = ("default", "delayed")  # The spellings of its default float8 recipe.


class Megatron(Engine):
    name = "megatron"
    supports: ClassVar = {
        "zero_stage": (0, 1, 2, 3),
        "sequence_parallel": _FLAG,
        "loss_parallel": _FLAG,
        "cp_method": ("ring", "ulysses", "gather_kv", "hierarchical"),
        "pp_schedule": ("1f1b", "interleaved_1f1b"),
        "compile": _FLAG,
        "async_tp": _FLAG,
        "gradients": ("fp32", "bf16"),
        "optimizer_states": ("fp32", "bf16"),
        "fp8_weights": _FLAG,
        "fp8_recipe": ("default", "delayed", "tensorwise", "blockwise", "mxfp8"),
        "loss_kernel": ("plain", "fused"),
        "offload": (False, "optimizer"),
        "dp_overlap": (True, False),
        "ep_dispatcher": ("alltoall", "deepep", "hybridep"),
        "ep_overlap": _FLAG,
        "permute_fusion": (True, False),
        "cuda_graphs": _FLAG,
    }
    policies = (NONE, SELECTIVE_CORE_ATTENTION, FULL, *module_policies())
    recompute_pattern = "leading"
    model_types = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "deepseek_v3", "gpt2")
    has_own_models = True
    builds_mtp = True
    splits_experts_under_ep = True

    def values_of(self, option: Option) -> tuple[Any, ...] | None:
        return None if option.name == "activation_offload" else super().values_of(option)

    def searched_policies(self, workload: "Workload") -> list[str]:
        """Name ever larger sets of modules, starting with those that free the most bytes for their time."""
        kinds, is_latent = {block.kind for block in workload.graph.blocks}, _has_latent_attention(workload)
        steps = [
            ["layernorm", "moe_act"] * ("moe" in kinds),
            ["layernorm", "mla_up_proj"] * is_latent,
            ["mlp"] * ("mlp" in kinds),
            ["moe"] * ("moe" in kinds),
        ]
        training = workload.job.training
        if training.precision == "fp8" and training.fp8_recipe in _DELAYED:
            # The delayed recipe cannot recompute these two, so every set with them would be illegal.
            steps = [[module for module in step if module not in ("layernorm", "moe_act")] for step in steps]
        # With a fused kernel, attention keeps no scores, so recomputing it frees nothing.
        is_eager = workload.job.model.attn_implementation == "eager"
        names, modules = [NONE.name, *["selective"] * is_eager], {"core_attn"} if is_eager else set()
        for step in filter(None, steps):
            modules = (modules | set(step)) - ({"moe_act"} if "moe" in step else set())
            names.append(name_of(modules))
        return [*names, FULL.name]

    def rules(self, workload: "Workload") -> Iterator[Rule]:
        job, batch, node = workload.job, workload.global_batch_size, workload.hardware.devices_per_node
        yield Rule(
            "its Muon makes another update than the job's; set optimizer.name to adamw",
            lambda: job.optimizer.name != "muon",
        )
        yield Rule("the layers are not compiled", lambda compile: ~compile)
        yield frozen_formats(workload, "auto")
        yield tp_splits_logits()
        yield tp_overlap_needs_sp()
        yield from float8_alignment(workload)
        yield dispatcher_suits_device(workload)
        yield from _state_rules(workload)
        yield from _activation_rules(workload)
        yield from _ep_overlap_rules(workload)
        yield from _kernel_rules(workload)
        yield Rule(
            "gradients and parameters are sharded only without a pipeline",
            lambda zero_stage, pp_size: (zero_stage < 2) | (pp_size == 1),
        )
        yield Rule(
            f"with m = {batch} / (dp x micro_batch_size) micro-batches, "
            "interleaved_1f1b needs m divisible by pp",
            lambda pp_schedule, pp_size, micro_batch_size, dp_size: (
                (pp_schedule != "interleaved_1f1b")
                | (micro_batches_of(workload, dp_size, micro_batch_size) % pp_size == 0)
            ),
        )
        yield Rule(
            f"2 x cp must divide training.seq_len {workload.seq_len}",
            lambda cp_size: (cp_size == 1) | (workload.seq_len % (2 * cp_size) == 0),
        )
        if any(block.experts for block in workload.graph.blocks):
            yield Rule(
                "tp on a model with experts needs sequence parallelism",
                lambda sequence_parallel, tp_size: sequence_parallel | (tp_size == 1),
            )
        if kv_heads := kv_heads_of(workload):
            yield Rule(
                f"tp x the ranks that exchange heads under cp must divide the {kv_heads} KV heads",
                lambda cp_method, cp_size, tp_size: (
                    ~np.isin(cp_method, ("ulysses", "hierarchical"))
                    | (kv_heads % (tp_size * ulysses_ranks(cp_method, cp_size, tp_size, node)) == 0)
                ),
            )
        if job.model.attn_implementation == "eager":
            yield Rule("cp needs fused attention", lambda cp_size: cp_size == 1)


def _state_rules(workload: "Workload") -> Iterator[Rule]:
    needs = "needs the distributed optimizer, which is zero_stage 1 or above"
    yield Rule(
        f"that {needs}", lambda optimizer_states, zero_stage: (optimizer_states == "fp32") | (zero_stage > 0)
    )
    yield Rule(f"that {needs}", lambda fp8_weights, zero_stage: ~fp8_weights | (zero_stage > 0))
    yield Rule(
        "the optimizer is offloaded only at zero_stage 1",
        lambda offload, zero_stage: ~offloads_only_optimizer(offload) | (zero_stage == 1),
    )
    yield Rule(
        "an offloaded optimizer updates float8 weights only under the delayed recipe",
        lambda fp8_weights, offload, fp8_recipe: (
            ~fp8_weights | ~offloads_only_optimizer(offload) | np.isin(fp8_recipe, _DELAYED)
        ),
    )
    yield Rule(
        "its FSDP always overlaps dp traffic", lambda dp_overlap, zero_stage: dp_overlap | (zero_stage < 2)
    )
    if workload.job.optimizer.name != "adamw":
        reason = "that needs optimizer.name adamw"
        yield Rule(reason, lambda optimizer_states: optimizer_states == "fp32")
        yield Rule(reason, lambda offload: ~offloads_only_optimizer(offload))


def _ep_overlap_rules(workload: "Workload") -> Iterator[Rule]:
    yield Rule(
        "ep_overlap needs virtual stages in a pipeline",
        lambda ep_overlap, pp_schedule, pp_size: ~ep_overlap | (pp_size == 1) | (pp_schedule != "1f1b"),
    )
    yield Rule(
        "ep_overlap needs at least two micro-batches in a step",
        lambda ep_overlap, micro_batch_size, dp_size: (
            ~ep_overlap | (micro_batches_of(workload, dp_size, micro_batch_size) > 1)
        ),
    )
    # The overlapping schedule calls a layer's parts directly, so the FSDP hooks on the layer never run.
    # Megatron does not check this, and first supports the pair after 0.16 (its pull request 3797).
    yield Rule(
        "ep_overlap bypasses its FSDP, so it needs zero_stage 0 or 1",
        lambda ep_overlap, zero_stage: ~ep_overlap | (zero_stage < 2),
    )
    whole_block = (FULL.name, *_policies_with("moe"))
    yield Rule(
        "ep_overlap cannot recompute a whole layer or MoE block",
        lambda ep_overlap, recompute: ~ep_overlap | ~np.isin(recompute, whole_block),
    )
    if workload.job.training.precision == "fp32":
        yield Rule("ep_overlap needs a precision of 16 bits or fewer", lambda ep_overlap: ~ep_overlap)
    if mtp_layers := workload.graph.mtp_layers:
        yield Rule(
            "ep_overlap takes one layer for multi-token prediction, and only in a pipeline",
            lambda ep_overlap, pp_size: ~ep_overlap | ((pp_size > 1) & (mtp_layers == 1)),
        )


def _activation_rules(workload: "Workload") -> Iterator[Rule]:
    yield Rule(
        "a layer's CUDA graph cannot be recomputed in full",
        lambda cuda_graphs, recompute: ~cuda_graphs | (recompute != FULL.name),
    )
    # Its FSDP's hooks would be captured in the wrong phase, which gives wrong numbers or illegal memory
    # accesses. Megatron 0.16 does not check this (see its pull request 4232).
    yield Rule(
        "CUDA graphs do not work with its FSDP, so they need zero_stage 0 or 1",
        lambda cuda_graphs, zero_stage: ~cuda_graphs | (zero_stage < 2),
    )
    yield Rule(
        "activations are offloaded only without a pipeline or CUDA graphs",
        lambda activation_offload, pp_size, cuda_graphs: (
            (activation_offload == 0) | ((pp_size == 1) & ~cuda_graphs)
        ),
    )
    yield Rule(
        "activations are offloaded only without recomputation",
        lambda activation_offload, recompute: (activation_offload == 0) | (recompute == NONE.name),
    )
    if not _has_latent_attention(workload):
        latent_only = _policies_with("mla_up_proj")
        yield Rule("mla_up_proj needs latent attention", lambda recompute: ~np.isin(recompute, latent_only))
    if not any(block.experts for block in workload.graph.blocks):
        experts_only = _policies_with("moe_act")
        yield Rule("moe_act needs experts", lambda recompute: ~np.isin(recompute, experts_only))
    if workload.job.training.precision == "fp8":
        discarding = (*_policies_with("layernorm"), *_policies_with("moe_act"))
        yield Rule(
            "layernorm and moe_act are not recomputed under the delayed float8 recipe, which is its default",
            lambda recompute, fp8_recipe: ~np.isin(recompute, discarding) | ~np.isin(fp8_recipe, _DELAYED),
        )
    ops = [op for layer_type in workload.graph.layer_types for op in layer_type.ops]
    random = ("selective", *_policies_with("core_attn")) * any(op.core and op.core.dropout for op in ops)
    random += _policies_with("mlp") * any(op.fusion == "dropout" for op in ops)
    if random:
        yield Rule(
            "a CUDA graph cannot recompute a module with dropout",
            lambda cuda_graphs, recompute: ~cuda_graphs | ~np.isin(recompute, random),
        )


def _kernel_rules(workload: "Workload") -> Iterator[Rule]:
    """What Transformer Engine asserts in the first step, as of version 2.12."""
    if _has_latent_attention(workload):
        yield Rule(
            "latent attention takes only ring and hierarchical cp",
            lambda cp_method, cp_size: (cp_size == 1) | np.isin(cp_method, ("ring", "hierarchical")),
        )
    if any(op.core and op.core.window for layer_type in workload.graph.layer_types for op in layer_type.ops):
        yield Rule(
            "a sliding window takes only ulysses and gather_kv",
            lambda cp_method, cp_size: (cp_size == 1) | np.isin(cp_method, ("ulysses", "gather_kv")),
        )
    if workload.job.training.precision == "fp8":
        yield Rule(
            "in float8, a rank's tokens in a micro-batch must be a multiple of 8",
            lambda micro_batch_size, sequence_parallel, tp_size, cp_size: (
                micro_batch_size * workload.seq_len % (8 * cp_size * np.where(sequence_parallel, tp_size, 1))
                == 0
            ),
        )


def _policies_with(module: str) -> tuple[str, ...]:
    return tuple(policy.name for policy in module_policies() if module in modules_in(policy.name))


def _has_latent_attention(workload: "Workload") -> bool:
    layer_types = workload.graph.layer_types
    return any(is_latent_attention(each, block) for each in layer_types for block in each.blocks)
