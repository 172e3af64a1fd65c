"""The lines that Megatron and torchtitan print, and what each says about a launch.

The patterns are searched for anywhere in a line, so timestamps and the prefixes of torchrun and srun need no
rule. Each figure's pattern includes what follows it, so a line that was cut short is never misread.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

OUT_OF_MEMORY = re.compile(r"(?:CUDA|HIP)(?: error:)? out of memory|Cuda failure (?:2 )?'out of memory'")
_COLOUR = re.compile(r"(?:\x1b|\^\[|#033)?\[[\d;]+m")  # An editor or syslog may have spelt out the escape.
_NUMBER = r"\d{1,12}(?:\.\d+)?"
_CAPACITY = re.compile(rf"(?:total capac\w+ of|capacity: [^\n]{{1,80}} with) ({_NUMBER}) ?GiB")


@dataclass(frozen=True)
class Step:
    """One rank's report, which is a mean over the steps since its last one."""

    number: int
    time_s: float | None = None
    tokens_per_device_s: float | None = None
    global_batch_size: int | None = None


@dataclass(frozen=True)
class Peak:
    gib: float
    step: int
    rank: int | None = None


@dataclass
class Line:
    """What one line says. Ranks that write at the same moment may put several reports on it."""

    settings: dict[str, int | str] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    peaks: list[Peak] = field(default_factory=list)
    pauses: bool = False  # The trainer does other work, which its next report counts as training.


@dataclass(frozen=True)
class LogFormat:
    engine: str
    mark: re.Pattern[str]  # Only this trainer prints it.
    read: Callable[[str], Line]


def plain_text(text: str) -> str:
    """Without colours, and without the non-breaking spaces of a log that was copied from a web page."""
    return _COLOUR.sub("", text).replace("\xa0", " ")


def format_of(text: str) -> LogFormat | None:
    plain = plain_text(text)
    return next((each for each in _FORMATS if each.mark.search(plain)), None)


def capacity_gib(text: str) -> float | None:
    """A device's memory, as torchtitan's start and PyTorch's out-of-memory error state it."""
    found = _CAPACITY.search(text)
    return float(found[1]) if found else None


_MEGATRON_ARGUMENTS = {
    "data_parallel_size": "dp_size",
    "tensor_model_parallel_size": "tp_size",
    "pipeline_model_parallel_size": "pp_size",
    "context_parallel_size": "cp_size",
    "expert_model_parallel_size": "ep_size",
    "micro_batch_size": "micro_batch_size",
    "global_batch_size": "global_batch_size",
    "seq_length": "seq_len",
}
_MEGATRON_ARGUMENT = re.compile(rf"\b({'|'.join(_MEGATRON_ARGUMENTS)}) \.{{3,}} (\d{{1,12}})\s*$")
_MEGATRON_RECOMPUTE = re.compile(r"\brecompute_granularity \.{3,} (None|selective|full)\b")
_MEGATRON_DEGREES = {
    "using world size": "devices",
    "data-parallel size": "dp_size",
    "data-parallel-size": "dp_size",
    "context-parallel size": "cp_size",
    "tensor-model-parallel size": "tp_size",
    "pipeline-model-parallel size": "pp_size",
}
_MEGATRON_DEGREE = re.compile(rf"({'|'.join(_MEGATRON_DEGREES)}): (\d{{1,12}})(?=,|\s*$)")
_MEGATRON_STEP = re.compile(
    r"iteration +(\d{1,12})/ *\d+ \|(?: [a-z ]+: +\d+ \|)*"
    rf" elapsed time per iteration \((m?s)\): ({_NUMBER}) \|"
    r"(?:(?: [^|]{1,80}\|){0,8}? global batch size: +(\d{1,12}) \|)?"
)
# The last figure ends its line, or is followed by another field or another rank's report.
_MEGATRON_PEAK = re.compile(
    r"\[Rank (\d{1,12})\] \((?:after|before save_checkpoint for iteration) (\d{1,12})(?: iterations)?\)"
    r" memory \(MB\)[^\[]{0,200}?max reserved: (\d{1,12}\.\d+)"
)


def _megatron_line(text: str) -> Line:
    """Megatron stops its clock while it evaluates or saves, so no report is slowed by those."""
    line = Line()
    if " ..." in text:
        if found := _MEGATRON_ARGUMENT.search(text):
            line.settings[_MEGATRON_ARGUMENTS[found[1]]] = int(found[2])
        if found := _MEGATRON_RECOMPUTE.search(text):
            line.settings["recompute"] = "off" if found[1] == "None" else "on"
    if "using world size" in text:
        line.settings |= {_MEGATRON_DEGREES[name]: int(n) for name, n in _MEGATRON_DEGREE.findall(text)}
    for number, unit, time, batch in _MEGATRON_STEP.findall(text):
        time_s = float(time) / (1000 if unit == "ms" else 1)
        line.steps.append(Step(int(number), time_s, global_batch_size=int(batch) if batch else None))
    for rank, step, mib in _MEGATRON_PEAK.findall(text):  # Its MB are 1024 x 1024 bytes.
        line.peaks.append(Peak(float(mib) / 1024, int(step), int(rank)))
    return line


_TITAN_LISTED_MESH = re.compile(r"Building \d-D device mesh with [\[(]([^\])]*)[\])], [\[(]([\d, ]*)[\])]")
_TITAN_NAMED_MESH = re.compile(r"Building device mesh with parallelism: ((?:\w+=\d{1,12}(?:, )?)+)")
_TITAN_BATCH = {
    "local_batch_size": re.compile(r"local batch size (\d{1,12}),"),
    "global_batch_size": re.compile(r"global batch size (\d{1,12}),"),
    "seq_len": re.compile(r"sequence length (\d{1,12}),"),
    "tokens_per_step": re.compile(r"(\d{1,12}) tokens per train step"),
}
# Early versions call the rate wps. A validation's report has no mfu, and says "validate step".
_TITAN_STEP = re.compile(
    r"(?<!validate )step: +(\d{1,12})\s+loss: +\S+\s+(?:grad_norm: +\S+\s+)?"
    rf"memory: +({_NUMBER})GiB\(\S+\)\s+[tw]ps: (\d[\d,]{{0,15}})\s+(?:tflops|mfu)"
)
_TITAN_PAUSE = re.compile(r"Saving (?:the|a full) checkpoint|Dumping (?:profiler traces|memory snapshot)")
_TITAN_RECOMPUTE = re.compile(r"Applied \w+ activation checkpointing")


def _titan_line(text: str) -> Line:
    line = Line(pauses=bool(_TITAN_PAUSE.search(text)))
    if found := _TITAN_LISTED_MESH.search(text):
        names, sizes = re.findall(r"\w+", found[1]), map(int, re.findall(r"\d{1,12}", found[2]))
        line.settings |= _titan_degrees(dict(zip(names, sizes, strict=False)))
    if found := _TITAN_NAMED_MESH.search(text):
        line.settings |= _titan_degrees({name: int(n) for name, n in re.findall(r"(\w+)=(\d+)", found[1])})
    if "Trainer is initialized" in text or "Training starts at" in text:
        stated = {name: pattern.search(text) for name, pattern in _TITAN_BATCH.items()}
        line.settings |= {name: int(found[1]) for name, found in stated.items() if found}
    if _TITAN_RECOMPUTE.search(text):
        line.settings["recompute"] = "on"
    for number, gib, rate in _TITAN_STEP.findall(text):
        line.steps.append(Step(int(number), tokens_per_device_s=float(rate.replace(",", ""))))
        line.peaks.append(Peak(float(gib), int(number)))
    return line


def _titan_degrees(mesh: dict[str, int]) -> dict[str, int]:
    """A listed mesh leaves out each dimension of size 1, and under ep it splits dp_shard in two."""
    sizes = defaultdict(lambda: 1, mesh)
    dp_size = math.prod(size for name, size in mesh.items() if name.startswith("dp"))
    degrees = {"dp_size": dp_size} | {f"{axis}_size": sizes[axis] for axis in ("tp", "cp", "pp")}
    degrees["devices"] = math.prod(degrees.values())
    if "dp" not in mesh:  # The earliest versions do not say whether they shard.
        degrees["dp_shard_size"] = dp_size // max(sizes["dp_replicate"], 1)
    return degrees | ({"ep_size": mesh["ep"]} if "ep" in mesh else {})


_FORMATS = (
    LogFormat(
        "megatron",
        re.compile(r"elapsed time per iteration \(m?s\): |using world size: \d|_model_parallel_size \.{3}"),
        _megatron_line,
    ),
    LogFormat(
        "torchtitan",
        re.compile(r"GiB\(\S+%\)\s+[tw]ps: |Building (?:\d-D )?device mesh with"),
        _titan_line,
    ),
)
