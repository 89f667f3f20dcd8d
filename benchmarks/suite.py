"""`auto`'s model at every site of several data sets, as it is and after `adapt`, from the feature bank.

    python benchmarks/suite.py DATA... --out DIR --members dinov2-small:1 convnext-tiny:1 siglip2-base [--steps 400]
    python benchmarks/suite.py --out DIR [--baseline FILE]

No clock takes part. Each member is a candidate with its number of augmented views, and --steps is for decoders.
The rows are added to DIR/sites.csv and DIR/one-source.csv, or to DIR/masks.csv. Without DATA, it prints their means.
Scores are balanced accuracy or Dice. A sample whose label helped to adapt is not scored, nor is its patient.
The baseline's file has the columns data and score.
"""

import argparse
import csv
import math
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from farfield.adaptation.choice import choose
from farfield.adaptation.site import SiteModel
from farfield.automl.clock import Clock
from farfield.automl.entrant import Effort
from farfield.automl.final_model import final_model, steps_that_gain
from farfield.automl.next_site import LEVEL, borrowed, next_site
from farfield.automl.pool import Pool
from farfield.automl.portfolio import shortlist
from farfield.automl.search import Search
from farfield.core.random import stream
from farfield.core.settings import AutoSettings
from farfield.data.splits import marks_of, unseen
from farfield.metrics.metric import METRICS, Estimate
from farfield.study.planner import Planner
from farfield.study.request import Request
from farfield.study.runner import Runner
from farfield.training.device import choose_device

LABELS, DRAWS, UNEVEN, ROUGHLY = 5, 4, 0.85, 1.5
SPREADS = np.linspace(0.02, 0.3, 29)


def searched(planner, sites, given):
    """A search of `auto` that has done the folds of these members, and the members as fitted on all the sites."""
    views = {name: int(count or 0) for name, _, count in (each.partition(":") for each in given.members)}
    pool, saved = Pool(planner, sites, 0, math.inf), {}
    candidates = shortlist(planner.task.family, "cpu", list(views), {}, plain_pictures=True)
    search = Search(pool, candidates, given.out, planner.hardware, Clock(time.time(), math.inf), AutoSettings())
    search.save = lambda members, efforts: saved.update(members)
    effort = partial(Effort, pictures=pool.pictures, precision=given.precision)
    efforts = {name: effort(views=count * len(pool.entries), steps=given.steps) for name, count in views.items()}
    unused = {name: each.model_copy(update={"steps": 1}) for name, each in efforts.items()}
    search.replay([efforts], unused if planner.task.dense else efforts)
    return search, saved


def trained(planner, sites, given):
    search, saved = searched(planner, sites, given)
    return final_model(search, {name: saved[name] for name in search.known.choice})


def measure_masks(name, planner, given):
    """Each site is scored by the fold that left it out, with the further steps that gained in the other folds."""
    search, _ = searched(planner, tuple(planner.dataset.domains), given)
    (folded,), first = search.folded, next(iter(search.entrants.values()))
    for place, fold in enumerate(search.folds):
        gains = {kind: np.delete(each, place) for kind, each in folded.left_out.step_gains.items()}
        steps = [*first.task.steps, *steps_that_gain(first.task.calibrator.optional_steps(), gains)]
        task = type(first.task)(first.task.classes, first.task.preprocessing, steps)
        networks = [search.entrants[key].fit(each, [fold.teach])[0].network for key, each in folded.efforts.items()]
        own, predictor = [first.entries[each] for each in fold.score], task.predictor(networks).eval()
        outcomes = list(task.with_features_of(networks, predictor.device).assess(predictor, own, thorough=False))
        row = {"data": name, "site": fold.name, "auto": task.score(outcomes, "dice")}
        row |= {"+".join(team): search.table.values(team)[fold.sites[0]] for team in folded.left_out.columns}
        append(given.out / "masks.csv", row | {"steps": " ".join(step.kind for step in steps)})


def score(site, entries, metric="balanced_accuracy"):
    return site.task.score(list(site.task.assess(site.predictor, entries, thorough=False)), metric)


def by_class(entries, draw):
    found = defaultdict(list)
    for place in stream("suite", draw).permutation(len(entries)):
        found[entries[place].sample.label].append(entries[place])
    return found


def adapted(model, entries):
    """Each uneven site has mostly one class. Its model is scored on all samples, so that rare classes are measured."""
    parent, figures = SiteModel.of(model, entries), defaultdict(list)
    bare = {each.info.digest: each for each in parent.entries}

    def calibrated(shown, is_known):
        errors = ROUGHLY ** stream("mix", len(shown)).uniform(-1, 1, len(model.classes))
        counts = errors * [sum(each.sample.label == name for each in shown) for name in model.classes]
        mix = dict(zip(model.classes, counts / counts.sum(), strict=True)) if is_known else {}
        return choose(replace(parent, entries=[bare[each.info.digest] for each in shown], mix=mix)).model

    classes = by_class(entries, 0)
    for name, is_known in {"calibrated": False, "mix": True}.items():
        site = calibrated(entries, is_known)
        figures[name], figures[f"{name} accuracy"] = [score(site, entries)], [score(site, entries, metric="accuracy")]
        for common in [each for each in classes.values() if len(each) >= 20][:3]:
            others = [each for part in classes.values() if part is not common for each in part]
            rare = stream("rare").permutation(len(others))[: round(len(common) * (1 - UNEVEN) / UNEVEN)]
            shown = common + [others[place] for place in rare]
            site = calibrated(shown, is_known)
            figures[f"{name} uneven"].append(score(site, entries))
            figures[f"{name} uneven accuracy gain"].append(
                score(site, shown, metric="accuracy") - score(parent, shown, metric="accuracy")
            )
    for draw in range(DRAWS):
        labelled = [each for part in by_class(entries, draw).values() for each in part[: min(LABELS, len(part) // 2)]]
        if len(rest := unseen(entries, marks_of(labelled))) >= 20:
            figures["five labels gain"].append(
                score(choose(replace(parent, labelled=labelled)).model, rest) - score(parent, rest)
            )
    return {"accuracy": score(parent, entries, metric="accuracy")} | {
        name: " ".join(f"{each:.4f}" for each in values) for name, values in figures.items()
    }


def measure(data, given):
    planner = Planner(data, Request.of({}), Runner(choose_device("cpu")))
    sites, name = tuple(planner.dataset.domains), data.stem
    if planner.task.dense:
        return measure_masks(name, planner, given)
    entries = {site: Pool(planner, (site,), 0, math.inf).entries for site in sites}
    alone = {site: trained(planner, (site,), given) for site in sites}
    for source, final in alone.items():
        within = final.model.card.verdict.score
        for site in (each for each in sites if each != source):
            found = final.model.task.estimate(final.model.assess(entries[site]), within.metric)
            row = {
                "data": name,
                "source": source,
                "site": site,
                "within": within.model_dump_json(),
                "score": found.value,
            }
            append(given.out / "one-source.csv", row | {"guessing": found.guessing})
    for site in sites:
        sources = tuple(each for each in sites if each != site)
        final = alone[sources[0]] if len(sources) == 1 else trained(planner, sources, given)
        model, verdict = final.model, final.model.card.verdict
        own = model.task.geometry.prepare(entries[site])
        row = {
            "data": name,
            "site": site,
            "members": len(model.card.members),
            "auto": score(SiteModel.of(model, own), own),
        }
        row["own metric"] = model.task.score(model.assess(own), verdict.score.metric)
        row["left out"] = "|".join(each.model_dump_json() for each in final.sites.values()) if sources[1:] else ""
        row["own labels"] = model.task.score(alone[site].left_out, "balanced_accuracy")
        append(given.out / "sites.csv", row | adapted(model, own))


def append(file, row):
    rows = [*read_rows(file), row]
    with file.open("w", newline="", encoding="utf-8") as opened:
        writer = csv.DictWriter(opened, list(dict.fromkeys(key for each in rows for key in each)))
        writer.writeheader()
        writer.writerows(rows)


def read_rows(file):
    return list(csv.DictReader(file.read_text("utf-8").splitlines())) if file and file.exists() else []


def values(row, column):
    return np.array(row[column].split(), float)


def mean_over_sets(rows, figure):
    """Each data set's mean over its sites, and the mean of those."""
    found = defaultdict(list)
    for row in rows:
        found[row["data"]] += [np.mean(each)] if np.size(each := figure(row)) else []
    means = {name: np.mean(each) for name, each in found.items() if each}
    return (
        " ".join(f"{name} {100 * each:.1f}," for name, each in means.items())
        + f" mean {100 * np.mean([*means.values()]):.1f}"
    )


def print_scores(rows, baseline):
    theirs = {row["data"]: float(row["score"]) for row in baseline}
    if known := [row for row in rows if row["data"] in theirs]:
        print("baseline:", mean_over_sets(known, lambda row: theirs[row["data"]]))
    for column in ("auto", "calibrated", "mix", "own labels", "accuracy", "calibrated accuracy", "mix accuracy"):
        print(f"{column}:", mean_over_sets(rows, lambda row, column=column: values(row, column)))
    print("five labels:", mean_over_sets(rows, lambda row: values(row, "auto") + values(row, "five labels gain")))
    hard = [row for row in rows if float(row["auto"]) < 0.85]
    print("five labels gain, under 85:", mean_over_sets(hard, lambda row: values(row, "five labels gain")))
    for name in ("calibrated", "mix"):
        gains = {
            each: lambda row, each=each: values(row, each) - values(row, "auto") for each in (name, f"{name} uneven")
        }
        for column, gain in gains.items():
            print(f"{column} gain:", mean_over_sets(rows, gain))
        print(
            f"{name} uneven, gain in accuracy:",
            mean_over_sets(rows, lambda row, name=name: values(row, f"{name} uneven accuracy gain")),
        )
        cases = np.concatenate([gain(row) for row in rows for gain in gains.values()])
        print(f"{name}: {(cases < -0.03).sum()} of {len(cases)} cases lost over three points")


def print_coverage(title, names, scores, ends_for):
    """`ends_for` gives every row's interval, with its constants fitted on the rows that it is given."""
    elsewhere = np.array([ends_for(names != name)[place] for place, name in enumerate(names)])
    for how, (low, high) in {"as shipped": np.array(ends_for(None)).T, "fitted on the other sets": elsewhere.T}.items():
        held = ((low <= scores) & (scores <= high)).sum()
        print(f"{title}, {how}: held at {held} of {len(scores)}, with a mean width of {(high - low).mean():.2f}")


def print_intervals(rows, pairs):
    rows = [row for row in rows if row["left out"]]
    sites = [list(map(Estimate.model_validate_json, row["left out"].split("|"))) for row in rows]
    scores = np.array([float(row["own metric"]) for row in rows])
    ends = np.array([[next_site(each, spread) for each in sites] for spread in SPREADS])
    held = (ends[..., 0] <= scores) & (scores <= ends[..., 1])

    def with_several(fitted):
        return list(map(next_site, sites)) if fitted is None else ends[abs(held[:, fitted].mean(1) - LEVEL).argmin()]

    print_coverage("several sources", np.array([row["data"] for row in rows]), scores, with_several)
    within = [Estimate.model_validate_json(row["within"]) for row in pairs]
    scores, names = np.array([float(row["score"]) for row in pairs]), np.array([row["data"] for row in pairs])
    kept = np.array(
        [
            METRICS[e.metric].skill(score, e.guessing) / METRICS[e.metric].skill(e.value, e.guessing)
            for e, score in zip(within, scores, strict=True)
        ]
    )
    weights = np.array([1 / (names == name).sum() for name in names])  # each data set counts the same

    def shares(fitted):
        return np.quantile(kept[fitted], [0.1, 0.5, 0.9], weights=weights[fitted], method="inverted_cdf")

    print("skill kept from one source:", shares(slice(None)).round(2))
    print_coverage(
        "one source",
        names,
        scores,
        lambda fitted: [borrowed(e, *[] if fitted is None else [shares(fitted)])[1] for e in within],
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="*")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--members", nargs="+", default=["dinov2-small"])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--precision", default="int8", choices=["int8", "bfloat16", "float32"])
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--without", nargs="*", default=[], help="data sets to leave out of the printed means")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for data in given.data:
        measure(data, given)
    if not given.data:
        rows = [row for row in read_rows(given.out / "sites.csv") if row["data"] not in given.without]
        if rows:
            print_scores(rows, read_rows(given.baseline))
            print_intervals(rows, read_rows(given.out / "one-source.csv"))
        if masks := read_rows(given.out / "masks.csv"):
            print("masks:", mean_over_sets(masks, lambda row: values(row, "auto")))


if __name__ == "__main__":
    main()
