"""The engines that run the model code of Transformers under its Trainer."""

from dataclasses import dataclass

from autopar.cost.engines.fsdp2 import TorchtitanProfile


@dataclass(frozen=True, kw_only=True)
class TransformersProfile(TorchtitanProfile):
    fused: tuple[str, ...] = ()
