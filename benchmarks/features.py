"""A frozen backbone's features: the feature bank, in each precision, against a plain transformers loop.

    python benchmarks/features.py [--busy] [BACKBONE...]

The bank also computes styles and writes its files. The plain loop takes float32 batches of 32.
Both run on a GPU if there is one.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from timing import DEVICE

from farfield.core.settings import DataSettings, ModelSettings
from farfield.data.cache import read_all
from farfield.data.layouts import read_dataset
from farfield.data.preprocessing import Preprocessing
from farfield.geometry.base import chunks
from farfield.models.architecture import describe
from farfield.models.bank import FeatureBank
from farfield.models.frozen import frozen_network
from farfield.models.precision import lower_precisions
from farfield.models.precision_check import in_precision, likeness

SIZE, BATCH = 224, 32
PREPROCESSING = Preprocessing(size=SIZE)


def made_up_entries(folder, count):
    random = np.random.default_rng(0)
    for number in range(count):
        file = folder / f"site{number % 2}" / f"class{number // 2 % 2}" / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(14, 14, 3), dtype=np.uint8)).resize((SIZE, SIZE)).save(file)
    return read_all(read_dataset(folder, DataSettings()).samples, PREPROCESSING.decoding)[0]


def pictures(entries):
    return torch.from_numpy(np.concatenate([entry.read() for entry in entries])).movedim(-1, 1) / 255


def compare(name, entries, folder, rounds, clock):
    settings = ModelSettings(backbone=name, size=SIZE, frozen=True)
    architecture = describe(settings, dense=False, channels=3, classes=2, head="linear", standardized=False)
    network = frozen_network(architecture, "auto", seed=0).to(DEVICE)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    model = getattr(model, "vision_model", model).to(DEVICE)

    @torch.inference_mode()
    def plain():
        batches = ((pictures(some).to(DEVICE) - network.mean) / network.std for some in chunks(entries, BATCH))
        return np.concatenate([model(pixel_values=each).pooler_output.cpu().numpy() for each in batches])

    def stored(precision):
        os.environ["FARFIELD_CACHE"] = tempfile.mkdtemp(dir=folder)  # so that no features are there yet
        bank = FeatureBank(in_precision(network, precision), PREPROCESSING, DEVICE, "float32")
        return bank.read(entries, pictures)[0]

    contestants = {"plain loop": plain}
    for precision in ["float32", *lower_precisions(DEVICE)]:
        contestants[f"bank, {precision}"] = lambda precision=precision: stored(precision)
    seconds, features = {each: [] for each in contestants}, {}
    for _ in range(rounds):
        for each, work in contestants.items():
            start = clock()
            features[each] = work()
            seconds[each].append(clock() - start)

    print(f"{name}, on {DEVICE} with {torch.get_num_threads()} thread(s)")
    reference = features["plain loop"]
    for each, times in seconds.items():
        ratio = statistics.median(theirs / ours for theirs, ours in zip(seconds["plain loop"], times, strict=True))
        alike = likeness(torch.from_numpy(features[each][:, : reference.shape[1]]), torch.from_numpy(reference))
        rate = len(entries) / statistics.median(times)
        print(f"  {each:16}{rate:8.2f} pictures/s{ratio:6.2f}×  likeness {alike:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="*", default=["facebook/dinov2-small", "facebook/dinov2-base"])
    parser.add_argument("--pictures", type=int, default=BATCH)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--busy", action="store_true", help="count processor time, for one thread on a busy machine")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FARFIELD_CACHE"] = folder
        entries = made_up_entries(Path(folder) / "pictures", options.pictures)
        for name in options.backbones:
            compare(name, entries, folder, options.rounds, time.process_time if options.busy else time.perf_counter)
