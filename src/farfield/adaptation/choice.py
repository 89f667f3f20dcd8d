"""The choice of an adaptation method for a site, or of none."""

from dataclasses import dataclass, field

import numpy as np

from farfield.adaptation import cross_validation, methods
from farfield.adaptation.cross_validation import Scored
from farfield.adaptation.findings import site_shift
from farfield.adaptation.objections import objection
from farfield.adaptation.rehearsal import CHEAP, proven
from farfield.adaptation.site import SiteModel
from farfield.core.errors import InputError
from farfield.data.splits import patient_of
from farfield.metrics.metric import METRICS

USUAL_GAIN = 0.15  # share of the way to a perfect score; it counts as much as one rehearsed site
FINAL_SHARE = 0.75  # of the time that is left; the rest is for the card and the page


@dataclass
class Choice:
    parent: SiteModel
    model: SiteModel
    method: str | None  # None if the parent was kept
    reasons: list[str]
    scores: dict[str, Scored] = field(default_factory=dict)  # on the site's labels, by "parent" or method
    used_labels: bool = False  # to teach the new model or to choose it

    @property
    def verdict(self) -> list[str]:
        if not self.method:
            return ["The parent was kept: the new model gives the same answers.", *self.reasons, *self._scores()]
        ideas = "; then ".join(methods.METHODS[part].idea for part in methods.parts_of(self.method))
        return [f"Adapted with {self.method}: {ideas}.", *self.reasons, *self._scores(), self._gain()]

    @property
    def gain(self) -> tuple[float, float] | None:
        """Over the parent on the same labelled samples, and its 95% margin."""
        return self.scores[self.method].gain_over(self.scores["parent"]) if self.method and self.scores else None

    def _scores(self) -> list[str]:
        title, whose = METRICS[self.parent.metric].title, {"parent": "of the parent"}
        return [
            f"On the labels, the {title} {whose.get(name, f'after {name}')} is {each.estimate}."
            for name, each in self.scores.items()
        ]

    def _gain(self) -> str:
        if not self.gain:
            return "Without labels, the gain at this site could not be measured."
        metric, (gain, margin) = METRICS[self.parent.metric], self.gain
        unit = " points" if metric.perfect == 1 else ""
        found = f"the gain on the same samples is {metric.points(gain, '+')} ± {metric.points(margin)}{unit}"
        if abs(gain) <= margin:
            return f"These labels cannot show whether it is better than its parent: {found}."
        return f"It is {'better' if gain > 0 else 'worse'} than its parent: {found}."


def refuse_request(parent: SiteModel, method: str | None) -> None:
    if method:
        methods.refuse_impossible(method, parent)
        if methods.LABELS in methods.needs_of(method) and (lack := _too_few_labels(parent)):
            raise InputError(f"{lack}: label more, or leave out --method.")


def choose(parent: SiteModel, asked: str | None = None) -> Choice:
    """The `parent` stays as it is. A method that is `asked` for needs no evidence of a gain."""
    lack = _too_few_labels(parent)
    if not lack and (not asked or methods.LABELS in methods.needs_of(asked)):
        return _with_labels(parent, asked)
    choice = _without_labels(parent, asked)
    if not lack:
        choice.scores = {"parent": cross_validation.score(parent)}
        choice.scores |= {choice.method: cross_validation.score(choice.model)} if choice.method else {}
    elif parent.labelled:
        choice.reasons.append(f"{lack}, so the {len(parent.labelled)} given were not used.")
    return choice


def _too_few_labels(parent: SiteModel) -> str | None:
    least, scoring = parent.task.least_labels, [each for each in parent.labelled if not each.sample.is_draft]
    if len(scoring) >= least and len(cross_validation.folds(scoring)) > 1:
        return None
    samples = "labelled samples" if len(scoring) == len(parent.labelled) else "masks that a person drew or corrected"
    return f"A gain cannot be tested on fewer than {least} {samples}, or on those of one patient"


def _with_labels(parent: SiteModel, asked: str | None) -> Choice:
    """A few labels cannot choose among many methods. One learns from them, and failing that they test the default."""
    before = cross_validation.score(parent)
    scores = {"parent": before}
    if method := asked or methods.for_labels(parent):
        scores[method] = cross_validation.score(parent, method)
        if asked or promises_gain(scores[method], before, parent.card.rehearsed.get(method, [])):
            reasons = [] if asked else [_rehearsed(method, parent) or "That is the default with labels."]
            model = methods.applied(method, parent.given(FINAL_SHARE))
            return Choice(parent, model, method, reasons, scores, used_labels=True)
    plain = _without_labels(parent, None)
    if plain.method:
        scores[plain.method] = cross_validation.score(plain.model)
        if promises_gain(scores[plain.method], before, parent.card.rehearsed.get(plain.method, [])):
            reason = "It learns from no label, as learning from these promised no gain."
            return Choice(parent, plain.model, plain.method, [reason], scores, used_labels=True)
    reasons = ["There is no evidence of a gain from these labels.", _rehearsed(method, parent) if method else ""]
    return Choice(parent, parent, None, list(filter(None, reasons)), scores)


def promises_gain(after: Scored, before: Scored, rehearsed: list[float]) -> bool:
    """The gains at left-out sites and the gain on the labels, each weighted by its precision.

    A test on a few labels alone throws true gains away. Here they overrule the rehearsal only as they grow many.
    """
    usual, (gain, margin) = USUAL_GAIN * before.room, after.gain_over(before)
    expected = float(np.mean([usual, *rehearsed]))
    return before.room > 0 and expected * (margin / 2) ** 2 + gain * max(usual, abs(expected)) ** 2 > 0


def _rehearsed(method: str, parent: SiteModel) -> str:
    gains = ", ".join(METRICS[parent.metric].points(gain, "+") for gain in parent.card.rehearsed.get(method, []))
    return gains and f"Rehearsed on sites left out of training, {method} gained {gains} points."


def _without_labels(parent: SiteModel, asked: str | None) -> Choice:
    if reason := objection(parent):
        return Choice(parent, parent, None, [reason])
    method, reason = (asked, "") if asked else _default(parent)
    model = methods.applied(method, parent.given(FINAL_SHARE)) if method else parent
    return Choice(parent, model, method, [reason] if reason else [])


def _default(parent: SiteModel) -> tuple[str | None, str]:
    card, remedy = parent.card, "Label a few samples, or choose one with --method."
    shift = site_shift(card, parent.features.styles, np.array([patient_of(entry) for entry in parent.entries]))
    if shift is not None and shift <= 1:
        return None, "The site looks like those that the model knows, so there is nothing to adapt to without labels."
    if card.rehearsed:
        for method in methods.possible([name for name in proven(card.rehearsed) if name in CHEAP], parent):
            return method, _rehearsed(method, parent)
        return None, f"No method gained reliably when it was rehearsed on sites left out of training. {remedy}"
    for method in methods.possible(["batch-norm+prototypes", "prototypes"], parent):
        return method, "That is the default for a classifier with this backbone."
    return None, f"Without labels nothing shows that a method would help, and some do much harm. {remedy}"
