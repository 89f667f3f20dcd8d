"""The script that wrote `v3/` with release 0.3.0. The tests take its data and its calls, and never run it again.

HF_HUB_OFFLINE=1 HF_HOME=EMPTY-FOLDER PYTHONPATH=RELEASE/src:tests python tests/stored/make_v3.py
"""

import csv
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from made_up import TINY, TINY_UNET, pixels, random_for, save, save_scan, with_settings, write_masked_pictures
from safetensors.torch import load_file, save_file
from stored import make_v1
from stored.make_v1 import LAST

import farfield

V3 = Path(__file__).parent.absolute() / "v3"
KEPT_NUMBERS = 128  # of each layer
KINDS = ("red", "green", "blue")
ASKED = 24  # rows of to-label.csv that are filled in, of 48
NETWORK = with_settings(TINY | {"steps": 10, "target": "c"}, LAST)
UNET = with_settings(TINY_UNET | {"steps": 10, "target": "c"}, LAST)
STOPPED = "masked", UNET | {"steps": 20, "method": "erm"}
STAGES = {"model.pooling": "stages", "model.resolution": 0.75, "train.views": 1}
OBJECT = STAGES | {"model.backbone": "tiny", "model.crop": "object", "model.resolution": 1}
DECODER = {"decoder.steps": 40, "train.views": 1}
PLANNED = LAST | {"model.backbone": "unet", "model.widths": [4, 8], "train.batch_size": 2}
AUTO = {"auto-classifier": "spots", "auto-regression": "values.csv", "auto-segmenter": "masked"}
ADAPTED = {  # the parent, the new site, and the method
    "adapted-without-labels": ("auto-classifier", "new-site", "centre"),
    "adapted-with-labels": ("auto-classifier", "check/to-label.csv", "head"),
    "adapted-regression": ("regression", "new-values.csv", "correct"),
}
HELD_OUT = {"masked": "masked/c/images", "scans.csv": "scans/c"}  # otherwise spots/c


def frozen(root, method, settings):
    options = {"preset": "frozen", "size": 32, "target": "c", "device": "cpu", "method": method}
    return options | {"settings": LAST | {"model.backbone": str(root / "backbone")} | settings}


def calls(root):
    """For each model that is kept, its data and the arguments of `train`."""
    finding = {"data.val_share": 0.3, "train.sensitivity": 0.5}
    return {
        "classifier": ("spots", NETWORK | {"method": "tafcal", "steps": 30}),
        "multilabel": ("labels.csv", frozen(root, "ridge", STAGES | finding)),
        "regression": ("values.csv", frozen(root, "ridge", STAGES | {"data.val_share": 0.3})),
        "scan-classifier": ("scans.csv", frozen(root, "linear", finding | {"model.slices": 3})),
        "segmenter": ("masked", UNET | {"method": "erm", "steps": 40}),
        "decoder": ("masked", frozen(root, "decoder", DECODER)),
    }


def short_runs(root):
    """For each run of which only the weights are kept, its data and the arguments of `train`.

    They are short because the rounding of another processor grows with every step.
    """
    sgd = with_settings(NETWORK, {"optimizer.name": "sgd"})  # Adam would blow up the rounding of these two methods
    return {
        "erm": ("spots", NETWORK | {"method": "erm"}),
        "tafcal": ("spots", sgd | {"method": "tafcal"}),
        "cfnn": ("spots", sgd | {"method": "cfnn"}),
        "erm-labels": ("labels.csv", NETWORK | {"method": "erm"}),
        "erm-values": ("values.csv", NETWORK | {"method": "erm"}),
        "erm-frozen": ("spots", frozen(root, "erm", {"train.steps": 10, "train.batch_size": 8})),
        "ridge": ("spots", frozen(root, "ridge", STAGES)),
        "ridge-object": ("spots", frozen(root, "ridge", OBJECT)),
        "ridge-labels": ("labels.csv", frozen(root, "ridge", STAGES)),
        "ridge-values": ("values.csv", frozen(root, "ridge", STAGES)),
        "linear": ("spots", frozen(root, "linear", {"train.views": 1})),
        "decoder": ("masked", frozen(root, "decoder", DECODER | {"decoder.steps": 6})),
        "unet": ("masked", UNET | {"method": "erm"}),
        "planned": ("masked", {"preset": "planned", "steps": 4, "target": "c", "device": "cpu", "settings": PLANNED}),
    }


@mock.patch("torch.cpu._is_avx512_bf16_supported", lambda: False)
def train_briefly(root, name, out):
    """One of `short_runs`, as on a processor without bfloat16. One that has it computes the augmented views in it."""
    data, options = short_runs(root)[name]
    return farfield.train(root / data, out=out, **options)


TRAINED = {name: data for name, (data, _) in calls(V3).items()}
MODELS = TRAINED | AUTO | {name: (TRAINED | AUTO)[parent] for name, (parent, _, _) in ADAPTED.items()}


def spot(site, kind, number):
    """A patch whose colour tells the class, on the site's grey. Also returns its labels and its width."""
    random, width = random_for("spot", site, kind, number), 12 + number % 4 * 3
    image = random.normal(random_for(site).uniform(150, 210), 3, (32, 32, 3))
    top, left = random.integers(2, 30 - width, 2)
    colour = np.roll([1.3, 0.4, 0.4], kind)
    image[top : top + width, left : left + width] = pixels(site, kind, number, width) * colour
    return image.clip(0, 255).astype(np.uint8), ";".join(["large"] * (width > 16) + ["red"] * (kind == 0)), width


def write_rows(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def draw_data(root):
    write_masked_pictures(root / "masked")
    labels, values, scans, new = [], [], [], []
    for site in "abc":
        for number in range(8):
            for kind, name in enumerate(KINDS):
                image, found, width = spot(site, kind, number)
                save(root / (path := f"spots/{site}/{name}/{number}.png"), image)
                labels.append((path, site, found))
                values.append((path, site, width))
            volume = np.zeros((16, 16, 4), np.float32)
            volume[2:-2, 2:-2] = random_for(site, number).normal(100, 6, (12, 12, 4))
            volume[5:10, 6:11, number // 2] += 90 * (number % 2)
            save_scan(root / (path := f"scans/{site}/{number}.nii"), volume)
            scans.append((path, site, ("healthy", "ill")[number % 2]))
    for number in range(8, 24):  # other pictures of site c than those that are scored
        for kind, name in enumerate(KINDS):
            image, _, width = spot("c", kind, number)
            save(root / (path := f"new-site/{name}-{number}.png"), image)
            new.append((path, width + 2))
    write_rows(root / "labels.csv", [("path", "domain", "label"), *labels])
    write_rows(root / "values.csv", [("path", "domain", "value"), *values])
    write_rows(root / "scans.csv", [("path", "domain", "label"), *scans])
    write_rows(root / "new-values.csv", [("path", "value"), *new[:12]])


def write_backbone(folder):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes, mlp_ratio=1)).save_pretrained(folder)


def answers(model, root, data):
    """The numbers that a model gives for each held-out file, and what it decides from them."""
    predictions = farfield.load(model, device="cpu").predict(root / HELD_OUT.get(data, "spots/c"))
    if data == "masked":
        return np.concatenate([each.mask for each in predictions]), []
    if data == "values.csv":
        return np.array([(each.value, each.low, each.high) for each in predictions]), []
    names = ("label", "labels", "review", "flagged")
    decided = [" ".join(str(getattr(each, name)) for name in names if hasattr(each, name)) for each in predictions]
    return np.array([list(each.probabilities.values()) for each in predictions]), decided


def studies(root, out):
    """Run a benchmark with a search, one under a protocol, and a recipe.

    Returns the last two models' folders by name. The search's MixStyle rounds too differently on each processor.
    """
    options = {key: value for key, value in NETWORK.items() if key != "target"} | {"targets": "c", "steps": 4}
    farfield.benchmark(root / "spots", out=out / "search", methods="mixstyle", search=2, **options)
    farfield.benchmark(root / "spots", out=out / "protocol", methods="erm", protocol="domainbed", **options)
    small = {"preset": None, "backbone": "tiny", "size": 32, "seeds": 1, "methods": "tafcal"}
    farfield.reproduce("tafcal-pacs-resnet18", data=root / "spots", out=out / "recipe", **options | small)
    return {name: next((out / name).glob("runs/*/c/seed0/model")) for name in ("protocol", "recipe")}


def settings_of_runs(out):
    """The settings with which each run under this folder was trained."""
    files = sorted(out.rglob("run.json"))
    values = (json.loads(file.read_bytes())["provenance"]["settings"]["values"] for file in files)
    return {file.parent.relative_to(out).as_posix(): each for file, each in zip(files, values, strict=True)}


def adapt(root, name):
    parent, site, method = ADAPTED[name]
    return farfield.adapt(root / parent / "model", root / site, out=root / name, method=method, device="cpu")


def auto(root, name, minutes):
    settings = {"model.size": 32, "train.precision": "float32"}
    return farfield.auto(
        root / AUTO[name], out=root / name, target="c", minutes=minutes, settings=settings, device="cpu"
    )


def check(root):
    return farfield.check(root / "auto-classifier/model", root / "new-site", out=root / "check", device="cpu")


def fill_in_half(manifest):
    with manifest.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    for row in rows[:ASKED]:
        row[-1] = Path(row[0]).name.split("-")[0]
    write_rows(manifest, [header, *rows])


def keep_weights(model, name):
    """The first numbers of each layer."""
    state = load_file(model / "model.safetensors")
    kept = {
        key: each.flatten()[:KEPT_NUMBERS].clone() for key, each in state.items() if key.endswith(("weight", "bias"))
    }
    (V3 / "reached").mkdir(exist_ok=True, parents=True)
    save_file(kept, V3 / "reached" / f"{name}.safetensors")


def run_auto(root):
    """Stand-ins take the place of the pretrained backbones, and the heads are always joined."""
    from farfield.automl.portfolio import Candidate

    own, head = {"model.backbone": str(root / "backbone")}, {"about": "a linear head", "method": "ridge", "joins": True}
    candidates = [
        Candidate(name="stages", settings=STAGES | own, **head),
        Candidate(name="object", settings=OBJECT, **head),
        Candidate(name="decoder", about="a decoder", task="segmentation", method="decoder", settings=DECODER | own),
    ]
    with (
        mock.patch("farfield.automl.portfolio.all_candidates", lambda: candidates),
        mock.patch("farfield.automl.table.LeftOutTable.choose", lambda self, sites: tuple(self.columns)),
    ):
        for name in AUTO:
            print(auto(root, name, minutes=10))


def list_pages_again():
    """Hiding the machine's paths changes the pages, which would then count as edited by a person."""
    from farfield.storage.files import write_output

    for page in V3.rglob("report.html"):
        write_output(page, page.read_bytes())


@mock.patch("farfield.display.pictures.SIDE", 32)  # at their own size, overlays would fill half of the folder
def main(root):
    os.environ["FARFIELD_CACHE"] = str(root / "cache")
    torch.set_num_threads(1)
    draw_data(root)
    write_backbone(root / "backbone")
    for name, (data, options) in calls(root).items():
        farfield.train(root / data, out=root / name, **options)
    run_auto(root)
    check(root)
    fill_in_half(root / "check/to-label.csv")
    for name in ADAPTED:
        assert adapt(root, name)["method"], "the parent was kept"
    for name in short_runs(root):
        keep_weights(train_briefly(root, name, root / "short" / name), name)
    for name, model in studies(root, root / "studies").items():
        keep_weights(model, name)
    make_v1.stop_and_resume(root, V3, "stopped-masks", *STOPPED, KEPT_NUMBERS)
    for name in (*MODELS, "backbone", "check", "studies/search"):
        shutil.copytree(root / name, V3 / Path(name).name)
    expected, predicted = {"settings": settings_of_runs(root / "studies")}, {}
    for name, data in MODELS.items():
        predicted[name], decided = answers(root / name / "model", root, data)
        scores = farfield.evaluate(root / name / "model", root / data, target="c", device="cpu")
        kept = {key: scores[key] for key in ("n", "accuracy", "auc", "mae", "dice") if key in scores}
        expected[name] = {"scores": kept, "decided": decided}
    (V3 / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    np.savez_compressed(V3 / "predicted.npz", **predicted)
    make_v1.hide_the_machine(root, V3)
    list_pages_again()


if __name__ == "__main__":
    assert farfield.__version__ == "0.3.0" and not V3.exists(), "These samples are written once, by that release."
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder).resolve())
