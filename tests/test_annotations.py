"""Labelling tools' files, read and written, against their own libraries and the shapes that were drawn."""

import base64
import importlib.util
import io
import json
import re
import shutil
import sys

import numpy as np
import pydicom
import pytest
import yaml
from made_up import TINY_UNET, random_for, read_json, read_rows, save, write_masked_pictures
from PIL import Image, ImageDraw
from pycocotools import mask as runs
from pycocotools.coco import COCO
from scipy import ndimage
from test_formats import AXES, MASK, ORIGIN, SPACING, ct, item, save_dicom, save_frames, save_series
from test_formats import save as save_itk

import farfield
from farfield.adaptation.samples import usable_samples
from farfield.core.settings import IGNORED, DataSettings
from farfield.data.decoder import Decoding, decode
from farfield.data.entries import read_data
from farfield.data.layouts import read_dataset
from farfield.data.preprocessing import Preprocessing
from farfield.formats.annotations import FORMATS
from farfield.formats.annotations.base import Predicted
from farfield.formats.objects import FoundObjects
from farfield.tasks.segmentation.measurements import measure, measure_objects

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools.mask")
KINDS = {each.name: each for each in FORMATS}
FLAT = ["coco", "labelme", "yolo", "geojson"]
SIZE = (40, 50)
TRIANGLE = [[5.2, 4.1], [30.7, 9.3], [12.4, 33.6]]


def picture(path, size=SIZE):
    return save(path, random_for(path.parts[-3:]).integers(0, 255, size, np.uint8))


def dump(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def square(left, top, side):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side]]


def coco(annotations, names=("a.png",), categories=((3, "cell"), (90, "core"))):
    return {
        "images": [{"id": 7 * n, "file_name": name, "height": 40, "width": 50} for n, name in enumerate(names)],
        "annotations": [{"id": 11 + n, "image_id": 0, "category_id": 3} | each for n, each in enumerate(annotations)],
        "categories": [{"id": number, "name": name} for number, name in categories],
    }


def labelme(*shapes):
    shapes = [{"label": "cell", "points": TRIANGLE} | each for each in shapes]
    return {"shapes": shapes, "imagePath": "a.png", "imageHeight": 40, "imageWidth": 50}


def feature(*rings, kind="Polygon", **properties):
    return {"type": "Feature", "geometry": {"type": kind, "coordinates": list(rings)}, "properties": properties}


def named(root, **settings):
    """Each sample's pixels as the names of their classes."""
    chosen = DataSettings(**settings)
    dataset = read_dataset(root, chosen)
    entries = read_data(root, dataset, chosen, 16).entries
    rule = Preprocessing.from_sources(entries, dataset, chosen, 16)
    names = np.array([*rule.masks.names, "?"])
    classes = {
        e.sample.name: rule.masks.classes_of(e.info.mask_values)[e.read("mask")[0]] for e in rule.prepare(entries)
    }
    return {name: names[np.where(each == IGNORED, -1, each)] for name, each in classes.items()}


def write(kind, folder, masks, names=("background", "cell", "core")):
    places = [KINDS[kind].place(type(folder)(f"{number}.png")) for number in range(len(masks))]
    items = [Predicted(picture(folder / at, mask.shape), at, mask) for at, mask in zip(places, masks, strict=True)]
    for file, content in KINDS[kind].write(items, names):
        dump(folder / file, content.decode())
    return [place.as_posix() for place in places]


def patchy(seed, blur):
    """From single pixels to large areas, with holes, islands in holes, and contact with the border."""
    field = ndimage.gaussian_filter(random_for(seed).normal(size=(70, 90)), blur)
    return np.digitize(field, np.quantile(field, [0.45, 0.8]))


def dice(one, other):
    return 2 * (one & other).sum() / (one.sum() + other.sum())


@pytest.mark.parametrize("kind", FLAT)
def test_a_written_mask_reads_back(kind, tmp_path):
    masks = [*(patchy(seed, blur) for seed, blur in enumerate((0.5, 1.5, 4, 12))), np.zeros((9, 9), int)]
    names = ("background", "no", "Zellkern: 1 ä")
    files, found = write(kind, tmp_path, masks, names), named(tmp_path)
    assert (found[files[-1]] == "background").all()
    for file, mask in zip(files[:-1], masks, strict=False):
        for index in (1, 2):
            assert dice(found[file] == names[index], mask == index) >= (1 if kind in ("coco", "geojson") else 0.98)


def test_a_large_outline_has_few_enough_points_to_correct(tmp_path):
    write("labelme", tmp_path, [(np.hypot(*(np.indices((300, 300)) - 150)) < 120).astype(int)])
    (shape,) = read_json(tmp_path / "0.json")["shapes"]
    assert len(shape["points"]) < 70


def test_pycocotools_reads_what_is_written(tmp_path):
    write("coco", tmp_path, [mask := patchy(0, 3)])
    library = COCO(tmp_path / "annotations/instances_predicted.json")
    for each in library.anns.values():
        coded = library.annToRLE(each)
        assert (each["area"], each["bbox"]) == (runs.area(coded), runs.toBbox(coded).tolist())
    assert (sum(each["category_id"] * library.annToMask(each) for each in library.anns.values()) == mask).all()


def test_an_object_is_one_polygon_in_the_layout_that_other_tools_need(tmp_path):
    """Label Studio reads no RLE. CVAT needs these folders, and a text as `train`."""
    mask = patchy(0, 0.5)  # many pixels touch only at a corner
    count = sum(ndimage.label(mask == index, np.ones((3, 3)))[1] for index in (1, 2))
    assert write("coco", tmp_path / "coco", [mask]) == ["images/0.png"]
    content = read_json(tmp_path / "coco/annotations/instances_predicted.json")
    assert content["images"][0]["file_name"] == "0.png"
    assert [(type(each["segmentation"]), len(each["segmentation"])) for each in content["annotations"]] == [
        (list, 1)
    ] * count
    assert write("yolo", tmp_path, [mask]) == ["images/train/0.png"]
    assert yaml.safe_load((tmp_path / "data.yaml").read_text()) == {
        "train": "train.txt",
        "names": {0: "cell", 1: "core"},
    }
    assert (tmp_path / "train.txt").read_text() == "./images/train/0.png\n"
    assert len((tmp_path / "labels/train/0.txt").read_text().splitlines()) == count


def test_coco_is_drawn_as_pycocotools_draws_it(tmp_path):
    random = random_for("coco")
    parts = [[random.uniform(-3, 45, 10).round(2).tolist() for _ in range(2)] for _ in range(6)]
    small = [[(random.uniform(0, 12, (5, 2)) + random.uniform(0, 30, 2)).ravel().tolist()] for _ in range(6)]
    coded = runs.encode(np.asfortranarray(patchy(1, 2)[:40, :50] > 0).astype(np.uint8))
    crowd = {"size": [40, 50], "counts": [100, 30, 15, 400, 1455]}
    drawn = [*parts, *small, coded | {"counts": coded["counts"].decode()}, crowd]
    names = [picture(tmp_path / f"images/{number}.png").name for number in range(len(drawn))]
    annotations = [{"segmentation": each, "image_id": 7 * n, "iscrowd": each is crowd} for n, each in enumerate(drawn)]
    dump(tmp_path / "annotations.json", coco(annotations, names))
    library, found = COCO(tmp_path / "annotations.json"), named(tmp_path)
    for name, each in zip(names, library.anns.values(), strict=True):
        assert ((found[f"images/{name}"] == "cell") == library.annToMask(each)).all()


def test_labelme_shapes_are_drawn_in_their_order(tmp_path):
    png = io.BytesIO()
    Image.fromarray(np.eye(4, dtype=np.uint8)).save(png, "PNG")
    shapes = [
        {"label": "core", "points": square(10, 10, 3)},
        {},
        {"shape_type": "circle", "points": [[40, 10], [43, 14]]},
        {"shape_type": "linestrip", "points": [[30, 38], [45, 30], [49, 39]]},
        {"shape_type": "rectangle", "points": [[3, 39], [0, 36]], "label": "__ignore__"},
        {"shape_type": "mask", "points": [[30, 20], [33, 23]], "mask": base64.b64encode(png.getvalue()).decode()},
        {"label": "_background_", "points": square(14, 14, 2)},
    ]
    picture(tmp_path / "a.png"), dump(tmp_path / "a.json", labelme(*shapes))
    pen = ImageDraw.Draw(expected := Image.new("L", SIZE[::-1]))
    pen.polygon(np.ravel(TRIANGLE).tolist(), 1, 1)
    pen.ellipse([35, 5, 45, 15], 1, 1)
    pen.line([30, 38, 45, 30, 49, 39], 1, 10)
    pen.rectangle([0, 36, 3, 39], 2)
    pen.line([30, 20, 33, 23], 1)
    pen.rectangle([14, 14, 16, 16], 0)
    assert (named(tmp_path)["a.png"] == np.array(["background", "cell", "?"])[np.asarray(expected)]).all()


def test_geojson_has_holes_and_the_smaller_shape_wins(tmp_path):
    features = [
        feature([square(4, 4, 2)], [square(40, 4, 3)], kind="MultiPolygon", classification={"name": "core"}),
        feature(square(2, 2, 30), square(10, 10, 5), classification={"name": "Tumor"}, name="first"),
        feature(3, 4, kind="Point"),
    ]
    picture(tmp_path / "a.tif"), dump(tmp_path / "a.tif.geojson", features)
    expected = np.full(SIZE, "background")
    expected[2:32, 2:32], expected[10:15, 10:15] = "Tumor", "background"
    expected[4:6, 4:6] = expected[4:7, 40:43] = "core"
    assert (named(tmp_path)["a.tif"] == expected).all()


def test_qupath_s_helpers_are_no_classes(tmp_path):
    tumour, ignore, region = ({"classification": {"name": name}} for name in ("Tumor", "Ignore*", "Region*"))
    around, within = square(1, 1, 38), square(5, 5, 3)
    files = {
        "a": [feature(around, **region), feature(square(2, 2, 20), **tumour), feature(within, **ignore)],
        "b": [feature(around), feature(square(2, 2, 20), **tumour), feature(within, name="look here")],
        "c": [feature(around, name="ROI 1")],
    }
    for name, features in files.items():
        picture(tmp_path / f"{name}.tif"), dump(tmp_path / f"{name}.geojson", features)
    expected = np.full((3, *SIZE), "background")
    expected[:2, 2:22, 2:22], expected[0, 5:8, 5:8] = "Tumor", "?"
    assert (np.array(list(named(tmp_path).values())) == expected).all()
    assert any("look here, Region*, ROI 1, unclassified" in each for each in farfield.inspect(tmp_path)["warnings"])
    assert (named(tmp_path, names="1=Tumor,2=look here")["b.tif"] == "look here").sum() == 9


def test_a_star_marks_a_helper_only_in_qupath(tmp_path):
    picture(tmp_path / "a.png"), dump(tmp_path / "a.json", labelme({"label": "pT1*"}))
    assert set(named(tmp_path)["a.png"].flat) == {"background", "pT1*"}


@pytest.mark.parametrize(("called", "name", "pixels"), [({}, "unclassified", 400), ({"name": "cell"}, "cell", 9)])
def test_qupath_objects_count_where_none_has_a_class(called, name, pixels, tmp_path):
    picture(tmp_path / "a.tif")
    dump(tmp_path / "a.geojson", [feature(square(2, 2, 20)), feature(square(5, 5, 3), **called)])
    found = named(tmp_path)["a.tif"]
    assert set(found.flat) == {"background", name} and (found == name).sum() == pixels


def test_json_is_read_in_unicode_and_in_nothing_else(tmp_path):
    picture(tmp_path / "a.png")
    text = json.dumps(labelme({"label": "叶片"}), ensure_ascii=False)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "a.json").write_text(text, encoding)
        assert "叶片" in named(tmp_path)["a.png"]
    picture(tmp_path / "b.png"), dump(tmp_path / "b.json", text)
    for name in ("病斑", "叶片"):  # in GBK, the second happens to be valid UTF-8
        (tmp_path / "a.json").write_text(text.replace("叶片", name), "gbk")
        with pytest.raises(farfield.InputError, match=r"a\.json is not in UTF-8"):
            farfield.inspect(tmp_path, strict=True)


@pytest.mark.parametrize("kind", FLAT)
def test_the_first_pixel_alone_is_not_taken_for_coordinates_from_0_to_1(kind, tmp_path):
    (file,) = write(kind, tmp_path, [np.pad([[1]], (0, 9))])
    assert np.argwhere(named(tmp_path)[file] == "cell").tolist() == [[0, 0]]


def test_sites_match_by_name_whatever_their_tool_and_numbers(tmp_path):
    mask = np.zeros(SIZE, int)
    mask[3:20, 5:30], mask[8:12, 9:14] = 1, 2
    for kind in FLAT:
        swapped = kind in ("yolo", "geojson")
        names = ("", "CORE", "cell") if swapped else ("", "cell", "core")
        write(kind, tmp_path / f"site-{kind}", [np.array([0, 2, 1])[mask] if swapped else mask], names)
    picture(tmp_path / "plain/images/a.png"), save(tmp_path / "plain/masks/a.png", np.uint8([0, 128, 255])[mask])
    with pytest.raises(farfield.InputError, match=r"a\.png holds numbers.*data\.names"):
        farfield.inspect(tmp_path)
    found = named(tmp_path, names="128=cell,255=core")
    assert len(found) == 5
    assert all((each == np.array(["background", "cell", "core"])[mask]).all() for each in found.values())
    shutil.rmtree(tmp_path / "plain")
    assert all((each == np.array(["background", "cell", "core"])[mask]).all() for each in named(tmp_path).values())
    assert all(((each == "cell") == (mask == 1)).all() for each in named(tmp_path, names="1=cell").values())


@pytest.mark.parametrize("kind", FLAT)
def test_a_picture_without_annotation_is_background_only_in_yolo(kind, tmp_path):
    (file,) = write(kind, tmp_path, [patchy(0, 4)])
    picture((tmp_path / file).with_name("other.png"))
    found = farfield.inspect(tmp_path)
    assert (found["samples"], found["unlabelled"], found["problems"]) == ((2, 0, []) if kind == "yolo" else (1, 1, []))
    assert any(each.startswith("1 ") and "other.png" in each for each in found["warnings"])


def test_a_labels_file_that_is_not_yolo_never_means_background(tmp_path):
    write("yolo", tmp_path, [patchy(0, 9)] * 2)
    dump(tmp_path / "labels/train/1.txt", "cell 0 0 1 0 1 1")
    found = farfield.inspect(tmp_path)
    assert (found["samples"], found["unlabelled"]) == (1, 1) and any("1.txt" in each for each in found["warnings"])


def test_coco_files_find_their_own_among_namesakes_and_give_the_split(tmp_path):
    for side, split in enumerate(("train2017", "val2017"), 5):
        picture(tmp_path / split / "a.png")
        content = coco([{"segmentation": [np.ravel(square(1, 1, side)).tolist()]}], ["C:\\old\\A.PNG"])
        dump(tmp_path / f"annotations/instances_{split}.json", content)
    assert [(each == "cell").sum() for each in named(tmp_path).values()] == [25, 36]
    found = farfield.inspect(tmp_path)
    assert (found["domains"], found["splits"]) == ({"all": 2}, {"train": 1, "val": 1})


def test_a_coco_file_named_for_a_split_gives_it(tmp_path):
    for name, split in (("a.png", "train"), ("l.png", "val")):
        picture(tmp_path / name), dump(tmp_path / f"{split}.json", coco([{"segmentation": [RING]}], [name]))
    assert farfield.inspect(tmp_path)["splits"] == {"train": 1, "val": 1}


def test_a_manifest_may_name_annotations(tmp_path):
    files = [f"{kind}/{write(kind, tmp_path / kind, [patchy(0, 4)])[0]}" for kind in ("coco", "labelme")]
    dump(
        tmp_path / "list.csv",
        f"path,mask\n{files[0]},coco/annotations/instances_predicted.json\n{files[1]},labelme/0.json\n",
    )
    assert [dice(each == "core", patchy(0, 4) == 2) > 0.98 for each in named(tmp_path / "list.csv").values()] == [1, 1]


RING = np.ravel(TRIANGLE).tolist()
SHORT = runs.frPyObjects({"size": [40, 50], "counts": [5, 9]}, 40, 50)["counts"].decode()
SHARES = [[0.1, 0.1], [0.9, 0.2], [0.4, 0.8]]
FAULTS = {
    r"c\.json has coordinates from 0 to 1": ("c.json", coco([{"segmentation": [np.ravel(SHARES).tolist()]}])),
    r"a\.json has coordinates from 0 to 1": ("a.json", labelme({"points": SHARES})),
    r"a\.geojson has coordinates from 0 to 1": ("a.geojson", feature(SHARES)),
    r"id 3 to both 'cell' and 'core'": (
        "c.json",
        coco([{"segmentation": [RING]}], categories=[(3, "cell"), (3, "core")]),
    ),
    r"seem to count from 0": ("c.json", coco([{"segmentation": [RING], "category_id": 0}], categories=[(1, "cell")])),
    r"c\.json is nested too deeply": ("c.json", '{"category_id":' + "[" * 100_000),
    r"a\.geojson is nested too deeply": ("a.geojson", "[" * 100_000 + "]" * 100_000),
    r"a\.json is 40×50 .*EXIF": ("a.json", labelme({}) | {"imageHeight": 50, "imageWidth": 40}),
    r"a\.json is 100×80 .*resized": ("a.json", labelme({}) | {"imageHeight": 80, "imageWidth": 100}),
    r"data\.yaml is for YOLO's pose": ("data.yaml", "names: [cell]\nkpt_shape: [2, 2]"),
    r"a\.txt is for YOLO's pose": ("labels/a.txt", "0 .5 .5 .4 .4 .4 .4 2 .6 .6 1"),
    r"annotation 11 .*negative width": ("c.json", coco([{"bbox": [9, 9, -5, 5], "segmentation": []}])),
    r"c\.json has coordinates from 0 to 1 where": ("c.json", coco([{"bbox": [0.1, 0.1, 0.5, 0.5]}])),
    r"c\.json, annotation 12 of a\.png .*neither a segmentation nor a bbox": (
        "c.json",
        coco([{"segmentation": [RING]}, {}]),
    ),
    r"annotation 11 .*category_id 4 is not": ("c.json", coco([{"segmentation": [RING], "category_id": 4}])),
    r"annotation 11 .*image_id 5 is not": ("c.json", coco([{"segmentation": [RING], "image_id": 5}])),
    r"annotation 11 .*7 coordinates": ("c.json", coco([{"segmentation": [[*RING, 1]]}])),
    r"annotation 11 .*outside its picture": ("c.json", coco([{"segmentation": [[*RING, 1e9, 1]]}])),
    r"annotation 11 .*does not fill": ("c.json", coco([{"segmentation": {"size": [40, 50], "counts": SHORT}}])),
    r"annotation 11 .*RLE does not": ("c.json", coco([{"segmentation": {"size": [40, 50], "counts": [5, 9]}}])),
    r"annotation 11 .*size \[50, 40\].*height must come first": (
        "c.json",
        coco([{"segmentation": {"size": [50, 40], "counts": [2000]}}]),
    ),
    r"c\.json: its picture 'b\.png' is missing": ("c.json", coco([{"segmentation": [RING]}], ["a.png", "b.png"])),
    r"c\.json cannot be read .*line 1": ("c.json", json.dumps(coco([{"segmentation": [RING]}]))[:-9]),
    r"a\.json, shape 2 .*no name": ("a.json", labelme({}, {"label": " "})),
    r"a\.json, shape 1 .*no number": ("a.json", labelme({"points": [*TRIANGLE, [None, 1]]})),
    r"a\.json is 50×80 but .* 50×40": ("a.json", labelme({}) | {"imageHeight": 80}),
    r"a\.geojson, feature 1 .*outside its picture": ("a.geojson", feature(square(900, 900, 5))),
    r"a\.geojson .*only points": ("a.geojson", feature(3, 4, kind="Point")),
    r"a\.txt, line 3 .*class 1 is not in .*data\.yaml.*count from 0": (
        "labels/a.txt",
        "0 0 0 1 0 1 1\n\n1 0 0 1 0 1 1",
    ),
    r"a\.txt, line 1 .*from 0 to 1": ("labels/a.txt", "0 0 0 30 0 30 30"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named_with_its_file_and_item(message, tmp_path):
    picture(tmp_path / "images/a.png"), dump(tmp_path / "data.yaml", "names: [cell]")
    dump(tmp_path / FAULTS[message][0], FAULTS[message][1])
    with pytest.raises(farfield.InputError, match=message):
        farfield.inspect(tmp_path, strict=True)


def save_rtstruct(path, regions):
    """`regions` has each name's contours, as a slice and its corners in voxels."""

    def contour(index, corners):
        points = ORIGIN + (np.c_[np.subtract(corners, 0.5), [index] * len(corners)] * SPACING) @ AXES.T
        return item(ContourGeometricType="CLOSED_PLANAR", ContourData=points.round(3).ravel().tolist())

    series = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID="1.2.3")])
    elements = item(
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        SOPInstanceUID="1.9",
        SeriesInstanceUID="1.8",
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[item(RTReferencedStudySequence=[series])],
        StructureSetROISequence=[item(ROINumber=n, ROIName=name) for n, name in enumerate(regions, 1)],
        ROIContourSequence=[
            item(ReferencedROINumber=n, ContourSequence=[contour(*each) for each in contours])
            for n, contours in enumerate(regions.values(), 1)
        ],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    elements.save_as(path, implicit_vr=True, little_endian=True, enforce_file_format=True)


def on_own_grid(root, **settings):
    """The class names, and each mask as (slices, rows, columns) of the files."""
    dataset = read_dataset(root, DataSettings(**settings))
    decoded = [decode(sample, Decoding(None)) for sample in dataset.samples]
    masks = [each.grid.from_stack(np.array(each.info.mask_values)[each.arrays["mask"]]).T for each in decoded]
    return dataset.class_names, masks


def test_an_rtstruct_lands_on_its_oblique_series_by_name(tmp_path):
    liver = [(1, square(3, 4, 9)), (1, square(5, 6, 2)), (4, square(3, 4, 3)), (9, square(3, 4, 3))]
    save_series(tmp_path / "a/ct", ct())
    save_rtstruct(tmp_path / "a/rs/1.dcm", {"marker": [(1, square(10, 10, 1))], "liver": liver, "empty": []})
    expected = np.zeros(MASK.shape, int)
    expected[1, 4:13, 3:12] = expected[4, 4:7, 3:6] = 1
    expected[1, 6:8, 5:7] = 0
    names, (mask,) = on_own_grid(tmp_path, names="1=Liver")
    assert names == {0: "background", 1: "liver"} and (mask == expected).all()
    names, (mask,) = on_own_grid(tmp_path)
    assert names[mask[1, 10, 10]] == "marker" and ((mask > 0) == expected).all()
    save_rtstruct(tmp_path / "a/rs/1.dcm", {"liver": [(1.5, square(3, 4, 9))]})
    with pytest.raises(farfield.InputError, match=r"1\.dcm, region 'liver', contour 1 lies on no slice"):
        on_own_grid(tmp_path)


def test_a_contour_stored_twice_counts_once_and_one_outside_the_scan_is_named(tmp_path):
    save_series(tmp_path / "ct", ct())
    twice = [(1, square(3, 4, 9)), (1, np.roll(square(3, 4, 9), 1, 0)[::-1])]
    save_rtstruct(
        tmp_path / "rs/1.dcm", {"liver": twice, "lung": [(9, square(3, 4, 3))], "rib": [(1, square(900, 4, 3))]}
    )
    decoded = decode(read_dataset(tmp_path, DataSettings()).samples[0], Decoding(None))
    assert np.count_nonzero(decoded.arrays["mask"]) == 81
    assert [re.findall("'(.*)' outside its scan", note) for note in decoded.info.notes] == [["lung"], ["rib"]]


def test_an_rtstruct_among_the_slices_yields_to_a_folder_of_masks(tmp_path):
    save_series(tmp_path / "images/one", ct()), save_itk(tmp_path / "masks/one.nrrd", MASK)
    save_rtstruct(tmp_path / "images/one/rs.dcm", {"liver": [(1, square(3, 4, 9))]})
    assert (on_own_grid(tmp_path)[1][0] == MASK).all()


STUDY = {"StudyInstanceUID": "1.5", "FrameOfReferenceUID": "1.6", "SliceThickness": 2.5}
writes_dicom_seg = pytest.mark.skipif(not importlib.util.find_spec("highdicom"), reason="needs the extra dicom-seg")


@writes_dicom_seg
@pytest.mark.parametrize("source", ["series", "frames", "empty"])
def test_a_dicom_seg_reads_back_exactly(source, tmp_path):
    order, expected = [3, 0, 5, 1, 2, 4], MASK * (source != "empty")
    if source == "frames":
        kind = {"SOPClassUID": pydicom.uid.EnhancedCTImageStorage, "SeriesInstanceUID": "1.2.3"}
        scan = save_frames(tmp_path / "ct.dcm", ct()[order], order, **STUDY | kind)
    else:
        scan = save_series(tmp_path / "ct", ct(), **STUDY)
    ((file, content),) = KINDS["dicom-seg"].write([Predicted(scan, scan, expected.T)], ["", "Leber ä", "tumour"])
    file.write_bytes(content)
    names, (mask,) = on_own_grid(tmp_path)
    assert names == {0: "background", 1: "Leber ä", 2: "tumour"} and (mask == expected).all()
    assert pydicom.dcmread(file).pixel_array.sum() == np.count_nonzero(expected)


@writes_dicom_seg
def test_a_dicom_seg_has_colours_a_description_and_a_thickness_that_its_scan_lacks(tmp_path):
    scan = save_series(tmp_path / "ct", ct(), StudyInstanceUID="1.5", FrameOfReferenceUID="1.6")
    ((_, content),) = KINDS["dicom-seg"].write([Predicted(scan, scan, MASK.T)], "abc")
    written = pydicom.dcmread(io.BytesIO(content))
    assert len({tuple(each.RecommendedDisplayCIELabValue) for each in written.SegmentSequence}) == 2
    assert "Farfield" in written.SeriesDescription
    assert written.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SliceThickness == SPACING[2]


def test_without_highdicom_the_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "highdicom", None)
    with pytest.raises(farfield.InputError, match=r"\[dicom-seg\]"):
        KINDS["dicom-seg"].refuse(save_series(tmp_path / "ct", ct()))


@writes_dicom_seg
def test_writing_a_dicom_seg_shows_no_identifier(tmp_path, recwarn):
    scan = save_series(tmp_path / "ct", ct(), PatientName="Doe", **STUDY)
    assert list(KINDS["dicom-seg"].write([Predicted(scan, scan, MASK.T)], "abc")) and not recwarn
    scan = save_series(tmp_path / "bare", ct())
    with pytest.raises(farfield.InputError, match="bare has no StudyInstanceUID"):
        list(KINDS["dicom-seg"].write([Predicted(scan, scan, MASK.T)], "abc"))


def test_measurements_count_connected_parts():
    mask = np.zeros((3, 8, 8), int)
    mask[0, :2, :2] = mask[1, 2, 2] = mask[2, 6, 4:] = 1
    objects = measure_objects(FoundObjects.regions_of(mask), "-ab", mask[..., None])
    assert measure(mask, objects, "-ab", (2, 0.5, 0.5)) == [
        {"class": "a", "objects": 2, "pixels": 9, "ml": 0.0045},
        {"class": "b", "objects": 0, "pixels": 0, "ml": 0},
    ]


def two_classes(mask):
    return np.uint8([0, 128, 255])[mask.astype(int) + ndimage.binary_erosion(mask, iterations=2)]


@pytest.fixture(scope="module", params=["named", "unnamed", "inverted"])
def trained(request, tmp_path_factory):
    """A model, its data, and its classes' names."""
    root, names = (
        tmp_path_factory.mktemp("trained"),
        {"data.names": "128=rim,255=core"} if request.param == "named" else {},
    )
    encode = (lambda mask: np.uint8(~mask) * 255) if request.param == "inverted" else two_classes
    write_masked_pictures(root / "data", encode=encode)
    options = TINY_UNET | {"steps": 25, "settings": TINY_UNET["settings"] | names}
    model = farfield.load(farfield.train(root / "data", out=root / "run", target="c", **options))
    assert model.classes[1:] == {"named": ["rim", "core"], "unnamed": ["128", "255"], "inverted": ["0"]}[request.param]
    return model, root / "data"


@pytest.mark.parametrize("kind", FLAT)
def test_what_predict_writes_is_a_data_set_for_its_model(kind, trained, tmp_path):
    model, data = trained
    farfield.predict(model, data / "c", out=tmp_path, format=kind)
    assert sum(int(row["pixels"]) for row in read_rows(tmp_path / "measurements.csv")) > 50
    scores = farfield.evaluate(model, tmp_path)
    assert scores["n"] == 4 and scores["dice"] >= 0.98


@pytest.mark.parametrize("trained", ["named"], indirect=True)
def test_corrections_are_kept_and_reach_adapt(trained, tmp_path, cli):
    model, data = trained
    site = shutil.copytree(data / "c/images", tmp_path / "site")
    assert cli("predict", model, site, "--out", site, "--format", "labelme").status == 0
    assert len(list(site.rglob("*.png"))) == 4
    content = read_json(site / "0.json") | {"shapes": [{"label": "Core", "points": square(2, 2, 9)}]}
    dump(site / "0.json", content), (site / "1.json").unlink()
    again = cli("predict", model, site, "--out", site, "--format", "labelme")
    assert again.status == 2 and "0.json" in again.err and read_json(site / "0.json") == content
    options = {"method": "batch-norm", "device": "cpu", "settings": {"data.accept_drafts": True}}
    dump(site / "2.json", read_json(site / "2.json") | {"shapes": content["shapes"]})
    done = farfield.adapt(model, site, out=tmp_path / "new", **options)
    assert done["estimates"]["parent"]["n"] == 2 and "leave out 1 of the masks" in " ".join(done["verdict"])


@pytest.mark.parametrize("trained", ["named"], indirect=True)
@pytest.mark.parametrize("kind", [*FLAT, None])
def test_adapt_learns_only_from_drafts_that_were_changed_or_accepted(kind, trained, tmp_path, capsys):
    model, data = trained
    if not kind:
        shutil.copytree(data / "c/images", tmp_path / "images")
    farfield.predict(model, data / "c/images", out=tmp_path / ("" if kind else "masks"), format=kind)

    def labelled(path=tmp_path):
        samples = usable_samples(read_dataset(path, DataSettings()).samples, model.task, path)
        return [each.images[0].name for each in samples if each.is_labelled]

    assert labelled() == [] and "4 of the masks are drafts" in capsys.readouterr().err
    first, second, *_ = read_dataset(tmp_path, DataSettings()).samples
    if kind == "coco":  # saved anew, as a tool does
        content = read_json(first.mask)
        dump(first.mask, content | {"annotations": [each for each in content["annotations"] if each["image_id"] != 1]})
    elif kind:
        dump(first.mask, {"labelme": {"shapes": [], "imagePath": "0.png"}, "yolo": "", "geojson": []}[kind])
    else:
        save(first.mask, np.zeros((24, 28), np.uint8))
    assert labelled() == ["0.png"]
    dump(tmp_path / "accepted.csv", f"path,mask\n{second.images[0]},{second.mask}\n")
    assert labelled(tmp_path / "accepted.csv") == ["1.png"]


@pytest.mark.parametrize("trained", ["named"], indirect=True)
@pytest.mark.parametrize("kind", FLAT)
def test_pictures_of_one_name_each_keep_their_own_annotation(kind, trained, tmp_path):
    model, data = trained
    for number, folder in enumerate(["", "sub", "images", "sub/images"]):
        (tmp_path / "site" / folder).mkdir(parents=True, exist_ok=True)
        shutil.copy(data / f"c/images/{number}.png", tmp_path / "site" / folder / "a.png")
    farfield.predict(model, list(tmp_path.rglob("a.png")), out=tmp_path / "out", format=kind)
    scores = farfield.evaluate(model, tmp_path / "out")
    assert scores["n"] == 4 and scores["dice"] >= 0.98


@pytest.mark.parametrize("trained", ["named"], indirect=True)
@pytest.mark.parametrize("kind", FLAT)
def test_drafts_keep_their_sites(kind, trained, tmp_path):
    model, data = trained
    farfield.predict(model, list(data.glob("*/images/[01].png")), out=tmp_path, format=kind)
    assert read_dataset(tmp_path, DataSettings()).domains == ["a", "b", "c"]


@writes_dicom_seg
@pytest.mark.parametrize("trained", ["named"], indirect=True)
def test_sizes_and_counts_are_written_and_compared_with_the_truth(trained, tmp_path):
    model, data = trained
    pixels = np.asarray(Image.open(data / "c/images/0.png").convert("L")).astype(np.uint16)
    own = {"SeriesInstanceUID": "1.2", "StudyInstanceUID": "1.5", "PixelSpacing": [0.5, 0.2], "BitsStored": 8}
    film = save_dicom(
        tmp_path / "film.dcm", pixels, Modality="OT", SOPClassUID=pydicom.uid.SecondaryCaptureImageStorage, **own
    )
    farfield.predict(model, film, out=tmp_path / "seg", format="dicom-seg")
    rows, (prediction,) = read_rows(tmp_path / "seg/measurements.csv"), model.predict(film)
    for row, name, value in zip(rows, ("rim", "core"), (128, 255), strict=True):
        assert (row["class"], int(row["pixels"])) == (name, (prediction.mask == value).sum())
        assert float(row["mm2"]) == pytest.approx(0.1 * int(row["pixels"]))
    assert pydicom.dcmread(tmp_path / "seg/film.seg.dcm").pixel_array.sum() == (prediction.mask > 0).sum() > 0

    dots = np.zeros((24, 28), np.uint8)
    dots[::4, ::4] = 255
    shutil.copytree(data / "c", tmp_path / "c"), save(tmp_path / "c/masks/0.png", dots)
    scores = farfield.evaluate(model, tmp_path / "c", out=tmp_path / "page")
    assert scores["reference_objects/core"] == (42 + 3) / 4 and scores["reference_pixels/core"] == (42 + 27) / 4
    assert re.search(r"Do not rely on its counts of .*core \(", (tmp_path / "page/report.html").read_text("utf-8"))


def test_a_format_that_does_not_fit_is_refused_before_any_work(classifier, scan_segmenter, scans, pictures, tmp_path):
    for model, data, kind, message in [
        (classifier, pictures, "coco", "is for masks"),
        (scan_segmenter, scans, "cocoa", "did you mean 'coco'"),
        (scan_segmenter, scans, "yolo", "is a scan"),
        (scan_segmenter, scans, "dicom-seg", "is not DICOM"),
    ]:
        with pytest.raises(farfield.InputError, match=message):
            farfield.predict(model, data, out=tmp_path / "out", format=kind)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("content", ["", "{}", coco([], names=())])
def test_an_empty_coco_file_is_named(tmp_path, content):
    for site in ("north", "south"):
        picture(tmp_path / site / "a.png")
    dump(tmp_path / "north/annotations.json", content)
    message = r"north.annotations\.json lists no pictures"
    with pytest.raises(farfield.InputError, match=message):
        read_dataset(tmp_path, DataSettings())
    assert re.search(message, " ".join(farfield.inspect(tmp_path)["warnings"]))
    dump(tmp_path / "south/annotations.json", coco([{"bbox": [5, 5, 10, 10]}]))
    dataset = read_dataset(tmp_path, DataSettings())
    assert len(dataset.samples) == 1 and re.search(message, " ".join(dataset.notices))
