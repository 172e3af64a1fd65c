"""Builds a job's model on the current device."""

import copy
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from autopar.compat import hugging_face
from autopar.compat.scans import confine_kernels
from autopar.config.job import Job
from autopar.errors import AutoparError, InputError, one_line, suggest
from autopar.models import attention, experts
from autopar.models.configs import load_config
from autopar.models.images import takes_images
from autopar.models.localize import read_attr
from autopar.models.spec import ModelSpec, spec_of
from autopar.options.recompute import MAX_LAYERS

hugging_face.silence_torchao()

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


def build_model(job: Job, config: Any = None) -> nn.Module:
    """Build the model in fp32, without overrides.

    `config`, if given, replaces the job's Transformers config.
    """
    spec = spec_of(job)
    if spec:
        model = _build_spec(spec, job)
    else:
        model = build_transformers(config or load_config(job.model), with_tower=takes_images(job))
    confine_kernels(model)
    model.train()
    for parameter in model.parameters():
        if not parameter.numel():  # Zero shared experts leave empty matrices, which no optimizer needs.
            parameter.requires_grad_(False)
    _freeze(model, job.training.freeze)
    return model


def use_kernels(model: Any, attention_implementation: str) -> None:
    """Switch a Transformers model to this attention, and to autopar's experts where they apply."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    AttentionInterface.register(attention.IMPLEMENTATION, attention.attention_forward)
    AttentionMaskInterface.register(attention.IMPLEMENTATION, attention.describe_mask)
    ALL_EXPERTS_FUNCTIONS.register(experts.IMPLEMENTATION, experts.experts_forward)
    for module in model.modules():
        if (config := hugging_face.config_of(module)) is not None:
            hugging_face.set_attention_implementation(config, attention_implementation)
            if getattr(config, "output_router_logits", False):
                config.output_router_logits = False  # autopar takes the balance loss itself
            if experts.is_experts(module):
                hugging_face.set_experts_implementation(config, experts.IMPLEMENTATION)


def build_transformers(config: Any, with_tower: bool = False) -> nn.Module:
    import transformers

    layers = read_attr(config, "text_config.num_hidden_layers") or read_attr(config, "num_hidden_layers")
    if isinstance(layers, int) and layers > MAX_LAYERS:
        raise InputError(f"the model has {layers:,} layers, over the limit of {MAX_LAYERS:,}")
    factories = [
        transformers.AutoModelForCausalLM,
        transformers.AutoModelForImageTextToText,
        transformers.AutoModelForMaskedLM,
    ]
    if with_tower:  # As a causal LM, some families leave their tower out.
        factories.remove(transformers.AutoModelForCausalLM)
    is_decoder_alone = any(str(name).endswith("ForCausalLM") for name in config.architectures or ())
    if getattr(config, "is_encoder_decoder", False) and not is_decoder_alone:
        factories.insert(0, transformers.AutoModelForSeq2SeqLM)
    factory = next((auto for auto in factories if hugging_face.can_build(auto, config)), None)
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


def build_with_towers(config: Any) -> nn.Module | None:
    """Build the whole multimodal model on the meta device, or return None if the family has none."""
    from transformers import AutoModelForImageTextToText as Whole

    if not hugging_face.can_build(Whole, config):
        return None
    with torch.device("meta"):
        return Whole.from_config(copy.deepcopy(config), trust_remote_code=False)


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
