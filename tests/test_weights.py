"""Where weights come from: timm's list, the Hub, and Farfield's own models. The Hub and downloads are stand-ins."""

import json
import shutil

import pytest
import timm
import torch
from huggingface_hub import ModelInfo
from made_up import TINY
from safetensors.torch import load_file, save_file
from test_transformers import IMAGES, TOWERS, VIT, saved

import farfield
from farfield.core.settings import ModelSettings
from farfield.models import hub
from farfield.models.architecture import describe
from farfield.models.network import Network
from farfield.models.weights import fetch, licence, load_weights, resolve_weights, weights_file

COMMIT = "0123abcd" * 5


def loaded(backbone, source="auto", size=32, **settings):
    source = resolve_weights(str(backbone), str(source))
    settings = ModelSettings(backbone=str(backbone), weights=source, size=size, **settings)
    network = Network(describe(settings, dense=False, channels=3, classes=2, head="linear", standardized=False))
    load_weights(network.backbone, source)
    return network.eval()


@pytest.fixture
def requests(tmp_path, monkeypatch):
    """The Hub serves the folders of tmp_path/hub, and this lists what it was asked."""
    asked = []

    def model_info(model, timeout):
        asked.append(model)
        files = [{"rfilename": file.name} for file in (tmp_path / "hub" / model).iterdir()]
        return ModelInfo(id=model, sha=COMMIT, siblings=files)

    def download(model, name, **options):
        asked.append(name)
        snapshot = tmp_path / "snapshots" / model / COMMIT
        snapshot.mkdir(parents=True, exist_ok=True)
        return shutil.copy(tmp_path / "hub" / model / name, snapshot)

    monkeypatch.setattr(hub, "model_info", model_info)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "downloads"))
    hub._listing.cache_clear(), hub._snapshot.cache_clear()
    yield asked
    hub._listing.cache_clear(), hub._snapshot.cache_clear()


def test_only_one_format_of_the_weights_is_downloaded_with_all_its_shards(requests, tmp_path):
    theirs, folder = saved(tmp_path / "whole", "dinov2", VIT), tmp_path / "hub/lab/dino"
    theirs.save_pretrained(folder, max_shard_size="20KB")
    for name in ("pytorch_model.bin", "flax_model.msgpack"):
        (folder / name).write_text("unused")
    loaded("lab/dino", "none")
    assert not any("model" in name for name in requests)
    torch.testing.assert_close(loaded("lab/dino").backbone.body.state_dict(), theirs.state_dict())
    assert sum(name.startswith("model-") for name in requests) > 1
    assert not {"pytorch_model.bin", "flax_model.msgpack"} & set(requests)


def test_after_fetching_nothing_is_asked_again(requests, tmp_path):
    saved(tmp_path / "hub/lab/dino", "dinov2", VIT), saved(tmp_path / "hub/lab/siglip", "siglip", TOWERS)
    (tmp_path / "hub/lab/dino/README.md").write_text("---\nlicense: apache-2.0\n---\n")
    fetch("lab/dino+lab/siglip")
    assert requests.count("model.safetensors") == 2
    requests.clear()
    parts = loaded("lab/dino+lab/siglip", frozen=True).architecture.parts
    assert [part.revision for part in parts] == [COMMIT, COMMIT]
    assert (licence("lab/dino"), licence("lab/siglip")) == ("apache-2.0", "see huggingface.co/lab/siglip")
    assert not requests


def test_without_the_hub_only_earlier_downloads_are_there(requests, tmp_path):
    with pytest.raises(farfield.InputError, match="Cannot get the weights 'lab/absent'"):
        fetch("lab/absent")
    repository = tmp_path / "downloads/models--lab--dino"
    saved(repository / "snapshots" / COMMIT, "dinov2", VIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    fetch("lab/dino")
    assert loaded("lab/dino").architecture.revision == COMMIT


def test_timm_says_where_its_weights_are_and_how_they_normalize(requests, tmp_path, monkeypatch):
    theirs = timm.create_model("test_convnext").eval()
    entries, name = timm.models._registry._model_pretrained_cfgs, "test_convnext"
    entry = timm.models.PretrainedCfg(hf_hub_id="lab/net", hf_hub_filename="x.pth", mean=(0.1,) * 3, std=(0.7,) * 3)
    entry.classifier = "head.fc"
    monkeypatch.setitem(entries, f"{name}.lab", entry)
    (tmp_path / "hub/lab/net").mkdir(parents=True)
    torch.save(theirs.state_dict(), tmp_path / "hub/lab/net/x.pth")
    expected = theirs.forward_head(theirs.forward_features((IMAGES - 0.1) / 0.7), pre_logits=True)
    torch.testing.assert_close(loaded(f"{name}.lab")(IMAGES).features, expected)
    torch.testing.assert_close(loaded(f"{name}.lab", tmp_path / "hub/lab/net/x.pth")(IMAGES).features, expected)
    assert loaded(f"{name}.lab", "none").architecture.mean == (0.1,) * 3
    with pytest.raises(farfield.InputError, match="do not fit"):
        loaded("test_resnet", f"{name}.lab")


def test_timms_weights_at_an_address_are_downloaded(tmp_path, monkeypatch):
    theirs, file = timm.create_model("test_resnet"), tmp_path / "resnet.pth"
    torch.save(theirs.state_dict(), file)
    entry = timm.models.PretrainedCfg(url=file.as_uri(), tag="address", classifier="fc")
    for name in ("test_resnet", "test_resnet.address"):
        monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, name, entry)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    ours = loaded("test_resnet")
    assert torch.equal(ours.backbone.body.layer1[0].conv1.weight, theirs.layer1[0].conv1.weight)
    assert ours.architecture.revision == file.as_uri()


def test_a_classifier_under_timms_own_name_is_left_out_of_a_file(tmp_path):
    theirs = timm.create_model("legacy_seresnet18")
    save_file(theirs.state_dict(), tmp_path / "net.safetensors")
    ours = loaded("legacy_seresnet18", tmp_path / "net.safetensors")
    assert torch.equal(ours.backbone.body.layer0.conv1.weight, theirs.layer0.conv1.weight)


def test_a_farfield_model_gives_its_backbone_and_normalization(classifier, tmp_path):
    folder = shutil.copytree(classifier, tmp_path / "run/model")
    card = json.loads((folder / "model.json").read_text())
    card["members"][0]["architecture"]["mean"] = [0.25] * 3
    (folder / "model.json").write_text(json.dumps(card))
    stored = load_file(folder / "model.safetensors")
    assert any("farfield_" in key for key in stored)
    for source in (folder, folder.parent, folder / "model.safetensors"):
        ours = loaded("tiny", source)
        for key, value in ours.backbone.state_dict().items():
            assert torch.equal(value, stored[f"networks.0.backbone.{key}"])
        assert ours.architecture.mean == (0.25,) * 3 and weights_file(str(source)) == folder / "model.safetensors"
    with pytest.raises(farfield.InputError, match="give --backbone tiny"):
        loaded("test_resnet", folder)


def test_a_transformer_takes_a_lone_file_and_a_farfield_model(pictures, tmp_path):
    saved(tmp_path / "vit", "vit", VIT)
    lone = shutil.copy(tmp_path / "vit/model.safetensors", tmp_path / "lone.safetensors")
    assert torch.equal(loaded(tmp_path / "vit", lone)(IMAGES).features, loaded(tmp_path / "vit")(IMAGES).features)
    model = farfield.train(pictures, out=tmp_path / "run", method="erm", backbone=str(tmp_path / "vit"), **TINY)
    trained = farfield.load(model, device="cpu").module.first
    torch.testing.assert_close(loaded(tmp_path / "vit", model)(IMAGES).features, trained(IMAGES).features)


@pytest.mark.slow
def test_a_joined_model_loads_without_its_sources_and_exports(pictures, tmp_path):
    saved(tmp_path / "from/dino", "dinov2", VIT), saved(tmp_path / "from/siglip", "siglip", TOWERS)
    backbone = f"{tmp_path}/from/dino+{tmp_path}/from/siglip"
    expected = loaded(backbone, frozen=True)(IMAGES).features
    options = {"preset": "frozen", "backbone": backbone, "size": 32, "steps": 4, "batch_size": 8, "device": "cpu"}
    model = farfield.train(pictures, out=tmp_path / "run", method="erm", **options)
    shutil.rmtree(tmp_path / "from")
    torch.testing.assert_close(farfield.load(model, device="cpu").module.first(IMAGES).features, expected)
    farfield.export(model, out=tmp_path / "model.onnx")  # which compares onnxruntime with PyTorch
    assert (tmp_path / "model.onnx").is_file()


def test_dropout_acts_in_training_alone_and_by_default_draws_nothing():
    plain, dropping = loaded("tiny").train(), loaded("tiny", dropout=0.5).train()
    state = torch.get_rng_state()
    kept = plain(IMAGES)
    assert torch.equal(torch.get_rng_state(), state)
    dropped = dropping(IMAGES)
    assert torch.equal(dropped.features, kept.features) and not torch.allclose(dropped.logits, kept.logits)
    assert torch.equal(dropping.eval()(IMAGES).logits, plain.eval()(IMAGES).logits)
