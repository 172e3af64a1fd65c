import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from autopar import AutoparWarning, InputError, load_job, project_codegen_spec
from autopar.cli.main import app
from autopar.codegen import render
from autopar.codegen.bundle import bundle_of
from tests.helpers import ROOT, job_tree

FILE, METADATA = Path("generated/job/modeling.py"), Path("generated/job/metadata.json")
TP2 = "accelerator.tp_size=2"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text(yaml.safe_dump(job_tree()))


def run(line, status=0):
    done = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return json.loads(done.stdout)


def drift(sets="", status=1):
    found = run(f"codegen check job.yaml {sets}", status)
    return {state for state in ("missing", "stale", "edited") if found[state]}


def bundle(*sets):
    return bundle_of(load_job("job.yaml", sets))


def edit(old="# Mesh", new="# My mesh"):
    assert old in FILE.read_text()
    FILE.write_text(FILE.read_text().replace(old, new))
    return FILE.read_text()


def test_generate_check_and_clean():
    assert drift() == {"missing"} and not Path("generated").exists()
    made = run("codegen generate job.yaml")
    assert made["written"] and json.loads(METADATA.read_text())["signature"] == made["signature"]
    assert run("codegen generate job.yaml --set optimizer.lr=1") == made | {"written": False}
    FILE.write_bytes(FILE.read_bytes().replace(b"\n", b"\r\n"))
    assert drift(status=0) == set() and drift(f"--set {TP2}") == {"stale"}
    assert "parallel_dims.tp_size" in bundle(TP2).drift().stale
    assert run("codegen clean job.yaml")["signature"] == made["signature"]
    assert not Path("generated").exists() and run("codegen clean job.yaml")["removed"] == []


def test_a_stale_bundle_is_made_again(monkeypatch):
    bundle().write()
    assert bundle(TP2).to_run().text == FILE.read_text() and '"tp_size": 2' in FILE.read_text()
    monkeypatch.setitem(render._HEADINGS, "MESH", "As another autopar says it")
    assert "now generates other code" in bundle(TP2).drift().stale
    assert bundle(TP2).write() and "another autopar" in FILE.read_text()


def test_an_edit_is_kept_until_forced():
    bundle().write()
    edited = edit()
    assert drift() == {"edited"} and drift(f"--set {TP2}") == {"edited", "stale"}
    for command in ("generate", "clean"):
        with pytest.raises(InputError, match=r"edited by hand, so it is kept.*--force"):
            run(f"codegen {command} job.yaml")
    with pytest.warns(AutoparWarning, match="edited by hand"):
        assert bundle().to_run().text == edited
    with pytest.raises(InputError, match=r"is stale.*--force.*codegen=false"):
        bundle(TP2).to_run()
    assert FILE.read_text() == edited
    run("codegen generate job.yaml --force")
    assert drift(status=0) == set()
    edit()
    FILE.with_name("notes.txt").write_text("mine")
    run("codegen clean job.yaml --force")
    assert os.listdir(FILE.parent) == ["notes.txt"]


@pytest.mark.filterwarnings("ignore::autopar.AutoparWarning")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("MESH = {", "MESH = {{", "SyntaxError"),
        ("layers=LAYERS", "layers=OTHERS", r"modeling.py, line \d+: NameError"),
        ('"tp_size": 1', '"tp_size": 3', "tp_size"),
        ('"sequence_parallel": False', '"sequence_parallel": True', "sequence_parallel"),
        ('repeat(4, "none")', 'repeat(3, "none")', "recompute is"),
        ("HANDLERS = {}", 'HANDLERS = {"dense": {"mpl": "default"}}', "did you mean mlp"),
    ],
)
def test_a_broken_edit_is_refused_before_launch(old, new, message):
    bundle().write()
    edit(old, new)
    with pytest.raises(InputError, match=message):
        bundle().to_run().blueprint(load_job("job.yaml"))


@pytest.mark.parametrize("damage", [b"", b"[]", b"\xff{", b'{"version": 1}', b'{"version": 3}', None])
def test_damaged_metadata_loses_nothing(damage):
    def spoil():
        METADATA.unlink() if damage is None else METADATA.write_bytes(damage)

    bundle().write()
    spoil()
    assert drift() == {"stale"} and bundle().write() and drift(status=0) == set()
    spoil()
    edited = edit()
    for attempt in (bundle().write, bundle().to_run, lambda: run("codegen clean job.yaml")):
        with pytest.raises(InputError, match=r"may have been edited by hand \(its metadata.json is"):
            attempt()
    assert FILE.read_text() == edited


def test_a_folder_that_cannot_be_written():
    Path("generated").write_text("a file")
    with pytest.raises(InputError, match="cannot write"):
        bundle().write()
    with pytest.warns(AutoparWarning, match="runs without being saved"):
        assert bundle().to_run().text == bundle().text


def test_jobs_in_one_folder_do_not_collide():
    names = ["job.yaml", "job.yml", "job.json", "job", "job.d", "job.d.yaml", "other.yaml"]
    for size, name in enumerate(names, 1):
        Path(name).write_text(
            json.dumps(job_tree(training={"micro_batch_size": size, "global_batch_size": 3360}))
        )
        run(f"codegen generate {name}")
    run("codegen clean job.yaml")
    assert len({run(f"codegen check {name}")["signature"] for name in names[1:]}) == len(names) - 1


def test_processes_that_start_at_once_each_run_their_own_variant():
    script = """
import os, autopar
from autopar.codegen.bundle import bundle_of
bundles = [bundle_of(autopar.load_job("job.yaml", [f"accelerator.pp_size={size}"])) for size in (1, 2, 4)]
for bundle in bundles * 2:
    if os.fork() == 0:
        os._exit(not all(bundle.to_run().text == bundle.text for _ in range(15)))
assert not any(os.wait()[1] for _ in range(6))
assert sum(not bundle.drift().problems for bundle in bundles) == 1
"""
    bundle()  # with its graph cached, the script loads no torch, and may fork
    line = [sys.executable, "-W", "error::UserWarning", "-c", script]
    subprocess.run(line, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)


@pytest.mark.parametrize(
    ("sets", "has_bundle"), [("codegen=true", 1), ("codegen=false", 0), ("engine=megatron", 0)]
)
def test_apply_writes_the_bundle_beside_the_plan(sets, has_bundle):
    fixed = " ".join(f"--set accelerator.{axis}_size=1" for axis in ("tp", "cp", "pp"))
    found = run(f"apply job.yaml --no-verify --storage store.journal -o plans/best.yaml {fixed} --set {sets}")
    assert found["signature"] == project_codegen_spec(load_job("plans/best.yaml")).signature
    assert bool(found["bundle"]) == Path("plans/generated/best/modeling.py").exists() == has_bundle
    assert not has_bundle or run("codegen check plans/best.yaml")["ok"]
