"""sbatch scripts that train a resolved job on its own engine, with one torchrun on each node."""

import re
import shlex
from pathlib import Path

from autopar.config.job import Job
from autopar.hardware.catalog import catalog_name, hardware_of
from autopar.launch.time_limit import SAVE_S

_CONFIG_SUFFIXES = {"megatron": ".sh", "torchtitan": ".py", "transformers": ".py", "deepspeed": ".py"}
_SRUN = "exec srun --kill-on-bad-exit=1 bash -c"  # only a shell on each node knows that node's rank


def exported_config_path(job: Job, script: Path) -> Path | None:
    """Where the script of another engine finds the exported config. Its name suits a Python module."""
    if job.engine == "torch":
        return None
    stem = re.sub(r"[^A-Za-z0-9_]", "_", script.stem)
    return script.with_name(f"{stem}_{job.engine}{_CONFIG_SUFFIXES[job.engine]}")


def slurm_script(job: Job, plan: Path, script: Path) -> str:
    """The text of `script`, for the job that is saved as `plan`."""
    cluster, config = job.cluster, exported_config_path(job, script)
    # sbatch reads its own lines by other rules than the shell's, so no text of the user's is quoted there.
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", plan.stem)
    devices = "cpus-per-task" if catalog_name(cluster.device) == "cpu" else "gpus-per-node"
    # The price assumes that the job gets equally many nodes from each NVLink domain.
    together = hardware_of(cluster).nodes_per_domain if cluster.nvlink_domain else 1
    segment = f"\n#SBATCH --segment={together}" * (together > 1)
    if config is None:
        launch = _autopar(job, plan)
    elif job.engine == "megatron":
        launch = _megatron(config)
    else:
        launch = _torchtitan(job, config) if job.engine == "torchtitan" else _trainer(job, config)
    return f"""#!/bin/bash
#SBATCH --job-name=autopar-{name}
#SBATCH --nodes={cluster.nodes}{segment}
#SBATCH --ntasks-per-node=1
#SBATCH --{devices}={cluster.devices_per_node}
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --open-mode=append
#SBATCH --requeue

# Give sbatch your site's options, such as --partition and --time.
set -euo pipefail
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR="${{hosts%%$'\\n'*}}" MASTER_PORT="${{MASTER_PORT:-29500}}"

{launch}"""


def _autopar(job: Job, plan: Path) -> str:
    return f"""\
# Submit it from the environment that has autopar. Before the time limit, the run saves and requeues the job.
# Where the cluster sees the plan under another path, give that as the argument.
plan={_quoted(plan)}
# A run that is stopped gets this many seconds to save. The torchrun of PyTorch 2.11 always gives 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT={SAVE_S}
{_torchrun(job)} \\
    -m autopar train "${{1:-$plan}}" --requeue
"""


def _megatron(config: Path) -> str:
    return f"""\
# Submit it from Megatron-LM's folder, and again to resume. Arguments after its name go to Megatron.
{_SRUN} 'NODE_RANK="$SLURM_NODEID" exec bash "$@"' bash \\
    {_quoted(config)} "$@"
"""


def _torchtitan(job: Job, config: Path) -> str:
    return f"""\
# Submit it from the environment that has torchtitan, and again to resume.
# Arguments after its name go to torchtitan.
export PYTHONPATH={_quoted(config.parent)}"${{PYTHONPATH:+:$PYTHONPATH}}"
{_torchrun(job)} \\
    -m torchtitan.train --module {config.stem} --config plan "$@"
"""


def _trainer(job: Job, script: Path) -> str:
    return f"""\
# Submit it from the environment that has the trainer, and again to resume.
{_torchrun(job)} \\
    {_quoted(script)}
"""


def _torchrun(job: Job) -> str:
    return f"""{_SRUN} 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \\
    --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \\
    --nnodes={job.cluster.nodes} --nproc-per-node={job.cluster.devices_per_node}"""


def _quoted(path: Path) -> str:
    return shlex.quote(str(path.absolute()))
