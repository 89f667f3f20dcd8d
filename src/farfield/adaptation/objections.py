"""When a site's unlabelled samples cannot be trusted to guide a model."""

import shlex

import numpy as np

from farfield.adaptation import batch_norm
from farfield.adaptation.site import SiteModel
from farfield.core.errors import abridge
from farfield.tasks.source_statistics import SourceStatistics, logits, main_spreads, predicted_shares

LEAST_FOR_OTHERS = 0.45  # of the answers that the other classes get at the sources
LEAST_SURE_FOR_OTHERS = 0.6  # the same, in the surer half of the answers
NEARLY_ALL = 0.95  # of the answers
FAR_BEYOND = 1.2  # times a class's lead at the sources; a new site seldom makes a model surer of the right class
FULL_SPREAD = 0.8  # of the sources'


def too_few(parent: SiteModel) -> str | None:
    least = min(parent.task.least_unlabelled(), parent.task.site_samples)
    if len(parent.entries) < least:
        return f"{len(parent.entries)} samples are too few to adapt without labels, which takes {least}."
    return None


def one_class(parent: SiteModel) -> str | None:
    """Return a reason not to adapt, if the scores all lie where one class does.

    The site may then hold only that class, which no calibration can tell from a shift.
    """
    clusters = parent.card.clusters[0] if parent.card.clusters else None
    if parent.mix or not parent.task.single_label:
        return None
    probabilities = parent.probabilities()
    shares = predicted_shares(probabilities)
    if shares[first := shares.argmax()] < NEARLY_ALL:
        return None
    if clusters and len(clusters.centre) == len(shares):
        lead = (logits(probabilities).mean(0) - clusters.centre)[first] * len(shares) / (len(shares) - 1)
        if lead > FAR_BEYOND * clusters.lead:
            return None
    name = parent.card.classes[first]
    example = shlex.quote(f"{name}=0.5")
    return (
        f"Nearly all of the site's samples look like {name}. Either the site holds only that one of the classes, or "
        f"its scores have shifted. If it holds others too, say roughly how common each is, as in --mix {example}."
    )


def few_classes(parent: SiteModel) -> str | None:
    """Return a reason not to adapt, if the site seems to lack classes.

    Its own statistics would push the answers toward classes that it does not hold.
    """
    classes = parent.card.classes
    if not parent.task.single_label:
        return None
    has_batch_norm = bool(batch_norm.layers(parent.predictor))
    few = only_classes(parent.probabilities(), parent.card.source_statistics, has_batch_norm)
    if few and not (has_batch_norm and _blending_shows_more_classes(parent)):
        return (
            f"The site seems to hold only one or two of the classes ({abridge([classes[each] for each in few])}), and "
            "its statistics would push answers to the others. If it does hold them all, the model fails there: "
            "label a few pictures of each."
        )
    return None


def only_classes(probabilities: np.ndarray, sources: SourceStatistics | None, trained_backbone: bool) -> list[int]:
    """Return the one or two classes that take most of the answers that the others get at the sources, if any.

    A shift scatters unsure answers over all classes, so the sure ones tell more; but easy classes crowd those at any
    site. The spread tells the cases apart, where a trained backbone has drawn each class together tightly enough.
    """
    confidence, classes = probabilities.max(1), probabilities.shape[1]
    usual = np.array(sources.shares) if sources else np.full(classes, 1 / classes)
    for count in range(1, min(3, classes)):
        if not (trained_backbone and sources and len(sources.spreads) >= count):
            few = _crowding(probabilities, usual, count, LEAST_FOR_OTHERS)
        elif main_spreads(probabilities)[count - 1] < FULL_SPREAD * sources.spreads[count - 1]:
            few = _crowding(probabilities[confidence >= np.median(confidence)], usual, count, LEAST_SURE_FOR_OTHERS)
        else:
            continue
        if few:
            return few
    return []


def _blending_shows_more_classes(parent: SiteModel) -> bool:
    """Say whether blending batch norm spreads the answers over more classes.

    That happens if a shift had merged classes, and not if the site really has only two.
    """
    sources = parent.card.source_statistics
    if not sources or len(sources.shares) < 3 or len(sources.spreads) < 2:
        return False
    blended = parent.copy()
    batch_norm.blend_batch_norm(blended)
    return bool(main_spreads(blended.probabilities())[1] >= FULL_SPREAD * sources.spreads[1])


def _crowding(probabilities: np.ndarray, usual: np.ndarray, count: int, least: float) -> list[int]:
    here = predicted_shares(probabilities)
    few = np.argsort(-here)[:count]
    return few.tolist() if 1 - here[few].sum() < least * (1 - usual[few].sum()) else []
