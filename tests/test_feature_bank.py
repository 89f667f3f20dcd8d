"""The feature store, shared frozen backbones, and joined ones."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from test_transformers import IMAGES, TOWERS, VIT, saved

from farfield import InputError
from farfield.core.settings import DataSettings, ModelSettings
from farfield.data.cache import read_all
from farfield.data.layouts import read_dataset
from farfield.data.preprocessing import Preprocessing
from farfield.models import precision_check
from farfield.models.architecture import describe
from farfield.models.bank import FeatureBank, embed
from farfield.models.frozen import builder_digest, frozen_network
from farfield.models.network import Network
from farfield.models.precision import FastPass, lower_precisions
from farfield.models.predictor import Predictor, amplitude_bands

PREPROCESSING = Preprocessing(size=32)


def architecture(backbone="tiny", head="linear", **settings):
    settings = ModelSettings(**{"backbone": str(backbone), "size": 32, "frozen": True} | settings)
    return describe(settings, dense=False, channels=3, classes=2, head=head, standardized=False)


def store(backbone="tiny", weights="auto", precision="float32", **settings):
    network = frozen_network(architecture(backbone, **settings), str(weights), seed=0)
    return FeatureBank(network, PREPROCESSING, torch.device("cpu"), precision)


def as_pictures(entries):
    return torch.from_numpy(np.concatenate([each.read() for each in entries])).movedim(-1, 1) / 255


@pytest.fixture
def entries(pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("FARFIELD_CACHE", str(tmp_path / "cache"))
    return read_all(read_dataset(pictures, DataSettings()).samples[::8], PREPROCESSING.decoding)[0]


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    saved(folder / "dino", "dinov2", VIT), saved(folder / "siglip", "siglip", TOWERS)
    (folder / "dino/preprocessor_config.json").unlink()  # so that the two normalize differently
    return folder / "dino", folder / "siglip"


def test_frozen_networks_share_a_backbone_and_start_as_any_other():
    described = architecture(head="bottleneck")
    first, second = (frozen_network(described, "none", seed=seed) for seed in (1, 2))
    assert first.backbone is second.backbone and not first.train().backbone.training
    assert not torch.equal(first.head.weight, second.head.weight)
    torch.testing.assert_close(second.state_dict(), Network(described, seed=2).state_dict(), atol=0, rtol=0)


def test_the_store_gives_what_the_network_computes(entries):
    network = Network(architecture()).eval()
    with network.watching(2) as stages:
        output = network(as_pictures(entries))
    assert store().missing(entries) == entries
    vectors, styles = store().read(entries[::-1], as_pictures)
    np.testing.assert_allclose(vectors[::-1], output.features, atol=1e-6)
    np.testing.assert_allclose(styles[::-1], amplitude_bands(stages[2]), atol=1e-5)


def test_damaged_and_lost_entries_are_computed_again_and_used_ones_are_touched(entries, tmp_path):
    before = store().read(entries, as_pictures)
    lost, cut, changed, used, *_ = (tmp_path / "cache/features").rglob("*.safetensors")
    lost.unlink()
    cut.write_bytes(cut.read_bytes()[:50])
    changed.write_bytes(changed.read_bytes()[:-40] + b"\x01" * 8 + changed.read_bytes()[-32:])
    os.utime(used, (0, 0))
    assert len(store().missing(entries)) == 1 and used.stat().st_mtime > 0
    np.testing.assert_allclose(np.hstack(store().read(entries, as_pictures)), np.hstack(before), atol=1e-5)


def test_other_weights_normalization_or_precision_get_other_entries(entries, tmp_path):
    state, file = Network(architecture()).backbone.body.state_dict(), tmp_path / "tiny.safetensors"
    save_file(state, file)
    store().fill(entries, as_pictures)
    assert not store(weights=file).missing(entries) and not store(head="bottleneck").missing(entries)
    save_file(state | {"stem.0.weight": state["stem.0.weight"].flip(0)}, file)  # the same sum
    others = [{"normalize": "window"}, {"precision": "bfloat16"}, {"pooling": "stages"}, {"crop": "object"}]
    for other in (store(weights=file), *(store(**each) for each in others)):
        assert other.missing(entries) == entries


def test_a_builders_digest_follows_its_structure_and_initial_weights():
    def build(activation=torch.nn.ReLU, scale=1):
        module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), activation())
        module[0].weight.data *= scale
        return module

    assert builder_digest(build) == builder_digest(lambda: build())
    assert len(set(map(builder_digest, [build, lambda: build(torch.nn.GELU), lambda: build(scale=2)]))) == 3


def test_a_joined_backbone_is_its_parts_side_by_side(two_models):
    joined = frozen_network(architecture("+".join(map(str, two_models))), "auto", seed=0).eval()
    parts = [frozen_network(architecture(each), "auto", seed=0).eval() for each in two_models]
    with joined.watching() as stages, parts[0].watching() as first_stages:
        assert torch.equal(joined(IMAGES).features, torch.cat([part(IMAGES).features for part in parts], dim=1))
    assert stages.keys() == first_stages.keys() and joined.stage_width(1) == 16
    with pytest.raises(InputError, match="cannot be trained"):
        architecture("tiny+resnet18", frozen=False)


def test_a_joined_backbone_reuses_its_parts_entries(two_models, entries):
    joined = store("+".join(map(str, two_models)))
    first = store(two_models[0]).read(entries, as_pictures)
    assert joined.missing(entries) == entries
    second = store(two_models[1]).read(entries, as_pictures)
    assert not joined.missing(entries)
    vectors, styles = joined.read(entries, as_pictures)
    assert np.array_equal(vectors, np.hstack([first[0], second[0]])) and np.array_equal(styles, first[1])


@pytest.fixture
def avx512(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 3, 5), (2, 1, 3, 5)])
@pytest.mark.parametrize("has_bias", [True, False])
def test_the_fast_linear_layer_is_a_matrix_product(shape, has_bias, avx512):
    random = np.random.default_rng(0)
    x, weight, bias = (random.normal(size=each) for each in (shape[::-1], (5, 4), (4,)))
    x, weight = x.T, weight.T  # neither is contiguous
    given = [torch.from_numpy(each).float() for each in (x, weight, bias)[: 2 + has_bias]]
    with torch.no_grad(), FastPass():
        found = torch.nn.functional.linear(*given)
    np.testing.assert_allclose(found, x @ weight.T + has_bias * bias, atol=1e-5)


def test_the_fast_linear_layer_leaves_gradients_and_lower_precision_alone(avx512):
    layer, x = torch.nn.Linear(5, 4), torch.ones(3, 5)
    with FastPass():
        layer(x).sum().backward()
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            assert layer(x).dtype == torch.bfloat16
    assert torch.equal(layer.weight.grad, torch.full((4, 5), 3.0))


def wide_network(precision, tmp_path):
    saved(tmp_path / "wide", "dinov2", VIT | {"hidden_size": 192, "num_hidden_layers": 3})
    described = architecture(tmp_path / "wide", pooling="stages").model_copy(update={"precision": precision})
    return frozen_network(described, "auto", seed=0).eval()


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_a_lower_precision_is_close_and_the_same_in_any_batch_and_in_the_bank(precision, tmp_path, monkeypatch):
    if not lower_precisions(torch.device("cpu")):
        pytest.skip("this processor has no lower precision")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    network, images = wide_network(precision, tmp_path), torch.rand(5, 3, 32, 32)
    exact, predictor = network(images).features.detach(), Predictor([network])
    together = predictor.read(images)
    assert 1e-5 < (together.features - exact).norm() / exact.norm() < 0.05
    assert torch.equal(together.probabilities[3:4], predictor.read(images[3:4]).probabilities)
    assert torch.equal(together.features, embed(network, images)[0])


@pytest.mark.parametrize(
    ("seconds", "chosen"), [([9, 11, 7, 7, 7], "int8"), ([9, 9, 9, 9, 9], "float32"), ([40, 40], "float32")]
)
def test_a_precision_is_chosen_by_its_quickest_picture(seconds, chosen, monkeypatch):
    ticks = (tick for each in [10] * 5 + seconds for tick in (0, each))  # float32 comes first
    monkeypatch.setattr(precision_check, "time", SimpleNamespace(perf_counter=ticks.__next__))
    monkeypatch.setattr(precision_check, "lower_precisions", lambda where: ["int8"])
    assert precision_check.fastest_faithful(Network(architecture()).eval(), torch.rand(5, 3, 32, 32)) == chosen


@torch.no_grad()
def test_the_fast_pass_gives_torchs_own_tanh_gelu():
    x = torch.linspace(-30, 30, 601)
    with FastPass():
        ours = torch.nn.functional.gelu(x, approximate="tanh")
    torch.testing.assert_close(ours, torch.nn.functional.gelu(x, approximate="tanh"))


def test_a_device_without_the_models_precision_computes_in_float32(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    network, images = wide_network("int8", tmp_path), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(Predictor([network]).read(images).features, network(images).features)


def test_a_batch_that_runs_out_of_memory_is_halved(monkeypatch):
    network, images, encode = Network(architecture()).eval(), torch.rand(7, 3, 32, 32), Network.encode

    def in_little_memory(self, batch):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return encode(self, batch)

    monkeypatch.setattr(Network, "encode", in_little_memory)
    torch.testing.assert_close(embed(network, images)[0], network(images).features)
