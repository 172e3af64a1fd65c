"""An own loop's checkpoints, and PyTorch's usual calls on its parameters: each is right or raises."""

import copy
import io
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.nn.utils import clip_grad_norm_

import autopar
from autopar.launch.starting import run_ranks
from autopar.verify.reference import plain_backward, probe_batch, probe_model
from autopar.weights import checksums
from tests.helpers.ranks import cpu_job

ROWS = {"global_batch_size": 4}
# phi3 fuses its projections, so tp leaves each rank several segments of one tensor.
PLANS = {
    "tp": ("phi3", {"tp": 2}),
    "fsdp": ("phi3", {"dp": 2, "zero_stage": 3}),
    "pp": ("llama", {"pp": 2}),
    "ep": ("qwen3_moe", {"dp": 2, "ep": 2, "zero_stage": 3}),
}
OPTIMIZERS = {
    "foreach": lambda weights: torch.optim.AdamW(weights, 1e-2, eps=1e-3, foreach=True),
    "fused": lambda weights: torch.optim.AdamW(weights, 1e-2, eps=1e-3, fused=True),
    "adafactor": lambda weights: torch.optim.Adafactor(weights, eps=(1e-6, 1e-3)),
    "muon": lambda weights: torch.optim.Muon([weight for weight in weights if weight.ndim == 2], 1e-3),
}


def job_of(family, plan, **training):
    return cpu_job(family, training=ROWS | training, **plan)


def batch_of(job, step=0):
    return {key: value.roll(step, 0) for key, value in probe_batch(job, 131, is_packed=False).items()}


def assert_holds(model, plain, **tolerances):
    whole = model.state_dict(full=True)
    torch.testing.assert_close(whole, {} if dist.get_rank() else dict(plain.state_dict()), **tolerances)


def scramble(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(7)


def usual_calls(folder, family, plan):
    job = job_of(family, plan)
    plain, exact = probe_model(job), {"rtol": 0, "atol": 0}
    model = autopar.parallelize(job, plain)
    for name, state in (("parameters", lambda: dict(model.named_parameters())), ("state", model.state_dict)):
        dcp.save(state(), checkpoint_id=folder / name)
        scramble(model)
        dcp.load(state(), checkpoint_id=folder / name)
        assert_holds(model, plain, **exact)
        with pytest.raises(autopar.InputError, match="save_checkpoint"):
            torch.save(state(), io.BytesIO())
    dcp.async_save({"model": model}, checkpoint_id=folder / "async").result()
    scramble(model)
    dcp.load({"model": model}, checkpoint_id=folder / "async")
    assert_holds(model, plain, **exact)
    unsharded = {name: torch.empty_like(tensor) for name, tensor in plain.state_dict().items()}
    dcp.load(unsharded, checkpoint_id=folder / "state")
    torch.testing.assert_close(unsharded, dict(plain.state_dict()), **exact)
    for state in (unsharded, model.state_dict(full=True), copy.deepcopy(model.state_dict())):
        scramble(model)
        model.load_state_dict(state)
        assert_holds(model, plain, **exact)
    with pytest.raises(autopar.InputError, match=r"has no model\.norm\.weight"):
        model.load_state_dict(
            {name: value for name, value in unsharded.items() if name != "model.norm.weight"}
        )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with pytest.raises(AttributeError, match="save_checkpoint"):
        get_state_dict(model, optimizer)
    model.forward_backward(batch_of(job))
    plain_backward(plain, batch_of(job))
    average = {name: 0.9 * weight.detach() for name, weight in model.named_parameters()}
    with pytest.raises(autopar.InputError, match="would lose the rest"):
        model.save_checkpoint(folder / "own", extra=average)
    if "pp" in plan:
        name, weight = next(model.named_parameters())
        assert f"{weight.grad.norm():.3f}" == f"{plain.get_parameter(name).grad.norm():.3f}"
        with pytest.raises(autopar.InputError, match="clip_grad_norm"):
            clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        with pytest.raises(dcp.CheckpointException, match="other pipeline stages"):
            dcp.save({"optimizer": optimizer}, checkpoint_id=folder / "optimizer")
        return
    norm = clip_grad_norm_(model.parameters(), 0.1)
    assert float(norm) == pytest.approx(float(clip_grad_norm_(plain.parameters(), 0.1)), rel=1e-5)
    optimizer.step()
    with pytest.raises(autopar.InputError, match="would lose the rest"):
        torch.save(optimizer.state_dict(), io.BytesIO())
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert_holds(model, plain)


def optimizes_as_one_process(folder, name):
    job = job_of("phi3", {"tp": 2})
    plain = probe_model(job)
    model = autopar.parallelize(job, plain)
    optimizer, expected = (OPTIMIZERS[name](list(each.parameters())) for each in (model, plain))
    for step in range(2):
        model.forward_backward(batch_of(job, step))
        plain_backward(plain, batch_of(job, step))
        for each in (model, plain):
            sum(weight.square().sum() for weight in each.parameters()).mul(1e-3).backward()
        for key, weight in model.named_parameters():
            torch.testing.assert_close(weight.grad.full_tensor(), plain.get_parameter(key).grad)
            weight.grad = plain.get_parameter(key).grad  # Muon's bf16 would magnify the last digits.
        for each in (optimizer, expected):
            each.step()
            each.zero_grad()
        assert_holds(model, plain)
        model.load_state_dict(plain.state_dict())
        model.save_checkpoint(folder, optimizer)
        optimizer = OPTIMIZERS[name](list(model.parameters()))
        model.load_checkpoint(folder, optimizer)


def writes_reach_the_shards(folder):
    job = job_of("phi3", {"tp": 2})
    plain = probe_model(job)
    model = autopar.parallelize(job, plain)
    for each in (model, plain):
        for weight in each.parameters():
            weight.data = weight.data * 2
            weight.data[1:][-3:].zero_()
            weight.data.add_(torch.arange(weight.shape[-1]))
    assert_holds(model, plain)


def a_rank_with_both_ends_shows_a_tied_weight_once(folder):
    job = cpu_job("llama", config={"tie_word_embeddings": True}, pp=2, pp_schedule="zbv")
    plain = probe_model(job)
    model = autopar.parallelize(job, plain)
    optimizers = [torch.optim.SGD(dict(each.named_parameters()).values(), 0.1) for each in (model, plain)]
    for step in range(3):
        for batch in (batch_of(job, step), batch_of(job, step + 1)):
            assert model.forward_backward(batch) == pytest.approx(plain_backward(plain, batch), rel=1e-5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=bool(step))
    assert_holds(model, plain)
    loss = model.evaluate(batch)
    dcp.save(model.state_dict(), checkpoint_id=folder)
    scramble(model)
    assert model.evaluate(batch) != loss
    dcp.load(model.state_dict(), checkpoint_id=folder)
    assert model.evaluate(batch) == loss


def steps_of(model, optimizer, job, steps):
    losses = []
    for step in steps:
        losses.append(model.forward_backward(batch_of(job, step)))
        model.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.7
    return losses


def started(plan, **training):
    job = job_of("llama", plan, reference_model=True, **training)
    model = autopar.parallelize(job)
    groups = [{"params": [p for p in model.parameters() if (p.ndim == 1) == flat]} for flat in (False, True)]
    return model, torch.optim.AdamW(groups, 1e-2), job


def resumes_under_other_plans(folder):
    model, optimizer, job = started({"tp": 2})
    steps_of(model, optimizer, job, range(2))
    model.save_checkpoint(folder, optimizer, extra={"step": 2})
    expected = steps_of(model, optimizer, job, range(2, 5))
    reference = model.log_probs(batch_of(job), reference=True)
    for plan in ({"pp": 2}, {"dp": 2, "zero_stage": 3}):
        model, optimizer, _ = started(plan, seed=1)
        assert model.load_checkpoint(folder, optimizer) == {"step": 2}
        assert steps_of(model, optimizer, job, range(2, 5)) == pytest.approx(expected, rel=1e-5)
        torch.testing.assert_close(model.log_probs(batch_of(job), reference=True), reference)


def a_failed_save_keeps_the_last(folder):
    model, optimizer, job = started({"tp": 2})
    for number in (1, 2):
        model.save_checkpoint(folder, optimizer, extra=number)
        (folder / "notes.txt").write_text("mine")
    disk_full = patch.object(checksums, "flush_to_disk", side_effect=OSError(28, "No space left on device"))
    with disk_full, pytest.raises(autopar.AutoparError, match="No space left"):
        model.save_checkpoint(folder, optimizer, extra=3)
    with pytest.raises(autopar.InputError, match="may hold only"):
        model.save_checkpoint(folder, optimizer, extra=job)
    assert model.load_checkpoint(folder, optimizer) == 2
    assert len(list(folder.iterdir())) == 3 and (folder / "notes.txt").read_text() == "mine"
    with pytest.raises(autopar.InputError, match="it has AdamW"):
        model.load_checkpoint(folder, torch.optim.SGD(model.parameters()))
    if dist.get_rank() == 0:
        next(folder.glob("*/__1_0.distcp")).write_bytes(b"cut off")
    for path in (folder, folder / "absent"):
        with pytest.raises(autopar.InputError, match="holds no whole checkpoint"):
            model.load_checkpoint(path)


def quantized(folder):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}
    training = ROWS | {"lora": {"r": 2}, "dtypes": {"frozen_weights": "nf4"}}
    job, other = (
        cpu_job("llama", config=sizes, training=training | {"seed": seed}, **plan)
        for seed, plan in enumerate(({"dp": 2, "zero_stage": 3}, {"tp": 2}))
    )
    model, resumed = autopar.parallelize(job), autopar.parallelize(other)
    optimizer, restored = (torch.optim.AdamW(each.parameters(), 1e-2) for each in (model, resumed))
    steps_of(model, optimizer, job, range(1))
    with pytest.raises(dcp.CheckpointException, match="packed in nf4"):
        dcp.save(model.state_dict(), checkpoint_id=folder / "dcp")
    model.load_state_dict(model.state_dict())
    model.save_checkpoint(folder, optimizer)
    resumed.load_checkpoint(folder, restored)
    expected = steps_of(model, optimizer, job, range(2))
    assert steps_of(resumed, restored, job, range(2)) == pytest.approx(expected, rel=1e-5)


CHECKS = {
    **{f"usual calls under {name}": (usual_calls, *plan) for name, plan in PLANS.items()},
    **{f"optimizer {name}": (optimizes_as_one_process, name) for name in OPTIMIZERS},
    **{
        check.__name__: (check,)
        for check in (
            writes_reach_the_shards,
            a_rank_with_both_ends_shows_a_tied_weight_once,
            resumes_under_other_plans,
            a_failed_save_keeps_the_last,
            quantized,
        )
    },
}


def run_check(name, folder):
    check, *arguments = CHECKS[name]
    check(folder, *arguments)
    return name


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(name, tmp_path):
    assert run_ranks(run_check, 2, name, tmp_path, timeout_s=120) == [name, name]


def test_usual_calls_where_tp_ep_and_fsdp_all_cut(tmp_path):
    plan = {"dp": 2, "tp": 2, "ep": 2, "zero_stage": 3}
    run_ranks(usual_calls, 4, tmp_path, "qwen3_moe", plan, timeout_s=120)
