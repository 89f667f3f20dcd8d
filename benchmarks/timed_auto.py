"""`auto` as a user runs it, from an empty cache: its minutes, its memory, its score, and where the time goes.

    python benchmarks/timed_auto.py DATA --out DIR [--target SITE] [--minutes 5] [--keep-cache]

Give it an idle core, with the weights downloaded. The share of the backbones is of the time after the imports.
"""

import argparse
import os
import resource
import time
from pathlib import Path

import farfield


def timed(function, seconds):
    def wrapper(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append((time.time(), time.perf_counter() - start))
        return result

    return wrapper


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--target")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--keep-cache", action="store_true", help="use the usual cache, which may hold features")
    given, started, passes = parser.parse_args(), time.time(), []
    if not given.keep_cache:
        os.environ["FARFIELD_CACHE"] = str(given.out.with_name(f"{given.out.name}-cache"))
    from transformers import AutoImageProcessor, AutoModel  # noqa: F401 (their import is part of the start)

    from farfield.automl.summary import AutoSummary
    from farfield.models import bank

    bank._embed, imported = timed(bank._embed, passes), time.time()
    minutes = given.minutes - (imported - started) / 60
    print(farfield.auto(given.data, out=given.out, target=given.target, minutes=minutes))
    summary = AutoSummary.read(given.out / "summary.json")
    forward = sum(seconds for at, seconds in passes if at < imported + 60 * summary.minutes)
    print(f"\nImports {imported - started:.0f} s, then {60 * summary.minutes:.0f} s of {60 * minutes:.0f}.")
    print(f"The backbones took {forward / 60 / summary.minutes:.0%} of that.")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB.")


if __name__ == "__main__":
    main()
