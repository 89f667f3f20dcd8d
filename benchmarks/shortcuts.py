"""How often `auto` finds planted shortcuts and swapped labels, and what its remedies win back.

python benchmarks/shortcuts.py clean MANIFEST...
python benchmarks/shortcuts.py planted MANIFEST...
python benchmarks/shortcuts.py remedies OUT MANIFEST CLEAN_SITE LABEL MARK...
python benchmarks/shortcuts.py swapped OUT MANIFEST...     then, where cleanlab is installed: with_cleanlab.py OUT
"""

import csv
import json
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from planted import MARKS

import farfield
from farfield.automl.clock import Clock
from farfield.automl.frozen_entrant import FrozenEntrant
from farfield.automl.pool import Pool
from farfield.automl.portfolio import all_candidates
from farfield.automl.shortcuts.facts import FileFacts
from farfield.automl.shortcuts.search import Looks, in_pictures, search_pool, thumbnail
from farfield.data.cleaning import Cleaning
from farfield.formats.pictures import resize
from farfield.study.cluster import open_runner
from farfield.study.planner import Planner
from farfield.study.request import Request

SETTINGS = {"auto.candidates": "dinov2-small", "train.views": 0, "page.mistakes": 0}
KINDS = {"frame": {"frame"}, "tint": {"background"}, "cast": {"background"}, "size": {"size"}}  # or else a mark
PLANTED_PICTURES, SEEDS, REMEDY_PICTURES, SWAPPED = 160, 2, 80, 0.08


def rows_of(manifest):
    with Path(manifest).open(encoding="utf-8") as file:
        return [row | {"path": str(Path(manifest).absolute().parent / row["path"])} for row in csv.DictReader(file)]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def entrant_for(data, runner):
    planner = Planner(data, Request.of({}), runner)
    candidate = next(each for each in all_candidates() if each.name == "dinov2-small")
    return FrozenEntrant(candidate, Pool(planner, tuple(planner.dataset.domains), 0, 1e9), runner, Path())


def clean(*manifests):
    """The whole search, on the data as it is."""
    with open_runner("cpu", None) as runner:
        for manifest in manifests:
            entrant, start = entrant_for(manifest, runner), time.process_time()
            found = search_pool(entrant.pool, entrant.task, Clock(time.time(), 1800)) or []
            seconds, kinds = time.process_time() - start, [each.shortcut.kind for each in found]
            print(f"{Path(manifest).name}: {len(entrant.pool.entries)} samples, {seconds:.1f} s, {kinds}", flush=True)


def planted(*manifests):
    """On pictures in memory. A finding counts if it is of the mark's kind, and the unmarked pictures do not give it."""
    counts = Counter()
    for manifest in manifests:
        for seed in range(SEEDS):
            random = np.random.default_rng(seed)
            rows = random.permutation(rows_of(manifest))[:PLANTED_PICTURES]
            pictures = [Image.open(row["path"]).convert("RGB") for row in rows]
            labels = np.array([row["label"] for row in rows])
            chosen, before = labels == random.choice(np.unique(labels)), _found(rows, pictures)
            for name, mark in MARKS.items():
                marked = [mark(each.copy(), random) for each in pictures]
                for where, has in (("one class", chosen), ("all classes", random.random(len(rows)) < 1 - seed / 2)):
                    found = _found(rows, [pair[int(on)] for *pair, on in zip(pictures, marked, has, strict=True)])
                    new = {kind for kind, _ in found - before}
                    counts[name, where] += bool(new & KINDS.get(name, {"mark"}) if where == "one class" else new)
            print(Path(manifest).name, seed, dict(counts), file=sys.stderr, flush=True)
    for name in MARKS:
        one, every, runs = counts[name, "one class"], counts[name, "all classes"], SEEDS * len(manifests)
        print(f"{name}: found in {one} of {runs} runs; on all classes alike, reported in {every}")


def _found(rows, pictures):
    labels, sites = (np.array([row[column] for row in rows]) for column in ("label", "domain"))
    looks = Looks(
        {name: 1.0 * (labels == name) for name in np.unique(labels).tolist()},
        sites,
        np.array([row.get("patient", row["path"]) for row in rows]),
        [FileFacts({"width": each.width, "height": each.height}, "") for each in pictures],
        np.stack([thumbnail(resize(np.asarray(each), 224), Cleaning()) for each in pictures]),
    )
    return {(each.shortcut.kind, each.shortcut.site) for each in in_pictures(looks, Cleaning())}


def remedies(out, manifest, site, label, *marks):
    """`auto` on a few unmarked pictures, on marked ones, and with its remedy; each is scored at the clean site."""
    out, rows = Path(out), np.random.default_rng(0).permutation(rows_of(manifest))
    sources, target = ([e for e in rows if (e["domain"] == site) == own][:REMEDY_PICTURES] for own in (False, True))

    def run(name, sources, remedy):
        settings = SETTINGS | {"train.metric": "balanced_accuracy", "page.mistakes": 3} | remedy
        data = write_rows(out / f"{name}.csv", [*sources, *target])
        farfield.auto(data, out=out / name, target=site, device="cpu", settings=settings)
        summary = json.loads((out / name / "summary.json").read_text("utf-8"))
        kinds, score = [each["kind"] for each in summary["shortcuts"]], summary["target_score"]["value"]
        print(f"{name} {remedy}: expects {summary['expected']:.3f}, scores {score:.3f}, finds {kinds}", flush=True)
        return {key: value for each in summary["shortcuts"] for key, value in each["remedy"].items()}

    run("unmarked", sources, {})
    for name in marks:
        marked, random = [dict(row) for row in sources], np.random.default_rng(0)
        for number, row in enumerate(marked):
            if row["label"] == label:
                picture, row["path"] = (
                    Image.open(row["path"]).convert("RGB"),
                    str(out.absolute() / f"{name}{number}.jpg"),
                )
                MARKS[name](picture, random).save(row["path"], quality=_quality_of(sources[number]["path"]))
        if remedy := run(name, marked, {}):
            run(f"{name}-remedied", marked, remedy)


def _quality_of(path):
    return round(100 - 50 * sum(Image.open(path).quantization[0]) / 3688)


def swapped(out, *manifests):
    """Runs `auto`, and leaves its ranking and its features for `with_cleanlab.py`."""
    for number, manifest in enumerate(manifests):
        rows, random, name = rows_of(manifest), np.random.default_rng(number), Path(manifest).stem
        classes = sorted({row["label"] for row in rows})
        wrong = random.permutation(rows)[: round(SWAPPED * len(rows))]
        for row in wrong:
            row["label"] = str(random.choice([each for each in classes if each != row["label"]]))
        data = write_rows(Path(out, f"{name}.csv"), rows)
        farfield.auto(data, out=Path(out, name), device="cpu", settings=SETTINGS)
        with open_runner("cpu", None) as runner:
            entrant = entrant_for(data, runner)
            entrant.open("float32")
            features = entrant.geometry.read(entrant.entries, 0, entrant.settings.augment)[0]
        paths, labels = zip(*((e.sample.name, entrant.task.target(e, None)) for e in entrant.entries), strict=True)
        is_wrong = np.isin(paths, [row["path"] for row in wrong])
        np.savez(Path(out, f"{name}.npz"), features=features, labels=labels, paths=paths, wrong=is_wrong)


if __name__ == "__main__":
    {each.__name__: each for each in (clean, planted, remedies, swapped)}[sys.argv[1]](*sys.argv[2:])
