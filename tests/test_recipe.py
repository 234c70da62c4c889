"""The loops of train.py: what one step does to the weights."""

import copy

import pytest
import torch
from conftest import tuned
from safetensors.torch import load_file
from torch import nn

import train
from config import Config
from data import load_dataset
from features import cached, extract
from model import coarser
from run_folder import load_run


@pytest.fixture
def run(tiny_run, tmp_path):
    run = load_run(tiny_run, "cpu")
    run.folder = tmp_path
    return tuned(run, steps=0, transformer_steps=1, task="i2t", optimizer="adamw")


@pytest.fixture
def examples(run):
    photos, files = extract(load_dataset(Config(limit=8))["train"], run.config, run.device)
    return train.tokenize(tuned(run, task="both"), photos, files)


@pytest.fixture
def steps(monkeypatch):
    """What each optimizer step is given: the learning rate, and the gradient as one vector."""
    seen = []

    def step(optimizer):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        gradient = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])
        seen.append((optimizer.param_groups[0]["lr"], gradient))

    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    return seen


def fit(run, examples, **settings):
    folder = run.folder / str(len(list(run.folder.iterdir())))
    run = tuned(run, **settings)
    run.folder = folder
    train.train_transformer(run, examples, train.Examples([], [], torch.empty(0)))


def pull(monkeypatch, sizes):
    """Make the gradient of the nth batch sizes[n], on one weight. Returns each batch's inputs."""
    batches = []

    def losses(_, run, examples, indices, task):
        batches.append((indices, task))
        return {"loss": sizes[len(batches) - 1] * run.transformer.word_bias[0]}

    monkeypatch.setattr(train, "task_losses", losses)
    return batches


def test_the_loss_is_likelihood_plus_alpha_times_unlikelihood(run, examples, steps, monkeypatch):
    monkeypatch.setattr(train, "_MAX_GRADIENT_NORM", 1e9)
    for alpha in (0.0, 1.0, 3.0):
        fit(run, examples, unlikelihood=alpha)
    none, once, thrice = (gradient for _, gradient in steps)
    assert (once - none).norm() > 0.01 * none.norm()
    torch.testing.assert_close(thrice - none, 3 * (once - none), atol=0.03, rtol=0.03)


def test_the_learning_rate_warms_up_and_then_follows_a_cosine(run, examples, steps, monkeypatch):
    pull(monkeypatch, [1] * 40)
    fit(run, examples, transformer_steps=40, learning_rate=0.1)
    rates = [rate for rate, _ in steps]
    assert rates[:3] == pytest.approx([0.05, 0.1, 0.1])  # a twentieth of 40 steps is two
    assert rates[21] == pytest.approx(0.05)  # half way through the other 38
    assert rates[2:] == sorted(rates[2:], reverse=True)
    assert 0 < rates[-1] < 2e-4


def test_a_step_takes_the_mean_gradient_of_its_own_batches(run, examples, steps, monkeypatch):
    batches = pull(monkeypatch, [0.1, 0.3, 0.5, 0.9])
    fit(run, examples, transformer_steps=2, accumulate=2)
    assert [gradient.sum().item() for _, gradient in steps] == pytest.approx([0.2, 0.7])
    assert sorted(batches[0][0] + batches[1][0]) == list(range(8))


def test_a_large_gradient_is_clipped_to_norm_one(run, examples, steps, monkeypatch):
    pull(monkeypatch, [50])
    fit(run, examples)
    assert steps[0][1].norm() == pytest.approx(1)


def test_the_two_directions_take_turns(run, examples, monkeypatch):
    batches = pull(monkeypatch, [1] * 4)
    fit(run, examples, task="both", paint_every=2, transformer_steps=4)
    assert [task for _, task in batches] == ["i2t", "t2i", "i2t", "t2i"]


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_a_step_in_each_direction_moves_every_weight(run, examples, kind):
    before = copy.deepcopy(run.transformer)
    fit(run, examples, task="both", paint_every=2, transformer_steps=2, optimizer=kind)
    for name, parameter in run.transformer.named_parameters():
        assert not parameter.equal(before.get_parameter(name)), name


@pytest.mark.parametrize("kind", ["adamw", "muon"])
def test_weight_decay_shrinks_matrices_and_spares_embeddings_and_norms(run, kind):
    model = run.transformer
    before = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for optimizer in train.make_optimizers(
        model, Config(optimizer=kind, weight_decay=10.0)
    ).values():
        for group in optimizer.param_groups:
            group["lr"] = 0.01
        optimizer.step()
    torch.testing.assert_close(model.blocks[0].up.weight, 0.9 * before.blocks[0].up.weight)
    assert model.words.equal(before.words)
    assert model.norm_in.weight.equal(before.norm_in.weight)


@pytest.mark.parametrize(("step", "share"), [(0, 1), (20, 0.5), (180, 0.1), (10**6, 0.002)])
def test_the_ema_moves_a_shrinking_share_of_the_way_to_the_new_weights(step, share):
    ema = nn.Linear(1, 1)
    model = nn.Linear(1, 1)
    nn.init.zeros_(ema.weight)
    nn.init.ones_(model.weight)
    train.update_ema(ema, model, step)
    assert (ema.weight.item(), model.weight.item()) == pytest.approx((share, 1))


def test_sampling_gets_the_ema_and_the_discriminator_waits_for_the_warm_up(run, examples):
    run = tuned(run, gan_steps=4, gan_warmup=0.5)
    before = run.generator.read[0].weight.clone()
    train.train_gan(run, examples)
    checkpoint = load_file(run.folder / "generator.checkpoint.safetensors")
    saved = load_file(run.folder / "generator.safetensors")["read.0.weight"]
    latest = checkpoint["g/0/read.0.weight"]
    assert 0 < (saved - latest).norm() < 0.2 * (before - latest).norm()
    log = (run.folder / "generator.log.jsonl").read_text().splitlines()
    assert ["d_hinge" in line for line in log] == [False, False, True, True]


def test_a_new_run_standardises_each_channel_by_its_training_photos(run, examples):
    model = run.transformer
    features = coarser(cached(examples.files, "features"), model.side)
    spread, mean = torch.std_mean(model.standardise(features), dim=0, correction=0)
    assert mean.abs().max() < 1e-3
    assert 0.7 < spread.median() <= spread.max() < 1

    before = model.embed_features(features)
    model.standardise.mean += 5
    after = model.embed_features(features + 5)
    torch.testing.assert_close(after, before, atol=1e-3, rtol=0)
