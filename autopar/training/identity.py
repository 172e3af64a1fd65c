"""What makes two runs the same run, so that one may resume the other. No plan is part of it."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autopar.compat.hugging_face import PROVENANCE_KEYS
from autopar.config.job import Job
from autopar.config.lora import adapter_settings
from autopar.data import ROWS_VERSION
from autopar.data.clock import today
from autopar.errors import InputError
from autopar.models.source import source_of
from autopar.weights.files import fingerprint_of

_FIXED_TRAINING = {"seq_len", "global_batch_size", "seed", "freeze"}
_FREE_TRAINING = {"precision", "max_grad_norm", "router_bias_rate", "low_precision", "save_dtype"}
_INCIDENTAL_CONFIG = (*PROVENANCE_KEYS, "use_cache")
_MOST_SHOWN = 4
CHECKPOINT_FORMAT_VERSION = 2
DATA_KEY = "the fingerprint of the data"
FROZEN_KEY = "training.dtypes.frozen_weights"


@dataclass(frozen=True)
class Beginning:
    """What a resumed run takes from its checkpoint, since its job does not state it."""

    format: int = CHECKPOINT_FORMAT_VERSION  # Of its first checkpoint, whose defaults it keeps.
    rows_version: int = ROWS_VERSION  # How its rows become tokens.
    hub_pin: dict[str, Any] | None = None  # The commit of a hub model, as `resolve_weights` records it.
    date: str | None = field(default_factory=today)  # For its chat template. Format 1 did not record it.


@dataclass(frozen=True)
class Identity:
    """A run's settings by dotted key. A resume refuses a change in `fixed`, and notes one in `free`."""

    fixed: dict[str, Any]
    free: dict[str, Any]
    beginning: Beginning = field(default_factory=Beginning)

    def check(self, saved: "Identity", folder: Path) -> None:
        if changes := _changes(saved.fixed, self.fixed):
            raise InputError(
                f"{folder} belongs to another run: {changes}. Restore that, or choose another "
                "training.output_dir; to start from a trained model, name its final folder as the model"
            )

    def saves_as(self, saved: "Identity") -> bool:
        """Whether the saved run has written all that this one would."""
        dtype = self.free["training.save_dtype"]
        lacks_merged = self.free.get("training.lora.merge") and not saved.free.get("training.lora.merge")
        return saved.free.get("training.save_dtype", dtype) == dtype and not lacks_merged

    def changes_since(self, saved: "Identity") -> str:
        return _changes({key: saved.free.get(key, value) for key, value in self.free.items()}, self.free)


def identity_of(job: Job, weights: Path | None, data_fingerprint: str, beginning: Beginning) -> Identity:
    config = ({} if job.model.name else source_of(job.model).config) | job.model.config_overrides
    lora, frozen = job.training.lora, job.training.dtypes.frozen_weights
    fixed = {
        "model": {
            "name": job.model.name,
            "config": {key: value for key, value in config.items() if key not in _INCIDENTAL_CONFIG},
        },
        "training": job.training.model_dump(mode="json", include=_FIXED_TRAINING)
        | {"lora": lora and adapter_settings(lora)},
        "the quantization of the base": frozen if frozen == "nf4" else None,
        "optimizer": {"name": job.optimizer.name},
        "data": {"shuffle": job.data.shuffle, "packing": job.data.packing},
        "the fingerprint of the pretrained weights": weights and fingerprint_of(weights),
        DATA_KEY: data_fingerprint,
    }
    free = {
        "training": job.training.model_dump(mode="json", include=_FREE_TRAINING)
        | ({"lora": lora.model_dump(include={"dropout", "merge"})} if lora else {}),
        FROZEN_KEY: frozen,
        "optimizer": job.optimizer.model_dump(mode="json", exclude={"name"}),
    }
    # As they come back from a file; a config may hold an infinity, which JSON has no number for.
    fixed, free = (_flat(json.loads(json.dumps(tree), parse_constant=str)) for tree in (fixed, free))
    return Identity(fixed, free, beginning)


def _flat(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in tree.items():
        values |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return values


def _changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    changes = [
        f"{key} was {json.dumps(old.get(key))[:60]} and is {json.dumps(new.get(key))[:60]}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    more = [f"and {len(changes) - _MOST_SHOWN} more"] if len(changes) > _MOST_SHOWN else []
    return "; ".join(changes[:_MOST_SHOWN] + more)
