"""DICOM, NRRD and MetaImage give what the same scan gives as NIfTI."""

import json
from dataclasses import replace

import imagecodecs
import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from made_up import TINY, TINY_UNET
from pydicom import uid
from pydicom.encaps import encapsulate

import farfield
from farfield.cli.inspection import print_inspection
from farfield.core.settings import DataSettings, Settings
from farfield.data.cache import read_all
from farfield.data.dataset import Dataset, Sample
from farfield.data.decoder import Decoding, decode
from farfield.data.entries import read_data
from farfield.data.inputs import find_samples
from farfield.data.layouts import read_dataset
from farfield.data.preprocessing import Preprocessing
from farfield.data.splits import units_of
from farfield.formats.base import Format
from farfield.formats.files import mask_suffix, read_text
from farfield.formats.registry import FORMATS
from farfield.formats.volumes import Volume
from farfield.tasks import Task

# Arrays are (slices, rows, columns), and the geometry is oblique and in LPS.
SHAPE, SPACING, ORIGIN = (6, 21, 19), np.array([0.8, 0.6, 2.5]), np.array([-11.0, 23.0, 40.0])
AXES = np.array([[0.96, -0.28, 0], [0.28, 0.96, 0], [0, 0, 1]])
MASK = np.zeros(SHAPE, np.uint8)
MASK[1, 5:9, 4:10] = MASK[3:5, 6:10, 4:9] = 1
MASK[4, 12:15, 10:13] = 2
NAME = "Doe^Jane"


def ct(seed=0):
    values = np.full(SHAPE, -1000)
    values[:, 3:18, 2:16] = np.random.default_rng(seed).integers(-20, 20, (6, 15, 14))
    return (values + 100 * MASK.astype(int)).astype(np.int16)


def position(index):
    return ORIGIN + AXES @ (SPACING * (0, 0, index))


def item(**attributes):
    elements = pydicom.Dataset()
    elements.update(attributes)
    return elements


def save_dicom(path, pixels, syntax=uid.ExplicitVRLittleEndian, **attributes):
    usual = {"SOPClassUID": uid.CTImageStorage, "SOPInstanceUID": uid.generate_uid(), "Modality": "CT"}
    usual |= {"PatientName": NAME, "Rows": pixels.shape[-2], "Columns": pixels.shape[-1], "SamplesPerPixel": 1}
    usual |= {"BitsAllocated": 16, "BitsStored": 16, "PixelRepresentation": int(pixels.dtype.kind == "i")}
    usual |= {"PhotometricInterpretation": "MONOCHROME2", "PixelData": pixels.tobytes()}
    elements = item(**usual | attributes)
    if "PixelPaddingValue" in elements:
        elements["PixelPaddingValue"].VR = "SS" if elements.PixelRepresentation else "US"
    elements.file_meta = pydicom.FileMetaDataset()
    elements.file_meta.TransferSyntaxUID = syntax
    path.parent.mkdir(parents=True, exist_ok=True)
    elements.save_as(path, enforce_file_format=True)
    return path


def save_series(folder, values, series="1.2.3", place=position, encode=None, **attributes):
    """The names have no suffix, and are out of order."""
    plane = {"ImageOrientationPatient": AXES.T[:2].ravel().tolist(), "PixelSpacing": SPACING[1::-1].tolist()}
    for index, pixels in enumerate(values):
        own = {"ImagePositionPatient": place(index).round(4).tolist(), "SeriesInstanceUID": series}
        own |= {"PixelData": encapsulate([encode(pixels)])} if encode else {}
        save_dicom(folder / f"{series}.{(index * 5 + 2) % 7}", pixels, **plane | own | attributes)
    return folder


def save_frames(path, frames, slices, each=None, **attributes):
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=AXES.T[:2].ravel().tolist())],
        PixelMeasuresSequence=[item(PixelSpacing=SPACING[1::-1].tolist())],
    )
    groups = [
        item(PlanePositionSequence=[item(ImagePositionPatient=position(index).round(4).tolist())], **more)
        for index, more in zip(slices, each or [{}] * len(slices), strict=True)
    ]
    attributes |= {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": groups}
    return save_dicom(path, frames, NumberOfFrames=len(frames), **attributes)


def save_seg(path, series="1.2.3", segments=(("liver", 1), ("tumour", 2))):
    """Empty frames are left out, and the others do not end with a byte."""
    held = [(n, v, z) for n, (_, v) in enumerate(segments, 1) for z in range(6) if (MASK[z] == v).any()]
    frames = np.stack([MASK[z] == value for _, value, z in held])
    return save_frames(
        path,
        frames,
        [z for _, _, z in held],
        [{"SegmentIdentificationSequence": [item(ReferencedSegmentNumber=number)]} for number, _, _ in held],
        SOPClassUID=uid.SegmentationStorage,
        Modality="SEG",
        BitsAllocated=1,
        BitsStored=1,
        PixelData=np.packbits(frames, bitorder="little").tobytes(),
        SegmentSequence=[item(SegmentNumber=n, SegmentLabel=name) for n, (name, _) in enumerate(segments, 1)],
        ReferencedSeriesSequence=[item(SeriesInstanceUID=series)],
    )


def itk(values):
    image = sitk.GetImageFromArray(values, isVector=values.ndim == 4)
    image.SetSpacing(SPACING.tolist())
    image.SetOrigin(ORIGIN.tolist())
    image.SetDirection(AXES.ravel().tolist())
    return image


def save(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(itk(image) if isinstance(image, np.ndarray) else image, str(path))
    return path


def read(image, mask=None):
    return decode(Sample("x", (image,), mask=mask), Decoding(None))


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("FARFIELD_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return read(save(folder / "a.nii.gz", ct()), save(folder / "a_mask.nii.gz", MASK))


def with_localizer(folder):
    plane = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1], "ImagePositionPatient": [0, 0, 0]}
    save_dicom(folder / "scout.dcm", ct()[0], SeriesInstanceUID="1.2.3", **plane)
    return save_series(folder, ct())


def padded(padding=-3024):
    values = ct()
    values[:, 0] = padding
    return values


def without_preamble(folder):
    for file in save_series(folder, ct()).iterdir():
        bare = pydicom.Dataset(pydicom.dcmread(file))
        pydicom.dcmwrite(file, bare, implicit_vr=True, little_endian=True)
        assert b"DICM" not in file.read_bytes()
    return folder


def spect(folder):
    """The detector holds the place of the first frame, and the others follow it downwards."""
    detector = item(ImagePositionPatient=position(5).tolist(), ImageOrientationPatient=AXES.T[:2].ravel().tolist())
    geometry = {"PixelSpacing": SPACING[1::-1].tolist(), "SpacingBetweenSlices": -SPACING[2]}
    return save_dicom(
        folder / "a.dcm", ct()[::-1], NumberOfFrames=6, DetectorInformationSequence=[detector], **geometry
    )


def lossless_jpeg(pixels):
    return imagecodecs.jpeg8_encode(pixels.view(np.uint16), lossless=True, bitspersample=16)


def jpeg_2000(pixels, bits=16):
    return imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", reversible=True, bitspersample=bits)


SCANS = {
    "series": lambda at: save_series(at, ct()),
    "rescaled": lambda at: save_series(at, (ct() + 1024).astype("u2") * 2, RescaleSlope=0.5, RescaleIntercept=-1024),
    "padded": lambda at: save_series(at, padded()),
    "padding value": lambda at: save_series(at, padded(3000), PixelPaddingValue=3000),
    "no preamble": without_preamble,
    "spect": spect,
    "lossless": lambda at: save_series(at, ct(), encode=lossless_jpeg, syntax=uid.JPEGLosslessSV1),
    "jpeg-ls": lambda at: save_series(
        at, ct(), encode=lambda pixels: imagecodecs.jpegls_encode(pixels.view("u2")), syntax=uid.JPEGLSLossless
    ),
    "jpeg 2000": lambda at: save_series(at, ct(), encode=jpeg_2000, syntax=uid.JPEG2000Lossless),
    "jpeg 2000 without its sign": lambda at: save_series(
        at, ct(), encode=lambda pixels: jpeg_2000(pixels.view("u2") % 2**13, 13), syntax=uid.JPEG2000Lossless
    ),
    "frames": lambda at: save_frames(at / "a.dcm", ct()[[2, 0, 1, 5, 4, 3]], [2, 0, 1, 5, 4, 3]),
    "nrrd": lambda at: save(at / "a.nrrd", ct()),
    "nhdr": lambda at: save(at / "a.nhdr", ct()),
    "mhd": lambda at: save(at / "a.mhd", ct()),
    "permuted": lambda at: save(at / "a.mha", sitk.DICOMOrient(itk(ct()), "IRA")),
}


@pytest.mark.parametrize("kind", SCANS)
def test_a_scan_reads_as_its_nifti_and_its_mask_returns_to_its_grid(kind, clean, tmp_path):
    image = SCANS[kind](tmp_path / "in")
    decoded = read(image, save(tmp_path / "mask.nii.gz", MASK))
    assert decoded.info == clean.info
    assert decoded.info.ct == (True,)
    out = tmp_path / f"out{mask_suffix(image)}"
    assert out.suffix == {"nrrd": ".nrrd", "nhdr": ".nrrd", "mhd": ".mha", "permuted": ".mha"}.get(kind, ".gz")
    decoded.grid.write_mask(out, decoded.grid.from_stack(decoded.arrays["mask"]))
    written, expected = sitk.ReadImage(out), sitk.DICOMOrient(itk(MASK), "IRA" if kind == "permuted" else "LPS")
    assert np.array_equal(sitk.GetArrayFromImage(written), sitk.GetArrayFromImage(expected))
    for part in ("GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(written, part)() == pytest.approx(getattr(expected, part)(), abs=1e-4)


def layered(path, second=MASK == 2):
    image = itk(np.stack([MASK == 1, second], axis=-1).astype(np.uint8))
    for index, name in enumerate(("liver", "tumour")):
        for key, value in {"Name": name, "Layer": index, "LabelValue": 1}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    return save(path, image)


def one_hot(path, layers):
    affine = nib.load(save(path, MASK)).affine
    nib.save(nib.Nifti1Image(np.array(layers, np.uint8).T, affine), path)
    return path


MASKS = {
    "seg": lambda at: save_seg(at / "m.dcm"),
    "cropped": lambda at: save(at / "m.nrrd", itk(MASK)[4:13, 5:15, 1:5]),
    "cropped nifti": lambda at: save(at / "m.nii", sitk.DICOMOrient(itk(MASK)[4:13, 5:15, 1:5], "SAR")),
    "layers": lambda at: layered(at / "m.seg.nrrd"),
    "one-hot": lambda at: one_hot(at / "m.nii.gz", [value == MASK for value in range(3)]),
    "mhd": lambda at: save(at / "m.mhd", sitk.DICOMOrient(itk(MASK), "PIR")),
}


@pytest.mark.parametrize("kind", MASKS)
def test_masks_land_on_the_grid_of_a_series(kind, clean, tmp_path):
    assert read(save_series(tmp_path / "in", ct()), MASKS[kind](tmp_path)).info == clean.info


def test_the_smaller_of_overlapping_segments_is_kept_with_a_note(tmp_path):
    inner = MASK == 1
    inner[2:] = False
    decoded = read(save_series(tmp_path / "in", ct()), layered(tmp_path / "m.seg.nrrd", inner))
    assert np.bincount(decoded.arrays["mask"].ravel())[1:].tolist() == [40, 24]
    assert "overlap" in decoded.info.notes[0]


def cut(path, keep):
    path.write_bytes(path.read_bytes()[:keep])
    return path


def without_voxels(header):
    header.with_suffix(".raw").unlink()
    return header


def of_negative_size(path):
    content = bytearray(path.read_bytes())
    content[42:44] = (-19).to_bytes(2, "little", signed=True)
    path.write_bytes(content)
    return path


FAULTS = {
    r"a\.raw, which is missing": lambda at: without_voxels(save(at / "a.mhd", ct())),
    r"b\.raw, which is missing": lambda at: without_voxels(save(at / "b.nhdr", ct())),
    "states 2,000,000,000 frames": lambda at: save_dicom(at / "a.dcm", ct(), NumberOfFrames=2 * 10**9),
    r"impossible shape \(-19": lambda at: of_negative_size(save(at / "a.nii", ct())),
    "missing slice or uneven gaps": lambda at: save_series(at, ct(), place=lambda i: position(i + (i > 3))),
    "gantry tilt": lambda at: save_series(at, ct(), place=lambda i: position(i) + np.array([0, 0.5 * i, 0])),
    "several slices at one position": lambda at: save_series(at, ct(), place=lambda i: position(i // 2)),
    "transfer syntax 'MPEG2": lambda at: save_series(at, ct(), encode=bytes, syntax=uid.MPEG2MPML),
    r"1\.2\.3\.2 is cut off": lambda at: cut(save_series(at, ct()) / "1.2.3.2", -50).parent,
    r"1\.2\.3\.6 is cut off": lambda at: cut(save_series(at, ct()) / "1.2.3.6", 300).parent,
    r"a\.mha is cut off": lambda at: cut(save(at / "a.mha", ct()), -50),
    r"a\.nrrd is cut off": lambda at: cut(save(at / "a.nrrd", ct()), -50),
    "does not place its frames": lambda at: save_dicom(at / "film.dcm", ct(), NumberOfFrames=6),
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_refused_by_name(message, tmp_path):
    with pytest.raises(farfield.InputError, match=message):
        read(FAULTS[message](tmp_path))


def test_a_localizer_is_left_out_and_named(clean, tmp_path):
    info = read(with_localizer(tmp_path)).info
    assert info.digest == clean.info.digest and "left out: scout.dcm" in info.notes[0]


def test_layers_without_a_background_are_not_taken_for_one_hot(tmp_path):
    with pytest.raises(farfield.InputError, match="2 volumes that are not one-hot"):
        read(save(tmp_path / "a.nii", ct()), one_hot(tmp_path / "m.nii", [MASK == 1, MASK == 2]))


def test_a_mask_may_lie_on_the_qform_of_a_registered_scan(clean, tmp_path):
    scan, mask = nib.load(save(tmp_path / "native.nii", ct())), save(tmp_path / "m.nii", MASK)
    scan.set_sform(scan.affine + 4 * np.eye(4, k=3), "aligned")
    nib.save(scan, tmp_path / "a.nii")
    assert read(tmp_path / "a.nii", mask).info == clean.info
    scan.set_qform(None)
    nib.save(scan, tmp_path / "a.nii")
    with pytest.raises(farfield.InputError, match="does not lie on the grid"):
        read(tmp_path / "a.nii", mask)


def in_units(path, values, unit, factor):
    image = itk(values)
    image.SetSpacing((SPACING * factor).tolist())
    image.SetOrigin((ORIGIN * factor).tolist())
    line = f'\nspace units: "{unit}" "{unit}" "{unit}"' if unit else ""
    path.write_bytes(save(path, image).read_bytes().replace(b"\nspace origin", f"{line}\nspace origin".encode()))
    return path


@pytest.mark.parametrize(("unit", "factor"), [("microns", 1000), ("µm", 1000), ("nm", 1e6), ("cm", 0.1), ("mm", 1)])
def test_nrrd_counts_in_its_units(unit, factor, clean, tmp_path):
    assert read(in_units(tmp_path / "a.nrrd", ct(), unit, factor), save(tmp_path / "m.nii", MASK)).info == clean.info


def test_masks_of_a_scan_in_microns_keep_its_numbers(tmp_path):
    image = in_units(tmp_path / "a.nrrd", ct(), "microns", 0.5)
    decoded = read(image, in_units(tmp_path / "m.nrrd", MASK, "", 0.5))
    assert decoded.info.spacing == (0.00125, 0.0004, 0.0003)
    decoded.grid.write_mask(tmp_path / "out.nrrd", decoded.grid.from_stack(decoded.arrays["mask"]))
    assert sitk.ReadImage(tmp_path / "out.nrrd").GetSpacing() == pytest.approx(SPACING / 2)
    assert read(tmp_path / "out.nrrd").info.spacing == decoded.info.spacing
    assert decode(Sample("x", (image,)), Decoding(None, raw_values=True)).info.spacing == (1.25, 0.4, 0.3)


def test_a_mask_of_other_voxels_is_never_stretched(tmp_path):
    with pytest.raises(farfield.InputError, match="does not lie on the grid"):
        read(save_series(tmp_path / "in", ct()), save(tmp_path / "m.nrrd", itk(MASK)[::2, ::2]))


def test_a_mask_chooses_among_series_or_they_are_listed(clean, tmp_path):
    folder = save_series(tmp_path / "in", ct(1), "1.1", SeriesNumber=4)
    save_series(folder, ct(), SeriesNumber=7)
    assert read(folder, save_seg(tmp_path / "m.dcm")).info == clean.info
    with pytest.raises(farfield.InputError, match=r"several series.*series-4 \(6 slices.*series-7"):
        read(folder, save(tmp_path / "m.nrrd", MASK))
    samples, _ = find_samples(folder, Preprocessing(size=16, spacing=(1, 1)))
    assert [(each.images[0].name, len(each.files)) for each in samples] == [("series-4", 6), ("series-7", 6)]
    assert read(samples[1].images[0]).info.digest == clean.info.digest
    save_series(folder, ct(1), "1.1", lambda index: position(2 * index), SeriesNumber=4)
    assert read(folder, tmp_path / "m.nrrd").info == clean.info


def test_single_frames_are_pictures_of_one_polarity(tmp_path):
    pixels = np.random.default_rng(0).integers(4096, size=(20, 24)).astype(np.uint16)
    usual = {"Modality": "DX", "BitsStored": 12, "SeriesInstanceUID": "1.2"}
    one = save_dicom(tmp_path / "a/ill/1.dcm", pixels, **usual)
    other = save_dicom(tmp_path / "a/ill/2", 4095 - pixels, PhotometricInterpretation="MONOCHROME1", **usual)
    png = save(tmp_path / "a/well/3.png", sitk.GetImageFromArray(pixels))
    assert read(one).info.digest == read(other).info.digest == read(png).info.digest
    found = farfield.inspect(tmp_path)
    assert (found["task"], found["counts"]) == ("classification", {"a": {"ill": 2, "well": 1}})
    assert found["measures"]["a"]["shape"]["median"] == [24, 20]
    marked = (pixels > 2000).astype(np.uint8)
    mask = save(tmp_path / "m.nrrd", sitk.GetImageFromArray(marked))
    assert np.array_equal(read(one, mask).arrays["mask"][0], marked)


GREY = np.random.default_rng(0).integers(256, size=(20, 24)).astype(np.uint8)
GREY[0, :2] = 0, 255


def deep(bits, grey=GREY):
    return np.rint(grey * ((2**bits - 1) / 255)).astype(np.uint16)


def table(entries, bits):
    return [item(LUTDescriptor=[len(entries), 0, bits], LUTData=entries.astype("<u2").tobytes())]


def radiograph(path, pixels, **attributes):
    return save_dicom(path, pixels, **{"Modality": "DX", "SOPClassUID": uid.SecondaryCaptureImageStorage} | attributes)


def seen_together(*paths, **rules):
    """The pixels that a model of these pictures sees."""
    dataset, settings = Dataset("", [Sample(path.name, (path,), label="x") for path in paths]), DataSettings()
    entries = read_all(dataset.samples, Decoding(None))[0]
    rule = Preprocessing.from_sources(entries, dataset, settings, 16).model_copy(update=rules)
    return [decode(each, replace(rule.decoding, size=None)).arrays["image"][0] for each in dataset.samples]


REVERSED = {"PhotometricInterpretation": "MONOCHROME1"}
WINDOW = {"WindowCenter": [1000 + 511, 7], "WindowWidth": [1021, 9]}  # from 1000.5 to 2020.5
RADIOGRAPHS = {
    "14 bits": (deep(14), {"BitsStored": 14}),
    "15 bits": (deep(15), {"BitsStored": 15}),
    "16 bits": (deep(16), {}),
    "12 bits in 16": (deep(12), {}),
    "reversed, 12 bits in 16": (4095 - deep(12), REVERSED),
    "window": (1000 + 4 * GREY.astype("u2"), WINDOW),
    "reversed window": (2021 - 4 * GREY.astype("u2"), WINDOW | REVERSED),
    "rescaled window": (2 * GREY.astype("i2") - 9, WINDOW | {"RescaleSlope": 2, "RescaleIntercept": 1018}),
    "modality table": (255 - GREY.astype("u2"), {"ModalityLUTSequence": table(deep(16, np.arange(256)[::-1]), 16)}),
    "display table": (255 - GREY.astype("u2"), {"VOILUTSequence": table(deep(12, np.arange(256)[::-1]), 12)}),
    "padding": (np.where(GREY, deep(12), 65535), {"PixelPaddingValue": 65535}),
    "reversed padding": (np.where(GREY, 2021 - 4 * GREY.astype("u2"), 0), WINDOW | REVERSED | {"PixelPaddingValue": 0}),
}


@pytest.mark.parametrize(("pixels", "attributes"), RADIOGRAPHS.values(), ids=RADIOGRAPHS)
def test_a_radiograph_is_seen_as_its_header_says_to_show_it(pixels, attributes, tmp_path):
    usual = radiograph(tmp_path / "a.dcm", deep(12), BitsStored=12)
    for seen in seen_together(usual, radiograph(tmp_path / "b.dcm", pixels, **attributes)):
        assert np.array_equal(seen[..., 0], GREY)


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_windows_agree_with_pydicom(function, tmp_path):
    path = radiograph(tmp_path / "a.dcm", GREY.astype("u2"), WindowCenter=99, WindowWidth=40, VOILUTFunction=function)
    expected = pydicom.pixels.apply_windowing(GREY, pydicom.dcmread(path)) / 257
    assert np.abs(seen_together(path)[0][..., 0] - expected).max() < 0.501


def test_no_window_touches_ct_a_mask_or_a_model_of_raw_values(tmp_path):
    window = {"WindowCenter": 40, "WindowWidth": 9}
    assert np.array_equal(seen_together(save_dicom(tmp_path / "ct.dcm", deep(12), **window))[0][..., 0], GREY)
    path = radiograph(tmp_path / "a.dcm", deep(12), BitsStored=14, **window)
    assert np.array_equal(seen_together(path, raw_values=True, white=4095, floats=False)[0][..., 0], GREY)
    mask = radiograph(tmp_path / "m.dcm", (GREY > 99).astype("u2"), BitsStored=12, **window)
    assert read(path, mask).info.mask_values == (0, 1)
    entries = read_all([Sample("x", (path,))], Decoding(16))[0]
    new, old = Preprocessing(size=16), Preprocessing(size=16, raw_values=True)
    assert new.pixels_key(entries[0]) != old.pixels_key(entries[0])
    assert old.prepare(new.prepare(entries))[0].info.levels[0].most == 4095


def test_compressed_pictures(tmp_path):
    rgb = np.dstack([GREY, GREY[::-1], 255 - GREY])
    colour = {"SamplesPerPixel": 3, "PlanarConfiguration": 0, "BitsAllocated": 8, "BitsStored": 8}
    as_is = {"lossless": True, "colorspace": "RGB", "outcolorspace": "RGB"}
    ybr = pydicom.pixels.convert_color_space(rgb, "RGB", "YBR_FULL")
    for syntax, frame, space in (
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode(rgb), "RGB"),
        (uid.JPEG2000Lossless, jpeg_2000(rgb, 8), "YBR_RCT"),
        (uid.JPEGLosslessSV1, imagecodecs.jpeg8_encode(rgb, **as_is), "RGB"),
        (uid.JPEGLosslessSV1, imagecodecs.jpeg8_encode(ybr, **as_is), "YBR_FULL"),
    ):
        stored = {"PixelData": encapsulate([frame]), "PhotometricInterpretation": space}
        (seen,) = seen_together(radiograph(tmp_path / f"{syntax}{space}.dcm", GREY, syntax=syntax, **colour | stored))
        assert np.abs(seen - rgb.astype(int)).max() <= (1 if space == "YBR_FULL" else 0)
    stored = {"PixelData": encapsulate([imagecodecs.jpeg8_encode(deep(12), level=100, bitspersample=12)])}
    path = radiograph(tmp_path / "a.dcm", GREY, syntax=uid.JPEGExtended12Bit, BitsStored=12, **stored)
    assert np.array_equal(seen_together(path)[0][..., 0], GREY)


def test_a_segmentation_of_a_radiograph_has_no_positions(tmp_path):
    frames = np.stack([GREY < 50, GREY > 200])
    mask = save_dicom(
        tmp_path / "m.dcm",
        frames,
        Modality="SEG",
        NumberOfFrames=2,
        BitsAllocated=1,
        BitsStored=1,
        PixelData=np.packbits(frames, bitorder="little").tobytes(),
        SegmentSequence=[item(SegmentNumber=n, SegmentLabel=f"lung {n}") for n in (1, 2)],
        PerFrameFunctionalGroupsSequence=[
            item(SegmentIdentificationSequence=[item(ReferencedSegmentNumber=n)]) for n in (1, 2)
        ],
    )
    assert np.array_equal(
        read(radiograph(tmp_path / "a.dcm", deep(16)), mask).arrays["mask"][0], frames[0] + 2 * frames[1]
    )


@pytest.mark.parametrize(
    ("encoding", "labels"), [("utf-8", "猫狗鸟"), ("utf-8-sig", "猫狗鸟"), ("utf-16", "猫狗鸟"), ("cp1252", "é€ß")]
)
def test_text_is_read_by_its_mark_or_as_utf_8_or_as_windows_1252(encoding, labels, tmp_path):
    text = "path,label\r\n" + "".join(f"{n}.png,{label}\r\n" for n, label in enumerate(labels))
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.csv") == text


class NpyPictures(Format):
    suffixes = (".npy",)

    def read_picture(self, source):
        return np.load(source.path)


class NpyScans(Format):
    suffixes = (".vol.npz",)
    scans = True

    def read_scan(self, source, most_volumes):
        voxels = np.load(source.path)["arr_0"]
        return Volume(nib.Nifti1Image(voxels, np.diag([1, 1, 3, 1])), voxels[None])


def test_formats_that_are_appended_to_the_list_train_and_predict(tmp_path, request):
    for each in (NpyPictures(), NpyScans()):
        FORMATS.append(each)
        request.addfinalizer(FORMATS.pop)
    for folder in ("pictures/a/0", "pictures/a/1", "scans/images", "scans/masks"):
        (tmp_path / folder).mkdir(parents=True)
    for n in range(4):
        np.save(tmp_path / f"pictures/a/{n % 2}/{n}.npy", np.roll(GREY, n))
        np.savez(tmp_path / f"scans/images/{n}.vol.npz", ct(n).T)
        np.savez(tmp_path / f"scans/masks/{n}.vol.npz", MASK.T)
    model = farfield.train(tmp_path / "pictures", out=tmp_path / "one", **TINY | {"steps": 1, "method": "erm"})
    file, array = farfield.load(model).predict([tmp_path / "pictures/a/0/0.npy", GREY])
    assert file.probabilities == pytest.approx(array.probabilities)
    model = farfield.train(tmp_path / "scans", out=tmp_path / "two", **TINY_UNET | {"steps": 1, "method": "erm"})
    farfield.predict(model, tmp_path / "scans/images", out=tmp_path / "out")
    assert nib.load(tmp_path / "out/3.nii.gz").shape == MASK.T.shape


LAYOUTS = {
    "folders": ("{site}/images/p.{n}", "{site}/masks/p.{n}.nrrd"),
    "deeper": ("{site}/images/p{n}/study/ct", "{site}/masks/p{n}_mask.mhd"),
    "beside": ("{site}/case{n}/ct", "{site}/case{n}/mask.nrrd"),
    "among": ("{site}/case{n}", "{site}/case{n}/label.dcm"),
    "each in a folder": ("{site}/case{n}/image", "{site}/case{n}/seg/label.nrrd"),
    "archive": ("{site}/patient{n}/2-AXIAL-{n}", "{site}/patient{n}/300-Segmentation/1-1.dcm"),
    "manifest": ("{site}/x{n}", "elsewhere/{n}.nrrd"),
}


def write_cases(root, layout="folders"):
    rows = ["path,mask,domain"]
    for n, site in enumerate("aaabb"):
        image, mask = (each.format(site=site, n=n) for each in LAYOUTS[layout])
        save_series(root / image, ct(n), f"1.{n}", PatientID=f"MRN{n // 2}")
        save_seg(root / mask, f"1.{n}") if mask.endswith(".dcm") else save(root / mask, MASK)
        rows.append(f"{image},{mask},{site}")
    if layout == "manifest":
        (root / "list.csv").write_text("\n".join(rows))
    return root / "list.csv" if layout == "manifest" else root


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_series_is_one_scan_in_every_layout(layout, clean, tmp_path):
    path, settings = write_cases(tmp_path, layout), DataSettings()
    dataset = read_dataset(path, settings)
    entries = read_data(path, dataset, settings, 16).entries
    assert [entry.sample.domain for entry in entries] == list("aaabb")
    assert entries[0].info == clean.info
    assert units_of(entries) == [[0, 1], [2, 3], [4]]
    on_disk = {file for file in tmp_path.rglob("*") if file.is_file()} - {path}
    assert {file for sample in dataset.samples for file in sample.files} == on_disk
    samples, problems = find_samples(path, Preprocessing.from_sources(entries, dataset, settings, 16))
    assert [read(each.images[0]).info.digest for each in samples] == [entry.info.digest for entry in entries]
    assert not problems


def test_inspect_measures_each_site_and_shows_no_identifier(tmp_path, capsys):
    found = farfield.inspect(write_cases(tmp_path))
    site = found["measures"]["b"]
    assert (site["spacing"]["median"], site["shape"]["median"]) == ([0.8, 0.6, 2.5], [19, 21, 6])
    assert site["intensities"] == [[-1000, max(ct(3).max(), ct(4).max())]]
    assert site["objects"]["1"] == pytest.approx({"count": 4, "least": 0.0288, "median": 0.0288, "most": 0.048})
    assert list(found["shared_patients"].values()) == [["a", "b"]]
    print_inspection(found, as_json=False)
    shown = capsys.readouterr().out
    assert "0.8×0.6×2.5" in shown
    assert "0.0288 (0.0288 to 0.048) ml" in shown
    secrets = ["MRN", "Doe", *(sample.patient for sample in read_dataset(tmp_path, DataSettings()).samples)]
    assert not any(secret in shown + json.dumps(found) for secret in secrets)


def test_segments_are_matched_by_name(clean, tmp_path):
    for n, segments in enumerate([(("liver", 1), ("tumour", 2)), (("Tumour", 2), ("liver", 1))]):
        save_series(tmp_path / f"images/{n}", ct(n))
        save_seg(tmp_path / f"masks/{n}.dcm", segments=segments)
    dataset = read_dataset(tmp_path, DataSettings())
    assert dataset.class_names == {0: "background", 1: "liver", 2: "tumour"}
    assert {decode(each, Decoding(None)).info.mask_digest for each in dataset.samples} == {clean.info.mask_digest}
    other_model = Decoding(None, classes=(("background", 0), ("Tumour", 3), ("Liver", 5)))
    assert decode(dataset.samples[0], other_model).info.mask_values == (0, 3, 5)


def test_masks_in_a_folder_of_their_own(tmp_path):
    write_cases(tmp_path)
    masks = (tmp_path / "a/masks").rename(tmp_path / "drawn")
    (masks / "p.2.nrrd").unlink()
    dataset = read_dataset(tmp_path / "a/images", DataSettings(), masks=masks)
    assert [(each.images[0].name, each.mask.name) for each in dataset.samples] == [
        (f"p.{n}", f"p.{n}.nrrd") for n in (0, 1)
    ]
    assert "p.2 has no mask" in dataset.problems[0]


def prepared(root, values, **given):
    for n, each in enumerate(values):
        save(root / f"imagesTr/c{n}_0000.nii.gz", each)
        save(root / f"labelsTr/c{n}.nii.gz", MASK)
    settings = DataSettings(**given)
    data = read_data(root, read_dataset(root, settings), settings, 16)
    preprocessing = Preprocessing.from_sources(data.entries, data.dataset, settings, 16)
    return preprocessing, preprocessing.prepare(data.entries)


def test_ct_keeps_its_units_through_the_window_of_the_foreground(tmp_path):
    brighter = np.where((MASK == 0) & (ct() > -500), ct() + 300, ct())
    preprocessing, entries = prepared(tmp_path, [ct(), brighter])
    ((low, high),) = preprocessing.ct_windows
    assert (low, high) == pytest.approx((ct()[MASK > 0].min(), ct()[MASK > 0].max()), abs=1)
    for entry in entries:
        stored = nib.as_closest_canonical(nib.load(entry.sample.images[0])).get_fdata().transpose(2, 0, 1)
        assert entry.read()[..., 0] == pytest.approx(np.interp(stored, (low, high), (-2, 2)), abs=2e-3)
    assert "Hounsfield" in preprocessing.describe_voxels()
    assert Preprocessing.model_validate_json(preprocessing.model_dump_json()) == preprocessing


def test_ct_that_lost_its_intercept_is_refused(tmp_path):
    rule = prepared(tmp_path, [ct()])[0]
    with pytest.raises(farfield.InputError, match="not in Hounsfield units"):
        decode(Sample("x", (save(tmp_path / "a.nii", ct() + 1024),)), rule.decoding)


def test_what_counts_as_ct(tmp_path):
    assert prepared(tmp_path, [ct()], ct=False)[0].ct_windows == ()
    assert prepared(tmp_path, [ct()], ct_window="-150,250")[0].ct_windows == ((-150, 250),)
    signed = np.random.default_rng(0).integers(-1100, 1100, SHAPE).astype(np.int16)
    assert prepared(tmp_path, [signed])[0].ct_windows == ()
    assert prepared(tmp_path, [signed], ct=True)[0].ct_windows
    card = {"labels": {"background": 0, "liver": 1, "tumour": 2}, "channel_names": {"0": "CT"}}
    (tmp_path / "dataset.json").write_text(json.dumps(card))
    assert prepared(tmp_path, [signed])[0].ct_windows


def test_ct_with_one_answer_is_windowed_too(tmp_path):
    def windows(values, **given):
        save(tmp_path / "ill/a.nii.gz", values), save(tmp_path / "well/b.nii.gz", values + 1)
        settings = Settings(data=given, model={"dimensions": 3})
        data = read_data(tmp_path, read_dataset(tmp_path, settings.data), settings.data, 16)
        return Task.preprocessing_of(data.entries, data.dataset, settings).ct_windows

    assert windows(ct()) == ((-1000, 400),)
    assert windows(ct(), ct_window="0,80") == ((0, 80),)
    found = farfield.inspect(tmp_path)  # it reads the folders as training does
    assert found["counts"] == {"all": {"ill": 1, "well": 1}} and "from -1000 to 400 HU" in " ".join(found["warnings"])
    assert windows(ct(), ct=False) == windows(ct() + 1024) == ()


def test_a_model_of_series_predicts_and_evaluates(tmp_path):
    data, out = write_cases(tmp_path / "data"), tmp_path / "out"
    model = farfield.train(data, out=tmp_path / "run", target="b", **TINY_UNET | {"steps": 2})
    farfield.predict(model, [data / "b/images", save(data / "b/one.mhd", ct(3))], out=out, device="cpu")
    masks = [sitk.GetArrayFromImage(sitk.ReadImage(out / name)) for name in ("images/p.3.nii.gz", "one.mha")]
    assert masks[0].shape == SHAPE
    assert np.array_equal(*masks)
    apart = farfield.evaluate(model, data / "b/images", masks=data / "b/masks", device="cpu")
    (data / "b/one.mhd").unlink()
    assert apart["dice"] == farfield.evaluate(model, data, target="b", device="cpu")["dice"]
    assert (apart["n"], apart["left_out"]) == (1, 1)  # one of the two patients was also scanned at a source
    written = [file.read_bytes() for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert not any(NAME.encode() in each for each in written)
