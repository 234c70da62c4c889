"""data.py: splits, words and batches. test_readers.py has the formats that datasets come in."""

import hashlib
import json
from collections import Counter
from pathlib import Path

from config import MASK, PAD, UNK, Config

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import data
from data import Examples, Vocabulary, load_dataset, split_words
from model import pca
from support.bert import bert_pieces
from support.readers.records import Photo


def put(name, content=None):
    """Splitting opens no photo, so any file will do. Those with the same content are copies."""
    path = Path(name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content or name)
    return path


def numbered(count, folder="images"):
    return [f"{folder}/{number}.jpg" for number in range(count)]


def split_of(names, **declared):
    """Each photo's split. `declared` names the photos that the dataset itself has put in one."""
    own = {name: split for split in declared for name in declared[split]}
    photos = [Photo(name, [], own.get(name, ""), path=put(name)) for name in names]
    return {photo.name: split for split, its in data.split_photos(photos).items() for photo in its}


def split_by_hand(label):
    for split in ("test", "val"):
        if hashlib.sha256(f"{split}{label}".encode()).hexdigest() < "0ccccccc":  # 5% of all
            return split
    return "train"


def declare(file, **splits):
    """A caption file that names its splits. Each letter is a photo."""
    rows = [f"{put(n + '.png')},{file} {n},{split}" for split in splits for n in splits[split]]
    put(file, "\n".join(["image,caption,split", *rows]))


def stems(first, *more, **settings):
    dataset = load_dataset(Config(data=first, more_data=more, **settings))
    return ["".join(photo.path.stem for photo in photos) for photos in dataset.values()]


# Splits


@pytest.mark.parametrize(
    ("photos", "test"), [(1, 0), (2, 0), (3, 1), (6, 2), (20, 4), (60, 12), (150, 30), (300, 30)]
)
def test_a_small_dataset_holds_out_thirty_photos_to_test_on_or_up_to_a_fifth(photos, test):
    sizes = Counter(split_of(numbered(photos)).values())
    assert sizes["test"] == test and sizes["train"] > 0
    assert sizes["val"] >= min(2, (photos - test) // 3)


def test_the_held_out_photos_never_change():
    """Runs are scored long after they were trained, so these must stay as they are."""
    splits = list(split_of(numbered(60)).items())
    val, test = ([int(Path(n).stem) for n, its in splits if its == s] for s in ("val", "test"))
    assert val == [24, 29]
    assert test == [2, 5, 6, 11, 13, 23, 25, 26, 28, 30, 52, 55]


@pytest.mark.parametrize(
    ("names", "by_folder_too"),
    [
        pytest.param(numbered(1000), False, id="as they are"),
        pytest.param(numbered(1200)[::-1], False, id="more, in another order"),
        pytest.param(numbered(1000) + numbered(200, "more"), False, id="some names repeat"),
        pytest.param(numbered(400, "cats") + numbered(500, "dogs"), True, id="most names repeat"),
        pytest.param([f"{n}/photo.jpg" for n in range(900)], True, id="all have one name"),
    ],
)
def test_a_large_dataset_is_split_by_a_hash_of_each_name_alone(names, by_folder_too):
    labels = {name: name if by_folder_too else Path(name).name for name in names}
    assert split_of(names) == {name: split_by_hand(labels[name]) for name in names}


def test_from_150_photos_on_a_dataset_that_grows_never_tests_on_a_photo_that_was_trained_on():
    before = split_of(numbered(150))
    for size in (151, 160, 200, 400, 800):
        after = split_of(numbered(size))
        assert all(after[name] != "test" for name in before if before[name] == "train")
        before = after


@pytest.mark.parametrize(("val", "tested"), [(3, "train"), (4, "val"), (80, "val")])
def test_a_missing_test_split_is_half_of_the_validation_photos_if_there_are_enough(val, tested):
    names = numbered(val, "val") + [f"train/t{number}.jpg" for number in range(20)]
    splits = split_of(names, val=names[:val])
    test = [name for name in names if splits[name] == "test"]
    assert {Path(name).parent.name for name in test} == {tested}
    assert tested == "train" or 0.3 < len(test) / val < 0.8
    assert "val" in splits.values()


def test_a_photo_and_its_copies_are_in_one_split_and_move_no_other():
    names = numbered(40)
    copies = {f"images/copy of {Path(name).name}": name for name in names}
    for copy, name in copies.items():
        put(copy, name)
    alone = split_of(names)
    assert split_of([*copies, *names]) == alone | {copy: alone[copies[copy]] for copy in copies}


def test_a_copy_of_a_test_photo_is_not_trained_on_whatever_the_dataset_says(capsys):
    put("x.png", "d.png")
    declare("one.csv", train="xab", val="c", test="ed")
    assert stems("one.csv") == ["ab", "c", "edx"]
    assert "1 photos are held out" in capsys.readouterr().err
    assert stems("one.csv", limit=1) == ["a", "c", "e"]


@pytest.mark.parametrize(
    ("second", "limit", "expected"),
    [
        ({"train": "fgh", "val": "i", "test": "j"}, 2, ["abfg", "di", "ej"]),
        ({"train": "abc", "val": "d", "test": "e"}, 0, ["abc", "d", "e"]),
        ({"train": "eb", "val": "f", "test": "gda"}, 0, ["bc", "f", "edag"]),
        ({"train": "eb", "val": "f", "test": "gda"}, 1, ["b", "f", "eg"]),
    ],
)
def test_each_dataset_has_the_limit_and_a_file_in_two_is_held_out_if_either_says_so(
    second, limit, expected
):
    declare("one.csv", train="abc", val="d", test="e")
    declare("two.csv", **second)
    assert stems("one.csv", str(Path("two.csv").resolve()), limit=limit) == expected


def test_a_file_in_two_datasets_has_the_captions_of_both_once():
    declare("one.csv", train="a", val="b", test="c")
    declare("two.csv", train="a", val="b", test="c")
    (photo,) = load_dataset(Config(data="one.csv", more_data=("two.csv", "one.csv")))["train"]
    assert photo.captions == ["one.csv a", "two.csv a"]


def test_photos_elsewhere_need_the_images_flag_which_is_for_the_first_dataset(cli):
    put("text/one.csv", "image,caption\nz.png,a zebra")
    put("pictures/z.png")
    declare("two.csv", train="a", val="b", test="c")
    cli("data", "text/one.csv", fails="name their folder with --images")
    lines = cli("data", "text/one.csv", "two.csv", "--images", "pictures").out.splitlines()
    assert [Path(json.loads(line)["image"]).stem for line in lines] == list("zabc")


def test_what_the_command_prints_is_a_dataset_whose_splits_are_fixed(cli, own_photos):
    (own_photos / "3.jpg").unlink()
    with open(own_photos / "metadata.jsonl", "a") as file:
        file.write('{"file_name": "4.jpg", "text": ["", " . "]}')
    printed, notes, _ = cli("data", own_photos)
    rows = list(map(json.loads, printed.splitlines()))
    assert len(rows) == 19 and list(rows[0]) == ["image", "split", "captions"]
    assert {row["split"] for row in rows} == {"train", "val", "test"}
    assert "2 captions without words" in notes and "1 photos not found" in notes
    assert cli("data", put("elsewhere/all.jsonl", printed)).out == printed
    fewer = "".join(printed.splitlines(keepends=True)[10:])
    assert cli("data", put("elsewhere/fewer.jsonl", fewer)).out == fewer


def test_cocos_own_layout_halves_its_validation_photos(real_data):
    train, val, test = load_dataset(Config(data=str(real_data / "coco/annotations"))).values()
    assert [photo.path.parent.name for photo in train] == ["train2017"] * 80
    assert len(val) + len(test) == 79 and min(len(val), len(test)) > 25


def test_left_and_right_change_places_in_a_mirror_image():
    mirrored = data.mirror_image(Photo("", ["Left of a bright cup, top right"]))
    assert mirrored.mirrored and mirrored.captions == ["right of a bright cup, top left"]


# Words

LANGUAGES = {  # each caption as it is typed, and its words with a bar between them
    "नीली गेंद पानी में है": "नीली|गेंद|पानी|में|है",
    "நாய் ஓடுகிறது": "நாய்|ஓடுகிறது",
    "سگ می\u200cدود": "سگ|می\u200cدود",
    "ශ්\u200dරී ලංකා": "ශ්\u200dරී|ලංකා",
    "개가 공원에서 달린다": "개가|공원에서|달린다",
    "iki kırmızı top": "iki|kırmızı|top",
    "一只dog在跑": "一|只|dog|在|跑",
    "12个人和a red car": "12|个|人|和|a|red|car",
    "人々がボールを見る": "人|々|が|ボ|ー|ル|を|見|る",
    "𠮷葛\U000e0100": "𠮷|葛\U000e0100",
    "สุนัขวิ่ง": "สุ|นั|ข|วิ่|ง",
    "ໝາແລ່ນ": "ໝ|າ|ແ|ລ່|ນ",
    "ឆ្កែរត់": "ឆ្|កែ|រ|ត់",
    "ခွေးပြေး": "ခွေး|ပြေး",
}


@pytest.mark.parametrize("caption", LANGUAGES)
def test_words_keep_their_marks_and_come_back_as_typed(caption):
    assert split_words(caption) == LANGUAGES[caption].split("|")
    vocabulary = Vocabulary().extended([caption], 99)
    assert vocabulary.decode(vocabulary.encode(caption)) == caption


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ('The man \'s "T-shirt",\ncafe\u0301 🙂.', "the man's t-shirt café"),
        ("A snowy snowboarder\u2019s hat", "a snowy snowboarder's hat"),
        ("狗，跑。・है। ខ។ dog❤\ufe0f", "狗 跑 है ខ dog"),
        ("İki I\u0307KI\u0307 iki", "iki iki iki"),
        ("a [SEP] [PAD] [UNK]", "a sep pad unk"),  # so no caption spells a special token
    ],
)
def test_words_lose_case_punctuation_and_emoji_in_any_script(caption, words):
    assert split_words(caption) == words.split()


def test_the_commonest_words_are_kept_and_old_ids_stay():
    old = Vocabulary().extended(["b a a", "a b c"], 2)
    assert old.encode("a b c") == [3, 4, UNK]
    assert old.is_word().tolist() == [False, False, False, True, True]
    assert old.extended(["c c a"], 2).encode("a b c") == [3, 4, 5]


def test_padding_is_not_written_and_a_mask_among_characters_has_no_spaces_around_it():
    assert Vocabulary("一狗").decode([3, MASK, 4, PAD]) == "一[MASK]狗"


@pytest.mark.parametrize(
    ("word", "pieces"),
    [
        ("snowboarder", ["snow", "##board", "##er"]),
        ("snowy", ["snowy"]),
        ("s" * 100, ["s"] + ["##s"] * 99),
        ("s" * 101, ["s" * 101]),
    ],
    ids=["the longest first", "no spelling", "100 letters", "too long to search"],
)
def test_word_pieces_are_found_as_bert_finds_them(word, pieces):
    known = dict.fromkeys(["s", "snow", "##s", "##b", "##board", "##er"], 0)
    assert bert_pieces(word, known) == pieces


def test_a_word_starts_from_the_mean_of_its_pieces_or_from_a_vector_like_berts(monkeypatch):
    pieces = ["snow", "##y", "dog", "t", "shirt", "cafe", "man", "##board", "##er", "s", "-", "'"]
    put("vocab.txt", "\n".join(pieces))
    table = torch.tensor([[row, 100.0] for row in range(len(pieces))])
    save_file({"embeddings.word_embeddings.weight": table}, "model.safetensors")
    monkeypatch.setattr("support.bert.hub_file", lambda _, name: name)

    rows = {"dog": 2, "snowy": 0.5, "t-shirt": 3.5, "café": 5, "man's": 7.5, "snowboarder": 5}
    *vectors, zebra = Vocabulary([*rows, "zebra"]).embeddings("minilm")[3:].tolist()
    assert vectors == [[row, 100] for row in rows.values()]
    assert zebra[1] == 100 and zebra[0] != 5.5  # BERT's mean, plus noise where BERT's rows differ


@pytest.mark.hub
def test_dog_starts_nearer_puppy_than_car():
    words = "dog puppy car truck man woman red blue run jump snowboarder"
    vocabulary = Vocabulary(words.split())
    vectors = F.normalize(pca(vocabulary.embeddings("minilm"), 8))
    dog, puppy, car = vectors[vocabulary.encode("dog puppy car")]
    assert dog @ puppy > dog @ car + 0.3


@pytest.mark.hub
def test_a_word_that_bert_splits_starts_nearest_to_a_related_word():
    related = {
        "t-shirt": {"shirt", "sweater", "jacket"},
        "café": {"restaurant", "coffee"},
        "man's": {"man"},
        "snowboarder": {"snow", "skier", "surfer"},
    }
    others = "dog cat car bus tree grass water beach red blue runs jumps girl child ball street sky"
    known = sorted(set(others.split()).union(*related.values()))
    vectors = F.normalize(pca(Vocabulary([*known, *related]).embeddings("minilm"), 192))[3:]
    for word, vector in zip(related, vectors[len(known) :], strict=True):
        assert known[(vectors[: len(known)] @ vector).argmax()] in related[word], word


@pytest.mark.parametrize(
    ("lengths", "ranked"),
    [([5, 5, 5, 5, 2, 2, 6], [5, 2, 6, 4, 3, 1]), ([9, 10], [4, 3, 2, 1])],
    ids=["all fit", "all are cut"],
)
def test_lengths_are_ranked_by_how_many_captions_have_them_and_then_by_distance(lengths, ranked):
    assert data.likely_lengths(Counter(lengths), len(ranked)).tolist() == ranked


# Batches


def test_pad_cuts_and_fills():
    assert data.pad([[5], [5, 6, 7]], 2, rows=3).tolist() == [[5, PAD], [5, 6], [PAD, PAD]]


def test_a_batch_shuffles_up_to_five_captions_of_each_photo():
    examples = Examples([], [], [[[word] for word in range(3, 10)], [[4, 5]]], torch.empty(2, 64))
    batches = [examples.text([0, 1], length=4) for _ in range(40)]
    assert {batch[0, 0, 0].item() for batch in batches} == set(range(3, 10))
    assert all(len(batch[0, :, 0].unique()) == 5 for batch in batches)
    assert batches[0][1].tolist() == [[4, 5, PAD, PAD]] + [[PAD] * 4] * 4


def test_each_epoch_shows_every_photo_once_and_batches_can_start_anywhere():
    examples = {"t2i": Examples([], [], [[]] * 10, torch.arange(10))}
    schedule = [(number, "t2i") for number in range(5)]
    randomness = torch.get_rng_state()
    batches = list(data.batches(examples, schedule, 4, 0, torch.device("cpu")))
    assert torch.get_rng_state().equal(randomness)
    assert all(cells.tolist() == indices for indices, cells in batches)
    seen = [index for indices, _ in batches for index in indices]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10)) and seen[:10] != seen[10:]
    assert data.batch_indices(10, 4, 3, seed=0) == seen[12:16] != data.batch_indices(10, 4, 3, 1)
