"""The batch, optimizer and learning-rate schedule among Megatron-LM's arguments."""

import math
from typing import Any

from autopar.interop.decay import NORMS_AND_BIASES
from autopar.interop.draft import Draft
from autopar.interop.fields import stated
from autopar.interop.megatron_arguments import Arguments
from autopar.plan.optimizers import WSD_DECAY_SHARE

# Each float8 recipe, with the format that goes with it. Scales by block have range enough for e4m3 gradients.
FP8_FORMATS = {"delayed": "hybrid", "tensorwise": "hybrid", "blockwise": "e4m3", "mxfp8": "e4m3"}


def read_training(args: Arguments, draft: Draft) -> None:
    """An absent flag has Megatron's default, which is not always autopar's."""

    def number(key: str, flag: str, default: float | None = None) -> Any:
        return draft.read(key, lambda: args.number(*args.if_known(flag), default=default), default)

    _number_formats(args, draft)
    draft.replica_batch = args.count("--micro-batch-size", default=1)
    batch = args.count("--global-batch-size")
    draft.training |= {
        "seq_len": args.count("--seq-length", "--encoder-seq-length"),
        "global_batch_size": batch,
        "micro_batch_size": draft.replica_batch,
        "steps": draft.read("training.steps", lambda: _in_steps(args, "--train", batch)) or None,
        "max_grad_norm": number("training.max_grad_norm", "--clip-grad"),
        "seed": args.count(*args.if_known("--seed"), least=0),
    }
    name = draft.read("optimizer.name", lambda: args.word("--optimizer", default="adam")) or "adam"
    draft.set_optimizer(
        name,
        lr=(lr := number("optimizer.lr", "--lr")),
        min_lr=number("optimizer.min_lr", "--min-lr") if lr or "optimizer.lr" in draft.given else None,
        betas=[
            number("optimizer.betas", "--adam-beta1", 0.9),
            number("optimizer.betas", "--adam-beta2", 0.999),
        ],
        eps=number("optimizer.eps", "--adam-eps"),
        weight_decay=number("optimizer.weight_decay", "--weight-decay", 0.01),
        no_decay=NORMS_AND_BIASES,
        momentum=number(
            "optimizer.momentum", *(("--sgd-momentum", 0.9) if name == "sgd" else ("--muon-momentum", None))
        ),
        warmup_steps=draft.read("optimizer.warmup_steps", lambda: _in_steps(args, "--lr-warmup", batch)),
    )
    draft.set_schedule(args.text(*args.if_known("--lr-decay-style"), default="linear"))
    _schedule_lengths(args, draft, batch)


def _number_formats(args: Arguments, draft: Draft) -> None:
    training = draft.training
    plain = "bf16" if args.has("--bf16") else "fp16" if args.has("--fp16") else "fp32"
    training["precision"] = "fp8" if args.has("--fp8-format") else plain
    if args.has("--fp4-format"):
        draft.undecided["training.precision"] = (
            "--fp4-format computes in 4 bits, which autopar cannot price. "
            "To price it in float8, add --set training.precision=fp8"
        )
    # Unless a flag says otherwise, Megatron accumulates gradients in fp32 under bf16, but not under fp16.
    is_forced = args.has("--accumulate-allreduce-grads-in-fp32")
    is_narrow = args.word(*args.if_known("--main-grads-dtype")) == "bf16" and not is_forced
    has_narrow_gradients = (args.has("--grad-reduce-in-bf16") or is_narrow) and plain == "bf16"
    if plain == "fp16" and not is_forced:
        draft.notes.append("its fp16 gradients are priced in fp32, with twice the memory and traffic")
    dtypes = stated(
        gradients="bf16" if has_narrow_gradients else None,
        optimizer_states=draft.read("training.dtypes.optimizer_states", lambda: _moments(args, draft)),
    )
    if training["precision"] == "fp8":
        training["fp8_recipe"] = draft.read("training.fp8_recipe", lambda: _fp8_recipe(args, draft))
        dtypes |= stated(fp8_weights=args.has("--fp8-param-gather") or None)
    training["dtypes"] = dtypes or None
    is_fused = args.has("--cross-entropy-loss-fusion")
    if args.word(*args.if_known("--cross-entropy-fusion-impl")) == "te" and is_fused:
        training["loss_kernel"] = "fused"


def _moments(args: Arguments, draft: Draft) -> str | None:
    if not args.has("--use-precision-aware-optimizer"):
        return None
    dtypes = [args.word(flag, default="fp32") for flag in ("--exp-avg-dtype", "--exp-avg-sq-dtype")]
    priced = "fp32" if "fp32" in dtypes else "bf16"
    if set(dtypes) != {priced}:
        draft.notes.append(
            f"Adam's moments are {' and '.join(dtypes)} in the script, but {priced} in the job"
        )
    return priced


def _fp8_recipe(args: Arguments, draft: Draft) -> str | None:
    recipe = args.choice({name: name for name in FP8_FORMATS}, "--fp8-recipe", default="delayed")
    if (own := args.word("--fp8-format")) != FP8_FORMATS[recipe]:
        draft.notes.append(
            f"--fp8-format {own} has the price of {FP8_FORMATS[recipe]}, which an export of the {recipe} "
            "recipe writes; hybrid differs from e4m3 in that its gradients are e5m2"
        )
    return None if recipe == "delayed" else recipe  # That is the engine's own.


def _in_steps(args: Arguments, prefix: str, batch: int | None) -> int | None:
    """A length that Megatron takes either in iterations or in samples."""
    if (steps := args.count(*args.if_known(f"{prefix}-iters"), least=0)) is not None or not batch:
        return steps
    samples = args.count(*args.if_known(f"{prefix}-samples"), least=0)
    return None if samples is None else samples // batch


def _schedule_lengths(args: Arguments, draft: Draft, batch: int | None) -> None:
    steps, schedule = draft.training["steps"], draft.optimizer.get("schedule", "constant")
    decay_steps = _in_steps(args, "--lr-decay", batch) or steps
    if decay_steps != steps and schedule != "constant":
        draft.notes.append(
            f"the rate's decay ends at step {decay_steps:,} in the script, but at the last step in the job"
        )
    if (fraction := args.number(*args.if_known("--lr-warmup-fraction"))) is not None:
        # Megatron takes this share of the decay's length, and does not round it to whole steps.
        draft.set_warmup_ratio(
            fraction, _first_step_at_full_rate, decay_steps if decay_steps != steps else None
        )
    if schedule == "wsd" and steps:
        usual = min(round(steps * WSD_DECAY_SHARE), steps - draft.optimizer.get("warmup_steps", 0))
        if (stated := _in_steps(args, "--lr-wsd-decay", batch)) not in (None, usual):
            draft.notes.append(
                f"the rate decays over {stated:,} steps in the script, but {usual:,} in the job"
            )
        if args.peek("--lr-wsd-decay-style") is None:
            draft.notes.append("the rate's decay is exponential in the script, but linear in the job")


def _first_step_at_full_rate(steps: float) -> int:
    return math.ceil(round(steps, 6))  # In floating point, 0.07 x 100 is just over 7.
