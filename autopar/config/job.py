"""The job: the one file that configures everything.

The docstring under a key is its entry in docs/job.md and in the schema; scripts/make_schema.py copies it.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, JsonValue, PrivateAttr, field_validator, model_validator

from autopar.config.choices import option_fields
from autopar.config.device_names import is_lone_card
from autopar.config.overrides import LowPrecisionSection, PlanOverride
from autopar.options.values import (
    AnyCase,
    Count,
    Flag,
    Fraction,
    GbPerS,
    Gib,
    NonNegative,
    Positive,
    Rate,
    Section,
    Text,
    Whole,
)

JOB_FORMAT_VERSION = 1
MAX_DEVICES = 1 << 20
RANDOM_WEIGHTS = "random"


class OpCount(Section):
    """Forward figures that replace what the trace saw inside the matching modules of a layer."""

    match: Text
    layer_kind: Text = "*"
    flops_per_token: NonNegative | None = None
    bytes_per_token: NonNegative | None = None
    saved_bytes_per_token: NonNegative | None = None


class ModelSection(Section):
    pretrained_model_name_or_path: Text | None = Field(
        None, validation_alias=AliasChoices("pretrained_model_name_or_path", "model_name_or_path")
    )
    """A preset, hub id, folder or config file."""
    name: Text | None = None
    """A registered `ModelSpec`."""
    module: Text | None = None
    """A module or `.py` file to import first, which registers specs."""
    revision: Text | None = None
    """A hub model's branch, tag or commit; by default, `main`."""
    weights: Text | None = None
    """A checkpoint folder to start from, or `random` to train from scratch; by default, the model's own."""
    config_overrides: dict[str, JsonValue] = Field(default_factory=dict)
    """Fields of the model's config."""
    attn_implementation: Annotated[Literal["sdpa", "eager"], AnyCase] = "sdpa"
    """`eager` is unfused, and keeps the sequence x sequence scores."""
    op_counts: tuple[OpCount, ...] = ()
    """[Figures that replace traced ones](models.md#op-counts)."""

    @model_validator(mode="before")
    @classmethod
    def _prefer_long_spelling(cls, tree: Any) -> Any:
        if isinstance(tree, dict) and "pretrained_model_name_or_path" in tree:
            return {key: value for key, value in tree.items() if key != "model_name_or_path"}
        return tree

    @model_validator(mode="after")
    def _names_one_model(self) -> Self:
        if (self.name is None) == (self.pretrained_model_name_or_path is None):
            raise ValueError(
                "state exactly one of pretrained_model_name_or_path (a preset, hub id, folder or "
                "config file) and name (a registered ModelSpec)"
            )
        return self


class Oversubscription(Section):
    """The links out of a switch carry 1 / ratio of what its nodes can send."""

    ratio: Annotated[Positive, Field(ge=1)]
    nodes_per_switch: Count


class ClusterSection(Section):
    device: Text
    """A name from the [catalog](../autopar/hardware/devices.yaml), the name that the driver reports, or your
    own. A bare `a100` or `h100` is the 80 GB SXM part; results name the part. `cpu` is processes on this
    machine."""
    nodes: Count = 1
    """Machines in the cluster."""
    devices_per_node: Count = 8
    """The default is 1 for an RTX card, an A10, an L4 or a T4."""
    memory_gib: Gib | None = None
    """The memory of one device."""
    tflops: Rate | None = None
    """The dense peak rate in 16 bits."""
    fp8_tflops: Rate | None = None
    """The dense peak rate in float8."""
    fp32_tflops: Rate | None = None
    """The dense peak rate in fp32."""
    memory_gb_per_s: GbPerS | None = None
    """Memory bandwidth."""
    intra_node_gb_per_s: GbPerS | None = None
    """The link speed within a node, for each device, each way."""
    inter_node_gb_per_s: GbPerS | None = None
    """The link speed between nodes, for each device, each way."""
    node_network_gb_per_s: GbPerS | None = None
    """Instead of `inter_node_gb_per_s`: the network of a whole node, each way, as clouds quote it. 3,200 Gb/s
    is 400."""
    nvlink_domain: Count | None = None
    """The devices that share the fast links; by default, one node's. It is 72 in a GB200 or GB300 NVL72,
    whose `devices_per_node` is 4. A job takes [equally many nodes from each domain](cost-model.md#links)."""
    oversubscription: Oversubscription | None = None
    """With `{ratio: 4, nodes_per_switch: 16}`, a quarter of what those nodes can send may leave their
    switch."""
    host_memory_gib: Gib | None = None
    """A node's memory, for `offload`; by default 128 for each device, or 223 beside a Grace."""
    host_link_gb_per_s: GbPerS | None = None
    """The link from the host to each device, each way; by default 32, or 225 beside a Grace."""
    scan_kernels: Flag = False
    """Whether [the kernels of recurrent mixers](attention.md#scans) are installed on the cluster."""
    profile: Text | None = None
    """A file from [`autopar profile`](calibration.md#profile), with measured rates."""
    calibration: Text | dict[str, JsonValue] | None = None
    """A file from [`autopar calibrate`](calibration.md#calibrate) or `measure`, which applies on top of the
    profile. A plan may hold [its study's calibration](calibration.md#learning-from-a-studys-runs) here
    instead."""
    memory_margin: Fraction = 0.02
    """The share of memory that a plan must leave free. The search also leaves room for [the estimate's
    error](uncertainty.md)."""

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node

    @model_validator(mode="after")
    def _has_one_lone_card(self) -> Self:
        if "devices_per_node" not in self.model_fields_set and is_lone_card(self.device):
            vars(self)["devices_per_node"] = 1  # It still counts as unstated, and so follows the device.
        return self

    @model_validator(mode="after")
    def _within_limit(self) -> Self:
        if self.devices > MAX_DEVICES:
            raise ValueError(f"{self.devices:,} devices are over the limit of {MAX_DEVICES:,}")
        return self

    @model_validator(mode="after")
    def _states_one_network(self) -> Self:
        if self.node_network_gb_per_s and self.inter_node_gb_per_s:
            raise ValueError(
                "state either inter_node_gb_per_s (of one device) or node_network_gb_per_s (of a whole "
                "node), and set the other to null"
            )
        return self

    @model_validator(mode="after")
    def _domain_holds_whole_nodes(self) -> Self:
        if self.nvlink_domain and self.nvlink_domain % self.devices_per_node:
            raise ValueError(
                f"nvlink_domain is {self.nvlink_domain}, which is not a whole number of nodes of "
                f"{self.devices_per_node} devices; state the devices in one domain, such as 72, or correct "
                "devices_per_node"
            )
        return self


class LoraSection(Section):
    rank: Count = Field(8, validation_alias=AliasChoices("rank", "r"))
    """The rank of each adapter."""
    alpha: Positive | None = Field(None, validation_alias=AliasChoices("alpha", "lora_alpha"))
    """An adapter's output is scaled by alpha / rank; by default, alpha is twice the rank."""
    target_modules: Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """Names or globs, such as `q_proj`; by default `all-linear`, which is every linear of the layers."""
    dropout: Fraction = Field(0.0, validation_alias=AliasChoices("dropout", "lora_dropout"))
    """Dropout on each adapter's input."""
    modules_to_save: tuple[Text, ...] = ()
    """Modules that are trained in full, and saved with the adapter."""
    use_rslora: Flag = False
    """Scale by alpha / sqrt(rank) instead."""
    merge: Flag = False
    """Also save the base with the adapter added in."""

    @field_validator("target_modules", mode="before")
    @classmethod
    def _all_linear_is_the_default(cls, value: Any) -> Any:
        return None if value in ("all-linear", ["all-linear"], ("all-linear",)) else value


_TrainingOptions: Any = option_fields("training")
_DtypeOptions: Any = option_fields("training.dtypes")
_AcceleratorOptions: Any = option_fields("accelerator")


class DtypesSection(_DtypeOptions):
    """The formats in which the states are stored."""

    frozen_weights: Annotated[Literal["auto", "fp32", "nf4", "int4"], AnyCase] = "auto"
    """How a [frozen base](lora.md#the-frozen-base) is stored. `auto` is the compute precision, because
    a search never quantizes a model."""

    @model_validator(mode="before")
    @classmethod
    def _has_keys(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise ValueError(
                f"expected a value for each state that you mean, of {', '.join(cls.model_fields)}, "
                "such as {gradients: auto, optimizer_states: bf16}"
            )
        return value


class TrainingSection(_TrainingOptions):
    seq_len: Count
    """Tokens in a sequence."""
    global_batch_size: Count
    """Sequences in a step; the search never changes it."""
    precision: Annotated[Literal["fp32", "bf16", "fp16", "fp8"], AnyCase] = "bf16"
    """The compute precision. `fp8` is bf16, with float8 matmuls in the layers."""
    dtypes: DtypesSection = Field(default_factory=DtypesSection)
    steps: Count = 1000
    """Optimizer steps in the run."""
    epochs: Positive | None = None
    """Instead of `steps`: [passes over the data](data.md#epochs-and-validation), which may be a fraction."""
    max_grad_norm: NonNegative | None = 1.0
    """The norm at which gradients are clipped."""
    checkpoint_every: Whole = 500
    """Steps between [checkpoints](running.md#checkpoints); with 0, only at the end and on SIGTERM."""
    checkpoints_kept: Count = 3
    """How many of the newest checkpoints stay on disk."""
    validate_every: Whole = 100
    """Steps between losses on the validation data; with 0, only at the end."""
    validation_steps: Count | None = None
    """The most batches that a validation reads; by default, one pass."""
    tensorboard: Flag = False
    """Also write the metrics to `tensorboard/` in `output_dir`."""
    timeout_s: Annotated[Positive, Field(le=10**6)] = 600.0
    """A step that takes longer [ends the run](running.md#dead-and-hung-ranks); loading and saving get 5 times
    as long."""
    on_oom: Annotated[Literal["step_down", "stop"], AnyCase] = "step_down"
    """Whether a run that [runs out of memory](running.md#out-of-memory) goes on under a safer plan, or
    ends."""
    output_dir: Text = "out"
    """The folder for checkpoints, metrics and the trained model."""
    save_dtype: Annotated[Literal["auto", "fp32", "bf16", "fp16"], AnyCase] = "auto"
    """The format of the trained model. With `auto`, each tensor keeps the dtype that it has in the base."""
    save_without_overrides: Flag = False
    """Train with `plan_overrides` that change the mathematics, though [the saved
    model](saving.md#overrides) will lack them."""
    seed: Whole = 0
    """Seeds the random weights, the dropout and the order of the rows."""
    freeze: tuple[Text, ...] = ()
    """Globs of parameters or modules that do not train, such as `model.layers.0`."""
    lora: LoraSection | None = None
    """With this section, even an empty one, only [adapters](lora.md#loras-options) train."""
    reference_model: Flag = False
    """Leave room and time for [a frozen reference model](parallel-model.md#a-reference-model) in your own
    loop. It needs engine `torch`."""
    router_bias_rate: NonNegative = 1e-3
    """How far a step moves the balancing bias of a router that has one."""
    low_precision: LowPrecisionSection = Field(default_factory=LowPrecisionSection)
    """Its `dtype_schemes` are [number formats](overrides.md#built-in-families), by name."""
    vision_tokens: Whole = 0
    """Patches that pass through the vision tower for each sequence. With 0, they are counted from the data's
    [images](images.md)."""
    expert_imbalance: Annotated[Positive, Field(ge=1)] = 1.1
    """The busiest expert-parallel rank's load over the mean. It is 1 for a benchmark that forces its router
    to be balanced."""

    @model_validator(mode="before")
    @classmethod
    def _states_one_duration(cls, tree: Any) -> Any:
        if not isinstance(tree, dict) or tree.get("epochs") is None:
            return tree
        if tree.get("steps") is not None:
            raise ValueError("both steps and epochs are stated; remove one, or set it to null")
        return {key: value for key, value in tree.items() if key != "steps"}


class OptimizerSection(Section):
    name: Annotated[Literal["adamw", "muon", "sgd"], AnyCase] = "adamw"
    """It decides how many states are priced, so a job without it gets a warning."""
    lr: NonNegative = 3e-4
    """The highest learning rate."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: Positive = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegative = 0.0
    """The rate of weight decay."""
    no_decay: tuple[Text, ...] = ()
    """Parameters that are not decayed: globs of their names, or the roles `norm`, `bias` and `embedding`."""
    momentum: Fraction | None = None
    """With it, SGD keeps one state for each parameter. Muon's default is 0.95."""
    warmup_steps: Whole = 0
    """Steps over which the rate rises to `lr`."""
    warmup_ratio: Annotated[NonNegative, Field(le=1)] | None = None
    """Instead of `warmup_steps`: a share of `training.steps`, rounded up."""
    schedule: Annotated[Literal["constant", "linear", "cosine", "wsd"], AnyCase] = "constant"
    """How the rate changes after the warm-up."""
    min_lr: NonNegative = 0.0
    """The rate at which a decay ends."""

    @model_validator(mode="after")
    def _decays_downwards(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"min_lr {self.min_lr:g} is above lr {self.lr:g}; lower it")
        return self

    @model_validator(mode="after")
    def _states_one_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("both warmup_steps and warmup_ratio are stated; keep one")
        return self

    def warmup_of(self, steps: int) -> int:
        """The warm-up steps of a run of `steps`. A ratio is rounded up, as Transformers rounds it."""
        return math.ceil(steps * self.warmup_ratio) if self.warmup_ratio else self.warmup_steps


class DataSection(Section):
    path: Text | None = None
    """JSON Lines or Parquet files to train on."""
    validation_path: Text | None = None
    """Such files for the validation loss."""
    dataset: Text | None = None
    """Instead of `path`: a hub id, folder or file for the `datasets` library."""
    dataset_config: Text | None = None
    """The dataset's subset."""
    split: Text | None = None
    """The dataset's split to train on; by default, `train`."""
    validation_split: Text | None = None
    """Its split for the validation loss."""
    validation_fraction: Fraction | None = None
    """Instead of a validation file or split: the share of the rows that is held out."""
    synthetic: Flag = False
    """Instead of `path`: train on random tokens, to try a plan."""
    tokenizer: Text | None = None
    """A folder or hub id; by default, the model's."""
    chat_template: Annotated[str, Field(min_length=1)] | None = None
    """A Jinja file, the name of one of the tokenizer's templates, or a template's text; by default, the
    tokenizer's."""
    too_long: Annotated[Literal["auto", "truncate", "drop"], AnyCase] = "auto"
    """What becomes of a conversation or labelled row over `seq_len`. With `auto` it is cut, unless that loses
    over 5% of the tokens to learn."""
    shuffle: Flag = True
    """Take the rows in a seeded random order."""
    packing: Flag = False
    """Put several documents in a sequence, instead of padding."""
    images: Flag = True
    """If false, the rows' [image columns](images.md) are ignored."""

    @property
    def has_validation(self) -> bool:
        return bool(self.validation_path or self.validation_split or self.validation_fraction)

    @model_validator(mode="after")
    def _names_one_source(self) -> Self:
        for first, second in (
            ("path", "dataset"),
            ("path", "synthetic"),
            ("dataset", "synthetic"),
            ("validation_path", "validation_split"),
            ("validation_path", "validation_fraction"),
            ("validation_split", "validation_fraction"),
            ("synthetic", "validation_fraction"),
        ):
            if getattr(self, first) and getattr(self, second):
                raise ValueError(f"both {first} and {second} are stated; keep one")
        for key in ("dataset_config", "split", "validation_split"):
            if getattr(self, key) and not self.dataset:
                raise ValueError(f"{key} is a part of a dataset; state dataset, or remove {key}")
        return self


class AcceleratorSection(_AcceleratorOptions):
    """Every key here is an option of the plan."""


class SearchSection(Section):
    space: Text = "default"
    """A [search space](search.md#spaces), by name or path."""
    min_fit_probability: Fraction = 0.95
    """The search ranks only plans with at least this [chance of fitting](uncertainty.md); 0 ranks all that
    fit."""
    study: Text | None = None
    """Written by `apply`: the study in which `train` [records its run](running.md#what-the-study-learns)."""
    storage: Text | None = None
    """Written by `apply`: where that study is stored."""
    chosen: dict[str, JsonValue] | None = None
    """Written by `apply`: the value that the search chose for each key. `train` [may
    change](running.md#out-of-memory) those keys."""
    among: dict[str, JsonValue] | None = None
    """Written by `apply`: the list, or `auto`, that the job stated for a chosen key."""


@dataclass(frozen=True)
class Origin:
    """The file that a job came from. It is left out of comparisons, so a renamed job equals the original."""

    file_name: str | None = field(default=None, compare=False)


class Job(Section):
    """A validated job. Make one with `autopar.load_job`."""

    version: Count = JOB_FORMAT_VERSION
    """The job format."""
    model: ModelSection
    cluster: ClusterSection
    engine: Annotated[Literal["torch", "torchtitan", "megatron", "transformers", "deepspeed"], AnyCase] = (
        "torch"
    )
    """What will run the plan. `torch` is autopar itself. A search keeps to [the engine's
    rules](other-trainers.md#engines-rules)."""
    training: TrainingSection
    optimizer: OptimizerSection = Field(default_factory=OptimizerSection)
    data: DataSection = Field(default_factory=DataSection)
    accelerator: AcceleratorSection = Field(default_factory=AcceleratorSection)
    plan_overrides: tuple[PlanOverride, ...] = ()
    """[Changes to the modules and their placements](overrides.md)."""
    codegen: Flag = True
    """Use a generated bundle when training."""
    search: SearchSection = Field(default_factory=SearchSection)

    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _origin: Origin = PrivateAttr(default_factory=Origin)

    @field_validator("version")
    @classmethod
    def _is_known_version(cls, version: int) -> int:
        if version > JOB_FORMAT_VERSION:
            raise ValueError(f"this autopar reads job format {JOB_FORMAT_VERSION}; upgrade it")
        return version

    @model_validator(mode="after")
    def _runs_its_reference_model(self) -> Self:
        if self.training.reference_model and self.engine != "torch":
            raise ValueError(f"training.reference_model needs engine torch, but engine is {self.engine}")
        return self

    def to_dict(self) -> dict[str, Any]:
        """The keys that were stated, as `load_job` takes them, with absolute paths."""
        return self.model_dump(mode="json", exclude_unset=True)


def folder_of(job: Job) -> Path:
    """Return the folder of the job's file, or the working directory at the time that a mapping was loaded."""
    return job._folder


def without_file_name(job: Job) -> Job:
    """Return a copy for a job that differs from its file, and so must leave that file's bundle alone."""
    copy = job.model_copy()
    copy._origin = Origin()
    return copy


def file_name_of(job: Job) -> str | None:
    """Return the name of the job's file, or None if it was loaded from a mapping."""
    return job._origin.file_name
