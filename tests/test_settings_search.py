"""Searches, the rules of selection and DomainBed's protocol, from the command to the report."""

import re
import shlex
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from made_up import ROOT, TINY, TINY_FLAGS, read_json, read_rows, weights, with_settings, write_pictures

import farfield
from farfield.data.splits import split_at_random
from farfield.report import page
from farfield.study import benchmark as planning
from farfield.study.comparison import Comparison
from farfield.study.recommendation import recommend
from farfield.study.records import RunResult, RunSpec, read_study
from farfield.study.runner import Runner
from farfield.training.loop import Trainer
from farfield.training.schedule import Schedule

PACS = ("art_painting", "cartoon", "photo", "sketch")
SMALL = {"backbone": "tiny", "size": 16, "steps": 2, "device": "cpu"}


@pytest.fixture(autouse=True)
def no_slow_figures(monkeypatch):
    monkeypatch.setattr(page, "run_figures", lambda summary: [])
    monkeypatch.setattr("farfield.report.score_figures.panel", lambda *arguments: None)
    monkeypatch.setattr(page, "write_page", lambda *arguments, **values: None)


@pytest.fixture
def planned(monkeypatch, tmp_path):
    """The trials that a benchmark would run."""
    trials = []
    monkeypatch.setattr(planning, "announce", lambda *arguments: None)
    monkeypatch.setattr(Runner, "run", lambda self, own: trials.extend(own))

    def plan(data, out="out", **options):
        trials.clear()
        farfield.benchmark(data, out=tmp_path / out, **options)
        return list(trials)

    return plan


def values(trial):
    return trial.record.provenance.settings.values


def made(test, val, *, trial=0, seed=0, left_out=None, oracle=None, by_domain=None, method="erm"):
    def scores(found, domain=""):
        return [{"split": s, "domain": domain, "metric": "accuracy", "value": v, "n": 9} for s, v in found.items()]

    conditions = ({"left-out": left_out} if left_out else {}) | ({"trial": str(trial)} if trial else {})
    sources = tuple(each for each in "ab" if each != left_out)
    own = scores({"left-out" if left_out else "test": test, "val": val})
    return RunResult(
        spec=RunSpec(method=method, conditions=conditions, target=("c",), sources=sources, seed=seed),
        scores=own + [each for domain, v in (by_domain or {}).items() for each in scores({"val": v}, domain)],
        oracle=scores(dict(zip(("oracle-val", "oracle-test"), oracle or (), strict=False))),
        val_mean="domains" if by_domain else "samples",
        **{"metric": "accuracy", "history": [], "feature_norms": {}, "unfamiliar": {}, "chosen_step": 1},
        **{"selection": "", "train_samples": 9, "seconds": 1, "environment": {}},
    )


def picks(results, select="validation", failed=()):
    rows = Comparison(results, "erm", failed, select).rows
    return {(row.method, *place): run.spec.trial for row in rows for place, run in row.runs.items()}


def test_each_rule_picks_by_its_own_score():
    results = [made(0.5, 0.9), made(0.6, 0.8, trial=1), made(0.7, 0.7, trial=2)]
    for trial, scores in enumerate([(0.9, 0.1), (0.6, 0.5), (0.2, 0.8)]):
        results += [made(score, 1, trial=trial, left_out=name) for name, score in zip("ab", scores, strict=True)]
    assert [picks(results, rule)["erm", "c", 0] for rule in ("validation", "left-out", "oracle")] == [0, 1, 2]


def test_each_seed_picks_for_itself_and_the_first_seeds_pick_is_recommended():
    results = [made(0.5, 0.7), made(0.6, 0.8, trial=1), made(0.7, 1, seed=1), made(0.9, 0.1, trial=1, seed=1)]
    comparison = Comparison(results, "erm")
    (row,) = comparison.rows
    assert row.label == "erm" and comparison.by_seed(row, ["c"]) == [0.6, 0.7]
    assert list(recommend(comparison).to_train.runs.values()) == [results[1]]


def test_a_trial_is_not_picked_if_it_or_one_of_its_left_out_runs_failed():
    results = [made(0.5, 0.1), made(0.2, 1, left_out="a"), made(0.2, 1, left_out="b")]
    results += [made(0.9, 0.9, trial=1), made(0.9, 1, trial=1, left_out="a")]
    failed = [made(0, 0, trial=1, left_out="b").spec, made(0, 0, trial=2).spec]
    assert picks(results, "left-out", failed) == {("erm", "c", 0): 0}
    assert picks(results, "validation", failed) == {("erm", "c", 0): 1}


def test_under_domainbeds_splits_sources_count_alike_and_the_oracle_has_the_last_step():
    results = [
        made(0.9, 0.9, by_domain={"a": 1, "b": 0.2}, oracle=(0.6, 0.3)),
        made(0.5, 0.7, trial=1, by_domain={"a": 0.7, "b": 0.7}, oracle=(0.5, 0.8)),
    ]
    oracle = Comparison(results, "erm", select="oracle")
    assert picks(results) == {("erm", "c", 0): 1} and oracle.by_seed(oracle.rows[0], ["c"]) == [0.3]


def test_draws_are_paired_between_methods_and_kept_by_a_longer_search(pictures, planned):
    options = {"methods": f"erm,{ROOT}/examples/from_domainbed.py", "seeds": 2, **TINY}
    short, long = planned(pictures, search=2, **options), planned(pictures, "other", search=4, **options)
    assert len(long) == 2 * 3 * 2 * 4 and [each.spec for each in long[: len(short)]] == [each.spec for each in short]
    rates = {(each.spec.seed, each.spec.trial, values(each)["optimizer.lr"]) for each in long if each.spec.trial}
    assert len(rates) == len({rate for *_, rate in rates}) == 6
    assert all(5e-3 * 0.2 <= rate <= 5e-3 * 5 for *_, rate in rates)
    assert len({values(each)["mmd.gamma"] for each in long if each.spec.method == "mmd"}) == 1 + 6
    shares = [planned(pictures, search=2, share=f"{number}/2", **options) for number in (1, 2)]
    assert sorted(each.folder for share in shares for each in share) == sorted(each.folder for each in short)


def test_a_given_or_swept_setting_is_not_searched(pictures, planned, capsys):
    options = with_settings(TINY, {"optimizer.lr": 0.01}) | {"methods": "erm", "targets": "c", "search": 2}
    _, drawn = planned(pictures, **options)
    assert list(drawn.spec.drawn) == ["optimizer.weight_decay"] and values(drawn)["optimizer.lr"] == 0.01
    swept = planned(pictures, "swept", sweep={"optimizer.weight_decay": [0, 1]}, **options)
    assert [each.spec.trial for each in swept] == [0, 0] and "nothing to search" in capsys.readouterr().err


def test_a_stored_trial_keeps_its_draw_when_the_ranges_change(pictures, planned, monkeypatch):
    before = planned(pictures, methods="erm", targets="c", search=2, **TINY)
    monkeypatch.setattr(planning, "drawn_settings", lambda *arguments: {"optimizer.lr": 0.123})
    after = planned(pictures, methods="erm", targets="c", search=3, **TINY)
    assert values(after[1]) == values(before[1]) and values(after[2])["optimizer.lr"] == 0.123


def test_a_search_extends_a_plain_benchmark_and_its_command_trains_the_pick(pictures, tmp_path, cli, monkeypatch):
    options = {"out": tmp_path, "methods": "erm", "targets": "c", **TINY}
    farfield.benchmark(pictures, **options)
    plain = tmp_path / "runs/erm/c/seed0/result.json"
    written = plain.stat().st_mtime_ns
    monkeypatch.setattr(planning, "drawn_settings", lambda first, k, ranges: {"optimizer.lr": [1e30, 0.002][k - 1]})
    monkeypatch.setattr("farfield.study.selection_rules.validation_score", lambda run, metric: run.spec.trial)
    report = farfield.benchmark(pictures, search=3, **options)
    assert plain.stat().st_mtime_ns == written and list(tmp_path.rglob("model")) == [plain.with_name("model")]
    assert {row["variant"] for row in report.results} == {"", "trial=2"}
    assert "optimizer.lr=0.002" in (tmp_path / "tables/search.md").read_text() and "Failed: [erm, trial=1" in str(
        report
    )
    assert cli(*shlex.split(re.search("farfield train .*", str(report))[0])[1:]).status == 0
    assert read_json(tmp_path / "deploy/run.json")["provenance"]["settings"]["values"]["optimizer.lr"] == 0.002


@pytest.mark.parametrize(("protocol", "search"), [(None, 2), ("domainbed", 1)])
@pytest.mark.slow
def test_changing_the_held_out_labels_changes_no_choice_but_the_oracles(protocol, search, tmp_path):
    true = write_pictures(tmp_path / "true", count=28)
    false = shutil.copytree(true, tmp_path / "false")
    for old, new in (("cat", "other"), ("dog", "cat"), ("other", "dog")):
        (false / "c" / old).rename(false / "c" / new)
    # A rate that learns and one that cannot, so that the oracle has something to tell apart.
    options = {"methods": "erm", "targets": "c", "search": search, "sweep": {"optimizer.lr": [1e-9, 0.01]}}
    options |= with_settings(TINY, {"data.val_share": 0.2, "train.frozen_batch_norm": False}) | {
        "size": 16,
        "steps": 8,
    }
    found = []
    for data in (true, false):
        out = tmp_path / f"{data.name}-out"
        farfield.benchmark(data, out=out, select="left-out", protocol=protocol, **options)
        results = read_study(out)[1]
        chosen = {"steps": [(run.spec, run.chosen_step, run.history) for run in results]}
        chosen["weights"] = [weights(model) for model in sorted(out.rglob("model"))]
        for rule in ("validation", "left-out", "oracle"):
            chosen[rule] = [run.spec for row in Comparison(results, "erm", (), rule).rows for run in row.runs.values()]
        found.append(chosen)
    assert len(found[0]["steps"]) == 6 * search and len(found[0]["weights"]) == 2
    assert [name for name in found[0] if found[0][name] != found[1][name]] == ["oracle"]


def test_the_rule_is_remembered_and_the_oracle_stands_apart(pictures, tmp_path, cli):
    command = [
        "benchmark",
        pictures,
        "--out",
        tmp_path,
        "--methods",
        "erm",
        "--target",
        "c",
        "--search",
        2,
        *TINY_FLAGS,
    ]
    assert "Left-out sources" in cli(*command, "--select", "left-out").out
    assert "Left-out sources" in cli("report", tmp_path).out and "Oracle" not in cli(*command).out
    rows = read_rows(tmp_path / "results.csv")
    assert max(Counter(tuple(row.values())[:7] for row in rows).values()) == 1
    assert {row["variant"] for row in rows if row["split"] == "test"} == {"", "trial=1"}
    scored = read_rows(tmp_path / "runs/erm-left-out=a/c/seed0/predictions-test.csv")
    assert {row["domain"] for row in scored} == {"a"} and len(scored) == 16

    honest = cli(*command, "--select", "validation").out
    before, oracle = cli(*command, "--select", "oracle").out.split("Oracle: ")
    assert honest.startswith(before) and honest.endswith(oracle.split("\n\n", 1)[1])
    assert "seen the held-out domain" in oracle and not (tmp_path / "tables/left-out.md").exists()


def test_shares_report_whichever_runs_end_first(pictures, tmp_path):
    options = {"out": tmp_path, "methods": "erm", "targets": "c", "search": 2, "select": "left-out", **TINY}
    assert farfield.benchmark(pictures, share="2/3", **options) is None  # only left-out runs
    assert farfield.benchmark(pictures, share="1/3", **options).recommended is None  # no trial has all its runs
    report = farfield.benchmark(pictures, share="3/3", **options)
    assert report.recommended == "erm" and "not finished" not in str(report)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--search 0", "--search cannot be 0"),
        ("--select best", "left-out"),
        ("--protocol domainbad", "domainbed"),
        ("--select left-out --sources a", "a is the only one"),
        ("--select left-out --methods coral", "coral needs two source domains"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(flags, message, pictures, tmp_path, cli):
    done = cli("benchmark", pictures, "--out", tmp_path / "out", *flags.split(), *TINY_FLAGS)
    assert done.status == 2 and message in done.err and not (tmp_path / "out").exists()


def test_the_protocol_is_domainbeds_and_other_flags_override_it(planned, tmp_path):
    data = write_pictures(tmp_path / "data", PACS, count=13)
    options = {"protocol": "domainbed", "methods": "erm", "targets": "sketch", "device": "cpu", "size": 16}
    trials = planned(data, search=20, select="left-out", **options)
    first, usual = trials[0], values(trials[0])
    expected = {"model.backbone": "resnet50", "optimizer.name": "adam", "optimizer.lr": 5e-5, "train.steps": 5000}
    assert usual.items() >= (expected | {"train.batch_size": 96, "train.frozen_batch_norm": True}).items()
    assert values(trials[1])["train.batch_size"] == 64
    assert Schedule.of(first.settings.train, 1).validation_steps == {*range(300, 5000, 300), 5000}
    for trial in trials[4:]:
        drawn, (each, rest) = values(trial), divmod(values(trial)["train.batch_size"], len(trial.spec.sources))
        assert 8 <= each <= 45 and rest == 0 and drawn["model.dropout"] in (0, 0.1, 0.5)
        assert 1e-5 <= drawn["optimizer.lr"] <= 10**-3.5 and 1e-6 <= drawn["optimizer.weight_decay"] <= 1e-2
    sources = first.split()[1]
    assert [len(part) for part in (sources.train, sources.val, *first.scored()[:2])] == [63, 15, 21, 5]

    _, drawn = planned(data, "quick", search=2, preset="quick", batch_size=12, **options)
    assert values(drawn).items() >= {"model.backbone": "resnet18", "train.batch_size": 12, "augment.grey": 0.1}.items()
    assert values(drawn)["data.splitting"] == "domainbed" and values(drawn)["optimizer.name"] == "adamw"

    planned(data, "plain", **options | {"protocol": None, "preset": "quick"})
    with pytest.raises(farfield.InputError, match="did not follow --protocol"):
        planned(data, "plain", preset="quick", **options)

    listed = [
        replace(entry, sample=replace(entry.sample, splits=("test",), label="cat", group=f"patient {number // 2}"))
        for number, entry in enumerate(first.data.entries)
    ]
    parts = split_at_random(listed, ["photo"], 0.2, 0)
    assert (len(parts.train), len(parts.val)) == (20, 6)
    assert {each.sample.group for each in parts.train}.isdisjoint(each.sample.group for each in parts.val)


def test_the_oracle_scores_the_last_step_whichever_checkpoint_is_kept(tmp_path, monkeypatch):
    data, found = write_pictures(tmp_path / "data", count=28), {}
    for select in ("best", "last"):
        falling = iter(np.linspace(1, 0, 100))  # so the best checkpoint is the first, which has learnt nothing
        monkeypatch.setattr(Trainer, "validation_score", lambda *_, scores=falling: float(next(scores)))
        settings = {"train.select": select, "train.validate_every": 2, "train.frozen_batch_norm": False}
        settings |= {"optimizer.lr": 0.02}
        options = SMALL | {"steps": 30, "batch_size": 8, "settings": settings}
        farfield.benchmark(data, out=tmp_path / select, protocol="domainbed", methods="erm", targets="c", **options)
        (found[select],) = read_study(tmp_path / select)[1]
    best, last = ([each.value for each in run.scores if each.split == "test"] for run in found.values())
    assert found["best"].chosen_step == 2 and best != last
    assert [each.value for each in found["best"].oracle if each.split == "oracle-test"] == last
    assert "oracle" not in (tmp_path / "best/results.csv").read_text()


def test_the_page_for_domainbeds_users_runs_to_a_table_in_its_layout(tmp_path, monkeypatch, cli):
    text = (ROOT / "docs/from-domainbed.md").read_text("utf-8")
    assert (ROOT / "examples/from_domainbed.py").read_text("utf-8") in text
    write_pictures(tmp_path / "PACS", PACS, count=4)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    brief = "--backbone tiny --size 16 --steps 1 --batch-size 6 --device cpu --search 1 --target photo --target sketch"
    for line in re.findall(r"^farfield benchmark PACS .*", text, re.MULTILINE):
        done = cli(*shlex.split(f"{line.replace('erm,coral', 'erm')} {brief}")[1:])
        assert done.status == 0, done.err

    results = read_study(tmp_path / "runs/pacs")[1]
    assert all(run.history[0].logged["mmd/discrepancy"] > 0 for run in results if run.spec.method == "mmd")
    rows = [row for row in read_rows("runs/pacs/results.csv") if (row["split"], row["metric"]) == ("test", "accuracy")]
    scores = [[100 * float(r["value"]) for r in rows if (r["method"], r["target"]) == ("erm", t)] for t in PACS[2:]]
    cells = [rf"{np.mean(each):.1f} $\pm$ {np.std(each) / 3**0.5:.1f}" for each in scores]
    table = (tmp_path / "runs/pacs/tables/scores.tex").read_text()
    assert "Algorithm & photo & sketch & Avg & Published" in table
    assert f"erm & {' & '.join(cells)} & {np.mean(scores):.1f} & 88.2" in table  # of 97.2 and 79.3
    for departure in ("model.backbone is tiny here, and resnet50", "train.steps is 1 here", "tried is 1 here, and 20"):
        assert departure in table
