"""The code that a GPU runs, on a pretended one. tests/test_cuda.py has what only a real one can show."""

import pytest
import torch
from every_task import adapted_on
from learners import batch, member, moment, optimizers_of, train_until
from made_up import TINY, TINY_UNET, weights, with_settings
from pretend_cuda import CUDA, pretend_cuda

import farfield
from farfield.functional.random import mirrored, seeded
from farfield.geometry.batches import Batch
from farfield.methods import registry
from farfield.training import device, loop

STEPPED = [name for name, method in registry.built_in().items() if not method.overrides("fit")]
# Every part of the method acts, and quickly.
SETTINGS = {"p": 1, "p_mix": 1, "p_cal": 1, "width": 4, "trajectories": 1, "tasks": 1}


def test_the_pretence_refuses_to_mix_devices_and_notices_waits(monkeypatch):
    with pretend_cuda(monkeypatch) as waits:
        x = torch.ones(3, device="cuda", requires_grad=True)
        (2 * x).sum().backward()
        assert x.grad.device == CUDA and not waits
        with pytest.raises(RuntimeError, match="same device"):
            x.grad + torch.ones(3)
        x.sum().item(), x[x > 0], x[torch.arange(2)], x[[0, 1]], x.detach().unique(), x.cpu(), torch.ones(1).to(x)
    assert len(waits) == 7, waits


@pytest.mark.parametrize("name", STEPPED)
def test_a_step_never_waits_for_the_device(name, monkeypatch):
    kind = registry.find(name)
    settings = {key: value for key, value in SETTINGS.items() if key in kind.Settings.model_fields}
    own, data = member(name, kind.tasks[0], **settings), batch(6, masks=kind.tasks[0] == "segmentation")
    images = torch.rand(6, 64) if kind.needs_frozen else data.images
    with pretend_cuda(monkeypatch) as waits:
        optimizers = optimizers_of(own.to(CUDA), where="cuda")
        data = Batch(images.to(CUDA), data.labels.to(CUDA), mirrored(data.domains, CUDA))
        waits.clear()
        for _ in range(2):
            loss = optimizers.take_step(optimizers.learner, data, 0.9, 1e-3, lambda count: [data] * count)
            with torch.no_grad():
                own.methods[0].after_step(moment(own, 90))
                own.methods[0].before_validation(moment(own, 90))
        assert loss.device == CUDA and waits == []


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_a_run_trains_resumes_and_predicts_and_waits_only_to_validate(
    task, pictures, masked_pictures, tmp_path, monkeypatch
):
    data, options = (pictures, TINY) if task == "classification" else (masked_pictures, TINY_UNET)
    options = with_settings(options | {"method": "tafcal+coral", "device": "cuda", "steps": 3}, {"run.workers": 0})
    take_step, between_steps = loop.Trainer.take_step, []
    with pretend_cuda(monkeypatch) as waits:

        def counted(trainer, loss_of, batch, step):
            waits.clear()
            loss = take_step(trainer, loss_of, next(trainer.loader.batches(range(step, step + 1))), step)
            between_steps.extend(waits)
            return loss

        train_until(2, monkeypatch, data, out=tmp_path / "resumed", **options)
        resumed = farfield.train(data, out=tmp_path / "resumed", **options)
        monkeypatch.setattr(loop.Trainer, "take_step", counted)
        unbroken = farfield.train(data, out=tmp_path / "unbroken", **options)
        assert farfield.load(resumed, device="cuda").predict(next(data.rglob("a/[ci]*/0.png")))
    assert weights(resumed) == weights(unbroken) and between_steps == []


@pytest.mark.parametrize("task", ["classes", "numbers", "masks"])  # a real card takes the slower tasks too
def test_auto_and_adapt_give_a_model_that_answers_as_on_the_cpu(task, tmp_path, monkeypatch):
    with pretend_cuda(monkeypatch):
        model, site = adapted_on("cuda", task, tmp_path, monkeypatch)
        here = farfield.load(model, device="cuda").embed(site)
    assert here == pytest.approx(farfield.load(model, device="cpu").embed(site), abs=1e-4)


def test_running_out_of_memory_names_a_batch_size_to_try(pictures, tmp_path):
    (tmp_path / "big.py").write_text(
        "import farfield, torch\nclass Big(farfield.Method):\n    def penalty(self, context):\n"
        "        raise torch.OutOfMemoryError('CUDA out of memory')\n"
    )
    with pytest.raises(farfield.RunError, match=r"out of memory.*--batch-size 4"):
        farfield.train(pictures, out=tmp_path / "run", method=str(tmp_path / "big.py"), **TINY)


@pytest.mark.parametrize(
    ("card", "builds", "precision"),
    [
        ((8, 9), ["sm_75", "sm_86"], "bfloat16"),
        ((7, 5), ["sm_75", "sm_86"], "float16"),
        ((6, 1), ["sm_60"], "float32"),
        ((12, 0), ["sm_90a", "compute_90"], "bfloat16"),
        ((9, 0), ["gfx90a"], "bfloat16"),
        ((6, 1), ["sm_75", "compute_90"], None),
        ((12, 0), ["sm_90", "sm_100"], None),
    ],
)
def test_a_card_gets_its_precision_or_is_named_as_unsupported(card, builds, precision, monkeypatch):
    monkeypatch.setattr(device, "available_devices", lambda: ["cuda", "cpu"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "Card X")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: builds)
    if precision:
        assert device.choose_device().best_precision(224) == precision
    else:
        with pytest.raises(farfield.InputError, match="no code for the Card X"):
            device.choose_device()


def test_the_precision_is_that_of_the_card_that_was_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda where: [(7, 5), (8, 6)][where.index])
    precisions = [device.Device(torch.device("cuda", index)).best_precision(224) for index in (0, 1)]
    assert precisions == ["float16", "bfloat16"]


@pytest.mark.parametrize(("quota", "threads"), [(2, 2), (8, 3)])
def test_threads_stay_within_a_containers_quota(quota, threads, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: quota)
    torch.set_num_threads(3)
    try:
        device.choose_device("cpu")
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(1)


def test_seeding_hands_every_cards_generator_back(monkeypatch):
    cards = [torch.Generator().manual_seed(index) for index in range(2)]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: CUDA)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda index: cards[index].get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, index: cards[index].set_state(state))
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda seed: [card.manual_seed(seed) for card in cards])
    with seeded("step"):
        assert cards[0].initial_seed() == cards[1].initial_seed()
    assert [card.initial_seed() for card in cards] == [0, 1]
