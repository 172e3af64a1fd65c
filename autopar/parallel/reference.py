"""The frozen reference model of DPO and its relatives, as a second copy of the shards that training changes.

To run it, the copies change places with the model's own shards. It thus shares the plan, the gathered
weights and every frozen weight with the model, and with LoRA it costs only a copy of the adapters.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from autopar.parallel.balance import BIAS_NAME
from autopar.weights.shards import Shard


class Reference:
    def __init__(self, shards: list[Shard]) -> None:
        self._own = [
            shard for shard in shards if shard.tensor.requires_grad or shard.name.endswith(BIAS_NAME)
        ]
        self.shards = [replace(shard, tensor=shard.local.clone()) for shard in self._own]

    def update(self) -> None:
        for own, copy in zip(self._own, self.shards, strict=True):
            copy.local.copy_(own.local)

    @contextmanager
    def in_place_of_the_model(self) -> Iterator[None]:
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        for own, copy in zip(self._own, self.shards, strict=True):
            held = own.local.clone()
            own.local.copy_(copy.local)
            copy.local.copy_(held)
