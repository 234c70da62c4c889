"""recipes/, at a tiny size, with made-up text vectors. A first cell plays the pooled token."""

import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import scenes
import train
from data import Photo
from features import cached
from run_folder import SHIPPED, read_config
from sample import caption, load_run, paint

pytest.importorskip("transformers")

from recipes import colours, examples, shipped
from recipes.sources import Sources


@pytest.fixture
def sources(monkeypatch):
    def made_up(texts):
        seeds = [torch.Generator().manual_seed(zlib.crc32(text.encode())) for text in texts]
        return torch.stack([torch.randn(128, generator=seed) for seed in seeds])

    monkeypatch.setattr(examples, "text_vectors", made_up)
    photos = [Photo(str(n), scenes.captions_of(n), path=scenes.scene_file(n)) for n in range(12)]
    unseen = [Photo(str(n), ["a zebra grazes"] * 2, source="coco") for n in range(40)]
    unseen.append(Photo("wordy", ["a zebra " * 8]))
    return Sources(photos[:4], photos[4:10], photos[10:], unseen)


@pytest.fixture
def root(tiny_run, sources):
    config = load_run(tiny_run, "cpu").config
    config = replace(config, unlikelihood=0.0, steps=0, transformer_steps=40, gan_steps=1)
    config = replace(config, learning_rate=0.02)
    return shipped.begin(Path("out/root"), config, sources, torch.device("cpu"))


def test_a_mirrored_photo_has_its_pixels_cells_and_captions_turned_round(root, sources):
    both = examples.to_paint(root, sources)
    photo, mirrored = both.files[0], both.files[len(sources.real)]
    assert cached([mirrored], "pixels").equal(cached([photo], "pixels").flip(3))
    features, flipped = cached([photo, mirrored], "features")
    assert flipped[[0, 7, 8]].equal(features[[7, 0, 15]])
    said, swapped = (root.vocabulary.decode(both.captions[i][0]) for i in (0, len(sources.real)))
    assert {"left", "right"} == set(said.split()) ^ set(swapped.split())
    assert examples.swap_sides("Left of a bright leftover") == "right of a bright leftover"


def test_each_caption_keeps_its_photo_however_the_examples_are_arranged(root, sources):
    def pairs(arranged):
        rows = zip(arranged.photo.tolist(), arranged.captions, strict=True)
        return [(photo, ids) for photo, captions in rows for ids in captions]

    sets = examples.to_caption(root, sources)
    assert len(sets.captions) == 50  # the wordy one is left out
    assert pairs(sets.one_by_one()) == pairs(sets)
    assert {len(captions) for captions in sets.one_by_one().captions} == {1}
    assert pairs(sets.repeated([2] + [1] * 50)) == pairs(sets)[:5] + pairs(sets)


def test_an_imagined_photo_is_new_each_time_and_has_no_cells_of_its_own(root, sources):
    sets = examples.to_caption(root, sources)
    real, imagined = (root.transformer.standardise(sets.features([i] * 40)) for i in (0, 20))
    assert imagined[:, 0].std(0).max() > 0
    assert not imagined[:, 1:].any()
    assert 0 < real[:, 1:].any(2).all(1).sum() < 40


def test_the_recipe_learns_words_that_no_photo_has_and_exports_a_model_and_its_baseline(
    root, sources, monkeypatch
):
    short = {"transformer_steps": 4, "learning_rate": 0.005}
    monkeypatch.setattr(shipped, "TRUNK", short)
    monkeypatch.setattr(shipped, "BRANCH", short)
    monkeypatch.setattr(shipped, "POLISH", shipped.POLISH | {"transformer_steps": 2})
    shipped.train_transformers(root, sources)
    train.train_gan(root, examples.to_paint(root, sources))
    shipped.export(Path("out"))

    model, baseline = (load_run(Path("out/exported", name), "cpu") for name in shipped.BRANCHES)
    assert model.config.unlikelihood > baseline.config.unlikelihood == 0
    assert not model.transformer.words.equal(baseline.transformer.words)
    assert caption(baseline, sources.val[0].path, given=["a zebra [MASK]"]) == ["a zebra grazes"]
    assert paint(model, "a red circle").size == (model.config.picture_size,) * 2


def test_the_shipped_model_has_the_recipes_settings():
    config = read_config(SHIPPED)
    stages = shipped.TRUNK | shipped.BRANCH | {"unlikelihood": shipped.BRANCHES["model"]}
    assert config == replace(shipped.ROOT, seed=config.seed, **stages)


def test_dye_changes_what_has_the_colour_and_keeps_its_shade():
    picture = torch.full((3, 32, 32), 0.5)
    picture[:, 4:16, 4:28] = torch.tensor([0.8, 0.1, 0.1])[:, None, None]
    picture[:, 4:16, 4:16] *= 0.6
    assert colours.standing_out(picture, "red") == 0.5
    blue = colours.dyed(picture, "red", "blue")
    assert (colours.standing_out(blue, "red"), colours.standing_out(blue, "blue")) == (0, 0.5)
    assert blue[:, 16:].equal(picture[:, 16:])
    torch.testing.assert_close(blue[:, 8, 8], 0.6 * blue[:, 8, 20])


def test_a_dyed_copy_has_other_tokens_and_captions_that_name_its_colour(root, sources):
    plain = examples.to_paint(root, sources)
    taught = colours.with_colour_lessons(root, plain)
    first = len(plain.files)  # a photo with something red, and after it its copies
    red, copy = (root.vocabulary.decode(taught.captions[i][0]).split() for i in (first, first + 1))
    assert [word for word, other in zip(red, copy, strict=True) if word != other] == ["red"]
    assert taught.files[first] == taught.files[first + 1]
    assert not taught.cells[first].equal(taught.cells[first + 1])
    assert taught.cells[:first].equal(plain.cells)
