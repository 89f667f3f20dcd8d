"""One run, in its own folder."""

from pathlib import Path

from farfield.data.layouts.rows import Source
from farfield.methods.registry import built_in, combine
from farfield.study.dry_run import announce
from farfield.study.planner import Planner, Variant, find_domains, make_fold, stored_settings
from farfield.study.records import RUN_FILE, RunRecord, refuse_other_kinds
from farfield.study.request import Names, Request
from farfield.study.runner import execute
from farfield.training.device import choose_device, join_ranks


def run_one(source: Source, request: Request, out: Path, method: str | None, target: Names | None, seed: int) -> None:
    asked, device = combine(method) if method else None, join_ranks(choose_device(request.device))
    refuse_other_kinds(out, RUN_FILE)
    planner = Planner(source, request, device, stored_settings(out))
    # The same command goes on with the method that it began with, whatever today's default is.
    begun = RunRecord.find(out / RUN_FILE)
    usual = begun.spec.method if begun and begun.spec.method in built_in() else planner.task.default_method
    combination = asked or combine(usual)
    fold = make_fold(planner.dataset, find_domains(target, planner.dataset), planner.chosen_sources)
    variant = Variant(combination)
    data, shared = planner.read([combination])
    trial = planner.trial(variant, fold.spec(variant, seed), out, data, shared)
    trial.claim(planner.guard([combination]))
    announce([trial], shared.settings, device)
    execute(trial, device)
