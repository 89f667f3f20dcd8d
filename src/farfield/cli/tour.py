"""`farfield demo --tour`: the main job on drawn data, as the commands that a user would type."""

import shlex
from collections.abc import Callable
from pathlib import Path

from farfield.data.drawings import NEW_SITE, NEW_SITE_LABELLED, TRAINING_SITES, write_tour
from farfield.display.tables import wrapped
from farfield.storage.files import make_output_folder


def take_tour(out: Path, flags: list[str], run: Callable[[list[str]], object]) -> None:
    """Draw the data into `out`, then print and `run` each command, with the `flags` added."""
    data, best, adapted = out / "data", out / "best", out / "adapted"
    make_output_folder(out)
    if not data.exists():
        write_tour(data)
    steps = {
        "Get a model from labelled drawings in three styles, which play three sites. To need no download, the demo "
        "trains a tiny network. On your own data, leave out --set.": (
            ("auto", data / TRAINING_SITES, "--out", best, "--set", "auto.candidates=demo")
        ),
        "Pictures arrive from a new site, whose camera is darker. How do they look to the model?": (
            ("check", best / "model", data / NEW_SITE)
        ),
        "Adapt the model to those pictures. That needs no labels.": (
            ("adapt", best / "model", data / NEW_SITE, "--out", adapted)
        ),
        "What did that gain? Score both models on other pictures of the new site, whose labels neither has seen.": (
            ("evaluate", adapted / "model", data / NEW_SITE_LABELLED, "--against", best / "model")
        ),
    }
    for number, (purpose, command) in enumerate(steps.items(), 1):
        words = [*map(str, command), *flags]
        print(f"{wrapped(f'Step {number} of {len(steps)}. {purpose}')}\n$ farfield {shlex.join(words)}\n", flush=True)
        run(words)
        print()
    print("On your own pictures, run `farfield auto my-data --out runs/best`. To compare methods, run `farfield demo`.")
