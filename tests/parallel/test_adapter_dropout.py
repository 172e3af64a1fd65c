"""LoRA's dropout under tp, sequence parallelism and recomputation."""

import pytest
import torch

import autopar
from autopar.launch.starting import run_ranks
from autopar.parallel.model import internals_of
from autopar.verify.reference import probe_batch
from autopar.weights.lora import initialise_adapters
from autopar.weights.shards import local_of
from tests.modules.jobs import overridden

pytest.importorskip("peft")
POLICIES = ("none", "selective", "full")


def masks_and_gradients():
    found = {}
    for policy in POLICIES:
        job = overridden(
            "llama", tp=2, sequence_parallel=True, recompute=policy, training={"lora": {"dropout": 0.25}}
        )
        model, masks = autopar.parallelize(job), {}
        initialise_adapters(internals_of(model).shards, 0, is_probe=True)
        for path, module in internals_of(model).stages[0].named_modules():
            if path.endswith("lora_dropout.default"):
                seen = masks[path.split(".", 3)[3].removesuffix(".lora_dropout.default")] = []
                module.register_forward_hook(lambda _, rows, out, seen=seen: seen.append(out == 0))
        batch = {"input_ids": probe_batch(job, 131, is_packed=False)["input_ids"]}
        model.forward_backward(batch)
        gradients = [local_of(p.grad) for p in model.parameters() if p.requires_grad]
        model.evaluate(batch)
        found[policy] = {name: torch.stack(seen).numpy() for name, seen in masks.items()}, gradients
    return found


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(masks_and_gradients, 2, timeout_s=300)


def test_ranks_drop_the_same_of_an_input_that_they_share_and_their_own_of_a_shard(ranks):
    first, second = (rank["none"][0] for rank in ranks)
    shared = {name.rpartition(".")[2] for name in first if (first[name] == second[name]).all()}
    assert shared == {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}


def test_each_adapter_layer_and_micro_batch_has_its_own_mask_and_validation_none(ranks):
    masks = ranks[0]["none"][0]
    trained = [mask for seen in masks.values() for mask in seen[:2]]
    assert len({mask.tobytes() for mask in trained}) == len(trained) == 2 * 7 * 2
    assert [mask.mean() for mask in trained] == pytest.approx([0.25] * len(trained), abs=0.05)
    assert not any(seen[2:].any() for seen in masks.values())


@pytest.mark.parametrize("policy", POLICIES[1:])
def test_recomputation_draws_the_same_masks(ranks, policy):
    torch.testing.assert_close(ranks[0][policy][1], ranks[0]["none"][1], rtol=0, atol=0)
