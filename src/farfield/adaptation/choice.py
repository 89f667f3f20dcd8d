"""The choice of an adaptation method for a site, or of none."""

from dataclasses import dataclass, field, replace

import numpy as np

from farfield.adaptation import cross_validation, methods
from farfield.adaptation.centring import assumption
from farfield.adaptation.cross_validation import Scored
from farfield.adaptation.findings import site_shift
from farfield.adaptation.objections import few_classes, one_class, too_few
from farfield.adaptation.site import SiteModel
from farfield.core.errors import InputError
from farfield.data.splits import patient_of
from farfield.metrics.metric import METRICS

USUAL_GAIN = 0.15  # share of the way to a perfect score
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
            return ["The model was left as it was, and gives the same answers.", *self.reasons, *self._scores()]
        ideas = ", and then ".join(methods.METHODS[part].idea for part in methods.parts_of(self.method))
        first, model = f"The model was adapted ({self.method}): {ideas}.", self.model
        assumed = [assumption(model.task, model.shifts, bool(model.mix))] if self.method.endswith("centre") else []
        return [first, *self.reasons, *assumed, *self._scores(), self._gain()]

    @property
    def gain(self) -> tuple[float, float] | None:
        """The gain over the parent on the same labelled samples, and its 95% margin."""
        return self.scores[self.method].gain_over(self.scores["parent"]) if self.method and self.scores else None

    def _scores(self) -> list[str]:
        title = METRICS[self.parent.metric].title
        return [f"On the labels, the {title} {_when(name)} is {each.estimate}." for name, each in self.scores.items()]

    def _gain(self) -> str:
        if not self.gain:
            return "Without labels, the gain at this site could not be measured."
        metric, (gain, margin) = METRICS[self.parent.metric], self.gain
        unit = " points" if metric.in_points else ""
        value, low, high = (metric.points(each, "+") for each in (gain, gain - margin, gain + margin))
        found = f"the gain on the same samples is {value}{unit} ({low} to {high})"
        if abs(gain) <= margin:
            lower = " A loss of that size can be chance: label more to settle it." if gain < 0 else ""
            return f"These labels cannot show whether it is better than before: {found}.{lower}"
        return f"It is {'better' if gain > 0 else 'worse'} than before: {found}."


def _when(name: str) -> str:
    """The words for a key of `Choice.scores`."""
    return "before adapting" if name == "parent" else f"after adapting ({name})"


def refuse_request(parent: SiteModel, method: str | None) -> None:
    if method:
        methods.refuse_impossible(method, parent)
        if methods.LABELS in methods.needs_of(method) and (lack := _too_few_labels(parent)):
            raise InputError(f"{lack}: label more, or leave out --method.")


def choose(parent: SiteModel, asked: str | None = None) -> Choice:
    """Choose a method for the site, and apply it to a copy of the `parent`.

    A method that is `asked` for needs no evidence of a gain.
    """
    lack = _too_few_labels(parent)
    if not lack and (not asked or methods.LABELS in methods.needs_of(asked) or asked.endswith("centre")):
        return _with_labels(parent, asked)
    choice = _without_labels(parent, asked)
    if not lack:
        choice.scores = {"parent": cross_validation.score(parent)}
        choice.scores |= {choice.method: cross_validation.score(choice.model)} if choice.method else {}
    elif parent.labelled:
        choice.used_labels = bool(choice.model.shifts)
        use = "only helped to find the shift" if choice.used_labels else "were not used"
        choice.reasons.append(f"{lack}, so the {len(parent.labelled)} given {use}.")
    return choice


def _too_few_labels(parent: SiteModel) -> str | None:
    least, scoring = parent.task.least_labels, [each for each in parent.labelled if not each.sample.is_draft]
    if len(scoring) >= least and len(cross_validation.folds(scoring)) > 1:
        return None
    samples = (
        "labelled samples"
        if len(scoring) == len(parent.labelled)
        else "samples that the model neither drew nor learned"
    )
    return f"A gain cannot be tested on fewer than {least} {samples}, or on those of one patient"


def _with_labels(parent: SiteModel, asked: str | None) -> Choice:
    """Try the one method that learns from labels and, if it harms, the default for no labels.

    A few labels could not choose among more.
    """
    before = cross_validation.score(parent)
    scores = {"parent": before}
    if method := asked or methods.for_labels(parent):
        scores[method] = cross_validation.score(parent, method)
        if asked or promises_gain(scores[method], before):
            model = methods.applied(method, parent.given(FINAL_SHARE))
            return Choice(parent, model, method, [], scores, used_labels=True)
    plain = _without_labels(replace(parent, labelled=()), None)
    if plain.method:
        plain.model.labelled = parent.labelled
        scores[plain.method] = cross_validation.score(plain.model)
        if promises_gain(scores[plain.method], before):
            reason = "It learns from no label, as learning from these promised no gain."
            return Choice(parent, plain.model, plain.method, [reason], scores, used_labels=True)
    return Choice(parent, parent, None, ["There is no evidence of a gain from these labels."], scores)


def promises_gain(after: Scored, before: Scored) -> bool:
    """Say whether a gain is likely, by weighing the gain on the labels and the usual gain, each by its precision.

    A test on a few labels alone throws true gains away. Here they overrule what is usual only as they grow many,
    or where they show a clear loss.
    """
    usual, (gain, margin) = USUAL_GAIN * before.room, after.gain_over(before)
    return before.room > 0 and gain + margin >= 0 and (margin / 2) ** 2 + gain * usual > 0


def _without_labels(parent: SiteModel, asked: str | None) -> Choice:
    method = asked or _default(parent)
    objection = one_class if method == "centre" else few_classes
    if reason := too_few(parent) or objection(parent) or (None if asked else _reason_to_leave(parent, method)):
        return Choice(parent, parent, None, [reason])
    assert method
    return Choice(parent, methods.applied(method, parent.given(FINAL_SHARE)), method, [])


def _default(parent: SiteModel) -> str | None:
    """Return the method to use without labels.

    A network that was trained whole needs more than a correction of its scores' offset.
    """
    trained = ["batch-norm+centre" if parent.mix else "batch-norm+prototypes"] if parent.task.single_label else []
    return next(iter(methods.possible([*trained, "centre"], parent)), None)


def _reason_to_leave(parent: SiteModel, method: str | None) -> str | None:
    patients = np.array([patient_of(entry) for entry in parent.entries])
    shift = site_shift(parent.card, parent.features.styles, patients)
    if shift is not None and shift <= 1 and not parent.mix:
        return "The site looks like those that the model knows, so there is nothing to adapt to without labels."
    if not method:
        return (
            "Without labels nothing shows that a method would help, and some do much harm. Label a few samples: "
            "`farfield check MODEL PICTURES --out DIR` lists some in DIR/to-label.csv."
        )
    return None
