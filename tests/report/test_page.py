import json
import os
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest

import autopar
from autopar.hardware.catalog import hardware_of
from autopar.report import charts
from autopar.report.findings import findings_of
from autopar.report.page import render
from autopar.report.timeline import Event
from autopar.search.measurement import Measurement
from autopar.search.study.stored import StoredStudy
from tests.cost.test_estimate import WIDE
from tests.helpers import job, tiny

HOSTILE = "<img src=x id=planted onerror=\"document.title='ran'\">$(id) {{ 7 * 7 }} <!--<script>"
CHARTS = {"time", "memory", "timeline", "trials", "plans", "measured-time", "measured-memory"}


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text * (self.lasttag not in ("script", "style"))

    def of_class(self, name):
        return [own for _, own in self.tags if name in (own.get("class") or "").split()]


@pytest.fixture
def report(command, tmp_path):
    """Of a pipeline whose model, study and failure are named in HTML, with two measured plans."""
    source = tmp_path / f"{HOSTILE}.json"
    source.write_text(json.dumps(tiny("llama")))
    sections = {"source": source, "accelerator": {"pp_size": 2, "recompute": {"0": "full"}}}
    study = f"</script>{HOSTILE}"
    own = job(**sections)
    plans = autopar.search(own, study=study).plans
    runs = StoredStudy(own, study, None).measurements
    runs.add(plans[0].job, Measurement(status="crash", reason=HOSTILE))
    runs.add(plans[1].job, Measurement(status="ok", step_time_s=0.125, peak_memory_gib=1.5))
    command("report", "--study", study, **sections)
    return tmp_path / "report.html"


def test_names_stay_text_and_nothing_is_linked(report):
    markup = report.read_text(encoding="utf-8")
    page = Page(markup)
    assert page.text.count(HOSTILE) == 4  # the title, the heading, the study and the failure
    assert [own["href"] for _, own in page.tags if "href" in own or "src" in own] == ["data:,"]
    assert markup.count("* plotly.js v") == 1
    assert "chosen by measurement: 0.125 s" in page.text
    layers = [own["class"] for own in page.of_class("layer") if "title" in own]
    assert layers == ["layer full", *["layer none"] * 3]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_chromium_draws_every_chart(report, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update enable-logging=stderr dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    words = [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    done = subprocess.run(["chromium", *words, report.as_uri()], capture_output=True, text=True, timeout=300)
    # A script's error, and any request that the page's policy stops, would be logged.
    assert done.returncode == 0 and "CONSOLE" not in done.stderr, done.stderr
    page = Page(done.stdout)
    assert {own["id"] for own in page.of_class("js-plotly-plot")} == CHARTS
    assert len(page.of_class("point")) > 30
    assert page.text.count(HOSTILE) == 4 and not any(own.get("id") == "planted" for _, own in page.tags)


def test_only_a_report_is_replaced(command):
    assert "--force" in command("report", "-o", "job.yaml", status=2)
    assert "is a folder" in command("report", "-o", ".", status=2)
    for _ in range(2):
        command("report", "--storage", "memory", accelerator={"pp_size": 1, "cp_size": 1})
    assert "Predicted against measured" not in Page(Path("report.html").read_text(encoding="utf-8")).text


def test_trials_carry_their_plans_prices(tmp_path):
    own = job(tiny("qwen3_moe"))
    searched = autopar.search(own, storage=str(tmp_path))
    found = findings_of(own, None, str(tmp_path))
    assert len(found.trials) + found.unfit_trials == searched.trials and found.is_proven
    points = [(trial.step_time_s, trial.peak_memory_gib) for trial in found.trials]
    for plan in searched.plans:
        assert pytest.approx((plan.estimate.step_time_s, plan.estimate.peak_memory_gib)) in points


def test_the_plot_shows_the_fastest_plans_in_less_memory():
    sections = {"source": WIDE, "accelerator": {"pp_size": 1, "cp_size": 1, "tp_size": 1}}
    found = findings_of(job(**sections), None, "memory")
    curve = next(trace for trace in charts.trials(found)["data"] if trace["mode"] == "lines+markers")
    assert curve["x"] == sorted(curve["x"], reverse=True) and curve["y"] == sorted(curve["y"])
    assert len(curve["x"]) > 2 and curve["x"][-1] < 0.8 * curve["x"][0] and curve["y"][-1] > curve["y"][0]
    winner, lean = found.winner.estimate, found.leaner[-1]
    spare_gib = winner.usable_memory_gib - 1.001 * lean.peak_memory_gib
    margin = 0.02 + spare_gib * 2**30 / hardware_of(found.job.cluster).memory_bytes
    limited = job(cluster={"memory_margin": margin}, search={"min_fit_probability": 0}, **sections)
    proven = autopar.search(limited, storage="memory", top=1)
    assert proven.plans[0].estimate.step_time_s == pytest.approx(lean.step_time_s)


def test_a_winner_that_is_plain_fsdp_is_listed_once():
    found = findings_of(job(accelerator={"pp_size": 1, "cp_size": 1}), None, "memory")
    markup = render(replace(found, winner=found.baseline, best=[found.baseline]))
    text = Page(markup).text
    assert "The winner is plain FSDP." in text and text.count("plain FSDP") == 1
    assert markup.count('<td class="text">') == 1


def test_a_page_of_16384_devices_stays_small():
    sections = {"accelerator": {"tp_size": 4, "cp_size": 1, "pp_size": 4, "dp_shard_size": 8}}
    own = job(cluster={"nodes": 2048}, training={"global_batch_size": 16384}, **sections)
    page = Page(render(findings_of(own, None, "memory")))
    assert len(page.of_class("node")) == 8 and len(page.tags) < 1000
    assert "8 of the" in page.text


def test_a_long_timeline_keeps_its_start_and_end():
    events = [Event(rank, rank, i, "forward", i, i + 1) for rank in range(16) for i in range(5000)]
    figure, is_cut = charts.timeline(events, 16)
    first, last = figure["data"]
    assert is_cut and len(first["x"]) + len(last["x"]) <= 6000
    assert (min(first["base"]), max(last["base"])) == (0, 4999)
