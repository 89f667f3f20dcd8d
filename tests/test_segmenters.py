"""Pretrained encoders, neighbouring slices and 3D."""

import json
import shutil
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from made_up import FLOAT32, TINY_UNET, read_json, weights, with_settings
from PIL.Image import Resampling, fromarray

import farfield
from farfield.adaptation.batch_norm import _Blend
from farfield.adaptation.methods import applied
from farfield.adaptation.samples import read_samples
from farfield.adaptation.site import SiteModel
from farfield.core.settings import IGNORED, AugmentSettings, ModelSettings, Settings
from farfield.data.cache import CachedSample
from farfield.data.dataset import Sample
from farfield.data.decoder import SampleInfo
from farfield.data.layouts import read_dataset
from farfield.data.preprocessing import Preprocessing
from farfield.data.splits import Sources
from farfield.data.window_shape import Windowing
from farfield.formats.mask_values import MaskCoding
from farfield.geometry.augmentation import DRAWS, augment
from farfield.geometry.base import Image, Window, as_input, stacked
from farfield.geometry.batches import Batch
from farfield.geometry.windows import Windows
from farfield.methods.decoder import CROPS, _cropped
from farfield.methods.registry import built_in, combine
from farfield.models.architecture import describe
from farfield.models.network import Network
from farfield.models.predictor import PredictorOutput
from farfield.models.weights import load_weights
from farfield.nn import TAFCal
from farfield.pipeline.card import ModelCard
from farfield.tasks import Segmentation
from farfield.tasks.steps import Mirror
from farfield.training import loop
from farfield.training.assembly import Assembly
from farfield.training.device import choose_device

DEEP = {"model.dimensions": 3, "model.slices": 4, "model.columns": 24, "model.flat_levels": 1}
DEEP_RUN = with_settings(TINY_UNET | {"steps": 4, "batch_size": 2, "method": "tafcal+fnn"}, DEEP)


def network(channels=1, standardized=True, **settings):
    model = ModelSettings(**{"backbone": "unet", "weights": "none", "size": 32, "widths": [4, 8]} | settings)
    return Network(describe(model, dense=True, channels=channels, classes=2, head="linear", standardized=standardized))


def scan_entry(values, spacing=(2.0, 1.0, 1.0), domain="a"):
    """Its mask marks the values above a half."""
    mask = (values > 0.5).astype(np.uint8)
    info = SampleInfo(digest="", shape=(len(values), 1, *values.shape[1:]), spacing=spacing, mask_values=(0, 1))
    anchors = np.broadcast_to(np.argwhere(mask)[0], (2, 500, 3))
    held = {"image": values[..., None].astype(np.float32), "mask": mask, "anchors": anchors}
    return CachedSample(Sample("scan", (), domain), info, held=held)


def scans_in(**windows):
    coding = MaskCoding(values=(0, 1))
    return Preprocessing(size=16, channels=1, spacing=(1, 1), masks=coding, windows=Windowing(**windows))


class Echo:
    """In place of a predictor: the probability of the foreground is the value of one input channel."""

    first = SimpleNamespace(architecture=SimpleNamespace(classes=2, outputs=2))

    def __init__(self, channel=0):
        self.channel, self.windows = channel, 0

    def read(self, images):
        self.windows += len(images)
        values = images[:, self.channel]
        return PredictorOutput(torch.stack([1 - values, values], 1), *[torch.zeros(len(images), 1)] * 2)


def echoed(preprocessing, entry, echo, wanted=slice(None)):
    (outputs,) = Windows(preprocessing).apply(echo, [Image("scan", entry.info, entry.read(), wanted)])
    return (output.probabilities[1] for output in outputs)


@pytest.mark.parametrize(("count", "thickness"), [(29, 2), (29, 5), (9, 0.7), (3, 2), (1, 2)])
def test_slabs_give_what_resampling_the_whole_volume_gives(count, thickness):
    values = torch.rand(count, 20, 13)
    entry, preprocessing = scan_entry(values.numpy()), scans_in(dimensions=3, slices=8, thickness=thickness)
    expected = values.flatten(1)[None, None]
    for depth in (round(count * 2 / thickness), count):
        expected = F.interpolate(expected, (depth, 20 * 13), mode="bilinear", antialias=True)
    for wanted in (slice(None), slice(count - 1, count), slice(0, None, 20)):
        found = torch.stack(list(echoed(preprocessing, entry, Echo(), wanted)))
        torch.testing.assert_close(found, expected.view(values.shape)[wanted])


def test_a_slice_is_given_before_the_slabs_beyond_it_are_computed():
    echo, entry = Echo(), scan_entry(torch.rand(200, 16, 16).numpy())
    next(echoed(scans_in(dimensions=3, slices=8, thickness=2), entry, echo))
    assert echo.windows == 1


def test_neighbours_are_the_scans_own_even_where_only_some_slices_are_wanted():
    values = torch.rand(7, 16, 16)
    entry, preprocessing = scan_entry(values.numpy()), scans_in(slices=3)
    for channel, places in enumerate([[0, 2, 5], [0, 3, 6], [1, 4, 6]]):
        found = torch.stack(list(echoed(preprocessing, entry, Echo(channel), slice(0, None, 3))))
        torch.testing.assert_close(found, values[places])
    for seed in range(10):
        image, window = Windows(preprocessing).cut(entry, np.random.default_rng(seed), lambda: None)
        places = np.clip(window.region[0].start + np.arange(-1, 2), 0, 6)
        assert torch.equal(image.movedim(-1, 0), values[places])


def test_a_3d_window_and_its_mask_stay_together_through_resampling_and_augmentation():
    values = np.zeros((6, 30, 20), np.float32)
    values[2:5, 8:20, 4:14] = 1
    task = Segmentation(["0", "1"], scans_in(dimensions=3, slices=16, columns=24, thickness=1))
    settings = AugmentSettings(rotate=180, scale=0.3, jitter=0, foreground=1)
    examples = [task.example(scan_entry(values), np.random.default_rng(seed), settings) for seed in range(4)]
    images, labels, draws = torch.utils.data.default_collate(examples)
    batch = task.geometry.augment(Batch(images.movedim(-1, 1), labels, torch.zeros(4)), draws, settings)
    assert batch.images.shape == (4, 1, 16, 16, 24) and (batch.labels[:, 12:] == IGNORED).all()
    assert batch.images[:, 0][batch.labels == 1].mean() > 0.8 and batch.images[:, 0][batch.labels == 0].mean() < 0.05


def test_a_mask_is_resized_about_the_pixels_centres_as_pillow_does():
    mask = np.random.default_rng(0).integers(3, size=(21, 15), dtype=np.uint8)
    expected = np.array(fromarray(mask).resize((5, 7), Resampling.NEAREST))
    np.testing.assert_array_equal(Window((), [7, 5], (7, 5)).fitted(mask[None], outside=IGNORED), expected)


@pytest.mark.parametrize("cells", [1, 7, 56])
def test_the_decoders_crops_and_their_gradients_are_those_of_grid_sample(cells):
    side, crop, random = 64, 48, torch.Generator().manual_seed(0)
    maps = torch.randn(2, 3, cells, cells, generator=random, requires_grad=True)
    corners, along = torch.tensor([[0, 16], [16, 0], [3, 9], [11, 6]]), torch.arange(2, crop, 4)
    grids = torch.stack([torch.stack(torch.meshgrid(x + along, y + along, indexing="xy"), -1) for y, x in corners])
    expected = F.grid_sample(maps.repeat_interleave(CROPS, 0), grids * 2 / side - 1, "bilinear", "border", False)
    found, weighting = _cropped(maps, corners, side, crop), torch.randn(expected.shape, generator=random)
    gradients = [torch.autograd.grad(each, maps, weighting)[0] for each in (found, expected)]
    torch.testing.assert_close([found, gradients[0]], [expected, gradients[1]], atol=1e-4, rtol=0)


def test_a_quarter_turn_of_an_oblong_window_keeps_distances():
    images, draws = torch.rand(1, 1, 2, 16, 32), torch.full((1, DRAWS), 0.5)
    draws[0, 5] = 1
    settings = AugmentSettings(crop=(1, 1), flip=0, jitter=0, rotate=90)
    turned = augment(Batch(images, torch.zeros(1), torch.zeros(1)), draws, settings, colour=False).images
    torch.testing.assert_close(turned[..., 8:24], images[..., 8:24].rot90(1, (3, 4)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("sides", [(4, 6, 8), (3, 5, 7)])
def test_tafcal_in_3d_follows_the_three_dimensional_transform(sides):
    sources, maps = torch.randn(2, 3, 2, *sides, dtype=torch.float64)
    layer, axes = TAFCal(p_mix=0, tau=0.3, softening=0), (2, 3, 4)
    layer(sources)
    spectrum = torch.fft.fftn(maps, dim=axes)
    amplitude = 0.7 * spectrum.abs() + 0.3 * torch.fft.fftn(sources, dim=axes).abs().mean(0)
    torch.testing.assert_close(layer.eval()(maps), torch.fft.ifftn(spectrum.sgn() * amplitude, dim=axes).real)


def test_thick_slices_are_neither_convolved_nor_pooled_across_at_first():
    deep = network(dimensions=3, slices=8, flat_levels=1, widths=[2, 2, 2, 2])
    with deep.watching() as stages:
        assert deep(torch.rand(2, 1, 8, 32, 32)).logits.shape == (2, 2, 8, 32, 32)
    assert [each.shape[2:4] for each in stages.values()] == [(8, 32), (8, 16), (4, 8), (4, 4)]
    assert [block[0].kernel_size[0] for block in deep.backbone.body.down] == [1, 3, 3, 3]


def test_air_stays_dark_and_flat_while_tissue_is_standardized_as_before():
    air, tissue = -2.5 + 0.1 * torch.randn(1, 1, 32, 32), 0.4 + 0.8 * torch.randn(1, 1, 32, 32)
    built = network(normalize="window")
    old, new = Network(built.architecture.model_copy(update={"keeps_air": False})).normalized, built.normalized
    assert old(air).mean().abs() < 0.01 and old(air).std() > 0.6
    assert new(air).max() < -2 and new(air).std() < 0.25
    assert torch.equal(new(tissue), old(tissue))


def test_batch_norm_is_blended_in_3d():
    layer, maps = torch.nn.BatchNorm3d(2).eval(), 3 + 2 * torch.randn(2, 2, 3, 4, 5)
    _Blend(layer)(layer, (maps,))
    variance, mean = torch.var_mean(maps, (0, 2, 3, 4), correction=0)
    torch.testing.assert_close((layer.running_mean, layer.running_var), (mean / 2, (variance + 1) / 2))


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext", "test_vit"])
def test_encoders_of_each_kind_segment_and_a_layer_after_a_stage_reaches_the_decoder(name):
    encoded, images = network(2, backbone=name).eval(), torch.rand(1, 2, 32, 32)
    before = encoded(images).logits
    encoded.attach(4, torch.nn.Threshold(1e9, 100))
    assert before.shape == (1, 2, 32, 32) and not torch.equal(encoded(images).logits, before)


def test_an_encoder_of_one_channel_answers_to_grey_as_the_pretrained_one_does(tmp_path):
    pretrained, grey = timm.create_model("test_resnet").eval(), torch.rand(1, 1, 32, 32)
    torch.save(pretrained.state_dict(), tmp_path / "weights.pt")
    encoder = network(backbone="test_resnet").eval().backbone
    load_weights(encoder, str(tmp_path / "weights.pt"))
    torch.testing.assert_close(
        encoder.body.forward_features(grey), pretrained.forward_features(grey.expand(1, 3, -1, -1))
    )


def test_whole_pictures_train_an_encoder_whose_decoder_a_later_run_takes_over(masked_pictures, tmp_path):
    options = {"preset": "planned", "backbone": "test_resnet", "weights": "none", "size": 32, "device": "cpu"}
    settings = FLOAT32 | {"model.whole": True, "train.batch_size": 2}
    model = farfield.train(masked_pictures, out=tmp_path, method="tafcal", steps=2, settings=settings, **options)
    segmenter = farfield.load(model)
    assert segmenter.predict(masked_pictures / "a/images/3.png")[0].mask.shape == (27, 28)
    trained = segmenter.module.first
    later = Network(trained.architecture, seed=1)
    load_weights(later.backbone, str(model))
    torch.testing.assert_close(later.backbone.decoder.state_dict(), trained.backbone.decoder.state_dict())


@pytest.mark.parametrize("name", [name for name, method in built_in().items() if method.works_in_3d])
def test_a_method_that_claims_3d_takes_a_step_in_it(name, monkeypatch):
    monkeypatch.setattr(Preprocessing, "prepare", lambda self, entries: entries)
    monkeypatch.setattr("farfield.training.assembly.held_in_memory", list)
    model = {"backbone": "unet", "weights": "none", "size": 16, "widths": [2, 2, 2], "dimensions": 3, "slices": 2}
    always = {"mixstyle": {"p": 1}, "dsu": {"p": 1}, "tafcal": {"p_mix": 1}, "aaf": {"p_mix": 1}}
    settings = Settings(model=model, train={"batch_size": 4, "steps": 1, "precision": "float32"}, methods=always)
    sources = Sources([scan_entry(torch.rand(2, 16, 16).numpy(), domain=domain) for domain in "ab"], [])
    task = Segmentation(["0", "1"], scans_in(dimensions=3, slices=2, thickness=2))
    trainer = Assembly(settings, combine(name)).trainer(task, sources, 0, choose_device("cpu"))
    assert trainer.take_step(trainer.learner, next(trainer.loader.batches(range(1))), 0).isfinite()
    member = trainer.learner.members[0]
    trainer._call_hooks("after_step", 1)
    with torch.no_grad():
        contender = member.methods[0].contender(trainer._run_context(member, "contender", 1))
    assert contender.eval()(torch.rand(1, 1, 2, 16, 16)).logits.isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gin"}, "gin does not work in 3D"),
        ({"backbone": "test_resnet", "weights": "none"}, "is 2D"),
        ({"settings": {"model.slices": 2}}, "odd"),
        ({"settings": {"model.dimensions": 3}}, "several slices"),
        ({"settings": {"model.whole": True}}, "is for pictures"),
    ],
)
def test_what_cannot_work_is_refused_before_training(options, message, scans, tmp_path):
    with pytest.raises(farfield.InputError, match=message):
        farfield.train(scans, out=tmp_path, **DEEP_RUN | options)
    assert not (tmp_path / "run.json").exists()


@pytest.fixture(scope="module")
def deep_model(scans, tmp_path_factory):
    return farfield.train(scans, out=tmp_path_factory.mktemp("deep"), target="Utrecht", **DEEP_RUN)


def test_a_3d_run_resumes_to_the_same_weights_and_predicts_on_the_scans_grid(deep_model, scans, tmp_path, monkeypatch):
    def save_and_stop(*arguments, save=loop.save_checkpoint):
        save(*arguments)
        if arguments[-1].step == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "save_checkpoint", save_and_stop)
        farfield.train(scans, out=tmp_path, target="Utrecht", **DEEP_RUN)
    assert weights(farfield.train(scans, out=tmp_path, target="Utrecht", **DEEP_RUN)) == weights(deep_model)
    assert read_json(deep_model / "model.json")["preprocessing"]["windows"]["thickness"] == 3
    scan = scans / "training/Utrecht/0/pre/FLAIR.nii.gz"
    assert farfield.load(deep_model).predict(scan)[0].mask.shape == nib.load(scan).shape


@pytest.mark.slow
def test_mirroring_is_a_step_of_the_card_and_goes_into_a_3d_export(deep_model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    folder = shutil.copytree(deep_model, tmp_path / "model")
    ModelCard.read(folder / "model.json").model_copy(update={"steps": [Mirror()]}).write(folder / "model.json")
    plain, images = farfield.load(deep_model).module, torch.randn(2, 2, 4, 16, 24)
    expected = (plain(images) + plain(images.flip(3)).flip(3)).detach() / 2
    torch.testing.assert_close(farfield.load(folder).module.read(images).probabilities, expected)
    farfield.export(folder, out=tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(None, {"images": images.numpy()})[0] == pytest.approx(expected.numpy(), abs=1e-4)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["input_shape"]) == ["batch", 2, 4, 16, 24]
    assert "across the slices to 3.0 mm" in metadata["steps_before"] and "own grid" in metadata["steps_after"]


@pytest.mark.parametrize("method", ["uda", "finetune"])
def test_a_3d_model_adapts(method, deep_model, scans, monkeypatch):
    for name in ("uda.STEPS", "finetune.WINDOW_STEPS", "finetune.MOST_STEPS"):
        monkeypatch.setattr(f"farfield.adaptation.{name}", 2)
    parent = farfield.load(deep_model)
    entries = read_samples(read_dataset(scans, Settings().data).samples[:2], parent.task, [], skip_bad=False)
    model = SiteModel.of(parent, entries, entries, entries)
    before, after = (each.predictor.first.head.weight for each in (model, applied(method, model)))
    assert after.isfinite().all() and not torch.equal(before, after)


def test_windows_that_stay_bytes_share_a_batch_with_resampled_ones():
    plain, resampled = np.full((2, 2, 3), 51, np.uint8), torch.full((2, 2, 3), 0.7)
    assert stacked([plain, plain]).dtype == torch.uint8
    assert as_input(stacked([plain, resampled])).mean((1, 2, 3)).tolist() == pytest.approx([0.2, 0.7])
