"""Giving a classifier the classes that a site's labels name and that it lacks."""

import copy
import difflib
from collections import Counter
from pathlib import Path

import torch
from torch import nn

from farfield.core.errors import abridge
from farfield.core.names import fold, natural_order, usual_spellings
from farfield.data.dataset import Dataset
from farfield.pipeline.model import Model
from farfield.tasks import Task

LEAST_LABELS = 3  # fewer are as likely a slip, and could not be tested
ALIKE = 0.85  # as 'tumor' and 'tumour' are


def new_classes(dataset: Dataset, task: Task, path: Path) -> list[str]:
    """Return the classes to add. Samples with any other unknown label leave the data set, and become its problems.

    Only a table can add a class, as a folder may well be called 'unsorted'.
    """
    labels = [each.label for each in dataset.samples if each.label and each.splits != ("test",)]
    counts, known = Counter(map(fold, labels)), {fold(name): name for name in task.classes}
    if not task.single_label or path.is_dir() or known.keys().isdisjoint(counts):
        return []
    unlabelled, added, refused = [key for key in known if not counts[key]], [], set()
    for name in natural_order(usual_spellings(label for label in labels if fold(label) not in known).values()):
        if close := difflib.get_close_matches(fold(name), unlabelled, 1, ALIKE):
            cause = f"it looks like '{known[close[0]]}'. Spell it so, or label some samples of each"
        elif counts[fold(name)] < LEAST_LABELS:
            cause = f"a new class takes {LEAST_LABELS} labels. Label more, or choose from {abridge(task.classes, 12)}"
        else:
            added.append(name)
            continue
        refused.add(fold(name))
        dataset.problems.append(f"{path} has the label '{name}', which the model lacks: {cause}.")
    dataset.samples = [each for each in dataset.samples if fold(each.label or "") not in refused]
    return added


@torch.no_grad()
def with_classes(model: Model, added: list[str]) -> Model:
    """Return a copy whose heads have room for these classes.

    Their logit is the others' mean, so it never answers them.
    """
    classes, networks = [*model.classes, *added], model.module.members
    networks = copy.deepcopy(networks, {id(each.backbone): each.backbone for each in networks})
    card = model.card.model_copy(update={"classes": classes, "source_statistics": None}, deep=True)
    for network, member in zip(networks, card.members, strict=True):
        network.architecture = member.architecture = member.architecture.model_copy(update={"classes": len(classes)})
        head, network.head = network.head, nn.Linear(network.width, len(classes), device=model.module.device)
        for old, new in zip(head.parameters(), network.head.parameters(), strict=True):
            new[: len(old)], new[len(old) :] = old, old.mean(0)
    return Model(card, card.make_task().predictor(networks).eval(), model.files)
