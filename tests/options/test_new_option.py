"""An option and its cost term, declared here and nowhere else, reach every part of the planner.

The registry closes once the job's classes are built, so the test runs this file as a program of its own.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

# By name: the level, the values, and the value that saves time. Any other value costs a second in each step.
PLANTED = {
    "warp_flag": ("candidate", (False, True), True),
    "warp_mode": ("candidate", ("slow", "swift", "sluggish"), "swift"),
    "weft_flag": ("layout", (False, True), True),
    "weft_mode": ("layout", ("coarse", "finest", "fine"), "finest"),
}
BEST = {name: best for name, (_, _, best) in PLANTED.items()}


def test_a_new_option_reaches_the_schema_the_search_the_trials_the_report_and_the_signature(tmp_path):
    command = [sys.executable, "-m", "tests.options.test_new_option", str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.split()[-1] == "checked"


def declare():
    from autopar.options import Option, register_option

    for name, (level, values, _) in PLANTED.items():
        register_option(
            Option(
                key=f"accelerator.{name}",
                meaning=f"The meaning of {name}",
                level=level,
                values=values,
                needs_engine=False,
                is_essential=name == "weft_mode",
            )
        )

    from autopar.cost.model import COST_TERMS
    from autopar.cost.part_costs import Costs
    from autopar.cost.terms import term

    @term(*PLANTED)
    def planted_costs(pricer, plans):
        return Costs(fixed_s=sum(1.0 * (getattr(plans, name) != best) for name, best in BEST.items()))

    COST_TERMS.append(planted_costs)


def check(folder):
    import optuna

    import autopar
    from autopar.config.loading import with_values
    from autopar.interop.exporting import EXPORTERS, export_job
    from autopar.report.findings import findings_of
    from autopar.report.page import render
    from autopar.search.study.storage import open_storage
    from scripts.make_schema import schema_text
    from tests.helpers import job

    keys = json.loads(schema_text())["$defs"]["AcceleratorSection"]["properties"]
    for name in PLANTED:
        assert keys[name]["description"] == f"The meaning of {name}"
    assert "sluggish" in json.dumps(keys["warp_mode"])
    with pytest.raises(autopar.InputError, match="warp_mode"):
        job(accelerator={"warp_mode": "unheard_of"})

    free = job(cluster={"devices_per_node": 2}, accelerator={"pp_size": 1, "tp_size": 1, "cp_size": 1})
    journal = str(folder / "study.journal")
    found = autopar.search(free, storage=journal)
    winner = found.plans[0]
    assert {name: getattr(winner.job.accelerator, name) for name in PLANTED} == BEST
    assert found.plans == autopar.search(free, storage="memory", exhaustive=True).plans
    assert autopar.estimate(autopar.load_job(winner.job.to_dict())) == winner.estimate
    listed = with_values(
        free, {"accelerator.warp_mode": ["slow", "sluggish"], "accelerator.weft_mode": "fine"}
    )
    narrower = autopar.search(listed, storage="memory").plans[0]
    assert narrower.estimate.step_time_s == pytest.approx(winner.estimate.step_time_s + 2)

    study = optuna.load_study(study_name=found.study, storage=open_storage(journal, found.study))
    trial = study.best_trial
    for name, (level, _, best) in PLANTED.items():
        assert (trial.params if level == "layout" else trial.user_attrs)[name] == best
    assert autopar.search(free, storage=journal).plans == found.plans

    page = render(findings_of(free, None, journal))
    for words in ("warp_flag", "warp_mode swift", "weft_flag", "weft_mode finest"):
        assert words in page, words

    alone = [with_values(free, {f"accelerator.{name}": best}) for name, best in BEST.items()]
    assert len({autopar.project_codegen_spec(each).signature for each in (free, *alone)}) == len(alone) + 1

    for target in EXPORTERS.keys() - {"axolotl"}:  # It refuses this job's fp32 master weights.
        export_job(free, target)
        for name, each in zip(PLANTED, alone, strict=True):
            with pytest.raises(autopar.InputError, match=f"accelerator.{name}"):
                export_job(each, target)


if __name__ == "__main__":
    declare()
    check(Path(sys.argv[1]))
    print("checked")
