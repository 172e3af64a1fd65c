"""The part of `training.lora` by which checkpoints and bundles recognise their job."""

from typing import Any

from autopar.config.job import LoraSection


def adapter_settings(lora: LoraSection) -> dict[str, Any]:
    """Returns the keys that define the trained function, which dropout and merging do not.

    A key at its default is left out if stored files may lack it, so that they still match.
    """
    always = lora.model_dump(mode="json", include={"rank", "alpha", "target_modules"})
    return always | lora.model_dump(mode="json", exclude={"dropout", "merge"}, exclude_defaults=True)
