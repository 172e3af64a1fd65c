"""The job: the one file that configures everything."""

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
    name: Text | None = None
    module: Text | None = None
    revision: Text | None = None  # A hub model's branch, tag or commit.
    weights: Text | None = None  # A folder to load them from, or RANDOM_WEIGHTS.
    config_overrides: dict[str, JsonValue] = Field(default_factory=dict)
    attn_implementation: Annotated[Literal["sdpa", "eager"], AnyCase] = "sdpa"
    op_counts: tuple[OpCount, ...] = ()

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
    nodes: Count = 1
    devices_per_node: Count = 8
    memory_gib: Gib | None = None
    tflops: Rate | None = None
    fp8_tflops: Rate | None = None
    fp32_tflops: Rate | None = None
    memory_gb_per_s: GbPerS | None = None
    intra_node_gb_per_s: GbPerS | None = None
    inter_node_gb_per_s: GbPerS | None = None
    node_network_gb_per_s: GbPerS | None = None  # Of a whole node, instead of inter_node_gb_per_s.
    nvlink_domain: Count | None = None  # The devices that share the fast links; by default, one node's.
    oversubscription: Oversubscription | None = None
    host_memory_gib: Gib | None = None
    host_link_gb_per_s: GbPerS | None = None
    profile: Text | None = None
    # A file, or the calibration itself, as a plan carries the one that its study's runs gave.
    calibration: Text | dict[str, JsonValue] | None = None
    memory_margin: Fraction = 0.02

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
    alpha: Positive | None = Field(None, validation_alias=AliasChoices("alpha", "lora_alpha"))
    target_modules: Annotated[tuple[Text, ...], Field(min_length=1)] | None = None  # by default every linear
    dropout: Fraction = Field(0.0, validation_alias=AliasChoices("dropout", "lora_dropout"))
    modules_to_save: tuple[Text, ...] = ()  # These are trained in full, and saved with the adapter.
    use_rslora: Flag = False  # Scales by alpha / sqrt(rank), not alpha / rank.
    merge: Flag = False  # Also saves the base with the adapter added in.

    @field_validator("target_modules", mode="before")
    @classmethod
    def _all_linear_is_the_default(cls, value: Any) -> Any:
        return None if value in ("all-linear", ["all-linear"], ("all-linear",)) else value


_TrainingOptions: Any = option_fields("training")
_DtypeOptions: Any = option_fields("training.dtypes")
_AcceleratorOptions: Any = option_fields("accelerator")


class DtypesSection(_DtypeOptions):
    """The formats in which the states are stored."""

    # It is no option of the plan: `auto` is the compute precision, and a search never quantizes a model.
    frozen_weights: Annotated[Literal["auto", "fp32", "nf4", "int4"], AnyCase] = "auto"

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
    global_batch_size: Count
    precision: Annotated[Literal["fp32", "bf16", "fp16", "fp8"], AnyCase] = "bf16"
    dtypes: DtypesSection = Field(default_factory=DtypesSection)
    steps: Count = 1000
    epochs: Positive | None = None  # Instead of steps.
    max_grad_norm: NonNegative | None = 1.0
    checkpoint_every: Whole = 500
    checkpoints_kept: Count = 3
    validate_every: Whole = 100
    validation_steps: Count | None = None
    tensorboard: Flag = False
    timeout_s: Annotated[Positive, Field(le=10**6)] = 600.0
    on_oom: Annotated[Literal["step_down", "stop"], AnyCase] = "step_down"
    output_dir: Text = "out"
    save_dtype: Annotated[Literal["auto", "fp32", "bf16", "fp16"], AnyCase] = "auto"
    save_without_overrides: Flag = False  # Allows plan overrides that change what the saved model computes.
    seed: Whole = 0
    freeze: tuple[Text, ...] = ()
    lora: LoraSection | None = None
    reference_model: Flag = False  # Keeps a frozen copy of the model, for a loop of your own such as DPO.
    router_bias_rate: NonNegative = 1e-3
    low_precision: LowPrecisionSection = Field(default_factory=LowPrecisionSection)
    vision_tokens: Whole = 0
    expert_imbalance: Annotated[Positive, Field(ge=1)] = 1.1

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
    lr: NonNegative = 3e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    no_decay: tuple[Text, ...] = ()  # Globs of parameters, or roles such as norm and bias.
    momentum: Fraction | None = None
    warmup_steps: Whole = 0
    warmup_ratio: Annotated[NonNegative, Field(le=1)] | None = None
    schedule: Annotated[Literal["constant", "linear", "cosine", "wsd"], AnyCase] = "constant"
    min_lr: NonNegative = 0.0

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
    validation_path: Text | None = None
    dataset: Text | None = None
    dataset_config: Text | None = None
    split: Text | None = None
    validation_split: Text | None = None
    validation_fraction: Fraction | None = None  # The share of the rows that is held out for validation.
    synthetic: Flag = False
    tokenizer: Text | None = None
    chat_template: Annotated[str, Field(min_length=1)] | None = None  # A file, a name or Jinja text.
    too_long: Annotated[Literal["auto", "truncate", "drop"], AnyCase] = "auto"
    shuffle: Flag = True
    packing: Flag = False
    images: Flag = True  # If false, the rows' image columns are ignored, even for a model with a tower.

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
    min_fit_probability: Fraction = 0.95  # With 0, every plan that fits is ranked.
    # `apply` writes the rest: where the plan came from, and which of its keys `train` may change.
    study: Text | None = None
    storage: Text | None = None
    chosen: dict[str, JsonValue] | None = None  # By dotted key, the value that the search chose.
    among: dict[str, JsonValue] | None = None  # The list, or `auto`, that the job stated for a chosen key.


@dataclass(frozen=True)
class Origin:
    """The file that a job came from. It is left out of comparisons, so a renamed job equals the original."""

    file_name: str | None = field(default=None, compare=False)


class Job(Section):
    """A validated job. Make one with `autopar.load_job`."""

    version: Count = JOB_FORMAT_VERSION
    model: ModelSection
    cluster: ClusterSection
    engine: Annotated[Literal["torch", "torchtitan", "megatron", "transformers", "deepspeed"], AnyCase] = (
        "torch"
    )
    training: TrainingSection
    optimizer: OptimizerSection = Field(default_factory=OptimizerSection)
    data: DataSection = Field(default_factory=DataSection)
    accelerator: AcceleratorSection = Field(default_factory=AcceleratorSection)
    plan_overrides: tuple[PlanOverride, ...] = ()
    codegen: Flag = True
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
