"""The adapted model. Its card claims only what was measured of it, never what held for its parent."""

from dataclasses import replace

import numpy as np

from farfield.adaptation.centring import with_moved_thresholds
from farfield.adaptation.choice import Choice
from farfield.adaptation.cross_validation import Scored
from farfield.core.settings import AutoSettings
from farfield.data.splits import marks_of
from farfield.metrics.intervals import score_interval
from farfield.metrics.metric import METRICS
from farfield.pipeline.card import WEIGHTS, Adaptation, ModelCard, Verdict, as_parent
from farfield.pipeline.familiarity import Familiarity
from farfield.pipeline.model import Model
from farfield.tasks.classification.confidence import fit_review, fit_temperature, tempered
from farfield.tasks.source_statistics import SourceStatistics
from farfield.tasks.steps import Review, Temperature

USUAL_THRESHOLD = 0.8  # of confidence, for a model that stores nothing of its errors


def adapted_model(choice: Choice, parent: Model) -> Model:
    site, scored = choice.model, choice.scores.get(choice.method or "parent")
    origin = next((as_parent(file.absolute()) for file in parent.files if file.name == WEIGHTS), None)
    card = parent.card.model_copy(update={"parent": origin, "adaptation": Adaptation(method=choice.method)})
    if choice.method:
        styles = site.features.styles
        card.familiarity, card.verdict, card.clusters = Familiarity.of(styles, styles, [styles]), None, []
        card.steps = with_moved_thresholds(parent.card, site.shifts) if site.shifts else card.steps
    if choice.used_labels:
        card.learned = " ".join(sorted({*card.learned.split(), *marks_of(site.labelled)}))
    if scored and len(site.labelled) >= site.task.least_validation:
        score = scored.estimate
        if score.guessing != METRICS[score.metric].perfect:  # labels of one class cannot tell skill from guessing
            card.verdict = Verdict(score=score, on="its site's labelled samples, each left out in turn")
    if site.task.single_label:
        _set_confidence(card, choice, scored if choice.used_labels else None)
    elif choice.method and scored:
        card.steps = site.task.calibrator.cutoffs(scored.results, scored.references, scored.patients)
    task = card.make_task()
    is_new = card.verdict is not parent.card.verdict
    if card.verdict and is_new and scored and task.single_label and task.thresholds:  # score at its final threshold
        results = task.decided(
            tempered(scored.results, task.temperature / choice.parent.task.temperature), scored.metric
        )
        card.verdict = card.verdict.model_copy(update={"score": replace(scored, results=results).estimate})
    return Model(card, task.predictor(site.networks).eval())


def _set_confidence(card: ModelCard, choice: Choice, scored: Scored | None) -> None:
    """Set the card's temperature and its threshold for review.

    Without labels the temperature stays. Unless labels back a rule, as many go to review as the parent sent.
    """
    threshold = card.source_statistics.threshold if card.source_statistics else None
    inherited = card.review or Review(below=threshold or USUAL_THRESHOLD, accuracy=0)
    if not choice.method:
        card.review = inherited
        return
    temperature, calibrator = choice.parent.task.temperature, card.make_task().calibrator
    if scored:
        plain = tempered(scored.results, 1 / choice.parent.task.temperature)
        temperature = fit_temperature(plain, scored.references)
        cutoffs = calibrator.cutoffs(tempered(plain, temperature), scored.references, scored.patients)
    else:  # no sample backs them any more
        cutoffs = calibrator.cutoffs(np.zeros((0, len(card.classes))), np.zeros(0), np.zeros(0))
    card.steps = [Temperature(value=temperature)] if temperature != 1 else []
    card.steps += [step for step in cutoffs if not isinstance(step, Temperature)]
    probabilities = choice.model.probabilities(temperature)
    card.source_statistics, confidence = SourceStatistics.of(probabilities), probabilities.max(1)
    backed = None
    if scored:
        aim = inherited.accuracy if not choice.parent.card.adaptation else 0
        aim = aim or AutoSettings().review_accuracy
        backed = backed_review(tempered(plain, temperature), scored, confidence, aim)
    if backed:
        card.review = backed
    elif inherited.below <= 1:
        share = np.mean(choice.parent.probabilities().max(1) < inherited.below)
        card.review = Review(below=float(np.quantile(confidence, share)), accuracy=0)


def backed_review(probabilities: np.ndarray, scored: Scored, at_site: np.ndarray, aim: float) -> Review | None:
    """Choose the threshold for review, from the labelled samples' `probabilities` and the confidences `at_site`.

    A few labels cannot back a high `aim`. Then as many answers are marked as are likely wrong, and the rest
    get the accuracy that can be backed. There is no rule if guessing would reach that.
    """
    if (review := fit_review(probabilities, scored.references, scored.patients, aim)).below <= 1:
        return review
    right = probabilities.argmax(1) == scored.references
    below = float(np.quantile(at_site, 1 - (right.sum() + 1) / (len(right) + 2)))
    kept = probabilities.max(1) >= below
    accuracy = np.floor(100 * score_interval(right[kept], None, scored.patients[kept])[1]) / 100
    return Review(below=below, accuracy=accuracy) if accuracy > 1 / probabilities.shape[1] else None


def review_in_words(review: Review) -> str:
    if review.below > 1:
        return "Every answer is marked for review, as before."
    marked = f"Answers that are less than {review.below:.0%} sure are marked for review."
    if not review.accuracy:
        return f"{marked} No accuracy can be promised for the others."
    return f"{marked} At least {review.accuracy:.0%} of the others should be right."
