"""How soon the labelling page shows the next picture after a key, in Chromium.

python benchmarks/labelling.py MODEL PICTURES

It takes a classifier, and makes a site of links to the pictures, which it repeats as often as needed.
The browser runs on this machine too.
"""

import argparse
import csv
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

# From the key's own time to the end of the first frame that holds another picture.
WATCH = """() => {
    window.delays = [];
    addEventListener("keydown", event => {
        const before = document.querySelector("#pictures img");
        (function look() {
            requestAnimationFrame(() => document.querySelector("#pictures img") === before
                ? look() : setTimeout(() => delays.push(performance.now() - event.timeStamp)));
        })();
    }, true);
}"""

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("pictures", type=Path)
parser.add_argument("--site", type=int, default=5000, help="pictures at the site")
parser.add_argument("--keys", type=int, default=100)
parser.add_argument("--pause", type=int, default=300, help="milliseconds between keys")
arguments = parser.parse_args()
found = sorted(file.absolute() for file in arguments.pictures.rglob("*") if file.suffix in (".jpg", ".png"))

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    (site := Path(folder, "site")).mkdir()
    for number, file in zip(range(arguments.site), itertools.cycle(found)):
        (site / f"{number}{file.suffix}").symlink_to(file)
    options = ["--site", site, "--out", Path(folder, "out"), "--port", "0", "--device", "cpu"]
    command = [sys.executable, "-m", "farfield", "serve", arguments.model, *options]
    server = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        while not (address := re.search(r"http://127.0.0.1:\d+", line := next(server.stderr))):
            print(line, end="", file=sys.stderr)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(address[0])
        page.locator("#score p").wait_for()
        page.locator("#pictures img").wait_for()
        page.evaluate(WATCH)
        for number in range(arguments.keys):
            page.keyboard.press("12"[number % 2])
            page.wait_for_timeout(arguments.pause)
        page.wait_for_timeout(2000)
        delays = page.evaluate("delays")
    finally:
        server.terminate()
        server.wait()
    with Path(folder, "out/to-label.csv").open(encoding="utf-8") as file:
        saved = sum(bool(row["label"]) for row in csv.DictReader(file))
median, most = np.percentile(delays, [50, 95])
print(f"{saved} labels from {arguments.keys} keys, with {arguments.site:,} pictures at the site.")
print(f"The next picture: median {median:.0f} ms, 95 in 100 within {most:.0f} ms, at worst {max(delays):.0f} ms.")
