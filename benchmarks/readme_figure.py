"""Draws the README's picture from the PACS table in docs/results.md. Run it when that table changes."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS = Path(__file__).parents[1] / "docs"
NAMES = {"tafcal": "TAF-Cal", "fnn": "FNN", "cfnn": "CFNN"}

section = (DOCS / "results.md").read_text("utf-8").split("\n## PACS\n")[1].split("\n## ")[0]
header, _, *rows = (line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("|"))
scores = {name.strip("`"): np.array(values, float) for name, *values in rows}

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "farfield"})
figure, axes = plt.subplots(figsize=(7, 2.8), layout="constrained")
places = np.arange(len(header) - 1)
for number, (method, name) in enumerate(NAMES.items()):
    bars = axes.bar(places + (number - 1) * 0.27, scores[method] - scores["erm"], 0.25, label=name)
    axes.bar_label(bars, fmt="%+.1f", fontsize=8, padding=2)
axes.axhline(0, color="0.3", linewidth=0.8)
axes.set_xticks(places, header[1:])
axes.set(ylabel="points over ERM", title="Accuracy on a PACS domain left out of training (one seed)")
axes.margins(y=0.12)
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False, ncols=3, loc="lower left")
figure.savefig(DOCS / "pacs.svg", metadata={"Date": None, "Creator": None})
