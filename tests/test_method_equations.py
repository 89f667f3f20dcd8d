"""Each of these methods against its equations, written out literally."""

import copy
import itertools
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from learners import COUNTS, batch, gradient, member, moment, optimizers_of, step_of
from torch.testing import assert_close

from farfield.geometry.batches import Batch
from farfield.methods.base import BatchContext, SetupContext
from farfield.methods.masf import semi_hard_triplet_loss
from farfield.study.resolution import packaged_tables

DOMAINBED = packaged_tables("presets")["domainbed"]["classification"]


def sources_losses(step):
    return torch.stack([F.cross_entropy(step.output.logits[d::3], step.batch.labels[d::3]) for d in range(3)])


def assert_same_loss(ours, literal, weights, **tolerance):
    assert_close(ours, literal, **tolerance)
    for weight in weights:
        assert_close(gradient(ours, weight), gradient(literal, weight), **tolerance)


def first_weight(own):
    return own.network.backbone.body.stem[0].weight


@pytest.mark.parametrize(("progress", "weight"), [(0.05, 1), (0.1, 100)])
def test_irm_is_the_product_of_two_half_batches_slopes(progress, weight):
    irm = member("irm", **DOMAINBED["irm"])
    step = step_of(irm, batch(), progress)
    logits, labels = step.output.logits, step.batch.labels
    slopes = ((logits.softmax(1) - F.one_hot(labels)) * logits).sum(1)  # of cross-entropy(s · logits) at s = 1
    penalty = sum(slopes[d::3][::2].mean() * slopes[d::3][1::2].mean() for d in range(3)) / 3
    literal = sources_losses(step).mean() + weight * penalty
    assert_same_loss(irm.methods[0].loss(step), literal, [first_weight(irm)], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("steps", "weights"), [(100, [0, 0.1, 0.2]), (5000, [0, 1, 1])])
def test_the_default_weight_follows_the_steps_taken(steps, weights):
    irm = member("irm")
    irm.methods[0].setup(SetupContext(irm.network, COUNTS, steps))
    assert [irm.methods[0].weight_at(progress) for progress in (0, 0.5, 1)] == pytest.approx(weights)


def test_vrex_is_the_variance_of_the_sources_losses():
    vrex = member("vrex", **DOMAINBED["vrex"])
    losses = sources_losses(step := step_of(vrex, batch()))
    literal = losses.mean() + 10 * ((losses - losses.mean()) ** 2).mean()
    assert_same_loss(vrex.methods[0].loss(step), literal, [first_weight(vrex)])


def test_the_optimizer_restarts_once_where_the_weight_rises():
    vrex, data = member("vrex", **DOMAINBED["vrex"]), batch(6)
    optimizers, counts = optimizers_of(vrex), []
    for step in range(8, 13):
        vrex.methods[0].before_step(replace(moment(vrex, step), restart_optimizer=optimizers.main.restart))
        optimizers.take_step(optimizers.learner, data, step / 100, 1e-3, None)
        counts.append(optimizers.main.optimizer.state[first_weight(vrex)]["step"].item())
    assert counts == [1, 2, 1, 2, 3]


def test_groupdro_weighs_the_sources_by_their_exponentiated_losses():
    dro, q = member("groupdro", eta=5), torch.ones(3)
    for _ in range(3):
        losses = sources_losses(step := step_of(dro, batch()))
        q = q * (5 * losses.detach()).exp()
        q = q / q.sum()
        assert_same_loss(dro.methods[0].loss(step), q @ losses, [first_weight(dro)])


def test_mixup_blends_each_source_with_the_next_in_a_random_ring():
    mixup, data = member("mixup", alpha=2), batch()
    random = copy.deepcopy(mixup.methods[0].random)
    ring, shares = random.permutation(3), random.beta(2, 2, 3)
    step = step_of(mixup, mixup.methods[0].transform(BatchContext(data, 0)))
    literal = 0
    for a, b, share in zip(ring, np.roll(ring, -1), shares, strict=True):
        assert_close(step.batch.images[a::3], share * data.images[a::3] + (1 - share) * data.images[b::3])
        own, other = (F.cross_entropy(step.output.logits[a::3], data.labels[each::3]) for each in (a, b))
        literal += (share * own + (1 - share) * other) / 3
    assert_same_loss(mixup.methods[0].loss(step), literal, [first_weight(mixup)])


def test_miro_is_the_gaussian_likelihood_of_the_pretrained_stages():
    miro, data = member("miro"), batch()
    pretrained = copy.deepcopy(miro.network).eval()
    first_weight(miro).data *= -1
    step = step_of(miro.train(), data)
    with pretrained.watching() as targets:
        pretrained(data.images)
    literal = sum(((step.stages[k] - targets[k]) ** 2 / 0.1 + math.log(0.1)).mean() / 2 for k in range(5))
    assert_same_loss(miro.methods[0].penalty(step), 0.01 * literal, [first_weight(miro)])


def triplets(points, labels, margin):
    def distance(a, b):
        return (points[a] - points[b]).square().sum()

    losses = []
    for anchor, positive in itertools.permutations(range(len(points)), 2):
        if labels[anchor] == labels[positive]:
            negatives = [distance(anchor, each) for each in range(len(points)) if labels[each] != labels[anchor]]
            beyond = [each for each in negatives if each > distance(anchor, positive)]
            losses.append(F.relu(distance(anchor, positive) - (min(beyond) if beyond else max(negatives)) + margin))
    return torch.stack(losses).mean()


def test_the_triplet_loss_takes_the_semi_hard_negative():
    points, labels = torch.randn(9, 2, requires_grad=True), torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 0])
    assert_same_loss(semi_hard_triplet_loss(points, labels, 1), triplets(points, labels, 1), [points])
    assert semi_hard_triplet_loss(points, 0 * labels, 1) == 0


def test_masf_adds_class_relations_and_triplets_one_clipped_step_ahead():
    masf, data = member("masf", inner_lr=2, clip=0.1, local_weight=0.5), batch()
    method, twin = masf.methods[0], copy.deepcopy(masf.network)
    test, metric = data.domains == copy.deepcopy(method.random).integers(3), copy.deepcopy(method.metric)
    (ours := method.loss(step_of(masf, data))).backward()

    (task := F.cross_entropy(twin(data.images).logits[~test], data.labels[~test])).backward()
    of_task = [each.grad.clone() for each in twin.parameters()]
    assert torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.1) > 0.1
    torch.optim.SGD(twin.parameters(), lr=2).step()
    features, relations = twin(data.images).features, 0
    for label in range(2):
        p, q = ((twin.head(features[side & (data.labels == label)].mean(0)) / 2).softmax(0) for side in (~test, test))
        relations += ((p * (p / q).log()).sum() + (q * (q / p).log()).sum()) / 2 / 2
    local = triplets(metric(features), data.labels, 10)
    assert_close(ours, task + relations + 0.5 * local)
    for weight, ahead, first in zip(masf.network.parameters(), twin.parameters(), of_task, strict=True):
        assert_close(weight.grad, first + gradient(relations + 0.5 * local, ahead), atol=1e-4, rtol=1e-3)
    assert_close(method.metric[0].weight.grad, gradient(local, metric[0].weight))


@pytest.mark.parametrize(("progress", "share"), [(0.1, 0), (0.12, 0.5)])
def test_ddaig_steps_its_generator_its_domain_classifier_and_the_network(progress, share):
    ddaig, data = member("ddaig", width=4), batch()
    method, mean, std = ddaig.methods[0], ddaig.network.mean, ddaig.network.std
    twins = network, generator, judge = copy.deepcopy((ddaig.network, method.generator, method.domain_classifier))
    optimizers = optimizers_of(ddaig, name="sgd", weight_decay=0)
    optimizers.take_step(optimizers.learner, data, progress, 0.1, None)

    def descend(loss, module):
        module.zero_grad()
        loss.backward()
        torch.optim.SGD(module.parameters(), lr=0.1).step()

    def label_loss(x):
        return F.cross_entropy(network(x * std + mean).logits, data.labels)

    x = (data.images - mean) / std
    changed = x + 0.3 * generator(x)
    descend(label_loss(changed) - F.cross_entropy(judge(changed), data.domains), generator)
    descend(F.cross_entropy(judge(x), data.domains), judge)
    descend((1 - share) * label_loss(x) + share * label_loss(x + 0.3 * generator(x)), network)
    for ours, twin in zip((ddaig.network, method.generator, method.domain_classifier), twins, strict=True):
        assert_close(list(ours.parameters()), list(twin.parameters()), atol=3e-4, rtol=1e-3)


def test_mvrml_moves_towards_the_mean_of_its_trajectories():
    mvrml, batches = member("mvrml", trajectories=2, tasks=2, outer_lr=0.5), [batch() for _ in range(4)]
    start, random, ends = copy.deepcopy(mvrml.network), copy.deepcopy(mvrml.methods[0].random), []
    optimizers = optimizers_of(mvrml, name="sgd", momentum=0, weight_decay=0)
    optimizers.take_step(optimizers.learner, batches[0], 0, 0.05, lambda count: batches[1 : 1 + count])
    for trajectory in (batches[:2], batches[2:]):
        ends.append(twin := copy.deepcopy(start))
        for data in trajectory:
            last = data.domains == random.permutation(3)[0]
            for rows in (~last, last):
                twin.zero_grad()
                F.cross_entropy(twin(data.images[rows]).logits, data.labels[rows]).backward()
                torch.optim.SGD(twin.parameters(), lr=0.05).step()
    for ours, first, a, b in zip(*(each.parameters() for each in (mvrml.network, start, *ends)), strict=True):
        assert_close(ours, first + 0.5 * ((a + b) / 2 - first))


def test_dsn_reconstructs_from_both_codes_keeps_them_orthogonal_and_fools_an_adversary():
    dsn, data = member("dsn", reconstruction=1, orthogonality=2), batch()
    step, method = step_of(dsn, data), dsn.methods[0]
    x, shared, others = dsn.network.normalized(data.images), step.output.features, 0
    for d in range(3):
        private = method.private[d](x[d::3])
        for difference in (method.decoder(shared[d::3] + private) - x[d::3]).flatten(1):
            others += ((difference**2).sum() / len(difference) - difference.sum() ** 2 / len(difference) ** 2) / 12
        s, p = ((each - each.mean(0)) / (each - each.mean(0)).norm(dim=1)[:, None] for each in (shared[d::3], private))
        others += 2 * torch.linalg.matrix_norm(s.T @ p) ** 2 / 4**2
    adversary, ours = 0.25 * F.cross_entropy(method.discriminator(shared), data.domains), method.penalty(step)
    learners = [next(each.parameters()) for each in (method.decoder, method.private[1], method.discriminator)]
    assert_same_loss(ours, others + adversary, learners, atol=1e-4, rtol=1e-3)
    assert_close(gradient(ours, shared), gradient(others - math.tanh(2.5) * adversary, shared))


def test_dbadg_adds_each_sources_low_rank_weights_and_predicts_without_them():
    dbadg, data = member("dbadg", rank=2).eval(), batch()
    method, plain = dbadg.methods[0], member("erm").network.eval()
    for part in method.parts:
        torch.nn.init.normal_(part.up.weight, std=0.3)
    ours = dbadg.network(method.transform(BatchContext(data, 0)).images).logits
    shared = {name: each for name, each in plain.named_parameters() if each.ndim > 1}
    for d in range(3):
        own, weights = slice(2 * d, 2 * d + 2), {}
        for (name, weight), part in zip(shared.items(), method.parts, strict=True):
            weights[name] = weight + (part.up.weight.flatten(1)[:, own] @ part.down.weight[own].flatten(1)).view_as(
                weight
            )
        assert_close(ours[d::3], torch.func.functional_call(plain, weights, data.images[d::3]).logits)
    assert dbadg.network(data.images).logits.equal(plain(data.images).logits)


def features_batch():
    return Batch(torch.randn(6, 64), torch.tensor([0, 0, 0, 1, 1, 0]), torch.arange(6) % 3)


def test_undo_bias_has_a_hinge_for_the_shared_and_for_each_biased_head():
    undo, data = member("undo-bias", shared=3, bias_decay=2), features_batch()
    head, biases = undo.network.head, torch.nn.init.normal_(undo.methods[0].biases, std=0.1)
    literal = 0.01 / 2 * ((head.weight**2).sum() + 2 * (biases**2).sum())
    for x, y, d in zip(data.images, data.labels, data.domains, strict=True):
        for weight, w in ((3, head.weight), (1, head.weight + biases[d])):
            literal += weight * F.relu(1 - (w[y] - w[1 - y]) @ x - head.bias[y] + head.bias[1 - y]) / 6
    assert_same_loss(undo.methods[0].loss(step_of(undo, data)), literal, [head.weight, biases])


def test_mtae_rebuilds_a_sample_of_the_class_in_every_source_that_has_one():
    mtae, data = member("mtae"), features_batch()
    method, encoder = mtae.methods[0], mtae.network.neck.linear
    random = copy.deepcopy(method.random)
    kept, bids, errors = torch.tensor(random.random((6, 64)) >= 0.3), random.random((6, 6)), []
    x = (data.images - data.images.mean(0)) / (data.images.var(0, correction=0) + 1e-5).sqrt()
    for i, d in itertools.product(range(6), range(3)):
        if candidates := [j for j in range(d, 6, 3) if data.labels[j] == data.labels[i]]:
            partner = i if i in candidates else max(candidates, key=bids[i].__getitem__)
            rebuilt = method.decoders[d](encoder(x[i] * kept[i]).sigmoid())
            errors.append(F.mse_loss(rebuilt, x[partner]))
    classifier = F.cross_entropy(mtae.network.head(encoder(x).sigmoid().detach()), data.labels)
    weights = [encoder.weight, mtae.network.head.weight]
    assert len(errors) == 16
    assert_same_loss(method.loss(step_of(mtae, data)), torch.stack(errors).mean() + classifier, weights)


def coloured(reliabilities, count):
    """Brightness tells the class in three pictures of four anywhere, and colour as reliably as a domain has it."""
    domains, labels = torch.arange(count) % len(reliabilities), torch.randint(2, (count,))
    bright = labels ^ (torch.rand(count) > 0.75)
    red = labels ^ (torch.rand(count) > torch.tensor(reliabilities)[domains])
    colours = 0.4 + 0.25 * bright[:, None] + (2 * red[:, None] - 1) * torch.tensor([0.15, -0.15, 0])
    return Batch(colours[..., None, None] + 0.02 * torch.randn(count, 3, 2, 2), labels, domains)


def accuracy_after(steps, name, seed, draw, new, **settings):
    own = member(name, seed=seed, builder=lambda: torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1)), **settings)
    optimizers = optimizers_of(own)
    torch.manual_seed(seed)
    for step in range(steps):
        now = replace(moment(own, step), steps=steps, restart_optimizer=optimizers.main.restart)
        own.methods[0].before_step(now)
        optimizers.take_step(optimizers.learner, draw(), step / steps, 0.02, None)
    return (own.network(new.images).logits.argmax(1) == new.labels).float().mean().item()


@pytest.mark.parametrize("seed", range(3))
def test_irm_and_vrex_beat_erm_at_the_last_step_where_a_colour_is_unevenly_reliable(seed):
    data = partial(coloured, [0.95, 0.75], 1024), coloured([0.5], 2000)
    erm, irm, vrex = (
        accuracy_after(100, name, seed, *data, **DOMAINBED.get(name, {})) for name in ("erm", "irm", "vrex")
    )
    assert min(irm, vrex) > erm + 0.1


def alike(count):
    """Three sources of one distribution, so that any penalty on their difference is noise."""
    labels = torch.randint(2, (count,))
    colours = 0.5 + 0.1 * (2 * labels[:, None] - 1) * torch.tensor([1, -1, 0]) + 0.15 * torch.randn(count, 3)
    return Batch(colours[..., None, None].expand(-1, -1, 2, 2), labels, torch.arange(count) % 3)


def test_the_default_penalties_do_no_harm_on_small_batches_where_irms_published_one_does():
    def accuracy(name, **settings):
        return np.mean([accuracy_after(30, name, seed, partial(alike, 30), new, **settings) for seed in range(3)])

    new = alike(2000)
    erm = accuracy("erm")
    assert min(accuracy("irm"), accuracy("vrex")) > erm - 0.02
    assert accuracy("irm", **DOMAINBED["irm"]) < erm - 0.05
