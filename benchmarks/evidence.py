"""How far the evidence of `evaluate` and `predict --explain` can be believed, and what it costs.

python benchmarks/evidence.py claims
python benchmarks/evidence.py heat-maps MODEL MASKS.csv SITE
"""

import csv
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import farfield
from farfield.evidence.comparison import paired
from farfield.evidence.groups import compare_groups
from farfield.metrics.metric import METRICS

RUNS = 200


def answers(random, patients, true, metric, skill=1.5):
    """Arrays for the metric. Patients differ in how hard they are, and errors of numbers are skewed."""
    hardness = random.normal(size=patients.max() + 1)[patients]
    if metric == "mae":
        errors = np.exp(hardness + random.normal(0, 0.3, len(patients)) + 1.5 - skill)[:, None]
        return {"mae": (errors, 0 * errors, patients)}
    found = (skill + 0.7 * hardness + 0.7 * random.normal(size=len(patients)) > 0) == true
    shares = dict.fromkeys(["sensitivity", "specificity"], (found, true, patients))
    return {"accuracy": (np.stack([~found, found], 1), true.astype(int), patients), **shares}


def claims():
    print("score, patients: a gap called real between equal groups; found in a worse group; equal models told apart")
    for metric in ("accuracy", "mae"):
        for count in (15, 50, 200):
            random, rates = np.random.default_rng(count), []
            for _ in range(RUNS):
                patients = np.arange(count).repeat(random.integers(1, 5, count))
                true = random.random(len(patients)) < 0.4
                shares = {"sex": [0.5, 0.5], "age": [0.25] * 4, "device": [0.1, 0.3, 0.6]}
                kinds = {name: random.choice(len(p), count, p=p)[patients] for name, p in shares.items()}
                columns = {name: {str(k): of == k for k in set(of)} for name, of in kinds.items()}
                first, second = (answers(random, patients, true, metric) for _ in range(2))
                uneven = answers(random, patients, true, metric, skill=1.5 - kinds["sex"])
                gaps = [any(each.gap for each in compare_groups(first, columns))]
                if len(rates) < RUNS // 5:  # a real gap takes all the shuffles
                    gaps.append(any(each.gap for each in compare_groups(uneven, columns) if each.by == "sex"))
                rates.append([*[*gaps, np.nan][:2], bool(paired(metric, first[metric], second[metric]).shown)])
            print(f"{metric}, {count}:", "; ".join(f"{each:.1%}" for each in np.nanmean(rates, 0)), flush=True)
    results, references = random.random((1000, 200)), (random.random((1000, 200)) < 0.1).astype(float)
    start = time.process_time()
    METRICS["auc"].estimate(results, references, np.arange(1000))
    print(f"The interval of the AUC of 1,000 samples with 200 labels: {time.process_time() - start:.1f} s")


def heat_maps(folder, manifest, site):
    """The share of a site's pictures with a mask in which the heat's peak, or the centre, lies inside it."""
    model, root = farfield.load(folder, device="cpu"), Path(manifest).parent
    with Path(manifest).open(encoding="utf-8") as file:
        masks = {
            root / e["path"]: np.asarray(Image.open(root / e["mask"])) > 0
            for e in csv.DictReader(file)
            if e["domain"] == site
        }
    masks = {path: mask for path, mask in masks.items() if mask.any()}
    start = time.process_time()
    model.predict(list(masks))
    middle = time.process_time()
    found = model.explain(list(masks))
    plain, explained = (1000 * each / len(masks) for each in (middle - start, time.process_time() - middle))
    hits = {}
    for heat_map, mask in zip(found, masks.values(), strict=True):
        ((answer, heat),) = heat_map.values.items()
        for kind in ("all", f"answered {answer}"):
            hits.setdefault(kind, []).append([mask.flat[heat.argmax()], mask[len(mask) // 2, mask.shape[1] // 2]])
    for kind, each in hits.items():
        print("{} ({} pictures): peak {:.0%}, centre {:.0%}".format(kind, len(each), *np.mean(each, 0)))
    print(f"A prediction takes {plain:.0f} ms, and with its heat map {explained:.0f} ms.")


if __name__ == "__main__":
    {"claims": claims, "heat-maps": heat_maps}[sys.argv[1]](*sys.argv[2:])
