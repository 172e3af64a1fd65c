from typing import Annotated

import typer

from autopar.cli.options import AsJson, JobPath, Sets, print_json


def train(
    path: JobPath,
    requeues: Annotated[
        bool, typer.Option("--requeue", help="Under sbatch, save before the time limit and requeue the job.")
    ] = False,
    checks_memory: Annotated[
        bool,
        typer.Option(
            "--memory-check/--no-memory-check",
            help="Before the first step, check that the plan fits the memory.",
        ),
    ] = True,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Train with the job's plan, or resume. Starts local ranks, unless a launcher such as torchrun has."""
    import autopar

    job = autopar.load_job(path, sets or ())
    from autopar.config.launcher import launched_as
    from autopar.recovery.chosen import with_fixed
    from autopar.recovery.running import train as run

    final = run(with_fixed(job, sets or ()), checks_memory, requeues)
    if launched_as()[0] != 0:
        return
    if as_json:
        print_json({"final": str(final)})
    else:
        print(f"The trained model is in {final}")
        if job.training.lora and job.training.lora.merge:
            print(f"That is the adapter, and the merged model is in {final}-merged")
