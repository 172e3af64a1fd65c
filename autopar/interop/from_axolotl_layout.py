"""How an axolotl file shards the model, and which kernels and number formats it runs with."""

import os
import re
from pathlib import Path
from typing import Any

from autopar.config.files import read_yaml
from autopar.errors import InputError
from autopar.interop.draft import Draft
from autopar.interop.fields import Fields, refusal, stated

LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"
LIGER_LAYERS = ("liger_rope", "liger_rms_norm", "liger_layer_norm", "liger_glu_activation")
_CUT_CROSS_ENTROPY = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"
_STRATEGIES = {"full_shard": 3, "shard_grad_op": 2, "no_shard": 0, "hybrid_shard": 3, "hybrid_shard_zero2": 2}
# The files that `axolotl fetch deepspeed_configs` gives, whose names say what they hold.
_STOCK_CONFIG = re.compile(r"zero([123])(?:_bf16|_torch_compile)?(?:_cpuoffload_(all|params))?\.json")
_DEGREES = {"tp_size": "tensor", "cp_size": "context", "ep_size": "expert"}


def read_layout(fields: Fields, draft: Draft) -> None:
    draft.plan["zero_stage"] = 0
    _kernels(fields, draft)
    _recomputation(fields, draft)
    if fields.peek("deepspeed"):
        _deepspeed(fields, draft)
    else:
        _fsdp(fields, draft)
        _weights(fields, draft)
    for ours, theirs in _DEGREES.items():
        draft.plan[ours] = draft.count(f"accelerator.{ours}", f"{theirs}_parallel_size", default=1)
    copies, shards = fields.count("dp_replicate_size"), fields.count("dp_shard_size")
    if copies and draft.plan["zero_stage"]:
        draft.copies = draft.least_dp = copies
    if shards:
        draft.devices = (copies or 1) * shards * draft.plan["tp_size"] * draft.plan["cp_size"]
    if fields.flag("fp8"):
        draft.training["precision"] = "fp8"
    if draft.training["precision"] == "fp8" or any(draft.plan[key] > 1 for key in _DEGREES):
        _as_engine_torch(draft)
    draft.training["dtypes"] = draft.training["dtypes"] or None


def _kernels(fields: Fields, draft: Draft) -> None:
    plugins = fields.get("plugins") or []
    if not isinstance(plugins, list):
        raise refusal("plugins", plugins, "a list")
    known = (LIGER_PLUGIN, _CUT_CROSS_ENTROPY)
    draft.notes += [f"the plugin {plugin!r} is left out" for plugin in plugins if plugin not in known]
    layers = [fields.flag(key) for key in LIGER_LAYERS]
    is_fused, is_chunked = fields.flag("liger_cross_entropy"), fields.flag("liger_fused_linear_cross_entropy")
    if LIGER_PLUGIN in plugins:
        draft.training |= stated(
            kernels="liger" if any(layers) else None,
            loss_kernel="chunked" if is_chunked else "fused" if is_fused else None,
        )
    # Cut Cross-Entropy never holds the logits either.
    if fields.flag("cut_cross_entropy", default=True) and _CUT_CROSS_ENTROPY in plugins:
        draft.training["loss_kernel"] = "chunked"
    if fields.word("torch_compile") == "auto" or fields.flag("torch_compile"):
        draft.training["compile"] = True


def _recomputation(fields: Fields, draft: Draft) -> None:
    def is_on(key: str) -> bool:
        """Besides true and false, each key takes words for the ways of offloading."""
        ways = ("offload", "offload_disk", "legacy", "disk", "hidden_states")
        return fields.word(key) in ways or fields.flag(key)

    is_offloaded = is_on("activation_offloading") or fields.word("gradient_checkpointing").startswith(
        "offload"
    )
    by_fsdp = fields.flag(*_in_fsdp("activation_checkpointing"))
    draft.plan["recompute"] = "full" if is_on("gradient_checkpointing") or by_fsdp else "none"
    if is_offloaded:
        draft.plan["activation_offload"] = 1.0


def _in_fsdp(name: str) -> list[str]:
    return [f"fsdp_config.{name}", f"fsdp_config.fsdp_{name}"]


def _fsdp(fields: Fields, draft: Draft) -> None:
    listed = fields.get("fsdp")
    words = " ".join(map(str, listed) if isinstance(listed, list) else [str(listed or "")]).lower().split()
    if not (words or fields.peek("fsdp_config")):
        return
    default = next((word for word in words if word in _STRATEGIES), "full_shard")
    strategy = fields.choice(
        {name: name for name in _STRATEGIES}, *_in_fsdp("sharding_strategy"), default=default
    )
    keeps_gathered = not fields.flag(*_in_fsdp("reshard_after_forward"), default=True)
    draft.plan["zero_stage"] = min(_STRATEGIES[strategy], 2 if keeps_gathered else 3)
    if strategy.startswith("hybrid") and "accelerator.dp_shard_size" not in draft.given:
        draft.notes.append(
            f"{strategy} shards within each node; on several, add --set accelerator.dp_shard_size=N"
        )
    is_reduced = fields.flag("accelerator_config.gradient_accumulation_kwargs.sync_each_batch")
    if not is_reduced and draft.replica_batch != draft.training["micro_batch_size"]:
        draft.notes.append(
            "as this file stands, FSDP holds whole gradients between micro-batches, which takes more memory "
            "than is priced; `autopar export --to axolotl` turns that off"
        )
    if fields.flag(*_in_fsdp("offload_params")) or "offload" in words:
        draft.plan["offload"] = True


def _weights(fields: Fields, draft: Draft) -> None:
    """Without DeepSpeed, weights are trained as they are loaded: an adapter in fp32, a model in bf16."""
    dtypes = draft.training["dtypes"]
    in_fp32 = fields.flag("peft_autocast_adapter_dtype", default=True) and "lora" in draft.training
    if draft.training["precision"] == "bf16" and not in_fp32:
        dtypes |= {"master_weights": "none", "gradients": "bf16"}
        dtypes.setdefault("optimizer_states", "bf16")


def _deepspeed(fields: Fields, draft: Draft) -> None:
    draft.engine = "deepspeed"
    config = Fields(draft.read("accelerator.zero_stage", lambda: _deepspeed_config(fields, draft), {}))
    draft.plan["zero_stage"] = config.count("zero_optimization.stage", default=0, least=0)
    optimizer, parameters = (
        config.word(f"zero_optimization.offload_{part}.device", default="none") != "none"
        for part in ("optimizer", "param")
    )
    if optimizer or parameters:
        draft.plan["offload"] = True if parameters else "optimizer"
    if parameters and not optimizer:
        draft.notes.append("DeepSpeed offloads only the parameters, which is priced with the optimizer's too")
    draft.notes += [
        f"the DeepSpeed config's own {section} is left out"
        for section in ("optimizer", "scheduler")
        if config.has_section(section)
    ]
    dtypes = draft.training["dtypes"]
    if draft.training["precision"] != "fp32" and config.word("data_types.grad_accum_dtype") != "fp32":
        dtypes["gradients"] = "bf16"
    if dtypes.pop("optimizer_states", None):
        draft.notes.append("under DeepSpeed, 8-bit states are priced as fp32, which takes more memory")
    if draft.training.pop("compile", None):
        draft.notes.append("torch_compile is not priced under DeepSpeed")
    if draft.plan.pop("activation_offload", None):
        draft.notes.append("activation offloading is not priced under DeepSpeed")
    fields.ignore("peft_autocast_adapter_dtype")


def _deepspeed_config(fields: Fields, draft: Draft) -> dict[str, Any]:
    config = fields.get("deepspeed")
    if isinstance(config, str) and os.path.isfile(config):
        config = read_yaml(Path(config), "DeepSpeed config")
    elif isinstance(config, str) and (stock := _STOCK_CONFIG.fullmatch(os.path.basename(config))):
        draft.notes.append(f"{config} is not in the working directory, and is taken for axolotl's own file")
        offloaded = {"all": ("optimizer", "param"), "params": ("param",)}.get(stock[2], ())
        zero = {f"offload_{part}": {"device": "cpu"} for part in offloaded}
        return {"zero_optimization": zero | {"stage": int(stock[1])}}
    if not isinstance(config, dict):
        raise InputError(
            "deepspeed is neither a config nor a file of one, as seen from the working directory"
        )
    return config


def _as_engine_torch(draft: Draft) -> None:
    """axolotl adds these to Trainer itself, and autopar's own engine does them in the nearest way."""
    draft.engine, training = "torch", draft.training
    left_out = [
        key
        for key in ("master_weights", "gradients", "optimizer_states")
        if training["dtypes"].pop(key, None)
    ]
    left_out += ["kernels"] * bool(training.pop("kernels", None))
    left_out += ["activation_offload"] * bool(draft.plan.pop("activation_offload", None))
    if training.get("loss_kernel") == "fused":
        left_out.append("loss_kernel")
        del training["loss_kernel"]
    draft.notes.append(
        "tp, cp, ep and float8 are priced as engine torch"
        + f", without {', '.join(left_out)}" * bool(left_out)
    )
