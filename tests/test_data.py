"""data.py: splits, views, words and batches. test_readers.py has the formats of datasets."""

import hashlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from config import PAD, UNK, Config
from data import Examples, Photo, Vocabulary, hold_out, load_dataset, view_of
from model import pca
from train import likely_lengths


def put(name, content=None):
    """Splitting opens no photo, so any file will do. Those with the same content are copies."""
    path = Path(name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content or name)
    return path


def numbered(count, folder="images"):
    return [f"{folder}/{number}.jpg" for number in range(count)]


def split_of(names, val=()):
    photos = [Photo(name, put(name), [], "val" if name in val else "") for name in names]
    return {photo.name: split for split, its in hold_out(photos).items() for photo in its}


@pytest.mark.parametrize(("photos", "test"), [(2, 0), (3, 1), (6, 2), (20, 4), (300, 30)])
def test_a_small_dataset_holds_out_thirty_photos_to_test_on_or_up_to_a_fifth(photos, test):
    sizes = Counter(split_of(numbered(photos)).values())
    assert sizes["test"] == test and sizes["train"] > 0
    assert sizes["val"] >= min(2, (photos - test) // 3)


def test_the_held_out_photos_never_change_and_their_copies_join_them():
    """Runs are scored long after they were trained, so these must stay as they are."""
    expected = dict.fromkeys(range(60), "train") | dict.fromkeys([24, 29], "val")
    expected |= dict.fromkeys([2, 5, 6, 11, 13, 23, 25, 26, 28, 30, 52, 55], "test")
    copies = [str(put(f"images/copy of {n}.jpg", f"images/{n}.jpg")) for n in range(60)]
    for names in (numbered(60), copies + numbered(60)):
        splits = split_of(names)
        assert [splits[name] for name in names] == list(expected.values()) * (len(names) // 60)


@pytest.mark.parametrize(("dogs", "by_folder_too"), [(200, False), (900, True)])
def test_a_large_dataset_is_split_by_a_hash_of_names_or_paths_if_most_repeat(dogs, by_folder_too):
    names = numbered(1000, "cats")[::-1] + numbered(dogs, "dogs")
    for name, split in split_of(names).items():
        label = name if by_folder_too else Path(name).name
        hashes = {s: hashlib.sha256(f"{s}{label}".encode()).hexdigest() for s in ("test", "val")}
        assert split == next((s for s in hashes if hashes[s] < "0ccccccc"), "train")  # 5% of all


@pytest.mark.parametrize(("val", "tested"), [(3, "train"), (4, "val"), (80, "val")])
def test_a_missing_test_split_is_half_of_the_validation_photos_if_there_are_enough(val, tested):
    names = numbered(val, "val") + [f"train/t{number}.jpg" for number in range(20)]
    test = [name for name, split in split_of(names, names[:val]).items() if split == "test"]
    assert {Path(name).parent.name for name in test} == {tested}
    assert tested == "train" or 0.3 < len(test) / val < 0.8


@pytest.mark.parametrize(
    ("second", "limit", "expected"),  # each letter is a photo, and x is a copy of e
    [("fgh i j", 2, "abfg di ej"), ("eb f gda", 0, "bc f edag"), ("xf g h", 0, "abcf dg ehx")],
)
def test_each_dataset_has_the_limit_and_a_photo_is_held_out_if_any_copy_is(second, limit, expected):
    put("x.png", "e.png")
    for file, letters in {"one.csv": "abc d e", "two.csv": second}.items():
        splits = zip(("train", "val", "test"), letters.split(), strict=True)
        rows = [f"{put(n + '.png')},{file},{split}" for split, its in splits for n in its]
        put(file, "\n".join(["image,caption,split", *rows]))
    more = (str(Path("two.csv").resolve()), "one.csv")
    dataset = load_dataset(Config(data="one.csv", more_data=more, limit=limit))
    assert ["".join(p.path.stem for p in split) for split in dataset.values()] == expected.split()
    assert dataset["test"][0].captions == ["one.csv"] + ["two.csv"] * ("e" in second)


def test_the_commonest_words_are_kept_and_old_ids_stay():
    old = Vocabulary().extended(["b a a", "a b c"], 2)
    assert old.encode("a b c") == [3, 4, UNK] and old.decode([4, 3, PAD]) == "b a"
    assert old.extended(["c c a"], 2).encode("a b c") == [3, 4, 5]


def test_a_word_starts_from_the_mean_of_its_pieces_or_from_a_vector_like_berts(monkeypatch):
    pieces = ["snow", "##y", "dog", "t", "shirt", "cafe", "man", "##board", "##er", "s", "-", "'"]
    table = torch.tensor([[row, 100.0] for row in range(len(pieces))])
    bert = ({piece: row for row, piece in enumerate(pieces)}, table)
    monkeypatch.setattr("support.networks.bert_embeddings", lambda _: bert)
    rows = {"dog": 2, "snowy": 0.5, "t-shirt": 3.5, "café": 5, "man's": 7.5, "snowboarder": 5}
    *vectors, zebra = Vocabulary([*rows, "zebra"]).embeddings("minilm")[3:].tolist()
    assert vectors == [[row, 100] for row in rows.values()]
    assert zebra[1] == 100 and zebra[0] != 5.5  # BERT's mean, plus noise where BERT's rows differ


@pytest.mark.hub
def test_dog_starts_nearer_puppy_than_car():
    vocabulary = Vocabulary().extended(["dog puppy car truck man woman red blue run jump surf"], 99)
    vectors = F.normalize(pca(vocabulary.embeddings("minilm"), 8))
    dog, puppy, car = vectors[vocabulary.encode("dog puppy car")]
    assert dog @ puppy > dog @ car + 0.3


@pytest.mark.parametrize(
    ("counts", "ranked"),  # how many captions have each length; the longest allowed is 8
    [({5: 4, 4: 1, 6: 2, 8: 1}, [5, 6, 4, 8]), ({7: 200, 6: 1, 0: 9}, [7]), ({9: 1, 12: 1}, [8])],
    ids=["from a short one outwards", "never a rare or an absent one", "all are cut"],
)
def test_captions_are_written_only_at_lengths_that_training_captions_have(counts, ranked):
    captions = [[3] * length for length in Counter(counts).elements()]
    assert likely_lengths(captions, 8).tolist() == (ranked * 8)[:8]


RAMP = np.stack([*np.mgrid[:256, :256], np.zeros((256, 256))], axis=2).astype("u1")  # row, column


def test_the_views_are_the_photo_its_mirror_image_and_fixed_crops_of_four_fifths_or_more():
    photo, image = Photo("", put("a.jpg"), [], ""), Image.fromarray(RAMP)
    views = torch.stack([view_of(photo, image, view, 256) for view in range(40)]).int()
    assert (views[0].permute(1, 2, 0).numpy() == RAMP).all() and views[1].equal(views[0].flip(2))
    down, across, _ = (views[:, :, -1, -1] - views[:, :, 0, 0]).T / 255
    assert across.sign().tolist() == [1, -1] * 20 and 0.79 < down.min() < 0.83
    assert (down - across.abs()).abs().max() < 0.01 and len(views.unique(dim=0)) == 40
    assert view_of(photo, image, 7, 256).int().equal(views[7])


def examples(*caption_sets, views=1):
    """Photo i's view v has 10 i + v for its features and for its visual tokens."""
    photos = [Photo("", put(f"{i}.jpg"), texts, "") for i, texts in enumerate(caption_sets)]
    stored = [10 * i + torch.arange(views) for i in range(len(photos))]
    cached = {"features": stored, "cells": stored, "pixels": [torch.from_numpy(RAMP)] * len(photos)}
    vocabulary = Vocabulary().extended(sum(caption_sets, []), 99)
    return Examples(photos, cached, vocabulary, length=3), vocabulary


def test_a_batch_shuffles_up_to_five_of_each_photos_own_captions():
    image, text = examples(list("abcdefg"), ["h i"])[0].batch("t2i", 200)
    assert text[image == 10].unique(dim=0).tolist() == [[[10, 11, PAD]] + [[PAD] * 3] * 4]
    first_words = text[image == 0, :, 0]
    assert first_words[:, 0].unique().tolist() == list(range(3, 10))
    assert all(len(five.unique()) == 5 for five in first_words)


@pytest.mark.parametrize(("task", "odds"), [("i2t", [1, 3, 0]), ("t2i", [1, 1, 1])])
def test_captioning_draws_photos_by_their_captions_that_fit_and_painting_evenly(task, odds):
    image, text = examples(["a", "z z z z"], ["a", "b", "c"], ["z z z z"])[0].batch(task, 4000)
    ratios = (image // 10).bincount(minlength=3) / 4000
    assert ratios.tolist() == pytest.approx([x / sum(odds) for x in odds], abs=0.03)
    assert (text[..., 2] != PAD).any() == (task == "t2i")  # a cut caption is still a prompt


def test_long_captions_are_cut_and_kept_where_they_are_most():
    image, text = examples(["a"], ["z z z z"], ["z z z z"])[0].batch("i2t", 50)
    assert text[image == 20, 0].unique(dim=0).tolist() == [[3, 3, 3]]


@pytest.mark.parametrize(
    ("caption", "mirrored"),  # a vocabulary that lacks the other side must not name the wrong one
    [("left b right", "right b left"), ("a-left a-right", "a-right a-left"), ("left", "[UNK]")],
)
def test_left_and_right_change_places_in_mirrored_views(caption, mirrored):
    split, vocabulary = examples([caption], views=4)
    for image, text in (split.batch("i2t", 50), split.batch("t2i", 50)):
        said = dict(zip(image.tolist(), map(vocabulary.decode, text[:, 0].tolist()), strict=True))
        assert [said[view] for view in range(4)] == [caption, mirrored] * 2


def test_the_gan_rebuilds_the_view_that_the_tokens_are_of():
    split, _ = examples(["a"], ["b"], views=4)
    for cells, picture in zip(*split.gan_batch(20, 32), strict=True):
        photo, view = divmod(int(cells), 10)
        assert picture.equal(view_of(split.photos[photo], Image.fromarray(RAMP), view, 32) / 255)
