"""extras/: Muon, SigLIP, the scenes, editing and confidence."""

from functools import partial
from statistics import fmean

from config import MASK

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import TINY, tuned
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

import train
from extras import editing, scenes, siglip
from extras.confidence import confidence_of
from extras.muon import Muon, orthogonalise
from run_folder import load_run
from support.console import InputError
from support.photos import to_pixels

CPU = torch.device("cpu")


@pytest.fixture
def run(tiny_run):
    return load_run(tiny_run, "cpu")


# Muon


@pytest.mark.parametrize("rows", [4, 12])
def test_weak_and_strong_directions_come_out_about_as_long(rows):
    left, _, right = torch.linalg.svd(torch.randn(rows, 8), full_matrices=False)
    strengths = torch.logspace(0, -1.5, len(right))
    after = left.T @ orthogonalise(left * strengths @ right) @ right.T
    assert_close(after, after.diag().diag(), atol=1e-4, rtol=0)
    assert after.diag().min() > 0.6 and after.diag().max() < 1.25


def test_a_step_goes_downhill_by_the_learning_rate_and_remembers_the_last_gradient():
    matrix = torch.zeros(16, 16)
    optimizer = Muon([matrix], weight_decay=0)
    optimizer.param_groups[0]["lr"] = 0.01
    matrix.grad = 1000 * torch.eye(16)
    optimizer.step()
    first = matrix.clone()
    assert (first.diag() < 0).all()
    assert first.square().mean().sqrt() == pytest.approx(0.006, rel=0.35)
    matrix.grad = torch.zeros(16, 16)
    optimizer.step()
    assert_close(matrix, 2 * first)


def test_every_weight_has_one_optimizer_and_the_blocks_matrices_have_muon(run):
    held = {
        name: [id(weight) for group in optimizer.param_groups for weight in group["params"]]
        for name, optimizer in train.make_optimizers(run.transformer, run.config).items()
    }
    (block,) = run.transformer.blocks
    assert held["muon"] == [id(x.weight) for x in (block.qkv, block.mix, block.up, block.down)]
    assert sorted(held["muon"] + held["optimizer"]) == sorted(map(id, run.transformer.parameters()))


# SigLIP


@pytest.fixture
def small_siglip(monkeypatch):
    small = partial(siglip.VisionTransformer, width=24, layers=2, heads=2)
    monkeypatch.setattr(siglip, "VisionTransformer", small)
    for module in ("support.devices", "extras.siglip"):
        monkeypatch.setattr(f"{module}.has_bfloat16", lambda _: False)


def test_siglip_equals_the_reference_on_the_same_weights(small_siglip, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(num_hidden_layers=2, **sizes)
    theirs = transformers.SiglipVisionModel(config).eval()
    weights = {"text_model.unused": torch.zeros(1)}
    for name, weight in theirs.state_dict().items():
        weights["vision_model." + name.removeprefix("vision_model.")] = weight.normal_(0, 0.2)
    save_file(weights, "siglip.safetensors")

    pixels = torch.randint(256, (2, 3, 224, 224), dtype=torch.uint8)
    ours = siglip.SigLIP(str(tmp_path / "siglip.safetensors"), CPU, "").grid(pixels).float()
    expected = theirs(pixel_values=pixels / 127.5 - 1)
    patches = expected.last_hidden_state.view(2, 14, 14, 24).permute(0, 3, 1, 2)
    cells = F.adaptive_avg_pool2d(patches, 8).permute(0, 2, 3, 1).flatten(1, 2)
    assert_close(ours[:, 0], expected.pooler_output, atol=2e-3, rtol=2e-3)
    assert_close(ours[:, 1:], cells, atol=2e-3, rtol=2e-3)


def test_a_run_trains_captions_and_edits_with_siglip(small_siglip, cli, no_report, photo):
    cli("train", *TINY, "--backbone", "siglip", "--steps", 2)
    sample = ["sample", "--run", "runs/scenes"]
    assert len(cli(*sample, "--image", photo).out.splitlines()) == 5
    assert cli(*sample, "--edit", photo, "--out", "x.png").out == "x.png\n"


def test_other_weights_are_refused_by_name(small_siglip, tmp_path):
    save_file({"conv1.weight": torch.zeros(1)}, "resnet.safetensors")
    with pytest.raises(InputError, match="resnet.safetensors: not the weights of google/siglip"):
        siglip.SigLIP(str(tmp_path / "resnet.safetensors"), CPU, "")


# The scenes


def test_no_caption_tells_the_whole_scene_but_five_do():
    for number in range(50):
        scene, captions = scenes.make_scene(number), scenes.captions_of(number)
        assert len(set(captions)) == 5 and all(map(scene.is_true, captions))
        assert all(sum(place in text for place in scene.objects) == 1 for text in captions)
        assert scene.objects_named(captions) == 3


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("black", "white"), ("red", "blue"), ("circle", "square"), ("left", "right"), ("at", "at at")],
)
def test_one_wrong_word_makes_a_caption_false(right, wrong):
    scene = scenes.Scene("black", {"top left": ("red", "circle"), "top right": ("blue", "square")})
    true = "a black picture with a red circle at the top left"
    assert scene.is_true(true) and not scene.is_true(true.replace(right, wrong))


def test_the_painting_checker_passes_a_scenes_own_picture_and_no_other_nor_a_flood_or_noise():
    pictures = [to_pixels(scenes.draw(number), 64) / 255 for number in range(100)]
    checks = [scenes.make_scene(number).objects_shown for number in range(100)]
    assert all(checks[number](pictures[number]) == 1 for number in range(100))
    # By chance: three places in four hold an object, and one in five of those has the colour.
    assert fmean(checks[number](pictures[number - 1]) for number in range(100)) < 0.25

    scene = scenes.Scene("black", {"top left": ("red", "circle")})
    assert scene.objects_shown(torch.tensor([0.9, 0.1, 0.1]).view(3, 1, 1).expand(3, 64, 64)) == 0
    assert scene.objects_shown(torch.rand(3, 64, 64)) == 0


def test_training_captions_are_true_and_drawn_independently_favouring_one_object_and_phrase():
    assert scenes.photos("train", 1)[0].captions == scenes.drawn_captions(0)
    assert scenes.photos("val", 1)[0].captions == scenes.captions_of(3000)
    first_object = first_phrase = equal_pairs = 0
    for number in range(1000):
        scene, captions = scenes.make_scene(number), scenes.drawn_captions(number)
        assert all(map(scene.is_true, captions))
        words = " ".join(scene.objects).split()  # the middle one has both its words twice
        salient = next(p for p in scene.objects if all(words.count(w) == 2 for w in p.split()))
        first_object += sum(salient in text for text in captions)
        first_phrase += sum(len(text.split()) == 7 for text in captions)
        equal_pairs += captions[0] == captions[1]
    assert first_object / 5000 == pytest.approx(0.4, abs=0.03)
    assert first_phrase / 5000 == pytest.approx(0.6, abs=0.03)
    # Two draws agree in the object with chance .16 + .09 + .09, and in the phrase .36 + 4 * .01.
    assert equal_pairs / 1000 == pytest.approx(0.34 * 0.4, abs=0.03)


# Editing


@pytest.mark.parametrize(
    ("close_up", "box", "crop", "cells", "guidance"),
    [
        (0.0, (0.3, 0.5, 0.6, 1), (0, 0, 150, 90), np.s_[4:, 2:5], 1.5),
        # The rim is 3/14 of the box, and at the photo's edge there is none.
        (0.7, (0.25, 0.5, 0.5, 1), (29, 35, 84, 90), np.s_[1:, 1:7], 3.0),
    ],
)
def test_the_cells_that_the_box_touches_are_masked_and_a_close_up_gets_twice_the_guidance(
    run, close_up, box, crop, cells, guidance
):
    run = tuned(run, close_up=close_up, guidance=1.5)
    photo = scenes.draw(0).resize((150, 90))
    expected = editing.photo_tokens(run, photo.crop(crop)).view(8, 8)
    expected[cells] = MASK
    assert editing.masked_close_up(run, photo, box).view(8, 8).equal(expected)
    assert editing.with_more_guidance(run).config.guidance == guidance


def test_a_close_up_goes_back_where_it_came_from(run):
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 150, 3), dtype="u1"))
    part = photo.crop((29, 35, 84, 90))
    paste = partial(editing.paste_box, tuned(run, close_up=0.7), photo=photo)
    assert paste(part, box=(0.25, 0.5, 0.5, 1)) == photo
    assert paste(part.rotate(90), box=(0.25, 0.5, 0.5, 1)) != photo
    assert paste(part, box=(0.5, 0.5, 0.5001, 0.5001)) == photo  # which holds no pixel


SEAM = [51, 102, 153, 204]  # 128 / 32 pixels, in equal steps


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0.25, 0.75, [0] * 32 + SEAM + [255] * 56 + SEAM[::-1] + [0] * 32),
        (0.5, 1, [0] * 64 + SEAM + [255] * 60),
        (0, 1, [255] * 128),
        (0.5, 0.5 + 4 / 128, [0] * 64 + [128, 255, 255, 128] + [0] * 60),
    ],
    ids=["inside", "at the photo's edge", "the whole photo", "small, with its middle all painting"],
)
def test_the_seam_is_soft_and_lies_inside_the_box(run, low, high, expected):
    white, black = (Image.new("L", (128, 128), grey) for grey in (255, 0))
    edited = np.array(editing.paste_box(run, white, black, (low, low, high, high)))
    middle = round(64 * (low + high))
    assert edited[middle].tolist() == edited[:, middle].tolist() == expected


# Confidence


def test_confidence_is_high_for_words_that_the_model_expects(run):
    run.transformer.word_bias.data[run.vocabulary.ids["red"]] = 50
    confidence = confidence_of(run, torch.rand(1, 64, 128), [["red", "red blue", "blue"]])
    high, middle, low = confidence[0].tolist()
    assert (high, low) == pytest.approx((1, 0), abs=1e-3)
    assert 0.2 < middle < 0.8


def test_confidence_of_a_case_worked_by_hand(run):
    red, blue, other = run.vocabulary.encode("red blue circle")
    run.transformer.lengths[0] = 8
    p = torch.zeros(8, len(run.vocabulary.tokens))
    p[:, red] = 0.95  # expected 7.6 times in eight masks, which counts as once
    p[:, blue] = 0.05  # expected 0.4 times
    run.transformer.predict_words = lambda *_: p.log()
    run.counts.zero_()
    run.counts[[red, blue, other]] = torch.tensor([9, 0, 91])  # 1/10 and 1/100: weights 1 and 4
    confidence = confidence_of(run, torch.zeros(1, 64, 128), [["red", "blue", "red blue", "zebra"]])
    assert confidence[0].tolist() == pytest.approx([1, 0.4, (1 + 4 * 0.4) / 5, 0])
