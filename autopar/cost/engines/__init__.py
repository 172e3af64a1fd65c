"""How each engine spends time and memory. What each can run is in plan/engines."""

from autopar.cost.engines.base import CostProfile
from autopar.cost.engines.deepspeed import DeepSpeedProfile
from autopar.cost.engines.fsdp2 import TorchProfile, TorchtitanProfile
from autopar.cost.engines.megatron import MegatronProfile
from autopar.cost.engines.trainer import TransformersProfile
from autopar.plan.engines import Engine

PROFILES: dict[str, CostProfile] = {
    "torch": TorchProfile(),
    "torchtitan": TorchtitanProfile(),
    "megatron": MegatronProfile(),
    "transformers": TransformersProfile(),
    "deepspeed": DeepSpeedProfile(),
}


def profile_of(engine: Engine) -> CostProfile:
    return PROFILES[engine.name]


__all__ = ["PROFILES", "CostProfile", "profile_of"]
