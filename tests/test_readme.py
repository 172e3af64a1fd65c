"""The README, run as it is written."""

import re
import shlex
import shutil

import pytest
import yaml

import autopar
from tests.helpers import ROOT
from tests.helpers.commands import run_command

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [text for kind, text in re.findall(r"```(\w*)\n(.*?)```", README, re.DOTALL) if kind == language]


def test_its_commands_run_and_the_first_prints_what_it_shows(tmp_path, monkeypatch, capfd):
    shutil.copytree(
        ROOT / "studies", tmp_path / "studies", ignore=shutil.ignore_patterns("*.journal*", "out")
    )
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"(?m)^scripts/autopar (.*)$", "".join(blocks("sh")).replace("\\\n", ""))
    printed = [run_command(capfd, *shlex.split(command, comments=True)).out for command in commands]
    assert len(printed) >= 7 and all(printed)
    assert printed[0].split() == blocks("")[0].split()
    assert (tmp_path / "studies/out/final/model.safetensors").is_file()


def test_the_python_example_runs_and_its_page_lists_every_public_name(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    page = (ROOT / "docs/python.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(50, rel=0.02)
    assert [name for name in autopar.__all__ if f"`{name}" not in page] == []


def test_it_shows_the_job_that_it_plans():
    job = (ROOT / "studies/llama-3.1-70b-ethernet.yaml").read_text()
    assert yaml.safe_load(blocks("yaml")[0]) == yaml.safe_load(job)


def test_its_winner_is_a_pipeline_of_more_than_twice_the_speed_of_fsdp():
    winner = re.search(r"(?m)^1 .*", blocks("")[0])[0].split()
    assert int(winner[5]) > 1 and float(winner[-1].removesuffix("x")) > 2


def test_it_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in README] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)$", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
