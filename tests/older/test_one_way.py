"""Causal attention and the cache are short cuts: each must give what the long way gives."""

import math
from dataclasses import replace

import pytest
import torch
from test_transformer import CONFIG, make

from config import MASK, PAD, SEP, UNK, Config
from noise import Noise
from older import decoding
from older.losses import next_word_losses
from older.one_way import KVCache, predict_next_words
from older.training import tasks_in_turn

CAUSAL = replace(CONFIG, attention="causal")


def test_next_words_equal_masking_each_word_and_all_after_it_in_turn():
    """So no word sees itself or a later one, and training meets just what decoding will."""
    model, features, _, text = make(CAUSAL)
    features = features[:1]
    text = text[:1, :3]
    text[0, 1, 2:] = PAD
    text[0, 2] = PAD  # a photo with two captions
    in_turn = []
    for caption, places in [(0, 6), (1, 3)]:  # the second has two words and an end
        for place in range(places):
            masked = text[:, : caption + 1].clone()
            masked[0, caption, place:] = MASK
            in_turn.append(model.predict_words(features, masked)[0])
    torch.testing.assert_close(predict_next_words(model, features, text), torch.stack(in_turn))


def test_a_blank_in_a_gap_sees_the_words_after_it():
    model, features, _, text = make(CAUSAL)
    text = text[:, :1]
    text[:, 0, 1] = MASK
    changed = text.clone()
    changed[:, 0, 4] = UNK
    assert not torch.allclose(model(features, changed), model(features, text), atol=1e-3)


def test_next_words_are_pushed_from_the_history_and_from_their_own_uncommon_words():
    common, rare, other = 3, 15, 16
    text = torch.tensor([[[common, rare, PAD, PAD], [other, PAD, PAD, PAD]]])
    losses = next_word_losses(lambda *_: torch.zeros(5, 20), torch.zeros(1, 64, 8), text, CAUSAL)
    # common: none. rare: none, as common is its own. The end: rare. other: 2. The end: all 3.
    assert [loss.item() for loss in losses] == pytest.approx(
        [math.log(20), -(0 + 0 + 1 + 2 + 3) * math.log(19 / 20) / 5], abs=1e-4
    )


@pytest.mark.parametrize("attention", ["one-way", "causal"])
@pytest.mark.parametrize(("order", "steps"), [("left", 6), ("left", 3), ("confidence", 4)])
def test_the_cache_gives_the_models_logits_at_every_pass_of_decoding(attention, order, steps):
    config = replace(CONFIG, attention=attention, order=order, caption_steps=steps)
    model, features, _, text = make(replace(config, caption_temperature=1.0))
    cache = KVCache(model)
    passes = []

    def both(features, text):
        logits = cache.predict_words(features, text)
        torch.testing.assert_close(logits, model.predict_words(features, text))
        passes.append(len(logits))
        return logits

    starts = torch.full((3, 7, 6), MASK)  # past five captions, the oldest leaves the history
    starts[:, 2, 3:] = text[:, 1, 3:]  # one has a gap
    barred = torch.isin(torch.arange(20), torch.tensor([SEP, UNK]))
    noise = Noise(0, torch.arange(3))
    decoding.write_in_turn(both, features, text[:, :1], starts, barred, model.config, noise)
    assert len(passes) > 2 * 7


@pytest.mark.parametrize("attention", ["one-way", "causal"])
def test_the_cache_follows_when_some_of_the_photos_are_captioned_again(attention):
    model, features, _, text = make(replace(CONFIG, attention=attention))
    text = text[:, :2]
    cache = KVCache(model)
    for rows, settled in [([0, 1, 2], 4), ([0, 1, 2], 0), ([0, 2], 0), ([0, 2], 1), ([0, 1, 2], 2)]:
        state = text[rows]
        state[:, -1, settled:] = MASK
        torch.testing.assert_close(
            cache.predict_words(features[rows], state), model.predict_words(features[rows], state)
        )


def test_from_the_left_a_causal_pass_runs_one_token():
    config = replace(CAUSAL, order="left", caption_steps=6)
    model, features, _, text = make(config)
    tokens = []
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0].shape[1]))
    barred = torch.arange(20) <= UNK  # so that no caption ends early
    starts = torch.full((3, 1, 6), MASK)
    inputs = (features, text[:, :0], starts, barred, config, Noise(0, torch.arange(3)))
    decoding.write_in_turn(KVCache(model).predict_words, *inputs)
    assert tokens == [1 + 64 + 1, 1, 1, 1, 1, 1]


def test_the_papers_tasks_alternate_and_causal_attention_keeps_a_third_of_its_masked_steps():
    assert tasks_in_turn(Config(attention="full", paint_every=2)) == ["i2t", "t2i"]
    tasks = tasks_in_turn(Config(attention="causal", paint_every=2))
    assert tasks[1::2] == ["t2i"] * 3
    assert sorted(tasks[::2]) == ["i2t", "next words", "next words"]
