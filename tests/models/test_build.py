import pytest
from torch import nn

from autopar.errors import InputError
from autopar.graph.cache import graph_of
from autopar.models.anatomy import is_linear
from tests.helpers import job, tiny


def test_a_new_depth_carries_the_lists_by_layer_along():
    config = tiny("gemma2", layer_types=["sliding_attention", "full_attention"] * 2)
    graph = graph_of(job(config, model={"config_overrides": {"num_hidden_layers": 5}}))
    assert graph.layer_counts == {"sliding_dense": 3, "dense": 2}


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"model": {"config_overrides": {"hiden_size": 8}}}, "did you mean hidden_size"),
        ({"model": {"config_overrides": {"hidden_size": "wide"}}}, "rejects the config"),
        ({"model": {"config_overrides": {"model_type": "lama"}}}, "did you mean llama"),
        ({"model": {"config_overrides": {"num_hidden_layers": 5000}}}, "over the limit"),
        ({"training": {"freeze": ["model.layer"]}}, "matches no parameter"),
        ({"training": {"freeze": ["*"]}}, "no trainable parameter"),
    ],
)
def test_a_model_that_cannot_be_built_says_why(sections, words):
    with pytest.raises(InputError, match=words):
        graph_of(job(**sections))


def test_a_subclass_is_linear_only_if_it_computes_the_same():
    class Rewritten(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T + (0 if self.bias is None else self.bias)

    class Clamped(nn.Linear):
        def forward(self, x):
            return nn.Linear.forward(self, x).clamp(-30, 30)

    class Scaled(nn.Linear):
        scale = 1.0

        def forward(self, x):
            return nn.Linear.forward(self, x) * self.scale

    assert [is_linear(kind(2, 2)) for kind in (Rewritten, Clamped, Scaled)] == [True, False, False]
