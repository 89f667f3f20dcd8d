"""Masks and scans as they come, and masks as they must go out."""

import gzip
import shutil

import nibabel as nib
import numpy as np
import pytest
from made_up import (
    AFFINE,
    TINY_UNET,
    blobs,
    read_json,
    read_rows,
    save,
    save_scan,
    scan,
    weights,
    with_settings,
    write_masked_pictures,
    write_wmh,
)
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from PIL import Image

import farfield
from farfield.core.settings import IGNORED, DataSettings
from farfield.data.dataset import Sample
from farfield.data.decoder import Decoding, decode
from farfield.data.layouts import read_dataset
from farfield.formats.mask_values import MaskCoding

LEARNS = TINY_UNET | {"steps": 60}


def with_palette(indices):
    picture = Image.fromarray(indices.astype(np.uint8), "L").convert("P")
    picture.putpalette([0, 0, 0, 200, 30, 30, 10, 90, 250])
    return picture


@pytest.mark.slow
def test_binary_masks_in_any_form_train_to_the_same_weights(masked_pictures, tmp_path):
    expected = weights(farfield.train(masked_pictures, out=tmp_path / "clean", **TINY_UNET))
    forms = {
        "{}_mask.png": lambda mask: mask.astype(np.uint8),
        "{}_manual1.gif": lambda mask: mask.astype(np.uint8) * 255,
        "{}.ah.tif": lambda mask: mask,
        "{}-palette.png": with_palette,
        "{}_rgb.png": lambda mask: np.dstack([mask * 200, mask * 0, mask * 9]).astype(np.uint8),
    }
    for number, (name, encode) in enumerate(forms.items()):
        data = write_masked_pictures(tmp_path / f"data{number}", encode=encode, name=name)
        (data / "b/masks").rename(data / "b/annotations")
        assert weights(farfield.train(data, out=tmp_path / f"run{number}", **TINY_UNET)) == expected, name


def test_255_is_foreground_in_binary_sets_and_ignored_among_several_classes():
    assert MaskCoding(values=(0, 255)).classes_of([0, 1]).tolist() == [0, 1]
    assert MaskCoding(values=(0, 1)).classes_of([0, 255]).tolist() == [0, 1]
    several = MaskCoding(values=(0, 1, 2), ignore=255)
    assert several.classes_of([0, 2, 255]).tolist() == [0, 2, IGNORED] and "ignored 255" in several.describe()


def test_jpeg_masks_are_thresholded_with_a_warning(tmp_path):
    data = write_masked_pictures(tmp_path, name="{}.jpg")
    found = farfield.inspect(data)
    assert found["counts"]["a"] == {"0": 4, "255": 4} and "thresholded" in found["warnings"][-1]
    mask = decode(Sample("", (data / "a/images/0.png",), mask=data / "a/masks/0.jpg"), Decoding(None)).arrays["mask"]
    assert np.array_equal(mask[0], blobs("a", 0)[1])


@pytest.mark.parametrize("colours", [np.array([0, 1, 4]), np.array([[0, 0, 0], [255, 0, 0], [0, 90, 255]])])
def test_labels_are_mapped_back_on_pictures_of_any_size(colours, tmp_path):
    def example(*keys, shape=(24, 28)):
        image, mask = blobs(*keys, shape=shape)
        labels = mask.astype(int)
        labels[-5:], image[-5:] = 2, (0, 0, 255)
        return image, colours[labels].astype(np.uint8)

    for domain in "ab":
        for number in range(4):
            for folder, array in zip(("images", "labels"), example(domain, number), strict=True):
                save(tmp_path / f"data/{domain}/{folder}/{number}.png", array)
    model = farfield.train(tmp_path / "data", out=tmp_path / "run", method="erm", **LEARNS | {"steps": 120})
    image, expected = example("new", shape=(41, 19))
    paths = [save(tmp_path / "in/large.png", image), save(tmp_path / "in/small.png", image[:9, :5])]
    farfield.predict(model, paths, out=tmp_path / "masks")
    mask = np.asarray(Image.open(tmp_path / "masks/large.png"))
    assert set(np.unique(mask)) == set(np.unique(colours)) and (mask == expected).mean() > 0.9
    assert Image.open(tmp_path / "masks/small.png").size == (5, 9)
    with pytest.raises(farfield.InputError, match="would overwrite the input"):
        farfield.predict(model, paths, out=tmp_path / "in")


def test_a_missing_or_misfit_mask_names_both_files(masked_pictures, tmp_path):
    data = shutil.copytree(masked_pictures, tmp_path / "data")
    (data / "a/masks/1.png").rename(data / "a/masks/10.png")
    save(data / "b/masks/2.png", np.zeros((5, 5), np.uint8))
    with pytest.raises(farfield.InputError) as raised:
        farfield.train(data, out=tmp_path / "run", **TINY_UNET)
    for name in (
        "a/images/1.png has no mask",
        "a/masks/1.*",
        "10.png has no image",
        "b/masks/2.png is 5×5",
        "b/images/2.png",
    ):
        assert name in str(raised.value)


def test_one_persons_eyes_and_a_pattern_make_patients(tmp_path):
    for name in ("Image_01L", "Image_01R", "Image_02L", "p7_day1"):
        save(tmp_path / f"a/images/{name}.png", blobs(name)[0])
        save(tmp_path / f"a/masks/{name}_1stHO.png", blobs(name)[1])
    samples = read_dataset(tmp_path, DataSettings(group_pattern=r"p\d+")).samples
    assert [each.group for each in samples] == ["a/Image_01", "a/Image_01", "a/Image_02", "p7"]


def reoriented(path, codes):
    image = nib.load(path)
    return image.as_reoriented(ornt_transform(io_orientation(image.affine), axcodes2ornt(codes)))


def test_another_axis_order_gives_the_same_mask_in_world_coordinates(scans, scan_segmenter, tmp_path):
    subject = scans / "training/Utrecht/0"
    (tmp_path / "turned").mkdir()
    for modality, codes in {"FLAIR": "ILA", "T1": "PSR"}.items():
        turned = reoriented(subject / f"pre/{modality}.nii.gz", codes)
        turned.set_qform(turned.affine, 1)
        nib.save(turned, tmp_path / f"turned/sub_{modality}.nii.gz")
    farfield.predict(scan_segmenter, subject, out=tmp_path / "plain")
    farfield.predict(scan_segmenter, tmp_path / "turned/sub_T1.nii.gz", out=tmp_path / "masks")
    (plain,), (other,) = (list((tmp_path / name).rglob("*.nii.gz")) for name in ("plain", "masks"))
    assert np.array_equal(reoriented(other, "RAS").get_fdata(), nib.load(plain).get_fdata())
    assert farfield.metrics.wmh_scores(nib.load(plain).get_fdata(), scan("Utrecht", 0)[1])["dice"] > 0.7

    mask, source = nib.load(other), nib.load(tmp_path / "turned/sub_FLAIR.nii.gz")
    assert (mask.shape, mask.get_data_dtype(), mask.dataobj.slope) == (source.shape, np.uint8, 1)
    for form in ("get_qform", "get_sform"):
        (ours, our_code), (theirs, their_code) = getattr(mask, form)(coded=True), getattr(source, form)(coded=True)
        assert np.allclose(ours, theirs) and our_code == their_code


def test_a_finer_voxel_size_gives_the_same_lesion(scan_segmenter, tmp_path):
    volume, labels = (each.repeat(2, 0).repeat(2, 1) for each in scan("new"))
    for modality, values in {"FLAIR": volume, "T1": np.sqrt(volume)}.items():
        save_scan(tmp_path / f"{modality}.nii", values, AFFINE @ np.diag([0.5, 0.5, 1, 1]))
    (prediction,) = farfield.load(scan_segmenter).predict(tmp_path)
    assert farfield.metrics.wmh_scores(prediction.mask, labels)["dice"] > 0.7


def test_a_single_slice_gets_a_mask(scan_segmenter, tmp_path):
    for modality in ("FLAIR", "T1"):
        save_scan(tmp_path / f"in/{modality}.nii", scan("new")[0][..., 1])
    farfield.predict(scan_segmenter, tmp_path / "in", out=tmp_path / "out")
    assert nib.load(tmp_path / "out/FLAIR.nii.gz").shape == (20, 24)


def decoded(tmp_path, images, mask):
    paths = [tmp_path / f"{number}.nii.gz" for number in range(len(images) + 1)]
    for path, image in zip(paths, [*images, mask], strict=True):
        nib.save(image if isinstance(image, nib.Nifti1Image) else nib.Nifti1Image(image, AFFINE), path)
    return decode(Sample("", tuple(paths[:-1]), mask=paths[-1]), Decoding(None))


def test_harmless_oddities_of_nifti_change_nothing(tmp_path):
    volume, labels = scan("a")
    clean = decoded(tmp_path, [volume], labels)
    sloped = nib.Nifti1Image(labels * 0.99995, AFFINE)
    sloped.set_data_dtype(np.int16)
    rounded = nib.Nifti1Image(labels, AFFINE + np.pad(np.full((3, 4), 6e-4), ((0, 1), (0, 0))))
    for image, mask in ((volume, sloped), (volume[..., None], labels[..., None]), (volume, rounded)):
        assert decoded(tmp_path, [image], mask).info == clean.info
    assert clean.info.mask_values == (0, 1, 2) and clean.info.spacing == (3, 1, 1)
    with pytest.raises(farfield.InputError, match=r"1\.nii\.gz .* grid of .*0\.nii\.gz"):
        decoded(tmp_path, [volume], nib.Nifti1Image(labels, AFFINE + np.eye(4, k=3)))


def test_the_slice_axis_comes_from_the_geometry(tmp_path):
    coronal = [nib.Nifti1Image(each, np.diag([1, 5, 1, 1])) for each in scan("a")]
    assert decoded(tmp_path, coronal[:1], coronal[1]).info.shape == (24, 1, 20, 4)


def test_nan_voxels_are_replaced_and_reported(tmp_path):
    volume, labels = scan("a")
    clean = decoded(tmp_path, [volume], labels)
    mended = decoded(tmp_path, [np.where(volume == 0, np.nan, volume)], labels)
    assert np.isfinite(mended.arrays["image"]).all() and "NaN" in mended.info.notes[0] and not clean.info.notes


def test_modalities_on_different_grids_are_resampled_or_refused(tmp_path):
    volume, labels = scan("a")
    finer = nib.Nifti1Image(volume.repeat(2, 0), AFFINE @ np.diag([0.5, 1, 1, 1]))
    image = decoded(tmp_path, [volume, finer], labels).arrays["image"]
    assert np.allclose(image[..., 0], image[..., 1], atol=0.02)
    with pytest.raises(farfield.InputError, match="register them"):
        decoded(tmp_path, [volume, nib.Nifti1Image(volume, AFFINE + 500 * np.eye(4, k=3))], labels)


def test_missing_cut_and_oversized_scans_are_named_before_training(tmp_path, cli):
    data = write_wmh(tmp_path / "data") / "training"
    (data / "Utrecht/0/pre/T1.nii.gz").unlink()
    cut = data / "Singapore/1/pre/FLAIR.nii.gz"
    cut.write_bytes(cut.read_bytes()[:900])
    header = nib.Nifti1Header()
    header.set_data_shape((2000, 2000, 2000))
    (data / "Singapore/2/wmh.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    result = cli("train", data.parent, "--out", tmp_path / "run")
    assert result.status == 2 and not (tmp_path / "run").exists()
    for message in ("0/pre/T1.nii.gz is missing", "1/pre/FLAIR.nii.gz is cut off", "2/wmh.nii.gz has more than"):
        assert message in result.err


def test_wmh_is_split_by_subject_ignores_label_2_and_keeps_overlays(scan_segmenter):
    card, run = read_json(scan_segmenter / "model.json"), scan_segmenter.parent
    assert card["preprocessing"]["masks"] == {"values": [0, 1], "ignore": 2}
    assert (card["source_domains"], card["preprocessing"]["modalities"]) == (
        ["Amsterdam", "Singapore"],
        ["FLAIR", "T1"],
    )
    assert len(read_rows(run / "predictions-val.csv")) == 2 and read_json(run / "result.json")["train_samples"] == 4
    assert (240, 228, 66) in {colour for _, colour in Image.open(run / "overlay-3.png").getcolors(99999)}


def test_stored_scores_are_those_of_the_predicted_masks(scans, scan_segmenter):
    row = read_rows(scan_segmenter.parent / "predictions-test.csv")[0]
    (prediction,) = farfield.load(scan_segmenter, device="cpu").predict(scans / row["path"])
    expected = farfield.metrics.wmh_scores(
        prediction.mask, nib.load(scans / row["path"] / "wmh.nii.gz").get_fdata(), (1, 1, 3)
    )
    assert {name: float(row[name]) for name in expected} == pytest.approx(expected)


def test_a_manifest_with_a_column_for_each_modality_trains_the_same(scans, tmp_path):
    lines = ["path_FLAIR,path_T1,mask,domain"] + [
        f"{mask.parent}/pre/FLAIR.nii.gz,{mask.parent}/pre/T1.nii.gz,{mask},{mask.relative_to(scans).parts[1]}"
        for mask in scans.rglob("wmh.nii.gz")
    ]
    (tmp_path / "list.csv").write_text("\n".join(lines))
    listed = farfield.train(tmp_path / "list.csv", out=tmp_path / "a", **with_settings(TINY_UNET, {"data.ignore": 2}))
    assert weights(listed) == weights(farfield.train(scans, out=tmp_path / "b", **TINY_UNET))
    assert len(farfield.load(listed).predict(tmp_path / "list.csv")) == 9


def test_a_benchmark_prints_five_scores_and_counts_undefined_ones(tmp_path):
    data = write_wmh(tmp_path / "data", modalities=["T1"])
    save_scan(data / "training/Utrecht/0/wmh.nii.gz", np.zeros((20, 24, 4), np.float32))
    report = farfield.benchmark(data, out=tmp_path / "out", methods="erm", targets="Utrecht", **LEARNS)
    assert all(word in str(report) for word in ("H95", "AVD", "Lesion F1", "(1 undefined)", "T1 only"))
    counts = {row["metric"]: row["n"] for row in report.results if row["split"] == "test" and "/" not in row["metric"]}
    assert counts == {"dice": 3, "h95": 2, "avd": 2, "recall": 3, "f1": 3}


def test_a_method_that_cannot_segment_is_refused_by_name(masked_pictures, tmp_path):
    with pytest.raises(farfield.InputError, match="rsc cannot do segmentation"):
        farfield.benchmark(masked_pictures, out=tmp_path / "out", methods="erm,rsc", **TINY_UNET)
    assert not (tmp_path / "out").exists()


def test_a_table_as_out_gets_the_measurements_and_the_masks_lie_beside_it(picture_segmenter, masked_pictures, tmp_path):
    for out in ("folder", "predictions.csv", "predictions.csv"):
        farfield.predict(picture_segmenter, masked_pictures / "c/images", out=tmp_path / out)
    assert read_rows(tmp_path / "predictions.csv") == read_rows(tmp_path / "folder/measurements.csv") != []
    masks, beside = (
        {each.name: each.read_bytes() for each in (tmp_path / out).glob("*.png")}
        for out in ("folder", "predictions-masks")
    )
    assert masks and masks == beside
