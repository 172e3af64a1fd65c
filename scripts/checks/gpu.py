"""Check autopar on one GPU, with no network: python scripts/checks/gpu.py [WORD ...]

It runs `profile`, times the attention kernels, compares predicted with measured time and memory, and runs the
tests that are marked gpu. Words choose the tasks whose names hold one of them. It prints each result as it
comes, and a summary even if it is stopped. It exits with 1 if anything failed or was left undone.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from queue import Empty, SimpleQueue
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))

from scripts.checks.gpu_plans import COMPILED_PLANS, PLANS  # noqa: E402

WORKER = [sys.executable, "-m", "scripts.checks.gpu_worker"]
MACHINE, TESTS = "machine", "tests"
_KERNELS = ("flash", "efficient", "cudnn", "autopar", "autopar with a window")
_NEEDED = ("torch", "transformers", "peft", "numpy", "scipy", "networkx", "pydantic", "yaml", "platformdirs")
# Of the time: the most for one measurement, and for all that come before the tests.
_TASK_SHARE, _FIRST_SHARE = 0.2, 0.55
_OUTCOMES = {"PASSED": "ok", "XFAIL": "ok", "SKIPPED": "skipped", "FAILED": "failed", "ERROR": "failed"}
_TEST_LINE = re.compile(
    rf"(?:\[gw\d+\] ({'|'.join(_OUTCOMES)}) )?(tests/\S+::.+?)(?: ({'|'.join(_OUTCOMES)})\b.*)?"
)
_LOG_LINES = 15


class Check:
    def __init__(self, device: str, card: str, budget_s: float, folder: Path) -> None:
        self.device, self.card, self.budget_s, self.folder = device, card, budget_s, folder
        self.started_s = time.monotonic()
        self.results: dict[str, dict[str, Any]] = {}
        self.environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        self.environment |= dict.fromkeys(
            ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo0" if sys.platform == "darwin" else "lo"
        )
        self.environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}

    def left_s(self, share: float = 1.0) -> float:
        return self.started_s + share * self.budget_s - time.monotonic()

    def record(self, name: str, result: dict[str, Any]) -> None:
        self.results[name] = result
        status = "ok" if result["status"] == "ok" else result["status"].upper()
        print(f"{time.monotonic() - self.started_s:4.0f} s  {name:32} {status}  {result['text']}", flush=True)

    def measure(self, tasks: list[str], share: float) -> None:
        """Runs the tasks until `share` of the time has gone, in a new worker after each that fails."""
        while (due := [task for task in tasks if task not in self.results]) and self.left_s(share) > 0:
            command = [*WORKER, self.device, self.card, str(self.folder), *due]
            with closing(self._lines(command, share, _TASK_SHARE * self.budget_s)) as lines:
                for task in due:
                    line = next(lines, "")
                    if line is None and self.left_s(share) <= 0:
                        return
                    fault = "it took too long" if line is None else "its process died"
                    result = json.loads(line) if line else {"status": "failed", "text": fault}
                    is_last = result.pop("is_last", result["status"] == "failed")
                    self.record(task, result)
                    if result["status"] == "failed":
                        self._show_log()
                    if task == MACHINE and result["status"] != "ok":
                        return
                    if is_last:
                        break

    def test(self) -> None:
        """Only the files with such tests are collected, as others import packages that may be absent."""
        files = [
            str(path.relative_to(ROOT))
            for path in sorted(ROOT.glob("tests/**/test_*.py"))
            if re.search(r"mark\.gpu\b|\bneeds_gpu\b", path.read_text())
        ]
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "-rN", "--tb=short", "--color=no"]
        command += ["-o", "console_output_style=classic", "-p", "no:cacheprovider"]
        command += ["--continue-on-collection-errors", *["-n", "4"] * self._has_workers(), *files]
        printed: list[str] = []
        with closing(self._lines(command, 1.0, self.budget_s)) as lines:
            for line in lines:
                if line is None:
                    return
                printed.append(line.rstrip())
                if (found := _TEST_LINE.fullmatch(printed[-1])) and (word := found[1] or found[3]):
                    self.record(found[2], {"status": _OUTCOMES[word], "text": ""})
        last = next((line.strip("= ") for line in reversed(printed) if line.startswith("=")), "")
        is_ok = bool(re.search(r"\d+ (passed|skipped)", last)) and not re.search(r"\d+ (failed|error)", last)
        if not is_ok:
            details = (
                number for number, line in enumerate(printed) if re.match("=+ (ERRORS|FAILURES)", line)
            )
            print("\n".join(printed[next(details, 0) :]), file=sys.stderr)
            self._show_log()
        self.record(TESTS, {"status": "ok" if is_ok else "failed", "text": last or "pytest did not finish"})

    def _has_workers(self) -> bool:
        return self.device == "cuda" and find_spec("xdist") is not None

    def _lines(self, command: list[str], share: float, patience_s: float) -> Iterator[str | None]:
        """Yields the command's lines, and None if one is overdue. Closing this ends all its processes."""
        lines: SimpleQueue[str] = SimpleQueue()
        with (self.folder / "log").open("w") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                errors="replace",
                start_new_session=True,
            )

        def read() -> None:
            for line in process.stdout or ():
                lines.put(line)
            lines.put("")

        try:
            threading.Thread(target=read, daemon=True).start()
            while line := lines.get(timeout=max(min(self.left_s(share), patience_s), 0)):
                yield line
        except Empty:
            yield None
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # A process may be stuck in the driver.
                process.wait(5)

    def _show_log(self) -> None:
        for line in (self.folder / "log").read_text(errors="replace").splitlines()[-_LOG_LINES:]:
            print(f"        | {line}", file=sys.stderr)

    def summarise(self, tasks: list[str]) -> bool:
        """Prints the summary, and returns whether all went well."""
        counts = Counter(result["status"] for result in self.results.values())
        listed = ", ".join(f"{count} {status}" for status, count in counts.items()) or "no result"
        print(f"\nAfter {time.monotonic() - self.started_s:.0f} s on {self.device}: {listed}")
        plans = {name: result["errors"] for name, result in self.results.items() if "errors" in result}
        for key in dict.fromkeys(key for errors in plans.values() for key in errors):
            errors = {name: each[key] for name, each in plans.items() if key in each}
            low, high = min(errors, key=errors.__getitem__), max(errors, key=errors.__getitem__)
            print(
                f"{key}, {len(errors)} plans: median error {median(map(abs, errors.values())):.1%}, "
                f"from {errors[low]:+.1%} ({low}) to {errors[high]:+.1%} ({high})"
            )
        failed = [name for name, result in self.results.items() if result["status"] not in ("ok", "skipped")]
        undone = [task for task in tasks if task not in self.results]
        for title, names in (("Failed", failed), ("Not finished", undone)):
            if names:
                print(f"{title}: {'; '.join(names)}")
        return not (failed or undone)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD", help="such as tests, attention, moe or compiled")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--card", default="", help="the catalog's name to price the GPU as")
    parser.add_argument("--minutes", type=float, default=7.75, help="the time budget (default: 7.75)")
    parser.add_argument("--output", type=Path, help="a JSON file for the results, in full")
    arguments = parser.parse_args()
    if missing := [name.replace("yaml", "pyyaml") for name in _NEEDED if not find_spec(name)]:
        parser.error(f"these packages are missing: {' '.join(missing)}")
    if not 0 < arguments.minutes < 1e4:
        parser.error(f"--minutes is {arguments.minutes:g}; give a number between 0 and 10000")
    if arguments.output and (arguments.output.is_dir() or not os.access(arguments.output.parent, os.W_OK)):
        parser.error(f"cannot write --output {arguments.output}; name a file in a folder that exists")
    first = ["profile", *(f"attention, {kernel}" for kernel in _KERNELS), *PLANS]
    # Compiling is slow, so all but one of the tasks that need it get only the time that is left.
    compiled = COMPILED_PLANS if arguments.device == "cuda" else ()
    first, last = [*first, *compiled[:1]], ["attention, autopar soft-capped", *compiled[1:]]
    arguments.phases = [
        [task for task in phase if any(word in task for word in arguments.words or [""])]
        for phase in (first, [TESTS], last)
    ]
    if not any(arguments.phases):
        parser.error(f"no task's name holds {' or '.join(arguments.words)}; try tests, attention or moe")
    return arguments


def main() -> int:
    arguments = _arguments()
    first, tests, last = arguments.phases
    if arguments.device == "cpu":  # Nothing is compiled, so one worker does it all.
        first, last = first + last, []
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

    def stop(number: int, frame: object) -> None:
        for each in stops:  # A second signal must not cut the summary short.
            signal.signal(each, signal.SIG_IGN)
        raise KeyboardInterrupt

    with tempfile.TemporaryDirectory(prefix="autopar-check-") as folder:
        check = Check(arguments.device, arguments.card, 60 * arguments.minutes, Path(folder))
        try:
            for number in stops:
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    signal.signal(number, stop)
            check.measure([MACHINE, *first], _FIRST_SHARE if tests else 1.0)
            if check.results.get(MACHINE, {}).get("status") == "ok":
                if tests:
                    check.test()
                check.measure([*first, *last], 1.0)
        except KeyboardInterrupt:
            print("\nStopped.")
        is_ok = check.summarise([MACHINE, *first, *tests, *last])
    if arguments.output:
        draft = arguments.output.with_name(f".{arguments.output.name}.{os.getpid()}")
        draft.write_text(json.dumps(check.results, indent=1))
        draft.replace(arguments.output)
    return int(not is_ok)


if __name__ == "__main__":
    sys.exit(main())
