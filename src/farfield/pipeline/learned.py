"""Recognizing a model's training patients in other data. The card holds only digests of their ids."""

from collections.abc import Iterable

from farfield.core.names import fold
from farfield.data.dataset import ONLY_DOMAIN, Sample
from farfield.data.splits import mark_of, patient_ids
from farfield.pipeline.card import ModelCard


def known_patients(card: ModelCard, samples: Iterable[Sample], global_ids: bool | None) -> set[str]:
    """Return the marks, as these samples spell them, of the patients that the model learned from."""
    learned = set(card.learned.split())
    return {
        mark_of(name)
        for sample in samples
        for name in patient_ids(sample)
        if any(mark_of(each) in learned for each in _spellings(name, sample.domain, card.source_domains, global_ids))
    }


def _spellings(name: str, site: str, sources: list[str], global_ids: bool | None) -> list[str]:
    """Return the ways in which the training data may have named this patient.

    An id that holds only within its site, as a patient's folder does, is spelled `<site>/<id>`.
    """
    bare = name.removeprefix(f"{site}/").removeprefix(f"{fold(site)}/")
    if global_ids is False:
        sites = [site] if site != ONLY_DOMAIN else []
    else:  # data that names no site may be of any
        sites = [each for each in sources if global_ids or ONLY_DOMAIN in (site, each)] + [site]
    within = [f"{spelling}/{bare}" for each in sites for spelling in (each, fold(each))]
    return within if global_ids is False else [bare, *within]
