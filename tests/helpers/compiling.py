"""Compiling without Inductor, which is slow."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch._dynamo.backends.debugging import aot_eager


@contextmanager
def without_inductor():
    """Yields the graphs as they are compiled. `aot_eager` chooses what to save as Inductor does."""
    compile, graphs = torch.compile, []

    def backend(graph, inputs):
        graphs.append(graph)
        return aot_eager(graph, inputs)

    torch.compiler.reset()
    with patch.object(torch, "compile", lambda function, **options: compile(function, backend=backend)):
        yield graphs
