"""The model and losses of formats 1 and 2, where the releases' own tests cannot reach them."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from config import MASK, PAD, Config
from older.losses import caption_losses, paint_loss, shared_paint_loss
from older.transformer import Transformer

CONFIG = Config(
    layers=2,
    width=32,
    heads=2,
    length=6,
    seen_cells=64,
    feature_dropout=0.0,
    smoothing=0.0,
    spared_words=0,
)
ATTENTIONS = ["one-way", "causal", "full"]
EACH_ATTENTION = pytest.mark.parametrize(
    "config", [replace(CONFIG, attention=name) for name in ATTENTIONS], ids=ATTENTIONS
)


def make(config=CONFIG):
    """A model, and for three photos their features, visual tokens and captions."""
    model = Transformer(config, torch.randn(20, 32), torch.randn(10, 32), feature_size=8).eval()
    return (
        model,
        torch.randn(3, 1, 8) + torch.randn(3, 64, 8),
        torch.randint(10, (3, 64)),
        torch.randint(3, 20, (3, 5, 6)),
    )


class Spy(nn.Module):
    """Remembers what it was shown, and gives every token the same probability."""

    def forward(self, image, text):
        self.image, self.text = image, text
        return torch.zeros(int((image == MASK).sum() + (text == MASK).sum()), 20)


@pytest.mark.parametrize(("spared", "negatives"), [(0, 4), (1, 2)])
def test_negatives_are_the_used_words_but_never_padding_the_target_or_later_words(
    monkeypatch, spared, negatives
):
    text = torch.tensor(
        [[[3, 3, 7, 8, PAD, PAD], [8, 9, PAD, PAD, PAD, PAD], [10, 11, 12, PAD, PAD, PAD]]]
    )
    hidden = torch.zeros_like(text, dtype=torch.bool)
    hidden[0, 1, 0] = True  # the target is 8, so the negatives are 3 (the commonest), 3, 7 and 9
    monkeypatch.setattr("older.losses.random_mask", lambda *_, **__: hidden)
    losses = caption_losses(
        Spy(), torch.zeros(1, 64, 8), text, replace(CONFIG, spared_words=spared)
    )
    assert [loss.item() for loss in losses] == pytest.approx(
        [math.log(20), -negatives * math.log(19 / 20)], abs=1e-4
    )


def test_a_hidden_word_of_the_same_caption_is_not_a_negative(monkeypatch):
    text = torch.tensor([[[7, 8, 9, PAD, PAD, PAD]]])
    monkeypatch.setattr("older.losses.random_mask", lambda *_, **__: text >= 8)
    loss = caption_losses(Spy(), torch.zeros(1, 64, 8), text, CONFIG)[1]
    assert loss.item() == pytest.approx(-math.log(19 / 20), abs=1e-4)  # 7 alone, for each blank


@EACH_ATTENTION
def test_one_model_overfits_a_tiny_batch_in_both_directions(config, monkeypatch):
    """With everything masked, so that the answer can only come from the other side."""
    monkeypatch.setattr(
        "older.losses.random_mask", lambda tokens, **_: torch.ones_like(tokens, dtype=torch.bool)
    )
    model, features, cells, text = make(config)
    text, cells = text[:, :1], cells[:, :2].repeat_interleave(32, 1)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(120):
        optimizer.zero_grad()
        (
            caption_losses(model, features, text, config)[0]
            + paint_loss(model, cells, text, config)
        ).backward()
        optimizer.step()
    assert model(features, torch.full_like(text, MASK)).argmax(1).equal(text.flatten())
    assert (
        model(torch.full_like(cells, MASK), text).argmax(1) == cells.flatten()
    ).float().mean() > 0.95


WHOLE = replace(CONFIG, history="whole")


def test_every_word_of_the_whole_history_is_a_negative_weighted_by_its_count(monkeypatch):
    text = torch.tensor([[[7, 7, 8, PAD, PAD, PAD], [9, PAD, PAD, PAD, PAD, PAD]]])
    monkeypatch.setattr("older.losses.random_mask", lambda *_, **__: text != PAD)
    shown = {}

    def uniform(features, masked, whole):
        shown.update(masked=masked, whole=whole)
        return torch.zeros(4, 20)

    loss = caption_losses(uniform, torch.zeros(1, 64, 8), text, WHOLE)[1]
    # Of four predictions, only the last has a history: w_7 = 2 and w_8 = 1.
    assert loss.item() == pytest.approx(-(2 + 1) * math.log(19 / 20) / 4, abs=1e-4)
    assert shown["whole"].equal(text)
    assert (shown["masked"] == MASK).sum() == 4


def test_positions_restart_in_each_caption_and_a_segment_tells_captions_apart():
    model, *_ = make()
    x = model.embed_captions(torch.full((1, 2, 6), 5))[0]  # one word, twelve times
    torch.testing.assert_close(x[1] - x[0], (model.segment[1] - model.segment[0]).expand(7, -1))
    torch.testing.assert_close(x[0, 2] - x[0, 1], model.position[2] - model.position[1])


def test_cell_sharing_gives_that_share_of_the_target_to_the_nearest_tokens():
    logits = torch.zeros(1, 4, requires_grad=True)
    codes = torch.tensor([[0.0], [1.0], [-1.0], [5.0]])
    config = replace(CONFIG, cell_sharing=0.4, smoothing=0.2)
    cell = torch.zeros(1, 1, dtype=torch.long)
    shared_paint_loss(lambda *_: logits, cell, torch.full((1, 1, 6), 5), config, codes).backward()
    target = logits.softmax(1) - logits.grad  # the gradient of cross-entropy is p - target
    assert target[0].tolist() == pytest.approx([0.6, 0.2, 0.2, 0], abs=1e-5)


def test_the_cells_are_standardised_together_and_the_pooled_token_apart():
    model, *_ = make(replace(CONFIG, standardise="yes"))
    features = 3 * torch.randn(50, 1 + 64, 8) + 7
    features[:, 0] += 100
    model.standardise.fit(features)
    shown = model.standardise(features)
    for tokens in (shown[:, 0], shown[:, 1:].flatten(0, 1)):
        spread, mean = torch.std_mean(tokens, dim=0, correction=0)
        assert mean.abs().max() < 1e-3
        assert 0.8 < spread.median() <= spread.max() < 1

    before = model.embed_features(features)
    model.standardise.mean += 5
    torch.testing.assert_close(model.embed_features(features + 5), before, atol=1e-3, rtol=0)
