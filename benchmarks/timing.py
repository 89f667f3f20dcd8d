"""What the speed benchmarks share. Run them on an idle machine, and trust ratios rather than times."""

import statistics
import sys
import time
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import textbook

__all__ = ["DEVICE", "side_by_side", "textbook"]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def side_by_side(contestants, rounds=5):
    """Median milliseconds. They take turns, so that a busy moment hits all alike; the first round warms up."""
    times = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, work in contestants.items():
            start = time.perf_counter()
            work()
            if DEVICE.type == "cuda":
                torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(each[1:]) for name, each in times.items()}
