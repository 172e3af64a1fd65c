import re
import subprocess
import sys
import zipfile

import pytest
import yaml

from autopar.config.loading import load_job
from autopar.graph import cache, presets
from tests.helpers import ROOT, job, job_tree

PINNED = re.findall(r"^(?:torch|transformers)==([^\s+]+)", (ROOT / "requirements.txt").read_text(), re.M)
AS_PINNED = cache._library_versions() == PINNED


def test_the_shipped_graphs_equal_a_fresh_trace(monkeypatch):
    """Other releases may run other ops, but give the same shapes, by which a study is known."""

    def compared(text):
        return text if AS_PINNED or not text else cache.fingerprint(cache._adapter().validate_json(text))

    monkeypatch.setattr(cache, "_library_versions", lambda: PINNED)
    fresh = list(cache.fresh_preset_graphs())
    stale = {
        each.model.pretrained_model_name_or_path
        for each, key, text in fresh
        if compared(presets.shipped_text(key)) != compared(text)
    }
    assert not stale, "run scripts/python scripts/make_preset_graphs.py"
    with zipfile.ZipFile(presets.ARCHIVE) as archive:
        assert len(archive.namelist()) == len(fresh)


def test_the_first_search_of_a_preset_imports_neither_torch_nor_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_CACHE_DIR", str(tmp_path / "empty"))
    # The logits are large enough for the default space to try a chunked loss too.
    tree = job_tree("llama-3.2-1b", cluster={"devices_per_node": 2}, training={"seq_len": 16384})
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(tree))
    if not AS_PINNED:  # The shipped graphs serve only the pinned releases, so others trace once.
        monkeypatch.setattr(cache, "_loaded", {})
        cache.graph_of(load_job(tree))
    code = (
        "import sys, autopar; autopar.search(autopar.load_job(sys.argv[1]), storage=sys.argv[2]);"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, tmp_path / "job.yaml", tmp_path / "study.journal"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).strip() == "set()"


@pytest.mark.parametrize("cause", ["another torch", "another transformers", "a changed config", "no archive"])
def test_what_the_archive_does_not_cover_is_traced(cause, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_loaded", {})
    releases = {"another torch": ["2.99.0", PINNED[1]], "another transformers": [PINNED[0], "5.99.0"]}
    monkeypatch.setattr(cache, "_library_versions", lambda: releases.get(cause, PINNED))
    if cause == "no archive":
        monkeypatch.setattr(presets, "ARCHIVE", tmp_path / "missing.zip")
    layers = {"num_hidden_layers": 2} if cause == "a changed config" else {}
    assert len(cache.graph_of(job(model={"config_overrides": layers})).layers) == (2 if layers else 4)
    assert len(list(tmp_path.glob("graphs/*"))) == 1
