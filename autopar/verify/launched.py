"""Verifying under a launcher, whose processes are usually many more than the twin's ranks.

They form as many copies of the twin as they can, so that every device takes part.
"""

import pickle
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch.distributed as dist

from autopar.config.job import Job
from autopar.config.launcher import launched_as
from autopar.config.loading import with_values
from autopar.launch.starting import joined_group
from autopar.launch.together import run_together
from autopar.verify.verification import Checks, Verification, checks_for, require_device, verdict_of


def verify_launched(load: Callable[[], Job], device: str) -> Verification:
    """Every process calls it, and gets the same result. Only rank 0 loads the job and reads its model."""
    results = [result for result in run_together(partial(_take_part, load, device)) if result]
    return max(results, key=lambda result: (not result.ok, result.max_error or 0.0))


def members_of_copies(world_size: int, ranks: int, tp_size: int) -> list[list[int]]:
    """Returns the launcher's ranks in each copy of a twin of `ranks` ranks.

    A tp group stays on neighbouring devices, as in a real run. A copy's groups lie as far apart as they can,
    so that its other traffic crosses the network.
    """
    copies = world_size // ranks
    return [
        [(rank // tp_size * copies + copy) * tp_size + rank % tp_size for rank in range(ranks)]
        for copy in range(copies)
    ]


def _take_part(load: Callable[[], Job], device: str, store: dist.Store) -> Verification | None:
    require_device(device)
    rank, world_size = launched_as()
    with tempfile.TemporaryDirectory(prefix="autopar-twin-") as folder:
        if rank == 0:
            made = checks_for(load(), Path(folder), device, world_size)
            configs = {str(path): path.read_text() for path in Path(folder).rglob("*.json")}
            store.set("checks", pickle.dumps((made, configs)))  # type: ignore[arg-type]
        checks, configs = pickle.loads(store.get("checks"))
        if isinstance(checks, Verification):
            return checks
        return _run_copy(_with_own_configs(checks, configs, Path(folder)), device, store)


def _with_own_configs(checks: Checks, configs: dict[str, str], folder: Path) -> Checks:
    """Writes the twins' configs again, as other nodes cannot see rank 0's temporary folder."""

    def moved(number: int, job: Job) -> Job:
        if (text := configs.get(str(job.model.pretrained_model_name_or_path))) is None:
            return job
        (path := folder / f"config-{number}.json").write_text(text)
        return with_values(job, {"model.pretrained_model_name_or_path": str(path)})

    return replace(checks, jobs=[moved(number, job) for number, job in enumerate(checks.jobs)])


def _run_copy(checks: Checks, device: str, store: dist.Store) -> Verification | None:
    from autopar.verify.comparison import TIMEOUT_S, judge_on_ranks

    rank, world_size = launched_as()
    copies = members_of_copies(world_size, checks.ranks, checks.tp_size)
    members = next((members for members in copies if rank in members), None)
    if members is None:
        return None
    place = members.index(rank), checks.ranks
    with joined_group(device, TIMEOUT_S, dist.PrefixStore(f"copy-{members[0]}", store), place):
        judged = judge_on_ranks(checks.jobs, device)
    if rank != members[0]:
        return None
    result, idle = verdict_of(checks, judged), world_size % checks.ranks
    where = f"{len(copies)} {'copy' if len(copies) == 1 else 'copies'} of the twin"
    if not result.ok:
        where += f"; this result is from ranks {', '.join(map(str, members))}"
    return replace(
        result,
        covered=[*result.covered, f"{world_size - idle} of the launcher's {world_size} ranks, as {where}"],
        not_covered=result.not_covered + [f"the last {idle} of the ranks, too few for a copy"] * (idle > 0),
    )
