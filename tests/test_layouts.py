"""Each layout and each way of saving one, against the clean folders."""

import json
import shutil
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from made_up import TINY, pixels, read_json, read_rows, save, weights, write_pictures
from PIL import Image

import farfield
from farfield.core.settings import DataSettings
from farfield.data import layouts
from farfield.data.dataset import Dataset, Sample
from farfield.data.inputs import find_samples
from farfield.data.layouts import Layout, read_dataset
from farfield.data.preprocessing import Preprocessing
from farfield.storage.files import write_csv

DOMAINS, CLASSES = ("Real World", "São Paulo", "x"), ("café", "dog")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("clean") / "data", DOMAINS, CLASSES, count=4)


@pytest.fixture
def data(clean, tmp_path):
    return Path(shutil.copytree(clean, tmp_path / "data"))


def table(root):
    return [
        [file.relative_to(root).as_posix(), file.parent.name, file.parent.parent.name]
        for file in sorted(root.rglob("*.png"))
    ]


def write_manifest(
    root, header=("path", "label", "domain"), rows=None, separator=",", above="", encoding="utf-8", end="\n"
):
    lines = [separator.join(row) for row in (header, *(rows or table(root)))]
    (root / "list.csv").write_bytes((above + end.join(lines) + end).encode(encoding))
    return root / "list.csv"


def write_parquet(root, file):
    import pyarrow as pa
    import pyarrow.parquet as pq

    names = list(reversed(CLASSES))
    rows = [
        {
            "image": {"bytes": (root / path).read_bytes(), "path": Path(path).name},
            "domain": domain,
            "label": names.index(label),
        }
        for path, label, domain in reversed(table(root))
    ]
    features = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    file.parent.mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps(features)}), file, row_group_size=5)


def described(data, **settings):
    dataset = read_dataset(data, DataSettings(**settings))
    assert not dataset.problems
    return sorted((each.domain, each.label, each.images[0].read_bytes()) for each in dataset.samples)


def test_folders_parquet_and_manifests_train_to_identical_weights(clean, data, tmp_path):
    def train(path, name):
        return weights(farfield.train(path, out=tmp_path / name, target="x", **TINY))

    expected = train(clean, "folders")
    write_parquet(clean, tmp_path / "hub/data/train-00000-of-00001.parquet")
    assert train(tmp_path / "hub", "parquet") == expected
    for encoding in ("utf-8", "cp1252", "utf-16"):
        manifest = write_manifest(
            data, separator=";", above="Our pictures, 2024;;\r\n\r\n", encoding=encoding, end="\r\n"
        )
        assert train(manifest, encoding) == expected
        assert read_json(tmp_path / encoding / "model/model.json")["classes"] == list(CLASSES)


MANIFESTS = {
    "tabs": lambda root: {"separator": "\t"},
    "byte order mark": lambda root: {"encoding": "utf-8-sig"},
    "excel's sep line": lambda root: {"separator": ";", "above": "sep=;\n"},
    "empty rows": lambda root: {"end": "\n,,\n\n"},
    "header's case": lambda root: {"header": (" Path", "LABEL ", "Domain")},
    "spaces": lambda root: {"separator": " , "},
    "quotes": lambda root: {"rows": [[f'"{cell}"' for cell in row] for row in table(root)]},
    "backslashes": lambda root: {"rows": [[".\\" + path.replace("/", "\\"), *rest] for path, *rest in table(root)]},
    "paths' case": lambda root: {"rows": [[path.upper(), *rest] for path, *rest in table(root)]},
    "absolute paths": lambda root: {"rows": [[str(root / path), *rest] for path, *rest in table(root)]},
}


@pytest.mark.parametrize("saved", MANIFESTS.values(), ids=MANIFESTS)
def test_a_manifest_as_people_save_it(saved, data, clean):
    assert described(write_manifest(data, **saved(data))) == described(clean)


def test_columns_under_other_names_are_mapped_and_unused_ones_named(data, clean):
    rows = [[*row, str(number // 2)] for number, row in enumerate(table(data))]
    manifest = write_manifest(data, ("file", "label", "hospital", "patient_id"), rows)
    with pytest.raises(farfield.InputError, match=r"no column 'path'.*file, label.*data\.path"):
        farfield.inspect(manifest)
    assert described(manifest, path="file", domain="hospital") == described(clean)
    warnings = " ".join(farfield.inspect(manifest, settings={"data.path": "file", "data.group": "none"})["warnings"])
    assert "not used: patient_id." in warnings and "'hospital' names the site" in warnings


def with_columns(data, **columns):
    """Each column is a function of the row's number and domain."""
    rows = [[*row[:2], *(str(cell(n, row[2])) for cell in columns.values())] for n, row in enumerate(table(data))]
    return write_manifest(data, ("path", "label", *columns), rows)


@pytest.mark.parametrize(
    ("patient", "site"), [("patient", "site"), ("Patient ID", "Hospital"), ("subject", "centre_id")]
)
def test_columns_that_plainly_name_the_patient_and_the_site_are_used(patient, site, data, clean):
    manifest = with_columns(data, **{patient: lambda n, d: n // 2, site: lambda n, d: d, "patient_age": lambda n, d: 9})
    assert described(manifest) == described(clean)
    assert [each.group for each in read_dataset(manifest, DataSettings()).samples] == [str(n // 2) for n in range(24)]
    assert find_samples(manifest, Preprocessing(size=16))[0][5].group == "2"
    without = read_dataset(manifest, DataSettings(group=None, domain=None)).samples
    assert {(each.group, each.domain) for each in without} == {(None, "all")}


def test_no_patient_of_a_manifest_both_trains_and_validates(data, tmp_path):
    manifest = with_columns(data, patient=lambda n, d: n // 2, domain=lambda n, d: d)
    farfield.train(manifest, out=tmp_path / "run", method="erm", **TINY)
    validated = {row["path"] for row in read_rows(tmp_path / "run/predictions-val.csv")}
    patients = [row["patient"] for row in read_rows(manifest) if row["path"] in validated]
    assert patients and all(patients.count(each) == 2 for each in patients)


@pytest.mark.parametrize(
    ("role", "one", "other"),
    [("group", "patient", "case_id"), ("group", "group", "subject"), ("domain", "site", "clinic")],
)
def test_of_two_such_columns_the_user_chooses(role, one, other, data):
    manifest = with_columns(data, **{one: lambda n, d: "first", other: lambda n, d: "second"})
    with pytest.raises(farfield.InputError, match=rf"{one}, {other}.*data\.{role}=COLUMN"):
        read_dataset(manifest, DataSettings())
    assert getattr(read_dataset(manifest, DataSettings(**{role: other})).samples[0], role) == "second"
    assert len(find_samples(manifest, Preprocessing(size=16))[0]) == 24


@pytest.mark.parametrize(
    ("patient", "same", "apart", "taken"),
    [
        (lambda n, d: n % 8 // 2 + 1, 4, 12, None),  # each site counts from 1, or the same people went to all
        (lambda n, d: f"MRN8100{n % 8 // 2}", 4, 12, 4),  # all patients went to all sites
        (lambda n, d: n % 23, 23, 24, 23),  # one moved
    ],
)
def test_an_id_at_two_sites(patient, same, apart, taken, data):
    manifest = with_columns(data, patient=patient, domain=lambda n, d: d)
    for global_ids, expected in ((True, same), (False, apart), (None, taken)):
        if expected is None:
            with pytest.raises(farfield.InputError, match=r"1, 2, 3 and 1 more.*global_ids=true.*global_ids=false"):
                read_dataset(manifest, DataSettings())
            continue
        dataset = read_dataset(manifest, DataSettings(global_ids=global_ids))
        assert len({each.group for each in dataset.samples}) == expected
        assert ("data.global_ids=false" in " ".join(dataset.notices)) == (global_ids is None)


def test_our_own_tables_read_back_with_their_names(tmp_path):
    rows = [("=a.png", "+"), ("-b.png", "-"), ("@c.png", "=1+1"), ("'=d.png", "'x")]
    for name, _ in rows:
        save(tmp_path / name, pixels("a", 0, 0))
    write_csv(tmp_path / "list.csv", ["path", "label"], rows)
    assert [(each.name, each.label) for each in read_dataset(tmp_path / "list.csv", DataSettings()).samples] == rows


def test_a_new_layout_is_one_entry_and_two_that_fit_are_settled_by_name(data, clean, monkeypatch):
    def read(listing):
        samples = [Sample(image.name, (image,), label=str(n / 10)) for n, image in enumerate(listing.images)]
        return Dataset("toy", samples, named_task="counting")

    toy = Layout("toy", lambda listing: listing.root / "toy.marker" in listing.others, read)
    monkeypatch.setattr(layouts, "LAYOUTS", [*layouts.LAYOUTS, toy])
    assert described(data) == described(clean)
    (data / "toy.marker").touch()
    found = farfield.inspect(data)
    assert (found["layout"], found["task"], found["problems"]) == ("toy", "counting", [])
    (data / "x_train.txt").write_text("x/dog/0.png 1")
    with pytest.raises(farfield.InputError, match=r"data\.layout=split-lists or --set data\.layout=toy"):
        farfield.inspect(data)
    assert len(described(data, layout="split-lists")) == 1 and described(data, layout="classes") == described(clean)
    with pytest.raises(farfield.InputError, match="did you mean 'masks'"):
        described(data, layout="mask")
    for layout in ("masks", "manifest", "parquet", "wmh"):
        with pytest.raises(farfield.InputError, match=r"holds no"):
            described(data, layout=layout)


def test_tensors_and_batches_give_what_their_files_give(classifier, pictures):
    model, files = farfield.load(classifier), sorted(pictures.glob("a/*/[01].png"))
    expected = [each.probabilities for each in model.predict(files)]
    batch = np.stack([Image.open(file) for file in files])
    tensor = torch.from_numpy(batch).permute(0, 3, 1, 2)
    for inputs in (batch, tensor, (tensor / 255).requires_grad_(), [tensor[0], tensor[1:] / 255]):
        assert [each.probabilities for each in model.predict(inputs)] == expected
    assert model.predict(tensor[2])[0].probabilities == pytest.approx(expected[2], abs=1e-5)
    for wrong, cause in ((tensor / 64 - 2, "do not normalize"), (torch.from_numpy(batch), r"\(C, H, W\)")):
        with pytest.raises(farfield.InputError, match=cause):
            model.predict(wrong)


def test_a_folder_is_read_by_its_manifest_unless_it_has_a_layout_of_its_own(data, clean, tmp_path):
    for number, (path, _, domain) in enumerate(table(data)):
        (tmp_path / "flat/images" / domain).mkdir(parents=True, exist_ok=True)
        shutil.copy(data / path, tmp_path / f"flat/images/{domain}/{number}.png")
    write_manifest(tmp_path / "flat", rows=[[f"images/{d}/{n}.png", c, d] for n, (_, c, d) in enumerate(table(data))])
    assert described(tmp_path / "flat") == described(clean)
    write_pictures(tmp_path / "faces/images", "ab", ("masks", "none"), count=1)
    (tmp_path / "faces/notes.csv").write_text("site,camera\n")
    assert farfield.inspect(tmp_path / "faces")["layout"] == "domain and class folders"


def test_all_bad_rows_are_listed_with_their_numbers(data, cli, tmp_path):
    rows = table(data)
    rows[1][0], rows[4][1], rows[5][1] = "gone.png", "", "dog\0"
    result = cli("train", write_manifest(data, rows=rows, above="Title\n"), "--out", tmp_path / "run")
    assert result.status == 2 and not (tmp_path / "run").exists()
    assert "row 4: gone.png does not exist" in result.err and "row 7: 'label' is empty" in result.err
    assert "row 8: 'label' holds a line break or control character" in result.err


def test_clutter_wrappers_and_link_loops_change_nothing(data, clean):
    for folder in (data, data / "x", data / "x/dog"):
        for name in (".DS_Store", "._0.png", "Thumbs.db", "README.md"):
            (folder / name).write_text("clutter")
        for name in (".ipynb_checkpoints", "__MACOSX"):
            save(folder / name / "dog/0.png", pixels("z", 0, 0))
    (data / "x/dog/loop").symlink_to(data)
    (data / "x/dog/up").symlink_to(data.parent)
    assert described(data) == described(data.parent) == described(clean)
    assert farfield.inspect(data)["warnings"] == []


def test_a_read_only_folder_is_not_written_to(data, tmp_path):
    folders = [data, *(each for each in data.rglob("*") if each.is_dir())]
    before = sorted(data.rglob("*"))
    for folder in folders:
        folder.chmod(0o555)
    farfield.train(data, out=tmp_path / "run", **TINY)
    assert sorted(data.rglob("*")) == before
    for folder in folders:
        folder.chmod(0o755)


def test_usual_formats_are_read_and_other_files_counted(data):
    for number, suffix in enumerate(["JPG", "jpeg", "tif", "webp", "bmp", "ppm"]):
        save(data / f"x/dog/extra.{suffix}", pixels("x", 1, 10 + number))
    (data / "x/dog/notes.docx").write_text("?")
    found = farfield.inspect(data)
    assert found["counts"]["x"]["dog"] == 10 and "1 .docx" in found["warnings"][0]


def test_spellings_of_a_class_are_one_class_with_a_notice(data, clean, tmp_path):
    (data / "Real World/dog").rename(data / "Real World/Dog")
    (data / "x/café").rename(data / "x" / unicodedata.normalize("NFD", "café"))
    found = farfield.inspect(data)
    assert found["counts"] == farfield.inspect(clean)["counts"] and "'Dog' and 'dog'" in " ".join(found["warnings"])
    assert weights(farfield.train(data, out=tmp_path / "a", **TINY)) == weights(
        farfield.train(clean, out=tmp_path / "b", **TINY)
    )


def test_numbered_classes_keep_natural_order_and_their_names(tmp_path):
    data = write_pictures(tmp_path / "data", "ab", ("10", "2", "1"), count=2)
    model = farfield.load(farfield.train(data, out=tmp_path / "run", **TINY))
    assert model.classes == list(model.predict(data / "a/10/0.png")[0].probabilities) == ["1", "2", "10"]


def test_gaps_are_reported_and_labels_matched_by_name(tmp_path, capsys):
    data = write_pictures(tmp_path / "data", classes=("ant", "bee", "cow"))
    shutil.rmtree(data / "c/ant")
    (data / "c/ant").mkdir()
    for number in range(8):
        save(data / f"c/aardvark/{number}.png", pixels("c", 0, number))
    farfield.train(data, out=tmp_path / "run", method="erm", target="c", **TINY | {"steps": 80})
    rows, said = read_rows(tmp_path / "run/predictions-test.csv"), capsys.readouterr().err
    assert all((row["label"] == row["reference"]) == (row["reference"] != "aardvark") for row in rows)
    assert farfield.evaluate(tmp_path / "run/model", data, target="c")["accuracy"] == pytest.approx(2 / 3)
    assert "c has no samples of ant" in said and "The training data has no aardvark" in said


def test_split_folders_are_followed_and_a_class_may_be_called_train(tmp_path):
    for domain in "ab":
        for split, numbers in {"train": (0, 1, 2), "crossval": (3,), "test": (4, 5)}.items():
            for kind, name in enumerate(("train", "truck")):
                for number in numbers:
                    save(tmp_path / f"data/{domain}/{split}/{name}/{number}.png", pixels(domain, kind, number))
    farfield.train(tmp_path / "data", out=tmp_path / "run", target="b", **TINY)
    for split, folder, count in (("val", "a/crossval", 2), ("test", "b/test", 4)):
        paths = [row["path"] for row in read_rows(tmp_path / f"run/predictions-{split}.csv")]
        assert len(paths) == count and all(path.startswith(folder) for path in paths)


@pytest.mark.parametrize("first", [0, 1])
def test_split_lists_are_followed(first, clean, tmp_path):
    shutil.copytree(clean, tmp_path / "data/images")
    (tmp_path / "data/splits").mkdir()
    for domain in DOMAINS:
        for split, numbers in {"train": "012", "crossval": "3", "test": "0123"}.items():
            lines = [
                f"{domain}/{name}/{n}.png {first + kind}\r\n" for kind, name in enumerate(CLASSES) for n in numbers
            ]
            (tmp_path / f"data/splits/{domain}_{split}_kfold.txt").write_text("".join(lines) + "\n", "utf-8")
    assert described(tmp_path / "data") == described(clean)
    assert farfield.inspect(tmp_path / "data")["warnings"] == []
    farfield.train(tmp_path / "data", out=tmp_path / "run", target="x", **TINY)
    assert {Path(row["path"]).name for row in read_rows(tmp_path / "run/predictions-val.csv")} == {"3.png"}
    result = read_json(tmp_path / "run/result.json")
    assert (result["train_samples"], len(read_rows(tmp_path / "run/predictions-test.csv"))) == (12, 8)


def test_data_without_domains_trains_but_cannot_be_benchmarked(clean, tmp_path):
    assert farfield.load(farfield.train(clean / "x", out=tmp_path / "a", **TINY)).classes == list(CLASSES)
    with pytest.raises(farfield.InputError, match="only one domain"):
        farfield.benchmark(clean / "x", out=tmp_path / "b", **TINY)
    with pytest.raises(farfield.InputError, match="dann needs two source domains"):
        farfield.train(clean / "x", out=tmp_path / "c", method="dann", **TINY)


def test_inspect_names_leaks_and_unreadable_files(data, cli):
    save(data / "x/dog/copy.bmp", pixels("Real World", 1, 0))
    (data / "x/dog/3.png").write_bytes(b"")
    rows = [
        [*row, "p7" if row[0].endswith("café/0.png") else ""] for row in [*table(data), ["x/dog/copy.bmp", "dog", "x"]]
    ]
    manifest = write_manifest(data, ("path", "label", "domain", "group"), rows)
    found = json.loads(cli("inspect", manifest, "--json").out)
    assert found["layout"] == "manifest" and found["shared_pictures"] == [["Real World/dog/0.png", "x/dog/copy.bmp"]]
    assert found["shared_patients"] == {"p7": list(DOMAINS)} and "3.png cannot be read" in found["problems"][0]
    assert "A score leaves out" in cli("inspect", manifest).out


CELLS = st.sampled_from(
    ["path", "label", "domain", "mask", "split", "0.png", "d/0.png", "", '"', "..", "1", "é", "\0", "/"]
)
TEXT = st.lists(CELLS | st.sampled_from([",", ";", "\t", " ", "\n", "\r"]) | st.text(max_size=4), max_size=30).map(
    "".join
)


@pytest.mark.parametrize(("name", "start"), [("list.csv", "path,label\nd/0.png,a\n"), ("a_train.txt", "d/0.png 1\n")])
@given(content=TEXT.map(str.encode) | st.binary(max_size=60), begins_well=st.booleans())
def test_any_list_gives_a_dataset_or_a_clear_error(name, start, content, begins_well):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "data")
        save(folder / "d/0.png", pixels("a", 0, 0))
        (folder / name).write_bytes(start.encode() * begins_well + content)
        try:
            samples = read_dataset(folder, DataSettings()).samples
        except farfield.InputError as error:
            assert str(folder) in str(error)
        else:
            assert samples and all(each.images[0].is_file() and (each.label or each.mask) for each in samples)
