"""The papers' methods on a frozen DINOv2-small, pooled as by `auto`'s first candidate, at each held-out site.

    python benchmarks/frozen_backbone.py DATA... --out FILE.csv [--samples 100]

Every head learns from each picture and from one augmented view of it. With `aaf`, that view also takes the amplitude
of another source picture's tokens after the third block. With `tfcal`, the plain view and the held-out site are
calibrated there. `tafcal` does both. `erm` and `fnn` train the bottleneck head, and the others fit `ridge`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import balanced_accuracy_score
from suite import append
from torchvision.transforms.functional import to_tensor

from farfield.core.settings import AugmentSettings, DataSettings, ModelSettings
from farfield.data.layouts import read_dataset
from farfield.functional import amplitude, feature_norm_loss, restyle
from farfield.geometry.augmentation import DRAWS, augment
from farfield.geometry.batches import Batch
from farfield.methods.base import FitContext
from farfield.methods.ridge import Ridge
from farfield.models.architecture import describe
from farfield.models.bank import embed
from farfield.models.frozen import frozen_network
from farfield.nn import Bottleneck
from farfield.study.resolution import packaged_tables

SIDE, STAGE, BATCH, HEAD_STEPS = 168, 1, 10, 200
MODEL = ModelSettings(backbone="facebook/dinov2-small", size=SIDE, frozen=True, pooling="stages")
AUGMENT = AugmentSettings(**packaged_tables("presets")["frozen"]["classification"]["augment"])


class Restyling(torch.nn.Module):
    change = None

    def forward(self, maps):
        return self.change(maps) if self.change else maps


class Encoder:
    def __init__(self):
        architecture = describe(MODEL, dense=False, channels=3, classes=1, head="linear", standardized=False)
        self.network = frozen_network(architecture, "auto", seed=0)
        self.layer = self.network.attach(STAGE, Restyling())

    def __call__(self, images, change=None):
        self.layer.change = change
        return torch.cat([embed(self.network, some, "float32")[0] for some in images.split(BATCH)])

    def with_amplitudes(self, images):
        amplitudes = []
        return self(images, lambda maps: amplitudes.append(amplitude(maps)) or maps), torch.cat(amplitudes)


def mixed(maps):
    delta = torch.distributions.Beta(0.2, 0.2).sample([len(maps)])
    return restyle(maps, torch.arange(len(maps)).roll(1), delta)


def read(path, most):
    """Up to `most` pictures of each site, in random order, with their classes and sites."""
    dataset = read_dataset(path, DataSettings())
    shuffled = [dataset.samples[at] for at in torch.randperm(len(dataset.samples))]
    kept = [each for site in dataset.domains for each in [s for s in shuffled if s.domain == site][:most]]
    kept = [kept[at] for at in torch.randperm(len(kept))]
    pictures = [Image.open(each.images[0]).convert("RGB").resize((SIDE, SIDE), Image.BILINEAR) for each in kept]
    labels = np.unique([each.label for each in kept], return_inverse=True)[1]
    return torch.stack(list(map(to_tensor, pictures))), labels, np.array([each.domain for each in kept])


def ridge(views, labels, sites, weights):
    holder = torch.nn.ModuleDict({"head": torch.nn.Linear(views[0].shape[1], len(weights))})
    labels, sites = np.tile(labels, 2), np.tile(sites, 2)
    context = FitContext(
        holder,
        torch.cat(views).numpy(),
        labels,
        sites,
        weights[labels],
        float,
        samples=np.arange(len(labels)) % len(views[0]),
    )
    Ridge(Ridge.Settings()).fit(context)
    return holder.head


def bottleneck(views, labels, weights, gamma):
    torch.manual_seed(0)
    features, labels = torch.cat(views), torch.from_numpy(labels).repeat(2)
    neck, head = Bottleneck(features.shape[1]), torch.nn.Linear(1000, len(weights))
    both = torch.nn.Sequential(neck, head)
    optimizer = torch.optim.AdamW(both.parameters(), 1e-3, fused=True)
    for batch in torch.randint(len(labels), (HEAD_STEPS, 32)):
        code = neck(features[batch])
        loss = F.cross_entropy(head(code), labels[batch], torch.from_numpy(weights).float())
        optimizer.zero_grad()
        (loss + feature_norm_loss(code, gamma=gamma)).backward()
        optimizer.step()
    return both.eval()


def scores(encode, path, most):
    """Each held-out site, with each method and its balanced accuracy there."""
    torch.manual_seed(0)
    images, labels, sites = read(path, most)
    batch = Batch(images, torch.from_numpy(labels), torch.zeros(len(labels)))
    changed = augment(batch, torch.rand(len(labels), DRAWS), AUGMENT, colour=True).images
    (plain, amplitudes), view = encode.with_amplitudes(images), encode(changed)
    for site in np.unique(sites):
        own = sites != site
        prototype, counts = amplitudes[own].mean(0), np.bincount(labels[own], minlength=labels.max() + 1)
        calibrated = encode(images, lambda maps, prototype=prototype: restyle(maps, prototype=prototype))
        mixed_view, weights = encode(changed[own], mixed), 1 / counts.clip(1)
        inputs = {"ridge": (plain, view[own]), "aaf": (plain, mixed_view), "tfcal": (calibrated, view[own])}
        inputs |= {"tafcal": (calibrated, mixed_view), "erm": inputs["ridge"], "fnn": inputs["ridge"]}
        for method, (first, second) in inputs.items():
            if method in ("erm", "fnn"):
                head = bottleneck([first[own], second], labels[own], weights, gamma=0.05 * (method == "fnn"))
            else:
                head = ridge([first[own], second], labels[own], sites[own], weights)
            yield site, method, balanced_accuracy_score(labels[~own], head(first[~own]).argmax(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=100, help="of each site")
    given, encode = parser.parse_args(), Encoder()
    for path in given.data:
        for site, method, score in scores(encode, path, given.samples):
            print(path.stem, site, method, f"{score:.3f}", flush=True)
            append(given.out, {"data": path.stem, "target": site, "method": method, "value": round(score, 4)})


if __name__ == "__main__":
    main()
