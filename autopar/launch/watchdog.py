"""Ending a run whose ranks no longer advance, and naming the rank that is to blame.

The first rank to see trouble calls the roll through the process group's store. Each rank's watchdog thread
answers with where its main thread is. A rank that gives no answer is dead or frozen; otherwise the culprit is
one that is not waiting for the others.
"""

import json
import re
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from socket import gethostname
from typing import Any

import torch.distributed as dist

from autopar.compat.pytorch import DISPATCH_FILES
from autopar.errors import AutoparError, one_line
from autopar.launch.local_rank import is_local_rank
from autopar.weights.ranks import from_first_rank

SLOW_PHASE = 5  # times `timeout_s`, for loading, compiling and saving
ROLL_CALL_S = 8.0
_POLL_S = 1.0
_TICK_S = 0.1
_MOST_NAMED = 8
_LOST_PEER = re.compile(r"gloo|nccl|connection (closed|reset)|broken pipe|timed out", re.IGNORECASE)
_MEMORY_COUNTER_FILE = "autopar/training/memory.py"  # It intercepts every op, as the dispatcher does.
_WAITING_LINES = re.compile(r"\.(wait|synchronize|item|tolist)\(")


def collective_timeout_s(timeout_s: float) -> float:
    """Returns a timeout for collectives that lets the watchdog report a hang before PyTorch does."""
    return SLOW_PHASE * timeout_s + 4 * ROLL_CALL_S


class Watchdog:
    """Watches one rank's progress. Every rank makes one. `abort` ends the rank from another thread."""

    def __init__(self, timeout_s: float, abort: Callable[[AutoparError], None]) -> None:
        world: Any = dist.group.WORLD
        # A connection of its own, as the main thread may be blocked in the group's.
        store = world.get_group_store()
        store = store if is_local_rank() else store.clone()
        self._store: Any = dist.PrefixStore(f"autopar/{from_first_rank(uuid.uuid4().hex)}", store)
        self._timeout_s, self._abort = timeout_s, abort
        self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        self._watched = threading.get_ident()
        self._done = threading.Event()
        self._trouble: str | None = None
        self._verdict: str | None = None
        self._has_lost_a_peer = False
        self.expect("starting", is_slow=True)

    def expect(self, work: str, is_slow: bool = False) -> None:
        """Starts the clock for the next piece of work, which shows that the last one has ended."""
        self._phase = (work, self._timeout_s * (SLOW_PHASE if is_slow else 1))

    @property
    def work(self) -> str:
        return self._phase[0]

    @contextmanager
    def watching(self) -> Iterator[None]:
        # Two threads, as a store whose host has frozen blocks the one that asks it.
        threads = [threading.Thread(target=task, daemon=True) for task in (self._keep_time, self._listen)]
        for thread in threads:
            thread.start()
        try:
            yield
        except RuntimeError as error:
            if self._world_size > 1 and (isinstance(error, dist.DistError) or _LOST_PEER.search(str(error))):
                self._has_lost_a_peer = True
                self._trouble = self._trouble or f"{self._phase[0]} failed ({one_line(error, 160)})"
                threads[0].join()
            raise
        finally:
            self._done.set()
            for thread in threads:
                thread.join(_POLL_S)

    def _keep_time(self) -> None:
        phase, waited_s, troubled_s, last = self._phase, 0.0, 0.0, time.monotonic()
        while not self._done.wait(_TICK_S):
            # A job that its scheduler suspended has not hung.
            passed_s, last = min(time.monotonic() - last, ROLL_CALL_S / 4), time.monotonic()
            waited_s, phase = (waited_s + passed_s if phase is self._phase else 0.0), self._phase
            if self._trouble:
                troubled_s += passed_s
            elif waited_s > phase[1]:
                self._trouble = (
                    f"{phase[0]} did not end in {phase[1]:g} s; if it needs longer, raise training.timeout_s"
                )
            if self._verdict or troubled_s > 2 * ROLL_CALL_S:
                unanswered = f"rank 0's node does not answer rank {self._rank}, and {self._trouble}"
                return self._abort(AutoparError(self._verdict or unanswered))

    def _listen(self) -> None:
        with suppress(RuntimeError):  # the store has gone, which the other thread reports
            while not (self._trouble or self._store.check(["trouble"])):
                if self._done.wait(_POLL_S):
                    return
            self._store.append("answers", json.dumps(self._answer()) + "\n")
            self._store.add("answered", 1)
            if self._trouble and self._store.add("trouble", 1) == 1:
                self._store.set("verdict", f"{self._call_the_roll()}, so {self._trouble}")
            self._trouble = self._trouble or "the run was given up"
            self._wait_for(lambda: self._store.check(["verdict"]), 2 * ROLL_CALL_S)
            verdict = self._store.get("verdict").decode()
            # The store may live in this process, so the others get a moment to read it too.
            with suppress(RuntimeError):
                self._store.add("told", 1)
                self._wait_for(lambda: self._store.add("told", 0) >= self._store.add("answered", 0), _POLL_S)
            self._verdict = verdict

    def _call_the_roll(self) -> str:
        self._wait_for(lambda: self._store.add("answered", 0) == self._world_size, ROLL_CALL_S)
        answers = [json.loads(line) for line in self._store.get("answers").decode().splitlines()]
        return blame(answers, self._world_size)

    def _wait_for(self, is_met: Callable[[], bool], most_s: float) -> None:
        deadline = time.monotonic() + most_s
        while not is_met() and time.monotonic() < deadline:
            time.sleep(2 * _TICK_S)

    def _answer(self) -> dict[str, Any]:
        stack = traceback.extract_stack(sys._current_frames()[self._watched])
        frame = next(frame for frame in reversed(stack) if not _only_dispatches(frame.filename))
        is_waiting = "torch/distributed/" in frame.filename or _WAITING_LINES.search(frame.line or "")
        return {
            "rank": self._rank,
            "host": gethostname(),
            "place": f"{frame.name} ({frame.filename}:{frame.lineno})",
            "is_waiting": bool(is_waiting) or self._has_lost_a_peer,
        }


def _only_dispatches(file: str) -> bool:
    return bool(DISPATCH_FILES.search(file)) or file.endswith(_MEMORY_COUNTER_FILE)


def blame(answers: list[dict[str, Any]], world_size: int) -> str:
    """Says which ranks are at fault, from the answers to a roll call."""
    if silent := sorted(set(range(world_size)) - {answer["rank"] for answer in answers}):
        return f"{_named(silent)} died or froze"
    places: dict[str, list[dict[str, Any]]] = {}
    for answer in sorted(answers, key=lambda answer: answer["rank"]):
        if not answer["is_waiting"]:
            places.setdefault(answer["place"], []).append(answer)
    if not places:
        return "every rank waits for another, which points to the network or a device"
    # On a GPU, a waiting rank can block on any line. Many wait on the same one, so blame the fewest.
    place, stuck = min(places.items(), key=lambda entry: len(entry[1]))
    return f"{_named([answer['rank'] for answer in stuck])} hung in {place} on {stuck[0]['host']}"


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return ", ".join(f"rank {rank}" for rank in ranks[:_MOST_NAMED]) + more
