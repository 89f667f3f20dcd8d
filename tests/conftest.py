import os
import signal
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings
from made_up import TINY, TINY_UNET, write_masked_pictures, write_pictures, write_wmh

import farfield
from farfield.cli.main import main

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_cache_and_one_thread(tmp_path_factory):
    os.environ["FARFIELD_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["OMP_NUM_THREADS"] = "1"  # so that subprocesses sum in the same order as this one
    torch.set_num_threads(1)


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
