"""torchtitan: the TOML files of its releases up to 0.2, and the Python functions of 0.3."""

import re
import tomllib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from autopar.config.files import MAX_DEPTH, read_packaged_yaml
from autopar.errors import InputError, suggest
from autopar.interop.draft import Draft
from autopar.interop.fields import Fields, count_of, layer_count, refusal, stated, under
from autopar.interop.from_torchtitan_training import PARALLELISM, read_optimizer, read_training
from autopar.interop.python_config import CALLED, POSITIONAL, returned_config, without_calls
from autopar.interop.shapes import read_shape
from autopar.modules.families import CHUNKED_LOSS

NAME = "torchtitan"
SCHEDULES = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved_1f1b": "Interleaved1F1B",
    "interleaved_zero_bubble": "InterleavedZeroBubble",
    "zbv": "ZBVZeroBubble",
    "dualpipev": "DualPipeV",
}
_TOML = re.compile(r"(?m)^[ \t]*\[ *(model|training|parallelism) *\][ \t]*(#.*)?$")
# tomllib takes time and memory by the square of a dotted key's parts.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")
_CHECKPOINTING = {
    "FullAC.Config": "full",
    "SelectiveAC.Config": "selective",
    "MemoryBudgetAC.Config": "memory_budget",
}
_MODES = {"none": "none", "full": "full", "selective": "selective", "memory_budget": "selective"}
_DISPATCHERS = {"standard": "alltoall", "deepep": "deepep", "hybridep": "hybridep"}
_FLOAT8 = "quantize.linear.float8 float8"  # where successive releases keep its settings
_LOSS_CHUNKS = 8
_WITHOUT_ROUTER_BIAS = ("qwen3-30b", "qwen3-235b", "gpt-oss")  # Presets with experts.


@cache
def flavors() -> dict[str, dict[str, dict[str, Any]]]:
    return read_packaged_yaml(Path(__file__).with_name("flavors.yaml"))


def recognises(text: str) -> bool:
    return bool(_TOML.search(text) or re.search(r"(?m)^(from|import) torchtitan\b", text))


def parse(text: str, function: str | None, given: dict[str, Any]) -> Draft:
    if _TOML.search(text):
        draft = Draft(Fields(_parse_toml(text)), engine="torchtitan", given=given)
        _toml(draft.fields, draft)
    else:
        config, skipped = returned_config(text, function)
        if not isinstance(config, dict):
            raise InputError("its function does not return a Trainer.Config(...)")
        calls = Fields(config)
        draft = Draft(Fields(without_calls(config)), engine="torchtitan", given=given)
        draft.notes += [f"the code on {line} was not followed" for line in skipped]
        _python(text, calls, draft)
    _layout(draft.fields, draft)
    read_training(draft.fields, draft)
    read_optimizer(draft.fields, draft)
    return draft


def _parse_toml(text: str) -> dict[str, Any]:
    if _DEEP_KEY.search(text):
        raise InputError(f"a key is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"it is not valid TOML: {error}") from None


def _flavor(draft: Draft, family: str, flavor: str) -> None:
    # Some releases register a flavor once more for each attention kernel.
    wanted = re.sub(r"_(flex|flex_attn|varlen)$", "", f"{family} {flavor}".lower())
    known = {
        f"{name} {size}".lower(): shape for name, sizes in flavors().items() for size, shape in sizes.items()
    }
    if (shape := known.get(wanted)) is None:
        draft.unknown_model = f"the import does not know the flavor {wanted!r}; {suggest(wanted, known)}"
        return
    draft.shape = dict(shape)
    if shape.get("preset", "").startswith(_WITHOUT_ROUTER_BIAS) and draft.training.get("router_bias_rate", 1):
        draft.notes.append(
            "torchtitan balances this model's experts with a bias, which the job's model lacks"
        )
    draft.source, draft.names = draft.shape.pop("preset", ""), [draft.shape.pop("model_type", "")]


def _toml(fields: Fields, draft: Draft) -> None:
    _flavor(
        draft, fields.text("model.name", default="llama3"), fields.text("model.flavor", default="debugmodel")
    )
    _toml_float8(fields, draft)
    draft.plan["recompute"] = draft.read("accelerator.recompute", lambda: _toml_recompute(fields, draft))
    draft.optimizer["name"] = fields.text("optimizer.name")


def _toml_recompute(fields: Fields, draft: Draft) -> str | Callable[[int], tuple[str, ...]]:
    mode = fields.word("activation_checkpoint.mode", default="selective")
    option = fields.word(key := "activation_checkpoint.selective_ac_option", default="2")
    if mode != "selective" or option == "op":
        return _recompute(draft, mode)
    every = count_of(key, option)
    return lambda layers: tuple("none" if (i + 1) % every else "full" for i in range(layers))


def _toml_float8(fields: Fields, draft: Draft) -> None:
    """These releases scale each tensor as a whole, unless the file names a recipe."""
    listed = fields.get("model.converters") or []
    names = [str(name).strip() for name in (listed if isinstance(listed, list) else str(listed).split(","))]
    if fields.flag("float8.enable_float8_linear"):
        names.append("float8")
    for name in names:
        if name in ("mx", "quantize.linear.mx"):
            draft.training |= {"precision": "fp8", "fp8_recipe": "mxfp8"}
        elif name in ("float8", "quantize.linear.float8"):
            is_rowwise = fields.word(*under(_FLOAT8, "recipe_name")).startswith("rowwise")
            draft.training |= {"precision": "fp8", "fp8_recipe": None if is_rowwise else "tensorwise"}
            if fields.flag(*under(_FLOAT8, "enable_fsdp_float8_all_gather")) and not is_rowwise:
                draft.training["dtypes"] = {"fp8_weights": True}
        elif not name.startswith("quantize.grouped_mm."):
            draft.notes.append(f"the converter {name!r} is left out")


def _python(text: str, calls: Fields, draft: Draft) -> None:
    fields = draft.fields
    try:
        _model_spec(text, calls, draft)
    except InputError as error:
        draft.unknown_model = str(error)
    is_off = calls.has_section(key := "activation_checkpoint") and calls.peek(key) is None
    name = calls.text(f"{key}.{CALLED}", default="SelectiveAC.Config")
    mode = "none" if is_off else _CHECKPOINTING.get(name, name)
    draft.plan["recompute"] = draft.read("accelerator.recompute", lambda: _recompute(draft, mode))
    loss = calls.peek(f"loss.{CALLED}")
    if loss == "ChunkedLossWrapper.Config":
        if (chunks := fields.count("loss.num_chunks", default=_LOSS_CHUNKS)) == _LOSS_CHUNKS:
            draft.training["loss_kernel"] = "chunked"
        else:
            target = {"_target_": CHUNKED_LOSS, "chunks": chunks}
            draft.plan_overrides.append({"match": "*", "replace_module": target})
    elif loss not in (None, "CrossEntropyLoss.Config", "MTPLoss.Config"):
        draft.notes.append(f"the loss {loss} became cross-entropy")
    if not fields.flag("training.disable_cuda_graphs"):
        draft.notes.append("torchtitan captures CUDA graphs unless they are disabled; they are not priced")
    draft.optimizer["name"] = calls.text(f"optimizer.{CALLED}")


def _model_spec(text: str, calls: Fields, draft: Draft) -> None:
    """Whatever else is passed to these calls, or set on their result, stays unread and gets a warning."""
    fields, key = draft.fields, "model_spec"
    # An export wraps its model in these two helpers.
    changed: dict[str, Any] = {}
    if calls.peek(f"{key}.{CALLED}") == "_with_settings":
        changed = stated(
            rms_norm_eps=fields.number(f"{key}.rms_norm_eps"), rope_parameters=_rope(fields, key)
        )
        draft.training |= stated(router_bias_rate=fields.number(f"{key}.router_bias_rate"))
        key += ".model_spec"
    if calls.peek(f"{key}.{CALLED}") == "_with_layers":
        changed["num_hidden_layers"] = layer_count(f"{key}.layers", fields.get(f"{key}.layers"))
        key += ".model_spec"
    _converters(calls.peek(f"{key}.converters"), draft)
    fields.ignore(f"{key}.converters")
    if fields.peek(f"{key}.moe_comm_backend"):
        draft.plan["ep_dispatcher"] = draft.read(
            "accelerator.ep_dispatcher",
            lambda: fields.choice(_DISPATCHERS, f"{key}.moe_comm_backend", default="standard"),
        )
    if calls.peek(f"{key}.{CALLED}") == "_llama":
        draft.shape, draft.names = read_shape(fields, key), ["llama"]
        draft.shape["max_position_embeddings"] = 131072  # as in torchtitan's own Llamas
    elif calls.peek(f"{key}.{CALLED}") == "model_registry":
        imported = re.search(r"(?m)^ *from torchtitan\.models\.(\w+) import.*\bmodel_registry", text)
        used = (name for name in flavors() if re.search(rf"(?m)^def {name}_|models\.{name}\b", text))
        flavor = fields.text(f"{key}.flavor") or calls.first(f"{key}.{POSITIONAL}")
        _flavor(draft, imported[1] if imported else next(used, ""), flavor)
        if mtp_layers := fields.count(f"{key}.num_mtp_layers", least=0):
            changed["num_nextn_predict_layers"] = layer_count(f"{key}.num_mtp_layers", mtp_layers)
    else:
        raise refusal(key, calls.peek(key), "a call of model_registry")
    draft.shape |= changed


def _converters(converters: Any, draft: Draft) -> None:
    if converters is not None and not isinstance(converters, list):
        draft.notes.append("the model's converters are computed by code, and are left out")
        return
    for converter in converters or ():
        name = str(converter.get(CALLED)) if isinstance(converter, dict) else "a converter"
        if name in ("Float8LinearConverter.Config", "Float8GroupedExpertsConverter.Config"):
            draft.training["precision"] = "fp8"
        elif name in ("MXFP8LinearConverter.Config", "MXFP8GroupedExpertsConverter.Config"):
            draft.training |= {"precision": "fp8", "fp8_recipe": "mxfp8"}
        else:
            draft.notes.append(f"{name} is left out")


def _rope(calls: Fields, call: str) -> dict[str, Any]:
    rope = calls.peek(key := f"{call}.rope_parameters")
    if not isinstance(rope, dict):
        raise refusal(key, rope, "a call of dict")
    readers: dict[str, Callable[[str], Any]] = {
        "rope_type": calls.text,
        "truncate": calls.flag,
        "original_max_position_embeddings": calls.count,
    }
    return {name: readers.get(name, calls.number)(f"{key}.{name}") for name in without_calls(rope)}


def _recompute(draft: Draft, mode: str) -> str:
    if mode not in _MODES:
        raise refusal("activation_checkpoint", mode, f"one of {', '.join(_MODES)}")
    if mode == "memory_budget":
        draft.notes.append("recomputation to a memory budget is priced as selective")
    return _MODES[mode]


def _layout(fields: Fields, draft: Draft) -> None:
    def degree(key: str, name: str, default: int = 1) -> int:
        names = under(PARALLELISM, f"{name}_degree")
        return draft.count(f"accelerator.{key}_size", *names, default=default, least=default)

    tp, cp, ep, pp = (
        degree(f"{axis[0]}p", f"{axis}_parallel") for axis in ("tensor", "context", "expert", "pipeline")
    )
    copies = fields.count(*under(PARALLELISM, "data_parallel_replicate_degree"), default=1)
    shard = degree("dp_shard", "data_parallel_shard", -1)
    plan = draft.plan
    plan |= {"tp_size": tp, "cp_size": cp, "ep_size": ep, "pp_size": pp}
    plan["sequence_parallel"] = fields.flag("parallelism.enable_sequence_parallel", default=True) and tp > 1
    plan["loss_parallel"] = not fields.flag(*under(PARALLELISM, "disable_loss_parallel")) and tp > 1
    plan["async_tp"] = fields.flag(*under(f"compile {PARALLELISM}", "enable_async_tensor_parallel")) or None
    plan["offload"] = fields.flag("training.enable_cpu_offload") or None
    stages = {"default": 3, "always": 3, "never": 2, "": 3 if shard * cp != 1 else 0}
    plan["zero_stage"] = fields.choice(stages, *under(PARALLELISM, "fsdp_reshard_after_forward"), default="")
    draft.copies, draft.least_dp = copies, copies * max(ep // (tp * cp), 1)
    if shard > 0:
        draft.devices = copies * shard * tp * cp * pp
    if ep > 1 and (etp := degree("etp", "expert_tensor_parallel")) > 1:
        draft.notes.append(f"expert_tensor_parallel_degree is {etp}, and is priced as 1")
    if fields.peek(key := "parallelism.expert_parallel_comm_backend"):
        plan["ep_dispatcher"] = draft.read(
            "accelerator.ep_dispatcher", lambda: fields.choice(_DISPATCHERS, key, default="standard")
        )
    if pp > 1:
        names = {theirs.lower(): ours for ours, theirs in SCHEDULES.items()}
        plan["pp_schedule"] = draft.read(
            "accelerator.pp_schedule",
            lambda: fields.choice(names, *under(PARALLELISM, "pipeline_parallel_schedule"), default="1f1b"),
        )
        _split(fields, plan)


def _split(fields: Fields, plan: dict[str, Any]) -> None:
    parts = fields.get(key := "parallelism.module_fqns_per_model_part")
    points = fields.get(*under(PARALLELISM, "pipeline_parallel_split_points"))
    each = fields.count("parallelism.pipeline_parallel_layers_per_stage")
    first, last = (
        fields.count(f"parallelism.pipeline_parallel_{end}_stage_less_layers", default=1, least=0)
        for end in ("first", "last")
    )

    def indices(names: Any) -> list[int]:
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise refusal(key, names, "lists of module names")
        return [int(found[1]) for name in names if (found := re.fullmatch(r"layers\.(\d{1,9})", name))]

    def split(layers: int) -> list[int]:
        if parts:
            stages = [indices(names) for names in (parts if isinstance(parts, list) else [parts])]
            if [index for stage in stages for index in stage] != list(range(layers)):
                raise refusal(key, parts, f"each of the {layers} layers once, in order")
            return [len(stage) for stage in stages]
        if points:
            cuts = indices(points.split(",") if isinstance(points, str) else points)
            return [stop - start for start, stop in zip([0, *cuts], [*cuts, layers], strict=True)]
        # The embedding and the head count as layers, and earlier stages take the remainder.
        weight = layers + first + last
        count = (
            -(-weight // each)
            if each
            else plan["pp_size"] * (1 if plan["pp_schedule"] in ("gpipe", "1f1b") else 2)
        )
        if count > layers + 2:
            raise refusal("the number of pipeline stages", count, f"no more than the {layers} layers")
        sizes = [weight // count + (stage < weight % count) for stage in range(count)]
        sizes[0] -= first
        sizes[-1] -= last
        return sizes

    plan["pp_split"] = split
