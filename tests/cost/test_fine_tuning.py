"""The prices of fine-tuning: frozen formats, the Trainer's engines, and cards without NVLink."""

import pytest

import autopar
from autopar.config.job import ClusterSection
from autopar.config.loading import with_values
from autopar.config.starter import starter_job
from autopar.hardware.catalog import catalog_name, hardware_of
from autopar.hardware.collectives import Group
from autopar.hardware.figures import GIB
from autopar.interop.exporting import export_job
from autopar.plan.workload import workload_of
from autopar.search.frontier import Frontier
from autopar.search.space.space import space_of
from autopar.search.study.problem import default_name, pricing_key
from tests.helpers import job, tiny

PARAMETERS = 229_952  # Of tiny-llama.
IN_LINEARS = PARAMETERS - 2 * 256 * 64 - 9 * 64  # Without the embedding, the head and the norms.
IN_ADAPTERS = 4 * 8 * (64 + 64)  # Of rank 8, on each layer's q_proj.
LORA = {"rank": 8, "target_modules": ["q_proj"]}
ALL_BF16 = {"master_weights": "none", "gradients": "bf16", "optimizer_states": "bf16"}


def estimate(engine, devices=1, accelerator=None, source="tiny-llama", **training):
    cluster = {"devices_per_node": devices}
    stated = job(source, engine=engine, cluster=cluster, training=training, accelerator=accelerator or {})
    return autopar.estimate(stated)


def held(found, *names):
    return [found.memory_breakdown_gib[name] * GIB for name in names]


def on_4090s(name, cards, engine, **training):
    return autopar.load_job(
        {
            "model": {"pretrained_model_name_or_path": name},
            "engine": engine,
            "cluster": {"device": "rtx-4090", "devices_per_node": cards, "host_memory_gib": 128},
            "training": {"seq_len": 2048, "global_batch_size": 8, "lora": {"rank": 16}} | training,
            "optimizer": {"name": "adamw"},
        }
    )


@pytest.mark.parametrize("engine", ["torch", "transformers"])
def test_llama_8b_with_lora_fits_one_4090_without_offload(engine):
    best = autopar.search(on_4090s("llama-3.1-8b", 1, engine), storage="memory", top=1).plans[0]
    assert best.estimate.fits and not best.job.accelerator.offload


def test_llama_70b_fits_two_4090s_with_qlora_but_not_with_lora():
    stated = on_4090s("llama-3.1-70b", 2, "torch", dtypes={"frozen_weights": "nf4"})
    assert autopar.search(stated, storage="memory", top=1).plans[0].estimate.fits
    unquantized = on_4090s("llama-3.1-70b", 2, "torch")
    assert not Frontier(unquantized, space_of(unquantized), 1).settle()


@pytest.mark.parametrize(
    ("engine", "stored_as", "linear_bytes", "other_bytes", "adapter_bytes"),
    [
        ("torch", "auto", 2, 2, 4),
        ("torch", "fp32", 4, 4, 4),
        ("torch", "nf4", 34 / 64, 2, 4),
        ("transformers", "nf4", 1 / 2 + 1 / 64 + 4 / 64 / 256, 2, 4),
        ("deepspeed", "auto", 2, 2, 2),
        ("megatron", "auto", 2, 2, 2),
    ],
)
@pytest.mark.filterwarnings("ignore:.*cannot write")
def test_only_the_layers_linears_are_quantized(engine, stored_as, linear_bytes, other_bytes, adapter_bytes):
    found = estimate(engine, lora=LORA, dtypes={"frozen_weights": stored_as})
    frozen = linear_bytes * IN_LINEARS + other_bytes * (PARAMETERS - IN_LINEARS)
    assert held(found, "parameters") == [pytest.approx(frozen + adapter_bytes * IN_ADAPTERS)]


@pytest.mark.parametrize("engine", ["torch", "transformers"])
def test_a_quantized_base_costs_time_in_each_matmul(engine):
    plain, quantized = (estimate(engine, lora=LORA, dtypes={"frozen_weights": f}) for f in ("auto", "nf4"))
    assert quantized.time_breakdown_s["matmul"] > plain.time_breakdown_s["matmul"]


@pytest.mark.parametrize("engine", ["torchtitan", "megatron"])
def test_an_engine_without_a_format_says_so(engine):
    with pytest.warns(autopar.AutoparWarning) as caught:
        estimate(engine, lora=LORA, dtypes={"frozen_weights": "nf4"})
    assert any("cannot store frozen weights in nf4" in str(each.message) for each in caught)


def test_the_frozen_format_belongs_to_a_study_s_problem():
    jobs = [job(training={"lora": LORA, "dtypes": {"frozen_weights": f}}) for f in ("auto", "nf4")]
    assert len({default_name(workload_of(each)) for each in jobs}) == 2
    assert len({pricing_key(Frontier(each, space_of(each), 1)) for each in jobs}) == 2


def test_8_bit_moments_fill_whole_blocks_with_their_scales():
    found = estimate("transformers", dtypes={"optimizer_states": "int8"})
    blocks = (PARAMETERS - 9 * 64) / 256 + 9  # Each norm has a block of its own.
    assert held(found, "optimizer_states") == [pytest.approx(2 * 260 * blocks)]


def test_ddp_keeps_buckets_beside_its_gradients_and_fsdp_shards_everything():
    names = "parameters", "gradients", "optimizer_states"
    ddp, fsdp = (estimate("transformers", 2, {"zero_stage": stage}, dtypes=ALL_BF16) for stage in (0, 3))
    assert held(ddp, *names) == [2 * PARAMETERS, 4 * PARAMETERS, 4 * PARAMETERS]
    assert held(fsdp, *names) == [PARAMETERS, PARAMETERS, 2 * PARAMETERS]


@pytest.mark.parametrize(
    ("stage", "offload", "sizes"),
    [
        (1, False, (2, 2, 3)),
        (2, False, (2, 0.5, 3)),
        (3, False, (0.5, 0.5, 3)),
        (1, "optimizer", (2, 2, 0)),
        (2, "optimizer", (2, 0, 0)),
        (3, True, (0, 0, 0)),
    ],
)
def test_zero_s_states_on_four_ranks(stage, offload, sizes):
    found = estimate("deepspeed", 4, {"zero_stage": stage, "offload": offload}, dtypes={"gradients": "bf16"})
    assert held(found, "parameters", "gradients", "optimizer_states") == [PARAMETERS * size for size in sizes]


def test_liger_s_kernels_and_losses_each_save_memory():
    def peak_gib(**training):
        wide = tiny("llama", vocab_size=4096)
        return estimate("transformers", source=wide, seq_len=4096, **training).peak_memory_gib

    assert peak_gib() > peak_gib(kernels="liger")
    assert peak_gib() > peak_gib(loss_kernel="fused") > peak_gib(loss_kernel="chunked")


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("NVIDIA GeForce RTX 3090", "rtx-3090"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("NVIDIA GeForce RTX 5090", "rtx-5090"),
        ("NVIDIA RTX A5000", "rtx-a5000"),
        ("NVIDIA RTX A6000", "rtx-a6000"),
        ("NVIDIA A10", "a10"),
        ("NVIDIA L4", "l4"),
        ("Tesla T4", "t4"),
    ],
)
def test_cards_without_peer_to_peer_send_more_slowly_than_they_reach_the_host(reported, name):
    assert catalog_name(reported) == name
    hardware = hardware_of(ClusterSection(device=name, devices_per_node=2))
    assert Group.of(hardware, 2, 1).pair_bytes_per_s < hardware.achieved_host_bytes_per_s / 2


def test_a_t4_refuses_bf16_and_takes_fp16():
    with pytest.raises(autopar.InputError, match="no bf16 units; use fp16"):
        autopar.estimate(job(cluster={"device": "t4"}))
    assert autopar.estimate(job(cluster={"device": "t4"}, training={"precision": "fp16"})).fits


def test_a_lone_card_s_machine_has_one_unless_more_are_stated():
    tree = on_4090s("llama-3.1-8b", 1, "torch").to_dict() | {"cluster": {"device": "RTX 4090"}}
    lone = autopar.load_job(tree)
    assert lone.cluster.devices == starter_job(["cluster.device=t4"]).cluster.devices == 1
    assert with_values(lone, {"cluster.devices_per_node": 2}).cluster.devices == 2
    assert with_values(lone, {"cluster.device": "h100"}).cluster.devices == 8
    assert starter_job(["cluster.device=t4"]).training.precision == "fp16"


def test_the_host_holds_only_the_checkpoints_of_recomputed_layers():
    found = estimate(
        "transformers", accelerator={"activation_offload": True, "recompute": "full"}, seq_len=64
    )
    assert found.host_memory_gib * GIB == 3 * 64 * 64 * 2  # The input of each layer but the last.
    with pytest.raises(autopar.InputError, match="recompute to full"):
        export_job(job(engine="transformers", accelerator={"activation_offload": True}), "trl")
