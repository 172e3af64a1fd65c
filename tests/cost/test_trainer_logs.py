"""Logs with made-up figures, in the layouts that Megatron and torchtitan print."""

import pytest

import autopar
from autopar.config.loading import with_values
from autopar.cost.calibration.runs import read_runs
from autopar.errors import AutoparWarning, InputError

OOM = (
    "[rank3]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.96 GiB. "
    "GPU 3 has a total capacity of 79.11 GiB of which 1.02 GiB is free.\n"
)


def trained(engine, **accelerator):
    return autopar.load_job(
        {
            "model": {"pretrained_model_name_or_path": "llama-3.1-8b"},
            "cluster": {"device": "h100-sxm-80gb"},
            "engine": engine,
            "training": {"seq_len": 4096, "global_batch_size": 16, "micro_batch_size": 1},
            "accelerator": {"tp_size": 2, "recompute": "none"} | accelerator,
        }
    )


def read(tmp_path, job, text):
    (path := tmp_path / "run.log").write_text(text)
    (run,) = read_runs(job, path)
    return run.step_time_s, run.peak_memory_gib, run.out_of_memory


def megatron_start(pp=1, micro_batch_size=1):
    arguments = {"micro_batch_size": micro_batch_size, "global_batch_size": 16, "seq_length": 4096}
    arguments |= {"encoder_seq_length": 512, "recompute_granularity": None}
    return (
        f"using world size: 8, data-parallel size: {4 // pp}, context-parallel size: 1, hierarchical "
        f"context-parallel sizes: None, tensor-model-parallel size: 2, pipeline-model-parallel size: {pp}\n"
    ) + "".join(f"  {name} {'.' * (48 - len(name))} {value}\n" for name, value in arguments.items())


def megatron_steps(*times_ms, first=1, batch=16):
    return "".join(
        f" [2026-01-05 10:00:00] iteration {number:8d}/     100 | consumed samples: {16 * number:12d} |"
        f" elapsed time per iteration (ms): {time:.1f} | throughput per GPU (TFLOP/s/GPU): 400.0 |"
        f" learning rate: 3.000000E-04 | global batch size: {batch:5d} | lm loss: 9.1E+00 |\n"
        for number, time in enumerate(times_ms, first)
    )


def megatron_memory(rank, step, mib):
    return (
        f"[Rank {rank}] (after {step} iterations) memory (MB) | allocated: 100.25 | max allocated: 200.5"
        f" | reserved: 300.0 | max reserved: {mib:.1f}"
    )


MEGATRON = (
    megatron_start()
    + megatron_steps(30000, 2500)
    + megatron_memory(0, 2, 60 * 1024)
    + megatron_memory(1, 2, 61 * 1024)  # Two ranks wrote at once.
    + "\n validation loss at iteration 2 | lm loss value: 9.0E+00 |\n"
    + megatron_steps(1240, 1250, 1260, first=3)
)
TITAN_STARTS = (
    "Building 2-D device mesh with ['dp_shard', 'tp'], [4, 2]\nTrainer is initialized with local batch size "
    "1, global batch size 16, gradient accumulation steps 4, sequence length 4096, total steps 100\n",
    "Building device mesh with parallelism: pp=1, dp_replicate=1, dp_shard=4, cp=1, tp=2, ep=1\n"
    "Trainer is initialized with 4096 tokens per DP rank, 65536 tokens per train step, gradient\n",
    "Building 2-D device mesh with ['dp', 'tp'], [4, 2]\n",
)


def titan_step(number, rate, gib=50.0, rank=0):
    return (
        f"[rank{rank}]:[titan] 2026-01-05 10:00:00,123 - root - INFO - \x1b[31mstep: {number:2}  "
        f"\x1b[32mloss:  9.1234  \x1b[38;2;180;60;0mgrad_norm:  1.5000  \x1b[38;2;54;234;195mmemory: "
        f"{gib:5.2f}GiB(63.20%)  \x1b[34mtps: {rate:,}  \x1b[36mtflops: 400.00  \x1b[35mmfu: 40.00%\x1b[39m\n"
    )


TITAN_STEPS = (
    titan_step(1, 300)
    + titan_step(10, 5000)
    + titan_step(20, 8192)
    + titan_step(20, 8192, gib=52.5, rank=1)
    + "validate step: 20  loss:  9.0000  memory: 70.00GiB(88.00%)  tps: 30,000\n"
    + "Saving the checkpoint (or staging if async is enabled).\n"
    + titan_step(30, 2000)
)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: text.replace(" ", "\xa0"),
        lambda text: "".join(f" 7: [default3]:{line}\r\n" for line in text.splitlines()),
        lambda text: "{'lr': 1}\n\0\0\0" + text,
        lambda text: text + megatron_steps(9, first=6)[:118],  # A kill cut the last line short.
        lambda text: text + megatron_start() + megatron_steps(30000, 2500, first=4),
        lambda text: text.replace(megatron_steps(30000), OOM + megatron_steps(30000)),  # It was caught.
    ],
)
def test_megatrons_log_gives_the_steady_time_and_the_worst_ranks_peak(tmp_path, change):
    time_s, *rest = read(tmp_path, trained("megatron"), change(MEGATRON))
    assert (time_s, *rest) == (pytest.approx(1.25), 61, False)


@pytest.mark.parametrize("start", TITAN_STARTS)
@pytest.mark.parametrize("rate", ["tps", "wps"])
def test_torchtitans_rate_is_of_one_device(tmp_path, start, rate):
    job = trained("torchtitan", zero_stage=3)
    assert read(tmp_path, job, start + TITAN_STEPS.replace("tps", rate)) == (1.0, 52.5, False)


def test_only_the_reports_of_the_jobs_batch_count_while_it_ramps_up(tmp_path):
    text = megatron_start() + megatron_steps(*[600] * 6, batch=8) + megatron_steps(1250, first=7)
    assert read(tmp_path, trained("megatron"), text)[0] == 1.25


def test_a_log_that_ends_out_of_memory_says_so_and_has_no_peak(tmp_path):
    job = trained("megatron")
    assert read(tmp_path, job, megatron_start() + OOM) == (None, None, True)
    assert read(tmp_path, job, MEGATRON + OOM) == (1.25, None, True)
    with pytest.warns(AutoparWarning, match="nothing shows"):
        assert read(tmp_path, job, "Traceback (most recent call last):\n" + OOM) == (None, None, True)
    with pytest.warns(AutoparWarning, match="from line 1 is left out, as it has micro_batch_size 2"):
        assert read(tmp_path, job, megatron_start(micro_batch_size=2) + OOM + MEGATRON) == (1.25, 61, False)


def test_a_peak_that_may_be_too_low_is_not_used(tmp_path):
    job, steps = trained("megatron", pp_size=2), megatron_start(pp=2) + megatron_steps(9000, 1250, 1250)
    first, last = megatron_memory(0, 2, 40960), megatron_memory(4, 2, 51200)
    assert read(tmp_path, job, steps + first + last)[1] == 50
    with pytest.warns(AutoparWarning, match="every pipeline stage"):
        assert read(tmp_path, job, steps + first)[1] is None
    with pytest.warns(AutoparWarning, match="first step only"):
        assert read(tmp_path, job, steps + (first + last).replace("after 2", "after 1"))[1] is None


@pytest.mark.parametrize(
    ("engine", "values", "text", "cause"),
    [
        ("megatron", {"training.global_batch_size": 32}, MEGATRON, "global_batch_size 16, and the job 32"),
        ("megatron", {"cluster.nodes": 2}, MEGATRON, "devices 8, and the job 16"),
        ("megatron", {"accelerator.tp_size": 4}, MEGATRON, "tp_size 2, and the job 4"),
        ("megatron", {"accelerator.recompute": "full"}, MEGATRON, "recompute off, and the job on"),
        ("megatron", {"cluster.device": "a100-sxm-40gb"}, MEGATRON + OOM, "79.11 GiB"),
        ("megatron", {}, megatron_start() + megatron_steps(30000), "3 reports or more"),
        ("torch", {}, MEGATRON, "a log of megatron"),
        ("torchtitan", {"training.seq_len": 2048}, TITAN_STARTS[0] + TITAN_STEPS, "seq_len 4096"),
        ("torchtitan", {"training.seq_len": 2048}, TITAN_STARTS[1] + TITAN_STEPS, "tokens_per_step 65536"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_log_of_another_job_is_refused_with_the_cause(tmp_path, engine, values, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, with_values(trained(engine), values), text)
