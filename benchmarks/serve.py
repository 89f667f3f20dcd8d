"""`farfield serve` under load, beside `predict` and ONNX Runtime on the same files.

python benchmarks/serve.py MODEL PICTURES

It takes a model with one answer for each picture, on Linux. Every twentieth request holds a damaged file.
The clients run on this machine too, and their time counts against the service. ONNX Runtime takes part only on a CPU.
"""

import argparse
import http.client
import io
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image
from timing import side_by_side

import farfield
from farfield.core.console import console

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("pictures", type=Path)
parser.add_argument("--device", default="cpu")
parser.add_argument("--requests", type=int, default=1000)
parser.add_argument("--clients", type=int, default=16)
parser.add_argument("--rounds", type=int, default=10, help="of all requests, over which the memory is watched")
arguments = parser.parse_args()
console.quiet = True
found = sorted(file for file in arguments.pictures.rglob("*") if file.suffix in (".jpg", ".png"))
again = itertools.cycle(found)
files = [next(again) if number % 20 < 19 else None for number in range(arguments.requests)]
model, expected = farfield.load(arguments.model, device=arguments.device), {}


def exported():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads would slow the rival
    with tempfile.TemporaryDirectory() as folder:
        farfield.export(model, out=Path(folder, "model.onnx"))
        return onnxruntime.InferenceSession(Path(folder, "model.onnx"), options, providers=["CPUExecutionProvider"])


def with_onnx(session, file):
    picture = Image.open(file).convert("RGB").resize((model.card.preprocessing.size,) * 2, Image.Resampling.BILINEAR)
    session.run(None, {"images": np.asarray(picture).transpose(2, 0, 1)[None] / np.float32(255)})


def with_predict():
    good = [file for file in files if file]
    for start in range(0, len(good), len(found)):  # within one call it would answer each file only once
        some = good[start : start + len(found)]
        expected.update(zip(some, map(model.task.output.row, model.predict(some)), strict=True))


def send(connection, *contents):
    head = b'--border\r\nContent-Disposition: form-data; name="files"; filename="x.png"\r\n\r\n'
    body = b"".join(head + content + b"\r\n" for content in contents) + b"--border--\r\n"
    connection.request("POST", "/predict", body, {"Content-Type": "multipart/form-data; boundary=border"})


def after_a_hang_up(count):
    """The seconds that a request takes after another client sent huge blank pictures, and left."""
    Image.new("1", (8900, 8900)).save(blank := io.BytesIO(), "PNG")
    send(leaving := http.client.HTTPConnection("127.0.0.1", port), *[blank.getvalue()] * count)
    time.sleep(0.5)
    leaving.close()
    start = time.perf_counter()
    ask(http.client.HTTPConnection("127.0.0.1", port), found[0])
    return time.perf_counter() - start


def ask(connection, file):
    send(connection, file.read_bytes() if file else b"damaged")
    response = connection.getresponse()
    return response.status, json.load(response)[0]


def client(number):
    """The largest difference from `predict`."""
    connection, differences = http.client.HTTPConnection("127.0.0.1", port), [0]
    for file in files[number :: arguments.clients]:
        status, item = ask(connection, file)
        assert status == (200 if file else 422) and item.get("label") == expected.get(file, {}).get("label"), item
        differences += [abs(item[name] - cell) for name, cell in expected.get(file, {}).items() if type(cell) is float]
    return max(differences)


def megabytes():
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) / 1000


command = [sys.executable, "-m", "farfield", "serve", arguments.model, "--port", "0", "--device", arguments.device]
server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
try:
    port = next(int(at[1]) for line in server.stderr if (at := re.search(r"http://127.0.0.1:(\d+)", line)))
    one = http.client.HTTPConnection("127.0.0.1", port)
    contestants = {"serve": lambda: ask(one, found[0]), "predict": lambda: model.predict(found[0])}
    if model.module.device.type == "cpu":
        contestants["ONNX Runtime"] = partial(with_onnx, exported(), found[0])
    times, rival = side_by_side(contestants, 51), list(contestants)[-1]
    for name, each in times.items():
        print(f"One picture, {name}: {each:.1f} ms, {each / times[rival]:.2f}× {rival}'s")
    print(f"The service adds {times['serve'] - times['predict']:.1f} ms to predict")
    start = time.perf_counter()
    with_predict()
    alone = time.perf_counter() - start
    for done in range(1, arguments.rounds + 1):
        start = time.perf_counter()
        with ThreadPoolExecutor(arguments.clients) as clients:
            difference = max(clients.map(client, range(arguments.clients)))
        seconds = time.perf_counter() - start
        print(
            f"{done * len(files):6} requests: {len(files) / seconds:.1f} a second, {alone / seconds:.2f} of predict's; "
            f"answers within {difference:.0e}; {megabytes():.0f} MB",
            flush=True,
        )
    for count in (8, 5):  # more than a request may hold, and the most that it may
        print(f"After {count} pictures of 8900 × 8900 and a hang-up, the next takes {after_a_hang_up(count):.1f} s")
finally:
    server.terminate()
    server.wait()
