"""Backbones and weights, the model folder, and the warning for unfamiliar input."""

import copy
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
import torchvision
from made_up import TINY, random_for, read_json, read_rows, save, weights, with_settings
from safetensors.torch import save_file

import farfield
from farfield.core.settings import ModelSettings
from farfield.models.architecture import describe
from farfield.models.network import Network
from farfield.models.predictor import Predictor
from farfield.models.weights import load_weights
from farfield.nn import TAFCal


def network(backbone, size=32, *, dense=False, channels=3, builder=None, **settings):
    settings = ModelSettings(backbone=str(backbone), weights="none", size=size, widths=[4, 4], **settings)
    head = "decoder" if dense and settings.frozen else "linear"
    architecture = describe(settings, dense=dense, channels=channels, classes=2, head=head, standardized=channels == 1)
    return Network(architecture, builder=builder).eval()


def test_a_transformers_resnet_loads_under_timms_names_and_computes_the_same(tmp_path):
    import transformers

    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    theirs, ours, images = (
        transformers.ResNetForImageClassification(config).eval(),
        network("resnet18"),
        torch.rand(2, 3, 32, 32),
    )
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    load_weights(ours.backbone, str(tmp_path))
    expected = theirs.resnet(ours.normalized(images)).pooler_output.flatten(1)
    torch.testing.assert_close(ours(images).features, expected, atol=1e-4, rtol=1e-4)


def test_a_torchvision_file_loads_and_another_networks_is_refused(tmp_path):
    theirs, ours = torchvision.models.resnet18(), network("resnet18")
    torch.save(theirs.state_dict(), tmp_path / "resnet18.pth")
    load_weights(ours.backbone, str(tmp_path / "resnet18.pth"))
    assert torch.equal(ours.backbone.body.layer3[1].conv2.weight, theirs.layer3[1].conv2.weight)
    with pytest.raises(farfield.InputError, match="do not fit the backbone"):
        load_weights(network("resnet34").backbone, str(tmp_path / "resnet18.pth"))
    (tmp_path / "junk.pth").write_text("junk")
    with pytest.raises(farfield.InputError, match="does not hold weights"):
        load_weights(ours.backbone, str(tmp_path / "junk.pth"))


def test_a_timm_transformer_takes_weights_of_another_size(pictures, tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "vit.safetensors")
    model = farfield.train(
        pictures, out=tmp_path / "run", backbone="test_vit", weights=tmp_path / "vit.safetensors", **TINY
    )
    assert read_json(model / "model.json")["members"][0]["calibration"][0]["after"] == "blocks.2"
    assert len(farfield.load(model).predict(pictures / "a")) == 16


@pytest.fixture(scope="module")
def small_dinov2(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("dinov2")
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=64, patch_size=8
    )
    transformers.Dinov2Model(config).save_pretrained(folder)
    return folder


def test_a_transformers_backbone_trains_and_predicts_without_its_source(small_dinov2, pictures, tmp_path):
    source = shutil.copytree(small_dinov2, tmp_path / "source")
    model = farfield.train(pictures, out=tmp_path / "run", backbone=str(source), **TINY)
    shutil.rmtree(source)
    assert len(farfield.load(model).predict(pictures / "a")) == 16


def test_frozen_features_are_computed_once_and_the_model_predicts_from_pictures(
    small_dinov2, pictures, tmp_path, monkeypatch
):
    options = {
        "preset": "frozen",
        "backbone": str(small_dinov2),
        "size": 32,
        "steps": 20,
        "batch_size": 8,
        "device": "cpu",
    }
    options = with_settings(options, {"train.precision": "float32"})
    model = farfield.train(pictures, out=tmp_path / "first", method="erm", target="c", **options)
    for row in read_rows(model.parent / "predictions-test.csv")[::8]:
        (prediction,) = farfield.load(model).predict(pictures / row["path"])
        assert prediction.probabilities["cat"] == pytest.approx(float(row["cat"]), abs=1e-4)
    monkeypatch.setattr("farfield.models.bank.embed", None)
    farfield.train(pictures, out=tmp_path / "second", method="cfnn+coral+sma", target="a", seed=1, **options)
    with pytest.raises(farfield.InputError, match="tafcal works inside the backbone"):
        farfield.train(pictures, out=tmp_path / "third", **options)


def test_a_network_of_ones_own_needs_its_builder_again(pictures, tmp_path):
    def build():
        return torch.nn.Sequential(*(torch.nn.Conv2d(3, 3, 3) for _ in range(4)))

    model = farfield.train(pictures, out=tmp_path, network=build, **TINY)
    assert len(farfield.load(model, network=build).predict(pictures / "a")) == 16
    with pytest.raises(farfield.InputError, match="network=build"):
        farfield.load(model)


def test_cfnn_saves_one_network_and_cfnn_mean_predicts_with_both(pictures, tmp_path):
    one, both = (farfield.train(pictures, out=tmp_path / name, method=name, **TINY) for name in ("cfnn", "cfnn-mean"))
    assert len(weights(both)) == 2 * len(weights(one))
    module, images = farfield.load(both, device="cpu").module, torch.rand(2, 3, 32, 32)
    first, second = (each(images).logits.softmax(1) for each in module.networks)
    torch.testing.assert_close(module(images), (first + second) / 2)
    assert not torch.allclose(first, second)


def test_a_prediction_does_not_depend_on_the_rest_of_the_batch(classifier, pictures):
    model = farfield.load(classifier)
    together = model.predict(pictures)
    for prediction in together[::11]:
        assert model.predict(prediction.path)[0].probabilities == pytest.approx(prediction.probabilities, abs=1e-5)


def test_noise_is_unfamiliar_and_source_validation_is_not(classifier, pictures, tmp_path, capsys):
    model = farfield.load(classifier)
    validation = [pictures / row["path"] for row in read_rows(classifier.parent / "predictions-val.csv")]
    assert not any(each.unfamiliar for each in model.predict(validation)) and not capsys.readouterr().err
    noise = save(tmp_path / "noise.png", random_for(0).integers(256, size=(32, 32, 3), dtype=np.uint8) // 128 * 255)
    assert model.predict(noise)[0].unfamiliar and "1 of 1 inputs are unfamiliar" in capsys.readouterr().err


def test_a_newer_or_damaged_model_gets_a_message(classifier, tmp_path):
    folder = shutil.copytree(classifier, tmp_path / "model")
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:999])
    with pytest.raises(farfield.InputError, match=r"model\.safetensors is damaged"):
        farfield.load(folder)
    (folder / "model.json").write_text(json.dumps(read_json(folder / "model.json") | {"format_version": 99}))
    with pytest.raises(farfield.InputError, match="upgrade Farfield"):
        farfield.load(folder)


def test_predict_follows_a_change_to_the_module(classifier, pictures):
    model, file = farfield.load(classifier, device="cpu"), pictures / "a/cat/0.png"
    assert model.predict(file)[0].label == "cat"
    model.module.first.head.bias.data[1] += 100
    assert model.predict(file)[0].label == "dog"


@pytest.mark.parametrize(("backbone", "dense"), [("test_resnet", True), ("test_resnet", False), ("unet", True)])
def test_threads_that_share_a_model_get_their_own_answers(backbone, dense):
    shared, inputs = network(backbone, dense=dense), torch.rand(3, 2, 3, 32, 32)
    shared.attach(1, TAFCal())
    shared.train()(inputs[0])
    predictor = Predictor([shared]).eval()
    alone = [vars(predictor.read(each)) for each in inputs]
    meeting = threading.Barrier(len(inputs), timeout=20)

    def wait_for_the_others(*_):
        meeting.wait()

    for stage in set(shared.backbone.stages):  # so that all the calls are inside the network at once
        shared.backbone.body.get_submodule(stage).register_forward_pre_hook(wait_for_the_others)
    with ThreadPoolExecutor(len(inputs)) as pool:
        torch.testing.assert_close([vars(each) for each in pool.map(predictor.read, inputs)], alone)


def test_the_pyramid_is_timms_own_feature_maps_in_a_copy_too():
    backbone, images = network("test_resnet").backbone, torch.rand(2, 3, 32, 32)
    expected = backbone.body.forward_intermediates(images, intermediates_only=True)
    torch.testing.assert_close(copy.deepcopy(backbone).pyramid(images), expected)


@pytest.mark.parametrize(("rows", "columns"), [(32, 64), (48, 32)])  # 2 × 4 patches and a class token make a square
def test_a_transformers_tokens_lie_as_the_patches_of_an_oblong_window(rows, columns):
    segmenter, images = network("test_vit", rows, dense=True, columns=columns), torch.rand(2, 3, rows, columns)
    expected = segmenter.backbone.body.forward_intermediates(images, indices=1, intermediates_only=True)[0]
    segmenter.attach(4, torch.nn.ReLU())
    torch.testing.assert_close(segmenter.backbone.pyramid(images)[-1], expected.relu())


def strided():
    return torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3, 2), torch.nn.Conv2d(4, 4, 3, 2))


@pytest.mark.parametrize("backbone", ["tiny", "alexnet", "own", "test_resnet"])
@pytest.mark.parametrize("frozen", [False, True])
def test_any_backbone_is_an_encoder_and_a_frozen_one_stays_as_it_is(backbone, frozen):
    segmenter = network(backbone, 64, dense=True, channels=1, builder=strided, frozen=frozen).train()
    before = copy.deepcopy(segmenter.state_dict())
    logits = segmenter(torch.rand(2, 1, 64, 64)).logits
    logits.square().mean().backward()
    torch.optim.SGD(segmenter.parameters(), lr=100).step()
    changed = [key for key, value in segmenter.state_dict().items() if not torch.equal(value, before[key])]
    assert logits.shape == (2, 2, 64, 64) and any(key.startswith("head.") for key in changed)
    assert any(key.startswith("backbone.body.") for key in changed) != frozen


def test_a_frozen_transformer_segments_without_its_source(small_dinov2, masked_pictures, tmp_path):
    source = shutil.copytree(small_dinov2, tmp_path / "source")
    options = {"preset": "frozen", "method": "decoder", "size": 32, "settings": {"decoder.steps": 2}, "device": "cpu"}
    model = farfield.train(masked_pictures, out=tmp_path / "run", backbone=str(source), **options)
    shutil.rmtree(source)
    segmenter, pretrained = farfield.load(model, device="cpu"), network(small_dinov2).backbone
    load_weights(pretrained, str(small_dinov2))
    torch.testing.assert_close(segmenter.module.first.backbone.body.state_dict(), pretrained.body.state_dict())
    assert segmenter.predict(masked_pictures / "a/images/3.png")[0].mask.shape == (27, 28)
