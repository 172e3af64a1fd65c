from functools import cache

import numpy as np
import pytest

import autopar
from autopar.cost.calibration.fitting import _MEMORY, _TIME, prices_under
from autopar.cost.estimate import price
from autopar.cost.terms import Pricer
from autopar.hardware.calibration import RATES, with_factors
from autopar.plan.resolving import plan_of
from autopar.plan.workload import workload_of
from tests.cost.test_estimate import WIDE
from tests.helpers import job, tiny

PLANTED = autopar.Calibration(
    device="h100-sxm-80gb",
    engine="torch",
    factors={"matmul": 0.8, "cudnn_attention": 1.3, "inter_node": 0.4, "activations": 1.2},
)
PLANS = [{}, {"tp_size": 8}, {"cp_size": 4}, {"pp_size": 2, "recompute": "full"}]


def job_at(seq_len, plan, **cluster):
    return job(WIDE, training={"seq_len": seq_len}, accelerator=plan, cluster={"nodes": 2} | cluster)


def run_of(stated, truth=PLANTED):
    found = autopar.estimate(stated, truth)
    return autopar.Run(job=stated, step_time_s=found.step_time_s, peak_memory_gib=found.peak_memory_gib)


@cache
def fitted():
    return autopar.calibrate(
        run_of(job_at(length, plan)) for length in (2048, 16384, 32768) for plan in PLANS
    )


def test_planted_factors_are_recovered_and_predict_an_unseen_plan():
    found, unseen = fitted(), run_of(job_at(8192, {"tp_size": 2, "recompute": "selective"}))
    assert {name: found.factors[name] for name in PLANTED.factors} == pytest.approx(PLANTED.factors, rel=0.15)
    assert found.time_error_after < found.time_error_before / 3
    assert found.memory_error_after < found.memory_error_before / 3
    predicted = autopar.estimate(unseen.job, found)
    assert predicted.step_time_s == pytest.approx(unseen.step_time_s, rel=0.04)
    assert predicted.peak_memory_gib == pytest.approx(unseen.peak_memory_gib, rel=0.03)


def test_one_run_helps_and_claims_no_error_of_its_own():
    slow = autopar.Calibration(device=PLANTED.device, engine="torch", factors=dict.fromkeys(RATES, 0.6))
    seen, unseen = (run_of(job_at(8192, plan), slow) for plan in PLANS[:2])
    found = autopar.calibrate([seen])
    before, after = (autopar.estimate(unseen.job, each).step_time_s for each in (None, found))
    assert abs(after - unseen.step_time_s) < abs(before - unseen.step_time_s) / 4
    assert found.time_error_after is None


def test_a_run_that_ran_out_of_memory_stops_fitting():
    peak_gib = autopar.estimate(job_at(8192, {})).peak_memory_gib
    tight = job_at(8192, {}, memory_gib=1.05 * peak_gib + 1.5, memory_margin=0)
    assert autopar.estimate(tight).fits
    assert not autopar.estimate(tight, autopar.calibrate([autopar.Run(job=tight, out_of_memory=True)])).fits


def test_stragglers_and_held_gathers_are_learnt_and_carry_over():
    truth = autopar.Calibration(
        device=PLANTED.device, engine="megatron", factors={"straggling": 0.05, "held_gathers": 1.0}
    )

    def on(nodes, tp_size):
        training = {"seq_len": 8192, "global_batch_size": 4096}
        return job(
            WIDE,
            engine="megatron",
            training=training,
            accelerator={"tp_size": tp_size},
            cluster={"nodes": nodes},
        )

    found = autopar.calibrate(run_of(on(nodes, tp), truth) for nodes in (1, 8) for tp in (1, 2, 4))
    real, nominal, fitted = (autopar.estimate(on(32, 8), each) for each in (truth, None, found))
    for figure in ("step_time_s", "peak_memory_gib"):
        before, after = (abs(getattr(each, figure) - getattr(real, figure)) for each in (nominal, fitted))
        assert after < before / 2


def test_no_kernel_is_calibrated_past_the_data_sheet():
    stated = job_at(8192, {})
    found = autopar.calibrate([autopar.Run(job=stated, step_time_s=1e-3)])
    efficiency = with_factors(workload_of(stated).hardware, found.factors).efficiency
    assert all(getattr(efficiency, name) < 1 for name in RATES)


@pytest.mark.parametrize("engine", ["torch", "megatron"])
def test_rival_factors_priced_together_cost_what_each_does_alone(engine):
    plan = {"tp_size": 2, "cp_size": 2, "ep_size": 2, "pp_size": 2, "recompute": {"0": "selective"}}
    workload = workload_of(job(tiny("deepseek_v3"), accelerator=plan, engine=engine, cluster={"nodes": 2}))
    plan, draw = plan_of(workload), np.random.default_rng(0)
    factors = {name: draw.uniform(0.5, 1.5, (3, 1)) for names in _TIME | _MEMORY for name in names}
    together = with_factors(workload.hardware, factors)
    pricer = Pricer(workload, plan.recompute, together)
    times, peaks = (prices_under(pricer, plan, 3, of_memory) for of_memory in (False, True))
    for rival in range(3):
        hardware = with_factors(workload.hardware, {name: x[rival, 0] for name, x in factors.items()})
        alone = price(workload, plan, hardware)
        assert (times[rival], peaks[rival]) == pytest.approx((alone.step_time_s, alone.peak_memory_gib))


def test_a_job_names_a_saved_calibration_and_takes_its_errors(tmp_path):
    fitted().save(path := tmp_path / "calibration.yaml")
    assert autopar.Calibration.load(path) == fitted()
    nominal, named = (autopar.estimate(job_at(8192, {}, calibration=name)) for name in (None, str(path)))
    assert named == autopar.estimate(job_at(8192, {}), fitted())
    assert (nominal.basis, named.basis) == ("nominal", "calibrated")
    for found in (nominal, named):
        assert found.step_time_range_s[0] < found.step_time_s < found.step_time_range_s[1]
        assert found.peak_memory_range_gib[0] < found.peak_memory_gib < found.peak_memory_range_gib[1]
    assert named.step_time_range_s[1] / named.step_time_s < nominal.step_time_range_s[1] / nominal.step_time_s


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version: 2", "version: 3", "from a later autopar"),
        ("matmul:", "matmull:", "unknown factor matmull"),
        ("0.8", "-0.8", "must be above 0"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, old, new, message):
    PLANTED.save(path := tmp_path / "calibration.yaml")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(autopar.InputError, match=message):
        autopar.Calibration.load(path)


def test_another_device_is_refused():
    other = job_at(8192, {}, device="a100")
    with pytest.raises(autopar.InputError, match="calibration is of h100-sxm-80gb"):
        autopar.estimate(other, PLANTED)
    with pytest.raises(autopar.InputError, match="calibrate each of those alone"):
        autopar.calibrate([autopar.Run(job=each, step_time_s=1.0) for each in (other, job_at(8192, {}))])


@pytest.mark.parametrize("measured", [{}, {"step_time_s": 0}, {"peak_memory_gib": float("nan")}])
def test_a_run_needs_a_real_measurement(measured):
    with pytest.raises(autopar.InputError, match="Run"):
        autopar.Run(job=job(), **measured)
