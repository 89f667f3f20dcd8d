"""Folders and tables that could be misread, against what their owner meant."""

import io
import json
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from made_up import TINY, blobs, pixels, save, write_pictures
from PIL import Image
from test_formats import MASK, ct, save_dicom, save_series
from test_formats import save as save_volume

import farfield
from farfield.core.settings import DataSettings
from farfield.data.layouts import read_dataset


def samples(path, labelled=True, **settings):
    dataset = read_dataset(path, DataSettings(**settings), labelled=labelled)
    assert not dataset.problems
    return dataset.samples


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{s}/img/{n}.png", "{s}/mask/{n}.png"),
        ("{s}/imagesTr/c{n}_0000.png", "{s}/labelsTr/c{n}.png"),
        ("{s}/JPEGImages/{n}.jpg", "{s}/SegmentationClass/{n}.png"),
        ("{s}/train_images/image_{n}.png", "{s}/train_masks/mask_{n}.png"),
        ("{s}/fundus/{n}.png", "{s}/Ground Truth/{n}.png"),
        ("{s}/bilder/{n}.png", "{s}/umrisse/{n}.png"),
        ("{s}/{n}.png", "{s}/{n}_mask.png"),
        ("{s}/{n}_sat.jpg", "{s}/{n}_seg.png"),
        ("{s}/{n}.jpg", "{s}/{n}.png"),
        ("images/{s}/{n}.png", "masks/{s}/{n}.png"),
        ("leftImg8bit/train/{s}/{n}_leftImg8bit.png", "gtFine/train/{s}/{n}_gtFine_labelIds.png"),
        ("{s}/case_{n}/imaging.png", "{s}/case_{n}/segmentation.png"),
        ("{s}/x{n}/images/a.png", "{s}/x{n}/masks/a.png"),
    ],
)
def test_masks_are_found_wherever_they_lie(image, mask, tmp_path):
    expected = set()
    for site in ("north", "south"):
        for number in (1, 2, 10):
            picture, outline = blobs(site, number)
            files = (
                save(tmp_path / name.format(s=site, n=number), a) for name, a in ((image, picture), (mask, outline))
            )
            expected.add((site, *files))
    found = samples(tmp_path, global_ids=False)
    assert {(each.domain, each.images[0], each.mask) for each in found} == expected


def test_a_class_may_be_called_mask_or_look_like_one(tmp_path):
    faces = write_pictures(tmp_path / "faces", "ab", ("mask", "bare"), count=2)
    assert {each.label for each in samples(faces)} == {"mask", "bare"}
    for number in range(2):
        for name, array in zip(("photo", "drawing"), blobs(number), strict=True):
            save(tmp_path / f"styles/{name}/{number}.png", array)
            save(tmp_path / f"domains/{name}/dog/{number}.png", array)
    assert {each.label for each in samples(tmp_path / "styles", layout="classes")} == {"photo", "drawing"}
    assert {each.domain for each in samples(tmp_path / "domains")} == {"photo", "drawing"}


@pytest.mark.parametrize(
    ("form", "has_sites", "has_patients"),
    [
        ("{s}/{c}/patient_{p}/{n}.png", True, True),
        ("{s}/sub-{p}/{c}/{n}.png", True, True),
        ("patient_{p}/{c}/{n}.png", False, True),
        ("{c}/SOB_{p}/{n}.png", False, True),
        ("{s}/{c}/train/{n}.png", True, False),
        ("train/{c}/images/{n}.png", False, False),
    ],
)
def test_patients_and_splits_never_become_classes(form, has_sites, has_patients, tmp_path):
    expected = set()
    for number in range(16):
        site, label = "ab"[number // 8], ("ill", "well")[number // 4 % 2]
        path = save(tmp_path / form.format(s=site, c=label, p=number // 2, n=number), pixels("a", 0, number))
        expected.add((path, site if has_sites else "all", label))
    found = samples(tmp_path)
    assert {(each.images[0], each.domain, each.label) for each in found} == expected
    assert len({each.group for each in found}) == (8 if has_patients else 1)


@pytest.mark.parametrize("sites", [["north"], ["north", "south"]])
def test_folders_of_dicom_patients_are_no_sites(sites, tmp_path):
    """As 3D-IRCADb has them, with a series of 0 and 255 for each organ."""
    for n, folder in enumerate(tmp_path / site / f"3Dircadb1.{n}" for site in sites for n in range(2)):
        save_series(folder / "PATIENT_DICOM", ct(n), f"1.{n}")
        for value, organ in enumerate(("liver", "spleen"), 1):
            save_series(folder / "MASKS_DICOM" / organ, np.uint16(value == MASK) * 255, f"2.{n}.{value}")
    found = farfield.inspect(tmp_path)
    assert found["counts"] == {site: {"background": 2, "liver": 2, "spleen": 2} for site in sites}


def test_dicom_headers_tell_a_patients_folder_from_a_sites(tmp_path):
    for n, name in enumerate(("ann", "ann", "bo", "bo")):
        save_series(tmp_path / f"scans/{name}/images/{n}", ct(n), f"1.{n}", PatientID=name)
        save_volume(tmp_path / f"scans/{name}/masks/{n}.nrrd", MASK)
        save_dicom(tmp_path / f"films/{name}/{('ill', 'well')[n % 2]}/{n}.dcm", ct(n)[0], PatientID=name)
    for kind in ("scans", "films"):
        assert [(each.domain, each.group) for each in samples(tmp_path / kind)][1:3] == [
            ("all", "all/ann"),
            ("all", "all/bo"),
        ]


@pytest.mark.parametrize("masks", ["Ground", "masks"])
def test_a_picture_as_each_slices_mask_is_named(masks, tmp_path):
    """As CHAOS has them."""
    for n in range(2):
        save_series(tmp_path / f"{n}/DICOM_anon", ct(n), f"1.{n}")
        for index, mask in enumerate(MASK):
            save(tmp_path / f"{n}/{masks}/liver_GT_{index:03}.png", mask > 0)
    with pytest.raises(farfield.InputError, match="stack each scan's masks into one"):
        samples(tmp_path)


def test_a_manifest_may_name_a_cds_folder(tmp_path):
    series = save_series(tmp_path / "cd/DICOM/ST0/SE1", ct())
    save_dicom(tmp_path / "cd/DICOM/ST0/SE0/IM0", ct()[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    save(tmp_path / "cd/VIEWER/logo.png", pixels("a", 0, 0))
    save_volume(tmp_path / "mask.nrrd", MASK)
    (tmp_path / "list.csv").write_text("path,mask\ncd,mask.nrrd")
    assert [(each.name, each.images) for each in samples(tmp_path / "list.csv")] == [("cd", (series,))]
    save_series(tmp_path / "cd/DICOM/ST0/SE2", ct(1), "1.4")
    with pytest.raises(farfield.InputError, match=r"row 2: cd holds several.*SE1, .*SE2"):
        samples(tmp_path / "list.csv")


def test_loose_and_unlabelled_pictures(tmp_path, cli):
    write_pictures(tmp_path / "data/a", ["train"], count=2)
    write_pictures(tmp_path / "data/b", ["train"], count=2)
    loose = save(tmp_path / "data/a/val/0.png", pixels("a", 0, 9))
    assert {each.label for each in samples(tmp_path / "data")} == {"cat", "dog"}
    extra = samples(tmp_path / "data", labelled=False)[-1]
    assert (extra.images, extra.domain, extra.label) == ((loose,), "a", None)
    assert cli("inspect", tmp_path / "data", "--strict").status == 0
    assert cli("inspect", loose.parent).status == 0 and samples(loose.parent, labelled=False)[0].label is None
    strict = cli("inspect", loose.parent, "--strict")
    assert strict.status == 2 and "no labels" in strict.err and "Without a label: 1" in strict.out


def table(root, labels, name="pictures/{}.png", header="path,label"):
    for number in range(len(labels)):
        save(root / f"pictures/{number}.png", pixels("a", 0, number, size=4))
    rows = [f'{name.format(number)},"{label}"' for number, label in enumerate(labels)]
    (root / "list.csv").write_text("\n".join([header, *rows]), "utf-8")
    return root / "list.csv"


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (["1", "1.0", "01", "2.00", "2"], ["1", "1", "1", "2", "2"]),
        (["TRUE", "1", "false", "0.0"], ["1", "1", "0", "0"]),
        (["0", "1", "-1", "NA", "#N/A", "nan", ""], ["0", "1", None, None, None, None, None]),
        (["-1", "1", "-1.0"], ["-1", "1", "-1"]),
        (["none", "a\xa0dent", "a dent", "?", "#DIV/0!"], ["none", "a dent", "a dent", None, None]),
        (["0", "0.5", "1", "0.50"], ["0", "0.5", "1", "0.5"]),
        (["hot dog", "dog", "tench, Tinca tinca"], ["hot dog", "dog", "tench, Tinca tinca"]),
    ],
)
def test_spellings_of_a_label(written, meant, tmp_path):
    path = table(tmp_path, written)
    assert {each.name: each.label for each in samples(path, labelled=False)} == {
        f"pictures/{number}.png": label for number, label in enumerate(meant)
    }
    assert len(farfield.inspect(path)["problems"]) == meant.count(None)


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        (np.linspace(1.1, 9.7, 8).round(2), "measurements"),
        (range(21, 80, 4), "measurements"),
        (["cat, dog", "cat", "dog"], "several labels"),
        (["16 0", "16", "0"], "several labels"),
        (["['a', 'b']", "['a']"], "several labels"),
    ],
)
def test_labels_that_are_no_classes_are_refused(written, cause, tmp_path):
    with pytest.raises(farfield.InputError, match=cause):
        samples(table(tmp_path, written))
    assert len(samples(tmp_path / "list.csv", as_classes=True)) == len(written)


def test_ids_find_their_files_and_masks_may_be_missing(tmp_path):
    assert [each.images[0].name for each in samples(table(tmp_path, "ab", name="{}"))] == ["0.png", "1.png"]
    save(tmp_path / "more/1.jpg", pixels("a", 0, 0))
    assert "fits both" in farfield.inspect(tmp_path / "list.csv")["problems"][0]
    partly = read_dataset(table(tmp_path, ["more/1.jpg", ""], header="path,mask"), DataSettings(), labelled=False)
    assert partly.task == "segmentation" and [bool(each.mask) for each in partly.samples] == [True, False]


def test_wilds_metadata(tmp_path):
    rows = [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    for n in range(4):
        slide = f"patient_00{n}_node_1"
        save(tmp_path / f"patches/{slide}/patch_{slide}_x_{n}_y_7.png", pixels("a", 0, n))
        rows.append(f"{n},00{n},1,{n},7,{n % 2},{n},{n // 2},{int(n == 3)}")
    (tmp_path / "metadata.csv").write_text("\n".join(rows))
    assert [(each.domain, each.label, each.group, each.splits) for each in samples(tmp_path)][1::2] == [
        ("0", "1", "001", ("train",)),
        ("1", "1", "003", ("val",)),
    ]
    (tmp_path / "metadata.csv").write_text("id,y\n0,1")
    with pytest.raises(farfield.InputError, match=r"metadata\.csv has no column 'path'"):
        samples(tmp_path)


@pytest.mark.parametrize(
    "name", ["{d}/{s}/0000.parquet", "{s}/domain={d}/part-0.parquet", "data/{d}_{s}-00000-of-00001.parquet"]
)
def test_parquet_splits_and_domains_in_paths(name, tmp_path):
    picture = io.BytesIO()
    Image.fromarray(pixels("a", 0, 0)).save(picture, "PNG")
    for domain in ("art", "photo"):
        for split, labels in {"train": [0, 1], "test": [1, -1]}.items():
            file = tmp_path / name.format(d=domain, s=split)
            file.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table({"image": [picture.getvalue()] * 2, "label": labels}), file)
    found = samples(tmp_path)
    assert len({each.name for each in found}) == 6
    assert {(each.domain, *each.splits, each.label) for each in found} == {
        (domain, *rest) for domain in ("art", "photo") for rest in (("train", "0"), ("train", "1"), ("test", "1"))
    }


def test_other_formats_are_named(tmp_path):
    (tmp_path / "a.heic").write_bytes(b"?")
    with pytest.raises(farfield.InputError, match=r"is HEIF.*PNG"):
        samples(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
def test_names_that_are_not_utf8(tmp_path, cli):
    odd = os.fsdecode("café".encode("cp1252"))
    data = write_pictures(tmp_path / "data", ("a", odd), (odd, "dog"), count=2)
    (data / odd / odd / "empty.png").touch()
    model = farfield.train(data, out=tmp_path / "run", method="erm", skip_bad=True, **TINY)
    assert farfield.load(model).classes == ["café", "dog"] and "café" in cli("inspect", data).out
    assert cli("predict", model, data / "a", "--out", tmp_path / "out.csv").status == 0
    refused = cli("inspect", data / odd)
    assert refused.status == 2 and "not UTF-8" in refused.err


def test_inspect_imports_nothing_heavy(pictures):
    program = (
        "import atexit, json, sys; from farfield.cli.main import main;"
        "atexit.register(lambda: print(json.dumps(list(sys.modules)), file=sys.stderr)); main(sys.argv[1:])"
    )
    done = subprocess.run([sys.executable, "-c", program, "inspect", pictures], capture_output=True, text=True)
    assert done.returncode == 0 and "Readable samples: 48" in done.stdout
    assert not {"torch", "timm", "matplotlib", "sklearn"} & set(json.loads(done.stderr))
