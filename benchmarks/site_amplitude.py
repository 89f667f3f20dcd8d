"""Calibrating a site's Fourier amplitude with no new training, beside no adaptation and `batch-norm`.

    python benchmarks/site_amplitude.py DATA STUDY... [--form STAGES:STRENGTH:GUARD]

Each STUDY is a folder that `farfield benchmark` or `reproduce` wrote for DATA, with erm or tafcal runs. After a stage,
each channel's spectrum is multiplied by ((sources + floor) / (site + floor)) ** STRENGTH. These are mean amplitudes
over unlabelled pictures, and the floor is GUARD times the sources' mean over all channels and frequencies.
This is our variant, and not the TAF-Cal paper's.
"""

import argparse
from collections import defaultdict, deque
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import farfield
from farfield.adaptation import methods
from farfield.adaptation.samples import read_samples
from farfield.adaptation.site import SiteModel
from farfield.core.console import console
from farfield.core.random import stream
from farfield.core.settings import DataSettings
from farfield.data.layouts import read_dataset
from farfield.functional import amplitude, dft
from farfield.metrics.metric import METRICS

FORM, RESAMPLES = "2:0.5:0.1", 2000  # the form that did best on the masks of blood cells


def after_stage(model, stage, hook):
    """It acts before a TAF-Cal layer at that stage, whose prototype is of the maps that reach it."""
    (network,) = model.networks
    module = network.backbone.body.get_submodule(network.module_name(stage))
    return module.register_forward_hook(lambda module, inputs, maps: hook(maps), prepend=True)


def mean_amplitudes(model, entries, stages):
    totals, counts = defaultdict(float), defaultdict(int)

    def note(stage, maps):
        totals[stage] += amplitude(maps).sum(0)
        counts[stage] += len(maps)

    with ExitStack() as hooks:
        for stage in stages:
            hooks.enter_context(after_stage(model, stage, lambda maps, stage=stage: note(stage, maps)))
        for outputs in model.task.geometry.apply_to_cached(model.predictor, entries):
            deque(outputs, maxlen=0)
    return {stage: totals[stage] / counts[stage] for stage in stages}


def scaled(maps, gain):
    real, imaginary = dft.rfft(maps)
    return dft.irfft(real * gain, imaginary * gain, maps.shape[2:])


def parsed(form):
    stages, strength, guard = form.split(":")
    return [int(stage) for stage in stages.split(",")], float(strength), float(guard)


def calibrated(parent, sources, form):
    """A copy. A later stage measures the site as the earlier ones have left it."""
    model, (stages, strength, guard) = parent.copy(), parsed(form)
    for stage in stages:
        site, floor = mean_amplitudes(model, model.entries, [stage])[stage], guard * sources[stage].mean()
        gain = ((sources[stage] + floor) / (site + floor)) ** strength
        after_stage(model, stage, lambda maps, gain=gain: scaled(maps, gain))
    return model


def variants(parent, source_entries, forms):
    """Several forms are compared alone. One is also joined with `batch-norm`, and put in the place of TF-Cal."""
    sources = mean_amplitudes(parent, source_entries, {stage for form in forms for stage in parsed(form)[0]})
    yield "none", parent
    if len(forms) > 1:
        yield from ((form, calibrated(parent, sources, form)) for form in forms)
        return
    model = calibrated(parent, sources, *forms)
    yield "amplitude", model
    yield "batch-norm", methods.applied("batch-norm", parent)
    yield "both", methods.applied("batch-norm", model)
    for layer in model.predictor.modules():
        if isinstance(layer, farfield.nn.TAFCal):
            layer.tau = 0
            yield "amplitude, TF-Cal off", model


def scores(model, dataset, count, forms):
    """For each variant, the score at the model's held-out site, followed by the bootstrap's."""

    def drawn(from_sources):
        samples = [each for each in dataset.samples if (each.domain in model.card.source_domains) == from_sources]
        samples = [samples[place] for place in stream("pictures").permutation(len(samples))[:count]]
        return model.task.geometry.prepare(read_samples(samples, model.task, [], False))

    entries, metric = drawn(False), METRICS[model.card.metric]
    for name, variant in variants(SiteModel.of(model, entries), drawn(True), forms):
        outcomes = list(model.task.assess(variant.predictor, entries, thorough=False))
        arrays = model.task.scored(outcomes, metric.name)
        yield name, 100 * np.array([metric.score(*arrays[:2]), *metric.resampled(*arrays, RESAMPLES)])


def gain(ours, theirs):
    """Each has a list of its seeds' scores for each site. Sites count alike, and only their patients are drawn anew."""
    by_site = np.array([np.mean(np.subtract(ours[site], theirs[site]), 0) for site in ours])
    mean, *drawn = by_site.mean(0)
    low, high = np.quantile(drawn, [0.025, 0.975])
    return f"{mean:+.1f} [{low:+.1f}, {high:+.1f}]; by site " + ", ".join(f"{each:+.1f}" for each in by_site[:, 0])


def main(given=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("studies", type=Path, nargs="+")
    parser.add_argument("--form", action="append", help=f"By default {FORM}. Repeat it to compare several.")
    parser.add_argument("--pictures", type=int, default=300, help="The most of a site, and of its sources.")
    arguments = parser.parse_args(given)
    dataset = read_dataset(arguments.data, DataSettings())
    for method in ("erm", "tafcal"):
        found = defaultdict(lambda: defaultdict(list))
        for folder in sorted(each for study in arguments.studies for each in study.glob(f"runs/{method}/*/*/model")):
            model, site = farfield.load(folder), folder.parent.parent.name
            for name, values in scores(model, dataset, arguments.pictures, arguments.form or [FORM]):
                found[name][site].append(values)
        if not (plain := found.pop("none", None)):
            continue
        means = {site: np.mean(seeds, 0)[0] for site, seeds in plain.items()}
        sites = ", ".join(f"{site} {means[site]:.1f} (seeds: {len(seeds)})" for site, seeds in plain.items())
        print(f"{method} as it is: {np.mean(list(means.values())):.1f}; {sites}")
        for name in found:
            print(f"  {name:24}{gain(found[name], plain)}", flush=True)
        if "both" in found:
            print(f"  {'both, over batch-norm':24}{gain(found['both'], found['batch-norm'])}", flush=True)


if __name__ == "__main__":
    console.quiet = True
    main()
