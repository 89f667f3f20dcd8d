import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from made_up import TINY, read_json, read_rows, write_pictures
from matplotlib.figure import Figure as Canvas
from playwright.sync_api import sync_playwright
from stored.make_v1 import V1

import farfield
from farfield.report import tables
from farfield.report.advice import advise
from farfield.report.results import Results
from farfield.report.run_figures import run_figures
from farfield.report.score_figures import score_figures
from farfield.study.records import Published, PublishedRow, read_study

CLASSES, DOMAINS = ("<script>", "50%_a&b", "=1+1", "$x^$"), ("<b>x", "_a&$\\b$", "[red]")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    data = write_pictures(folder / "data", DOMAINS, CLASSES, count=3)
    options = {"methods": "erm,tafcal", "seeds": 2, "targets": DOMAINS[:2], "sweep": {"tafcal.tau": [0.1, 0.9]}}
    farfield.benchmark(data, out=folder / "out", category_shift=1, **options, **TINY)
    return folder / "out"


def results_with(folder, score):
    """The study's runs, with the accuracies that `score(row, target number, seed, split)` gives."""
    record, runs = read_study(folder)
    for run in runs:
        for each in run.scores:
            row = run.spec.conditions.get("tafcal.tau", "erm")
            shift = 0.1 * (row == "erm") + 0.05 if "shift" in run.spec.conditions else 0
            each.value = score(row, DOMAINS.index(run.spec.target[0]), run.spec.seed, each.split) - shift
        value = next(each.value for each in run.scores if each.split == "test")
        run.estimates["test"] = run.estimates["test"].model_copy(
            update={"value": value, "low": value - 0.1, "high": value + 0.1}
        )
    return Results(folder, record, runs, {})


def test_tables_hold_means_spreads_and_paired_differences(study):
    results = results_with(
        study, lambda row, target, seed, split: 0.5 + 0.2 * target + (0.02 + 0.01 * (row != "erm")) * seed
    )
    assert tables.scores(results).rows[0] == ["erm", "51.0 ± 1.4", "71.0 ± 1.4", "61.0 ± 1.4", "51.0 to 71.0"]
    assert "tafcal (tafcal.tau=picked)" in [row[0] for row in tables.scores(results).rows]
    assert tables.differences(results).rows[0][-1] == "+0.5 [-5.9, +6.9]"  # t(1) = 12.71, standard error 0.5
    shifted = next(
        row for row in tables.category_shift(results).rows if row[0].startswith("tafcal") and row[1] == "Mean"
    )
    assert [cell.split()[0] for cell in shifted[2:]] == ["56.5", "-5.0", "+10.5"]


def test_a_sweep_is_picked_on_each_folds_source_validation_alone(study):
    def score(row, target, seed, split):
        return 0.5 if row == "erm" else 0.4 + 0.3 * (((row == "0.1") == (target == 0)) == (split == "val"))

    results = results_with(study, score)
    picked = [(row[0], row[1]) for row in tables.sweeps(results).rows if row[2] and "shift" not in row[0]]
    assert picked == [("tafcal (tafcal.tau=0.1)", DOMAINS[0]), ("tafcal (tafcal.tau=0.9)", DOMAINS[1])]
    assert advise(results).method == "erm"  # the values that score 0.7 on the held-out data were not picked


@pytest.mark.parametrize(("noise", "method"), [(0.001, "tafcal"), (0.1, "erm")])
def test_erm_is_recommended_when_the_lead_is_within_noise(noise, method, study, cli):
    advice = advise(results_with(study, lambda row, target, seed, split: 0.5 + (row == "0.9") * (0.1 + noise * seed)))
    assert advice.method == method and "optimistic" in advice.reasons
    shutil.rmtree(study / "deploy", ignore_errors=True)
    assert cli(*shlex.split(advice.command)[1:]).status == 0
    card = read_json(study / "deploy/model/model.json")
    assert len(card["source_domains"]) == 3 and card["method_settings"][method].get("tau", 0.9) == 0.9


def test_a_score_near_guessing_is_called_that_before_anything_else(study):
    advice = advise(results_with(study, lambda row, target, seed, split: 0.26 + 0.02 * (row == "0.9")))
    assert advice.reasons.startswith("This model does not work") and "guessing reaches 25%" in advice.reasons
    assert not advice.works and "Recommended" not in str(advice) and "n = 24" in advice.reasons


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_of_an_earlier_releases_benchmark_it_is_not_known_whether_it_works(release, tmp_path, monkeypatch):
    monkeypatch.setattr("farfield.report.page.run_figures", lambda results: [])
    monkeypatch.setattr("farfield.report.page.score_figures", lambda results: [])
    stored = V1.with_name(release) / "benchmark"
    report = farfield.write_report(shutil.copytree(stored, tmp_path / "copy"))
    assert report.recommended == "erm" and "whether it works is not known" in str(report)
    assert read_rows(tmp_path / "copy/results.csv") == read_rows(stored / "results.csv")
    for file in stored.glob("tables/*.md"):
        lines = [each.read_text("utf-8").splitlines() for each in (file, tmp_path / "copy/tables" / file.name)]
        before, now = ([line for line in each if line.startswith("|")][2:] for each in lines)
        assert before == now or file.name == "settings.md"


def test_the_notes_count_the_samples_that_the_sources_have_too(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr("farfield.report.page.run_figures", lambda results: [])
    monkeypatch.setattr("farfield.report.page.score_figures", lambda results: [])
    data = shutil.copytree(pictures, tmp_path / "data")
    for number in range(3):
        shutil.copy(data / f"a/cat/{number}.png", data / "c/cat")
    report = farfield.benchmark(data, out=tmp_path / "out", methods="erm", targets="c", seeds=2, **TINY)
    assert "Held-out samples: c 13." in str(report) and "the same picture or patient: c 3." in str(report)


def test_failed_runs_stand_in_the_table_with_their_cause(study):
    record, runs = read_study(study)
    failing = [run for run in runs if run.spec.variant == "tafcal.tau=0.9"]
    failing = [run for run in failing if (run.spec.target_name, run.spec.seed) != (DOMAINS[1], 0)]
    causes = {run.spec.folder: f"See {run.spec.folder}. The loss turned NaN." for run in failing}
    table = tables.scores(Results(study, record, [run for run in runs if run not in failing], causes))
    _, first, second, mean, _ = next(row for row in table.rows if row[0] == "tafcal (tafcal.tau=0.9)")
    assert first == "failed" and second.endswith(" (1 failed)") and mean == "–"
    assert table.notes[0].count("seed") == 3 and table.notes[0].endswith("The loss turned NaN.")
    assert "not finished" not in " ".join(table.notes)


def test_a_benchmark_in_which_every_run_failed_has_a_report(pictures, tmp_path):
    with pytest.raises(farfield.RunError):
        farfield.benchmark(pictures, out=tmp_path, methods="erm", targets="c", sweep={"optimizer.lr": [1e30]}, **TINY)
    page, report = (tmp_path / "report.html").read_text("utf-8"), farfield.write_report(tmp_path)
    assert report.recommended is None and report.results == []
    for text in (page, str(report)):
        assert "No run finished" in text and "NaN" in text and "farfield train" not in text


@pytest.mark.slow
def test_each_choice_of_sources_has_its_own_mean_and_the_command_names_them(pictures, tmp_path):
    for source in "ab":
        report = farfield.benchmark(pictures, out=tmp_path, methods="erm", sources=source, **TINY)
    found = {
        (r["variant"], r["target"]): r["value"]
        for r in report.results
        if r["split"] == "test" and r["metric"] == "accuracy"
    }
    rows = {row[0]: row[1:] for row in tables.scores(Results(tmp_path, *read_study(tmp_path), {})).rows}
    for source, others in (("a", "bc"), ("b", "ac")):
        mean = np.mean([found[f"sources={source}", target] for target in others])
        assert rows[f"erm (sources={source})"][3] == f"{100 * mean:.1f}"
    assert "--sources b " in str(report) and "on all domains" not in str(report)


def test_a_recipe_lists_each_difference_from_its_paper_once(study):
    record, runs = read_study(study)
    figures = PublishedRow(method="erm", scores=dict.fromkeys(DOMAINS[:2], 0.5))
    record.published = Published(source="A paper", targets=DOMAINS[:2], rows=[figures], differences=["It is smaller."])
    made = tables.all_tables(Results(study, record, runs, {}))
    assert "published" in [table.name for table in made] and str(made).count("It is smaller.") == 1


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("views.safetensors", lambda content: content[: len(content) // 2]),
        ("views.safetensors", lambda content: safetensors.numpy.save({"other": np.zeros(1)})),
        ("confusion.csv", lambda content: content.replace(b",", b";")),
        ("confusion.csv", lambda content: content.decode().encode("utf-16")),
        ("confusion.csv", lambda content: content.splitlines()[0]),
        ("confusion.csv", lambda content: b""),
    ],
)
def test_a_spoilt_file_costs_its_figure_and_gets_a_note(name, spoil, tmp_path):
    file = shutil.copytree(V1 / "benchmark", tmp_path / "copy") / "runs/erm/c/seed0" / name
    file.write_bytes(spoil(file.read_bytes()))
    figures = run_figures(Results(tmp_path / "copy", *read_study(tmp_path / "copy"), {}))
    figure = figures[0 if name == "confusion.csv" else 2]
    assert [panel.title.split(",")[0] for panel in figure.panels] == ["tafcal"]
    assert f"runs/erm/c/seed0/{name} is missing, damaged" in figure.notes[0]


def test_what_methods_log_is_drawn():
    record, runs = read_study(V1 / "benchmark")
    for validation in runs[1].history[2:]:
        validation.logged = {"tafcal/penalty": 1 / validation.step}
    figures = {each.title: each for each in score_figures(Results(V1 / "benchmark", record, runs, {}))}
    assert [panel.title for panel in figures["What the methods logged"].panels] == ["tafcal/penalty"]


def test_the_feature_norm_is_drawn_as_the_sources_mean_at_each_validation(monkeypatch):
    record, runs = read_study(V1 / "benchmark")
    for validation in runs[0].history:
        validation.feature_norms = {"a": validation.step, "b": validation.step + 4}
    monkeypatch.setattr("farfield.report.score_figures.panel", lambda title, draw, *size: draw)
    figures = {each.title: each for each in score_figures(Results(V1 / "benchmark", record, runs[:1], {}))}
    figures["Feature norms in training"].panels[0](axes := Canvas().subplots())
    assert axes.lines[0].get_xydata().tolist() == [[each.step, each.step + 2] for each in runs[0].history]


def test_printing_a_table_needs_no_heavy_import():
    code = "import sys, farfield.display.tables; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "farfield.display.tables" in loaded and not {"torch", "matplotlib", "farfield.study"} & set(loaded)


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
        assert page.locator(".panels").count() == 9 and page.evaluate(
            "[...document.images].every(i => i.naturalWidth > 0)"
        )
        assert page.inner_text(".verdict pre").startswith("farfield train")
        assert page.get_attribute("meta[name=generator]", "content") == "Farfield"
        assert "<b>x" in page.inner_text("table.scores") and page.locator("script, b").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert errors == [] and [url for url in requests if not url.startswith("data:")] == [
        (study / "report.html").as_uri()
    ]
