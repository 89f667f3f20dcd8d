import os
import re
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from made_up import TINY, TINY_UNET, with_settings, write_masked_pictures, write_pictures, write_wmh
from playwright.sync_api import sync_playwright

import farfield
from farfield.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache_and_one_thread(tmp_path_factory):
    os.environ["FARFIELD_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"  # so that subprocesses sum in the same order as this one
    torch.set_num_threads(1)


@pytest.fixture(scope="module", autouse=True)
def empty_cache(tmp_path_factory):
    """Each read adds up the cache's size, which is slow once it holds all the tests' pictures."""
    os.environ["FARFIELD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    return write_pictures(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="session")
def masked_pictures(tmp_path_factory):
    return write_masked_pictures(tmp_path_factory.mktemp("masked"))


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    return write_wmh(tmp_path_factory.mktemp("wmh"))


@pytest.fixture(scope="session")
def classifier(pictures, tmp_path_factory):
    return farfield.train(pictures, out=tmp_path_factory.mktemp("classifier"), target="c", **TINY | {"steps": 40})


@pytest.fixture(scope="session")
def scan_segmenter(scans, tmp_path_factory):
    return farfield.train(
        scans, out=tmp_path_factory.mktemp("segmenter"), target="Utrecht", **TINY_UNET | {"steps": 60}
    )


@pytest.fixture(scope="session")
def flair_segmenter(scans, tmp_path_factory):
    options = with_settings(TINY_UNET, {"data.modalities": ["FLAIR"]}) | {"steps": 30}
    return farfield.load(farfield.train(scans, out=tmp_path_factory.mktemp("flair"), **options))


@pytest.fixture(scope="session")
def picture_segmenter(masked_pictures, tmp_path_factory):
    out = tmp_path_factory.mktemp("segmenter")
    return farfield.load(farfield.train(masked_pictures, out=out, **TINY_UNET | {"steps": 40}))


@pytest.fixture(scope="module")  # no longer, as Playwright keeps an event loop running in the tests' thread
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """A narrow window, in which no script may fail and nothing may come from elsewhere."""
    page, faults = browser.new_page(viewport={"width": 360, "height": 800}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda sent: re.match(r"(blob:)?http://127\.0\.0\.1:|data:", sent.url) or faults.append(sent))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def cli(capsys):
    """Run the command in this process. A traceback would fail the test as an exception."""

    def run(*arguments):
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(each) for each in arguments])
        for number, handler in handlers.items():
            signal.signal(number, handler)
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run
