"""The page for dropped files, in a real browser."""

import io
import re
import shutil
import socket
import subprocess
import threading
import time
import zipfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from made_up import AFFINE, TINY, blobs, pixels, read_rows, save, save_scan, scan
from PIL import Image
from playwright.sync_api import expect
from serving import FITS, held, served
from test_formats import ct, item, save_series
from test_formats import save as save_itk

import farfield
from farfield.pipeline.model import Model
from farfield.tasks.steps import Margin, Review, Thresholds

DROP = """files => {
    const dataTransfer = new DataTransfer();
    for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.getElementById("drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""
NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


@pytest.fixture(scope="module")
def model(classifier):
    return farfield.load(classifier)


def changed(model, **fields):
    return Model(model.card.model_copy(update=fields), model.module, model.files)


def drop(page, *files):
    """Each file is a path, or a name with its content."""
    named = [each if isinstance(each, tuple) else (each.name, each.read_bytes()) for each in files]
    page.evaluate(DROP, [[name, list(content)] for name, content in named])


def wait_for(page, status):
    expect(page.locator("#status")).to_have_text(status, timeout=60_000)


def names(page):
    return page.locator(".tile small").all_inner_texts()


def downloaded(page):
    with page.expect_download() as download:
        page.click("#download")
    return download.value.path()


def test_a_flag_leads_and_its_threshold_is_explained(page, model, pictures):
    cat, other = sorted(model.predict(pictures / "a/cat"), key=lambda each: -each.probabilities["dog"])[::7]
    at = (cat.probabilities["dog"] + other.probabilities["dog"]) / 2
    assert cat.label == "cat"
    with served(flagging := changed(model, steps=[Thresholds(values={"dog": at}, sensitivity=0.9)])) as client:
        page.goto(str(client.base_url))
        drop(page, ("z.png", Path(cat.path).read_bytes()), ("a.png", Path(other.path).read_bytes()))
        wait_for(page, "2 answered.")
    page.select_option("#sort", "attention")
    words = page.locator(".tile strong").all_inner_texts()
    assert [each.partition(":")[0] for each in words] == ["Flagged", "Not flagged"] and names(page)[0] == "z.png"
    assert float(re.search(r"dog (.*)%", words[0])[1]) == pytest.approx(100 * cat.probabilities["dog"], abs=0.5)
    page.click(".tile.flagged")
    said = page.inner_text("#details")
    assert "set to find 90% of the true cases" in said and "flagged, although the class 'cat' is likelier" in said
    assert list(flagging.explain(cat.path)[0].values) == ["dog"]


@pytest.mark.parametrize(
    ("column", "cells", "step", "explained"),
    [
        (
            "label",
            ["round;red", "red", "round", ""],
            Thresholds(values={"red": 0.25, "round": 0.75}),
            r"applies if its probability reaches.*red.*threshold 25%.*round.*threshold 75%",
        ),
        ("value", "0123", Margin(width=0.5, share=0.9), r"\(.* to .*\).*hold the true value for 90% of"),
    ],
)
def test_thresholds_and_intervals_are_explained(column, cells, step, explained, page, pictures, tmp_path):
    rows = [f"{file},{file.parts[-3]},{cells[n % 4]}" for n, file in enumerate(sorted(pictures.rglob("*.png")))]
    (tmp_path / "data.csv").write_text("\n".join([f"path,domain,{column}", *rows]))
    model = changed(farfield.load(farfield.train(tmp_path / "data.csv", out=tmp_path / "run", **TINY)), steps=[step])
    with served(model) as client:
        page.goto(str(client.base_url))
        drop(page, pictures / "a/cat/0.png")
        page.click(".tile")
    assert page.inner_text("#words") == model.task.output.in_words(*model.predict(pictures / "a/cat/0.png"))
    assert re.search(explained, page.inner_text("#large"), re.S) and page.evaluate(FITS)


def test_another_site_is_announced_with_the_next_step(page, model, classifier, tmp_path):
    familiar = [save(tmp_path / f"{n}.png", pixels("ab"[n % 2], n // 2 % 2, 100 + n)) for n in range(12)]
    strange = [save(tmp_path / f"dark{n}.png", pixels("a", n % 2, n) // 4) for n in range(12)]
    with served(model, recent=12) as client:
        page.goto(str(client.base_url))
        client.post("/predict", files=[("files", (file.name, file.read_bytes())) for file in strange])  # not ours
        with page.expect_response("**/page/site*") as judged:
            page.set_input_files("#files", familiar)
        assert judged.value.json() == {"differs": False} and page.is_hidden("#site")
        page.set_input_files("#files", strange)
        expect(page.locator("#site")).to_be_visible()
    assert f"farfield serve {classifier} --site" in page.inner_text("#site") and page.evaluate(FITS)


def test_many_pictures_are_counted_sorted_filtered_and_downloaded(page, model, tmp_path):
    files = [save(tmp_path / f"lab/{n % 2}/{n // 2}.png", pixels("a", n % 3 % 2, n)) for n in range(20)]
    files.append(save(tmp_path / "lab/=<b>, é.png", pixels("a", 1, 99)))
    farfield.predict(model, tmp_path / "lab", out=tmp_path / "expected.csv")
    expected = {Path(row["path"]).relative_to(tmp_path).as_posix(): row for row in read_rows(tmp_path / "expected.csv")}
    (tmp_path / "lab/cut.png").write_bytes(files[0].read_bytes()[:99])
    by_confidence = sorted(expected, key=lambda name: float(expected[name]["confidence"]))
    below = np.mean([float(expected[name]["confidence"]) for name in by_confidence[4:6]])
    with served(changed(model, review=Review(below=below, accuracy=0.9))) as client:
        page.goto(str(client.base_url))
        page.set_input_files("#folder", tmp_path / "lab")
        wait_for(page, "21 answered, 1 refused.")
    dogs = {name for name, row in expected.items() if row["label"] == "dog"}
    page.select_option("#sort", "rising")
    assert names(page) == [*by_confidence, "lab/cut.png"] and not page.locator("b").count()
    for choice, wanted in ((f"dog ({len(dogs)})", dogs), ("Needs review (5)", set(by_confidence[:5]))):
        page.get_by_role("button", name=choice).click()
        assert set(names(page)) == wanted
        page.get_by_role("button", name="All (22)").click()
    page.locator(".tile").first.click()
    page.keyboard.press("ArrowRight")
    assert by_confidence[1] in page.inner_text("#details") and "It needs review" in page.inner_text("#details")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Refused (1)").click()
    assert "lab/cut.png cannot be read" in page.inner_text("#answers") and page.evaluate(FITS)
    rows = {row["path"]: row for row in read_rows(downloaded(page))}
    assert rows.keys() == expected.keys()
    for name, row in expected.items():
        assert rows[name]["label"] == row["label"]
        assert float(rows[name]["dog"]) == pytest.approx(float(row["dog"]), abs=1e-5)


def test_the_large_view_shows_the_heat_map_of_explain(page, model, pictures):
    files = [pictures / "a/cat/0.png", pictures / "a/dog/1.png"]
    with served(model) as client:
        page.goto(str(client.base_url))
        drop(page, *files)
        wait_for(page, "2 answered.")
        page.locator(".tile").first.click()
        page.check("#heat")
        for heat_map in model.explain(files):
            ((name, jpeg),) = heat_map.pictures.items()
            expect(page.locator("#caption")).to_contain_text(f"what raised '{name}'")
            expected = Image.open(io.BytesIO(jpeg)).resize((32, 32))
            shown = Image.open(io.BytesIO(page.locator("#picture").screenshot())).convert("RGB").resize((32, 32))
            assert np.abs(np.subtract(shown, expected, dtype=int)).mean() < 4
            page.keyboard.press("ArrowRight")
        assert client.get("/drift").json()["samples"] == 2


def test_the_download_holds_the_files_of_predict(page, picture_segmenter, tmp_path, monkeypatch):
    for number, name in enumerate(["A/0.png", "A/0.tif", "B/0.png", "B/é.png"]):
        save(tmp_path / "lab" / name, blobs("new", number)[0])
    monkeypatch.chdir(tmp_path)
    farfield.predict(picture_segmenter, "lab", out="masks")
    with served(picture_segmenter) as client:
        page.goto(str(client.base_url))
        page.set_input_files("#folder", tmp_path / "lab")
        wait_for(page, "4 answered.")
        with zipfile.ZipFile(downloaded(page)) as archive:
            found = {name: archive.read(name) for name in archive.namelist()}
        written = [file for file in Path("masks").rglob("[!.]*") if file.is_file()]
        assert found == {file.relative_to("masks").as_posix(): file.read_bytes() for file in written}
        assert {"measurements.csv", "A/0.tif.png", "B/0.png"} < found.keys()
        page.set_input_files("#folder", tmp_path / "lab")
        wait_for(page, "8 answered.")
    with zipfile.ZipFile(downloaded(page)) as archive:
        assert archive.read("drop-2/lab/B/0.png") == archive.read("lab/B/0.png") == found["B/0.png"]


def test_series_are_told_apart_named_and_sent_one_by_one(page, flair_segmenter, tmp_path):
    nested = item(SeriesInstanceUID="9.9")  # which a search for the tag would find first
    nested.is_undefined_length_sequence_item = True
    for number, syntax in enumerate([pydicom.uid.ExplicitVRLittleEndian, pydicom.uid.ImplicitVRLittleEndian]):
        own = {"PatientID": f"P{number}", "SeriesNumber": 3, "SeriesDescription": "FLAIR/tra", "syntax": syntax}
        save_series(tmp_path / "loose", ct(number), f"1.{number}", ReferencedSeriesSequence=[nested], **own)
    for file in (tmp_path / "loose").glob("1.0.*"):
        elements = pydicom.dcmread(file)
        elements["ReferencedSeriesSequence"].is_undefined_length = True
        elements.ReferencedSeriesSequence[0].is_undefined_length_sequence_item = True
        elements.save_as(file)
    save_itk(tmp_path / "loose/scan.mhd", ct())
    sent = []
    page.on("request", lambda request: "page/answers" in request.url and sent.append(request))
    with served(flair_segmenter) as client:
        page.goto(str(client.base_url))
        page.set_input_files("#folder", tmp_path / "loose")
        wait_for(page, "3 answered.")
    stems = ["scan", "series 3 FLAIR tra from 1.0.0", "series 3 FLAIR tra from 1.1.0"]
    assert names(page) == ["loose/scan.mhd", *(f"loose/{stem}" for stem in stems[1:])] and len(sent) == 3
    zipfile.ZipFile(downloaded(page)).extractall(tmp_path / "masks")
    for stem, expected in zip(stems[1:], flair_segmenter.predict(tmp_path / "loose/series"), strict=True):
        assert np.array_equal(nib.load(tmp_path / f"masks/{stem}.nii.gz").dataobj, expected.mask)


def test_modalities_that_could_be_anothers_are_refused(page, scan_segmenter, tmp_path):
    files = [
        save_scan(tmp_path / f"lab/{patient}/{modality}.nii.gz", scan(patient)[0])
        for modality in ("FLAIR", "T1")
        for patient in "AB"
    ]
    with served(farfield.load(scan_segmenter)) as client:
        page.goto(str(client.base_url))
        drop(page, *files)
        wait_for(page, "0 answered, 2 refused.")
        assert "could belong to another sample" in page.inner_text("#answers")
        page.set_input_files("#folder", tmp_path / "lab")
        wait_for(page, "2 answered, 2 refused.")
    assert names(page)[2:] == ["lab/A/FLAIR.nii.gz", "lab/B/FLAIR.nii.gz"]


def test_all_slices_can_be_scrolled_with_their_sides_marked(page, flair_segmenter, tmp_path):
    volume = np.zeros((20, 24, 12), np.float32)
    volume[:6, 12:, 1:] = 100  # in the file, the first axis runs from the patient's right to the left
    with served(flair_segmenter) as client:
        page.goto(str(client.base_url))
        drop(page, save_scan(tmp_path / "x.nii.gz", volume, np.diag([-1.5, 1, 1, 1]) @ AFFINE))
        page.click(".tile")

    def shown():
        return np.array(Image.open(io.BytesIO(page.locator("#picture").screenshot())).convert("L"))

    page.fill("#slice", "10")
    page.hover("#picture")
    page.mouse.wheel(0, 100)
    expect(page.locator("#caption")).to_contain_text("Slice 12 of 12")
    frame, places = page.locator("#picture").bounding_box(), {}
    for side in "LRAP":
        places[side] = page.locator("#frame span", has_text=side).bounding_box()
    assert places["L"]["x"] < places["R"]["x"] and places["A"]["y"] < places["P"]["y"]
    assert frame["width"] / frame["height"] == pytest.approx(30 / 24, abs=0.02)
    grey = shown()
    (top, bottom), (left, right) = ((side // 4, side * 7 // 8) for side in grey.shape)
    assert grey[top, right] > 200 and max(grey[top, left], grey[bottom, right]) < 30
    page.fill("#slice", "0")
    assert np.median(shown()) == 0 and page.evaluate(FITS)


def test_a_stop_midway_is_counted_and_mended_and_leaving_asks(page, flair_segmenter, tmp_path, monkeypatch):
    for number in range(9):
        save_series(tmp_path / f"lab/{number}", ct(number)[:3], f"1.{number}")
    late = save_scan(tmp_path / "late.nii.gz", scan(0)[0])
    _, free = held(flair_segmenter, monkeypatch, after=1)
    with served(flair_segmenter) as client:
        page.goto(str(client.base_url))
        page.set_input_files("#folder", tmp_path / "lab")
        expect(page.locator("#status")).to_have_text(re.compile("1 answered, 8 waiting.|2 answered, 7 waiting."))
        drop(page, late)
        expect(page.locator("#status")).to_have_text(re.compile("1 answered, 9 waiting.|2 answered, 8 waiting."))
        threading.Timer(0.5, free.set).start()
    wait_for(page, re.compile(r"^\d answered, \d not answered\.$"))
    assert sum(map(int, re.findall(r"\d", page.inner_text("#status")))) == 10 and page.is_visible("#trouble")
    with served(flair_segmenter, port=client.base_url.port):
        page.click("#retry")
        wait_for(page, "10 answered.")
        assert names(page) == [*(f"lab/{number}" for number in range(9)), "late.nii.gz"]
        with page.expect_event("dialog") as asked:
            page.evaluate("setTimeout(() => location.reload())")
        asked.value.dismiss()
        assert asked.value.type == "beforeunload" and len(names(page)) == 10
        downloaded(page)
        page.on("dialog", lambda dialog: pytest.fail("Nothing would be lost."))
        page.reload()


def test_a_review_of_everything_is_said_once(page, model, pictures):
    with served(changed(model, review=Review(below=1.01, accuracy=0.95))) as client:
        page.goto(str(client.base_url))
        drop(page, *(pictures / "a/cat").iterdir())
        wait_for(page, "8 answered.")
    page.locator(".tile").first.click()
    assert page.inner_text("main").count("review") == 1 and "review every answer" in page.inner_text(".rule")


@pytest.mark.skipif(not NGINX, reason="nginx is not installed")
def test_behind_nginx_on_another_port_and_under_a_prefix(browser, model, pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("FARFIELD_TOKEN", "sesame")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folders = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    with served(model) as client:
        route = f"location /models/ {{ proxy_pass {client.base_url}/; client_max_body_size 8k; }}"
        (tmp_path / "nginx.conf").write_text(
            "user root; daemon off; master_process off; pid nginx.pid; events {}"
            f"http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port}; {route} }} }}"
        )
        with subprocess.Popen([NGINX, "-p", tmp_path, "-c", "nginx.conf", "-e", "error.log"]) as nginx:
            try:
                while not (tmp_path / "nginx.pid").exists() and nginx.poll() is None:
                    time.sleep(0.01)
                assert client.get(f"http://127.0.0.1:{port}/models/health").is_success
                with browser.new_context(http_credentials={"username": "", "password": "sesame"}) as context:
                    page = context.new_page()
                    page.goto(f"http://127.0.0.1:{port}/models/")
                    drop(page, pictures / "a/cat/0.png", ("large.png", bytes(9000)))
                    wait_for(page, "1 answered, 1 refused.")
                    assert "The proxy in front of the service takes no upload" in page.inner_text("#answers")
            finally:
                nginx.terminate()
