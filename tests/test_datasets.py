"""A dataset's folder -> the right file for each caption, and the right split for each photo."""

import hashlib
import json
from pathlib import Path
from unittest.mock import Mock

import pytest

import scenes
from cli.records import trained_on
from config import Config
from console import InputError
from data import Photo, load_dataset, read_captions, split_photos
from files import search
from files.runs import record_dataset
from run_folder import write_config


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")


def photos(*places):
    """Loading a dataset opens no photo, so any files will do, as long as they differ."""
    for place in places:
        put(f"set/{place}", place)


def table(place, captions):
    rows = [f"{name},{caption}" for name, caption in captions.items()]
    put(f"set/{place}", "\n".join(["file_name,text", *rows]))


def load(data="set", **settings):
    return load_dataset(Config(data=data, **settings))


def captions_by_file(data="set"):
    found = [photo for split in load(data).values() for photo in split]
    return {photo.path.relative_to("set").as_posix(): photo.captions for photo in found}


def files_by_split(dataset):
    return [[photo.path.read_text() for photo in split] for split in dataset.values()]


# Finding photos


@pytest.mark.parametrize(
    "written",
    ["p{}", "P{}.PNG", "Images/P{}.png", "/home/ann/toys/p{}.png", "C:\\Users\\ann\\p{}.png"],
)
def test_a_photo_is_found_without_its_suffix_case_or_folder(written):
    photos("images/p0.png", "images/p1.png")
    table("captions.csv", {written.format(0): "a ball", written.format(1): "a box"})
    assert captions_by_file() == {"images/p0.png": ["a ball"], "images/p1.png": ["a box"]}


def test_foreign_paths_tell_photos_of_one_name_apart_by_their_last_folders():
    photos("june/p.png", "july/p.png")
    table("captions.csv", {"D:\\toys\\june\\p.png": "a ball", "D:\\toys\\july\\p.png": "a box"})
    assert captions_by_file() == {"june/p.png": ["a ball"], "july/p.png": ["a box"]}


def test_two_spellings_of_a_name_are_one_photo():
    photos("p.png")
    table("captions.csv", {"p.png": "one", "P.PNG": "two", "p": "three"})
    assert captions_by_file() == {"p.png": ["one", "two", "three"]}


@pytest.mark.parametrize("start", ["", "/home/ann/"])
@pytest.mark.parametrize("twin_is_listed", [False, True])
def test_a_missing_photo_is_not_replaced_by_its_namesake(start, twin_is_listed, capsys):
    photos("july/p0.png", "june/p1.png")
    captions = {"june/p0.png": "a ball", "june/p1.png": "a box"}
    if twin_is_listed:
        captions["july/p0.png"] = "a cat"
    table("captions.csv", {start + name: caption for name, caption in captions.items()})
    del captions["june/p0.png"]
    assert captions_by_file() == {name: [caption] for name, caption in captions.items()}
    assert f"not found under set, skipped: {start}june/p0.png" in capsys.readouterr().err


def test_a_missing_folder_is_not_replaced_by_another():
    photos("july/p0.png", "may/p1.png")
    table("captions.csv", {"june/p0.png": "a ball", "may/p1.png": "a box"})
    assert captions_by_file() == {"may/p1.png": ["a box"]}


def test_one_file_that_two_foreign_paths_fit_alike_goes_to_neither(capsys):
    photos("p0.png", "p1.png")
    table("captions.csv", {"/a/p0.png": "a ball", "/b/p0.png": "a cat", "/a/p1.png": "a box"})
    assert captions_by_file() == {"p1.png": ["a box"]}
    assert "/a/p0.png (ambiguous)" in capsys.readouterr().err


def test_copies_of_a_photo_are_one_photo_and_different_files_are_ambiguous(capsys):
    photos("images/p0.png", "images/p1.png", "images/images/p1.png")
    put("set/images/images/p0.png", "images/p0.png")
    table("captions.csv", {"p0.png": "a ball", "p1.png": "a box"})
    assert captions_by_file() == {"images/p0.png": ["a ball"]}
    assert "p1.png (ambiguous)" in capsys.readouterr().err


def test_linked_folders_are_searched_and_loops_are_not():
    put("elsewhere/p.png", "a photo")
    table("captions.csv", {"p.png": "a ball"})
    try:
        Path("set/images").symlink_to(Path("elsewhere").resolve())
    except OSError:
        pytest.skip("links cannot be made here")
    for name in ("up", "again"):
        Path("elsewhere", name).symlink_to(Path("set").resolve())
    assert captions_by_file() == {"images/p.png": ["a ball"]}


def test_files_of_one_name_are_compared_once_for_all_the_photos_that_fit_them(monkeypatch, capsys):
    photos("p.png", *(f"{n}/photo.png" for n in range(50)))
    table("captions.csv", {"p.png": "a box"} | {f"/x/a{n}/photo.png": "a ball" for n in range(50)})
    looks = Mock(wraps=search.in_folder_of)
    monkeypatch.setattr(search, "in_folder_of", looks)
    assert captions_by_file() == {"p.png": ["a box"]}
    assert "50 photos not found" in capsys.readouterr().err
    assert looks.call_count == 50


# Which files hold the captions


@pytest.mark.parametrize(
    ("strays", "text"),
    [
        (["00000_stats.json", "00001_stats.json"], '{"count": 2, "status": {"success": 2}}'),
        (["dataset_config.json", "metadata.json"], '{"name": "toys", "licence": "free"}'),
        (["stats.csv"], "count,failed\n2,0"),
    ],
)
def test_a_file_without_captions_does_not_hide_text_files_beside_the_photos(strays, text, capsys):
    photos("00000/0.png", "00001/1.png")
    put("set/00000/0.txt", "a ball")
    put("set/00001/1.txt", "a box")
    for stray in strays:
        put(f"set/{stray}", text)
    assert captions_by_file() == {"00000/0.png": ["a ball"], "00001/1.png": ["a box"]}
    assert f"{strays[0]}: passed over" in capsys.readouterr().err


def test_a_broken_file_called_captions_is_refused_even_beside_text_files():
    photos("p.png")
    put("set/p.txt", "0 0.5 0.5 0.2 0.2")
    put("set/captions.csv", "Bild,Text\np.png,a ball")
    with pytest.raises(InputError, match="captions.csv, line 1"):
        load()


def test_a_raw_file_beside_its_jpeg_is_named_and_takes_nothing_from_it(capsys):
    photos("p.jpg", "p.dng")
    put("set/p.txt", "a ball")
    assert captions_by_file() == {"p.jpg": ["a ball"]}
    assert "p.dng: skipped, it cannot be read" in capsys.readouterr().err


def test_vizwizs_layout_is_found():
    for split in ("train", "val", "test"):
        photos(f"{split}/{split}.jpg")
        content = {"images": [{"id": 0, "file_name": f"{split}.jpg"}]}
        if split != "test":  # its captions are secret
            content["annotations"] = [{"image_id": 0, "caption": split}]
        put(f"set/annotations/{split}.json", json.dumps(content))
    assert files_by_split(load()) == [["train/train.jpg"], ["val/val.jpg"], []]


def test_a_text_file_beside_a_photo_holds_its_captions_one_a_line(capsys):
    photos("p0.png", "more/p0.JPG", "p2.png", "p3.png", "p4.png", "p4.jpg")
    put("set/p0.txt", "\ufeffa ball, red\r\n\r\na toy\r\n")
    put("set/p0.json", '{"width": 3}')
    put("set/more/p0.txt", "a box")
    put("set/p2.png.txt", "a cat")
    put("set/p4.txt", "a dog")
    put("set/README.txt", "my toys")
    assert captions_by_file() == {
        "p0.png": ["a ball, red", "a toy"],
        "more/p0.JPG": ["a box"],
        "p2.png": ["a cat"],
    }
    notes = capsys.readouterr().err
    assert "p3.png: skipped, there is no .txt" in notes
    assert "p4.jpg: skipped, another photo has the same .txt" in notes


def test_a_text_file_beside_a_photo_has_the_limit_of_any_caption():
    photos("p.png")
    put("set/p.txt", "a ball\n" + "x" * 20_001)
    with pytest.raises(InputError, match="p.txt, line 2: a caption of 20,001 characters"):
        load()


def test_a_caption_file_comes_before_text_files_beside_the_photos():
    photos("p.png")
    put("set/p.txt", "0 0.5 0.5 0.2 0.2")
    table("toys.csv", {"p.png": "a ball"})
    assert captions_by_file() == {"p.png": ["a ball"]}


def test_a_spreadsheet_and_the_hubs_description_are_no_caption_files():
    photos("p.png", "captions.xlsx", "dataset_infos.json")
    table("Captions.CSV", {"p.png": "a ball"})
    assert captions_by_file() == {"p.png": ["a ball"]}


@pytest.mark.parametrize("names", [("a.csv", "b.csv"), ("metadata.csv", "metadata.jsonl")])
def test_rival_caption_files_are_refused(names):
    for name in names:
        table(name, {"p.png": "a ball"})
    with pytest.raises(InputError, match=f"several caption files .{names[0]}, {names[1]}"):
        load()


def test_a_split_in_another_format_is_not_left_out_in_silence(capsys):
    photos("p.png", "test.jsonl")
    table("train.csv", {"p.png": "a ball"})
    load()
    assert "train.csv is read, and not test.jsonl" in capsys.readouterr().err


# Splits

SPLIT_NAMES = [("train", "val", "test"), ("Training", "dev", "eval"), ("train", "valid", "Testing")]
LAYOUTS = {  # the caption file, a photo's place, and its name in that file
    "metadata in each folder": ("{s}/metadata.csv", "{s}/{n}.png", "{n}.png"),
    "under data": ("data/{s}/metadata.csv", "data/{s}/images/{n}.png", "images/{n}.png"),
    "one metadata file": ("metadata.csv", "{s}/cats/{n}.png", "{s}/cats/{n}.png"),
    "folders of several words": ("metadata.csv", "{s}_images/{n}.png", "{s}_images/{n}.png"),
    "photos' own names": ("metadata.csv", "{s}-{n}.png", "{s}-{n}.png"),
    "bare names": ("captions.csv", "{s}/{s[0]}{s[1]}{n}.png", "{s[0]}{s[1]}{n}.png"),
    "foreign paths": ("captions.csv", "{s[0]}{s[1]}{n}.png", "/x/{s}/{s[0]}{s[1]}{n}.png"),
    "a file for each split": ("{s}.csv", "{s}/{n}.png", "{n}.png"),
    "such files under data": ("data/my_{s}_1.csv", "images/{s}/{n}.png", "{n}.png"),
}


@pytest.mark.parametrize("splits", SPLIT_NAMES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_photo_keeps_its_split_and_its_own_caption(layout, splits):
    file, place, name = LAYOUTS[layout]
    tables = {}
    expected = []
    for split, size in zip(splits, (8, 3, 4), strict=True):
        expected.append([place.format(s=split, n=n) for n in range(size)])
        photos(*expected[-1])
        rows = {name.format(s=split, n=n): expected[-1][n] for n in range(size)}
        tables.setdefault(file.format(s=split), {}).update(rows)
    for path, rows in tables.items():
        table(path, rows)
    dataset = load()
    assert files_by_split(dataset) == expected
    for split in dataset.values():
        assert all(photo.captions == [photo.path.read_text()] for photo in split)


@pytest.fixture
def same_names():
    for split in ("train", "val", "test"):
        photos(f"{split}/0.png", f"{split}/1.png")
        table(f"{split}.csv", {"0.png": f"{split} zero", "1.png": f"{split} one"})


def test_photos_of_one_name_in_several_splits_get_names_of_their_own(same_names):
    captions = {photo.name: photo.captions for photo in read_captions(Path("set"))}
    assert len(captions) == 6
    assert captions["test/0.png"] == ["test zero"]


def test_one_splits_file_finds_the_photos_of_that_split(same_names):
    assert list(captions_by_file("set/val.csv")) == ["val/0.png", "val/1.png"]


def test_a_missing_test_photo_is_not_replaced_by_a_training_photo(same_names):
    Path("set/test/0.png").unlink()
    assert captions_by_file()["train/0.png"] == ["train zero"]
    assert files_by_split(load())[2] == ["test/1.png"]


@pytest.mark.parametrize("column", ["split", "Subset"])
def test_a_photo_that_is_in_two_splits_is_not_trained_on(column, capsys):
    photos("a.png", "b.png", "c.png")
    rows = "a.png,one,train\na.png,two,test\nb.png,three,train\nc.png,four,val\nc.png,five,"
    put("set/captions.csv", f"image,caption,{column}\n{rows}")
    captions = [[photo.captions for photo in split] for split in load().values()]
    assert captions == [[["three"]], [["four", "five"]], [["one", "two"]]]
    assert "such as a.png, are in several splits" in capsys.readouterr().err


def test_a_lone_train_folder_gives_up_photos_for_the_other_splits():
    photos(*(f"{folder}/{n}.png" for folder in ("data/train", "unlabelled") for n in range(12)))
    table("data/train/metadata.csv", {f"{n}.png": "a ball" for n in range(12)})
    splits = files_by_split(load())
    assert all(splits)
    assert sorted(sum(splits, [])) == sorted(f"data/train/{n}.png" for n in range(12))


def test_a_test_folder_among_loose_photos_is_held_out():
    photos("a.png", "b.png", "test/a.png")
    table("metadata.csv", {"a.png": "one", "b.png": "two"})
    table("test/metadata.csv", {"a.png": "three"})
    assert files_by_split(load()) == [["a.png", "b.png"], [], ["test/a.png"]]


@pytest.mark.parametrize(
    "folders", [("test", "test"), ("test/cats", "test/dogs"), ("test_tubes", "flasks")]
)
def test_a_folder_that_only_sounds_like_a_split_is_none(folders):
    def held_out(folders):
        paths = [Path(folders[n % 2], f"{n}.png") for n in range(40)]
        dataset = split_photos([Photo(path.as_posix(), [], path=path) for path in paths], Path())
        return [photo.path.name for photo in dataset["test"]]

    assert held_out(folders) == held_out(("a", "b"))


def test_the_held_out_photos_never_change():
    """Runs are scored long after they were trained, so these must stay as they are."""
    dataset = split_photos([Photo("", [], path=Path(f"{n}.jpg")) for n in range(60)], Path())
    assert [photo.path.stem for photo in dataset["val"]] == ["24", "29"]
    assert [photo.path.stem for photo in dataset["test"]] == ["2", "5", "13"]


def split_of(names):
    dataset = split_photos([Photo(name, [], path=Path(name)) for name in names], Path())
    return {photo.name: split for split in dataset for photo in dataset[split]}


def split_by_hand(label):
    for split in ("test", "val"):
        if hashlib.sha256(f"{split}{label}".encode()).hexdigest() < "0ccccccc":  # 5% of all
            return split
    return "train"


@pytest.mark.parametrize("namesakes", [0, 1, 60])
def test_photos_whose_file_names_repeat_others_move_no_photo(namesakes):
    names = [f"images/{n}.jpg" for n in range(200)] + [f"more/{n}.jpg" for n in range(namesakes)]
    assert split_of(names) == {name: split_by_hand(Path(name).name) for name in names}


@pytest.mark.parametrize(
    "names",
    [
        [f"{n}/photo.jpg" for n in range(200)],
        [f"cats/{n}.jpg" for n in range(100)] + [f"dogs/{n}.jpg" for n in range(130)],
    ],
)
def test_where_most_file_names_repeat_the_folder_counts_too(names):
    assert split_of(names) == {name: split_by_hand(name) for name in names}


def test_a_tiny_dataset_that_grows_never_holds_out_a_photo_that_was_trained_on():
    names = [f"images/{n}.jpg" for n in range(80)]
    names.insert(12, "more/3.jpg")
    for size in range(8, len(names)):
        before, after = split_of(names[:size]), split_of(names[: size + 1])
        assert set(after.values()) == {"train", "val", "test"}
        assert all(after[name] == "train" for name in before if before[name] == "train")


def test_a_run_knows_the_pictures_that_it_trained_on_under_any_name():
    declare("one.csv", train="ab", val="c", test="d")
    dataset = load("set/one.csv")
    put("copy.png", "a.png")
    asked = [*dataset["val"], *dataset["test"], Photo("copy", [], path=Path("copy.png"))]
    assert trained_on(Path("run"), asked) is None
    write_config(Path("run"), Config())
    record_dataset(Path("run"), dataset)
    assert trained_on(Path("run"), asked) == 1
    assert trained_on(Path("run"), dataset["train"]) == 2
    put("run/dataset.json", "[")
    with pytest.raises(InputError, match="dataset.json: damaged"):
        trained_on(Path("run"), asked)


# Several datasets


def declare(place, **splits):
    rows = [f"{n}.png,{place} {n},{split}" for split, names in splits.items() for n in names]
    put(f"set/{place}", "\n".join(["image,caption,split", *rows]))
    photos(*(f"{n}.png" for names in splits.values() for n in names))


def stems(dataset):
    return ["".join(photo.path.stem for photo in split) for split in dataset.values()]


def test_the_limit_applies_to_each_dataset():
    declare("one.csv", train="abc", val="d", test="e")
    declare("two.csv", train="fgh", val="i", test="j")
    assert stems(load("set/one.csv", more_data=("set/two.csv",), limit=2)) == ["abfg", "di", "ej"]


def test_the_images_flag_applies_to_the_first_dataset():
    declare("two.csv", train="a", val="b", test="c")
    put("text/one.csv", "image,caption\nz.png,a zebra")
    put("pictures/z.png", "")
    dataset = load("text/one.csv", images="pictures", more_data=("set/two.csv",))
    assert stems(dataset) == ["za", "b", "c"]


def test_a_file_in_two_datasets_comes_once_and_is_held_out_if_either_holds_it_out():
    declare("one.csv", train="abc", val="d", test="e")
    declare("two.csv", train="eb", val="f", test="gda")
    other = str(Path("set/two.csv").resolve())
    dataset = load("set/one.csv", more_data=(other,))
    assert stems(dataset) == ["bc", "f", "egda"]
    assert dataset["train"][0].captions == ["one.csv b", "two.csv b"]
    assert stems(load("set/one.csv", more_data=(other,), limit=1)) == ["b", "f", "eg"]


def test_a_dataset_given_twice_is_that_dataset(own_photos):
    assert load("mine", more_data=("mine",)) == load("mine")


@pytest.mark.parametrize(("format_1", "drawn"), [(False, ["train"]), (True, [])])
def test_only_the_training_scenes_of_a_new_run_get_drawn_captions(format_1, drawn, monkeypatch):
    monkeypatch.setattr(scenes, "drawn_captions", lambda _: ["drawn"])
    dataset = load("", limit=1, format_1=format_1)
    assert [split for split, (photo,) in dataset.items() if photo.captions == ["drawn"]] == drawn
