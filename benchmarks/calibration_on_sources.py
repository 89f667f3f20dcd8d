"""What makes calibration help a U-Net, measured on source validation alone: no held-out domain is read.

Each TAF-Cal model is scored with and without calibration: on its validation pictures as they are, and on copies
with less contrast, which stand in for another camera.

python benchmarks/calibration_on_sources.py DATA --sources A,B --out DIR
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

import farfield
from farfield.core.settings import DataSettings
from farfield.data.layouts import read_dataset

TRIALS = [{"model.normalize": rule, "tafcal.layer": stage} for stage in (0, 2) for rule in ("fixed", "window")]


def mean_dice(model, samples, contrast):
    scores = []
    with tempfile.TemporaryDirectory() as folder:
        for sample in samples:
            ImageEnhance.Contrast(Image.open(sample.images[0])).enhance(contrast).save(Path(folder, "a.bmp"))
            reference = np.asarray(Image.open(sample.mask).convert("L")) > 0
            scores.append(farfield.metrics.dice(model.predict(Path(folder, "a.bmp"))[0].mask > 0, reference))
    return f"{np.mean(scores):.3f}"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("--sources", required=True)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    samples = {sample.name: sample for sample in read_dataset(arguments.data, DataSettings()).samples}
    print("settings, tau: Dice as they are, and at 40% contrast")
    for number, settings in enumerate(TRIALS):
        out = arguments.out / str(number)
        model = farfield.load(
            farfield.train(arguments.data, out=out, preset="quick", sources=arguments.sources, settings=settings)
        )
        with (out / "predictions-val.csv").open(encoding="utf-8") as file:
            validation = [samples[row["path"]] for row in csv.DictReader(file)]
        (layer,) = (module for module in model.module.modules() if isinstance(module, farfield.nn.TAFCal))
        for tau in (0.5, 0):
            layer.tau = tau
            print(settings, tau, *(mean_dice(model, validation, contrast) for contrast in (1, 0.4)), flush=True)


if __name__ == "__main__":
    main()
