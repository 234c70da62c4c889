"""extras/: Muon, SigLIP, the scenes, editing, confidence, intervals and fine-tuning."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import tuned
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

import train
from config import MASK, Config
from data import load_dataset
from extras import editing, scenes, siglip
from extras.comparison import Result, compare, margin
from extras.confidence import confidence_of
from extras.muon import Muon, orthogonalise
from extras.scenes import Scene
from sample import Noise, load_run

CPU = torch.device("cpu")


@pytest.fixture
def run(tiny_run, quick_resnets):
    return load_run(tiny_run, "cpu")


@pytest.mark.parametrize("rows", [4, 12])
def test_muon_makes_weak_and_strong_directions_about_as_long(rows):
    left, _, right = torch.linalg.svd(torch.randn(rows, 8), full_matrices=False)
    strengths = torch.logspace(0, -1.5, len(right))
    after = left.T @ orthogonalise((left * strengths @ right)[None])[0] @ right.T
    assert_close(after, after.diag().diag(), atol=1e-4, rtol=0)
    assert after.diag().min() > 0.6 and after.diag().max() < 1.25


def muon_steps(*steps):
    """Matrices of zeros after these steps. Each step is a list of their gradients."""
    matrices = list(map(torch.zeros_like, steps[0]))
    optimizer = Muon(matrices, weight_decay=10)
    optimizer.param_groups[0]["lr"] = 0.01
    for gradients in steps:
        for matrix, gradient in zip(matrices, gradients, strict=True):
            matrix.grad = gradient
        optimizer.step()
    return matrices


def test_muon_goes_downhill_by_the_learning_rate_with_momentum_and_decay():
    (first,) = muon_steps([1000 * torch.eye(16)])
    assert (first.diag() < 0).all() and first.norm() / 16 == pytest.approx(0.006, rel=0.35)
    (second,) = muon_steps([1000 * torch.eye(16)], [torch.zeros(16, 16)])
    assert_close(second, 0.9 * first + first)


def test_stacked_muon_equals_matrix_by_matrix(monkeypatch):
    monkeypatch.setattr("support.devices.has_bfloat16", lambda _: False)
    shapes = [(8, 4), (4, 8), (8, 4), (4, 4), (8, 4)]
    steps = [[10**i * torch.randn(shape) for i, shape in enumerate(shapes)] for _ in range(3)]
    alone = [muon_steps(*([step[i]] for step in steps))[0] for i in range(5)]
    assert_close(muon_steps(*steps), alone)


def test_siglip_equals_the_reference_on_the_same_weights(monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(siglip, "SigLIP", partial(siglip.SigLIP, 24, 2, 2))
    monkeypatch.setattr("support.devices.has_bfloat16", lambda _: False)
    sizes = {"hidden_size": 24, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(num_hidden_layers=2, **sizes)
    theirs = transformers.SiglipVisionModel(config).eval()
    weights = {"text_model.unused": torch.zeros(1)}
    for name, weight in theirs.state_dict().items():
        weights["vision_model." + name.removeprefix("vision_model.")] = weight.normal_(0, 0.2)
    save_file(weights, "siglip.safetensors")

    pixels = torch.randint(256, (2, 3, 224, 224), dtype=torch.uint8)
    output = theirs(pixel_values=pixels / 127.5 - 1)
    cells = F.adaptive_avg_pool2d(output.last_hidden_state.mT.view(2, 24, 14, 14), 8).flatten(2).mT
    expected = torch.cat([output.pooler_output[:, None], cells], dim=1)
    ours = siglip.load_siglip("siglip.safetensors", CPU).grid(pixels).float()
    assert_close(ours, expected, atol=2e-3, rtol=2e-3)


def test_no_caption_tells_the_whole_scene_but_five_do_and_one_wrong_word_is_false():
    for number in range(50):
        scene, captions = Scene(number), Scene(number).references()
        assert len(set(captions)) == 5 and scene.objects_named(captions) == 3
        assert [scene.objects_named([text]) for text in captions] == [1] * 5
    scene.background = "black"
    scene.objects = {"top left": ("red", "circle"), "top right": ("blue", "square")}
    true = "a black picture with a red circle at the top left"
    swaps = {"black": "white", "red": "blue", "circle": "square", "left": "right", "at": "at at"}
    assert scene.is_true(true) and not any(scene.is_true(true.replace(*x)) for x in swaps.items())


def test_a_scene_is_shown_by_its_own_picture_and_by_no_other_nor_a_flood_or_noise():
    checks = [Scene(number).objects_shown for number in range(100)]
    assert all(checks[number](Scene(number).draw().reduce(2)) == 1 for number in range(100))
    # By chance: three places in four hold an object, and one in five of those has the colour.
    assert fmean(checks[number](Scene(number + 1).draw()) for number in range(100)) < 0.25
    scene = Scene(0)
    scene.objects = {"top left": ("red", "circle")}
    shown = scene.objects_shown
    assert shown(Image.new("RGB", (64, 64), "red")) == shown(speckled("RGB")) == 0


def test_training_captions_are_true_and_drawn_independently_favouring_one_object_and_phrase():
    drawn = {n: Scene(n).drawn_captions() for n in range(1000)}
    assert all(Scene(n).is_true(text) for n in drawn for text in drawn[n])
    is_first_phrase = [len(text.split()) == 7 for five in drawn.values() for text in five]
    assert fmean(is_first_phrase) == pytest.approx(0.6, abs=0.03)
    # Two draws agree in the object with chance .16 + .09 + .09, and in the phrase .36 + 4 * .01.
    assert fmean(x[0] == x[1] for x in drawn.values()) == pytest.approx(0.34 * 0.4, abs=0.03)


def test_changed_colours_redraw_the_cached_scenes(monkeypatch):
    load_dataset(Config(limit=1))
    monkeypatch.setattr(scenes, "COLOURS", dict.fromkeys(scenes.COLOURS, (1, 2, 3)))
    (photo,) = load_dataset(Config(limit=1))["train"]
    assert (1, 2, 3) in [colour for _, colour in Image.open(photo.path).getcolors()]


def speckled(mode):
    """A photo that any blur would change."""
    rng = np.random.default_rng(0)
    return Image.fromarray(rng.integers(256, size=(90, 150, len(mode)), dtype="u1"))


@pytest.mark.parametrize("close_up", [0.0, 0.7])
@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_an_edit_keeps_every_pixel_and_its_transparency_outside_the_box(run, mode, close_up):
    run, box = tuned(run, close_up=close_up), (0.31, 0.22, 0.77, 0.68)
    edited = editing.edit(run, speckled(mode), box, ["a red circle"], Noise(0, [0], CPU))
    rows, columns, _ = (np.array(edited) != np.array(speckled(mode))).nonzero()
    # The box is from 46.5 and 19.8 to 115.5 and 61.2 pixels.
    assert (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1) == (47, 20, 115, 61)


@pytest.fixture
def painter(monkeypatch):
    """Stands in for an edit's `paint_all`, and paints white."""
    monkeypatch.setattr(
        editing, "paint_all", Mock(return_value=[Image.new("RGB", (32, 32), "white")])
    )
    return editing.paint_all


def test_the_boxs_cells_are_masked_and_a_close_up_gets_twice_the_guidance(run, painter):
    photo = Scene(0).draw().resize((150, 90))
    whole = (0.0, (0.3, 0.5, 0.6, 1), (0, 0, 150, 90), np.s_[4:, 2:5], 1.5)
    close = (0.7, (0.25, 0.5, 0.5, 1), (29, 35, 84, 90), np.s_[1:, 1:7], 3.0)  # a rim of 3/14 of it
    for close_up, box, crop, masked, guidance in (whole, close):
        expected = editing.photo_tokens(run, photo.crop(crop))
        expected.view(8, 8)[masked] = MASK
        editing.edit(tuned(run, close_up=close_up, guidance=1.5), photo, box, [], None)
        used, _, _, cells = painter.call_args.args
        assert cells.equal(expected) and used.config.guidance == guidance


def test_the_seam_is_soft_and_lies_inside_the_box(run, painter):
    seam = [51, 102, 153, 204]  # 128 / 32 pixels, in equal steps
    for (low, high), expected in {
        (0.25, 0.75): [0] * 32 + seam + [255] * 56 + seam[::-1] + [0] * 32,
        (0, 1): [255] * 128,  # at the photo's edge there is none
        (0.5, 0.5 + 4 / 128): [0] * 64 + [128, 255, 255, 128] + [0] * 60,
    }.items():
        edited = editing.edit(run, Image.new("RGB", (128, 128)), (low, low, high, high), [], None)
        red, middle = np.array(edited)[..., 0], round(64 * (low + high))
        assert red[middle].tolist() == red[:, middle].tolist() == expected


def test_confidence_of_a_case_worked_by_hand(run):
    red, blue, other = run.vocabulary.encode("red blue circle")
    run.transformer.lengths[0] = 8
    p = torch.zeros(8, len(run.vocabulary.tokens))
    p[:, red] = 0.95  # expected 7.6 times in eight masks, which counts as once
    p[:, blue] = 0.05  # expected 0.4 times
    run.transformer.predict_words = lambda *_: p.log()
    run.counts.zero_()
    run.counts[[red, blue, other]] = torch.tensor([9, 0, 91])  # 1/10 and 1/100: weights 1 and 4
    features, captions = run.read(Scene(0).draw()), ["red", "blue", "red blue", "zebra"]
    assert confidence_of(run, features, [captions]) == [[1, 0.4, (1 + 4 * 0.4) / 5, 0]]


def interval(first, second):
    """Of the difference between two methods, given each of their seeds' score on each photo."""
    results = ([Result(list(x), {"div2": list(x)}) for x in seeds] for seeds in (first, second))
    return compare(dict(zip("ab", results, strict=True)))[1]["differences"]["div2"]["interval"]


def test_the_interval_is_paired_so_a_steady_gain_shows_among_very_different_photos():
    hardness = np.linspace(0, 1000, 400)
    better = hardness + 2 + np.tile([-1, 1], 200)  # the gain's standard error is 1 / sqrt(400)
    assert interval([hardness], [better]) == pytest.approx((2 - 1.96 / 20, 2 + 1.96 / 20), abs=0.01)
    assert interval([hardness[:29]], [better[:29]]) is None


def test_where_only_the_seeds_vary_the_interval_is_students():
    first, second = ([[x] * 40 for x in seeds] for seeds in ([1, 2, 3], [4, 5, 6]))
    half = 2.776 * (1 / 3 + 1 / 3) ** 0.5  # from the table of t, for 4 degrees of freedom
    assert interval(first, second) == pytest.approx((3 - half, 3 + half), abs=0.02)


@pytest.mark.parametrize(("of_seed", "of_method_and_photo"), [(1, 0), (0.1, 0), (0.1, 1), (0, 3)])
def test_equal_methods_seem_to_differ_about_one_time_in_twenty(of_seed, of_method_and_photo):
    """A score is the photo's hardness, the seed's luck, how the method suits it, and noise."""
    rng = np.random.default_rng(0)
    photos, trials = 60, 600
    draws = np.vstack([np.ones(photos), rng.multinomial(photos, [1 / photos] * photos, 200)])
    scores = rng.normal(0, 5, (trials, 1, 1, photos)) + rng.normal(0, 1, (trials, 2, 3, photos))
    scores += rng.normal(0, of_seed, (trials, 2, 3, 1))
    scores += rng.normal(0, of_method_and_photo, (trials, 2, 1, photos))
    alarms = [abs((b - a)[:, 0].mean()) > margin(a, b) for a, b in scores @ draws.T / photos]
    assert 0.02 < fmean(alarms) < 0.08


def test_a_child_writes_at_its_own_lengths_and_a_new_word_starts_as_its_parents_guess(
    run, monkeypatch
):
    circle = run.vocabulary.ids["circle"]
    run.transformer.word_bias.data[circle] = 50  # so the parent writes nothing else
    monkeypatch.setattr(train, "open_run", lambda *_, **__: run)
    photos = [replace(p, captions=["a red moon"] * 3) for p in load_dataset(run.config)["train"]]
    child = train.new_run(Path(), replace(run.config, init="parent", length=20), photos, CPU)
    old, new = run.transformer, child.transformer
    assert new.lengths.tolist() == [3] * 20

    uses = 1 + 3 * len(photos)  # its own first vector counts as one
    assert torch.cosine_similarity(new.words[-1], old.words[circle], dim=0) > 0.95
    log_prior = new.word_bias[-1].item() - 50 * (1 - 1 / uses)
    assert log_prior == pytest.approx(np.log(uses) / 2, abs=0.2)
