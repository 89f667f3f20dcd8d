"""Single objects: from labels to targets, from outputs to tables, and their scores against other libraries'."""

import numpy as np
import pytest
import tifffile
import torch
from made_up import TINY_UNET, random_for, read_json, read_rows, save, write_masked_pictures
from PIL import Image
from pycocotools import mask as runs
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage
from skimage.measure import regionprops
from test_annotations import FLAT, KINDS, coco, dump, labelme, picture, square

import farfield
from farfield.automl import portfolio
from farfield.core.settings import IGNORED, DataSettings, Settings
from farfield.data.entries import read_data
from farfield.data.layouts import read_dataset
from farfield.formats import objects
from farfield.formats.annotations.base import Predicted
from farfield.formats.objects import Drawn, FoundObjects, LabelledObjects
from farfield.formats.pixel_size import pixel_size
from farfield.formats.rasters import Source
from farfield.functional.depth import packed, unpacked
from farfield.metrics.metric import METRICS
from farfield.metrics.objects import as_columns, tally
from farfield.models.predictor import PredictorOutput
from farfield.pipeline.to_outline import farthest_first
from farfield.tasks import Segmentation
from farfield.tasks.segmentation import separation
from farfield.tasks.segmentation.measurements import measure_objects

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools.mask")
RADIUS = 6.4


def discs(*keys, shape=(48, 64)):
    """A picture and its numbered mask: four rows of three discs, each overlapping the next."""
    random, (rows, columns) = random_for(*keys), np.indices(shape)
    corners = np.array([(11, 9), (11, 39), (35, 9), (35, 39)]) + random.uniform(-2, 2, (4, 2))
    steps = [(random.uniform(-2, 2), 9.5) for _ in corners]
    centres = [
        corner + np.multiply(step, n) - (0, 2) for corner, step in zip(corners, steps, strict=True) for n in range(3)
    ]
    distances = np.array([np.hypot(rows - y, columns - x) for y, x in centres])
    numbered = np.where(distances.min(0) < RADIUS, distances.argmin(0) + 1, 0).astype(np.uint8)
    shade = np.where(numbered, 230 - 15 * distances.min(0), 40) + random.normal(0, 4, shape)
    return np.dstack([shade.astype(np.uint8)] * 3), numbered


def as_rle(pixels):
    coded = runs.encode(np.asfortranarray(pixels, np.uint8))
    return coded | {"counts": coded["counts"].decode()}


def write_discs(root, as_boxes=False):
    for site in "abc":
        images, annotations = [], []
        for number in range(4):
            image, numbered = discs(site, number)
            save(root / site / f"{number}.png", image)
            images.append({"id": number, "file_name": f"{number}.png", "height": 48, "width": 64})
            for coded in (as_rle(numbered == each) for each in range(1, 13)):
                shape = {"bbox": runs.toBbox(coded).tolist()} if as_boxes else {"segmentation": coded}
                annotations.append({"id": len(annotations), "image_id": number, "category_id": 1} | shape)
        categories = [{"id": 1, "name": "disc"}]
        dump(root / site / "annotations.json", {"images": images, "annotations": annotations, "categories": categories})
    return root


def task_and_entries(root, **settings):
    chosen = Settings(data=DataSettings(**settings))
    dataset = read_dataset(root, chosen.data)
    entries = read_data(root, dataset, chosen.data, 16).entries
    task = Segmentation.from_sources(entries, dataset, chosen)
    return task, sorted(task.geometry.prepare(entries), key=lambda each: each.sample.name)


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    data = write_discs(tmp_path_factory.mktemp("discs"))
    options = TINY_UNET | {"steps": 120, "size": 32}
    return data, farfield.train(data, out=tmp_path_factory.mktemp("counter"), target="c", **options)


def test_twelve_touching_discs_are_counted_as_twelve(counter, tmp_path):
    data, model = counter
    farfield.predict(model, data / "c", out=tmp_path, format="coco", settings={"data.pixel_size": "0.5um"})
    assert [row["objects"] for row in read_rows(tmp_path / "measurements.csv")] == ["12"] * 4
    rows = read_rows(tmp_path / "objects.csv")
    assert len(rows) == len(read_json(tmp_path / "annotations/instances_predicted.json")["annotations"]) == 48
    assert float(rows[0]["mm2"]) == pytest.approx(int(rows[0]["pixels"]) * 0.0005**2)

    loaded = farfield.load(model)
    (prediction,) = loaded.predict(data / "c/0.png")
    assert np.unique(prediction.mask).tolist() == [0, 1] and ndimage.label(prediction.mask)[1] <= 4
    assert prediction.numbered.max() == len(prediction.objects) == 12
    assert loaded.module(torch.rand(1, 3, 32, 32)).sum(1).detach().numpy() == pytest.approx(1, abs=1e-5)


def test_objects_lead_the_scores_only_where_the_labels_hold_them(counter, tmp_path):
    data, model = counter
    scores = farfield.evaluate(model, data, target="c", out=tmp_path / "objects")
    assert scores["estimate"]["metric"] == "object_f1" and scores["reference_objects/disc"] == 12
    assert 0.8 < scores["estimate"]["low"] < scores["object_f1"] and scores["count_error"] == 0
    farfield.predict(model, data / "c", out=tmp_path / "masks")  # the same masks, whose objects have merged
    rival = farfield.evaluate(model, data, target="c", against=tmp_path / "masks")
    assert rival["difference"]["value"] > 0.8 and any("count as one" in each for each in rival["cautions"])
    assert "Objects found and counted" in (tmp_path / "objects/report.html").read_text("utf-8")

    for number in range(3):
        image, numbered = discs("merged", number)
        save(tmp_path / f"merged/images/{number}.png", image)
        save(tmp_path / f"merged/masks/{number}.png", numbered.clip(0, 1))
    scores = farfield.evaluate(model, tmp_path / "merged", out=tmp_path / "regions")
    assert scores["estimate"]["metric"] == "dice" and "object_f1" not in scores
    page = (tmp_path / "regions/report.html").read_text("utf-8")
    assert farfield.adapt(model, tmp_path / "merged", out=tmp_path / "adapted", minutes=0.005)["metric"] == "dice"
    assert "Regions in the reference" in page and "Counted right" not in page


def test_another_tools_numbered_masks_keep_their_objects_apart(counter, tmp_path):
    data, model = counter
    for number in range(4):
        numbered = discs("c", number)[1]
        save(tmp_path / f"numbers/{number}_cp_masks.png", np.where(numbered == 12, 11, numbered))
        save(tmp_path / f"classes/{number}.png", np.where(numbered, 1 + numbered % 2, 0).astype(np.uint8))
    scores = farfield.evaluate(tmp_path / "numbers", data, target="c", out=tmp_path / "page")
    assert scores["estimate"]["metric"] == "object_f1" and not scores["cautions"]
    assert scores["objects/disc"] == 11 and scores["count_error"] == pytest.approx(1 / 12) and scores["dice"] == 1
    farfield.evaluate(model, data, target="c", against=tmp_path / "numbers", out=tmp_path / "both")
    assert "-8.3 points" in (tmp_path / "both/report.html").read_text("utf-8")
    with pytest.raises(farfield.InputError, match="values that are no class"):
        farfield.evaluate(tmp_path / "classes", data, target="c")


def test_the_verdict_names_a_class_that_the_one_score_hides(tmp_path):
    picture(tmp_path / "a.png")
    shapes = [{"points": square(4 * n, 2, 2), "label": "cell" if n else "tiny"} for n in range(11)]
    dump(tmp_path / "a.json", labelme(*shapes))
    task, (entry,) = task_and_entries(tmp_path)
    true = task.reference(entry)[0]
    for mask, said in ((true, False), (true % 2, True)):
        values = torch.from_numpy(np.stack([mask == each for each in range(3)])).float()
        outcome = task.judge(entry, [PredictorOutput(values, torch.zeros(0), torch.zeros(0))], slice(None), True)
        assert ("under half of tiny (0 of 1)." in task.calibrator.remarks([outcome])[-1]) == said


def test_numbered_masks_give_the_targets_of_the_same_outlines(tmp_path):
    for number in range(4):
        image, numbered = discs("a", number)
        save(tmp_path / f"numbered/images/{number}.png", image)
        save(tmp_path / f"numbered/masks/{number}.png", numbered)
    task, ours = task_and_entries(tmp_path / "numbered", instances=True)
    other, theirs = task_and_entries(write_discs(tmp_path / "coco") / "a")
    assert task.preprocessing.objects == other.preprocessing.objects is not None
    for one, two in zip(ours, theirs, strict=True):
        assert np.array_equal(one.read("depth"), two.read("depth")) and two.info.census.touching == 12
    assert task_and_entries(tmp_path / "coco/a", instances=False)[0].preprocessing.objects is None


def test_a_mask_with_hundreds_of_numbers_keeps_them_all(tmp_path):
    numbered = np.pad(np.kron(np.arange(1, 401).reshape(20, 20), np.ones((4, 4))), 9).astype(np.uint16)
    picture(tmp_path / "images/a.png", numbered.shape)
    save(tmp_path / "masks/a.png", numbered)
    (entry,) = task_and_entries(tmp_path)[1]
    assert entry.objects().sizes.tolist() == [16] * 400


def test_a_group_is_one_object_and_a_few_outlines_apart_are_regions(tmp_path):
    picture(tmp_path / "a.png")
    parts = [{"points": square(left, 5, 6), "group_id": group} for left, group in ((2, 1), (14, 1), (30, None))]
    dump(tmp_path / "a.json", labelme(*parts))
    task, (entry,) = task_and_entries(tmp_path)
    assert entry.objects().sizes.tolist() == [98, 49] and task.preprocessing.objects is None


BOX_FILES = {
    "coco": {"c.json": coco([{"bbox": [10, 8, 30, 20]}])},
    "yolo": {"data.yaml": "names: [cell]", "labels/a.txt": "0 .5 .45 .6 .5"},
    "labelme": {"images/a.json": labelme({"shape_type": "rectangle", "points": [[40, 28], [10, 8]]})},
}


@pytest.mark.parametrize("kind", BOX_FILES)
def test_a_box_is_learned_as_its_ellipse(kind, tmp_path):
    picture(tmp_path / "images/a.png")
    for name, content in BOX_FILES[kind].items():
        dump(tmp_path / name, content)
    task, (entry,) = task_and_entries(tmp_path)
    (region,) = regionprops(task.reference(entry)[0])
    assert region.bbox == (8, 10, 28, 40) and region.area == pytest.approx(np.pi * 15 * 10, rel=0.02)
    assert entry.objects().boxes.tolist() == [pytest.approx([10, 8, 40, 28])] and task.preprocessing.objects.boxes


@pytest.mark.parametrize(("kind", "boxes"), [*((kind, False) for kind in FLAT), *((kind, True) for kind in BOX_FILES)])
def test_written_objects_read_back_one_by_one(kind, boxes, tmp_path):
    image, numbered = discs("written")
    found, place = FoundObjects(numbered, np.ones(12, int), np.ones(12)), KINDS[kind].place(type(tmp_path)("a.png"))
    predicted = Predicted(save(tmp_path / place, image), place, numbered.clip(0, 1), found, boxes)
    for file, content in KINDS[kind].write([predicted], ["background", "disc"]):
        dump(tmp_path / file, content.decode())
    labelled = task_and_entries(tmp_path)[1][0].objects()
    assert tally(found, labelled, np.ones(12, int), 2)[:, 1].tolist() == [12, 12, 12]
    if boxes:
        assert sorted(labelled.boxes.round(2).tolist()) == sorted(found.boxes.tolist())


def test_a_model_of_boxes_answers_with_boxes_and_marks_its_areas(tmp_path):
    data = write_discs(tmp_path / "data", as_boxes=True)
    model = farfield.train(data, out=tmp_path / "run", target="c", **TINY_UNET | {"steps": 50, "size": 32})
    farfield.predict(model, data / "c/0.png", out=tmp_path / "out", format="yolo")
    lines, rows = (
        (tmp_path / "out/labels/train/0.txt").read_text().splitlines(),
        read_rows(tmp_path / "out/objects.csv"),
    )
    assert len(lines) == len(rows) > 0 and {len(line.split()) for line in lines} == {5}
    assert {row["area"] for row in rows + read_rows(tmp_path / "out/measurements.csv")} == {"estimate"}
    farfield.evaluate(model, data, target="c", out=tmp_path / "page")
    assert "Outlines and areas are estimates" in (tmp_path / "page/report.html").read_text("utf-8")


def scattered(random, count, shape=(60, 70)):
    rows, columns = np.indices(shape)
    return [np.hypot(rows - y, columns - x) < r for y, x, r in random.uniform((0, 0, 5), (*shape, 11), (count, 3))]


@pytest.mark.parametrize("kind", ["segm", "bbox"])
@pytest.mark.parametrize("seed", range(6))
def test_matching_agrees_with_pycocotools(kind, seed):
    random = random_for(seed)
    true, classes, crowds = scattered(random, 16), random.integers(1, 3, 16), np.arange(16) < 2
    painted, guessed = np.zeros((60, 70), int), np.where(random.random(16) < 0.85, classes, 3 - classes)
    for number, pixels in enumerate(true, 1):
        painted[np.roll(pixels, random.integers(-3, 4, 2), (0, 1))] = number
    present = np.unique(painted)[1:]
    found = FoundObjects(np.searchsorted([0, *present], painted), guessed[present - 1], random.random(len(present)))

    def as_coco(masks, classes, **columns):
        library, rows = COCO(), []
        for n, coded in enumerate(map(as_rle, masks)):
            row = {"id": n + 1, "image_id": 1, "category_id": int(classes[n]), "segmentation": coded}
            row |= {"area": int(runs.area(coded)), "bbox": runs.toBbox(coded).tolist()}
            rows.append(row | {name: column[n].item() for name, column in columns.items()})
        images = [{"id": 1, "height": 60, "width": 70}]
        library.dataset = {"images": images, "annotations": rows, "categories": [{"id": 1}, {"id": 2}]}
        library.createIndex()
        return library

    theirs = as_coco(true, classes, iscrowd=crowds)
    masks = [found.numbered == number + 1 for number in range(len(present))]
    oracle = COCOeval(theirs, as_coco(masks, found.classes, score=found.confidences), kind)
    oracle.params.iouThrs, oracle.params.areaRng = np.array([0.5 + 1e-9]), [[0, 1e9]]
    oracle.evaluate()
    expected = [
        [((e["dtMatches"] > 0) & ~e["dtIgnore"]).sum(), (~e["dtIgnore"]).sum(), (e["gtIgnore"] == 0).sum()]
        for e in oracle.evalImgs
    ]
    boxes = [
        np.r_[b[:2], np.add(b[:2], b[2:])] if kind == "bbox" else None
        for b in (e["bbox"] for e in theirs.anns.values())
    ]
    drawn = [
        Drawn(1, (np.s_[0:60, 0:70], each), box, crowd) for each, box, crowd in zip(true, boxes, crowds, strict=True)
    ]
    counts = tally(found, LabelledObjects.of(drawn, 70), classes, 3)
    assert counts.T[1:].tolist() == expected and 0 < counts[0].sum() < counts[2].sum()


def test_the_scores_by_hand_and_their_intervals_in_a_simulation():
    arrays = as_columns(*np.array([[3, 0], [4, 2], [1, 2], [5, 0]]))
    assert (METRICS["object_f1"].score(*arrays), METRICS["count_error"].score(*arrays)) == (6 / 11, 3 / 5)
    covered = []
    for seed in range(60):  # pictures differ in how hard they are, with a mean of 0.7
        random = random_for("coverage", seed)
        true = random.integers(5, 40, 30)
        arrays = as_columns(random.binomial(true, random.beta(7, 3, 30)), true, 0 * true, true)
        low, high = METRICS["object_f1"].interval(*arrays, np.arange(30))
        covered.append(low <= 0.7 <= high)
    assert np.mean(covered) >= 0.85


@pytest.mark.parametrize("shape", [(50, 60), (12, 20, 16)])
def test_measurements_agree_with_regionprops(shape):
    random, spacing = random_for(shape), (0.5, 0.2, 1.5)[: len(shape)]
    found = FoundObjects.regions_of((ndimage.gaussian_filter(random.normal(size=shape), 1.5) > 0.1) * 1)
    image = random.integers(0, 255, (*shape, 3), np.uint8)
    rows, flip = measure_objects(found, ["", "a"], image, spacing), -1 if len(shape) == 2 else 1
    plain, real = regionprops(found.numbered, image), regionprops(found.numbered, spacing=spacing)
    assert len(rows) == len(plain) > 2
    for row, region, scaled in zip(rows, plain, real, strict=True):
        low, high = np.reshape(region.bbox, (2, -1))[:, ::flip]
        expected = dict(zip("xyz", region.centroid[::flip], strict=False))
        expected |= {"left": low[0], "top": low[1], "right": high[0], "bottom": high[1], "pixels": region.area}
        expected |= {"length": region.axis_major_length, "length_mm": scaled.axis_major_length}
        expected |= {"intensity": region.intensity_mean.mean()}
        if len(shape) == 2:
            expected |= {"width": region.axis_minor_length, "width_mm": scaled.axis_minor_length, "mm2": scaled.area}
        assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_a_scans_regions_are_placed_on_its_own_axes(scans, scan_segmenter):
    (prediction,) = farfield.load(scan_segmenter).predict(scans / "training/Utrecht/0")
    row = max(prediction.objects, key=lambda row: row["pixels"])
    places = np.argwhere(prediction.numbered == prediction.objects.index(row) + 1)
    assert [row[axis] for axis in "xyz"] == pytest.approx(places.mean(0), abs=1e-3)
    assert row["ml"] == pytest.approx(len(places) * 0.003) and prediction.mask[*places.T].all()


def test_separating_in_bands_joins_objects_across_the_seams(monkeypatch):
    numbered = np.concatenate([discs(n)[1] + np.where(discs(n)[1], 12 * n, 0) for n in range(4)])
    numbered[:, 62:] = 99  # one object that runs through every band
    mask, depth = numbered.clip(0, 1), objects.depths(numbered)
    whole = separation.separated(mask, depth)
    monkeypatch.setattr(separation, "MARGIN", 8)
    monkeypatch.setattr(separation, "PIXELS_AT_ONCE", 19 * 64)
    for found in (whole, separation.separated(mask, depth)):
        drawn = LabelledObjects.of(objects.by_value(numbered, [*range(1, 49), 99]), 64)
        assert tally(found, drawn, np.ones(49, int), 2)[:, 1].tolist() == [49] * 3
    assert len(separation.separated(0 * mask, depth).classes) == 0


def test_a_ripple_splits_no_wide_object_and_a_patch_of_another_class_on_it_is_none():
    rows, columns = np.indices((150, 214))
    numbered = np.pad(discs()[1], ((0, 102), (150, 0))) + 13 * (np.hypot(rows - 75, columns - 75) < 70)
    mask = (numbered > 0) + (numbered == 13) * 1
    ripple = 10 * np.sin(rows / 2) * np.sin(columns / 2) * (mask == 2)
    depth = (objects.depths(numbered).clip(0, 70) + ripple).clip(0).astype(np.uint8)
    mask[40:45, 73:78] = 3
    assert np.bincount(separation.separated(mask, depth).classes).tolist() == [0, 12, 1]


def test_a_decoder_learns_a_small_class_that_few_pictures_show(tmp_path):
    for number in range(12):
        image, numbered = discs(number, shape=(64, 64))
        mask = numbered.clip(0, 1)
        if number % 3 == 0:
            place = np.s_[52:57, 8 + 4 * number : 13 + 4 * number]
            image[place], mask[place] = (250, 40, 250), 2
        for folder, pixels in (("images", image), ("masks", mask)):
            save(tmp_path / f"data/{'ab'[number > 8]}/{folder}/{number}.png", pixels)
    options = {"preset": "frozen", "method": "decoder", "backbone": "tiny", "weights": "none", "size": 64}
    settings = {"decoder.steps": 60, "train.views": 0}
    model = farfield.train(
        tmp_path / "data", out=tmp_path / "run", target="b", device="cpu", settings=settings, **options
    )
    (prediction,) = farfield.load(model).predict(tmp_path / "data/b/images/9.png")
    assert (prediction.mask[52:57, 44:49] == 2).mean() > 0.5 and (prediction.mask == 2).sum() < 75


def test_a_label_keeps_its_class_and_its_depth():
    labels = packed(torch.tensor([0, IGNORED, 3, 200, 2]).short(), torch.tensor([0, 7, 100, 1, 0]).short())
    classes, depths, known = unpacked(labels)
    assert classes.tolist() == [0, IGNORED, 3, 200, 2] and known.tolist() == [1, 0, 1, 1, 0]
    assert depths.tolist() == pytest.approx([0, 0, 1, 0.01, 0])


def test_a_microscopes_pixel_size_is_read_and_a_printers_is_not(tmp_path):
    grey = np.zeros((8, 8), np.uint8)
    tifffile.imwrite(tmp_path / "j.tif", grey, imagej=True, resolution=(4, 2), metadata={"unit": r"\u00B5m"})
    sizes = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.5, "PhysicalSizeYUnit": "µm"}
    tifffile.imwrite(tmp_path / "o.ome.tif", grey, metadata=sizes)
    Image.fromarray(grey).save(tmp_path / "p.tif", dpi=(300, 300))
    for name in ("j.tif", "o.ome.tif"):
        assert pixel_size(Source(tmp_path / name)) == pytest.approx((0.0005, 0.00025))
    assert pixel_size(Source(tmp_path / "p.tif")) is None
    save(tmp_path / "data/a/masks/j.png", np.eye(8, dtype=np.uint8))
    (tmp_path / "data/a/images").mkdir()
    (tmp_path / "j.tif").rename(tmp_path / "data/a/images/j.tif")
    (site,) = farfield.inspect(tmp_path / "data")["measures"].values()
    assert site["spacing"]["median"] == pytest.approx([0.00025, 0.0005])


def test_pictures_that_are_not_outlined_yet_are_counted_and_left_out(tmp_path):
    data = write_masked_pictures(tmp_path, domains="ab")
    for number in (1, 2):
        (data / f"a/masks/{number}.png").unlink()
    dataset = read_dataset(data, DataSettings())
    assert not dataset.problems and len(dataset.samples) == 6 and len(dataset.unlabelled) == 2
    assert any(notice.startswith("2 samples have no") for notice in dataset.notices)


def test_the_unlike_and_the_doubted_are_outlined_first_and_twins_last():
    features, known = np.array([[0.1, 0], [5, 0], [5, 0.1], [0, 4]]), np.zeros((1, 2))
    assert farthest_first(features, known, np.array([0.1, 0.1, 0.09, 0.1]))[:2] == [1, 3]
    assert farthest_first(features, known, np.array([0.1, 0.1, 0.09, 0.4]))[:2] == [3, 1]


@pytest.mark.slow
def test_auto_counts_objects_and_says_what_to_outline_next_and_adapt_goes_on(tmp_path, monkeypatch):
    data = write_discs(tmp_path / "data")
    for site in "ac":
        save(data / site / "new.png", discs(site, "new")[0])
    light = {"task": "segmentation", "method": "decoder", "steps": (40, 40), "fold_steps": 4}
    listed = [portfolio.Candidate(name="x", about="", settings={"model.backbone": "tiny", "train.views": 0}, **light)]
    monkeypatch.setattr(portfolio, "all_candidates", lambda: listed)
    found = farfield.auto(data, out=tmp_path / "run", target="c", device="cpu", settings={"model.size": 48})
    assert found.metric == "object_f1" and "Its counts are off by" in " ".join(str(found).split())
    assert read_rows(tmp_path / "run/to-outline.csv") == [{"path": str(data / "a/new.png"), "domain": "a"}]

    checked = farfield.check(found.model, data / "c")
    adapted = farfield.adapt(found.model, data / "c", out=tmp_path / "adapted", minutes=0.02)
    assert all("object F1" in " ".join(each["verdict"]) for each in (checked, adapted))
