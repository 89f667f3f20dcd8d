"""Each method's defining property, against a value worked out apart from its code."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import textbook
import torch
import torch.nn.functional as F
from learners import batch, gradient, member, moment, step_of
from scipy import ndimage
from torch.testing import assert_close

from farfield.geometry.batches import Batch
from farfield.methods.base import BatchContext
from farfield.methods.bigaug import blur
from farfield.methods.dsu import PerturbStatistics
from farfield.methods.mixstyle import MixStatistics
from farfield.methods.swad import Valley, find_valley
from farfield.study.resolution import packaged_tables
from farfield.training.learner import Learner

FNN_PAPER = packaged_tables("presets")["fnn-paper"]["classification"]
RAMP = 2 / (1 + math.exp(-5)) - 1  # at half the run


def statistics(maps):
    return maps.mean((2, 3)), maps.std((2, 3), correction=0)


@pytest.mark.parametrize(("settings", "over_the_batch"), [({}, torch.mean), (FNN_PAPER["cfnn"], torch.sum)])
def test_cfnn_adds_each_peers_divergence_to_fnn(settings, over_the_batch):
    members, data = [member("cfnn", seed=seed, **settings) for seed in (0, 1)], batch(FNN_PAPER["train"]["batch_size"])
    learner = Learner(members, torch.nn.CrossEntropyLoss())
    own, peer = (network(data.images) for network in learner.networks)
    p, q, norm = own.logits.softmax(1), peer.logits.softmax(1).detach(), own.features.norm(dim=1)
    literal = F.cross_entropy(own.logits, data.labels) + 0.05 * ((norm - norm.detach() - 1) ** 2).mean()
    literal = literal + over_the_batch((q * (q / p).log()).sum(1))
    weight = learner.networks[0].backbone.body.stem[0].weight
    assert_close(gradient(learner(data, 0), weight), gradient(literal, weight), atol=1e-4, rtol=1e-4)


def test_mixstyle_blends_two_samples_statistics_and_keeps_the_content():
    maps = torch.randn(2, 3, 8, 8) * torch.tensor([1.0, 4]).view(2, 1, 1, 1) + torch.tensor([0.0, 9]).view(2, 1, 1, 1)
    mixed = MixStatistics(1, 2, np.random.default_rng(0))(maps)
    random = np.random.default_rng(0)
    random.random()
    own = torch.tensor(random.beta(2, 2, (2, 1))).float()
    for before, after in zip(statistics(maps), statistics(mixed), strict=True):
        assert_close(after, own * before + (1 - own) * before.flip(0), atol=1e-4, rtol=1e-4)
    assert_close(F.instance_norm(mixed), F.instance_norm(maps), atol=1e-3, rtol=1e-3)


def test_dsu_perturbs_statistics_by_their_spread_over_the_batch():
    maps = torch.randn(3000, 2, 4, 4) * (10 + torch.rand(3000, 2, 1, 1)) + torch.randn(3000, 2, 1, 1) * torch.tensor(
        [1.0, 9]
    ).view(2, 1, 1)
    perturbed = PerturbStatistics(1, np.random.default_rng(0))(maps)
    for before, after in zip(statistics(maps), statistics(perturbed), strict=True):
        assert_close((after - before).std(0), before.std(0), atol=0, rtol=0.05)


def test_fact_is_half_of_each_view_plus_consistency_with_the_teachers_other_view():
    fact, data = member("fact", temperature=0.1), batch(2)
    method, teacher = fact.methods[0], copy.deepcopy(fact.network)
    fact.network.head.weight.data *= 3
    own = 1 - torch.tensor(copy.deepcopy(method.random).random(2)).float()
    mixed = textbook.mix(data.images, torch.tensor([1, 0]), own).clamp(data.images.min(), data.images.max())
    expected = 0
    for view, other in ((data.images, mixed), (mixed, data.images)):
        logits, taught = fact.network(view).logits, (teacher(other).logits / 0.1).softmax(1)
        divergence = (taught * (taught.log() - (logits / 0.1).log_softmax(1))).sum(1).mean()
        expected += F.cross_entropy(logits, data.labels) / 2 + 2 * divergence
    assert_close(method.loss(step_of(fact, data)), expected, atol=1e-3, rtol=1e-3)

    before = method.teacher[-130:-2].clone()
    method.after_step(moment(fact, 1))
    assert_close(method.teacher[-130:-2], before + 0.0005 * 50 * (3 * before - before))  # 100 steps are 5,000 / 50


def test_another_pass_leaves_batch_norm_and_the_prototype_untouched():
    both = member("tafcal+fact")
    step = step_of(both, batch())
    before = copy.deepcopy(both.network.state_dict())
    both.methods[1].loss(step)
    assert_close(both.network.state_dict(), before, atol=0, rtol=0)


def test_gin_is_a_random_network_for_each_image_blended_and_rescaled():
    method, data = member("gin", layers=2).methods[0], batch(2)
    random = copy.deepcopy(method.random)
    shares, layers = random.random(2), []
    for inputs, outputs in ((3, 2), (2, 3)):
        side = random.choice([1, 3])
        layers.append(
            [
                torch.tensor(random.standard_normal(shape)).float()
                for shape in ((2, outputs, inputs, side, side), (2, outputs))
            ]
        )
    for index, ours in enumerate(method.transform(BatchContext(data, 0)).images):
        (first, first_bias), (last, last_bias) = ([each[index] for each in layer] for layer in layers)
        image = data.images[index]
        textured = F.conv2d(
            F.leaky_relu(F.conv2d(image, first, first_bias, padding="same")), last, last_bias, padding="same"
        )
        blend = shares[index] * textured + (1 - shares[index]) * image
        assert_close(ours, blend * image.norm() / blend.norm(), atol=1e-4, rtol=1e-4)


def test_bigaug_blurs_as_scipy_does_and_applies_each_of_nine_transforms_by_chance():
    images = torch.rand(2, 1, 16, 16)
    blurred = blur(images, torch.tensor([1.0, 0]).view(2, 1, 1, 1))
    assert blurred[0, 0].numpy() == pytest.approx(
        ndimage.gaussian_filter(images[0, 0].numpy(), 1, mode="nearest"), abs=1e-5
    )
    assert_close(blurred[1], images[1])
    data = Batch(torch.rand(2000, 1, 8, 8), torch.zeros(2000, 8, 8).long(), torch.zeros(2000))
    changed = member("bigaug", "segmentation", p=0.1).methods[0].transform(BatchContext(data, 0)).images
    untouched = ((changed - data.images).abs().flatten(1).amax(1) < 1e-5).float().mean()
    assert untouched.item() == pytest.approx(0.9**9, abs=0.025)


def test_coral_is_the_distance_of_means_and_covariances():
    coral, data = member("coral"), batch()
    step = step_of(coral, data)
    parts = [step.output.features[domain::3].detach().numpy() for domain in range(3)]
    distances = [
        ((a.mean(0) - b.mean(0)) ** 2).mean() + ((np.cov(a.T) - np.cov(b.T)) ** 2).mean()
        for a, b in zip(parts, parts[1:] + parts[:1], strict=True)
    ]
    assert coral.methods[0].penalty(step).item() == pytest.approx(np.mean(distances), rel=1e-4)


def assert_reversed(penalty, plain, features, discriminator, strength):
    """The discriminator descends the loss, and the features climb it."""
    weight = next(discriminator.parameters())
    assert_close(gradient(penalty, weight), gradient(plain, weight))
    assert_close(gradient(penalty, features), -strength * gradient(plain, features), atol=1e-9, rtol=1e-3)


def test_dann_reverses_the_gradient():
    dann, data = member("dann"), batch()
    step, method = step_of(dann, data), dann.methods[0]
    plain = F.cross_entropy(method.discriminator(step.output.features), data.domains)
    assert_reversed(method.penalty(step), plain, step.output.features, method.discriminator, RAMP)


def test_ciddg_has_a_discriminator_for_each_class_and_one_with_even_priors():
    ciddg, data = member("ciddg"), batch()
    step, method = step_of(ciddg, data), ciddg.methods[0]
    weights = [[0.5 / 0.75, 0.5 / 0.25], [1, 1], [0.5 / 0.25, 0.5 / 0.75]]
    plain = sum(
        F.cross_entropy(method.conditional[label](features), domain)
        + weights[domain][label] * F.cross_entropy(method.normalized(features), domain)
        for features, label, domain in zip(step.output.features, data.labels, data.domains, strict=True)
    )
    assert_reversed(method.penalty(step), plain / 12, step.output.features, method.conditional, RAMP)


def test_mmld_finds_styles_keeps_their_numbers_and_weighs_them_by_inverse_size():
    mmld, data = member("mmld"), batch()
    styles = torch.tensor([0] * 6 + [1] * 4 + [2] * 2)
    data = Batch(data.images * 0.1 + torch.eye(3)[styles].view(12, 3, 1, 1), data.labels, data.domains)
    method, found = mmld.methods[0], []
    for epoch in range(4):
        mmld.reseed(epoch)
        with torch.no_grad():
            method.before_step(moment(mmld, 10 * epoch, [data]))
        found.append(method.cluster_weights.tolist())
    assert sorted(found[0]) == pytest.approx([1 / 6, 1 / 4, 1 / 2]) and all(each == found[0] for each in found)

    step, pseudo = step_of(mmld, data), method.cluster_weights.argsort()[styles]
    each = F.cross_entropy(method.discriminator(step.output.features), pseudo, reduction="none")
    adversarial = sum(each[styles == style].mean() for style in range(3)) / 3
    entropy = torch.distributions.Categorical(logits=step.output.logits).entropy().mean()
    assert_close(method.penalty(step), adversarial + RAMP * entropy)
    assert_close(
        gradient(method.penalty(step), step.output.features),
        RAMP * gradient(entropy - adversarial, step.output.features),
    )


def test_mixdann_mixes_both_losses_and_reverses_the_gradient():
    mixdann, data = member("mixdann", "segmentation", p=1, alpha=5), batch(2, masks=True)
    method = mixdann.methods[0]
    mixed = method.transform(BatchContext(data, 0.5))
    assert_close(mixed.images, method.own * data.images + (1 - method.own) * data.images.flip(0))
    step = step_of(mixdann, mixed)
    segmentation, domain = (
        method.own * F.cross_entropy(logits, labels) + (1 - method.own) * F.cross_entropy(logits, labels.flip(0))
        for logits, labels in ((step.output.logits, data.labels), (method.discriminator(step.stages[1]), data.domains))
    )
    assert_close(method.loss(step), segmentation + domain)
    expected = gradient(segmentation - 0.1 * (2 / (1 + math.exp(-1.5)) - 1) * domain, step.stages[1])
    assert_close(gradient(method.loss(step), step.stages[1]), expected, atol=1e-9, rtol=1e-3)


def test_rsc_mutes_the_top_third_for_the_samples_whose_confidence_falls_most():
    rsc, data, kinds = member("rsc"), batch(10), set()
    step, head = step_of(rsc, data), rsc.network.head
    maps, weight = step.output.maps.detach(), head.weight[data.labels].detach()[..., None, None]
    for seed in range(6):
        rsc.reseed(seed)
        keep = rsc.methods[0].mask(step)
        kinds.add(tuple(keep.shape))
        importance = weight if keep.shape[1] > 1 else (maps * weight).sum(1, keepdim=True)
        third = round(importance[0].numel() / 3)
        expected = importance < importance.flatten(1).sort(descending=True).values[:, third - 1].view(10, 1, 1, 1)
        before, after = (head(each.mean((2, 3))).softmax(1)[range(10), data.labels] for each in (maps, maps * expected))
        expected[(before - after).argsort()[:7]] = True
        assert torch.equal(keep, expected)
    assert kinds == {(10, 64, 1, 1), (10, 1, 4, 4)}


def test_mldg_adds_the_gradient_of_the_left_out_source_one_step_ahead():
    mldg, data = member("mldg", inner_lr=0.5), batch()
    left_out = data.domains == copy.deepcopy(mldg.methods[0].random).integers(3)
    twin = copy.deepcopy(mldg.network)
    mldg.methods[0].loss(step_of(mldg, data)).backward()
    F.cross_entropy(twin(data.images).logits[~left_out], data.labels[~left_out]).backward()
    torch.optim.SGD(twin.parameters(), lr=0.5).step()
    F.cross_entropy(twin(data.images[left_out]).logits, data.labels[left_out]).backward()
    assert_close(
        [each.grad for each in mldg.network.parameters()],
        [each.grad for each in twin.parameters()],
        atol=1e-4,
        rtol=1e-3,
    )


def walk(member, steps, losses=(), **options):
    """Set a weight to the step's number at every step, validate at every tenth, and return the last contender."""
    losses = iter(losses)
    with torch.no_grad():
        for step in range(1, steps + 1):
            member.network.head.bias.fill_(step)
            member.methods[-1].after_step(moment(member, step, **options))
            if step % 10 == 0:
                contender = member.methods[-1].contender(moment(member, step, loss=next(losses, None), **options))
    return contender


def test_sma_is_the_mean_since_its_start_with_fresh_statistics():
    batches = [batch(), batch()]
    both = member("tfcal+sma")
    averaged = walk(both, 80, batches=batches)
    assert averaged.head.bias[0].item() == pytest.approx(np.mean(range(51, 81)))
    conv, norm, _ = averaged.backbone.body.stem
    assert_close(
        norm.running_mean, torch.cat([conv(averaged.normalized(each.images)) for each in batches]).mean((0, 2, 3))
    )
    amplitudes = [torch.fft.rfft2(step_of(both, each).stages[2]).abs() for each in batches]
    (prototype,) = (value for key, value in averaged.state_dict().items() if key.endswith("prototype"))
    assert_close(prototype, torch.cat(amplitudes).mean(0), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("steps", "first"), [(1, 1), (10, 6), (300, 151), (5000, 2501), (20_000, 2501)])
def test_smas_mean_leaves_out_the_barely_trained_weights(steps, first):
    sma = member("sma")
    for step in (first - 1, first):
        sma.methods[0].after_step(replace(moment(sma, step), steps=steps))
    assert sma.methods[0].count == 1


def test_with_calibration_the_average_starts_with_it():
    assert walk(member("sma"), 70, competes_from=0.7) is None
    assert walk(member("sma"), 100, competes_from=0.7).head.bias[0].item() == pytest.approx(np.mean(range(71, 101)))


def test_swads_valley():
    assert find_valley([5, 4, 3, 2], 3, 6, 1.3) is None
    assert find_valley([5, 1, 1, 1, 9, 1.2, 9, 9, 9, 9, 9], 3, 6, 1.3) == Valley(1, 5, closed=False)
    assert find_valley([5, 1, 1, 1, 9, 1.2, *[1.31] * 6, 1], 3, 6, 1.3) == Valley(1, 5, closed=True)


@pytest.mark.parametrize(
    ("losses", "steps"),
    [([5, 4, 1, 1, 1, 9, 1, 9, 9, 1], range(21, 71)), ([1] * 10, range(1, 101)), (range(10, 0, -1), range(71, 101))],
)
def test_swad_averages_every_step_of_the_valley(losses, steps):
    assert walk(member("swad", patience=2), 100, losses).head.bias[0].item() == pytest.approx(np.mean(steps))
