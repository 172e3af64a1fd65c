import sys

import pytest
import yaml
from torch import nn

from autopar.config.loading import load_job
from autopar.errors import InputError
from autopar.graph.cache import graph_of
from autopar.models.spec import ModelSpec, get_spec, register_spec
from tests.helpers import job, job_tree, spec_job
from tests.helpers.plain_model import Config, Model, build

USERS_MODULE = """
from autopar.models.spec import ModelSpec, register_spec
from tests.helpers.plain_model import Config
SPEC = ModelSpec("{name}", model=Config(depth=5))
"""


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "neither"),
        ({"build_model_fn": build, "model": Config(1)}, "both"),
        ({"model": object()}, "build"),
        ({"model": Config(1), "supported_axes": ("ttp",)}, "did you mean tp"),
    ],
)
def test_a_malformed_spec_is_refused(fields, words):
    with pytest.raises(InputError, match=words):
        ModelSpec("mine", **fields)


def test_a_name_is_taken_once():
    register_spec("plain", ModelSpec("plain", build_model_fn=build))
    with pytest.raises(InputError, match="already registered"):
        register_spec("plain", ModelSpec("plain", model=Config(1)))
    with pytest.raises(InputError, match="did you mean plain"):
        get_spec("plane")


@pytest.mark.parametrize(
    ("model", "depth"),
    [({"name": "plain", "config_overrides": {"depth": 4}}, 4), ({"name": "plain-declared"}, 2)],
)
def test_a_plain_model_is_read_in_both_forms(model, depth):
    graph = graph_of(job(None, model=model))
    assert graph.parameter_count == sum(p.numel() for p in Model(depth=depth).parameters())
    assert graph.layer_counts == {"dense": depth}
    assert {block.path for block in graph.blocks if block.splits} == {"attention", "mlp"}
    assert set(graph.unsupported) == {"ep"}


def test_an_entry_point_supplies_a_spec(tmp_path, monkeypatch):
    (tmp_path / "plugin_models.py").write_text(USERS_MODULE.format(name="installed"))
    metadata = tmp_path / "plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[autopar.specs]\ninstalled = plugin_models:SPEC\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert len(graph_of(job(None, model={"name": "installed"})).layers) == 5


def job_beside(folder, module, name):
    (folder / "job.yaml").write_text(yaml.safe_dump(job_tree(None, model={"name": name, "module": module})))
    return load_job(folder / "job.yaml")


@pytest.mark.parametrize(("name", "module"), [("by_file", "by_file.py"), ("by_name", "by_name")])
def test_a_module_beside_the_job_supplies_a_spec(tmp_path, monkeypatch, name, module):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / f"{name}.py").write_text(USERS_MODULE.format(name=name) + "register_spec(SPEC.name, SPEC)")
    assert len(graph_of(job_beside(tmp_path, module, name)).layers) == 5


@pytest.mark.parametrize(
    ("module", "words"),
    [("broken.py", "ZeroDivisionError"), ("absent.py", "absent.py"), ("json.py", "rename the file")],
)
def test_a_module_that_fails_says_why(tmp_path, monkeypatch, module, words):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "broken.py").write_text("1 / 0")
    (tmp_path / "json.py").write_text("")
    with pytest.raises(InputError, match=rf"model\.module.*{words}"):
        graph_of(job_beside(tmp_path, module, "any"))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (dict, "not a torch.nn.Module"),
        (lambda: 1 / 0, "failed to build"),
        (lambda: nn.Linear(2, 2), "ModuleList"),
    ],
)
def test_a_spec_that_builds_no_usable_model_says_why(make, words):
    with pytest.raises(InputError, match=words):
        graph_of(spec_job(make))


@pytest.mark.parametrize("container", ["sequential", "dict", "flat"])
def test_layers_are_found_in_any_container(container):
    class Other(Model):
        def __init__(self):
            super().__init__()
            named = {f"layer{index}": layer for index, layer in enumerate(self.layers)}
            self.layers = nn.ModuleDict(named) if container == "dict" else nn.Sequential(*named.values())

        def forward(self, input_ids):
            x = self.embed(input_ids)
            for layer in self.layers.children():
                x = layer(x)
            return self.head(self.norm(x))

    def flat():
        model = Model()
        return nn.Sequential(model.embed, *model.layers, model.norm, model.head)

    graph = graph_of(spec_job(flat if container == "flat" else Other))
    assert (graph.layer_counts, graph.parameter_count) == ({"dense": 3}, 54_176)
