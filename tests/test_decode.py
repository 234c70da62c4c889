"""Mask-predict. A scripted model mostly stands in for the Transformer, so answers are known."""

import json
import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from conftest import TINY
from test_model import make

import sample
import scenes
from config import CELLS, MASK, PAD, PRESETS, SEP, UNK
from decode import (
    DRAFTS,
    at_likely_lengths,
    choose,
    fill_caption,
    fill_picture,
    has_surer_rival,
    mask_predict,
    schedule,
    write_in_turn,
)
from noise import Noise
from run_folder import load_run
from start import likely_lengths

WORDS, LENGTH = 12, 8
CONFIG = replace(PRESETS["scenes"], length=LENGTH, caption_steps=4, paint_steps=4)
IS_WORD = torch.arange(WORDS) > UNK
PHOTO = torch.zeros(1, CELLS, 1)
BLANK = [MASK] * LENGTH
M = MASK  # in rows that are written out


class Script:
    """Says `tokens`, with the logit `sureness` at each place, and remembers what it was shown."""

    lengths = torch.tensor([8, 7, 6, 5, 4, 3, 2, 1])
    side = 8

    def __init__(self, tokens, sureness):
        one_hot = F.one_hot(torch.tensor(tokens), WORDS)
        self.logits = one_hot * torch.tensor(sureness, dtype=torch.float)[:, None]
        self.shown = []

    def __call__(self, image, text):
        self.shown.append((image, text))
        target = text[:, -1] if image.is_floating_point() else image
        return self.logits.expand(len(target), -1, -1)[target == MASK]


def padded(*rows):
    """One photo's captions: (1, N, L)."""
    rows = [row + [PAD] * (LENGTH - len(row)) for row in rows]
    return torch.tensor(rows, dtype=torch.long).view(1, -1, LENGTH)


def noise(seed=0, rows=1):
    return Noise(seed, torch.arange(rows))


def fill(model, start=BLANK, history=(), **settings):
    """One caption at one length: its every step, (steps, L), and its score."""
    inputs = (PHOTO, padded(*history), padded(start)[0], IS_WORD, replace(CONFIG, **settings))
    trace, score = fill_caption(model, *inputs, noise())
    return trace[0], score.item()


def write(model, n=1, start=BLANK, given=(), seed=0, **settings):
    """One photo's captions, without their padding."""
    inputs = (PHOTO, padded(*given), padded(*[start] * n), IS_WORD, replace(CONFIG, **settings))
    written = write_in_turn(model, *inputs, noise(seed))[0, :, -1]
    return [caption[caption != PAD].tolist() for caption in written]


def paint(model, start=None, seed=0, **settings):
    """One picture's every step, (steps, 64): by the paper's arg-max, but for `settings`."""
    start = torch.full((1, CELLS), MASK) if start is None else start
    config = replace(CONFIG, **{"paint_temperature": 0.0, "guidance": 0.0} | settings)
    return fill_picture(model, start, padded([3]), config, noise(seed))[0]


def settled(steps):
    return [(tokens != MASK).nonzero().flatten().tolist() for tokens in steps]


# The loop


def test_the_least_confident_tokens_are_masked_again_and_given_ones_never():
    def predict(tokens, progress):
        step = round(3 * progress)
        confidence = torch.tensor([[0.1, -9, 0.3, 0.2]])
        return torch.full_like(tokens, step), confidence, torch.tensor(3 - step)

    steps = mask_predict(predict, torch.tensor([[M, 7, M, M]]), 3)
    assert steps[0].tolist() == [[M, 7, 1, M], [M, 7, 1, 2], [3, 7, 1, 2]]


def test_a_settled_token_is_masked_again_when_later_guesses_are_surer():
    def predict(tokens, progress):
        step = round(3 * progress)
        confidence = torch.tensor([[0.2, 0.1]] if step == 1 else [[0.9, 0.9]])
        return torch.full_like(tokens, step), confidence, torch.tensor(1)

    assert mask_predict(predict, torch.tensor([[M, M]]), 3)[0].tolist() == [[1, M], [M, 2], [3, 2]]


def test_the_schedule_is_linear_in_each_rows_own_blanks_and_leaves_one_for_the_last_step():
    start = torch.tensor([[M] * 8, [5, M, M, M, M, 5, PAD, PAD], [5, M, *[PAD] * 6]])
    again = torch.cat([schedule(start, progress) for progress in (0.25, 0.5, 0.75)], dim=1)
    assert again.tolist() == [[6, 4, 2], [3, 2, 1], [1, 1, 1]]


def test_a_guess_is_the_arg_max_and_its_confidence_is_its_log_probability():
    logits = torch.tensor([[0.1, 0.7, 0.2], [0.3, 0.3, 0.4]]).log() + 5
    guess, confidence = choose(logits, torch.tensor([[M, 9, M]]), 0.0, noise())
    assert guess.tolist() == [[1, 9, 2]]
    assert confidence[0, ::2].exp().tolist() == pytest.approx([0.7, 0.4])


@pytest.mark.parametrize(("temperature", "odds"), [(1.0, [5, 3, 2]), (0.5, [25, 9, 4])])
def test_with_a_temperature_guesses_are_drawn_from_the_softmax(temperature, odds):
    p = torch.tensor([0.5, 0.3, 0.2])
    blanks = torch.full((1, 20_000), MASK)
    (guess,), (confidence,) = choose(p.log().expand(20_000, -1), blanks, temperature, noise())
    shares = guess.bincount() / 20_000
    assert shares.tolist() == pytest.approx([x / sum(odds) for x in odds], abs=0.015)
    torch.testing.assert_close(confidence.exp(), p[guess])


# One caption


def test_each_of_k_passes_settles_a_kth_of_the_words_the_surest_first():
    model = Script([3, 4, 5, 6, 7, 8, 9, 10], [1, 8, 2, 7, 3, 6, 4, 5])
    steps, _ = fill(model, caption_steps=2)
    assert settled(steps) == [[1, 3, 5, 7], list(range(8))]
    assert steps[-1].tolist() == [3, 4, 5, 6, 7, 8, 9, 10]
    assert len(model.shown) == 2

    model = Script(range(3, 11), [2, 8, 3, 7, 1, 6, 4, 5])
    assert settled(fill(model)[0][:2]) == [[1, 3], [1, 3, 5, 7]]


def test_a_blank_waits_for_a_surer_blank_beside_it_and_of_two_equals_the_left_goes_first():
    confidence = torch.tensor([[-1.0, -2, -3, -1, -1, 0, -5]])
    masked = torch.tensor([[True, True, True, True, True, False, True]])
    waits = has_surer_rival(torch.arange(7)[None], confidence, masked)
    assert waits.tolist() == [[False, True, True, False, True, False, False]]


def test_a_blank_waits_for_a_surer_blank_with_the_same_guess_but_not_for_a_settled_word():
    guess = torch.tensor([[5, 9, 5, 9, 6, 9, 9]])
    confidence = torch.tensor([[-2.0, 0, -1, 0, -3, 0, -4]])
    masked = torch.tensor([[True, False, True, False, True, False, True]])
    assert has_surer_rival(guess, confidence, masked).nonzero().tolist() == [[0, 0]]


@pytest.mark.parametrize("k", [2, 3, 8])
def test_no_two_neighbouring_blanks_settle_in_one_pass_until_the_last(k):
    for _ in range(30):
        steps, _ = fill(Script(range(3, 11), torch.randint(1, 6, (8,)).tolist()), caption_steps=k)
        for before, after in pairwise([torch.tensor(BLANK), *steps[:-1]]):
            settles = (before == MASK) & (after != MASK)
            assert not (settles[1:] & settles[:-1]).any()
        assert (steps[0] != MASK).any() and (steps[-1] != MASK).all()


def test_from_the_left_words_settle_in_reading_order_however_sure_they_are():
    model = Script([3] * 8, [1, 2, 3, 4, 5, 6, 7, 8])
    assert settled(fill(model, order="left")[0]) == [list(range(n)) for n in (2, 4, 6, 8)]


def test_a_captions_score_is_the_mean_log_probability_of_the_words_that_it_wrote():
    """Of nine words, one with the logit log 8 has the probability 1/2, and with log 24, 3/4."""
    model = Script([3] * 8, [math.log(8), 0, math.log(24), *[0] * 5])
    assert fill(model, [M, 9, M])[1] == pytest.approx((math.log(1 / 2) + math.log(3 / 4)) / 2)


@pytest.mark.parametrize("order", ["confidence", "left"])
@pytest.mark.parametrize("k", [1, 3, 20])
def test_a_blank_gets_a_word_and_never_a_special_token(order, k):
    model = Script([PAD, SEP, UNK, 3, 3, 3, 3, 3], [30] * 8)
    model.logits[:3, 5] = 1
    assert fill(model, order=order, caption_steps=k)[0][-1].tolist() == [5, 5, 5, 3, 3, 3, 3, 3]


@pytest.mark.parametrize("order", ["confidence", "left"])
def test_a_template_keeps_its_words_and_its_length(order):
    model = Script([3, 4, 5, 6, 7, 8, 9, 10], [9] * 8)
    assert write(model, start=[11, M, UNK, M], order=order) == [[11, 4, UNK, 6]]
    for _, text in model.shown:
        assert (text[:, -1, [0, 2, 4]] == torch.tensor([11, UNK, PAD])).all()


def test_a_template_is_not_cut_to_a_likely_length():
    model = Script([3] * 8, [9] * 7 + [1])  # a draft without the last blank would score best
    assert write(model, start=[4, *[MASK] * 7]) == [[4, *[3] * 7]]


@pytest.mark.parametrize(("diversity", "words"), [(0.0, [3, 4]), (0.6, [7, 4]), (1.1, [7, 8])])
def test_with_diversity_a_word_gives_way_once_its_uses_cost_more_than_its_lead(diversity, words):
    """Words 3 and 4 each lead by 1. The history used 3 twice, and 4 once."""
    model = Script([3, 4] * 4, [9] * 8)
    model.logits[0, 7] = model.logits[1, 8] = 8
    steps, _ = fill(model, [MASK] * 2, history=[[3, 4], [3]], diversity=diversity)
    assert steps[-1, :2].tolist() == words


# Its length


def test_lengths_are_ranked_by_how_many_captions_have_them_and_then_by_nearness():
    captions = [[3] * length for length in [5, 5, 5, 5, 2, 2, 6]]
    assert likely_lengths(captions, 6).tolist() == [5, 2, 6, 4, 3, 1]


def test_a_parents_lengths_give_way_only_to_much_commoner_ones():
    captions = [[3] * length for length in [2] * 7 + [6] * 4 + [4] * 3]
    assert likely_lengths(captions, 6).tolist()[:3] == [2, 6, 4]
    assert likely_lengths(captions, 6, known=[4, 5]).tolist()[:3] == [2, 4, 6]


def test_if_every_caption_is_cut_the_longest_lengths_are_the_likeliest():
    assert likely_lengths([[3] * 9, [3] * 10], 4).tolist() == [4, 3, 2, 1]


@pytest.mark.parametrize(
    ("caption", "length", "words"),
    [
        ("one red circle", 4, 3),
        (" ".join(["a red circle and"] * 5), 24, 20),
        ("一只小狗在草地上跑", 16, 9),
    ],
    ids=["length 4", "length 24", "Chinese"],
)
def test_a_run_writes_captions_about_as_long_as_its_own(cli, no_report, caption, length, words):
    with open("captions.jsonl", "w") as file:
        for number in range(6):
            scenes.draw(number).save(f"{number}.png")
            print(json.dumps({"image": f"{number}.png", "captions": [caption]}), file=file)
    flags = ["--task", "i2t", "--steps", 1, "--length", length, "--out", "run"]
    cli("train", *TINY, "--data", "captions.jsonl", *flags)
    run = load_run("run", "cpu")
    assert run.transformer.lengths[0] == words
    (written,) = sample.caption(run, scenes.draw(0), n=1)
    assert abs(len(run.vocabulary.split(written)) - words) <= DRAFTS // 2


def test_drafts_have_the_likeliest_lengths_and_among_them_one_that_the_photo_has_not_had():
    lengths = torch.tensor([5, 6, 4, 7, 3, 8, 2, 1])
    *likeliest, third, fourth = lengths[: DRAFTS + 1].tolist()
    had_some = padded([3] * likeliest[0], [3] * likeliest[0], [3] * third)
    had_all = padded(*[[3] * n for n in [*likeliest, third]])
    written = torch.cat([had_some, had_all])  # two photos
    drafts = at_likely_lengths(torch.tensor([BLANK, BLANK]), lengths, written)
    for photo, fresh in zip(drafts, [third, fourth], strict=True):
        assert photo.equal(padded(*[[MASK] * n for n in [*likeliest, fresh]])[0])


def test_the_draft_with_the_best_mean_is_kept_and_not_the_one_with_the_best_sum():
    model = Script([3] * 8, [2, 2, 2, 2, 2, 2, 2.5, 1])  # only the seventh word raises the mean
    assert write(model) == [[3] * 7]


# Several captions


def test_a_draft_that_repeats_a_caption_is_not_kept():
    model = Script([3] * 8, [2, 2, 2, 2, 2, 2, 2.5, 1])
    assert write(model, given=[[3] * 7]) == [[3] * 6]
    assert write(model, given=[[4] * 7]) == [[3] * 7]


@pytest.mark.parametrize("n", [5, LENGTH])
def test_n_captions_differ_even_if_the_model_ignores_the_history(n):
    written = write(Script([3] * 8, [1, 2, 3, 4, 5, 6, 7, 8]), n)
    assert len(set(map(tuple, written))) == n


def test_a_caption_sees_the_given_and_earlier_captions_whole_and_past_five_the_latest_four():
    model = Script([3] * 8, [1] * 8)
    given = [[4, 5], [6]]
    captions = given + write(model, n=5, given=given, caption_steps=1, caption_temperature=1.0)
    assert len(model.shown) == 5
    for earlier, (_, text) in enumerate(model.shown, len(given)):
        assert text[:, :-1].equal(padded(*captions[:earlier][-4:]).expand(DRAFTS, -1, -1))


def test_the_seed_chooses_sampled_captions_and_the_arg_max_needs_none():
    def captions(seed, temperature):
        return write(Script([3] * 8, [1] * 8), seed=seed, caption_temperature=temperature)

    assert captions(0, 1.0) == captions(0, 1.0) != captions(1, 1.0)
    assert captions(0, 0.0) == captions(1, 0.0)


# A picture


def test_cells_settle_the_surest_first_and_few_at_first():
    cells = [place % WORDS for place in range(CELLS)]
    model = Script(cells, [1 + place / 16 for place in range(CELLS)])
    steps = paint(model)
    assert settled(steps) == [list(range(first, CELLS)) for first in (60, 48, 28, 0)]  # 64 (1 - t²)
    assert steps[-1].tolist() == cells
    assert len(model.shown) == 4


def test_repainting_changes_only_the_masked_cells():
    start = torch.tensor([[M] * 8 + [7] * 56])
    steps = paint(Script([3] * CELLS, [30] * CELLS), start, paint_temperature=1.0)
    assert (steps == MASK).sum(1).tolist() == [7, 6, 3, 0]
    assert (steps[:, 8:] == 7).all() and (steps[-1, :8] == 3).all()


@pytest.mark.parametrize(("guidance", "token"), [(0.0, 3), (0.4, 3), (0.6, 4)])
def test_guidance_favours_what_the_prompt_adds(guidance, token):
    """Token 3 has the logit 3 with or without the prompt. Token 4 has 2 + guidance * (2 - 0)."""
    prompted, unprompted = Script([3] * CELLS, [3] * CELLS), Script([3] * CELLS, [3] * CELLS)
    prompted.logits[:, 4] = 2

    def model(cells, text):
        return (prompted if (text != PAD).any() else unprompted)(cells, text)

    assert (paint(model, guidance=guidance)[-1] == token).all()
    assert len(unprompted.shown) == (4 if guidance else 0)


def test_cells_are_drawn_from_the_softmax_at_the_temperature():
    model = Script([3] * CELLS, [math.log(11) / 2] * CELLS)  # at 0.5, as likely as the other 11
    grids = [paint(model, seed=seed, paint_temperature=0.5, paint_steps=1) for seed in range(50)]
    assert (torch.cat(grids) == 3).float().mean() == pytest.approx(0.5, abs=0.03)


def test_the_seed_chooses_which_sampled_cells_settle_first_and_the_arg_max_needs_none():
    def first(seed, temperature):
        model = Script([3] * CELLS, [30] * CELLS)
        return settled(paint(model, seed=seed, paint_temperature=temperature))[0]

    assert first(0, 1.0) == first(0, 1.0) != first(1, 1.0)
    assert first(0, 0.0) == first(1, 0.0)


# With the real Transformer


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_photos_captions_do_not_depend_on_the_batch(temperature):
    model, features, _, text = make()
    config = replace(model.config, caption_temperature=temperature)
    given = text[:, :1]
    given[1, 0, 2:] = PAD
    starts = torch.full_like(text, MASK)
    is_word = torch.arange(len(model.words)) > UNK

    def captions(rows):
        inputs = (features[rows], given[rows], starts[rows], is_word, config)
        return write_in_turn(model, *inputs, Noise(0, torch.tensor(rows)))

    together = captions([0, 1, 2])
    assert not together[0].equal(together[1])
    assert together.equal(torch.cat([captions([row]) for row in range(3)]))


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_prompts_picture_does_not_depend_on_the_batch(temperature):
    model, _, start, text = make()
    config = replace(model.config, paint_temperature=temperature)
    text[1, 1:] = PAD
    start[:2] = start[2, :20] = MASK  # two whole pictures, and part of a third

    def pictures(rows):
        return fill_picture(model, start[rows], text[rows], config, Noise(0, torch.tensor(rows)))

    together = pictures([0, 1, 2])
    assert not together[0].equal(together[1])
    assert together.equal(torch.cat([pictures([row]) for row in range(3)]))
