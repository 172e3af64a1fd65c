import json

import pytest
import torch

from autopar.config.loading import load_job
from autopar.errors import AutoparError
from autopar.models.build import build_model
from autopar.models.configs import load_config
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from autopar.verify.twin import building as twin_module
from autopar.verify.twin.building import CannotShrinkError, twin_of
from tests.helpers import SHARED, job, needs_shared, save_job, spec_job, tiny
from tests.helpers.families import FAMILIES
from tests.helpers.plain_model import Model
from tests.helpers.versions import needs_model_type

LLAMA = {"model_type": "llama", "num_hidden_layers": 12, "num_key_value_heads": 8}
MIXTRAL = {"model_type": "mixtral", "num_hidden_layers": 12, "num_local_experts": 64}
EVERY_DIMENSION = {"tp_size": 4, "cp_size": 4, "pp_size": 4}


def large(source, nodes=32, training=(), model=(), engine="torch", **accelerator):
    training = {"seq_len": 8192, "global_batch_size": 4096} | dict(training)
    sections = {"cluster": {"nodes": nodes}, "training": training, "model": dict(model), "engine": engine}
    return job(source, accelerator=accelerator, **sections)


def plan_for(twin):
    return plan_of(workload_of(twin.job))


def config_for(twin):
    return load_config(twin.job.model).get_text_config()


def assert_trains(twin):
    torch.manual_seed(0)
    model = build_model(twin.job)
    tokens = torch.randint(3, workload_of(twin.job).graph.vocab_size, (2, twin.job.training.seq_len))
    logits = model(input_ids=tokens, use_cache=False).logits
    assert torch.equal(logits, model(input_ids=tokens, use_cache=False).logits)
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
    gradients = [p.grad for name, p in model.named_parameters() if p.requires_grad and ".layers." in name]
    reached = [gradient for gradient in gradients if gradient is not None]
    assert all(gradient.isfinite().all() for gradient in reached)
    assert any(gradient.any() for gradient in reached)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_tiny_family_allows_every_dimension_and_is_used_as_it_is(family, tmp_path):
    has_experts = "num_experts_per_tok" in FAMILIES[family]
    degrees = {"tp_size": 2, "cp_size": 2, "cp_method": "ulysses", "pp_size": 2, "ep_size": 4**has_experts}
    sections = {"cluster": {"device": "cpu", "devices_per_node": 16}, "training": {"precision": "fp32"}}
    real = job(FAMILIES[family], accelerator=degrees, **sections)
    twin = twin_of(real, tmp_path)
    assert workload_of(twin.job).graph == workload_of(real).graph
    assert plan_for(twin) == plan_of(workload_of(real))
    assert twin.not_covered == []


def test_a_large_job_becomes_a_resolved_cpu_job(tmp_path):
    real = large(LLAMA, 256, {"micro_batch_size": 4, "compile": True, "seed": 7}, **EVERY_DIMENSION)
    twin = twin_of(real, tmp_path)
    save_job(twin.job, tmp_path / "twin.yaml")
    plan = plan_of(workload_of(load_job(tmp_path / "twin.yaml")))
    assert (plan.dp_size, plan.tp_size, plan.cp_size, plan.pp_size, plan.micro_batch_size) == (2,) * 5
    assert plan.sequence_parallel and plan.loss_parallel and plan.zero_stage == 3
    training = twin.job.training
    assert (twin.job.cluster.device, training.precision, training.compile) == ("cpu", "fp32", False)
    assert (training.seed, training.seq_len) == (7, 32)
    assert plan.micro_batches(training.global_batch_size) >= 2
    assert "16 ranks: dp 2, tp 2, cp 2, pp 2" in twin.covered[1]
    assert [gap.split()[0] for gap in twin.not_covered] == ["bf16", "GPU", "torch.compile"]
    assert_trains(twin)


def test_kv_heads_stay_fewer_than_tp(tmp_path):
    twin = twin_of(large(LLAMA, tp_size=16), tmp_path)
    assert plan_for(twin).tp_size > config_for(twin).num_key_value_heads > 1
    twin = twin_of(large(LLAMA, tp_size=8), tmp_path)
    config = config_for(twin)
    assert plan_for(twin).tp_size <= config.num_key_value_heads < config.num_attention_heads


@pytest.mark.parametrize(("vocab_size", "rest"), [(32000, 0), (32002, 1)])
def test_tp_divides_the_vocabulary_only_if_it_did(vocab_size, rest, tmp_path):
    twin = twin_of(large(LLAMA | {"vocab_size": vocab_size}, tp_size=4), tmp_path)
    assert config_for(twin).vocab_size % 2 == rest


@pytest.mark.parametrize(("ep_size", "least"), [(4, 2), (16, 4)])
def test_ep_reaches_beyond_tp_only_if_it_did(ep_size, least, tmp_path):
    plan = plan_for(twin_of(large(MIXTRAL, tp_size=4, ep_size=ep_size), tmp_path))
    assert (plan.tp_size, plan.ep_size) == (2, least)
    assert plan.dp_shard_size * plan.tp_size > plan.ep_size


def test_hybrid_sharding_is_kept_or_reported(tmp_path):
    plan = plan_for(twin_of(large(LLAMA, dp_shard_size=8), tmp_path))
    assert (plan.dp_size, plan.dp_shard_size) == (4, 2)
    split = {"layers": [0, 6, 6, 0]}
    twin = twin_of(large(LLAMA, 256, dp_shard_size=8, pp_split=split, **EVERY_DIMENSION), tmp_path)
    assert plan_for(twin).devices <= 32
    assert sum("dropped to keep the twin small" in gap for gap in twin.not_covered) == 1


@pytest.mark.parametrize(
    ("schedule", "real_split", "split"),
    [
        ("1f1b", [3, 3, 3, 3], (1, 1)),
        ("gpipe", [4, 3, 3, 2], (2, 1)),
        ("1f1b", [0, 4, 4, 4], (0, 2)),
        ("1f1b", [0, 6, 6, 0], (0, 2, 0)),
        ("interleaved_1f1b", [1] * 12, (1, 1, 1, 1)),
        ("dualpipev", [0, 2, 2, 2, 2, 2, 2, 0], (0, 1, 1, 0)),
    ],
)
def test_the_pipeline_keeps_its_schedule_and_its_shape(schedule, real_split, split, tmp_path):
    real = large(LLAMA, pp_size=4, pp_schedule=schedule, pp_split={"layers": real_split})
    plan = plan_for(twin_of(real, tmp_path))
    assert (plan.pp_schedule, plan.pp_split) == (schedule, split)


def test_each_kind_keeps_each_of_its_recomputation_modes(tmp_path):
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 12}
    twin = twin_of(large(config, ep_size=8, recompute={"0-1": "full", "9-10": "selective"}), tmp_path)
    kinds = [layer.kind for layer in workload_of(twin.job).graph.layers]
    assert kinds == ["dense", "dense", "moe", "moe"]
    assert plan_for(twin).recompute == ("full", "none", "none", "selective")
    small = config_for(twin)
    assert 1 < small.topk_group < small.n_group and small.num_experts_per_tok > 1
    assert_trains(twin)


def test_a_kind_that_follows_from_the_layer_number_survives(tmp_path):
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 12, "decoder_sparse_step": 3}
    twin = twin_of(large(config), tmp_path)
    assert [layer.kind for layer in workload_of(twin.job).graph.layers] == ["dense", "dense", "moe"]


@pytest.mark.parametrize("seq_len", [4096, 8192])
def test_the_sequence_passes_the_window_only_if_it_did(seq_len, tmp_path):
    twin = twin_of(large(MIXTRAL | {"sliding_window": 4096}, training={"seq_len": seq_len}), tmp_path)
    assert (config_for(twin).sliding_window < twin.job.training.seq_len) == (seq_len > 4096)


@pytest.mark.parametrize(("cp_size", "trait"), [(2, "mixer heads split by cp"), (16, "mixers whole on each")])
def test_a_scan_crosses_a_chunk_and_cp_treats_its_heads_alike(cp_size, trait, tmp_path):
    config = {"model_type": "qwen3_5_text", "num_hidden_layers": 8}
    twin = twin_of(large(config, tp_size=2, cp_size=cp_size), tmp_path)
    assert twin.job.training.seq_len > 64
    assert (config_for(twin).linear_num_key_heads % 4 == 0) == (cp_size == 2)
    assert trait in twin.covered[-1]
    assert_trains(twin)


@needs_model_type("qwen4_text")
def test_grouped_queries_survive_in_a_family_that_attends_in_its_own_way(tmp_path):
    twin = twin_of(large({"model_type": "qwen4_text", "num_hidden_layers": 4}), tmp_path)
    assert config_for(twin).num_key_value_heads < config_for(twin).num_attention_heads
    assert_trains(twin)


def test_overrides_and_frozen_layers_carry_over_and_dropout_does_not(tmp_path):
    overrides = {"attention_bias": True, "attention_dropout": 0.1}
    model = {"config_overrides": overrides, "attn_implementation": "eager"}
    freeze = ["*.embed_tokens", "model.layers.10.mlp"]
    twin = twin_of(large(LLAMA, training={"freeze": freeze}, model=model), tmp_path)
    parameters = dict(build_model(twin.job).named_parameters())
    frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
    mlp = {f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    assert frozen == {"model.embed_tokens.weight", *mlp}
    assert "model.layers.0.self_attn.q_proj.bias" in parameters
    assert twin.job.model.attn_implementation == "eager"
    assert "dropout, which is off" in twin.not_covered
    assert_trains(twin)


def test_a_pretrained_folder_is_left_behind(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(tiny("llama")))
    twin = twin_of(job(tmp_path), tmp_path / "twin")
    assert twin.job.model.pretrained_model_name_or_path == str(tmp_path / "twin" / "twin-config.json")


def test_another_engine_is_named_as_not_covered(tmp_path):
    twin = twin_of(large(LLAMA, engine="megatron", zero_stage=1, pp_size=2), tmp_path)
    assert (twin.job.engine, plan_for(twin).zero_stage) == ("torch", 2)
    assert twin.not_covered[0].startswith("engine megatron")


def test_a_small_spec_is_used_as_it_is_and_a_large_one_is_refused(tmp_path):
    real = spec_job(Model, accelerator={"tp_size": 4})
    twin = twin_of(real, tmp_path)
    at_random = real.model.model_copy(update={"weights": "random"})
    assert (twin.job.model, plan_for(twin).tp_size) == (at_random, 2)
    with pytest.raises(CannotShrinkError, match="no config to shrink"):
        twin_of(spec_job(lambda: Model(width=2048)), tmp_path)
    assert issubclass(CannotShrinkError, AutoparError)


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"attention_bias": True}, r"k_proj\.bias"),
        ({"tie_word_embeddings": True}, r"lm_head\.weight"),
        ({"num_key_value_heads": None}, "grouped queries"),
    ],
)
def test_a_twin_that_differs_from_the_model_is_refused(fault, named, tmp_path, monkeypatch):
    shrink = twin_module.shrink_config
    monkeypatch.setattr(twin_module, "shrink_config", lambda *given: shrink(*given) | fault)
    with pytest.raises(CannotShrinkError, match=named):
        twin_of(large(LLAMA), tmp_path)


@needs_shared
@pytest.mark.parametrize("name", ["llama-4-scout", "nemotron-3-nano-30b-a3b", "phi-3-mini-128k"])
def test_published_configs_keep_every_kind(name, tmp_path):
    real = large(SHARED / "models" / name, tp_size=2)
    twin = twin_of(real, tmp_path)
    graph = workload_of(twin.job).graph
    assert graph.layer_counts.keys() == workload_of(real).graph.layer_counts.keys()
    assert graph.parameter_count < 3_000_000
    assert_trains(twin)
