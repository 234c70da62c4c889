import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from config import Config
from model import (
    Transformer,
    _shared_paint_loss,
    caption_losses,
    paint_loss,
    pca,
    random_mask,
    unlikelihood,
)
from text import MASK, PAD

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


def test_masking_ratio_is_uniform_and_no_place_is_favoured():
    hidden = random_mask(torch.zeros(32_000, 16))
    counts = hidden.sum(1).bincount()
    assert counts[0] == 0
    assert counts[1:].tolist() == pytest.approx([2000] * 16, rel=0.08)
    assert hidden.float().mean(0).tolist() == pytest.approx([8.5 / 16] * 16, abs=0.015)


def test_a_caption_is_masked_by_a_tenth_at_least():
    assert random_mask(torch.zeros(1000, 16), at_least=0.1).sum(1).min() == 2


def test_unlikelihood_of_a_case_worked_by_hand():
    logits = torch.tensor([[0.5, 0.3, 0.2]]).log()
    used, counted = torch.tensor([[0, 0, 1, 2]]), torch.tensor([[True, True, True, False]])
    assert unlikelihood(logits, used, counted).item() == pytest.approx(
        -2 * math.log(0.5) - math.log(0.7), abs=1e-4
    )


def test_unlikelihood_lowers_the_probability_of_used_words():
    logits = torch.zeros(1, 4, requires_grad=True)
    unlikelihood(logits, torch.tensor([[1, 1, 2]]), torch.ones(1, 3, dtype=torch.bool)).backward()
    p = (logits - logits.grad).softmax(1)[0]
    assert p[1] < p[2] < 0.25 < p[0]


@pytest.mark.parametrize("logit", [10.0, 17.0, 1000.0])
def test_unlikelihood_stays_finite_as_p_goes_to_one(logit):
    logits = torch.tensor([[logit, 0.0]], requires_grad=True)
    loss = unlikelihood(logits, torch.tensor([[0]]), torch.tensor([[True]]))
    loss.backward()
    assert loss.isfinite() and logits.grad.isfinite().all()


@pytest.mark.parametrize(("spared", "negatives"), [(0, 4), (1, 2)])
def test_negatives_are_the_used_words_but_never_padding_the_target_or_later_words(
    monkeypatch, spared, negatives
):
    text = torch.tensor(
        [[[3, 3, 7, 8, PAD, PAD], [8, 9, PAD, PAD, PAD, PAD], [10, 11, 12, PAD, PAD, PAD]]]
    )
    hidden = torch.zeros_like(text, dtype=torch.bool)
    hidden[0, 1, 0] = (
        True  # the target is 8, so the negatives are 3, 3, 7 and 9; 3 is the commonest word
    )
    monkeypatch.setattr("model.random_mask", lambda *_, **__: hidden)
    losses = caption_losses(
        Spy(), torch.zeros(1, 64, 8), text, replace(CONFIG, spared_words=spared)
    )
    assert [loss.item() for loss in losses] == pytest.approx(
        [math.log(20), -negatives * math.log(19 / 20)], abs=1e-4
    )


def test_a_hidden_word_of_the_same_caption_is_not_a_negative(monkeypatch):
    text = torch.tensor([[[7, 8, 9, PAD, PAD, PAD]]])
    monkeypatch.setattr("model.random_mask", lambda *_, **__: text >= 8)
    loss = caption_losses(Spy(), torch.zeros(1, 64, 8), text, CONFIG)[1]
    assert loss.item() == pytest.approx(
        -math.log(19 / 20), abs=1e-4
    )  # for each of the two blanks, 7 alone


@EACH_ATTENTION
def test_a_masked_target_is_never_shown(config):
    """With the same masks, changing the hidden tokens changes nothing that the model sees."""
    _, features, cells, text = make(config)

    def shown(loss, image, text):
        torch.manual_seed(1)
        loss(spy := Spy(), image, text, config)
        return spy

    seen = shown(caption_losses, features, text).text
    assert (seen == MASK).any()
    assert shown(caption_losses, features, text.masked_fill(seen == MASK, 5)).text.equal(seen)
    seen = shown(paint_loss, cells, text).image
    assert (seen == MASK).any()
    assert shown(paint_loss, cells.masked_fill(seen == MASK, 5), text).image.equal(seen)


def test_later_captions_cannot_leak_into_earlier_ones():
    model, features, _, text = make()
    text[:, 2, :3] = MASK
    later, earlier = text.clone(), text.clone()
    later[:, 3:], earlier[:, 1] = 4, 4
    torch.testing.assert_close(model(features, later), model(features, text))
    assert not torch.allclose(model(features, earlier), model(features, text), atol=1e-3)


def test_full_attention_trains_one_caption_and_hides_the_later_ones():
    text = torch.randint(3, 20, (200, 5, 6))
    caption_losses(spy := Spy(), torch.zeros(200, 64, 8), text, replace(CONFIG, attention="full"))
    masked = (spy.text == MASK).any(2)
    picked = masked.int().argmax(1, keepdim=True)
    assert (masked.sum(1) == 1).all() and len(picked.unique()) == 5
    assert (spy.text[torch.arange(5) > picked] == PAD).all()
    assert spy.text[torch.arange(5) < picked].equal(text[torch.arange(5) < picked])


@EACH_ATTENTION
def test_padding_changes_nothing(config):
    model, features, cells, text = make(config)
    text[:, 2:], cells[:, ::2] = PAD, MASK
    torch.testing.assert_close(model(cells, text), model(cells, text[:, :2]))
    torch.testing.assert_close(model(cells, text * 0), model(cells, text[:, :0]))
    text[:, 1, :3] = MASK
    torch.testing.assert_close(model(features, text), model(features, text[:, :2]))


@EACH_ATTENTION
def test_the_cache_changes_nothing(config):
    model, features, cells, text = make(config)
    cache = []
    for captions, blanks in [(1, 6), (1, 2), (2, 6), (2, 1), (3, 6)]:
        state = text[:, :captions].clone()
        state[:, -1, :blanks] = MASK
        torch.testing.assert_close(model(features, state, cache), model(features, state))
    assert bool(cache) == (config.attention != "full")
    for prompt in (text, text[:, :0]):
        cache = []
        for blanks in (64, 20):
            state = cells.masked_fill(torch.arange(64) < blanks, MASK)
            torch.testing.assert_close(model(state, prompt, cache), model(state, prompt))


def test_painting_trains_on_none_to_five_captions():
    _, _, cells, text = make()
    counts = set()
    for _ in range(60):
        paint_loss(spy := Spy(), cells, text, CONFIG)
        counts |= set((spy.text != PAD).any(2).sum(1).tolist())
    assert counts == {0, 1, 2, 3, 4, 5}


@EACH_ATTENTION
def test_one_model_overfits_a_tiny_batch_in_both_directions(config, monkeypatch):
    """With everything masked, so that the answer can only come from the other side."""
    monkeypatch.setattr(
        "model.random_mask", lambda tokens, **_: torch.ones_like(tokens, dtype=torch.bool)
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


def test_pca_keeps_the_shape_of_flat_data():
    points = torch.randn(30, 3) @ torch.randn(3, 50)
    ratios = torch.pdist(pca(points, 8)) / torch.pdist(points)
    assert ratios.tolist() == pytest.approx([ratios[0].item()] * len(ratios), rel=1e-3)


WHOLE = replace(CONFIG, history="whole")


@pytest.mark.parametrize("attention", ["one-way", "causal"])
def test_five_captions_at_once_equal_one_at_a_time_after_the_whole_history(attention):
    """So no caption sees its own hidden words, a later caption, or a masked earlier one."""
    model, features, _, text = make(replace(WHOLE, attention=attention))
    text[0, 3:] = PAD  # a photo with three captions
    masked = text.masked_fill(random_mask(text) & (text != PAD), MASK)
    at_once = model.predict_words(features, masked, whole=text)
    _, caption, _ = (masked == MASK).nonzero(as_tuple=True)
    for i in range(5):
        as_decoded = torch.cat([text[:, :i], masked[:, i : i + 1]], dim=1)
        torch.testing.assert_close(at_once[caption == i], model.predict_words(features, as_decoded))


def test_every_word_of_the_whole_history_is_a_negative_weighted_by_its_count(monkeypatch):
    text = torch.tensor([[[7, 7, 8, PAD, PAD, PAD], [9, PAD, PAD, PAD, PAD, PAD]]])
    monkeypatch.setattr("model.random_mask", lambda *_, **__: text != PAD)
    shown = {}

    def uniform(features, masked, whole):
        shown.update(masked=masked, whole=whole)
        return torch.zeros(4, 20)

    loss = caption_losses(uniform, torch.zeros(1, 64, 8), text, WHOLE)[1]
    # Of four predictions, only the last has a history: w_7 = 2 and w_8 = 1.
    assert loss.item() == pytest.approx(-(2 + 1) * math.log(19 / 20) / 4, abs=1e-4)
    assert shown["whole"].equal(text)
    assert (shown["masked"] == MASK).sum() == 4


def test_a_photo_with_one_caption_trains_only_a_first_caption():
    """It is not repeated to make five, which would teach that a history is to be copied."""
    text = torch.randint(3, 20, (50, 5, 6))
    text[::2, 1:] = PAD
    caption_losses(spy := Spy(), torch.zeros(50, 64, 8), text, CONFIG)
    trained = (spy.text == MASK).any(2)
    assert trained.sum(1).tolist() == [1, 5] * 25


def test_training_masks_a_tenth_of_a_caption_at_least():
    text = torch.randint(3, 20, (100, 5, 16))
    caption_losses(spy := Spy(), torch.zeros(100, 64, 8), text, CONFIG)
    assert (spy.text == MASK).sum(2).min() == 2


def test_in_the_papers_attention_an_earlier_caption_sees_a_later_one():
    model, features, _, text = make(replace(CONFIG, attention="full"))
    text[:, 0, :3] = MASK
    changed = text.clone()
    changed[:, 4] = 4
    assert not torch.allclose(model(features, changed), model(features, text), atol=1e-3)


def test_positions_restart_in_each_caption_and_a_segment_tells_captions_apart():
    model, *_ = make()
    x = model._embed_captions(torch.full((1, 2, 6), 5))[0]  # one word, twelve times
    torch.testing.assert_close(x[1] - x[0], (model.segment[1] - model.segment[0]).expand(7, -1))
    torch.testing.assert_close(x[0, 2] - x[0, 1], model.position[2] - model.position[1])


def test_a_masked_cell_and_a_feature_know_their_row_and_column():
    model, *_ = make()
    blank = model.embed_cells(torch.full((1, 64), MASK))[0]
    flat = model.embed_features(torch.ones(1, 64, 8))[0, 1:]
    for x in (blank, flat):
        torch.testing.assert_close(x[8] - x[0], (model.row[1] - model.row[0])[0])
        torch.testing.assert_close(x[1] - x[0], model.column[1] - model.column[0])


def test_label_smoothing_spreads_that_share_of_the_target_over_all_tokens():
    def sure(image, text):
        logits = torch.zeros(int((image == MASK).sum() + (text == MASK).sum()), 20)
        logits[:, 5] = 100
        return logits

    config = replace(CONFIG, smoothing=0.2)
    text = torch.full((1, 1, 6), 5)
    expected = pytest.approx(0.2 * 100 * 19 / 20)
    assert caption_losses(sure, torch.zeros(1, 64, 8), text, config)[0].item() == expected
    assert paint_loss(sure, torch.full((1, 64), 5), text, config).item() == expected


def test_cell_sharing_gives_that_share_of_the_target_to_the_nearest_tokens():
    logits = torch.zeros(1, 4, requires_grad=True)
    codes = torch.tensor([[0.0], [1.0], [-1.0], [5.0]])
    config = replace(CONFIG, cell_sharing=0.4, smoothing=0.2)
    cell = torch.zeros(1, 1, dtype=torch.long)
    _shared_paint_loss(lambda *_: logits, cell, torch.full((1, 1, 6), 5), config, codes).backward()
    target = logits.softmax(1) - logits.grad  # the gradient of cross-entropy is p - target
    assert target[0].tolist() == pytest.approx([0.6, 0.2, 0.2, 0], abs=1e-5)
