"""The decoding aids of formats 1 and 2. The releases' own tests cover the table of phrases."""

import math
from dataclasses import replace

import pytest
import torch
from test_decoding import BARRED, WORDS, Script

from config import MASK, PAD, Config
from config import PLAIN as NO_AIDS
from noise import Noise
from older import aids

PLAIN = Config(length=4, caption_steps=4, paint_steps=4, **NO_AIDS)
TABLE = aids.Phrases(aids.count_triples([[3, 3, 3, 4]] * 1000), WORDS)  # 3 and 4 are common


def write(model, n, **settings):
    starts = torch.full((1, n, 4), MASK)
    inputs = (torch.zeros(1, 64, 1), starts[:, :0], starts, BARRED, replace(PLAIN, **settings))
    return aids.write_in_turn(model, *inputs, Noise(0, torch.zeros(1)), TABLE)[0, :, -1]


def paint(prompted, unprompted, seed=0, **settings):
    start = torch.full((1, 64), MASK)
    noise = Noise(seed, torch.zeros(1))
    config = replace(PLAIN, **settings)
    return aids.paint(prompted, unprompted, start, torch.ones(1, 1, 4), config, noise)[0]


def test_a_word_gives_way_once_its_uses_cost_more_than_its_lead():
    model = Script([3, 4, 5, 6], [9, 9, 9, 9])
    model.logits[0, 7] = 8.5
    model.logits[1, 8] = 7.5
    assert write(model, 3, diversity=1.0).tolist() == [[3, 4, 5, 6], [7, 4, 5, 6], [3, 8, 5, 6]]


def test_from_the_left_a_caption_repeats_a_common_word_and_not_an_uncommon_one():
    model = Script([3, 5, 3, 5], [9, 9, 9, 9])
    model.logits[2:, 6] = 8
    assert write(model, 1, order="left").tolist() == [[3, 5, 3, 5]]
    assert write(model, 1, order="left", diversity=0.1).tolist() == [[3, 5, 3, 6]]


def test_a_repeated_caption_is_written_again():
    assert len(write(Script([3, 4, 5, 6], [2] * 4), 5, diversity=1e-3).unique(dim=0)) == 5


def test_grounding_speaks_for_rare_words_that_the_photo_suggests_and_against_the_rest():
    common, rare, absent = 3, 5, 6
    model = Script([common, common, rare, PAD], [20] * 4)
    bonus = aids.photo_words(model, torch.zeros(1, 64, 1), 4, TABLE)[0]
    assert bonus[absent] < bonus[common] == 0 < bonus[rare]


def test_grounding_brings_a_suggested_word_in_once_where_it_fits_best():
    model = Script([3, 3, 3, 4], [9] * 4)
    model.logits[1:3, 5] = torch.tensor([8.0, 8.5])
    assert write(model, 1).tolist() == [[3, 3, 3, 4]]
    assert write(model, 1, grounding=1.0, caption_steps=1).tolist() == [[3, 3, 5, 4]]


@pytest.mark.parametrize(("guidance", "token"), [(0.0, 3), (0.4, 3), (0.6, 4)])
def test_guidance_favours_what_the_prompt_adds(guidance, token):
    """Token 3 has the logit 3 with or without the prompt. Token 4 has 2 + guidance * (2 - 0)."""
    prompted = Script([3] * 64, [3] * 64)
    prompted.logits[:, 4] = 2
    unprompted = Script([3] * 64, [3] * 64)
    assert (paint(prompted, unprompted, guidance=guidance)[-1] == token).all()
    assert [text.shape[1] for _, text in unprompted.shown] == [0] * 4 * bool(guidance)


@pytest.mark.parametrize(("composition", "middle"), [(0.0, 3), (0.4, 3), (0.7, 4)])
def test_composition_favours_a_token_where_it_is_likelier_than_elsewhere(composition, middle):
    """Token 3 leads token 4 by 3, but in one cell by 1, which is 2 * 63 / 64 less than usual."""
    model = Script([3] * 64, [3] * 64)
    model.logits[27, 4] = 2
    cells = paint(model, None, composition=composition)[-1]
    assert cells.tolist() == [3] * 27 + [middle] + [3] * 36


def test_sampled_cells_settle_on_the_cosine_schedule():
    steps = paint(Script([3] * 64, [1] * 64), None, paint_temperature=1.0)
    assert (steps == MASK).sum(1).tolist() == [59, 45, 24, 0]  # 64 cos(22.5, 45, 67.5 degrees)


def test_cells_are_drawn_from_the_softmax_at_the_temperature():
    model = Script([3] * 64, [math.log(11) / 2] * 64)  # at 0.5, as likely as the other 11 together
    grids = [paint(model, None, seed, paint_temperature=0.5, paint_steps=1) for seed in range(50)]
    assert (torch.cat(grids) == 3).float().mean() == pytest.approx(0.5, abs=0.03)
