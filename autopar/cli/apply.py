import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autopar.cli.codegen import bundle_beside
from autopar.cli.options import AsJson, Force, JobPath, Sets, Storage, StudyName, print_json
from autopar.errors import AutoparError, InputError

if TYPE_CHECKING:
    from autopar.config.job import Job
    from autopar.verify.verification import Verification


def apply(
    path: JobPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PLAN.yaml", help="Where to write the plan.")
    ],
    study: StudyName = None,
    storage: Storage = None,
    rank: Annotated[int, typer.Option(help="Which of the ranked plans, from 1.", min=1)] = 1,
    verifies: Annotated[
        bool, typer.Option("--verify/--no-verify", help="Check the plan's gradients first.")
    ] = True,
    slurm: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write an sbatch script that trains the plan.")
    ] = None,
    force: Force = False,
    sets: Sets = None,
    as_json: AsJson = False,
) -> None:
    """Write the study's best plan as a resolved job, after verifying it."""
    import autopar
    from autopar.config.loading import job_text, with_values
    from autopar.config.outputs import Output
    from autopar.interop.exporting import export_job
    from autopar.launch.slurm import exported_config_path, slurm_script
    from autopar.recovery.chosen import as_asked, with_choices, with_fixed
    from autopar.recovery.recording import with_study
    from autopar.search.describing import describe_plan
    from autopar.search.study.measurements import MeasuredPlan
    from autopar.search.study.stored import stored_plan

    job = autopar.load_job(path, sets or ())
    config = slurm and exported_config_path(job, slurm)
    _check_paths(path, output, slurm, config)
    plan_file = Output(output, "plan", force)
    script_file = Output(slurm, "batch script", force) if slurm else None
    config_file = Output(config, "export", force) if config else None
    for each in filter(None, (plan_file, script_file, config_file)):
        each.check()
    chosen = stored_plan(job, study, storage, rank)
    if isinstance(chosen, MeasuredPlan):
        print(
            f"Chosen by measurement: {chosen.measurement.describe()}. A plan that has run goes ahead of "
            "those that are only estimated, unless one is clearly faster; `autopar measure` runs them",
            file=sys.stderr,
        )
    # Before anything is written, as the other engine may be unable to express the job.
    # A default output folder lies beside the plan, as it does for `autopar train PLAN.yaml`.
    output_dir = str(output.absolute().parent / chosen.job.training.output_dir)
    exported = config_file and export_job(
        with_values(chosen.job, {"training.output_dir": output_dir}), job.engine
    )
    result = _verified(chosen.job, verifies, output, has_script=bool(slurm))
    resolved = with_choices(chosen.job, as_asked(with_fixed(job, sets or ())))
    plan_file.write(job_text(with_study(resolved, job, study, storage), output))
    if config_file and exported:
        for note in exported.notes:
            print(f"warning: {note}", file=sys.stderr)
        config_file.write(exported.text)
        print(f"Wrote {config}, for {exported.version}", file=sys.stderr)
    if script_file:
        script_file.write(slurm_script(chosen.job, output, script_file.path))
        print(f"Wrote {slurm}; submit it with sbatch", file=sys.stderr)
    written = {"path": str(output)} | bundle_beside(output)
    if as_json:
        print_json(written | {"verified": result.ok, "verification": result.to_dict()} | chosen.to_dict())
    else:
        print(f"Wrote {output}: {describe_plan(chosen.job)}")
        if written["bundle"]:
            print(f"Its code is in {written['bundle']}")


def _check_paths(path: Path, output: Path, slurm: Path | None, config: Path | None) -> None:
    """Refuse an output that would replace the job or the plan."""
    if output.exists() and output.samefile(path):
        raise InputError(f"-o {output} is the job itself, whose free keys would be lost; name another file")
    for file in filter(None, (slurm, config)):
        if file.resolve() in (path.resolve(), output.resolve()):
            raise InputError(f"--slurm would write {file}, which is the job or the plan; name another file")


def _verified(job: "Job", verifies: bool, output: Path, has_script: bool) -> "Verification":
    """Verify the plan if asked, and tell the user how that went. A wrong gradient raises."""
    from autopar.report.verification import describe_verification
    from autopar.verify.verification import Verification, verify

    result = verify(job) if verifies else Verification(ok=False, reason="--no-verify was given")
    if result.mismatches:
        raise AutoparError(f"{output} was not written. {describe_verification(result)}")
    if job.engine == "torch":
        print(describe_verification(result), file=sys.stderr)
    else:
        hint = "" if has_script else f"; `autopar export {output} --to {job.engine}` writes its launch"
        print(f"The plan is unverified, since {job.engine} will run it{hint}", file=sys.stderr)
    return result
