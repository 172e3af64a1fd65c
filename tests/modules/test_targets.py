import pytest
import torch
import yaml
from torch import nn

import autopar
from autopar import InputError, ModuleFamily, ReplacementTarget, Selector, Variant, register_family
from autopar.modules.entries import replacement_of
from tests.helpers import job_tree
from tests.modules import user_code
from tests.modules.user_code import HERE, target

LINEAR = "autopar.modules.LowPrecisionLinear"
SCHEMES = {"narrow": {"weight_format": "int4", "act_format": "int8", "is_fake_quantize": True}}
NARROW = {"_target_": LINEAR, "low_precision_dtype_scheme": "narrow"}


@pytest.mark.parametrize(
    ("selectors", "variant"),
    [
        ({}, "Wrapped"),
        ({"mode": "redo"}, "Redone"),
        ({"kind": "redo"}, "Redone"),
        ({"kind": "half"}, "Halved"),
    ],
)
def test_selectors_and_their_aliases_resolve_to_a_variant_and_the_request_round_trips(selectors, variant):
    tree = target("Wrapped", **selectors)
    found = ReplacementTarget(tree)
    assert type(found.build(nn.ReLU())) is getattr(user_code, variant)
    assert found.baseline == f"{HERE}.Wrapped" and found.lossy == (variant == "Halved")
    assert found.to_dict() == tree and ReplacementTarget(found.to_dict()) == found


def test_a_variant_gets_the_selectors_that_it_takes_and_nested_targets_are_built():
    assert ReplacementTarget(target("Wrapped", mode="half", bits=4)).build(nn.ReLU()).bits == 4
    nested = target("Wrapped", after={"_target_": "torch.nn.LeakyReLU", "negative_slope": 0.5})
    assert ReplacementTarget(nested).build(nn.Identity())(torch.tensor(-2.0)) == -1


def test_a_constructor_that_takes_no_module_gets_its_attributes():
    linear = ReplacementTarget({"_target_": "torch.nn.Linear"}).build(nn.Linear(3, 5, bias=False))
    assert linear.weight.shape == (5, 3) and linear.bias is None
    assert ReplacementTarget({"_target_": "torch.nn.SiLU"}).build(nn.Tanh()).inplace is False


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (target("Wrapped", afterr=1), "no argument 'afterr'.*after"),
        (target("Wrapped", mode="half", after=None), "no argument 'after'"),
        (target("Wrapped", mode="redo", kind="redo"), "one selector"),
        (target("Wrapped", mode="rido"), "redo"),
        (target("Wrapped", bits=True), "expected int"),
        (target("Wraped"), "Wrapped"),
        ({"_target_": "no_such_package.Module"}, "cannot import"),
        ({"_target_": "autopar.modules.ChunkLoss"}, "ChunkedLoss"),
        ({"_target_": "autopar.modules.ChunkedLoss", "chunks": 0}, "at least 1"),
        ({"_target_": LINEAR, "weight_format": "int4"}, "is_fake_quantize"),
        (NARROW | {"low_precision_dtype_scheme": ""}, "name an entry"),
        (NARROW | {"low_precision_dtype_scheme": "narow"}, "not in .*narrow"),
        (NARROW | {"weight_format": "int8"}, "the scheme 'narrow' has 'int4'"),
        (NARROW | {"is_fake_quantize": 1}, "is 1, but the scheme 'narrow' has True"),
    ],
)
def test_a_bad_target_is_an_error(tree, message):
    with pytest.raises(InputError, match=message):
        ReplacementTarget(tree, schemes=SCHEMES)


def test_replace_resolves_again_and_spares_the_original():
    original = ReplacementTarget(target("Wrapped", kind="redo"))
    changed = original.replace(mode="half")
    assert changed.variant == f"{HERE}.Halved" and changed.to_dict() == target("Wrapped", mode="half")
    original.to_dict()["kind"] = "plain"
    assert original.variant == f"{HERE}.Redone" and original.to_dict() == target("Wrapped", kind="redo")


def test_set_resolves_again(tmp_path):
    entry = {"match": "*.mlp", "replace_module": target("Wrapped", mode="redo")}
    (path := tmp_path / "job.yaml").write_text(yaml.safe_dump(job_tree(plan_overrides=[entry])))
    jobs = autopar.load_job(path), autopar.load_job(path, ["plan_overrides.0.replace_module.mode=half"])
    variants = [replacement_of(job, job.plan_overrides[0]).variant for job in jobs]
    assert variants == [f"{HERE}.Redone", f"{HERE}.Halved"]


def test_a_scheme_is_bound_before_building():
    unbound, linear = ReplacementTarget(NARROW | {"fake_quantize": True}), nn.Linear(8, 8)
    bound = unbound.bind(SCHEMES)
    built = bound.build(linear)
    assert built.formats == ("int8", "int4") and built.weight is linear.weight
    assert bound.to_dict() == unbound.to_dict()
    with pytest.raises(InputError, match=r"bind\(\) it before build\(\)"):
        unbound.build(linear)


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_fake_quantisation_rounds_as_the_real_type_does(name, dtype):
    linear = nn.Linear(64, 64, bias=False)
    nn.init.eye_(linear.weight)
    rows = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
    rows[:, 0] = torch.finfo(dtype).max  # so the scale is 1
    tree = {"_target_": LINEAR, "weight_format": "bf16", "act_format": name, "is_fake_quantize": True}
    assert ReplacementTarget(tree).build(linear)(rows).equal(rows.to(dtype).float())


def test_float8_is_near_the_plain_product_at_any_width():
    torch.manual_seed(0)
    linear, rows = nn.Linear(24, 40), torch.randn(2, 7, 24)
    product = ReplacementTarget({"_target_": LINEAR}).build(linear)(rows)
    assert 1e-3 < (product - linear(rows)).norm() / linear(rows).norm() < 0.1


def test_a_family_must_be_consistent():
    with pytest.raises(InputError, match="names two selectors"):
        ModuleFamily("a.B", selectors={"x": Selector(int, aliases=("y",)), "y": Selector(int)})
    with pytest.raises(InputError, match="no selector"):
        ModuleFamily("a.B", variants=[Variant("a.C", when={"x": 1})])
    with pytest.raises(InputError, match="already registered"):
        register_family(ModuleFamily(LINEAR))
