"""From a model's name and stated shapes to a Transformers config, and back."""

import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from autopar.config.job import ModelSection
from autopar.config.validation import validate
from autopar.errors import InputError
from autopar.interop.draft import Draft
from autopar.interop.fields import Fields, count_of, layer_count, refusal, stated
from autopar.models.source import TYPE_PREFIX, is_hub_id, presets, source_of

# Each shape, with the other names that Transformers' families and other trainers give it.
COUNTS = {
    "num_hidden_layers": ("num_layers",),
    "hidden_size": (),
    "intermediate_size": ("n_inner", "ffn_hidden_size"),
    "num_attention_heads": ("num_heads",),
    "num_key_value_heads": ("n_kv_heads", "num_query_groups", "multi_query_group_num"),
    "head_dim": ("kv_channels",),
    "vocab_size": ("padded_vocab_size",),
    "max_position_embeddings": ("max_position_embedding",),
    "num_experts": ("num_local_experts", "n_routed_experts", "expert_num", "num_moe_experts"),
    "num_experts_per_tok": ("num_experts_chosen", "moe_router_topk"),
    "moe_intermediate_size": ("moe_ffn_hidden_size",),
    "n_shared_experts": ("num_shared_experts", "shared_expert_num"),
    "shared_expert_intermediate_size": (),
    "first_k_dense_replace": (),
    "num_nextn_predict_layers": ("mtp_depth", "mtp_num_layers", "mtp_num_hidden_layers"),
    "n_group": (),
    "topk_group": (),
    "q_lora_rank": (),
    "kv_lora_rank": (),
    "qk_nope_head_dim": (),
    "qk_rope_head_dim": (),
    "v_head_dim": (),
}
_NEEDED = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
_LAYER_COUNTS = ("num_hidden_layers", "num_nextn_predict_layers")
_WITH_EXPERTS = {"llama": "mixtral", "mistral": "mixtral", "qwen2": "qwen2_moe", "qwen3": "qwen3_moe"}
_OTHER_NAMES = {"deepseek": "deepseek_v3", "gpt": "gpt2", "qwen25": "qwen2", "qwen15": "qwen2"}
# These presets have a field that the family's default config lacks: MTP layers, head_dim.
_BASES = {"deepseek_v3": "deepseek-v3", "qwen3_moe": "qwen3-30b-a3b"}
# The older name of rope_parameters, which wins where a config has both, and so overrides either.
ROPE_KEY = "rope_scaling"
_KEY = "model.pretrained_model_name_or_path"
_NAME_THE_MODEL = (
    f"Name the model with --set {_KEY}=NAME, which takes a preset, a folder or a hub id; "
    "or type:FAMILY, to put the file's shapes on a family of Transformers"
)
# A family that lacks one of these shapes would have other parameters than the file's model.
_PARTS = (
    "head_dim",
    "num_experts",
    "n_shared_experts",
    "shared_expert_intermediate_size",
    "first_k_dense_replace",
    "num_nextn_predict_layers",
    "kv_lora_rank",
)


def ffn_width(hidden_size: int, multiplier: float | None, multiple_of: int) -> int:
    """MindFormers' rule for a Llama that states no width."""
    width = 4 * hidden_size if multiplier is None else int((multiplier + 0.01) * 4 * hidden_size)
    return -(-(2 * width // 3) // multiple_of) * multiple_of


def shape_count(name: str, key: str, value: Any) -> int:
    """Check a count early, since a Transformers config builds lists with an entry for each layer."""
    return (layer_count if name in _LAYER_COUNTS else count_of)(key, value, int(name in _NEEDED))


def read_shape(fields: Fields, *sections: str) -> dict[str, Any]:
    def keys(*names: str) -> list[str]:
        return [f"{section}.{name}" for section in sections for name in names]

    found = {name: fields.find(*keys(name, *others)) for name, others in COUNTS.items()}
    counts = {
        name: shape_count(name, key, value) for name, (key, value) in found.items() if value is not None
    }
    return stated(
        **counts,
        tie_word_embeddings=fields.flag(*keys("tie_word_embeddings"), default=None),
        attention_bias=fields.flag(*keys("attention_bias"), default=None),
        norm_topk_prob=fields.flag(*keys("norm_topk_prob"), default=None),
        rms_norm_eps=fields.number(*keys("rms_norm_eps")),
        routed_scaling_factor=fields.number(*keys("routed_scaling_factor")),
        rope_theta=fields.number(*keys("rope_theta", "theta")),
        attention_dropout=fields.number(*keys("attention_dropout")) or None,
    )


def config_of(model: ModelSection) -> Any:
    """The text model's Transformers config."""
    from autopar.models.configs import load_config

    return load_config(model).get_text_config()


def base_config(name: Any) -> Any:
    """Return the model's config without overrides. Callers must not change it."""
    model = validate(ModelSection, {"pretrained_model_name_or_path": name}, "model")
    return _built_in(name) if name in presets() or name.startswith(TYPE_PREFIX) else config_of(model)


@cache
def _built_in(name: str) -> Any:
    return config_of(ModelSection.model_validate({"pretrained_model_name_or_path": name}))


def shape_in(config: Any) -> dict[str, Any]:
    shape = {name: getattr(config, _field_of(config, name) or name, None) for name in COUNTS}
    if shape["hidden_size"] and shape["num_attention_heads"]:
        shape["head_dim"] = shape["head_dim"] or shape["hidden_size"] // shape["num_attention_heads"]
        shape["num_key_value_heads"] = shape["num_key_value_heads"] or shape["num_attention_heads"]
    theta = rope_in(config).get("rope_theta")
    return shape | {"rope_theta": theta, "tie_word_embeddings": getattr(config, "tie_word_embeddings", False)}


def rope_in(config: Any) -> dict[str, Any]:
    """Return the rotary settings, without `type`, which is the older name of `rope_type`."""
    rope = getattr(config, "rope_parameters", None) or {}
    return {key: value for key, value in rope.items() if key != "type" and value is not None}


def model_section(draft: Draft, folder: Path, chosen: str | None) -> dict[str, Any]:
    """Return the job's `model` section. `chosen` is the base that the user named, if any."""
    from autopar.models.configs import UNDECLARED_FIELDS

    if draft.unknown_model and not chosen:
        raise InputError(f"{draft.unknown_model.rstrip('.?')}. {_NAME_THE_MODEL}")
    is_family = isinstance(chosen, str) and chosen.startswith(TYPE_PREFIX)
    if chosen and draft.unknown_model and not is_family:
        _compare_with_named(draft, chosen)
        return stated(pretrained_model_name_or_path=chosen, attn_implementation=draft.attention)
    if not chosen or is_family:
        _settle_vocabulary(draft, folder)
    shape = dict(draft.shape)
    base = chosen or _published(draft, folder)
    if not base or (is_family and all(name in shape for name in _NEEDED)):
        model_type = base.removeprefix(TYPE_PREFIX) if base else _model_type(draft)
        shape = _completed(draft, model_type)
        base = _BASES.get(model_type, TYPE_PREFIX + model_type)
    config = base_config(base)
    overrides, lost = _rope_override(shape, rope_in(config)), []
    width, heads = (draft.shape.get(name) for name in ("hidden_size", "num_attention_heads"))
    usual_head_dim = width and heads and width / heads
    for name, value in shape.items():
        if field := _field_of(config, name):
            overrides[field] = None if name == "q_lora_rank" and not value else value
        elif name == "head_dim" and value == usual_head_dim:
            continue
        elif name in UNDECLARED_FIELDS.get(config.model_type, ()):
            overrides[name] = value
        elif value and draft.shape.get(name) == value:
            lost.append(name)
    if not chosen and (parts := [name for name in lost if name in _PARTS]):
        raise InputError(
            f"the nearest family, {config.model_type}, has no {', '.join(parts)}, so it would be another "
            f"model. {_NAME_THE_MODEL}"
        )
    if lost:
        draft.notes.append(f"a {config.model_type} model has no {', '.join(lost)}; they are left out")
    return stated(
        pretrained_model_name_or_path=base,
        config_overrides=overrides or None,
        attn_implementation=draft.attention,
    )


def _compare_with_named(draft: Draft, name: str) -> None:
    """In a model that was not understood, the file's shapes may mean something else, so none is applied."""
    named = shape_in(base_config(name))
    draft.notes += [
        f"{key} is {draft.shape[key]:,} in the file, but {named[key]:,} in {name}, which is priced as it is"
        for key in (*_NEEDED, "num_experts")
        if draft.shape.get(key) and named[key] and draft.shape[key] != named[key]
    ]


def _settle_vocabulary(draft: Draft, folder: Path) -> None:
    """A script may leave the vocabulary to its tokenizer. A wrong guess would misprice the logits' memory."""
    if "vocab_size" in draft.shape or not (draft.tokenizer or draft.assumed_vocabulary):
        return
    way_out, size = "--set model.config_overrides.vocab_size=N", draft.assumed_vocabulary
    if draft.tokenizer:
        is_here = os.path.isfile(folder / draft.tokenizer / "config.json")
        source = str(folder / draft.tokenizer) if is_here else _preset_in(draft.tokenizer)
        if not source:
            raise InputError(f"only its tokenizer knows the vocabulary; add {way_out}")
        size = base_config(source).vocab_size
    draft.shape["vocab_size"] = size
    draft.notes.append(f"only the tokenizer knows the vocabulary; {size:,} is assumed ({way_out})")


def _preset_in(name: str) -> str | None:
    last = _squeezed(name.rstrip("/").rpartition("/")[2])
    return next((preset for preset in presets() if _squeezed(preset) in last), None)


def _rope_override(shape: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Takes the rotary settings out of `shape`, where the base has `own` ones for them to replace."""
    if "rope_theta" not in own:
        return {}
    theta = {"rope_theta": shape.pop("rope_theta", own["rope_theta"])}
    newer, older = shape.pop("rope_parameters", None), shape.pop(ROPE_KEY, None)
    if not isinstance(given := older or newer or own | theta, dict):
        raise refusal("rope_parameters", given, "a mapping")
    return {} if theta | given == own else {ROPE_KEY: theta | given}


def _field_of(config: Any, name: str) -> str | None:
    names = (config.attribute_map.get(known, known) for known in (name, *COUNTS.get(name, ())))
    return next((known for known in names if not known.startswith("_") and hasattr(config, known)), None)


def _published(draft: Draft, folder: Path) -> str | None:
    """A folder that exists, a preset of that name, or a hub id; None where the shapes must do."""
    source = draft.source
    if source and os.path.isfile(folder / source / "config.json"):
        return os.path.normpath(folder.absolute() / source)
    if source.endswith(".json") and os.path.isfile(folder / source):
        return os.path.normpath(folder.absolute() / source)
    if source.startswith(TYPE_PREFIX) or source in presets():
        return source
    if all(name in draft.shape for name in _NEEDED):
        return None
    if draft.loads_source and is_hub_id(source):
        try:
            source_of(
                ModelSection(pretrained_model_name_or_path=source, revision=draft.model.get("revision"))
            )
            return source
        except InputError as error:  # A gated model, or no network. A preset of its name can still be priced.
            if not _preset_in(source):
                raise InputError(f"{error} Name one with --set {_KEY}=NAME") from None
    for name in (source, *draft.names):
        if preset := _preset_in(name):
            draft.notes.append(f"{name!r} is taken for the preset {preset}, which has no weights")
            return preset
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source):
        return source
    missing = ", ".join(name for name in _NEEDED if name not in draft.shape)
    raise InputError(
        f"the model {source or next(filter(None, draft.names), '')!r} is no folder here, preset or hub id, "
        f"and the file does not state its {missing}; name it with --set {_KEY}=NAME."
    )


def _squeezed(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


@cache
def _model_types() -> dict[str, str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as known

    return {_squeezed(name): name for name in known} | _OTHER_NAMES


def _named_type(names: Iterable[str]) -> str | None:
    """The longest type with which a word of a name begins."""
    for name in names:
        last = name.rstrip("/").rpartition("/")[2][:200]
        for word in re.finditer(r"[A-Za-z0-9]+", last):
            rest = _squeezed(last[word.start() :])
            if found := [key for key in _model_types() if rest.startswith(key)]:
                return _model_types()[max(found, key=len)]
    return None


def _model_type(draft: Draft) -> str:
    shape = draft.shape
    model_type = _named_type([*draft.names, draft.source])
    has_experts = shape.get("num_experts", 0) > 1
    is_mixed = shape.get("first_k_dense_replace") or shape.get("n_shared_experts")
    if model_type in (None, "llama"):
        guess = (
            "deepseek_v3"
            if shape.get("kv_lora_rank")
            else "glm4_moe"
            if has_experts and is_mixed
            else "llama"
        )
        if model_type is None:
            draft.notes.append(
                f"Transformers has no architecture of this name; its shapes are priced as {guess}"
            )
        model_type = guess
    return _WITH_EXPERTS.get(model_type, model_type) if has_experts else model_type


def _completed(draft: Draft, model_type: str) -> dict[str, Any]:
    """What the file leaves out must not come from some other size of the family."""
    shape = draft.shape
    heads = shape["num_attention_heads"]
    plain = {"num_key_value_heads": heads, "num_nextn_predict_layers": 0, "tie_word_embeddings": False}
    plain |= {"n_shared_experts": 0, "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1}
    plain |= {"head_dim": shape["hidden_size"] // heads, "q_lora_rank": 0}
    if model_type in ("mistral", "starcoder2"):
        plain["sliding_window"] = None
    if model_type == "deepseek_v3":
        plain["rope_parameters"] = {"rope_type": "default"}  # The preset's YaRN is not the file's.
    done = shape | {name: value for name, value in plain.items() if name not in shape}
    if model_type == "mixtral":
        done["intermediate_size"] = done.pop("moe_intermediate_size", None) or done.get("intermediate_size")
    if "kv_lora_rank" in shape:
        done.pop("head_dim")  # Transformers derives it
    if not done.get("intermediate_size") and not done.get("moe_intermediate_size"):
        draft.notes.append(f"the file states no FFN width; that of Transformers' {model_type} is assumed")
        done.pop("intermediate_size", None)
    return done
