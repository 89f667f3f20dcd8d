"""Farfield replaces only what it made."""

import errno
import shutil
from pathlib import Path

import pytest
from made_up import TINY, TINY_FLAGS, TINY_UNET, blobs, pixels, random_for, read_rows, save, write_pictures

import farfield
from farfield.storage.files import replacing, write_csv

AUTO = ["--minutes", "0.01", "--device", "cpu", "--set", "auto.candidates=tiny-from-scratch", "--set", "model.size=16"]


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def strange(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(random_for(path.name).bytes(200))
    return path


@pytest.fixture(scope="module")
def segmenter(masked_pictures, tmp_path_factory):
    return farfield.train(masked_pictures, out=tmp_path_factory.mktemp("segmenter"), **TINY_UNET)


@pytest.fixture
def home(tmp_path, monkeypatch, pictures, masked_pictures, classifier, segmenter):
    for name, source in {
        "data": pictures,
        "masked": masked_pictures,
        "c/model": classifier,
        "s/model": segmenter,
    }.items():
        shutil.copytree(source, tmp_path / name)
    rows = [
        f"{file.relative_to(tmp_path)},{file.parent.name},1,{file.parts[-3]}" for file in tmp_path.glob("data/*/*/*")
    ]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,confidence,domain", *rows]))  # it has our header, too
    (tmp_path / "my.toml").write_text("tafcal.tau = 0.3\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


COMMANDS = {
    "train": (
        ["train", "list.csv", "--config", "my.toml", "--weights", "c/model", *TINY_FLAGS],
        ["list.csv", "my.toml", "c"],
    ),
    "benchmark": (["benchmark", "list.csv", "--methods", "erm", "--target", "a", *TINY_FLAGS], ["list.csv"]),
    "auto": (["auto", "list.csv", *AUTO], ["list.csv"]),
    "evaluate": (["evaluate", "c/model", "list.csv"], ["list.csv", "c/model/model.json"]),
    "predict": (["predict", "c/model", "list.csv"], ["list.csv", "c/model/model.json"]),
    "masks": (["predict", "s/model", "masked/a/images"], ["masked/a/images", "masked/a/images/0.png"]),
    "export": (["export", "c/model"], ["c/model", "c/model/model.json", "c/model/model.safetensors"]),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_an_output_never_lands_on_an_input(name, home, cli):
    command, inputs = COMMANDS[name]
    before = snapshot(home)
    for number, target in enumerate(inputs):
        alias = home / f"link-{number}{Path(target).suffix}"
        alias.symlink_to(home / target)
        for out in (target, alias, f"data/../{target}"):
            assert cli(*command, "--out", out, "--overwrite").status == 2, out
    assert all(file.read_bytes() == content for file, content in before.items())


@pytest.mark.parametrize(
    ("command", "file"), [("train", "confusion.csv"), ("benchmark", "results.csv"), ("auto", "predictions-test.csv")]
)
def test_a_manifest_or_pictures_where_results_would_go_are_refused(command, file, home, cli):
    flags = AUTO if command == "auto" else TINY_FLAGS
    Path("list.csv").rename(file)
    write_pictures(home / "own/model", "ab", count=2)
    before = snapshot(home)
    assert "would overwrite the input" in cli(command, file, "--out", ".", "--overwrite", *flags).err
    if command != "benchmark":
        assert "would overwrite the input" in cli(command, "own/model", "--out", "own", "--overwrite", *flags).err
    assert snapshot(home) == before


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.slow
def test_a_strangers_file_is_refused_by_name_and_our_own_is_not(name, home, cli):
    """Whatever file a command writes, a stranger's of that name stops it."""
    command, suffix = COMMANDS[name][0], {"predict": ".csv", "export": ".onnx"}.get(name, "")
    first = home / f"first{suffix}"
    assert [cli(*command, "--out", first).status for _ in range(2)] == [0, 0]
    written = sorted(file.relative_to(first) for file in snapshot(first) if not file.name.startswith(".")) or [Path()]
    for number in random_for(name).permutation(len(written))[:3]:
        out = home / f"out{number}{suffix}"
        file = strange(out / written[number])
        before, refused = snapshot(home), cli(*command, "--out", out)
        assert refused.status == 2 and "--overwrite" in refused.err, written[number]
        assert out.name in refused.err and written[number].parts[:1] in [
            (),
            *((part,) for part in refused.err.replace("/", " ").replace(". ", " ").split()),
        ]
        assert snapshot(home) == before
    bystander = strange(file.parent / "notes.txt")
    content = bystander.read_bytes()
    assert cli(*command, "--out", out, "--overwrite").status == 0 and bystander.read_bytes() == content
    assert file.read_bytes() != before[file]


def test_a_table_is_ours_only_while_it_is_as_we_wrote_it(home):
    table = Path("out.csv")
    table.touch()
    for _ in range(2):
        farfield.predict("c/model", "data/a", out=table)
    ours = table.read_text("utf-8")
    for theirs in (ours.replace("\n", ",checked\n"), ours.replace("cat", "dog")):
        for file in (table, Path("own.csv")):
            file.write_text(theirs, "utf-8")
            with pytest.raises(farfield.InputError, match=f"{file}.*--overwrite"):
                farfield.predict("c/model", "data/a", out=file)
            assert file.read_text("utf-8") == theirs


def test_a_benchmarks_table_that_was_reworked_is_kept(home):
    farfield.benchmark("data", out="b", methods="erm", targets="a", **TINY)
    for file in (Path("b/results.csv"), Path("b/tables/scores.tex")):
        ours = file.read_bytes()
        file.write_bytes(ours + b"my note")
        with pytest.raises(farfield.InputError, match=file.name):
            farfield.write_report("b")
        file.write_bytes(ours)


def test_good_results_outlive_a_call_whose_inputs_are_all_bad(home):
    farfield.predict("c/model", "data/a", out="out.csv")
    with pytest.raises(farfield.InputError, match=r"broken\.png"):
        farfield.predict("c/model", strange(home / "broken.png"), out="out.csv")
    assert len(read_rows("out.csv")) == 16


def test_a_failed_write_names_its_file(tmp_path):
    with pytest.raises(OSError) as failure, replacing(tmp_path / "a.csv"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert (failure.value.errno, failure.value.filename) == (errno.ENOSPC, str(tmp_path / "a.csv"))


def test_reference_masks_and_corrected_ones_are_kept(home):
    with pytest.raises(farfield.InputError, match=r"masks/0\.png.*--overwrite"):
        farfield.predict("s/model", "masked/a/images", out="masked/a/masks")
    farfield.predict("s/model", "masked/a/images", out="ours")
    save(home / "ours/1.png", blobs("corrected")[1])
    with pytest.raises(farfield.InputError, match=r"output: ours/1\.png\. "):
        farfield.predict("s/model", "masked/a/images", out="ours")
    farfield.load("s/model").predict("masked/a/images/0.png")[0].save("masked/a/masks/0.png")
    assert Path("masked/a/masks/0.png").read_bytes() == Path("ours/0.png").read_bytes()


def test_every_input_gets_a_mask_of_its_own(segmenter, tmp_path):
    names = ["x.png", "x.jpg", "x.jpg.png", "X.PNG", "x.png.png", "x.jpg_.bmp"]
    for number, name in enumerate(names):
        save(tmp_path / "in" / name, pixels("a", 0, 0, size=20 + number))
    count = len(list((tmp_path / "in").iterdir()))  # fewer where the file system ignores letter case
    farfield.predict(segmenter, tmp_path / "in", out=tmp_path / "out")
    assert len({file.name.lower() for file in (tmp_path / "out").glob("*.png")}) == count


def test_a_file_that_a_user_put_into_our_model_folder_survives_training_it_again(pictures, tmp_path):
    model = farfield.train(pictures, out=tmp_path, **TINY)
    notes = strange(model / "notes.txt")
    (model / "model.safetensors").unlink()
    assert farfield.load(farfield.train(pictures, out=tmp_path, **TINY)).classes and notes.exists()


def hold_open(path, monkeypatch):
    """As Windows treats a file that Excel has open: it can be read, but neither written nor replaced."""
    plain_open, plain_replace = Path.open, Path.replace

    def refuse_if(refused):
        if refused:
            raise PermissionError(errno.EACCES, "Access is denied", str(path))

    def open_(self, mode="r", *arguments, **options):
        refuse_if(self == path and mode not in ("r", "rb"))
        return plain_open(self, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_)
    monkeypatch.setattr(Path, "replace", lambda self, target: refuse_if(target == path) or plain_replace(self, target))


def test_a_table_that_excel_has_open_is_named_before_the_work(classifier, pictures, tmp_path, cli, monkeypatch):
    farfield.predict(classifier, pictures / "a", out=tmp_path / "out.csv")
    before = snapshot(tmp_path)
    hold_open(tmp_path / "out.csv", monkeypatch)
    done = cli("predict", classifier, pictures / "b", "--out", tmp_path / "out.csv", "--overwrite")
    assert done.status == 2 and "out.csv is open in another program" in done.err and snapshot(tmp_path) == before


def test_a_table_that_excel_opens_during_the_work_keeps_both_versions(tmp_path, monkeypatch):
    write_csv(tmp_path / "out.csv", ["old"], [])
    (tmp_path / "new-out.csv").write_text("mine")
    hold_open(tmp_path / "out.csv", monkeypatch)
    with pytest.raises(farfield.InputError, match=r"Excel has it open.*new1-out\.csv"):
        write_csv(tmp_path / "out.csv", ["new"], [])
    tables = {file.name: file.read_text().strip() for file in tmp_path.iterdir() if file.suffix == ".csv"}
    assert tables == {"out.csv": "old", "new-out.csv": "mine", "new1-out.csv": "new"}
