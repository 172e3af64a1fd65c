"""A patch or an override whose target was renamed upstream raises, instead of silently doing nothing."""

from importlib import import_module

import pytest
import torch
import transformers
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor._sharding_prop import ShardingPropagator

from autopar.compat import hugging_face
from autopar.compat.fake_tensors import fake_group
from autopar.compat.fsdp import fold_gradients
from autopar.compat.pipelining import IS_OLD_PIPELINING, OVERRIDDEN_METHODS, LeanStage
from autopar.compat.targets import MissingTargetError
from autopar.graph.opaque import opaque_ops
from autopar.graph.recorder import Recorder
from autopar.models.build import build_model, use_kernels
from autopar.models.rules import rules
from autopar.parallel.activation_checkpoint import checkpoint_fallback_scans
from tests.helpers import job


def remove(monkeypatch, owner, name):
    for base in (base for base in owner.__mro__ if name in vars(base)):
        monkeypatch.delattr(base, name)


def modeling_module(family):
    return import_module(f"transformers.models.{family}.modeling_{family}")


@pytest.fixture(scope="module")
def llama():
    with torch.device("meta"):
        return build_model(job("tiny-llama"))


def test_the_pipeline_stage_declares_every_method_that_it_overrides():
    methods = (name for name in vars(LeanStage) if not name.startswith("__") and name != "_abc_impl")
    assert {name for name in methods if hasattr(PipelineStage, name)} == set(OVERRIDDEN_METHODS)


@pytest.mark.parametrize("name", OVERRIDDEN_METHODS)
def test_a_pipeline_stage_is_refused_if_an_overridden_method_is_gone(monkeypatch, name):
    remove(monkeypatch, PipelineStage, name)
    with pytest.raises(MissingTargetError, match=f"PipelineStage.{name}"):
        LeanStage(torch.nn.Identity(), 0, 1, torch.device("cpu"))


def test_deferred_gradients_are_not_dropped_if_fsdp_renames_its_gathered_parameter(monkeypatch):
    fold_gradients([])
    monkeypatch.delitem(FSDPParam.__annotations__, "_unsharded_param")
    with pytest.raises(MissingTargetError, match="_unsharded_param"):
        fold_gradients([])


@pytest.mark.parametrize(
    ("owner", "name"),
    [(ShardingPropagator, "_propagate_tensor_meta_non_cached")]
    + ([] if IS_OLD_PIPELINING else [(PipelineStage, "_warmup_backward_result")]),
)
def test_a_dry_run_is_refused_if_a_patched_method_is_gone(monkeypatch, owner, name):
    remove(monkeypatch, owner, name)
    with pytest.raises(MissingTargetError, match=name), fake_group(0, 2):
        pass


def test_every_scan_of_the_rules_is_in_the_families_that_are_said_to_define_it():
    assert rules()["scans"].keys() == hugging_face.SCAN_FAMILIES.keys()
    for name, families in hugging_face.SCAN_FAMILIES.items():
        assert all(callable(getattr(modeling_module(family), name)) for family in families)


@pytest.mark.parametrize("name", hugging_face.SCAN_FAMILIES)
def test_a_renamed_scan_is_neither_traced_nor_run_without_its_patch(monkeypatch, name):
    source = modeling_module(hugging_face.SCAN_FAMILIES[name][0])
    mixer = type("Mixer", (torch.nn.Module,), {"__module__": source.__name__})()
    assert hugging_face.scan_functions(mixer) == [(source, name)]
    monkeypatch.delattr(source, name)
    with pytest.raises(MissingTargetError, match=name):
        checkpoint_fallback_scans(mixer)
    with (
        pytest.raises(MissingTargetError, match=name),
        opaque_ops(mixer, Recorder.__new__(Recorder), True, None),
    ):
        pass


@pytest.mark.parametrize("name", ["_attn_implementation", "_experts_implementation"])
def test_kernels_are_not_chosen_through_an_attribute_that_nothing_reads(monkeypatch, llama, name):
    remove(monkeypatch, transformers.PreTrainedConfig, name)
    with pytest.raises(MissingTargetError, match=name):
        use_kernels(llama, "eager")


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (hugging_face.optional_keys, "_keys_to_ignore_on_load_missing"),
        (hugging_face.ignored_keys, "_keys_to_ignore_on_load_unexpected"),
        (hugging_face.fp32_keys, "_keep_in_fp32_modules_strict"),
    ],
)
def test_a_renamed_list_of_keys_is_not_taken_for_an_empty_one(monkeypatch, llama, read, name):
    assert not read(torch.nn.Identity())
    remove(monkeypatch, type(llama), name)
    monkeypatch.setattr(type(llama), "__annotations__", {}, raising=False)
    with pytest.raises(MissingTargetError, match=name):
        read(llama)
