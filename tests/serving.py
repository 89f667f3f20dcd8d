"""The service in a thread of the test's own process, on a free port of 127.0.0.1."""

import contextlib
import itertools
import threading

import httpx2
import uvicorn

from farfield.server.application import application
from farfield.server.listener import Server, _listening
from farfield.server.settings import ServeSettings

# The page is no wider than its window, and no picture failed to load.
FITS = """document.documentElement.scrollWidth <= innerWidth
    && [...document.querySelectorAll("img[src]")].every(image => !image.complete || image.naturalWidth)"""


@contextlib.contextmanager
def served(model, labelling=None, port=0, **settings):
    server = Server(uvicorn.Config(application(model, ServeSettings(**settings), labelling), log_level="warning"))
    with _listening("127.0.0.1", port) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx2.Client(base_url=address, timeout=60, trust_env=False, verify=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def post(client, *files, **options):
    """Each file is a path, or a name with its content."""
    parts = [each if isinstance(each, tuple) else (each.name, each.read_bytes()) for each in files]
    return client.post("/predict", files=[("files", part) for part in parts], **options)


def held(model, monkeypatch, after=0):
    """Events: the model has begun a batch, `after` so many that it ran freely; it may go on."""
    began, free, run, batches = threading.Event(), threading.Event(), model.run, itertools.count()

    def waiting(*arguments):
        if next(batches) >= after:
            began.set()
            free.wait(60)
        return run(*arguments)

    monkeypatch.setattr(model, "run", waiting)
    return began, free
