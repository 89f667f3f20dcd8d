"""The adaptation methods by name, and what each needs. Several are joined with +, and act in turn."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from farfield.adaptation import batch_norm
from farfield.adaptation.centring import centre_logits
from farfield.adaptation.correction import correct_head
from farfield.adaptation.finetune import fine_tune
from farfield.adaptation.head import refit_head
from farfield.adaptation.prototypes import use_prototypes
from farfield.adaptation.site import SiteModel
from farfield.adaptation.uda import align_masks
from farfield.core.errors import InputError
from farfield.core.names import match_name


@dataclass(frozen=True)
class Need:
    is_met: Callable[[SiteModel], object]
    otherwise: str


@dataclass(frozen=True)
class Method:
    idea: str
    apply: Callable[[SiteModel], None]
    needs: tuple[Need, ...]


BATCH_NORM = Need(lambda model: batch_norm.layers(model.predictor), "the backbone is frozen or has no batch norm")
UNFROZEN = Need(lambda model: not model.is_frozen, "the backbone is frozen")
TRAINABLE = Need(
    lambda model: not model.is_frozen or model.card.architecture.head == "decoder", "the backbone is frozen"
)
LABELS = Need(lambda model: model.labelled, "it needs labels, and the data has none")
SOURCES = Need(lambda model: model.sources, "it goes on training on the sources, and needs --source-data")

METHODS = {
    "batch-norm": Method(
        "its normalization layers were adjusted to the site's pictures", batch_norm.blend_batch_norm, (BATCH_NORM,)
    ),
    "centre": Method("the shift that the site gives its scores was taken away", centre_logits, ()),
    "prototypes": Method("it learned what each class looks like at the site, from its own answers", use_prototypes, ()),
    "uda": Method("it was trained until its masks here look like its usual ones", align_masks, (UNFROZEN, SOURCES)),
    "head": Method("its last layer was tuned to your labels", refit_head, (LABELS,)),
    "correct": Method("its last layer was corrected by your labels", correct_head, (LABELS,)),
    "finetune": Method("it was trained briefly on your labels", fine_tune, (TRAINABLE, LABELS)),
}


def parts_of(method: str) -> list[str]:
    return [match_name("adaptation method", part.strip(), list(METHODS)) for part in method.split("+")]


def needs_of(method: str) -> list[Need]:
    parts = parts_of(method)
    suits = Need(lambda model: set(parts) <= set(model.task.adaptations), "it is for another task")
    return [suits, *(need for part in parts for need in METHODS[part].needs)]


def possible(methods: Iterable[str], model: SiteModel) -> list[str]:
    return [method for method in methods if all(need.is_met(model) for need in needs_of(method))]


def for_labels(model: SiteModel) -> str | None:
    """Return the task's first method that learns from labels and suits the model."""
    return next((each for each in possible(model.task.adaptations, model) if LABELS in METHODS[each].needs), None)


def refuse_impossible(method: str, model: SiteModel) -> None:
    for need in needs_of(method):
        if not need.is_met(model):
            remedy = ", or choose ".join(filter(None, ["leave it out", ", ".join(possible(METHODS, model))]))
            raise InputError(f"--method {method} cannot be used here, as {need.otherwise}: {remedy}.")


def applied(method: str, model: SiteModel) -> SiteModel:
    """Return a copy of the model to which the method has been applied."""
    model = model.copy()
    for part in parts_of(method):
        METHODS[part].apply(model)
    return model
