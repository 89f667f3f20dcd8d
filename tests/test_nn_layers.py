import pytest
import textbook
import torch
from learners import batch, member
from torch.testing import assert_close

from farfield import InputError, functional, nn
from farfield.core.settings import IGNORED
from farfield.functional.losses import dice_loss
from farfield.study.resolution import packaged_tables
from farfield.training.learner import Learner


def amplitude(x):
    return torch.fft.rfft2(x).abs()


def trained(x, **options):
    layer = nn.TAFCal(**options)
    layer(x)
    return layer


def test_the_prototype_is_the_mean_amplitude_of_the_last_epoch_before_mixing():
    old, first, second = torch.randn(3, 2, 5, 6), torch.randn(4, 2, 5, 6), torch.randn(1, 2, 5, 6)
    layer = trained(old, p_mix=1)
    layer.set_progress(0.1)
    layer(first), layer(second)
    assert_close(layer.prototype, amplitude(old).mean(0))
    layer.set_progress(0.2)
    assert_close(layer.prototype, amplitude(torch.cat([first, second])).mean(0))


def test_prediction_calibrates_each_sample_on_its_own():
    source, x = torch.randn(6, 2, 7, 5), torch.randn(4, 2, 7, 5)
    layer = trained(source, tau=0.3).eval()
    assert_close(layer(x), textbook.calibrate(x, textbook.prototype_of(source), 0.3), atol=2e-3, rtol=1e-3)
    assert_close(layer(x[:1]), layer(x)[:1])
    assert_close(layer.eval().prototype, amplitude(source).mean(0))


@pytest.mark.parametrize(("progress", "share"), [(0.69, 0), (0.7, 0.5)])
def test_calibration_in_training_follows_the_schedule(progress, share):
    layer, x = trained(torch.randn(4, 1, 4, 4), p_mix=0), torch.randn(2, 1, 4, 4)
    layer.set_progress(progress)
    assert sum(layer(x) is not x for _ in range(300)) / 300 == pytest.approx(share, abs=0.08)


def test_half_the_batches_mix_and_a_swap_takes_another_samples_amplitude():
    x = torch.randn(2, 1, 4, 5)
    layer = nn.TAFCal()
    assert sum(layer(x) is not x for _ in range(300)) / 300 == pytest.approx(0.5, abs=0.08)
    for options in ({"p_mix": 1, "swap_share": 1}, {"p_mix": 0, "always_swap": True}):
        assert_close(amplitude(nn.TAFCal(softening=0, **options)(x)), amplitude(x).flip(0), atol=1e-4, rtol=1e-4)
    assert nn.TAFCal(p_mix=1, mix_start=0.4)(x) is x


def test_the_released_program_leaves_half_the_batches_and_mixes_70_percent_of_those_that_it_swaps():
    settings = packaged_tables("presets")["tafcal-released"]["classification"]["tafcal"]
    layer, x = nn.TAFCal(**settings, softening=0), torch.randn(2, 1, 4, 5, dtype=torch.float64)
    assert all(layer(x) is x for _ in range(20))
    layer.set_progress(20 / 50)
    results = [layer(x) for _ in range(1000)]
    untouched = sum(each is x for each in results)
    swapped = sum(torch.allclose(amplitude(each), amplitude(x).flip(0), atol=1e-9, rtol=1e-9) for each in results)
    assert [untouched, swapped, 1000 - untouched - swapped] == pytest.approx([500, 150, 350], abs=45)


def test_the_random_prototype_is_drawn_once_from_a_standard_normal():
    layer = trained(torch.rand(2, 40, 8, 8), random_prototype=True)
    drawn = layer.prototype.clone()
    layer.set_progress(0.8)
    assert torch.equal(layer.eval().prototype, drawn)
    assert abs(drawn.mean()) < 0.1 and abs(drawn.std() - 1) < 0.1


def test_another_size_names_both_even_where_the_half_spectra_agree():
    with pytest.raises(InputError, match=r"2×8×8.*2×8×9"):
        trained(torch.rand(2, 2, 8, 8)).eval()(torch.rand(1, 2, 8, 9))


def compiled(module):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend="aot_eager")


def test_the_layer_trains_under_torch_compile():
    layer, x = nn.TAFCal(p_mix=1), torch.randn(4, 2, 5, 5, requires_grad=True)
    compiled(layer)(x).square().sum().backward()
    assert x.grad.isfinite().all()
    assert_close(layer.eval().prototype, amplitude(x.detach()).mean(0))


@pytest.mark.slow
def test_a_compiled_layer_leaves_swaps_and_calibrates_as_often_as_it_is_told():
    source, x = torch.randn(4, 1, 4, 5, dtype=torch.float64), torch.randn(2, 1, 4, 5, dtype=torch.float64)

    def counts(layer, *amplitudes):
        run = compiled(layer)
        results = [amplitude(run(x)) for _ in range(600)]
        return [sum(torch.allclose(each, wanted, atol=1e-7, rtol=0) for each in results) for wanted in amplitudes]

    released = nn.TAFCal(p_skip=0.5, p_mix=0.7, alpha=1, shared_delta=True, always_swap=True, softening=0)
    assert counts(released, amplitude(x), amplitude(x).flip(0)) == pytest.approx([300, 90], abs=35)
    swapping = nn.TAFCal(p_mix=0.8, swap_share=0.25, alpha=1, softening=0)
    assert counts(swapping, amplitude(x), amplitude(x).flip(0)) == pytest.approx([120, 120], abs=35)
    calibrating = trained(source, p_mix=0, p_cal=0.3, eta=0.25, softening=0)
    calibrating.set_progress(0.7)
    moved = 0.75 * amplitude(x) + 0.25 * amplitude(source).mean(0)
    assert counts(calibrating, amplitude(x), moved) == pytest.approx([420, 180], abs=35)


def test_a_whole_pass_of_both_papers_methods_is_one_graph_for_each_phase_of_the_run():
    torch.compiler.reset()
    graphs, own = [], member("tafcal+fnn")
    learner = Learner([own], torch.nn.CrossEntropyLoss()).train()
    learner.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for step in range(20):
        own.methods[0].layer.set_progress(step / 20)
        learner(batch(), step / 20).backward()
    assert len(graphs) == 3  # with no prototype, with one, and calibrating


def test_the_feature_norm_loss_is_constant_and_pushes_outwards():
    features = torch.tensor([[3.0, 4.0], [0.0, 2.0], [0.0, 0.0]], requires_grad=True)
    loss = nn.FeatureNormLoss(gamma=0.05, delta_r=2)(features)
    loss.backward()
    assert loss.item() == pytest.approx(0.05 * 4)
    assert_close(features.grad, -2 * 0.05 * 2 / 3 * torch.tensor([[0.6, 0.8], [0, 1], [0, 0]]))


def test_mimicry_is_the_divergence_from_the_peer_who_gets_no_gradient():
    own, peer = torch.randn(5, 3, requires_grad=True), torch.randn(5, 3, requires_grad=True)
    loss = functional.mimicry_loss(own, peer)
    loss.backward()
    assert_close(loss, (peer.softmax(1) * (peer.softmax(1) / own.softmax(1)).log()).sum(1).mean())
    assert peer.grad is None and own.grad.any()


def test_the_bottlenecks_dropout_preserves_the_norm():
    neck, x = nn.Bottleneck(8), torch.randn(256, 8)
    dropped = neck(x).norm(dim=1).mean()
    neck.dropout.eval()
    assert dropped.item() == pytest.approx(neck(x).norm(dim=1).mean().item(), rel=0.02)


def test_the_dice_loss_matches_monai_and_ignores_what_it_should():
    from monai.losses import DiceLoss

    logits, labels = torch.randn(2, 3, 6, 6), torch.randint(3, (2, 6, 6))
    theirs = DiceLoss(include_background=False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1)
    assert_close(dice_loss(logits, labels), theirs(logits, labels[:, None]))
    labels[1] = IGNORED
    assert_close(dice_loss(logits, labels), theirs(logits[:1], labels[:1, None]))
