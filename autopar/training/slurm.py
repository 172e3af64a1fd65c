"""An sbatch script that trains a resolved job, with one torchrun on each node."""

import re
import shlex
from pathlib import Path

from autopar.config.files import write_atomically
from autopar.config.job import Job
from autopar.hardware.catalog import catalog_name

_SAVE_S = 600  # between SIGTERM and SIGKILL, for a step and a checkpoint


def write_slurm_script(job: Job, plan: Path, path: Path) -> None:
    cluster = job.cluster
    # sbatch reads its own lines by other rules than the shell's, so no text of the user's is quoted there.
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", plan.stem)
    devices = "cpus-per-task" if catalog_name(cluster.device) == "cpu" else "gpus-per-node"
    script = f"""#!/bin/bash
#SBATCH --job-name=autopar-{name}
#SBATCH --nodes={cluster.nodes}
#SBATCH --ntasks-per-node=1
#SBATCH --{devices}={cluster.devices_per_node}
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@{_SAVE_S}
#SBATCH --open-mode=append

# Submit it from the environment that has autopar, adding your site's options, such as --partition and --time.
# Submit it again to resume. Where the cluster sees the plan under another path, give that as the argument.
set -euo pipefail
plan={shlex.quote(str(plan.absolute()))}
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")

exec srun --kill-on-bad-exit=1 bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \\
    --nnodes={cluster.nodes} --nproc-per-node={cluster.devices_per_node} --shutdown-timeout={_SAVE_S} \\
    --master-addr="${{hosts%%$'\\n'*}}" --master-port="${{MASTER_PORT:-29500}}" \\
    -m autopar train "${{1:-$plan}}"
"""
    write_atomically(path, script)
