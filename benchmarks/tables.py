"""Prints the papers' tables of docs/results.md from the rows in results/: python benchmarks/tables.py"""

import csv
from collections import defaultdict
from pathlib import Path

import numpy as np

from farfield.metrics.intervals import paired_difference

DOMAINS = {"art_painting": "Art", "cartoon": "Cartoon", "photo": "Photo", "sketch": "Sketch"}


def rows_of(pattern):
    files = sorted((Path(__file__).parent / "results").glob(pattern))
    return [row for file in files for row in csv.DictReader(file.read_text("utf-8").splitlines())]


ROWS = rows_of("pacs-*.csv") + rows_of("masks.csv") + rows_of("other-sets.csv")
# Each is a part of its own commands and of no other.
PAPER, SHORT, QUICK = "tafcal-pacs-resnet18", "erm,tafcal --preset tafcal-short", "erm,tafcal,fnn,cfnn --preset quick"
ABLATION, SMALL = "tafcal-ablation", "fnn-pacs-small"
DIFFERENCES, HEADS, OTHER_SETS = "tafcal-differences", "model.frozen=true --epochs 5", "--size 64"
PUBLISHED = {"erm": (77.95, 77.92, 95.68, 69.56), "tafcal": (85.70, 82.55, 96.07, 82.60)}


def by_seed(command, arm, target, split="test", column="value"):
    """Percentages of one method, or of "method variant", in the order of the seeds."""
    found = defaultdict(list)
    for row in ROWS:
        place = name_of(row), row["target"], row["split"], row["domain"]
        if command in row["command"] and place == (arm, target, split, ""):
            found[int(row["seed"])].append(100 * float(row[column]))
    return np.array([value for _, (value,) in sorted(found.items())])


def scores(command, arm, domains=("sketch",), **which):
    """(seeds, domains)"""
    return np.stack([by_seed(command, arm, domain, **which) for domain in domains], 1)


def name_of(row):
    return f"{row['method']} {row['variant']}".strip()


def at_all_sites(command, arm):
    """(seeds, held-out sets), over all the commands that have this part."""
    rows = [row for row in ROWS if command in row["command"] and name_of(row) == arm]
    places = dict.fromkeys((row["command"], row["target"]) for row in rows)
    return np.stack([by_seed(whole, arm, target) for whole, target in places], 1)


def gain(ours, theirs):
    """Over the seeds that both have."""
    difference = paired_difference(ours[: len(theirs)], theirs[: len(ours)])
    low, high = difference.interval
    return f"{difference.mean:+.1f} [{low:+.1f}, {high:+.1f}]".replace("-", "−").replace("−0.0", "0.0")


def table(header, rows):
    lines = [
        "| " + " | ".join(f"{cell:.1f}" if isinstance(cell, float) else cell for cell in row) + " |"
        for row in (header, *rows)
    ]
    return "\n".join([lines[0], "|---|" + "---:|" * (len(header) - 1), *lines[1:]])


def all_domains(command, methods):
    erm, rows = scores(command, "erm", DOMAINS), []
    for method in methods:
        own = scores(command, method, DOMAINS)
        validation = scores(command, method, DOMAINS, split="val").mean()
        rows.append([f"`{method}`", *own.mean(0), own.mean(), "" if method == "erm" else gain(own, erm), validation])
    return table(["Accuracy (%)", *DOMAINS.values(), "Mean", "Over ERM", "Source validation"], rows)


def beside_the_paper():
    rows = []
    for method, published in PUBLISHED.items():
        own = [by_seed(PAPER, method, domain).mean() for domain in DOMAINS]
        rows.append([f"`{method}`", *own, np.mean(own)])
        rows.append([f"`{method}`, published", *(f"{each:.2f}" for each in (*published, np.mean(published)))])
    seeds = [str(len(by_seed(PAPER, "erm", domain))) for domain in DOMAINS]
    return table(["Accuracy (%)", *DOMAINS.values(), "Mean"], [*rows, ["Seeds here", *seeds, ""]])


def ablation():
    published = {
        "TAF-Cal": ("tafcal", 82.60),
        "TAF-Cal, calibrated in training only": ("tafcal training-only", 77.17),
        "TF-Cal": ("tfcal", 77.45),
        "TF-Cal, in training only": ("tfcal training-only", 69.33),
        "TF-Cal, with a random prototype": ("tfcal random-prototype", 68.95),
    }
    rows = []
    for title, (arm, figure) in published.items():
        own, whole = scores(ABLATION, arm), scores(ABLATION, arm.split()[0])
        rows.append([title, own.mean(), gain(own, whole) if " " in arm else "", f"{figure:.2f}"])
    return table(["Sketch accuracy (%)", "Here", "Effect of the change", "Published, at 50 epochs"], rows)


def differences():
    def pacs(arm, **which):
        return scores(DIFFERENCES, arm, ["cartoon+sketch"], **which)

    titles = {
        "erm": "`erm`",
        "tafcal": "`tafcal`, as in the paper",
        "tafcal swapping": "Swapping outright",
        "tafcal augmentation": "The program's augmentation",
        "tafcal optimizer": "Its head's rate, Nesterov momentum and clipping",
        "tafcal calibration": "Calibrating 30% of the batches",
        "tafcal released": "All four, and mixing only after 40% of the run",
    }
    rows = []
    for arm, title in titles.items():
        worth = gain(pacs(arm), pacs("tafcal")) if " " in arm else ""
        over_erm = "" if arm == "erm" else gain(pacs(arm), pacs("erm"))
        rows.append([title, pacs(arm).mean(), over_erm, worth, pacs(arm, split="val").mean()])
    return table(["Accuracy (%)", "Held out", "Over ERM", "Worth", "Source validation"], rows)


def heads():
    def own(arm):
        return scores(HEADS, arm, DOMAINS)

    rows = []
    for method in ("erm", "fnn", "cfnn"):
        plain, shifted = own(method), own(f"{method} shift=2")
        over, transfer = ("", "") if method == "erm" else (gain(plain, own("erm")), gain(shifted, own("erm shift=2")))
        validation = scores(HEADS, method, DOMAINS, split="val").mean()
        rows.append([f"`{method}`", plain.mean(), over, validation, shifted.mean(), transfer])
    return table(["Accuracy (%)", "Held out", "Over ERM", "Source validation", "Under shift", "Transfer gain"], rows)


def feature_norm():
    titles = {"erm": "`erm`", "fnn": "`fnn`", "cfnn": "`cfnn`", "fnn raised": "`fnn`, with `delta_r` raised to 48"}
    erm, rows = scores(SMALL, "erm", DOMAINS), []
    for arm, title in titles.items():
        own, validation = scores(SMALL, arm, DOMAINS), scores(SMALL, arm, DOMAINS, split="val")
        norm = scores(SMALL, arm, DOMAINS, split="val", column="norm").mean() / 100
        rows.append([title, str(len(own)), own.mean(), "" if arm == "erm" else gain(own, erm), validation.mean(), norm])
    return table(["Accuracy (%)", "Seeds", "Held out", "Over ERM", "Source validation", "Feature norm"], rows)


def category_shift():
    erm, rows = scores(SMALL, "erm shift=2"), []
    for method in ("erm", "fnn", "ciddg"):
        plain, shifted = scores(SMALL, method)[: len(erm)], scores(SMALL, f"{method} shift=2")
        over_erm = "" if method == "erm" else gain(shifted, erm)
        rows.append([f"`{method}`", plain.mean(), shifted.mean(), gain(shifted, plain), over_erm])
    return table(["Sketch accuracy (%)", "All classes", "Under shift", "Change", "Over ERM, under shift"], rows)


def masks():
    rows = []
    for title, data in {"Blood cells": "CELLS", "Gliomas": "GLIOMA", "Retina vessels": "RETINA"}.items():
        erm = at_all_sites(data, "erm")
        gains = [gain(at_all_sites(data, f"tafcal tafcal.layer={stage}"), erm) for stage in (0, 1, 2, 4)]
        rows.append([title, erm.mean(), *gains])
    return table(["Dice (%)", "`erm`", "Gain at stage 0", "1", "2", "4, the bottleneck"], rows)


def frozen_backbone():
    """With one seed, the interval is over the sites."""

    def own(method):
        return [[100 * float(row["value"])] for row in rows_of("frozen-backbone.csv") if row["method"] == method]

    pairs = [("aaf", "ridge"), ("tfcal", "ridge"), ("tafcal", "ridge"), ("fnn", "erm"), ("fnn", "ridge")]
    return {f"frozen {ours} over {theirs}": gain(own(ours), own(theirs)) for ours, theirs in pairs}


def unfamiliar():
    rows = [
        [f"`{method}`", *(f"{share:.0f}%" for share in scores(QUICK, method, DOMAINS, column="unfamiliar").mean(0))]
        for method in ("erm", "tafcal")
    ]
    return table(["PACS model", *DOMAINS.values()], rows)


def claims():
    def on_all(command, ours, theirs):
        return gain(scores(command, ours, DOMAINS), scores(command, theirs, DOMAINS))

    def sketch(command, ours, theirs):
        return gain(scores(command, ours), scores(command, theirs))

    def other_sets(change):
        return gain(at_all_sites(OTHER_SETS, f"tafcal {change}"), at_all_sites(OTHER_SETS, "tafcal"))

    return frozen_backbone() | {
        "tafcal over erm, short": on_all(SHORT, "tafcal", "erm"),
        "tafcal over erm, the paper's size, sketch": sketch(PAPER, "tafcal", "erm"),
        "calibration at prediction": sketch(ABLATION, "tafcal", "tafcal training-only"),
        "random prototype": sketch(ABLATION, "tfcal random-prototype", "tfcal"),
        "fnn over erm": on_all(SMALL, "fnn", "erm"),
        "cfnn over fnn": on_all(SMALL, "cfnn", "fnn"),
        "cfnn with the mean for the sum": on_all(HEADS, "cfnn cfnn.mimicry=1", "fnn"),
        "fnn over erm under shift": sketch(SMALL, "fnn shift=2", "erm shift=2"),
        "fnn over ciddg under shift": sketch(SMALL, "fnn shift=2", "ciddg shift=2"),
        "swapping on other data": other_sets("swapping"),
        "the augmentation on other data": other_sets("augmentation"),
    }


def tables():
    return {
        "paper": beside_the_paper(),
        "short": all_domains(SHORT, ["erm", "tafcal"]),
        "quick": all_domains(QUICK, ["erm", "tafcal"]),
        "feature norm": feature_norm(),
        "category shift": category_shift(),
        "ablation": ablation(),
        "differences": differences(),
        "heads": heads(),
        "masks": masks(),
        "unfamiliar": unfamiliar(),
    }


if __name__ == "__main__":
    print(*(f"{name}: {figure}" for name, figure in claims().items()), sep="\n", end="\n\n")
    print(*tables().values(), sep="\n\n")
