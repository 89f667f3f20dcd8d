import shlex
import shutil

import numpy as np
import pytest
from made_up import TINY, read_json, read_rows, write_pictures
from playwright.sync_api import sync_playwright
from scipy import stats

import farfield
from farfield.report import tables
from farfield.report.advice import advise
from farfield.report.statistics import paired_difference
from farfield.report.summary import Summary
from farfield.study.results import read_study

CLASSES, DOMAINS = ("<script>", "50%_a&b", "=1+1", "$x^$"), ("<b>x", "_a&$\\b$", "[red]")


def test_intervals_match_scipy():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 5, 4))
    expected = stats.ttest_rel(ours.mean(1), theirs.mean(1)).confidence_interval(0.95)
    assert paired_difference(ours, theirs).interval == pytest.approx(tuple(expected))
    assert paired_difference(ours[:1], theirs[:1]).interval is None


def test_equal_methods_differ_about_as_often_as_the_level_says():
    random, false_alarms = np.random.default_rng(0), 0
    for _ in range(2000):
        shared = random.normal(size=4) + random.normal(size=(3, 1))  # the domains' difficulty and the seeds' luck
        low, high = paired_difference(
            *(shared + random.normal(size=(3, 1)) + random.normal(size=(3, 4)) for _ in "ab")
        ).interval
        false_alarms += not low <= 0 <= high
    assert false_alarms / 2000 == pytest.approx(0.05, abs=0.015)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    data = write_pictures(folder / "data", DOMAINS, CLASSES, count=3)
    options = {"methods": "erm,tafcal", "seeds": 2, "targets": DOMAINS[:2], "sweep": {"tafcal.tau": [0.1, 0.9]}}
    farfield.benchmark(data, out=folder / "out", category_shift=1, **options, **TINY)
    return folder / "out"


def summary_with(folder, score):
    """The study's runs, with the accuracies that `score(row, target number, seed, split)` gives."""
    record, results = read_study(folder)
    for run in results:
        for each in run.scores:
            row = run.spec.conditions.get("tafcal.tau", "erm")
            shift = 0.1 * (row == "erm") + 0.05 if "shift" in run.spec.conditions else 0
            each.value = score(row, DOMAINS.index(run.spec.target[0]), run.spec.seed, each.split) - shift
    return Summary(folder, record, results, "erm")


def test_tables_hold_means_spreads_and_paired_differences(study):
    summary = summary_with(
        study, lambda row, target, seed, split: 0.5 + 0.2 * target + (0.02 + 0.01 * (row != "erm")) * seed
    )
    assert tables.scores(summary).rows[0] == ["erm", "51.0 ± 1.4", "71.0 ± 1.4", "61.0 ± 1.4", "51.0 to 71.0"]
    assert tables.differences(summary).rows[0][-1] == "+0.5 [-5.9, +6.9]"  # t(1) = 12.71, standard error 0.5
    shifted = next(
        row for row in tables.category_shift(summary).rows if row[0].startswith("tafcal") and row[1] == "Mean"
    )
    assert [cell.split()[0] for cell in shifted[2:]] == ["56.5", "-5.0", "+10.5"]


def test_a_sweep_is_picked_on_each_folds_source_validation_alone(study):
    def score(row, target, seed, split):
        return 0.5 if row == "erm" else 0.4 + 0.3 * (((row == "0.1") == (target == 0)) == (split == "val"))

    summary = summary_with(study, score)
    picked = [(row[0], row[1]) for row in tables.sweeps(summary).rows if row[2] and "shift" not in row[0]]
    assert picked == [("tafcal (tafcal.tau=0.1)", DOMAINS[0]), ("tafcal (tafcal.tau=0.9)", DOMAINS[1])]
    assert advise(summary).method == "erm"  # the values that score 0.7 on the held-out data were not picked


@pytest.mark.parametrize(("noise", "method"), [(0.001, "tafcal"), (0.1, "erm")])
def test_erm_is_recommended_when_the_lead_is_within_noise(noise, method, study, cli):
    advice = advise(summary_with(study, lambda row, target, seed, split: 0.5 + (row == "0.9") * (0.1 + noise * seed)))
    assert advice.method == method and "optimistic" in advice.reasons[-1]
    shutil.rmtree(study / "deploy", ignore_errors=True)
    assert cli(*shlex.split(advice.command)[1:]).status == 0
    card = read_json(study / "deploy/model/model.json")
    assert len(card["source_domains"]) == 3 and card["method_settings"][method].get("tau", 0.9) == 0.9


def test_names_stay_text_in_tables_terminal_and_spreadsheets(study, cli, tmp_path):
    latex, markdown = ((study / f"tables/scores.{suffix}").read_text("utf-8") for suffix in ("tex", "md"))
    assert r"\textless{}b\textgreater{}x & \_a\&\$\textbackslash{}b\$" in latex and r"accuracy (\%)" in latex
    assert r"| &lt;b>x | \_a&amp;\$\\b\$ |" in markdown
    assert "[red]" in cli("inspect", study.parent / "data").out
    shown = cli("report", shutil.copytree(study, tmp_path / "copy"), "--baseline", "tafcal").out
    assert "<b>x" in shown and "Difference from erm" not in shown
    rows = read_rows(next(study.rglob("predictions-test.csv")))
    assert "'=1+1" in rows[0] and "'=1+1" in {row["reference"] for row in rows}


@pytest.mark.parametrize("width", [1280, 380])
def test_the_page_opens_offline_in_a_browser(width, study):
    requests, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": width, "height": 800}
        )
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto((study / "report.html").as_uri())
        assert page.locator(".panels").count() == 8 and page.evaluate(
            "[...document.images].every(i => i.naturalWidth > 0)"
        )
        assert page.locator("h2").first.inner_text().startswith("Recommended")
        assert "<b>x" in page.inner_text("table.scores") and page.locator("script, b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert errors == [] and [url for url in requests if not url.startswith("data:")] == [
        (study / "report.html").as_uri()
    ]
