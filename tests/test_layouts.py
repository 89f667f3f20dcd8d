"""Each layout and each way of saving one, against the clean folders."""

import json
import shutil
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import TINY, pixels, read_json, read_rows, save, weights, write_pictures

import farfield
from farfield.core.settings import DataSettings
from farfield.data.layouts import read_dataset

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
    warnings = " ".join(farfield.inspect(manifest, settings={"data.path": "file"})["warnings"])
    assert "hospital, patient_id are not used" in warnings and "data.group=patient_id" in warnings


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
    assert "c has no samples of ant" in said and "No source has the classes aardvark" in said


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
    assert "can leak" in cli("inspect", manifest).out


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
