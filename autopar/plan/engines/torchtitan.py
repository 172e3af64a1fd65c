"""torchtitan, as of version 0.3.0. Like engine torch, it is built on FSDP2 and PyTorch's pipelines."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from autopar.modules.families import CHUNKED_LOSS
from autopar.options import Rule
from autopar.options.recompute import FULL, NONE, SELECTIVE_KEEPING_DISPATCH
from autopar.plan.engines.base import Engine, kv_heads_of
from autopar.plan.engines.pytorch import Torch, enough_micro_batches
from autopar.plan.engines.shared_rules import (
    dispatcher_suits_device,
    float8_alignment,
    frozen_formats,
    gradients_follow_master_weights,
    tp_overlap_needs_sp,
    tp_splits_logits,
)

if TYPE_CHECKING:
    from autopar.plan.workload import Workload


class Torchtitan(Engine):
    name = "torchtitan"
    supports: ClassVar = Torch.supports | {
        "cp_method": ("gather_kv",),
        "ep_overlap": (False,),
        "activation_offload": (0.0, 1.0),
        "fp8_weights": (False, True),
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
        yield enough_micro_batches(workload)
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
        yield from _storage_rules(workload)
        yield Rule(
            f"deepep and hybridep need tp x cp to divide training.seq_len {seq_len}",
            lambda ep_dispatcher, tp_size, cp_size: (
                (ep_dispatcher == "alltoall") | (seq_len % (tp_size * cp_size) == 0)
            ),
        )
        yield dispatcher_suits_device(workload)
        if workload.topology.ties_ends:
            yield Rule("a pipeline cannot hold tied embeddings", lambda pp_size: pp_size == 1)


def _storage_rules(workload: "Workload") -> Iterator[Rule]:
    """Limit the formats of weights, gradients and states, and where activations are kept."""
    yield gradients_follow_master_weights()
    yield Rule(
        "without master weights, the moments are in bf16 too",
        lambda optimizer_states, master_weights: (master_weights == "fp32") | (optimizer_states == "bf16"),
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
