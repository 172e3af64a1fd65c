"""The batch, the number formats and the optimizer of a torchtitan config."""

import reprlib
from typing import Any

from autopar.interop.decay import TORCHTITAN_PATTERNS
from autopar.interop.draft import PRECISIONS, Draft
from autopar.interop.fields import Fields, refusal, under
from autopar.interop.python_config import without_calls
from autopar.modules.families import CHUNKED_LOSS

PARALLELISM = "parallelism experimental training"  # where successive releases keep the degrees


def read_training(fields: Fields, draft: Draft) -> None:
    names = under("training", "local_batch_size batch_size")
    size = draft.replica_batch = draft.count("training.micro_batch_size", *names, default=8)
    if draft.plan["pp_size"] > 1:
        passes = fields.count(*under(PARALLELISM, "pipeline_parallel_microbatches"), default=size)
        size = fields.count("parallelism.pipeline_parallel_microbatch_size", default=max(size // passes, 1))
        draft.run_length = max(draft.replica_batch // size, 1)
    batch = draft.count("training.global_batch_size", "training.global_batch_size", default=-1, least=-1)
    components = fields.get("compile.components")
    is_compiled = fields.flag("compile.enable", "training.compile")
    draft.training = {
        "seq_len": draft.count("training.seq_len", "training.seq_len", default=2048),
        "global_batch_size": batch if batch > 0 else None,
        "micro_batch_size": size,
        "precision": draft.read(
            "training.precision",
            lambda: fields.choice(PRECISIONS, "training.mixed_precision_param", default="bfloat16"),
        ),
        "compile": is_compiled and (not isinstance(components, list) or "model" in str(components).lower()),
        "steps": draft.count("training.steps", "training.steps", default=10000),
        "max_grad_norm": draft.read("training.max_grad_norm", lambda: fields.number("training.max_norm")),
        "seed": fields.count("debug.seed", "training.seed", least=0),
    } | draft.training
    # A compiled cross-entropy saves the 16-bit logits and no fp32 copy of them.
    compiles_loss = is_compiled and (not isinstance(components, list) or "loss" in str(components).lower())
    is_chunked = any(
        entry.get("replace_module", {}).get("_target_") == CHUNKED_LOSS for entry in draft.plan_overrides
    )
    if compiles_loss and not is_chunked:
        draft.training.setdefault("loss_kernel", "fused")
    if fields.flag("debug.moe_force_load_balance", "training.debug_moe_force_load_balance"):
        draft.training["expert_imbalance"] = 1
    dtypes = draft.training.get("dtypes", {})
    if fields.choice({"float32": False, "bfloat16": True}, "training.dtype", default="float32"):
        dtypes |= {"master_weights": "none", "gradients": "bf16", "optimizer_states": "bf16"}
    if fields.peek(key := "optimizer.implementation") == "fused_opt_states_bf16":
        fields.ignore(key)
        dtypes["optimizer_states"] = "bf16"
    draft.training["dtypes"] = dtypes or None


def read_optimizer(fields: Fields, draft: Draft) -> None:
    name, own = draft.optimizer["name"] or "AdamW", fields
    no_decay: list[str] = []
    if groups := fields.get("optimizer.param_groups"):
        name, own, no_decay = _param_groups(groups, draft)
    lr = draft.read("optimizer.lr", lambda: own.number("optimizer.lr", default=8e-4))
    if lr is None:  # The rate's floor is a share of it.
        lr = Fields({"optimizer": {"lr": draft.given["optimizer.lr"]}}).number("optimizer.lr", default=8e-4)
    # `default_adamw` has torchtitan's defaults, and a parameter group has torch.optim's.
    beta2, weight_decay = (0.999, 0.01 * (name != "Adam")) if groups else (0.95, 0.1)
    draft.set_optimizer(
        name,
        lr=lr,
        betas=own.get("optimizer.betas")
        or [own.number("optimizer.beta1", default=0.9), own.number("optimizer.beta2", default=beta2)],
        eps=own.number("optimizer.eps"),
        weight_decay=own.number("optimizer.weight_decay", default=weight_decay),
        no_decay=no_decay,
        warmup_steps=min(
            draft.count(
                "optimizer.warmup_steps",
                *under("lr_scheduler training", "warmup_steps"),
                default=200,
                least=0,
            ),
            draft.training["steps"],
        ),
        min_lr=lr * fields.number(*under("lr_scheduler", "min_lr_factor lr_min"), default=0.0),
    )
    if groups:
        draft.notes += [f"{key} of its last parameter group is left out" for key in own.unread()]
    if name.lower() == "adam" and draft.optimizer["weight_decay"]:
        draft.undecided["optimizer.name"] = (
            "its Adam adds the weight decay to the gradient, which AdamW does not. "
            "To take AdamW, add --set optimizer.name=adamw"
        )
    share, kind = fields.number("lr_scheduler.decay_ratio", default=1), fields.word("lr_scheduler.decay_type")
    draft.set_schedule("constant" if share == 0 else "wsd" if share < 1 else kind or "linear")
    if 0 < share < 1 and (share, kind or "linear") != (0.2, "linear"):
        draft.notes.append("the rate's decay became wsd, which is linear over the last fifth of the steps")


def _param_groups(groups: Any, draft: Draft) -> tuple[str, Fields, list[str]]:
    """The optimizer and settings of the last group, which takes the rest, and the roles that others spare."""
    if not isinstance(groups, list) or not all(
        isinstance(group, dict) and isinstance(group.get("optimizer_kwargs"), dict) for group in groups
    ):
        raise refusal("optimizer.param_groups", groups, "a list of ParamGroupConfig(...), written out")
    *others, last = (without_calls(group) for group in groups)
    names = [str(group.get("optimizer_name")) for group in groups]
    roles = {pattern: role for role, pattern in TORCHTITAN_PATTERNS.items()}
    spared = (last.get("optimizer_name"), last["optimizer_kwargs"] | {"weight_decay": 0})
    no_decay: list[str] = []
    for group in others:
        # An export joins the roles' patterns in this way.
        patterns = str(group.get("pattern")).removeprefix("(?:").removesuffix(")").split(")|(?:")
        if (group.get("optimizer_name"), group["optimizer_kwargs"]) != spared:
            draft.undecided["optimizer.name"] = (
                "its parameter groups differ in more than their weight decay, and a job has one optimizer. "
                "To give every parameter the last group's settings, add --set optimizer.name=adamw"
            )
        elif set(patterns) <= roles.keys():
            no_decay += [roles[pattern] for pattern in patterns]
        else:
            draft.undecided["optimizer.no_decay"] = (
                f"it spares {reprlib.repr(group.get('pattern'))} from weight decay, by its own names. "
                "Say which parameters those are, as in --set optimizer.no_decay=[norm,bias]"
            )
    name = next((name for name in names if "muon" in name.lower()), names[-1])
    return name, Fields({"optimizer": last["optimizer_kwargs"]}), no_decay
