"""A frozen backbone's features on a CPU: the feature bank, in each precision, against a plain transformers loop.

    python benchmarks/features.py [--busy] [BACKBONE...]

The bank also computes styles and writes its files. The plain loop takes float32 batches of 32.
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

from farfield.core.settings import DataSettings, ModelSettings
from farfield.data.cache import read_all
from farfield.data.layouts import read_dataset
from farfield.data.preprocessing import Preprocessing
from farfield.models.architecture import describe
from farfield.models.bank import FeatureBank
from farfield.models.frozen import frozen_network
from farfield.models.precision import lower_precisions
from farfield.models.precision_check import in_precision, likeness

SIZE, BATCH = 224, 32
CPU = torch.device("cpu")
PREPROCESSING = Preprocessing(size=SIZE)


def made_up_entries(folder):
    random = np.random.default_rng(0)
    for number in range(BATCH):
        file = folder / f"site{number % 2}" / f"class{number // 2 % 2}" / f"{number}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(14, 14, 3), dtype=np.uint8)).resize((SIZE, SIZE)).save(file)
    return read_all(read_dataset(folder, DataSettings()).samples, PREPROCESSING.decoding)[0]


def pictures(entries):
    return torch.from_numpy(np.concatenate([entry.read() for entry in entries])).movedim(-1, 1) / 255


def compare(name, entries, folder, rounds, clock):
    settings = ModelSettings(backbone=name, size=SIZE, frozen=True)
    architecture = describe(settings, dense=False, channels=3, classes=2, head="linear", standardized=False)
    network = frozen_network(architecture, "auto", seed=0)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    model = getattr(model, "vision_model", model)

    @torch.inference_mode()
    def plain():
        return model(pixel_values=(pictures(entries) - network.mean) / network.std).pooler_output.numpy()

    def stored(precision):
        os.environ["FARFIELD_CACHE"] = tempfile.mkdtemp(dir=folder)  # so that no features are there yet
        return FeatureBank(in_precision(network, precision), PREPROCESSING, CPU, "float32").read(entries, pictures)[0]

    contestants = {"plain loop": plain}
    for precision in ["float32", *lower_precisions(CPU)]:
        contestants[f"bank, {precision}"] = lambda precision=precision: stored(precision)
    seconds, features = {each: [] for each in contestants}, {}
    for _ in range(rounds):
        for each, work in contestants.items():
            start = clock()
            features[each] = work()
            seconds[each].append(clock() - start)

    print(f"{name}, {torch.get_num_threads()} thread(s)")
    reference = features["plain loop"]
    for each, times in seconds.items():
        ratio = statistics.median(theirs / ours for theirs, ours in zip(seconds["plain loop"], times, strict=True))
        alike = likeness(torch.from_numpy(features[each][:, : reference.shape[1]]), torch.from_numpy(reference))
        print(f"  {each:16}{BATCH / statistics.median(times):6.2f} pictures/s{ratio:6.2f}×  likeness {alike:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="*", default=["facebook/dinov2-small", "facebook/dinov2-base"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--busy", action="store_true", help="count processor time, for one thread on a busy machine")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FARFIELD_CACHE"] = folder
        entries = made_up_entries(Path(folder) / "pictures")
        for name in options.backbones:
            compare(name, entries, folder, options.rounds, time.process_time if options.busy else time.perf_counter)
