"""Building a job's model, on whatever device is current."""

import copy
import logging
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from autopar.config.choices import MAX_LAYERS
from autopar.config.job import Job, ModelSection
from autopar.errors import AutoparError, InputError, one_line, suggest
from autopar.models import attention, experts
from autopar.models.localize import read_attr
from autopar.models.source import source_of
from autopar.models.spec import ModelSpec, spec_of

# Transformers imports torchao where it is installed, which warns of CUDA kernels that nothing here needs.
for _noisy in ("torchao", "torch.utils._pytree"):
    logging.getLogger(_noisy).setLevel(logging.ERROR)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


def build_model(job: Job, config: Any = None) -> nn.Module:
    """The unmodified model in fp32. `config` stands in for the job's Transformers config."""
    spec = spec_of(job)
    model = _build_spec(spec, job) if spec else _build_transformers(config or load_config(job.model))
    model.train()
    _freeze(model, job.training.freeze)
    return model


def is_transformers(model: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__)


def use_kernels(model: Any, attention_implementation: str) -> None:
    """Switch a Transformers model to this attention, and to autopar's experts where they apply."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    AttentionInterface.register(attention.IMPLEMENTATION, attention.attention_forward)
    AttentionMaskInterface.register(attention.IMPLEMENTATION, attention.describe_mask)
    ALL_EXPERTS_FUNCTIONS.register(experts.IMPLEMENTATION, experts.experts_forward)
    for module in model.modules():
        if hasattr(getattr(module, "config", None), "_attn_implementation"):
            module.config._attn_implementation = attention_implementation
            if getattr(module.config, "output_router_logits", False):
                module.config.output_router_logits = False  # autopar takes the balance loss itself
            if experts.is_experts(module):
                module.config._experts_implementation = experts.IMPLEMENTATION


def load_config(model: ModelSection) -> Any:
    from transformers import CONFIG_MAPPING

    source = source_of(model)
    tree = copy.deepcopy(source.config)
    model_type = model.config_overrides.get("model_type", tree["model_type"])
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise InputError(_unknown_type(str(model_type), tree))
    # Training starts from unquantised weights, and on Transformers' own code for the type.
    for ignored in ("quantization_config", "auto_map"):
        tree.pop(ignored, None)
    config_class = CONFIG_MAPPING[model_type]
    try:
        config = config_class.from_dict(copy.deepcopy(tree))
        if model.config_overrides:
            _override(tree, config, copy.deepcopy(model.config_overrides), "model.config_overrides")
            config = config_class.from_dict(tree)
    except AutoparError:
        raise
    except Exception as error:
        raise InputError(f"Transformers rejects the config of {source.name}: {one_line(error)}") from error
    return config


def _unknown_type(model_type: str, tree: dict[str, Any]) -> str:
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if "auto_map" not in tree:
        way_out = suggest(model_type, CONFIG_MAPPING.keys())
        return f"model_type {model_type!r} is unknown to Transformers; {way_out}"
    architecture = str((tree.get("architectures") or [""])[0])
    twins = [name for name, cls in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if cls == architecture]
    twins.sort(key=lambda name: not architecture.lower().startswith(name.replace("_", "")))
    as_twin = (
        f"set model.config_overrides.model_type={twins[0]}, whose architecture it names, or " if twins else ""
    )
    return (
        f"model_type {model_type!r} needs remote code, which autopar never runs: "
        f"{as_twin}register a ModelSpec that builds it and set model.name"
    )


def _override(tree: dict[str, Any], config: Any, overrides: dict[str, Any], where: str) -> None:
    for key, value in overrides.items():
        name = config.attribute_map.get(key, key)
        current = getattr(config, name, None)
        if isinstance(value, dict) and hasattr(current, "attribute_map"):
            _override(tree.setdefault(name, {}), current, value, f"{where}.{key}")
        elif hasattr(config, name) or name in tree:
            if name == config.attribute_map.get("num_hidden_layers", "num_hidden_layers"):
                _resize_layer_lists(tree, current, value)
            tree.pop(key, None)
            tree[name] = value
        elif hasattr(config, "text_config"):
            _override(tree.setdefault("text_config", {}), config.text_config, {key: value}, where)
        else:
            raise InputError(
                f"{where}.{key} is no field of a {config.model_type} config; {suggest(key, config.to_dict())}"
            )


def _resize_layer_lists(tree: dict[str, Any], old: Any, new: Any) -> None:
    """Lists with an entry for each layer follow a new layer count."""
    for key, value in tree.items():
        is_by_layer = "layer" in key or key == "hybrid_override_pattern"
        if is_by_layer and isinstance(value, list | str) and len(value) == old and isinstance(new, int):
            tree[key] = (value * (min(new, MAX_LAYERS) // len(value) + 1))[:new]


def _build_transformers(config: Any) -> nn.Module:
    import transformers

    layers = read_attr(config, "text_config.num_hidden_layers") or read_attr(config, "num_hidden_layers")
    if isinstance(layers, int) and layers > MAX_LAYERS:
        raise InputError(f"the model has {layers:,} layers, over the limit of {MAX_LAYERS:,}")
    factories = [
        transformers.AutoModelForCausalLM,
        transformers.AutoModelForImageTextToText,
        transformers.AutoModelForMaskedLM,
    ]
    is_decoder_alone = any(str(name).endswith("ForCausalLM") for name in config.architectures or ())
    if getattr(config, "is_encoder_decoder", False) and not is_decoder_alone:
        factories.insert(0, transformers.AutoModelForSeq2SeqLM)
    factory = next((auto for auto in factories if type(config) in auto._model_mapping), None)
    if factory is None:
        raise InputError(
            f"Transformers has no language model of type {config.model_type!r}; "
            "register a ModelSpec that builds it and set model.name"
        )
    try:
        return factory.from_config(config, dtype=torch.float32, trust_remote_code=False)
    except Exception as error:
        raise InputError(
            f"Transformers cannot build this {config.model_type} config ({one_line(error)}); "
            "correct it with model.config_overrides"
        ) from error


def _build_spec(spec: ModelSpec, job: Job) -> nn.Module:
    try:
        model = spec.build_model_fn(job) if spec.build_model_fn else spec.model.build()
    except AutoparError:
        raise
    except Exception as error:
        raise InputError(f"ModelSpec {spec.name!r} failed to build its model: {one_line(error)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"ModelSpec {spec.name!r} built a {type(model).__name__}, not a torch.nn.Module")
    return model


def _freeze(model: nn.Module, patterns: tuple[str, ...]) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        names = [
            name for name in parameters if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
        ]
        if not names:
            raise InputError(
                f"training.freeze {pattern!r} matches no parameter; {suggest(pattern, parameters, 6)}"
            )
        for name in names:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise InputError("the model has no trainable parameter; check training.freeze")
