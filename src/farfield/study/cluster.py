"""Spreading trials: as Ray tasks, or as shares of a job array."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from farfield.core.console import progress
from farfield.core.errors import InputError, RunError, import_extra
from farfield.data.entries import Data
from farfield.study.runner import Result, Runner, chains, record_failure, run_chain
from farfield.study.trial import Trial
from farfield.training.device import Device, choose_device, join_ranks

RETRIES = 5
MOST_THREADS = 8


@contextmanager
def open_runner(device_name: str, address: str | None) -> Iterator[Runner]:
    """With Ray, the data and the output folder must have the same paths on every machine."""
    device = join_ranks(choose_device("auto" if address and device_name != "cpu" else device_name))
    if device.ranks > 1:
        raise InputError("torchrun is for `train`: spread other commands' runs with --ray, --share or a Slurm array.")
    if not address:
        yield Runner(device)
        return
    ray = import_extra("ray", "ray")
    ours = not ray.is_initialized()
    if ours:
        try:
            start_ray(address)
        except (ConnectionError, ValueError) as error:
            raise InputError(
                f"Cannot join Ray at '{address}' ({error}): check the address, or use --ray local."
            ) from error
    try:
        yield RayRunner(ray, device, use_gpus=device_name != "cpu")
    finally:
        if ours:
            ray.shutdown()


def start_ray(address: str, **options: Any) -> None:
    """A local Ray gets no dashboard process, which would ask the clouds' metadata services even with reporting off."""
    with mock.patch("ray._private.services.start_api_server", return_value=(None, None)):
        import_extra("ray", "ray").init(address, logging_level="error", **options)


def plan_resources(nodes: Sequence[dict[str, float]], use_gpus: bool, most_threads: int) -> tuple[int, int, int]:
    """A task's GPUs and threads, such that every node that could run one can; and how many run at once."""
    with_gpus = [node for node in nodes if use_gpus and node.get("GPU") and node.get("CPU")]
    able = with_gpus or [node for node in nodes if node.get("CPU")]
    cores = min((node["CPU"] // (node["GPU"] if with_gpus else 1) for node in able), default=1)
    threads = int(max(1, min(most_threads, cores)))
    width = sum(min(node["CPU"] // threads, node["GPU"] if with_gpus else node["CPU"]) for node in able)
    return int(bool(with_gpus)), threads, max(1, int(width))


class RayRunner(Runner):
    """Ray schedules and retries the trials, and a retried one resumes from its checkpoint."""

    def __init__(self, ray: Any, device: Device, *, use_gpus: bool) -> None:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus, threads, self.width = plan_resources(nodes, use_gpus, min(torch.get_num_threads(), MOST_THREADS))
        task = ray.remote(num_cpus=threads, num_gpus=gpus, max_retries=RETRIES)(_on_worker)
        # Ray's GPU may be Apple's, so the worker finds out for itself.
        self.ray, self.submit = ray, functools.partial(task.remote, "auto" if gpus else "cpu", threads)
        super().__init__(device)

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return self.map(function, [arguments])[0]

    def map(self, function: Callable[..., Result], calls: Sequence[Sequence[Any]]) -> list[Result]:
        try:
            return self.ray.get([self.submit(function, *arguments) for arguments in calls])
        except self.ray.exceptions.RayTaskError as error:  # Ray wraps ours in a traceback
            raise (error.cause if isinstance(error.cause, InputError | RunError | OSError) else error) from None

    def run(self, trials: Sequence[Trial]) -> None:
        ray = self.ray
        missing = [chain for chain in chains(trials) if not all(trial.finished for trial in chain)]
        sent = {key: ray.put(data) for key, data in {id(chain[0].data): chain[0].data for chain in missing}.items()}
        pending = {}
        for chain in missing:
            light = [replace(trial, data=replace(trial.data, entries=[])) for trial in chain]  # they travel once
            pending[self.submit(_run_chain, light, sent[id(chain[0].data)])] = chain
        lost = (ray.exceptions.WorkerCrashedError, ray.exceptions.NodeDiedError, ray.exceptions.OutOfMemoryError)
        for _ in progress(range(len(pending)), "Runs on Ray", len(pending)):
            (done,), _ = ray.wait(list(pending))
            chain = pending.pop(done)
            try:
                if error := ray.get(done):
                    raise error
            except lost:
                record_failure(
                    [each for each in chain if not each.finished], f"It lost its Ray worker {RETRIES} times."
                )


def _on_worker(device_name: str, threads: int, function: Callable[..., Result], *arguments: Any) -> Result:
    torch.set_num_threads(threads)
    return function(*arguments, choose_device(device_name))


def _run_chain(chain: Sequence[Trial], data: Data, device: Device) -> Exception | None:
    try:
        run_chain([replace(trial, data=data) for trial in chain], device)
    except (InputError, OSError) as error:  # returned, since Ray would wrap it in a traceback
        return error
    return None


def own_share(share: str | None, earlier_tasks: Sequence[int] = ()) -> tuple[int, list[int]]:
    """This worker's place, from 0, and all the workers: from `K/N`, or the task numbers of a Slurm job array.

    Some tasks of the `earlier_tasks` that are submitted again keep the shares that they had.
    """
    if share is not None:
        match = re.fullmatch(r"(\d+)/(\d+)", share.strip())
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise InputError(f"--share cannot be '{share}': write K/N with K from 1 to N, as in 1/4.")
        return int(match[1]) - 1, list(range(1, int(match[2]) + 1))
    task, first, last, stride, count = (
        int(os.environ.get(f"SLURM_ARRAY_TASK_{name}", -1)) for name in ("ID", "MIN", "MAX", "STEP", "COUNT")
    )
    if task < 0 or count < 0:
        return 0, []
    first, stride = max(0, first), max(1, stride)
    tasks = list(range(first, first + count * stride, stride))
    if count < len(earlier_tasks) and {task, first, max(last, task)} <= set(earlier_tasks):
        tasks = list(earlier_tasks)
    elif last >= 0 and tasks[-1] != last:
        raise InputError(
            "This Slurm array has gaps, so its tasks cannot tell their shares: use a range, or --share K/N."
        )
    return (tasks.index(task) if task in tasks else (task - first) // stride % count), tasks
