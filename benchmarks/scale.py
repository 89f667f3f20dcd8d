"""Time and peak memory of inspect, train (one epoch) and predict as the data grows. Linux only.

python benchmarks/scale.py 10000 100000
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image


def write_pictures(folder, count):
    random = np.random.default_rng(0)
    for number in range(count):
        path = folder / f"site{number % 4}" / f"class{number % 5}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(100 + 30 * (number % 5), size=(32, 32, 3), dtype=np.uint8)).save(path)


def measure(*arguments, cache):
    start = time.perf_counter()
    command = [sys.executable, "-m", "farfield", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"FARFIELD_CACHE": str(cache)})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


for count in map(int, sys.argv[1:]):
    with tempfile.TemporaryDirectory() as temporary:
        data, run, cache = (Path(temporary, name) for name in ("data", "run", "cache"))
        write_pictures(data, count)
        commands = (
            ["inspect", data],
            ["train", data, "--preset", "demo", "--epochs", "1", "--out", run],
            ["predict", run, data, "--out", run / "predictions.csv"],
        )
        for command in commands:
            seconds, gigabytes = measure(*command, cache=cache)
            print(f"{count:8} pictures  {command[0]:8}{seconds:7.1f} s{gigabytes:6.2f} GB", flush=True)
