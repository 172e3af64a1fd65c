"""The jobs that gpu.py times on one device: real models with fewer layers, or tiny ones on a CPU."""

from typing import Any

_TINY = {"vocab_size": 128, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_TINY |= {"bos_token_id": 0, "eos_token_id": 1}
_TINY_MOE = _TINY | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TINY_HYBRID = _TINY_MOE | {"shared_expert_intermediate_size": 16}
_TINY_HYBRID |= {"layer_types": ["linear_attention", "full_attention"]}
_TINY_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_TINY_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_FEWER = {"num_hidden_layers": 4, "vocab_size": 32768, "bos_token_id": 0, "eos_token_id": 1}

# The preset, its overrides on a GPU and on a CPU, and a GPU's tokens in a row and rows in a batch.
_MODELS: dict[str, tuple[str, dict[str, Any], dict[str, Any], int, int]] = {
    "dense": ("llama-3.2-1b", {"num_hidden_layers": 8}, _TINY, 4096, 4),
    "moe": ("qwen3-30b-a3b", _FEWER | {"num_experts": 32}, _TINY_MOE, 4096, 4),
    "hybrid": ("qwen3-next-80b-a3b", _FEWER | {"num_experts": 32}, _TINY_HYBRID, 2048, 2),
    "lora": ("llama-3.1-8b", {"num_hidden_layers": 8}, _TINY, 2048, 4),
}
_ROWS, _RECOMPUTE = "training.micro_batch_size", "accelerator.recompute"
_VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "micro-batch 2": {_ROWS: 2},
    "full recompute": {_ROWS: 2, _RECOMPUTE: "full"},
    "selective": {_ROWS: 2, _RECOMPUTE: "selective"},
    "chunked loss": {_ROWS: 2, "training.loss_kernel": "chunked"},
    "int8 states": {"training.dtypes.optimizer_states": "int8"},
    "offload": {"accelerator.offload": True},
    "nf4": {"training.dtypes.frozen_weights": "nf4"},
    "muon": {"optimizer.name": "muon"},
    "fullest": {},  # It gets the largest micro-batch that is likely to fit.
    "compiled": {_ROWS: 2, "training.compile": True},
    "compiled selective": {_ROWS: 2, "training.compile": True, _RECOMPUTE: "selective"},
}
# The kinds of model take turns, so that a check that is cut short has seen them all.
PLANS = (
    *(f"{model}, {variant}" for variant in list(_VARIANTS)[:4] for model in _MODELS),
    *("dense, chunked loss", "lora, nf4", "moe, int8 states", "dense, offload", "dense, muon"),
    "dense, fullest",
)
NEEDING_TORCHAO = ("lora, nf4", "moe, int8 states")
COMPILED_PLANS = ("dense, compiled", "moe, compiled", "dense, compiled selective")


def job_of(plan: str, card: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the model's job, and the values that the plan sets in it."""
    model, variant = plan.split(", ")
    preset, on_gpu, on_cpu, tokens, rows = _MODELS[model]
    is_cpu = card == "cpu"
    tokens, rows, precision = (32, 2, "fp32") if is_cpu else (tokens, rows, "bf16")
    tree = {
        "model": {
            "pretrained_model_name_or_path": preset,
            "config_overrides": on_cpu if is_cpu else on_gpu,
            "weights": "random",
        },
        "cluster": {"device": card, "devices_per_node": 1},
        "training": {"seq_len": tokens, "global_batch_size": rows, "micro_batch_size": 1}
        | {"precision": precision}
        | ({"lora": {"rank": 16}} if model == "lora" else {}),
        "optimizer": {"name": "adamw", "lr": 0},
        "data": {"synthetic": True},
    }
    return tree, _VARIANTS[variant]
