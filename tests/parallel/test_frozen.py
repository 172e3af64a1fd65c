"""Frozen weights in 16 bits and in nf4, narrow optimizer states, and what a rank holds of each."""

import pytest
import torch

import autopar
from autopar.config.loading import with_values
from autopar.errors import InputError
from autopar.hardware.figures import GIB
from autopar.launch.starting import run_ranks
from autopar.measuring.dry_run import dry_run
from autopar.parallel.model import internals_of
from autopar.training.state import TrainingState
from autopar.verify.reference import probe_batch
from autopar.verify.verification import verify
from autopar.weights import nf4
from tests.helpers import job
from tests.helpers.ranks import errors_of, mismatches
from tests.modules.jobs import overridden
from tests.modules.user_code import target

pytest.importorskip("peft")
quantization = pytest.importorskip("torchao.quantization")

WIDE = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 256, "vocab_size": 132}
NF4 = {"lora": {"r": 4, "dropout": 0.1}, "dtypes": {"frozen_weights": "nf4"}}
WRAPPED = {"match": "*.mlp", "replace_module": target("Wrapped")}
SAVED = NF4 | {"lora": {"r": 4, "use_rslora": True, "modules_to_save": ["lm_head", "layers.0.mlp", "norm"]}}
CASES = {
    "dp and tp": overridden("llama", config=WIDE | {"attention_bias": True}, dp=2, tp=2, training=NF4),
    "fewer KV heads than tp": overridden(
        "llama", config=WIDE | {"head_dim": 64}, tp=4, recompute="selective", training=NF4
    ),
    "cp and pp": overridden("llama", WRAPPED, config=WIDE, cp=2, pp=2, recompute="full", training=NF4),
    "Conv1D": overridden("gpt2", config={"n_embd": 128}, tp=2, dp=2, zero_stage=0, training=NF4),
    "ep": overridden("qwen3_moe", dp=2, ep=2, pp=2, pp_schedule="zbv", training=NF4),
    "gated delta": overridden("qwen3_5_text", dp=2, cp=2, training=NF4),
    "modules_to_save": overridden(
        "llama", config=WIDE | {"tie_word_embeddings": True}, tp=2, pp=2, training=SAVED
    ),
}


@pytest.fixture(scope="module")
def errors():
    return errors_of(CASES)


@pytest.mark.parametrize("case", CASES)
def test_every_plan_trains_on_the_same_quantized_base(errors, case):
    assert mismatches(errors[case]) == {}
    assert any("lora_" not in name and " " not in name for name in errors[case]) == (
        case == "modules_to_save"
    )


def test_the_codes_are_torchao_s_and_a_block_depends_on_no_other():
    matrix = torch.randn(8, 256, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    theirs, packed = quantization.to_nf4(matrix, 64, 32), nf4.quantize(matrix)
    assert packed.view(-1, 34)[:, :32].flatten().equal(theirs.quantized_data)
    torch.testing.assert_close(nf4.rounded(matrix), theirs.get_original_weight(), rtol=0.01, atol=0)
    assert nf4.rounded(matrix[3:, 128:]).equal(nf4.rounded(matrix)[3:, 128:])
    assert nf4.quantize(nf4.rounded(matrix)).equal(packed)
    assert not nf4.rounded(torch.zeros(1, 64)).any()


def in_bf16(dtypes, plan, **training):
    training = {"precision": "bf16", "dtypes": dtypes, "seq_len": 8} | training
    return overridden("llama", config=WIDE, training=training, **plan)


NO_MASTER = {"master_weights": "none", "gradients": "bf16"}
HELD = {
    "frozen in bf16": in_bf16({}, {"dp": 2}, freeze=["*.mlp"]),
    "frozen in fp32": in_bf16({"frozen_weights": "fp32"}, {"tp": 2}, lora={"r": 4}),
    "nf4, sharded": in_bf16({"frozen_weights": "nf4"}, {"dp": 2, "zero_stage": 3}, lora={"r": 4}),
    "nf4 under tp": in_bf16({"frozen_weights": "nf4"}, {"tp": 2}, lora={"r": 4}),
    "nf4 in a pipeline": in_bf16({"frozen_weights": "nf4"}, {"pp": 2}, lora={"r": 4}),
    "states in bf16": in_bf16({"optimizer_states": "bf16"}, {"dp": 2}),
    "states in int8": in_bf16({"optimizer_states": "int8"}, {"tp": 2}),
    "nf4, offloaded": in_bf16({"frozen_weights": "nf4"}, {"dp": 2, "offload": True}, lora={"r": 4}),
    "no master weights": in_bf16(NO_MASTER | {"optimizer_states": "bf16"}, {"dp": 2, "zero_stage": 0}),
}


def hold_and_train():
    found = {}
    for name, each in HELD.items():
        model = autopar.parallelize(each)
        state, batch = TrainingState(each, model, False), probe_batch(each, 132, is_packed=False)
        states, shards = state.optimizer.state_shards(), internals_of(model).shards
        parameters = [shard for shard in shards if isinstance(shard.tensor, torch.nn.Parameter)]
        scales = [shard.scales for shard in states if hasattr(shard, "scales")]
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, kept=kept: kept.append((t.shape, t.dtype)) or t, lambda t: t
        ):
            losses = [state.take_step(step, batch)[0] for step in range(3)]
        found[name] = {
            "parameters": sum(shard.local.untyped_storage().nbytes() for shard in parameters),
            "optimizer": sum(tensor.nbytes for tensor in [*(shard.local for shard in states), *scales]),
            "losses": losses,
            "kept": kept,
            "sum": sum(shard.local.double().sum().item() for shard in parameters),
        }
    return found


@pytest.fixture(scope="module")
def held():
    return run_ranks(hold_and_train, 2, timeout_s=300)


@pytest.mark.parametrize("case", [name for name in HELD if "offloaded" not in name])
def test_frozen_bytes_and_state_bytes_equal_the_estimate(held, case):
    stages = autopar.estimate(HELD[case]).stages
    for rank, found in enumerate(held):
        priced = stages[rank * len(stages) // 2].memory_breakdown_gib
        assert found[case]["parameters"] == priced["parameters"] * GIB
        # The price leaves out the padding of each int8 state to whole blocks.
        padding = 0.01 if case == "states in int8" else 0
        assert found[case]["optimizer"] == pytest.approx(priced["optimizer_states"] * GIB, rel=padding)


@pytest.mark.parametrize("case", HELD)
def test_each_format_learns(held, case):
    first, _, last = held[0][case]["losses"]
    assert last < first


def test_backward_keeps_no_dequantized_weight(held):
    kept = set(held[0]["nf4, sharded"]["kept"])
    assert ((256, nf4.packed_width(128)), torch.uint8) in kept
    assert not {shape for shape, _ in kept} & {(256, 128), (128, 256)}


def test_replicas_round_alike(held):
    assert held[0]["no master weights"]["sum"] == held[1]["no master weights"]["sum"]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"training.dtypes.frozen_weights": "int4"}, "GPTQ"),
        ({"training.lora": None}, "training.lora"),
        ({"model.config_overrides.intermediate_size": 192}, "between nf4's blocks of 64"),
        ({"training.dtypes.optimizer_states": "int8", "optimizer.name": "muon"}, "only adamw"),
        ({"training.precision": "bf16", "training.dtypes.master_weights": "none"}, "no master weights"),
    ],
)
def test_what_could_not_be_right_is_refused(values, reason):
    with pytest.raises(InputError, match=reason):
        autopar.estimate(with_values(CASES["dp and tp"], values))


def qlora_8b(**plan):
    return job(
        "llama-3.1-8b",
        model={"config_overrides": {"num_hidden_layers": 2}},
        cluster={"devices_per_node": 2},
        training=NF4
        | {"seq_len": 1024, "micro_batch_size": 1, "dtypes": NF4["dtypes"] | {"optimizer_states": "int8"}},
        accelerator=plan,
    )


def test_the_twin_of_a_real_model_is_quantized_too():
    result = verify(qlora_8b(tp_size=2))
    assert result.ok, result


def test_the_dry_run_agrees_with_the_estimate():
    chunked = with_values(qlora_8b(tp_size=2), {"training.loss_kernel": "chunked"})
    assert abs(dry_run(chunked).estimate_error) < 0.1
