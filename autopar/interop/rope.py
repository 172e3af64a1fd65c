"""Rotary scaling under Transformers' names, and the kinds of it that each trainer can build."""

from typing import Any

Rope = dict[str, Any]

# Megatron has no arguments for these; its code fixes them.
MEGATRON_LLAMA3: Rope = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
MEGATRON_YARN: Rope = {
    "rope_type": "yarn",
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "original_max_position_embeddings": 4096,
}
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_YARN = ("factor", "beta_fast", "beta_slow", "original_max_position_embeddings", "truncate")
_MSCALES = ("mscale", "mscale_all_dim")


def beyond_megatron(rope: Rope, model_type: str) -> Rope:
    """The settings that Megatron cannot be given."""
    kind = rope.get("rope_type", "default")
    if not float(rope["rope_theta"]).is_integer():
        return {"rope_theta": rope["rope_theta"]}
    if kind == "llama3" and model_type != "deepseek_v3":
        return _others(rope, ("factor",), MEGATRON_LLAMA3)
    if kind == "yarn" and model_type == "deepseek_v3":
        # The two agree on what the mscales mean only where both are stated.
        mscales = _MSCALES if all(rope.get(key) for key in _MSCALES) else ()
        return _others(rope, ("factor", *mscales), MEGATRON_YARN | {"truncate": True})
    return _others(rope, (), {"rope_type": "default"})


def beyond_torchtitan(rope: Rope, model_type: str) -> Rope:
    """The settings that torchtitan's model of this family cannot be given."""
    kind = rope.get("rope_type", "default")
    if (kind, model_type) == ("llama3", "llama"):
        return _others(rope, ("rope_type", *_LLAMA3), {})
    if (kind, model_type) == ("yarn", "gpt_oss"):
        return _others(rope, ("rope_type", *_YARN), {})
    if (kind, model_type) == ("yarn", "deepseek_v3"):
        mscales = {key: rope.get(key) for key in _MSCALES}
        if not rope.get("mscale") or len(set(mscales.values())) > 1:  # torchtitan has one for both
            return mscales
        return _others(rope, ("rope_type", *_YARN, *_MSCALES), {})
    return _others(rope, (), {"rope_type": "default"})


def _others(rope: Rope, free: tuple[str, ...], fixed: Rope) -> Rope:
    fixed = fixed | {"partial_rotary_factor": 1.0}
    return {
        key: value
        for key, value in rope.items()
        if key not in ("rope_theta", *free) and value != fixed.get(key)
    }
