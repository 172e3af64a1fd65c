"""The trainers that autopar plans for: what each supports, and the rules that it checks as it starts."""

from autopar.plan.engines.base import Engine
from autopar.plan.engines.deepspeed import DeepSpeed
from autopar.plan.engines.megatron import Megatron
from autopar.plan.engines.pytorch import Torch
from autopar.plan.engines.torchtitan import Torchtitan
from autopar.plan.engines.transformers import Transformers

ENGINES: dict[str, Engine] = {
    engine.name: engine for engine in (Torch(), Torchtitan(), Megatron(), Transformers(), DeepSpeed())
}

__all__ = ["ENGINES", "Engine"]
