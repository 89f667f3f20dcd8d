"""From the records of earlier releases to today's. Nothing else knows that an older format exists."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

Fields = dict[str, Any]


def upgraded(kind: str, fields: Fields) -> Fields:
    """`kind` is the name of the record's class."""
    for migrate in MIGRATIONS.get(kind, [])[fields["format_version"] - 1 :]:
        migrate(fields)
    return fields | {"format_version": current_version(kind)}


def current_version(kind: str) -> int:
    return len(MIGRATIONS.get(kind, [])) + 1


def listed_masks(folder: Path) -> dict[str, str]:
    """The digest of each mask that release 0.2 predicted into a folder, which it kept in a list of its own."""
    try:
        return dict(json.loads((folder / ".farfield-masks.json").read_bytes())["digests"])
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return {}


def _card_to_2(card: Fields) -> None:
    member = {name: card.pop(name) for name in ("architecture", "calibration")}
    card["members"] = [member | {"architecture": dict(member["architecture"])} for _ in range(card.pop("networks"))]


def _card_to_3(card: Fields) -> None:
    card["task"] = card["members"][0]["architecture"]["task"]
    for member in card["members"]:
        _name_the_rules(member["architecture"])
    if card["preprocessing"].pop("version", 1) == 1:
        card["preprocessing"] |= {"own_scale": True, "clips_air": False}
    card["preprocessing"]["raw_values"] = True
    statistics = card["source_statistics"] = card.pop("habits", None)
    if statistics and max(statistics["shares"]) > 4 * min(filter(None, statistics["shares"])):
        card["metric"] = "balanced_accuracy"
    if card.get("adaptation") and card.get("review"):  # no measurement stood behind these accuracies
        if card["review"]["below"] <= 1:
            card["review"]["accuracy"] = 0
        if statistics and card["adaptation"]["method"]:
            statistics["accuracy"] = None
    card["learned"] = " ".join(digest[:12] for digest in (card.get("adaptation") or {}).pop("labelled", ()))
    for step in card.get("steps", ()):
        if step["kind"] == "remove-small":
            step["across_classes"] = True


def _card_to_4(card: Fields) -> None:
    card.pop("rehearsed", None)  # `adapt` no longer chooses by what methods gained at the sources


def _name_the_rules(architecture: Fields) -> None:
    architecture["dense"] = architecture.pop("task") == "segmentation"
    architecture["class_token_pooling"] = architecture.pop("version", 1) == 1
    for part in architecture.get("parts", ()):
        _name_the_rules(part)


def _work_to_3(work: Fields) -> None:
    settings = work["provenance"]["settings"]
    settings["flips_any_masks"] = True
    for values in (settings["values"], settings["given"]):
        for section in ("data", "model", "augment"):
            values.pop(f"{section}.version", None)


def _summary_to_2(summary: Fields) -> None:
    """It did not count the samples behind a score. Its trials kept too little for a new search to go on from them."""
    for score in filter(None, [*summary["sites"].values(), summary["target_score"]]):
        score |= {"metric": summary["metric"], "guessing": summary["guessing"], "n": 0, "patients": 0}
    for tried in summary["tried"]:
        del tried["effort"]["final_steps"]
        tried["remark"] = f"from an earlier release {tried['remark']}".strip()


def _summary_to_3(summary: Fields) -> None:
    for effort in (*summary.get("members", {}).values(), *(each["effort"] for each in summary["tried"])):
        effort["steps"] = effort.pop("fit_steps", None) or effort.get("steps")
    for tried in summary["tried"]:
        tried["score"] = (tried.get("score") or {}).get("value")


def _result_to_4(result: Fields) -> None:
    """These served the search of `auto`, which no longer makes such runs."""
    for name in ("classes", "outcomes", "rehearsed", "step_gains"):
        result.pop(name, None)


def _unchanged(fields: Fields) -> None:
    """The next version only added fields that have defaults."""


# For each kind, the step from version 1 to 2, then from 2 to 3, and so on. Each changes the fields in place.
MIGRATIONS: dict[str, list[Callable[[Fields], None]]] = {
    "ModelCard": [_card_to_2, _card_to_3, _card_to_4],
    "RunRecord": [_unchanged, _work_to_3, _unchanged],
    "StudyRecord": [_unchanged, _work_to_3, _unchanged],
    "AutoSummary": [_summary_to_2, _summary_to_3],
    "RunResult": [_unchanged, _unchanged, _result_to_4],
}
