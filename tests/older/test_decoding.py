"""The decoding of formats 1 and 2. A scripted model stands in, so that answers are known."""

from dataclasses import replace

import pytest
import torch

from config import MASK, PAD, SEP, UNK, Config
from noise import Noise
from older import decoding

WORDS = 12
CONFIG = Config(length=8, caption_steps=4)
BARRED = torch.isin(torch.arange(WORDS), torch.tensor([SEP, UNK]))


class Script:
    """Says `tokens`, with the logit `sureness` at each place, and remembers what it was shown."""

    def __init__(self, tokens, sureness):
        one_hot = torch.nn.functional.one_hot(torch.tensor(tokens), WORDS)
        self.logits = one_hot * torch.tensor(sureness, dtype=torch.float)[:, None]
        self.shown = []

    def __call__(self, image, text):
        self.shown.append((image, text))
        target = text[:, -1] if image.is_floating_point() else image
        return self.logits.expand(len(target), -1, -1)[target == MASK]


def write(model, n=1, start=(MASK,) * 8, seed=0, **settings):
    """Every step of one photo's captions, (n, steps, L)."""
    starts = torch.tensor(start).expand(1, n, -1)
    features = torch.zeros(1, 64, 1)
    noise = Noise(seed, torch.zeros(1))
    config = replace(CONFIG, **settings)
    return decoding.write_in_turn(model, features, starts[:, :0], starts, BARRED, config, noise)[0]


def settled(steps):
    return [(tokens != MASK).nonzero().flatten().tolist() for tokens in steps]


def test_each_of_k_steps_settles_a_kth_of_the_words_the_surest_first():
    model = Script([3, 4, 5, 6, 7, 8, 9, 10], [1, 8, 2, 7, 3, 6, 4, 5])
    steps = write(model)[0]
    assert settled(steps) == [[1, 3], [1, 3, 5, 7], [1, 3, 4, 5, 6, 7], list(range(8))]
    assert steps[-1].tolist() == [3, 4, 5, 6, 7, 8, 9, 10]
    assert len(model.shown) == 4


def test_padding_is_settled_last_however_sure_it_is():
    model = Script([3, 4, 5, 6, PAD, PAD, PAD, PAD], [1, 2, 3, 4, 9, 9, 9, 9])
    assert settled(write(model)[0]) == [[3], [2, 3], [1, 2, 3], list(range(8))]


def test_from_the_left_words_settle_in_reading_order_and_padding_ends_the_caption():
    model = Script([3, 4, 5, PAD, 7, 8, 9, 10], [1, 2, 3, 4, 5, 6, 7, 8])
    steps = write(model, order="left", caption_steps=8)[0]
    assert settled(steps[:3]) == [[0], [0, 1], [0, 1, 2]]
    assert steps[-1].tolist() == [3, 4, 5, PAD, PAD, PAD, PAD, PAD]
    assert len(model.shown) == 4  # no pass is spent after the end


@pytest.mark.parametrize("order", ["confidence", "left"])
@pytest.mark.parametrize("k", [1, 3, 20])
def test_a_caption_has_a_word_and_no_mask_or_special_token(order, k):
    model = Script([PAD, SEP, UNK, 3, 3, 3, 3, 3], [9] * 8)
    words = write(model, order=order, caption_steps=k)[0, -1]
    assert words[0] != PAD
    assert not torch.isin(words, torch.tensor([MASK, SEP, UNK])).any()


@pytest.mark.parametrize("order", ["confidence", "left"])
def test_given_words_stay_and_a_blank_between_them_gets_a_word(order):
    model = Script([3, PAD, 3, 3, 3, 3, 3, 3], [9] * 8)
    model.logits[1, 5] = 1
    start = [9, MASK, 10, MASK, PAD, PAD, PAD, PAD]
    assert write(model, start=start, order=order)[0, -1].tolist() == [9, 5, 10, 3, *[PAD] * 4]


def test_a_caption_sees_the_captions_before_it_whole_and_past_five_the_latest_four():
    model = Script([3] * 8, [1] * 8)
    captions = write(model, n=7, caption_steps=1, caption_temperature=1.0)[:, -1]
    assert len(captions.unique(dim=0)) == 7
    for index, (_, text) in enumerate(model.shown):
        assert text[0, :-1].equal(captions[max(0, index - 4) : index])


def test_the_seed_chooses_sampled_captions_and_the_arg_max_needs_none():
    def captions(seed, temperature):
        return write(Script([3] * 8, [1] * 8), seed=seed, caption_temperature=temperature).tolist()

    assert captions(0, 1.0) == captions(0, 1.0) != captions(1, 1.0)
    assert captions(0, 0.0) == captions(1, 0.0)


def test_each_of_k_steps_settles_a_kth_of_the_cells_the_surest_first():
    cells = [place % WORDS for place in range(64)]
    model = Script(cells, [1 + place / 16 for place in range(64)])
    steps = decoding.fill_picture(model, torch.full((1, 64), MASK), torch.zeros(1, 1, 8), 4)[0]
    assert settled(steps) == [list(range(first, 64)) for first in (48, 32, 16, 0)]
    assert steps[-1].tolist() == cells
    assert len(model.shown) == 4


def test_repainting_changes_only_the_masked_cells():
    start = torch.full((1, 64), 7)
    start[0, :8] = MASK
    steps = decoding.fill_picture(Script([3] * 64, [9] * 64), start, torch.zeros(1, 1, 8), 4)[0]
    assert (steps == MASK).sum(1).tolist() == [6, 4, 2, 0]
    assert steps[-1].tolist() == [3] * 8 + [7] * 56
