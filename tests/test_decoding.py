"""sample.py's functions: mask-predict in both directions, the heuristics, `caption` and `paint`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import tuned
from PIL import Image

import sample
from config import CELLS, MASK, PAD, SEP, UNK, Config
from data import Vocabulary, pad
from run_folder import Run
from sample import InputError, Noise, caption, caption_all, load_run, mask_predict, paint
from support.flags import with_settings

CPU = torch.device("cpu")
M = MASK  # in rows that are written out
VOCABULARY = Vocabulary("abcdefghi")  # "a" has the id 3
ARG_MAX = Config(caption_steps=4, paint_steps=4, history_ratio=1.0, guidance=0.0)
ARG_MAX = replace(ARG_MAX, caption_temperature=0.0, paint_temperature=0.0)


class Script:
    """Stands in for the Transformer. It says `tokens`, with the logit `sureness` at each place."""

    def __init__(self, tokens, sureness, lengths=(8,)):
        self.logits = F.one_hot(torch.tensor(tokens), 12) * torch.tensor(sureness)[:, None].float()
        self.unprompted = self.logits.clone()
        self.lengths = torch.tensor(lengths)
        self.counts = torch.ones(12)  # every word is common

    def embed_features(self, features):
        return features

    def predict_words(self, photo, text):
        self.shown.append(text[0].tolist())
        return self.logits[(text[:, -1] == MASK).nonzero()[:, 1]]

    def predict_cells(self, cells, text):
        self.shown.append(cells.tolist())
        return (self.logits if text.numel() else self.unprompted)[cells[0] == MASK]

    def run(self, settings):
        """--plain starts from the defaults, which have every heuristic on."""
        self.shown = []
        config = with_settings(Config() if "plain" in settings else ARG_MAX, settings)
        return Run(Path(), config, CPU, VOCABULARY, self.counts, None, self, None)

    def write(self, n=1, given=(), seed=0, **settings):
        return caption_all(self.run(settings), torch.zeros(1, CELLS, 8), n, given, seed)[0]

    def paint(self, start=(M,) * CELLS, seed=0, **settings):
        inputs = (pad([[3]], 8)[None], torch.tensor([start]), Noise(seed, [0], CPU))
        return sample.paint_cells(self.run(settings), *inputs)[0].tolist()

    def unmasked(self):
        """The places that each pass was shown filled."""
        return [[i for i, token in enumerate(rows[-1]) if token != M] for rows in self.shown]


@pytest.mark.parametrize(
    ("start", "confidences", "expected"),  # a guess is its step's number
    [
        ([M, 7, M, M], [[0.1, -9, 0.3, 0.2]] * 3, [3, 7, 1, 2]),
        ([M, M], [[0.2, 0.1], [0.9, 0.9], [0.9, 0.9]], [3, 2]),
        ([7, 8], [[0.2, 0.1]] * 3, [7, 8]),
    ],
    ids=["but never a given one", "even one of an earlier step", "nor any where all are given"],
)
def test_the_least_confident_tokens_are_masked_again(start, confidences, expected):
    def predict(tokens, step):
        return torch.full_like(tokens, step), torch.tensor([confidences[step - 1]])

    assert mask_predict(predict, torch.tensor([start]), 3, sample.linear)[0].tolist() == [expected]


def test_after_t_of_k_steps_a_row_of_n_masks_has_n_times_k_less_t_over_k_and_at_least_one():
    def predict(tokens, step):
        left.append((tokens == MASK).sum(1).tolist())
        return torch.full_like(tokens, 3), torch.rand(tokens.shape)

    for k in range(1, 21):
        left = []
        mask_predict(predict, pad([[M] * n for n in range(1, 65)], 64), k, sample.linear)
        assert left == [[max(1, n * (k - t) // k) for n in range(1, 65)] for t in range(k)], k


@pytest.mark.parametrize(("temperature", "odds"), [(0, [1]), (1, [5, 3, 2]), (0.5, [25, 9, 4])])
def test_a_guess_is_drawn_from_the_softmax_and_its_confidence_is_its_log_p(temperature, odds):
    p, tokens = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([[9] + [M] * 20_000])
    logits = (p.log() + 5).expand(20_000, -1)
    (guess,), (confidence,) = sample.choose(logits, tokens, temperature, Noise(0, [0], CPU))
    frequencies = (guess[1:].bincount() / 20_000).tolist()
    assert guess[0] == 9 and frequencies == pytest.approx(np.divide(odds, sum(odds)), abs=0.015)
    torch.testing.assert_close(confidence[1:].exp(), p[guess[1:]])


def test_each_of_k_passes_unmasks_a_kth_of_the_words_the_surest_first():
    """The surest are neighbours, and one rare word: by default they would wait, or give way."""
    model = Script([3] * 8, [1, 1.5, 3.5, 3.9, 3, 2.5, 2, 0.5])
    model.counts[4] = 1e6
    assert model.write(plain=True, caption_steps=4) == ["a a a a a a a a"]
    assert model.unmasked() == [[], [2, 3], [2, 3, 4, 5], [1, 2, 3, 4, 5, 6]]
    assert model.write(plain=False, caption_steps=4) != ["a a a a a a a a"]
    assert model.unmasked()[1] == [3]


@pytest.mark.parametrize(("plain", "masks"), [(True, [64, 48, 32, 16]), (False, [64, 60, 48, 28])])
def test_the_paper_unmasks_a_kth_of_the_cells_the_surest_first_and_we_start_slowly(plain, masks):
    cells = [place % 12 for place in range(CELLS)]
    model = Script(cells, [1 + place / 16 for place in range(CELLS)])
    assert model.paint(**{"plain": True, "paint_steps": 4} if plain else {}) == cells
    assert model.unmasked() == [list(range(n, CELLS)) for n in masks]  # 64 (1 - t), 64 (1 - t²)


def test_until_the_last_step_a_mask_waits_for_a_surer_one_beside_it_or_with_its_guess():
    guess = torch.tensor([[0, 1, 2, 3, 4, 5, 6], [5, 9, 5, 9, 6, 9, 9]])
    confidence = -torch.tensor([[1.0, 2, 3, 1, 1, 0, 5], [2, 0, 1, 0, 3, 0, 4]])  # 0 is no mask
    predict = sample.remask_conflicts(lambda *_: (guess, confidence), steps=2)
    first, last = (predict(guess.masked_fill(confidence < 0, M), step)[0] for step in (1, 2))
    assert first.tolist() == [[0, M, M, 3, M, 5, 6], [M, 9, 5, 9, 6, 9, 9]] and last.equal(guess)


def test_a_mask_gets_a_word_and_never_a_special_token():
    model = Script([PAD, SEP, UNK, 3], [30] * 4, lengths=[4])
    model.logits[:3, 5] = 1
    assert model.write() == model.write(plain=True) == ["c c c a"]


def test_masks_are_filled_and_the_users_words_stay_as_typed():
    model = Script(range(3, 11), [9] * 8)
    given = ["I [MASK] Zebra, [MASK]!", "e f", "[MASK] i"]
    assert model.write(given=given) == ["I b Zebra, d!", "a i"]
    assert model.shown[0] == [[7, 8, PAD, PAD], [11, M, UNK, M]]


@pytest.mark.parametrize(("plain", "lengths"), [(False, [7, 6, 8, 5, 4]), (True, [7] * 5)])
def test_the_best_mean_log_p_wins_unless_it_is_a_repeat_which_the_paper_allows(plain, lengths):
    """Only the seventh word raises the mean. By the sum, the shortest would win."""
    model = Script([3] * 8, [2, 2, 2, 2, 2, 2, 2.5, 1], lengths=[8, 7, 6, 5, 4])
    write = partial(model.write, plain=plain, caption_temperature=0.0)
    assert [len(text.split()) for text in write(5)] == lengths
    assert len(write(given=["a " * 7])[0].split()) == lengths[1]


def test_a_caption_sees_the_given_and_earlier_captions_whole_and_past_five_the_latest_four():
    model = Script([3] * 8, [1] * 8)
    captions = ["b c", "d", *model.write(5, ["b c", "d"], caption_steps=1, caption_temperature=1.0)]
    histories = [list(map(VOCABULARY.decode, rows[:-1])) for rows in model.shown]
    assert histories == [captions[:earlier][-4:] for earlier in range(2, 7)]


def test_only_the_early_passes_see_the_history_and_only_they_are_sampled():
    model = Script([3] * 8, [1] * 8)
    first, second = model.write(2, history_ratio=0.25, caption_temperature=100.0)
    assert [len(rows) for rows in model.shown] == [1, 1, 1, 1, 2, 1, 1, 1]
    sampled = {place for place, word in enumerate(second.split()) if word != "a"}
    assert first == "a a a a a a a a" and set() < sampled <= set(model.unmasked()[5])
    model.write(2, plain=True, caption_steps=4)
    assert [len(rows) for rows in model.shown] == [1, 1, 1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize(("sureness", "count", "uses"), [(2, 1, 1), (9, 1, 8), (2, 1000, 8)])
def test_an_uncommon_word_comes_twice_only_if_the_model_is_sure(sureness, count, uses):
    model = Script([3] * 8, [sureness] * 8)
    model.counts[3], model.counts[4:] = count, 1000
    assert model.write(history_ratio=0.25)[0].count("a") == uses


def test_repainting_changes_only_the_masked_cells():
    model = Script([3] * CELLS, [30] * CELLS)
    assert model.paint([M] * 8 + [7] * 56, paint_temperature=1.0) == [3] * 8 + [7] * 56
    assert [CELLS - len(places) for places in model.unmasked()] == [8, 7, 6, 3]


@pytest.mark.parametrize(("guidance", "token", "passes"), [(0.0, 3, 4), (0.4, 3, 8), (0.6, 4, 8)])
def test_guidance_favours_what_the_prompt_adds(guidance, token, passes):
    """Token 3 has the logit 3 with or without the prompt. Token 4 has 2 + guidance * (2 - 0)."""
    model = Script([3] * CELLS, [3] * CELLS)
    model.logits[:, 4] = 2
    assert model.paint(guidance=guidance) == [token] * CELLS and len(model.shown) == passes


@pytest.mark.parametrize("plain", [False, True])
def test_the_seed_chooses_words_and_the_order_of_cells_but_not_in_the_paper(plain):
    writer, painter = Script([3] * 8, [1] * 8), Script([3] * CELLS, [30] * CELLS)
    words, orders = [], []
    for seed in (0, 0, 1):
        words.append(writer.write(2, seed=seed, plain=plain))
        painter.paint(seed=seed, plain=plain)
        orders.append(painter.unmasked())
    for first, again, other in (words, orders):
        assert first == again and (first == other) == plain


@pytest.fixture
def run(tiny_run, quick_resnets):
    run = load_run(tiny_run, "cpu")
    for weight in run.transformer.parameters():
        torch.nn.init.normal_(weight, std=0.5)  # so little training gives every input one result
    return tuned(run, caption_temperature=1.0, paint_temperature=1.0, history_ratio=0.5)


def test_no_caption_or_painting_depends_on_what_else_is_in_the_batch(run):
    features = torch.randn(3, CELLS, run.config.feature_size)
    together = caption_all(run, features)
    assert together == [caption_all(run, photo[None])[0] for photo in features]
    prompts = [["a red circle"], ["a blue square in the top left"] * 5, ["a red circle"]]
    pictures = sample.paint_all(run, prompts, Noise(0, "abc", CPU))
    alone = [sample.paint_all(run, [prompts[i]], Noise(0, "abc"[i], CPU))[0] for i in range(3)]
    assert np.abs(np.array(pictures, int) - np.array(alone)).max() <= 1  # a level's rounding
    assert together[0] != together[1] and pictures[0] != pictures[2]


def test_a_photo_is_a_path_or_an_image_and_a_seed_is_one_noise_whatever_its_type(run, photo):
    assert caption(run, photo) == caption(run, str(photo)) == caption(run, Image.open(photo))
    assert caption(run, photo, given="a red circle") == caption(run, photo, given=["a red circle"])
    for call in (partial(caption, run, photo), partial(paint, run, "a red circle")):
        assert call(seed=np.int64(1)) == call(seed=1) != call(seed=0)
    run.transformer.predict_cell.weight.data.zero_()  # so that noise alone chooses the cells
    assert paint(run, "a red circle") == paint(run, ["a blue zebra", "a square"])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda run: caption(run, "photo.png", 0), "at least one caption"),
        (lambda run: caption(run, np.zeros((8, 8, 3))), "not ndarray"),
        (lambda run: caption(run, "gone.png"), "gone.png: "),
        (lambda run: caption(run, "photo.png", given="a " * 99 + "[MASK]"), "beyond"),
        (lambda run: caption(tuned(run, task="t2i"), "photo.png"), "cannot caption"),
        (lambda run: paint(tuned(run, task="i2t"), "a circle"), "cannot paint"),
        (lambda run: paint(run, []), "one to 5 captions"),
        (lambda run: paint(run, ["a circle", None]), "has no words"),
        (lambda run: paint(run, ["красный круг", "ein Kreis"]), "knows no word"),
    ],
)
def test_a_bad_call_raises_an_input_error(run, photo, call, cause):
    with pytest.raises(InputError, match=cause):
        call(run)
