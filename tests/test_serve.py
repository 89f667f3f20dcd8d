"""The service answers as `predict` does, and is safe as it starts."""

import base64
import contextlib
import gzip
import itertools
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import nibabel as nib
import numpy as np
import pytest
import tifffile
from fastapi import FastAPI
from fastapi.testclient import TestClient
from made_up import pixels, read_rows, save, save_scan, scan
from prometheus_client.parser import text_string_to_metric_families
from serving import held, post, served
from test_formats import ct, save_series
from test_formats import save as save_itk

import farfield
from farfield.server import gate, receiving, worker

PART = b'--x\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n'
MULTIPART = {"content-type": "multipart/form-data; boundary=x"}


@pytest.fixture(scope="module")
def model(classifier):
    return farfield.load(classifier)


@pytest.fixture(scope="module")
def client(model):
    with served(model, megabytes=0.5, files=60) as client:
        yield client


@pytest.fixture(scope="module")
def one_modality(flair_segmenter):
    with served(flair_segmenter) as client:
        yield flair_segmenter, client


def metric(client, name, **labels):
    samples = (
        each for family in text_string_to_metric_families(client.get("/metrics").text) for each in family.samples
    )
    return sum(each.value for each in samples if each.name == name and each.labels == labels)


@contextlib.contextmanager
def sending(port, body, length=None):
    """A request whose client may hang up, or send no more."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        head = f"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n"
        connection.sendall(head.encode())
        connection.sendall(b"Content-Type: multipart/form-data; boundary=x\r\n\r\n" + body)
        yield connection


def multipart(*contents):
    return b"".join(PART + content + b"\r\n" for content in contents) + b"--x--\r\n"


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_many_clients_get_predicts_answers_in_shared_batches(model, pictures, tmp_path, monkeypatch, capfd):
    files = sorted(pictures.rglob("*.png"))
    farfield.predict(model, files, out=tmp_path / "predictions.csv")
    expected = dict(zip(files, read_rows(tmp_path / "predictions.csv"), strict=True))
    sent = [files[n % len(files)] if n % 7 else ("secret.png", files[0].read_bytes()[:99]) for n in range(160)]
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    capfd.readouterr()
    with served(model) as client, ThreadPoolExecutor(16) as clients:
        for file, response in zip(sent, clients.map(lambda file: post(client, file), sent), strict=True):
            (item,) = response.json()
            if file not in expected:
                assert response.status_code == 422 and item["error"].startswith("secret.png cannot be read")
                continue
            assert (response.status_code, item["path"], item["label"]) == (200, file.name, expected[file]["label"])
            for name in ("confidence", "cat", "dog"):
                assert item[name] == pytest.approx(float(expected[file][name]), abs=1e-5)
        assert metric(client, "farfield_batch_inputs_count") < metric(client, "farfield_batch_inputs_sum") == 160
        assert metric(client, "farfield_inputs_total", status="422") == 23
    assert not list(tmp_path.glob("farfield-*")) and capfd.readouterr() == ("", "")


def test_each_file_has_its_item_whatever_its_name(client, model, pictures, tmp_path):
    cat, dog = pictures / "a/cat/0.png", pictures / "a/dog/0.png"
    names = ["0.png", "0.png", "blob", "../../up.png", str(tmp_path / "absolute.png"), "C:\\x\\é.png", "..", "0.png"]
    files = [(name, (cat, dog)[place % 2].read_bytes()) for place, name in enumerate(names)]
    items = post(client, *files, ("x" * 300 + ".png", b"x"), ("empty.png", b"")).json()
    expected = [each.probabilities["cat"] for each in model.predict([cat, dog])] * 4
    assert [item["cat"] for item in items[:8]] == pytest.approx(expected, abs=1e-5) and not list(tmp_path.iterdir())
    assert [item["path"] for item in items[:5]] == names[:5]
    assert "rename it" in items[8]["error"] and "empty or not a picture" in items[9]["error"]


def test_an_unforeseen_fault_fails_only_its_file_and_logs_no_name(client, model, pictures, monkeypatch, capfd):
    def reply(sample, prediction):
        return model.task.output.row(prediction) | {"path": {"good.png": "good.png"}[sample.name]}

    monkeypatch.setattr(type(model.task.output), "reply", staticmethod(reply))
    content = (pictures / "a/cat/0.png").read_bytes()
    response = post(client, ("secret.png", content), ("good.png", content))
    assert response.status_code == 500 and ["label" in item for item in response.json()] == [False, True]
    assert "KeyError" in (log := capfd.readouterr().err) and "secret" not in log


def test_a_scan_of_two_modalities_gets_predicts_mask_and_measurements(scan_segmenter, scans, tmp_path):
    model, folder = farfield.load(scan_segmenter), scans / "training/Utrecht/0/pre"
    (expected,) = model.predict(folder / "FLAIR.nii.gz")
    with served(model) as client:
        (item,) = post(client, folder / "T1.nii.gz", folder / "FLAIR.nii.gz").json()
        assert post(client, folder / "T1.nii.gz").json()[0]["error"].startswith("T1.nii.gz needs all of FLAIR, T1")
    mask = nib.Nifti1Image.from_bytes(gzip.decompress(base64.b64decode(item["mask"])))
    assert expected.mask.any() and np.array_equal(mask.dataobj, expected.mask)
    assert item["measurements"][0]["pixels"] == np.count_nonzero(expected.mask)


@pytest.mark.parametrize("name", ["series", "scan.mhd", "scan.nhdr", "scan.nrrd", "scan.mha"])
def test_a_scan_of_any_format_is_one_item(name, one_modality, tmp_path):
    model, client = one_modality
    save_series(tmp_path, ct()) if name == "series" else save_itk(tmp_path / name, ct())
    (expected,) = model.predict(tmp_path)
    (item,) = post(client, *tmp_path.iterdir()).json()
    assert item["path"].startswith(name) and item["measurements"][0]["pixels"] == np.count_nonzero(expected.mask)
    with served(model, megapixels=(ct().size - 1) / 1e6) as strict:
        assert f"hold {ct().size / 1e6} million" in post(strict, *tmp_path.iterdir()).json()["detail"]


def test_two_patients_slices_of_the_same_names_are_told_apart(one_modality, tmp_path):
    model, client = one_modality
    folders = [save_series(tmp_path / f"{n}", ct(n), f"1.{n}", PatientID=f"P{n}", SeriesNumber=2) for n in range(2)]
    pairs = zip(*(sorted(folder.iterdir()) for folder in folders), strict=True)
    files = [(f"IM{n}.dcm", file.read_bytes()) for n, pair in enumerate(pairs) for file in pair]
    items = post(client, *files).json()
    assert [item["mask_name"] for item in items] == ["series 2 from IM0.nii.gz", "series 2 from IM0 (2).nii.gz"]
    assert post(client, *files[:-2:4], files[2]).json()[0]["error"].startswith("series 2 from IM0 has a missing slice")
    for item, expected in zip(items, model.predict(folders), strict=True):
        mask = nib.Nifti1Image.from_bytes(gzip.decompress(base64.b64decode(item["mask"])))
        assert np.array_equal(mask.dataobj, expected.mask)


def test_no_answer_mixes_two_samples_files(scan_segmenter, one_modality, tmp_path):
    a, b = (save_scan(tmp_path / f"{name}.nii.gz", scan(name)[0]).read_bytes() for name in "ab")
    for name, patient in (("FLAIR", "A"), ("T1", "B")):
        save_series(tmp_path / name, ct(), PatientID=patient)
    slices = [(f"{file.parent.name}/{file.name}", file.read_bytes()) for file in tmp_path.glob("*/*")]
    with served(farfield.load(scan_segmenter)) as client:
        for order in itertools.permutations([("FLAIR.nii.gz", a), ("flair.nii.gz", b), ("T1.nii.gz", a)]):
            assert all("error" in item for item in post(client, *order).json())
        assert "several patients" in post(client, *slices).json()[0]["error"]
    save_itk(tmp_path / "scan.mhd", ct())
    items = post(one_modality[1], *[tmp_path / "scan.mhd"] * 2, *[tmp_path / "scan.raw"] * 2).json()
    assert ["could belong to another sample" in item["error"] for item in items] == [True, True]


def test_no_path_that_an_upload_names_is_opened(client, one_modality, pictures, tmp_path):
    table = ("list.csv", f"path\n{pictures / 'a/cat/0.png'}\n".encode())
    assert "not a picture" in post(client, table).json()[0]["error"]
    assert client.post("/predict", data={"files": str(pictures / "a/cat/0.png")}).status_code == 400
    for header, single in (("scan.mhd", "scan.mha"), ("scan.nhdr", "scan.nrrd")):
        content = save_itk(tmp_path / header, ct()).read_bytes().replace(b"scan.raw", bytes(tmp_path / "scan.raw"))
        for name in (header, single):
            assert "keeps its voxels elsewhere" in post(one_modality[1], (name, content)).json()[0]["error"]


def test_a_tiff_is_read_without_the_file_that_its_metadata_names(client, tmp_path):
    ome = (
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:1"><Image ID="Image:0">'
        '<Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint8" SizeX="32" SizeY="32" SizeC="1" SizeZ="1" SizeT="1">'
        f'<Channel ID="Channel:0:0"/><TiffData><UUID FileName="{tmp_path}/other.tif">urn:uuid:2</UUID></TiffData>'
        "</Pixels></Image></OME>"
    )
    for name, kind, description in (("other", 0, None), ("plain", 1, None), ("naming", 1, ome)):
        tifffile.imwrite(tmp_path / f"{name}.tif", pixels("a", kind, 0)[..., 0], description=description, metadata=None)
    other, plain, naming = post(client, *(tmp_path / f"{name}.tif" for name in ("other", "plain", "naming"))).json()
    assert naming["cat"] == pytest.approx(plain["cat"], abs=1e-5) != other["cat"]


def test_too_much_is_refused(client):
    assert post(client, ("large.png", bytes(600_000))).status_code == 413
    assert "60 files" in post(client, *[("a.png", b"")] * 61).json()["detail"]
    chunks = iter([PART, *[bytes(100_000)] * 6])
    assert client.post("/predict", content=chunks, headers=MULTIPART).status_code == 413
    assert client.post("/predict", content=b"junk", headers=MULTIPART).status_code == 400


@pytest.mark.parametrize("name", ["blank.png", "blank.tif"])
def test_a_requests_pixels_are_bounded_before_any_is_decoded(name, model, tmp_path, monkeypatch):
    file = save(tmp_path / name, np.zeros((100, 200, 3), np.uint8))
    with served(model, megapixels=0.05) as client:
        assert post(client, file, file).is_success
        monkeypatch.setattr(model, "run", None)
        response = post(client, file, file, file)
    assert response.status_code == 413 and "hold 0.06 million pixels" in response.json()["detail"]


def test_a_body_that_is_cut_short_is_refused(client, pictures):
    body = multipart(*[(pictures / "a/cat/0.png").read_bytes()] * 2)
    ends = [len(body), len(body) - 4, len(body) - 9, len(body) - 200, len(body) // 2, len(PART)]
    statuses = [client.post("/predict", content=body[:end], headers=MULTIPART).status_code for end in ends]
    assert statuses == [200, 400, 400, 400, 400, 400]


def test_many_large_files_need_few_open_ones(model, pictures):
    resource = pytest.importorskip("resource")
    file = ("a.png", (pictures / "a/cat/0.png").read_bytes() + bytes(1_100_000))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with served(model) as client:
        post(client, file)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 20, limits[1]))  # noqa: PTH208
        try:
            assert post(client, *[file] * 50).status_code == 200
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def jobs(monkeypatch):
    """Those that the service has queued."""
    queued, submit = [], worker.Worker.submit
    monkeypatch.setattr(worker.Worker, "submit", lambda self, job: queued.append(job) or submit(self, job))
    return queued


def test_work_is_dropped_when_its_client_hangs_up(model, pictures, jobs, monkeypatch, tmp_path):
    (began, free), file, passes, read = held(model, monkeypatch), pictures / "a/cat/0.png", [], model.module.read
    monkeypatch.setattr(model.module, "read", lambda images: passes.append(len(images)) or read(images))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with served(model) as client:
        with sending(client.base_url.port, multipart(*[file.read_bytes()] * 40)):
            began.wait(60)
        until(lambda: jobs and jobs[0].abandoned)
        free.set()
        assert post(client, file).is_success
    assert passes == [1] and not list(tmp_path.iterdir())


def test_a_small_request_does_not_wait_for_all_of_a_large_one(model, pictures, jobs, monkeypatch):
    monkeypatch.setattr(worker, "PIXELS_A_TURN", 1)
    order, run, file = [], model.run, pictures / "a/cat/0.png"
    monkeypatch.setattr(model, "run", lambda samples, *rest: order.append(samples[0].name) or run(samples, *rest))
    began, free = held(model, monkeypatch)
    with served(model) as client, ThreadPoolExecutor(2) as clients:
        large = clients.submit(post, client, *[(f"{n}.png", file.read_bytes()) for n in range(3)])
        began.wait(60)
        clients.submit(post, client, ("small.png", file.read_bytes()))
        until(lambda: len(jobs) == 2)
        free.set()
        assert [item["path"] for item in large.result().json()] == ["0.png", "1.png", "2.png"]
    assert order == ["0.png", "small.png", "1.png", "2.png"]


def test_a_start_removes_only_the_uploads_of_dead_services(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with receiving.private_folder() as living:
        (living / "scan.nii").write_text("private")
        dead = shutil.copytree(living.parent, tmp_path / f"{receiving.PREFIX}dead")
        (other := tmp_path / f"{receiving.PREFIX}notes").mkdir()
        farfield.asgi_app(model)
        assert (living / "scan.nii").exists() and other.exists() and not dead.exists()


def test_work_past_the_queue_gets_a_503_at_once(model, pictures, monkeypatch):
    (began, free), file = held(model, monkeypatch), pictures / "a/cat/0.png"
    with served(model, queue=1) as client, ThreadPoolExecutor(1) as other:
        first = other.submit(post, client, file)
        began.wait(60)
        statuses = [post(client, file).status_code, client.get("/health").status_code]
        free.set()
        assert [*statuses, first.result().status_code, post(client, file).status_code] == [503, 200, 200, 200]


def test_a_stalled_upload_gives_up_its_place(client, monkeypatch):
    monkeypatch.setattr(gate, "SILENT_SECONDS", 0.05)
    with sending(client.base_url.port, b"", 9) as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


def test_a_dripping_upload_gives_up_its_place(client, monkeypatch):
    monkeypatch.setattr(gate, "SILENT_SECONDS", 0.2)
    with sending(client.base_url.port, PART, len(PART) + 500) as connection:
        while not select.select([connection], [], [], 0.01)[0]:
            connection.sendall(b".")
        assert connection.recv(99).startswith(b"HTTP/1.1 408")


def test_a_dripping_upload_does_not_postpone_the_stop(model, monkeypatch):
    monkeypatch.setattr(gate, "LAST_SECONDS", 0.05)
    with contextlib.ExitStack() as stack:
        with served(model) as client:
            connection = stack.enter_context(sending(client.base_url.port, PART, 10_000))
            client.get("/health")
        assert b"The service is stopping" in connection.makefile("rb").read()


def test_other_sites_pages_are_refused(client):
    own = str(client.base_url).rstrip("/")
    cases = [({"origin": own}, 200), ({"host": "localhost:1"}, 200), ({"host": "[::1]:1"}, 200)]
    cases += [({"origin": each}, 403) for each in ("http://other.example", "null", "http://127.0.0.1:1")]
    cases += [({"host": each}, 403) for each in ("other.example", "localhost.other.example", "127.0.0.1.example")]
    cases += [({"host": "localhost", "x-forwarded-for": "192.0.2.1"}, 403)]
    for vouched in ({"sec-fetch-site": "same-origin"}, {"x-requested-with": "Farfield"}):  # as behind a proxy
        cases += [(vouched | {"origin": "http://localhost:1"}, 200), (vouched | {"origin": "http://a.example"}, 403)]
    cases += [({"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"}, 403)]
    assert [(headers, client.get("/model", headers=headers).status_code) for headers, _ in cases] == cases


def test_a_token_guards_all_but_readiness(model, pictures, monkeypatch):
    monkeypatch.setenv("FARFIELD_TOKEN", "sesame")
    with served(model) as client:
        paths = ["/", "/model", "/drift", "/metrics", "/openapi.json", "/health"]
        assert [client.get(path).status_code for path in paths] == [401] * 5 + [200]
        assert post(client, pictures / "a/cat/0.png", headers={"authorization": "Bearer sesam"}).status_code == 401
        given = {"authorization": "Bearer sesame", "host": "models.example"}
        assert client.get("/model", headers=given).is_success and client.get("/", auth=("", "sesame")).is_success
        assert client.get("/model", headers=given | {"origin": "http://other.example"}).status_code == 403


def test_readiness_needs_no_token_under_a_prefix(model, monkeypatch):
    monkeypatch.setenv("FARFIELD_TOKEN", "sesame")
    (outer := FastAPI()).mount("/models/a", farfield.asgi_app(model))
    paths = ["health", "model", "page/health"]
    assert [TestClient(outer).get(f"/models/a/{path}").status_code for path in paths] == [200, 401, 401]


def test_a_page_is_not_answered_by_a_model_that_it_does_not_name(client, model):
    assert client.post("/page/answers?model=other").status_code == 409
    assert client.post(f"/page/site?model={model.card.digest}", json=[[1.0]] * 9).status_code == 422


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "models.example"])
def test_another_address_needs_a_token(host, model, monkeypatch):
    monkeypatch.delenv("FARFIELD_TOKEN", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *given, **options: pytest.fail("It would have listened."))
    with pytest.raises(farfield.InputError, match="set FARFIELD_TOKEN"):
        farfield.serve(model, host=host)


def test_wrong_options_are_named(client, model, tmp_path):
    cases = {"another --host or --port": {"port": client.base_url.port}, "both --site": {"port": 0, "site": tmp_path}}
    cases["did you mean 'serve.queue'"] = {"port": 0, "settings": {"serve.qeue": 1}}
    for cause, options in cases.items():
        with pytest.raises(farfield.InputError, match=cause):
            farfield.serve(model, **options)


def test_the_card_and_the_schema(client, model):
    card = client.get("/model").json()
    assert card["classes"] == model.classes and model.card.learned and "learned" not in card
    assert set(client.get("/openapi.json").json()["paths"]) == {"/predict", "/health", "/model", "/drift", "/metrics"}


def test_drift_is_check_on_the_latest_inputs(model, tmp_path):
    familiar = [save(tmp_path / f"{n}.png", pixels("ab"[n % 2], n // 2 % 2, 100 + n)) for n in range(20)]
    strange = [save(tmp_path / f"dark{n}.png", pixels("a", n % 2, n) // 4) for n in range(20)]
    with served(model, recent=20) as client:
        assert client.get("/drift").json()["samples"] == 0
        for files, unfamiliar in ((familiar, False), (strange, True)):
            post(client, *files)
            found, checked = client.get("/drift").json(), farfield.check(model, files)
            assert found["unfamiliar_site"] is unfamiliar and found["verdict"] == checked["verdict"]
            assert metric(client, "farfield_drift_shift") == pytest.approx(checked["shift"], rel=1e-4)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM")
@pytest.mark.slow
def test_on_sigterm_it_finishes_what_it_has_accepted(classifier, pictures):
    command = [sys.executable, "-m", "farfield", "serve", classifier, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(found[0] for line in process.stderr if (found := re.search(r"http://\S+", line)))
            file = {"files": (pictures / "a/cat/0.png").read_bytes()}
            request = httpx2.Request("POST", f"{address}predict", files=file, headers={"expect": "100-continue"})
            head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
            with socket.create_connection(("127.0.0.1", request.url.port)) as connection:
                connection.sendall(f"POST /predict HTTP/1.1\r\n{head}\r\n".encode())
                assert connection.recv(99).startswith(b"HTTP/1.1 100")  # it is accepted
                process.send_signal(signal.SIGTERM)
                time.sleep(0.5)
                connection.sendall(request.read())
                assert b'"label"' in connection.makefile("rb").read()
            assert process.wait(60) == 0
        finally:
            process.kill()
