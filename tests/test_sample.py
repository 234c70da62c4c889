"""sample.py: mask-predict in both directions, the Python calls, the command and what it writes."""

import json
import math
import os
import shutil
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

from config import CELLS, MASK, PAD, PRESETS, SEP, UNK

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import TINY, tuned
from PIL import Image

from data import Vocabulary, pad
from extras import scenes
from extras.confidence import confidence_of
from run_folder import Run, write_config
from sample import (
    InputError,
    caption,
    choose,
    has_surer_rival,
    length_candidates,
    load_run,
    mask_predict,
    paint,
    paint_pictures,
    schedule,
    write_captions,
)
from support.noise import Noise
from support.photos import open_photo, to_pixels

M = MASK  # in rows that are written out
VOCABULARY = Vocabulary("abcdefghi")  # "a" has the id 3
CONFIG = replace(PRESETS["scenes"], length=8, caption_steps=4, paint_steps=4)
PAINT = ["--text", "a red circle"]
EDIT = ["--box", 0, 0, 1, 1, *PAINT, "--edit"]


class Script:
    """Stands in for the Transformer, so that answers are known.

    It says `tokens`, with the logit `sureness` at each place, and keeps the text that it is shown.
    """

    lengths = torch.tensor([8, 7, 6, 5, 4, 3, 2, 1])
    side = 8
    standardise = SimpleNamespace(mean=torch.ones(CELLS, 1))
    counts = torch.ones(len(VOCABULARY.tokens))  # every word is common

    def __init__(self, tokens, sureness):
        one_hot = F.one_hot(torch.tensor(list(tokens)), len(VOCABULARY.tokens))
        self.logits = one_hot * torch.tensor(sureness, dtype=torch.float)[:, None]
        self.unprompted = self.logits.clone()
        self.shown = []

    def predict_words(self, features, text):
        self.shown.append(text)
        logits = self.unprompted if (features == self.standardise.mean).all() else self.logits
        return logits.expand(len(text), -1, -1)[text[:, -1] == MASK]

    def predict_cells(self, cells, text):
        self.shown.append(text)
        return (self.logits if text.numel() else self.unprompted)[None][cells == MASK]

    def run(self, settings):
        config = replace(CONFIG, **{"paint_temperature": 0.0, "guidance": 0.0} | settings)
        parts = {"counts": self.counts, "codebook": None, "generator": lambda _, noise: noise}
        return Run(Path(), config, torch.device("cpu"), VOCABULARY, transformer=self, **parts)

    def states(self, n=1, given=(), seed=0, **settings):
        """(n, candidates, steps, L)."""
        return write_captions(self.run(settings), torch.zeros(1, CELLS, 1), n, given, seed)[0]

    def write(self, *args, **settings):
        return list(map(VOCABULARY.decode, self.states(*args, **settings)[:, 0, -1].tolist()))

    def fill(self, **settings):
        """The steps of the candidate that has eight words: (steps, L)."""
        return next(steps for steps in self.states(**settings)[0] if steps[0, -1] != PAD)

    def paint(self, start=None, seed=0, **settings):
        """(steps, 64)."""
        return paint_pictures(self.run(settings), pad([[3]], 8)[None], seed, start=start)[0][0]


def unmasked(steps):
    return [(tokens != MASK).nonzero().flatten().tolist() for tokens in steps]


# The loop


@pytest.mark.parametrize(
    ("start", "confidences", "again", "expected"),
    [
        (
            [M, 7, M, M],
            [[0.1, -9, 0.3, 0.2]] * 3,
            [2, 1, 0],
            [[M, 7, 1, M], [M, 7, 1, 2], [3, 7, 1, 2]],
        ),
        ([M, M], [[0.2, 0.1], [0.9, 0.9], [0.9, 0.9]], [1, 1, 1], [[1, M], [M, 2], [3, 2]]),
    ],
    ids=["but never a given one", "even one of an earlier step"],
)
def test_the_least_confident_tokens_are_masked_again(start, confidences, again, expected):
    def predict(tokens, step):
        confidence = torch.tensor([confidences[step - 1]])
        return torch.full_like(tokens, step), confidence, torch.tensor(again[step - 1])

    assert mask_predict(predict, torch.tensor([start]), 3)[0].tolist() == expected


def test_the_schedule_is_linear_in_each_rows_own_masks_and_leaves_one_for_the_last_step():
    start = pad([[M] * 8, [5, M, M, M, M, 5], [5, M]], 8)
    again = torch.cat([schedule(start, progress) for progress in (0.25, 0.5, 0.75)], dim=1)
    assert again.tolist() == [[6, 4, 2], [3, 2, 1], [1, 1, 1]]


@pytest.mark.parametrize(("temperature", "odds"), [(0, [1]), (1, [5, 3, 2]), (0.5, [25, 9, 4])])
def test_a_guess_is_drawn_from_the_softmax_and_its_confidence_is_its_log_probability(
    temperature, odds
):
    p = torch.tensor([0.5, 0.3, 0.2])
    logits = (p.log() + 5).expand(20_000, -1)
    tokens = torch.tensor([[9] + [M] * 20_000])
    (guess,), (confidence,) = choose(logits, tokens, temperature, Noise(0, torch.zeros(1)))
    assert guess[0] == 9
    frequencies = (guess[1:].bincount() / 20_000).tolist()
    assert frequencies == pytest.approx([x / sum(odds) for x in odds], abs=0.015)
    torch.testing.assert_close(confidence[1:].exp(), p[guess[1:]])


# One caption


def test_each_of_k_passes_unmasks_a_kth_of_the_words_the_surest_first():
    model = Script(range(3, 11), [1, 8, 2, 7, 3, 6, 4, 5])
    steps = model.fill(caption_steps=2)
    assert steps.tolist() == [[M, 4, M, 6, M, 8, M, 10], [3, 4, 5, 6, 7, 8, 9, 10]]
    assert len(model.shown) == 2
    steps = Script(range(3, 11), [2, 8, 3, 7, 1, 6, 4, 5]).fill(caption_steps=4)
    assert unmasked(steps[:2]) == [[1, 3], [1, 3, 5, 7]]


def test_from_the_left_words_are_unmasked_in_reading_order_however_sure_they_are():
    steps = Script([3] * 8, [1, 2, 3, 4, 5, 6, 7, 8]).fill(order="left")
    assert unmasked(steps) == [list(range(n)) for n in (2, 4, 6, 8)]


@pytest.mark.parametrize(
    ("guess", "confidence", "waiting"),  # a confidence of 0 marks a word that is not masked
    [
        ([0, 1, 2, 3, 4, 5, 6], [-1, -2, -3, -1, -1, 0, -5], [1, 2, 4]),
        ([5, 9, 5, 9, 6, 9, 9], [-2, 0, -1, 0, -3, 0, -4], [0]),
    ],
    ids=["beside it, and of two equals the left goes first", "with the same guess"],
)
def test_a_mask_waits_for_a_surer_mask(guess, confidence, waiting):
    confidence = torch.tensor([confidence], dtype=torch.float)
    (waits,) = has_surer_rival(torch.tensor([guess]), confidence, confidence < 0)
    assert waits.nonzero().flatten().tolist() == waiting


@pytest.mark.parametrize("k", [2, 3, 8])
def test_no_two_neighbours_are_unmasked_in_one_pass_until_the_last(k):
    for _ in range(30):
        steps = Script(range(3, 11), torch.randint(1, 6, (8,)).tolist()).fill(caption_steps=k)
        for before, after in pairwise([torch.full((8,), MASK), *steps[:-1]]):
            is_new = (before == MASK) & (after != MASK)
            assert not (is_new[1:] & is_new[:-1]).any()
        assert (steps[0] != MASK).any() and (steps[-1] != MASK).all()


@pytest.mark.parametrize("order", ["confidence", "left"])
@pytest.mark.parametrize("k", [1, 3, 20])
def test_a_mask_gets_a_word_and_never_a_special_token(order, k):
    model = Script([PAD, SEP, UNK, 3, 3, 3, 3, 3], [30] * 8)
    model.logits[:3, 5] = 1
    assert model.fill(order=order, caption_steps=k)[-1].tolist() == [5, 5, 5, 3, 3, 3, 3, 3]


@pytest.mark.parametrize("order", ["confidence", "left"])
@pytest.mark.parametrize(
    ("template", "filled"),
    [("i [MASK] zebra [MASK]", "i b [UNK] d"), ("i" + " [MASK]" * 7, "i b c d e f g h")],
)
def test_a_template_keeps_its_words_and_its_length(template, filled, order):
    model = Script(range(3, 11), [9] * 7 + [1])  # without the last mask, it would score best
    assert model.write(given=[template], order=order) == [filled]
    assert all((text[:, -1, 0] == VOCABULARY.ids["i"]).all() for text in model.shown)


@pytest.mark.parametrize(("diversity", "words"), [(0.0, "a b"), (0.6, "e b"), (1.1, "e f")])
def test_with_diversity_a_word_gives_way_once_its_uses_cost_more_than_its_lead(diversity, words):
    """The words a and b each lead by 1. The history used a twice, and b once."""
    model = Script([3, 4] * 4, [9] * 8)
    model.logits[0, 7] = model.logits[1, 8] = 8
    assert model.write(given=["b a", "a", "[MASK] [MASK]"], diversity=diversity) == [words]


def test_candidates_have_the_likeliest_lengths_and_among_them_one_that_the_photo_has_not_had():
    lengths = torch.tensor([5, 6, 4, 7, 3, 8, 2, 1])
    had = torch.stack([pad([[3] * n for n in photo], 8) for photo in ([5, 5, 4], [5, 6, 4])])
    candidates = length_candidates(torch.full((2, 8), MASK), lengths, had)
    for photo, expected in zip(candidates, ([5, 6, 4], [5, 6, 7]), strict=True):
        assert photo.equal(pad([[M] * n for n in expected], 8))


@pytest.mark.parametrize(
    ("given", "plain", "ranking"),
    [
        ([], False, [7, 6, 8]),  # by the sum, the shortest would win
        (["b " * 7], False, [7, 6, 8]),
        (["a " * 7], False, [6, 8, 7]),
        (["a " * 7], True, [7, 6, 8]),
    ],
)
def test_the_best_mean_log_probability_wins_unless_it_is_a_repeat_which_the_paper_allows(
    given, plain, ranking
):
    model = Script([3] * 8, [2, 2, 2, 2, 2, 2, 2.5, 1])  # only the seventh word raises the mean
    (candidates,) = model.states(given=given, plain=plain)
    assert (candidates[:, -1] != PAD).sum(1).tolist() == ranking


@pytest.mark.parametrize(
    ("text", "length", "words"),
    [("one red circle", 4, 3), ("a red circle and " * 5, 24, 20), ("一只小狗在草地上跑", 16, 9)],
    ids=["length 4", "length 24", "Chinese"],
)
def test_a_run_writes_captions_about_as_long_as_its_own(cli, no_report, text, length, words):
    write_lines("c.jsonl", *(str(scenes.scene_file(number)) for number in range(6)), text=text)
    flags = ["--task", "i2t", "--steps", 1, "--length", length, "--out", "run"]
    cli("train", *TINY, "--data", "c.jsonl", *flags)
    run = load_run("run", "cpu")
    (written,) = caption(run, scenes.draw(0), n=1)
    assert run.transformer.lengths[0] == words
    assert abs(len(run.vocabulary.split(written)) - words) <= 1


# Several captions


@pytest.mark.parametrize(("n", "plain", "distinct"), [(5, False, 5), (8, False, 8), (5, True, 1)])
def test_only_plain_decoding_repeats_itself_if_the_model_ignores_the_history(n, plain, distinct):
    written = Script([3] * 8, [1, 2, 3, 4, 5, 6, 7, 8]).write(n, plain=plain)
    assert len(set(written)) == distinct


def test_a_caption_sees_the_given_and_earlier_captions_whole_and_past_five_the_latest_four():
    model = Script([3] * 8, [1] * 8)
    given = ["b c", "d"]
    captions = given + model.write(5, given, caption_steps=1, caption_temperature=1.0)
    assert len(model.shown) == 5
    for earlier, text in enumerate(model.shown, len(given)):
        for history in text[:, :-1].tolist():
            assert list(map(VOCABULARY.decode, history)) == captions[:earlier][-4:]


@pytest.mark.parametrize(
    ("ratio", "steps", "shown"), [(1, 3, [2, 2, 2]), (0.5, 4, [2, 2, 1, 1]), (0.25, 2, [2, 1])]
)
def test_the_history_can_be_kept_to_the_first_passes(ratio, steps, shown):
    model = Script([3] * 8, [1] * 8)
    model.write(given=["b c"], history_ratio=ratio, caption_steps=steps)
    assert [text.shape[1] for text in model.shown] == shown


def test_only_the_passes_that_see_a_history_are_then_sampled():
    model = Script([3] * 8, [1] * 8)
    hot = {"history_ratio": 0.25, "caption_temperature": 100.0}
    assert model.fill(**hot)[-1].tolist() == [3] * 8
    steps = model.fill(given=["b c"], **hot)
    is_planned = steps[0] != MASK
    assert (steps[-1, is_planned] != 3).any()
    assert (steps[-1, ~is_planned] == 3).all()


@pytest.mark.parametrize(("guidance", "word"), [(0.0, "a"), (0.4, "a"), (0.6, "b")])
def test_caption_guidance_favours_what_the_photo_adds(guidance, word):
    """Of any photo, "a" has the logit 3. Of this one, "b" has 2 + guidance * (2 - 0)."""
    model = Script([3] * 8, [3] * 8)
    model.logits[:, 4] = 2
    assert set(model.write(caption_guidance=guidance)[0].split()) == {word}


def test_a_caption_is_finished_without_an_uncommon_word_twice_unless_the_model_is_sure():
    def uses(sureness, count, ratio=0.25):
        model = Script([3] * 8, [sureness] * 8)
        model.counts = torch.full_like(model.counts, 1000).index_fill(0, torch.tensor(3), count)
        return model.fill(history_ratio=ratio)[-1].tolist().count(3)

    assert uses(sureness=2, count=1) == 1
    assert uses(sureness=9, count=1) == uses(sureness=2, count=1000) == 8
    assert uses(sureness=2, count=1, ratio=1) == 8


# A picture


def test_cells_are_unmasked_the_surest_first_and_few_at_first():
    cells = [place % 12 for place in range(CELLS)]
    model = Script(cells, [1 + place / 16 for place in range(CELLS)])
    steps = model.paint()
    assert unmasked(steps) == [list(range(n, CELLS)) for n in (60, 48, 28, 0)]  # 64 (1 - t²)
    assert steps[-1].tolist() == cells


def test_repainting_changes_only_the_masked_cells():
    start = torch.tensor([[M] * 8 + [7] * 56])
    steps = Script([3] * CELLS, [30] * CELLS).paint(start, paint_temperature=1.0)
    assert (steps == MASK).sum(1).tolist() == [7, 6, 3, 0]
    assert (steps[:, 8:] == 7).all() and (steps[-1, :8] == 3).all()


@pytest.mark.parametrize(("guidance", "token", "passes"), [(0.0, 3, 4), (0.4, 3, 8), (0.6, 4, 8)])
def test_guidance_favours_what_the_prompt_adds(guidance, token, passes):
    """Token 3 has the logit 3 with or without the prompt. Token 4 has 2 + guidance * (2 - 0)."""
    model = Script([3] * CELLS, [3] * CELLS)
    model.logits[:, 4] = 2
    assert (model.paint(guidance=guidance)[-1] == token).all()
    assert len(model.shown) == passes


def test_cells_are_drawn_from_the_softmax_at_the_temperature():
    model = Script([3] * CELLS, [math.log(11) / 2] * CELLS)  # at 0.5, as likely as the other 11
    grids = [model.paint(seed=seed, paint_temperature=0.5, paint_steps=1) for seed in range(50)]
    assert (torch.cat(grids) == 3).float().mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_seed_chooses_words_and_the_order_of_cells_unless_it_is_the_arg_max(temperature):
    write = partial(Script([3] * 8, [1] * 8).write, caption_temperature=temperature)
    steps = partial(Script([3] * CELLS, [30] * CELLS).paint, paint_temperature=temperature)
    assert write(seed=0) == write(seed=0) and steps(seed=0).equal(steps(seed=0))
    assert (write(seed=0) == write(seed=1)) == (temperature == 0)
    assert steps(seed=0).equal(steps(seed=1)) == (temperature == 0)


# With a real run, from Python


@pytest.fixture
def run(tiny_run):
    return load_run(tiny_run, "cpu")


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_no_caption_or_painting_depends_on_what_else_is_in_the_batch(run, temperature):
    run = tuned(run, caption_temperature=temperature, paint_temperature=temperature)
    for weight in run.transformer.parameters():
        torch.nn.init.normal_(weight)  # so little training gives every input the same result
    features = torch.randn(3, CELLS, 128)
    text = torch.randint(3, 20, (3, 5, 6))
    text[1, 1:] = PAD
    start = torch.zeros(3, CELLS, dtype=torch.long)
    start[:2] = start[2, :20] = MASK  # two whole pictures, and part of a third

    def captions(rows):
        return write_captions(run, features[rows])

    def cells(rows):
        return paint_pictures(run, text[rows], 0, rows, start[rows])[0]

    for results in (captions, cells):
        together = results([0, 1, 2])
        assert not together[0].equal(together[1])
        assert together.equal(torch.cat([results([row]) for row in range(3)]))


def test_a_photo_is_a_path_or_an_image_and_given_may_be_one_string(run, photo):
    assert caption(run, photo) == caption(run, str(photo)) == caption(run, Image.open(photo))
    assert caption(run, photo, given="a red circle") == caption(run, photo, given=["a red circle"])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda run: caption(run, "photo.png", 0), "from 1 to 1000 captions"),
        (lambda run: caption(run, "photo.png", 1001), "from 1 to 1000 captions"),
        (lambda run: caption(run, None), "a path or a Pillow image, not NoneType"),
        (lambda run: caption(run, b"photo.png"), "not bytes"),
        (lambda run: caption(run, np.zeros((8, 8, 3))), "not ndarray"),
        (lambda run: caption(run, ["photo.png"]), "not list"),
        (lambda run: caption(run, "gone.png"), "gone.png: "),
        (lambda run: caption(run, "."), r"\.: "),
        (lambda run: caption(run, "cut.png"), "cut.png: "),
        (lambda run: caption(run, Image.open("cut.png")), "truncated"),
        (lambda run: caption(tuned(run, task="t2i"), "photo.png"), "cannot caption"),
        (lambda run: paint(tuned(run, task="i2t"), "a circle"), "cannot paint"),
        (lambda run: paint(run, []), "one to 5 captions"),
        (lambda run: paint(run, ["a circle", None]), "a caption is a string"),
    ],
)
def test_a_bad_call_raises_an_input_error(run, photo, call, cause):
    Path("cut.png").write_bytes(photo.read_bytes()[:200])
    with pytest.raises(InputError, match=cause):
        call(run)


def test_one_seed_is_the_same_noise_for_every_prompt(run):
    run.transformer.predict_cell.weight.data.zero_()  # so that noise alone chooses the cells
    assert paint(run, "a red circle") == paint(run, "a blue circle")


# The command: captions


@pytest.fixture
def sample(cli, tiny_run):
    return partial(cli, "sample", "--run", tiny_run)


def write_lines(path, *names, text="a red circle"):
    rows = [json.dumps({"image": name, "captions": [text]}) for name in names]
    Path(path).write_text("\n".join(rows))


def read_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def pixels(path):
    return Image.open(path).tobytes()


@pytest.mark.parametrize("n", [1, 8])
def test_a_photo_gets_n_captions_that_differ_from_each_other_and_a_given_one(sample, photo, n):
    captions = sample("--image", photo, "--n", n).out.splitlines()
    assert len(set(captions)) == len(captions) == n
    assert all(text and "[" not in text for text in captions)
    assert captions[0] not in sample("--image", photo, "--text", captions[0]).out.splitlines()


def test_plain_allows_a_repeated_caption_and_says_so(sample, photo):
    result = sample("--image", photo, "--plain", "--n", 8)  # so little training ignores the history
    assert len(set(result.out.splitlines())) < 8 and "captions are repeats" in result.err


def test_each_photo_is_captioned_as_if_alone_and_a_broken_one_is_named(sample, own_photos):
    Path("mine/3.jpg").write_bytes(b"nothing")
    flags = ["--json", "--temperature", 1, "--image"]
    result = sample(*flags, own_photos, "gone.jpg", fails="2 of 21 photos could not be read")
    assert "3.jpg: not a picture" in result.err and "gone.jpg" in result.err
    assert len(result.out.splitlines()) == 19
    assert sample(*flags, "mine/7.jpg").out in result.out
    assert sample(*flags, "mine/7.jpg", "--seed", 1).out not in result.out


def test_masks_are_filled_and_the_users_words_stay_as_typed(sample, photo, run):
    templates = ["--text", "A [MASK] Zebra, at the [MASK] left", "--text", "two [MASK]"]
    printed = sample("--image", photo, *templates).out
    first, second, third = (printed.split()[index] for index in (1, 5, 8))
    assert printed == f"A {first} Zebra, at the {second} left\ntwo {third}\n"
    assert {first, second, third} <= set(run.vocabulary.words)


def test_photos_become_a_utf_8_file_a_sheet_or_the_papers_figure(sample, run):
    names = ["été.png", "猫.png"]
    for number, name in enumerate(names):
        scenes.draw(number).save(name)
    printed = sample("--image", names[0], "--image", names[1], "--json", "--out", "ours.jsonl").out
    saved = Path("ours.jsonl").read_text("utf-8")
    assert "猫" in saved and read_lines(saved) == read_lines(printed)
    for name, record in zip(names, read_lines(saved), strict=True):
        features = run.backbone.grid(to_pixels(open_photo(name), 64)[None]).float()
        (expected,) = confidence_of(run, features, [record["captions"]]).tolist()
        assert record["confidence"] == pytest.approx(expected, abs=0.006)
        assert len(expected) == 5 and all(0 < value <= 1 for value in expected)

    sample("--image", *names, "--out", "sheet.png")
    sample("--image", names[0], "--out", "figure.png")
    assert Image.open("sheet.png").height > 2 * 160
    assert Image.open("figure.png").width > 3 * Image.open("figure.png").height


def test_commands_chain_and_agree_with_the_python_calls(sample, cli, run):
    scenes.draw(1).save("été 1.PNG")
    Path("ours.jsonl").write_text(sample("--image", "été 1.PNG", "--json").out)
    assert json.loads(cli("metrics", "--captions", "ours.jsonl", "--json").out)["images"] == 1
    assert sample("--text-file", "ours.jsonl", "--out", "painted").out == "painted/été 1.png\n"
    captions = json.loads(Path("ours.jsonl").read_text())["captions"]
    assert caption(run, "été 1.PNG") == captions
    sample("--text", *captions, "--out", "x.png")
    assert paint(run, captions).tobytes() == pixels("x.png")


# The command: paintings and edits


def test_paintings_stand_side_by_side_and_their_seeds_count_up(sample, run):
    sample(*PAINT, "--out", "x.png", "--seed", 4, "--n", 2)
    both = Image.open("x.png")
    first, second = (both.crop((x, 0, x + 32, 32)) for x in (0, both.width - 32))
    assert first == paint(run, "a red circle", seed=4) != second
    assert second == paint(run, "a red circle", seed=5)
    sample(*PAINT, "--out", "x.png", "--size", 256)
    assert Image.open("x.png").size == (256, 256)


def test_a_line_has_noise_of_its_own_by_its_name_and_the_seed(sample):
    def painted(names, *flags):
        write_lines("c.jsonl", *(f"{name}.jpg" for name in names))
        sample("--text-file", "c.jsonl", "--out", "painted", *flags)
        return {name: pixels(f"painted/{name}.png") for name in names}

    together = painted("abc")
    assert len(set(together.values())) == 3 and painted("cba") == together
    assert painted("b")["b"] == together["b"] != painted("b", "--seed", 1)["b"]


def test_a_plain_list_of_prompts_and_photos_of_one_name_get_a_painting_each(sample):
    Path("prompts.txt").write_text("a red circle\na blue square\na red circle\n")
    write_lines("same.jsonl", "cats/1.jpg", "dogs/1.jpg")
    for file, count in [("prompts.txt", 3), ("same.jsonl", 2)]:
        printed = sample("--text-file", file, "--out", "painted").out.splitlines()
        assert len(set(map(pixels, printed))) == count


@pytest.fixture
def speckled():
    """A photo that any blur would change."""
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 150, 3), dtype="u1"))
    photo.save("speckled.png")
    return photo


@pytest.mark.parametrize("close_up", [0.0, 0.7])
@pytest.mark.parametrize(
    ("flags", "size"), [([], (150, 90)), (["--size", 333], (333, 200)), (["--size", 20], (20, 12))]
)
def test_an_edit_is_the_photo_in_its_own_shape_with_only_the_box_changed(
    cli, run, speckled, flags, size, close_up
):
    write_config(
        shutil.copytree(run.folder, Path("editor")), replace(run.config, close_up=close_up)
    )
    edit = ["--edit", "speckled.png", "--box", 0.31, 0.22, 0.77, 0.68, *PAINT]
    cli("sample", "--run", "editor", *edit, "--out", "x.png", *flags)
    assert Image.open("x.png").size == size
    rows, columns, _ = (np.array(Image.open("x.png")) != np.array(speckled.resize(size))).nonzero()
    width, height = size
    assert 0 <= columns.min() - 0.31 * width < 1 and 0 <= 0.77 * width - (columns.max() + 1) < 1
    assert 0 <= rows.min() - 0.22 * height < 1 and 0 <= 0.68 * height - (rows.max() + 1) < 1


def test_without_a_box_the_photo_stands_beside_its_tokens(sample, speckled):
    sample("--edit", "speckled.png", "--out", "x.png")
    both = Image.open("x.png")
    assert both.size == (32 + 2 + 32, 32)
    assert both.crop((0, 0, 32, 32)) == speckled.resize((32, 32))


# The command: notes and errors


def test_unknown_words_are_named_once_by_a_call_or_a_command(sample, run, photo, capsys):
    said = "words that this model does not know: zebra\n"
    capsys.readouterr()
    paint(run, "a red zebra")
    caption(run, photo, given="a red zebra")
    assert capsys.readouterr().err == said + said
    assert sample("--text", "a red zebra", "--n", 2, "--out", "x.png").err == said
    figure = sample("--image", photo, "--text", "a [MASK] zebra", "--out", "x.png")
    assert figure.err == said + "wrote x.png\n"


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--text", "a [MASK] circle"], "[MASK] is not filled in when painting"),
        (["--image", "photo.png", "--text", "a [mask] circle"], "is written [MASK]"),
        (["--text", "a " * 13], "1 captions are longer than 12 tokens"),
        ([*PAINT, "--diversity", 1], "--diversity has no effect"),
        (["--image", "photo.png", "--text", "a [MASK]", "--n", 2], "--n has no effect"),
        (["--edit", "photo.png", *PAINT, "--box", 0, 0, 0.1, 0.1], "smaller than a cell"),
    ],
)
def test_what_will_not_act_as_it_was_meant_gets_a_note(sample, photo, args, said):
    assert said in sample(*args, "--out", "x.png").err


def test_no_name_or_caption_steers_the_terminal(sample, photo):
    escape = "\x1b]0;title\x07\x9b"  # would retitle a terminal's window, and begin another command
    name = shutil.copy(photo, f"x{escape}.png")
    write_lines("c.jsonl", f"y{escape}.jpg")
    for args in (
        ["--image", name, photo],
        ["--image", name, "--json"],
        ["--image", photo, "--text", f"a [MASK] {escape}"],
        ["--image", photo, "--out", f"figure{escape}.png"],
        [*PAINT, "--out", f"painting{escape}.png"],
        ["--text-file", "c.jsonl", "--out", "painted"],
    ):
        printed = "".join(sample(*args)[:2])
        assert "\\u001b]0;title" in printed and printed.replace("\n", "").isprintable(), args


@pytest.fixture
def refused(sample, monkeypatch):
    """The command ends in one line, before any caption or painting, and changes no file."""

    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if os.path.isfile(path)}

    def check(*args, cause):
        before = contents()
        with monkeypatch.context() as patched:
            for work in ("sample.mask_predict", "sample.render"):
                patched.setattr(work, lambda *_: pytest.fail("the work has begun"))
            sample(*args, fails=cause)
        assert contents() == before

    return check


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "give --image"),
        ("--text a", "needs --out"),
        ("--text ? --out x.png", "has no words"),
        ("--text a b c d e f --out x.png", "one to 5 captions"),
        ("--text a --out x.txt", "must be a file that ends in"),
        ("--text a --out x.png --size 5000", "out of range"),
        ("--text a --out x.png --n 1001", "out of range"),
        ("--text a --out x.png --n 100 --size 4000", "megapixels"),
        ("--text a --out x.webp --n 500", "save it as .png"),
        ("--text a --out photo.png/deep/x.png", "be written"),
        ("--text a --out " + "x" * 300 + ".png", "too long"),
        ("--text-file c.jsonl --out photo.png", "needs a folder"),
        ("--text-file c.jsonl --out photo.png/painted", "be written"),
        ("--text-file long.jsonl --out painted", "be written"),
        ("--text-file wordless.jsonl --out painted", "no captions"),
        ("--image photo.png --n 0", "out of range"),
        ("--image photo.png --diversity nan", "out of range"),
        ("--image photo.png --device abacus", "--device abacus"),
        ("--image photo.png --text " + "a," * 20 + "[MASK]", "beyond"),
        ("--image photo.png --out x.webp --n 700", "save it as .png"),
        ("--image photo.png --out photo.png/x.jsonl", "be written"),
        ("--edit photo.png --out dangling/x.png", "be written"),
        ("--edit photo.png --out x.png --box 0 0 1 1", "all of --edit, --box and --text"),
        ("--edit photo.png --out x.png --text a --box 0.5 0 0.5 1", "LEFT less than RIGHT"),
        ("--edit photo.png --out x.png --text a --box 0 0 64 64", "out of range"),
        ("--edit photo.png --out x.png --text a --box 0.5 0.5 0.501 0.501", "too small"),
    ],
    ids=lambda text: text[:60],
)
def test_bad_arguments_get_one_line_before_the_work(refused, photo, line, cause):
    os.symlink("nowhere", "dangling")
    write_lines("c.jsonl", "a.jpg")
    write_lines("long.jsonl", "a.jpg", "x" * 300 + ".jpg")
    write_lines("wordless.jsonl", "a.jpg", text="?")
    refused(*line.split(), cause=cause)


# A file is replaced only if it is empty, or as we left it

NOT_OURS = "not as we left it"


@pytest.mark.parametrize(
    ("args", "file"),
    [
        ([*PAINT, "--out", "x.png"], "x.png"),
        (["--edit", "photo.png", "--out", "x.jpg"], "x.jpg"),
        (["--image", "photo.png", "--out", "x.jsonl"], "x.jsonl"),
        (["--text-file", "c.jsonl", "--out", "."], "b.png"),
    ],
)
def test_an_empty_file_or_ours_is_replaced_until_someone_changes_it(
    sample, refused, photo, args, file
):
    write_lines("c.jsonl", "a.jpg", "b.jpg")
    Path(file).touch()
    sample(*args, "--size", 50, "--n", 2)
    first = Path(file).read_bytes()
    sample(*args)
    assert b"" != first != Path(file).read_bytes()
    with open(file, "a") as corrected:
        corrected.write("\n")
    refused(*args, cause=f"{file}: --out would overwrite a file that is {NOT_OURS}")


def test_what_we_did_not_write_under_that_name_stays(sample, refused, photo, tiny_run):
    sample(*PAINT, "--out", "x.png")
    shutil.copy("x.png", "best.png")
    Image.new("RGB", (32, 32), "red").save("holiday.jpg")  # of a painting's size
    Path("printed.jsonl").write_text(sample("--image", photo, "--json").out)
    write_lines("people.jsonl", "photo.png")
    shutil.copytree(tiny_run, "run")
    pictures = ["best.png", "holiday.jpg", "run/figure.png"]
    for out in [*pictures, "printed.jsonl", "new/../people.jsonl", "run/transformer.log.jsonl"]:
        refused("--image", photo, "--out", out, cause=NOT_OURS)
    refused("--text-file", "people.jsonl", "--out", ".", cause=NOT_OURS)


@pytest.mark.parametrize("reads", [["--image"], ["--edit"], EDIT], ids=["image", "edit", "box"])
def test_an_input_is_never_replaced_under_any_spelling_even_if_it_is_ours(sample, refused, reads):
    sample(*PAINT, "--out", "x.png")
    os.symlink("x.png", "link.png")
    os.link("x.png", "hard.png")
    os.symlink(".", "here")
    for out in ("x.png", "link.png", "hard.png", "here/x.png", "new/../x.png"):
        refused(*reads, "x.png", "--out", out, cause="would overwrite")


def test_a_sheet_in_the_album_is_not_one_of_its_photos(sample):
    Path("album").mkdir()
    for number in range(2):
        scenes.draw(number).save(f"album/{number}.png")
    flags = ["--image", "album", "--json", "--out", "album/sheet.png"]
    assert sample(*flags).out == sample(*flags).out


def test_the_same_rule_holds_for_evaluates_results(cli, tiny_run, monkeypatch):
    evaluate = partial(cli, "evaluate", "--run", tiny_run, "--task", "i2t", "--limit", 2)
    evaluate("--run", tiny_run, "--out", "shown")
    assert Path("shown/captions-2.jsonl").exists()
    Path("shown/captions-7.jsonl").write_text("mine")
    evaluate("--out", "shown")
    names = sorted(path.name for path in Path("shown").glob("captions-*"))
    assert names == ["captions-1.jsonl", "captions-7.jsonl"]

    monkeypatch.setattr("sample.mask_predict", lambda *_: pytest.fail("the work has begun"))
    evaluate("--out", "shown/sheet.png/deeper", fails="be written")
    for name in ("sheet.png", "captions-1.jsonl", "references.jsonl", "scores.jsonl"):
        Path("shown", name).write_text("mine")
        evaluate("--out", "shown", fails=f"shown/{name}: ")
        Path("shown", name).unlink()
