import copy

import pytest
import textbook
import timm
import torch
import torchvision
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import farfield
from farfield.nn import TAFCal


def sequential():
    block = nn.Sequential(nn.Sequential(), nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True))
    return nn.Sequential(block, nn.ReLU(inplace=True), nn.Conv2d(4, 2, 3))


def from_transformers(kind, **config):
    import transformers

    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **config))


def monai_unet():
    from monai.networks.nets import UNet

    return UNet(2, 3, 2, channels=(4, 8, 8), strides=(2, 2))


VIT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
SWIN = {"img_size": 32, "embed_dim": 6, "depths": (1, 1), "num_heads": (1, 1), "window_size": 4}
MODELS = {
    "sequential": (sequential, "0", (4, 30, 30)),
    "torchvision": (lambda: torchvision.models.resnet18(num_classes=2), "layer2", (128, 4, 4)),
    "densenet": (lambda: torchvision.models.DenseNet(4, (1, 1), 8), "features.denseblock1", (12, 8, 8)),
    "timm": (lambda: timm.create_model("test_resnet"), "layer2", (48, 4, 4)),
    "timm vit": (lambda: timm.create_model("test_vit", img_size=32), "blocks.1", (64, 2, 2)),
    "timm swin": (lambda: timm.models.SwinTransformer(**SWIN), "layers.0", (6, 8, 8)),
    "transformers vit": (lambda: from_transformers("dinov2", **VIT), "encoder.layer.0", (8, 4, 4)),
    "transformers resnet": (
        lambda: from_transformers("resnet", hidden_sizes=[8, 8], depths=[1, 1], embedding_size=4),
        "encoder",
        (8, 4, 4),
    ),
    "monai": (monai_unet, "model.1.submodule.0", (8, 8, 8)),
}


def run(model, images):
    output = model(images)
    return output if isinstance(output, torch.Tensor) else output[0]


@pytest.mark.parametrize(("build", "name", "shape"), MODELS.values(), ids=MODELS)
def test_any_model_keeps_its_keys_and_saves_the_prototype(build, name, shape):
    model, images = build(), torch.rand(4, 3, 32, 32)
    keys = list(model.state_dict())
    layer = farfield.attach(model, name, TAFCal(p_mix=1))
    run(model, images).square().sum().backward()
    assert (layer.map_shape, layer.samples) == (shape, 4)
    assert [key for key in model.state_dict() if "farfield" not in key] == keys

    calibrated = run(model.eval(), images)
    fresh = build().eval()
    farfield.attach(fresh, name, TAFCal())
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(run(fresh, images), calibrated)
    layer.tau = 0
    assert not torch.allclose(run(model, images), calibrated)


def test_patch_tokens_form_the_grid_and_the_others_pass():
    model, tokens = nn.Sequential(nn.Identity()), torch.randn(3, 2 + 3 * 4, 5)
    farfield.attach(model, "0", TAFCal(p_mix=0, softening=0), grid=(3, 4))
    model(tokens)
    maps = tokens[:, 2:].transpose(1, 2).reshape(3, 5, 3, 4)
    expected = textbook.calibrate(maps, textbook.prototype_of(maps), 0.5).flatten(2).transpose(1, 2)
    assert_close(model.eval()(tokens), torch.cat([tokens[:, :2], expected], 1), atol=1e-4, rtol=1e-4)


def test_a_deep_copy_is_independent():
    model, images = sequential(), torch.rand(2, 3, 8, 8)
    layer = farfield.attach(model, "0", TAFCal())
    model(images)
    twin = copy.deepcopy(model)
    before = model.eval()(images)
    twin(5 * images)
    assert layer.samples == 2 and torch.equal(model.eval()(images), before)
    assert not torch.allclose(twin.eval()(images), before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients(reentrant):
    model, images = sequential(), torch.rand(6, 3, 8, 8, requires_grad=True)
    layer = farfield.attach(model, "0", TAFCal(p_mix=1, p_cal=1, alpha=2))
    model(images)
    layer.set_progress(0.9)
    gradients = []
    for forward in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(3)
        model.zero_grad()
        forward(images).square().sum().backward()
        gradients.append([each.grad.clone() for each in model.parameters()])
    assert_close(*gradients)


def test_a_wrong_name_lists_the_candidates():
    with pytest.raises(farfield.InputError, match=r"did you mean 'layer2'.*layer1, layer2, layer3"):
        farfield.attach(timm.create_model("test_resnet"), "layr2", TAFCal())
    with pytest.raises(farfield.InputError, match=r"never runs.*'blocks\.0'"):
        farfield.attach(nn.ModuleDict({"blocks": nn.ModuleList([nn.ReLU()])}), "blocks", TAFCal())
