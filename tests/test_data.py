import json
from pathlib import Path

import pytest

from config import Config
from console import InputError
from data import Photo, batch_indices, caption_batch, load_dataset, read_captions, split_photos
from files import write

A1, A2, B1 = 'A dog, "Rex", runs', "Un café 🙂", "A cat; [SEP] asleep"
QUOTED = '"A dog, ""Rex"", runs"'
ROWS = [("a.jpg", A1), ("a.jpg", A2), ("b.jpg", B1)]
FORMATS = {
    "coco.json": json.dumps(
        {
            "images": [{"id": 1, "file_name": "a.jpg"}, {"id": 2, "file_name": "b.jpg"}],
            "annotations": [
                {"image_id": 1 + (name == "b.jpg"), "caption": text} for name, text in ROWS
            ],
        },
        indent=1,
    ),
    "karpathy.json": json.dumps(
        {"images": [{"filename": name, "sentences": [{"raw": text}]} for name, text in ROWS]}
    ),
    "Flickr8k.token.txt": f"a.jpg#0\t{A1}\na.jpg#1\t{A2}\nb.jpg#0\t{B1}\n",
    "captions.txt": f"image,caption\na.jpg,{QUOTED}\na.jpg,{A2}\nb.jpg,{B1}\n",
    "results.csv": "image_name| comment_number| comment\n"
    f"a.jpg| 0| {A1}\na.jpg| 1| {A2}\nb.jpg| 0| {B1}\n",
    "metadata.csv": f'file_name,text\na.jpg, {QUOTED}\na.jpg,"Un\ncafé 🙂"\nb.jpg,{B1}',
    "excel.csv": "\ufeff;\r\nCaption;File Name\r\n"
    f'{QUOTED};a.jpg\r\n;\r\n\r\n{A2};a.jpg\r\n"{B1}";b.jpg\r\n',
    "sheet.tsv": f"IMAGE\tCAPTION\na.jpg\t{A1}\na.jpg\t{A2}\nb.jpg\t{B1}\n",
    "metadata.jsonl": "\n".join(
        json.dumps({"file_name": name, "text": text}) for name, text in ROWS
    ),
    "sampled.txt": json.dumps({"image": "a.jpg", "captions": [A1, A2]})
    + f'\n\n{{"image": "b.jpg", "captions": ["{B1}"]}}',
}


def read(name, text):
    write(Path(name), text.encode() if isinstance(text, str) else text)
    return {photo.name: photo.captions for photo in read_captions(Path(name))}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_captions(name):
    assert read(name, FORMATS[name]) == {"a.jpg": [A1, A2], "b.jpg": [B1]}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "results.csv",
            "image_name| comment_number| comment\na.jpg| 0| good\nb.jpg| 4   A dog runs .\n",
        ),
        ("x.csv", "image,caption\na.jpg,good\nb.jpg,a dog, running\n"),
        ("x.token", "a.jpg#0\tgood\n\nb.jpg a dog\n"),
        ("x.jsonl", '{"image": "a.jpg", "text": "good"}\n\n{"image": "b.jpg", "te'),
        ("x.jsonl", '{"image": "a.jpg", "text": "good"}\n\n{"image": "b.jpg", "text": null}'),
    ],
)
def test_a_broken_row_is_skipped_with_its_line_number(name, text, capsys):
    assert read(name, text) == {"a.jpg": ["good"]}
    assert f"{name}, line 3: skipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no captions"),
        ("a.jpg,a dog\n", "first row must name"),
        ("image,caption,caption\na.jpg,x,y\n", "once"),
        ('image,caption\na.jpg,"a dog\nb.jpg,a cat\n', "unbalanced quotes"),
        ("image,caption\na.jpg,café".encode("cp1252"), "as UTF-8"),
        ('{"images": [', "JSONDecodeError"),
        ('{"images": [], "annotations": [{"image_id": 1, "bbox": []}]}', "not a caption file"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused(text, cause):
    with pytest.raises(InputError, match=f"bad.txt.*{cause}"):
        read("bad.txt", text)


def test_missing_photos_and_empty_captions_are_counted(own_photos, capsys):
    (own_photos / "3.jpg").unlink()
    with open(own_photos / "metadata.jsonl", "a") as file:
        file.write('{"file_name": "4.jpg", "text": ["", " . "]}')
    dataset = load_dataset(Config(data="mine"))
    assert sum(map(len, dataset.values())) == 19 and all(dataset.values())
    notes = capsys.readouterr().err
    assert (
        "2 captions without words" in notes and "1 photos not found" in notes and "3.jpg" in notes
    )


def test_photos_of_one_name_in_many_folders_are_told_apart():
    for number in range(1, 40):
        write(Path(f"{number}/photo.png"), b"")
    write(
        Path("c.csv"),
        "\n".join(
            ["image,caption", *(f"{number}/photo.png,a dog" for number in range(40))]
        ).encode(),
    )
    dataset = load_dataset(Config(data="c.csv"))
    assert all(dataset.values()) and len(dataset["train"]) > 30
    write(Path("two.csv"), b"image,caption\n0/photo.png,a cat\n1/photo.png,a dog")
    for number in range(2, 40):
        Path(f"{number}/photo.png").unlink()
    assert [photo.captions for photo in load_dataset(Config(data="two.csv"))["train"]] == [
        ["a dog"]
    ]


def test_a_files_name_tells_its_split_by_whole_words():
    for split in (splits := ("test", "train")):
        write(Path(f"set/festival_{split}.csv"), f"image,caption\n{split}.jpg,a stage".encode())
    assert [(photo.name, photo.split) for photo in read_captions(Path("set"))] == [
        (f"{s}.jpg", s) for s in splits
    ]


def test_photos_elsewhere_need_the_images_flag(own_photos):
    write(Path("text/x.jsonl"), (own_photos / "metadata.jsonl").read_bytes())
    with pytest.raises(InputError, match="text: none of the photos.*--images"):
        load_dataset(Config(data="text/x.jsonl"))
    assert load_dataset(Config(data="text/x.jsonl", images="mine")) == load_dataset(
        Config(data="mine")
    )


def test_the_held_out_share_is_stable_when_photos_are_added_or_reordered():
    photos = [Photo(f"{n}.jpg", [], path=Path(f"{n}.jpg")) for n in range(2000)]
    few, many = split_photos(photos[:1000], Path()), split_photos(photos[::-1], Path())
    for split in ("val", "test"):
        assert 30 < len(few[split]) < 70
        assert {photo.name for photo in few[split]} <= {photo.name for photo in many[split]}


@pytest.mark.parametrize(
    ("data", "sizes"),
    [
        ("flickr8k", [6000, 691, 1000]),
        ("flickr8k/Flickr8k.token.txt", [6000, 691, 1000]),
        ("coco", [100, 20, 39]),
    ],
)
def test_real_datasets_keep_their_own_splits(real_data, data, sizes):
    assert [
        len(photos) for photos in load_dataset(Config(data=str(real_data / data))).values()
    ] == sizes


def test_cocos_own_layout_halves_its_validation_photos(real_data):
    dataset = load_dataset(Config(data=str(real_data / "coco/annotations")))
    assert {photo.path.parent.name for photo in dataset["train"]} == {"train2017"} and len(
        dataset["train"]
    ) == 80
    assert len(dataset["val"]) + len(dataset["test"]) == 79 and len(dataset["test"]) > 25


def test_each_epoch_shows_every_photo_once():
    seen = [index for number in range(5) for index in batch_indices(10, 4, number, seed=0)]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10)) and seen[:10] != seen[10:]


def test_a_batch_shuffles_up_to_five_captions_of_each_photo():
    batches = [caption_batch([[[n] for n in range(3, 10)], [[4, 5]]], 4) for _ in range(40)]
    assert {batch[0, 0, 0].item() for batch in batches} == set(range(3, 10))
    assert all(len(batch[0, :, 0].unique()) == 5 for batch in batches)
    assert batches[0][1].tolist() == [[4, 5, 0, 0]] + [[0] * 4] * 4
