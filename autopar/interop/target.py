"""What the exporters share: the plan to write, and the list of what a target cannot express."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from autopar.config.job import Job
from autopar.graph.no_decay import undecayed_names
from autopar.interop.run_settings import start_timeout_s, weights_of
from autopar.interop.shapes import ROPE_KEY, config_of, rope_in, shape_in
from autopar.plan.plan import Plan
from autopar.plan.workload import Workload

CLUSTER_COMMENT = "Cluster (autopar job format 1): "
NO_CLIPPING = 1e9  # A limit that no gradient norm reaches, for a trainer that always clips.


@dataclass
class Export:
    workload: Workload
    plan: Plan
    refusals: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def job(self) -> Job:
        return self.workload.job

    @cached_property
    def config(self) -> Any:
        return config_of(self.job.model)

    @cached_property
    def whole_config(self) -> Any:
        """With the configs of any towers, where `config` is only the text model's."""
        from autopar.models.configs import load_config

        return load_config(self.job.model)

    @cached_property
    def shape(self) -> dict[str, Any]:
        return shape_in(self.config)

    @cached_property
    def rope(self) -> dict[str, Any]:
        return rope_in(self.config)

    @property
    def warmup_steps(self) -> int:
        """Exports state steps, since trainers round a ratio in different ways."""
        return self.job.optimizer.warmup_of(self.job.training.steps)

    @property
    def start_timeout_s(self) -> int:
        return start_timeout_s(self.job)

    @cached_property
    def undecayed(self) -> set[str]:
        """The parameters that the job spares. Without weight decay, there is nothing to spare them from."""
        optimizer = self.job.optimizer
        names = undecayed_names(self.workload.graph, optimizer.no_decay)
        return names if optimizer.weight_decay else set()

    @property
    def balance_coefficient(self) -> float:
        """The weight of the routers' balance loss, or 0 where the config does not turn it on."""
        is_on = getattr(self.config, "output_router_logits", False)
        return getattr(self.config, "router_aux_loss_coef", 0.0) if is_on else 0.0

    @property
    def assumes_even_routing(self) -> bool:
        return bool(self.shape["num_experts"]) and self.job.training.expert_imbalance == 1

    @property
    def forces_balance(self) -> bool:
        """Forced balance overrides the routers, so it is written only where the run learns nothing anyway."""
        return self.assumes_even_routing and self.job.data.synthetic

    def note_own_weights(self) -> None:
        """For a launch that does not load the job's weights."""
        if weights := weights_of(self.job):
            revision = f" at {self.job.model.revision!r}" if self.job.model.revision else ""
            self.notes.append(
                f"the export starts from random weights; to start from {weights.name!r}{revision}, "
                "give the trainer those weights in its checkpoint settings"
            )

    def note_data_left_out(self, reason: Exception) -> None:
        self.notes.append(
            f"the export does not hold the job's data, since {reason}; "
            "it will not train until you give the trainer its data and tokenizer"
        )

    def refuse_rope(self, settings: dict[str, Any]) -> None:
        listed = ", ".join(f"{key} {value!r}" for key, value in settings.items())
        plain = json.dumps({"rope_type": "default", "rope_theta": int(self.rope["rope_theta"])})
        self.refuse_if(
            settings,
            f"the model's rotary {listed}; dropping that changes the model",
            f"model.config_overrides.{ROPE_KEY}='{plain}'",
        )

    def refuse_if(self, condition: Any, what: str, setting: str) -> None:
        if condition:
            self.refusals.append(f"{what} (--set {setting})")

    def refuse_overrides(self) -> None:
        """Refuses every override that does more than state placements."""
        for index, entry in enumerate(self.job.plan_overrides):
            target = entry.replace_module or entry.local_compute_fn or entry.inner_wrapper
            self.refuse_if(
                target, f"plan_overrides.{index}, {target and target['_target_']}", "plan_overrides=[]"
            )

    def header(self, version: str, *lines: str) -> str:
        """Comment lines. A name is escaped, so that no character of it ends its line."""
        cluster = self.job.to_dict()["cluster"] | {
            key: getattr(self.job.cluster, key) for key in ("nodes", "devices_per_node")
        }
        portable = {key: value for key, value in cluster.items() if key not in ("profile", "calibration")}
        all_lines = [
            f"Written by autopar for {version}.",
            f"Plan: {self.plan.describe()}",
            f"Model: {json.dumps(self.job.model.pretrained_model_name_or_path)}",
            CLUSTER_COMMENT + json.dumps(portable),
            *lines,
        ]
        inert = (line.replace("<", "\\u003c").replace(">", "\\u003e") for line in all_lines)
        return "".join(f"# {line}\n" for line in inert)


class Exporter(Protocol):
    """A module or object that writes one format."""

    VERSION: str
    ENGINE: str  # The engine that prices it, and whose rules it must keep.
    OTHER_ENGINES: tuple[str, ...]  # It keeps a job's engine that is one of these.
    IMPLIED: dict[str, Any]  # Options that it always runs with, by key. A job may leave them unstated.
    TAKES_ROWS: bool  # It trains Transformers' own model, also with LoRA, on rows that autopar tokenizes.
    OPTIONS: tuple[str, ...]  # Those that it writes besides the usual ones. Any other is refused.
    WRITES_LAUNCH: bool  # It also writes the job's data, tokenizer and checkpoint settings.
    SEARCH_SETTING: str  # The --set under which a search offers only plans that it can write.

    def check(self, export: Export) -> None:
        """Records what the target cannot express."""

    def write(self, export: Export) -> str: ...
