"""`auto`, `check` and `adapt` for each kind of task on one device, with stand-ins for the backbones."""

import numpy as np
from made_up import blobs, pixels, save, save_scan, scan

import farfield
from farfield.automl import portfolio
from farfield.storage.files import write_csv

TINY = {"model.backbone": "tiny", "model.weights": "none", "model.size": 32, "train.views": 1}
UNET = {"model.widths": [4, 8], "model.size": 16, "model.dimensions": 3, "model.slices": 4, "train.batch_size": 2}


def picture(stem, number):
    return save(stem.with_suffix(".png"), pixels(stem.name[0], number % 2, number))


def masked_picture(stem, number):
    image, mask = blobs(stem.name)
    return save(stem.with_suffix(".png"), image), save(stem.with_suffix(".mask.png"), 255 * mask.astype(np.uint8))


def masked_scan(stem, number):
    volume, labels = scan(stem.name)
    return save_scan(stem.with_suffix(".nii"), volume), save_scan(stem.with_suffix(".mask.nii"), labels % 2)


# The column of the answers, a sample's path and answer, the candidate, and the method that learns from labels.
TASKS = {
    "classes": ("label", lambda *at: (picture(*at), "xy"[at[1] % 2]), "convnext-object", "head"),
    "labels": ("label", lambda *at: (picture(*at), ["x", "x;y", "y"][at[1] % 3]), "convnext-tiny", "correct"),
    "numbers": ("value", lambda *at: (picture(*at), at[1] % 2 + at[1] / 9), "convnext-tiny", "correct"),
    "bags": ("label", lambda *at: (masked_scan(*at)[0], "xy"[at[1] % 2]), "convnext-tiny", "head"),
    "trained": ("label", lambda *at: (picture(*at), "xy"[at[1] % 2]), "tiny-from-scratch", "finetune"),
    "masks": ("mask", masked_picture, "dinov2-small-decoder", "finetune"),
    "scans": ("mask", masked_scan, "planned-from-scratch", "finetune"),
}


def adapted_on(device, task, folder, monkeypatch):
    """Returns the adapted model's folder, and the new site's labelled data."""
    column, sample, name, method = TASKS[task]
    rows = [(*sample(folder / f"{site}{number}", number), site) for site in "abc" for number in range(4)]
    write_csv(sources := folder / "sources.csv", ["path", column, "domain"], rows[:8])
    write_csv(new := folder / "new.csv", ["path", column, "domain"], rows[8:])

    (real,) = (each for each in portfolio.all_candidates() if each.name == name)
    settings = real.settings | (TINY if real.frozen else UNET if task == "scans" else {"model.size": 32})
    small = {"settings": settings, "on": None, "steps": real.steps and (2, 2), "fold_steps": real.fold_steps and 2}
    monkeypatch.setattr(portfolio, "all_candidates", lambda: [real.model_copy(update=small)])
    monkeypatch.setattr("farfield.automl.frozen_entrant.TIMED_STEPS", 2)
    monkeypatch.setattr("farfield.automl.trained_entrant.TIMED_STEPS", 3)
    for constant in ("finetune.PICTURE_STEPS", "finetune.WINDOW_STEPS", "decoder.STEPS", "decoder.TIMED_STEPS"):
        monkeypatch.setattr(f"farfield.adaptation.{constant}", 1)
    monkeypatch.setattr("farfield.adaptation.decoder.MOST_VIEWS", 2)

    given = {"train.precision": "float32", "run.workers": 0}
    model = farfield.auto(sources, out=folder / "auto", device=device, settings=given).model
    farfield.check(model, new, device=device)
    return farfield.adapt(model, new, out=folder / "adapted", method=method, device=device)["model"], new
