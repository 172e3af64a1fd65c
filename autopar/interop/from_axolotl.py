"""axolotl's YAML: the model, the adapter, the data, the batch and the optimizer."""

import math
import os
import re
from typing import Any

from autopar.config.job import RANDOM_WEIGHTS
from autopar.errors import InputError
from autopar.interop.decay import NORMS_AND_BIASES
from autopar.interop.draft import Draft
from autopar.interop.fields import Fields, refusal, stated, yaml_fields
from autopar.interop.from_axolotl_data import read_data
from autopar.interop.from_axolotl_layout import read_layout
from autopar.plan.optimizers import WSD_DECAY_SHARE

NAME = "axolotl"
TRAINER_MODULE = "autopar_token_weights"  # An export names it, to average the loss as autopar does.
_OTHER_OBJECTIVES = ("rl", "reward_model", "process_reward_model", "kd_trainer", "diffusion")
_DEFAULT_WARMUP_SHARE, _MOST_DEFAULT_WARMUP = 0.03, 100
_SCHEDULES = {
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "linear": "linear",
    "polynomial": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "warmup_stable_decay": "wsd",
}


def recognises(text: str) -> bool:
    """`base_model` is a key of the top level, which is the one with the least indentation."""
    keys = re.findall(r"""(?m)^([ \t]*)["']?(\w+)["']?[ \t]*:""", text)
    return bool(keys) and (min((indent for indent, _ in keys), key=len), "base_model") in keys


def parse(text: str, function: str | None, given: dict[str, Any]) -> Draft:
    fields = yaml_fields(text)
    draft = Draft(fields, engine="transformers", given=given)
    if key := next((key for key in _OTHER_OBJECTIVES if fields.peek(key)), None):
        raise InputError(
            f"`{key}` trains with another objective than the next token, which autopar does not price"
        )
    if fields.peek("trainer_cls") == f"{TRAINER_MODULE}.Trainer":
        fields.ignore("trainer_cls")
    _model(fields, draft)
    _batch(fields, draft)
    _adapter(fields, draft)
    read_data(fields, draft)
    _duration(fields, draft)
    _optimizer(fields, draft)
    read_layout(fields, draft)
    return draft


def _model(fields: Fields, draft: Draft) -> None:
    """axolotl takes a relative path from the working directory, not from the file's folder."""
    name, config = fields.text("base_model"), fields.text("base_model_config")
    name, config = (os.path.abspath(each) if os.path.exists(each) else each for each in (name, config))
    draft.source, draft.loads_source = config or name, True
    if config and config != name:
        draft.model["weights"] = name
    if fields.flag("reinit_weights"):
        draft.model["weights"] = RANDOM_WEIGHTS
    if revision := fields.text("revision_of_model", "model_revision"):
        draft.model["revision"] = revision
    key, overrides = fields.find("overrides_of_model_config", "model_config")
    if overrides:
        if not isinstance(overrides, dict):
            raise refusal(key, overrides, "a mapping of the model's config fields")
        draft.model["config_overrides"] = overrides
    # FlashAttention, FlexAttention and xformers all hold as little as SDPA's fused kernels.
    if fields.word("attn_implementation") == "eager" or fields.flag("eager_attention"):
        draft.attention = "eager"


def _batch(fields: Fields, draft: Draft) -> None:
    size = draft.count("training.micro_batch_size", "micro_batch_size", default=1)
    if (passes := fields.count("gradient_accumulation_steps")) is None:
        passes = max(fields.count("batch_size", default=size) // size, 1)
    draft.replica_batch = size * passes
    is_auto = fields.word("bf16", default="auto") == "auto"
    is_fp16 = fields.flag("fp16") | fields.flag("float16")
    is_bf16 = not is_fp16 if is_auto else fields.flag("bf16")
    draft.training = {
        "seq_len": draft.count("training.seq_len", "sequence_len", default=512),
        "micro_batch_size": size,
        "precision": "bf16" if is_bf16 | fields.flag("bfloat16") else "fp16" if is_fp16 else "fp32",
        "max_grad_norm": fields.number("max_grad_norm"),
        "seed": fields.count("seed", default=42, least=0),
        "checkpoints_kept": fields.count("save_total_limit"),
        "tensorboard": fields.flag("use_tensorboard") or None,
        "dtypes": {},
    }
    for theirs, ours in (("save_steps", "checkpoint_every"), ("eval_steps", "validate_every")):
        if (every := fields.number(theirs, default=0)) >= 1:  # Below 1, it is a share of the run.
            draft.training[ours] = every


def _adapter(fields: Fields, draft: Draft) -> None:
    kind = fields.choice({"": None, "lora": "lora", "qlora": "qlora"}, "adapter", default="")
    if not kind:
        fields.ignore("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_target_linear")
        return
    lora = stated(
        rank=draft.count("training.lora.rank", "lora_r", default=8),
        alpha=fields.number("lora_alpha"),
        dropout=fields.number("lora_dropout") or None,
        modules_to_save=fields.get("lora_modules_to_save") or None,
        use_rslora=fields.flag("peft_use_rslora") or None,
    )
    if "modules_to_save" in lora and not fields.flag("peft_ensure_weight_tying"):
        draft.notes.append("lora_modules_to_save keeps tied embeddings tied, where axolotl would untie them")
    targets = fields.get("lora_target_modules")
    if not fields.flag("lora_target_linear") and targets != "all-linear":
        if isinstance(targets, list) and targets:
            lora["target_modules"] = targets
        elif isinstance(targets, str) and re.fullmatch(r"[\w.]+", targets):
            lora["target_modules"] = [targets]
        else:
            what = "are a regular expression" if targets else "are left to peft's choice for the family"
            draft.undecided["training.lora.target_modules"] = (
                f"its lora_target_modules {what}. Name them, as in "
                "--set training.lora.target_modules=[q_proj,v_proj], or give null for every linear"
            )
    draft.training["lora"] = lora
    if fields.flag("gptq"):
        draft.training["dtypes"]["frozen_weights"] = "int4"
    elif fields.flag("load_in_4bit"):
        draft.training["dtypes"]["frozen_weights"] = "nf4"
    elif fields.flag("load_in_8bit"):
        draft.notes.append("load_in_8bit is priced as a base in 16 bits, which takes twice the memory")


def _duration(fields: Fields, draft: Draft) -> None:
    epochs = fields.number("num_epochs", default=1.0)
    steps = fields.count("max_steps", default=-1, least=-1)
    if steps > 0:
        draft.training["steps"] = steps
    elif "training.steps" not in draft.given and draft.data.keys() & {"path", "dataset"}:
        draft.training["epochs"] = epochs


def _optimizer(fields: Fields, draft: Draft) -> None:
    name = fields.word("optimizer", default="adamw_torch_fused")
    lr = draft.read("optimizer.lr", lambda: fields.number("learning_rate"))
    betas = [fields.number("adam_beta1", default=0.9), fields.number("adam_beta2", default=0.999)]
    draft.set_optimizer(
        name,
        lr=lr,
        betas=betas,
        eps=fields.number("adam_epsilon"),
        weight_decay=fields.number("weight_decay"),
        no_decay=NORMS_AND_BIASES,
        momentum=fields.number("optim_args.momentum") if name == "sgd" else None,
    )
    if re.search(r"[48]bit", name):
        draft.training["dtypes"]["optimizer_states"] = "int8"
    if "adam" in name and not re.fullmatch(r"adamw(_torch|_bnb)?(_fused|_8bit)?", name):
        kind = "8-bit" if "optimizer_states" in draft.training["dtypes"] else "plain"
        draft.notes.append(f"the optimizer {name!r} is priced as {kind} AdamW")
    schedule = fields.word("lr_scheduler") or "cosine"
    _schedule(fields, draft, schedule, lr or 0.0)
    ratio = fields.number("warmup_ratio")
    if 0 < fields.number("warmup_steps", default=0) < 1:  # Trainer takes a fraction for a share of the run.
        steps, ratio = None, fields.number("warmup_steps")
    else:
        steps = fields.count("warmup_steps", least=0)
    if schedule == "constant":  # Unlike constant_with_warmup, it ignores the warm-up.
        return
    if steps is not None:
        draft.optimizer["warmup_steps"] = 2 if steps == 1 else steps
    elif ratio is not None:
        draft.set_warmup_ratio(ratio, math.floor)
    elif total := draft.training.get("steps"):
        draft.optimizer["warmup_steps"] = min(int(_DEFAULT_WARMUP_SHARE * total), _MOST_DEFAULT_WARMUP)
    else:
        draft.set_warmup_ratio(_DEFAULT_WARMUP_SHARE, math.floor)
        draft.notes.append("the warm-up is 3% of the steps, which axolotl would cut off at 100")


def _schedule(fields: Fields, draft: Draft, name: str, lr: float) -> None:
    if name not in _SCHEDULES:
        draft.notes.append(f"the learning-rate schedule {name!r} became a constant rate")
        return
    draft.optimizer["schedule"] = _SCHEDULES[name]
    own = "lr_scheduler_kwargs"
    share = fields.number("cosine_min_lr_ratio") if name == "cosine" else None
    share = share or fields.number(f"{own}.min_lr_rate", f"{own}.min_lr_ratio", default=0.0)
    if least := fields.number(f"{own}.min_lr", f"{own}.lr_end", default=share * lr):
        draft.optimizer["min_lr"] = least
    if name == "warmup_stable_decay":
        decay = fields.word(f"{own}.decay_type"), fields.count(f"{own}.num_decay_steps", least=0)
        if decay != ("linear", round(draft.training.get("steps", 0) * WSD_DECAY_SHARE)):
            draft.notes.append(
                "the rate's decay became wsd, which is linear over the last fifth of the steps"
            )
