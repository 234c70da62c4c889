"""A dataset as people save it gives the right captions, photos and splits, or a clear refusal."""

import json
import os
from pathlib import Path

import pytest
from PIL import Image

import data
from support.console import InputError
from support.readers.datasets import read_dataset
from support.readers.folders import find_photos
from support.readers.layouts import read_captions
from support.readers.prompts import read_prompts
from support.readers.scoring import picture_sides, read_scored
from support.writes import save


@pytest.fixture(autouse=True)
def fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(files, photos=""):
    """Reading a dataset opens no photo, so any files will do, as long as they differ."""
    for place, text in ({name: name for name in photos.split()} | files).items():
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        Path(place).write_bytes(text.encode() if isinstance(text, str) else text)


def table(*rows):
    return "\n".join(["image,caption", *rows])


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def coco(name, *captions, **more):
    annotations = [{"image_id": 1, "caption": caption} | more for caption in captions]
    return json.dumps({"images": [{"id": 1, "file_name": name}], "annotations": annotations})


def read(text):
    put({"c.txt": text})
    return {photo.name: photo.captions for photo in read_captions(Path("c.txt"))}


def read_cell(cell):
    return read(table('a.jpg,"{}"'.format(cell.replace('"', '""'))))["a.jpg"]


def found(path=".", images=""):
    """A line for each photo: its file, its split if the dataset declares one, and its captions."""
    photos = read_dataset(Path(path), images)
    told = (f"{p.path.as_posix()} {p.split or '-'} {'|'.join(p.captions)}" for p in photos)
    return sorted(told)


# One caption file

CLEAN = {"a.jpg": ["a red ball"], "b.jpg": ["a blue box"]}
ROWS = "a.jpg,a red ball\nb.jpg,a blue box\n"
TABLE = f"image,caption\n{ROWS}"
RECORDS = [{"image": name, "text": text} for name, [text] in CLEAN.items()]
KARPATHY = [{"filename": name, "sentences": [{"raw": text}]} for name, [text] in CLEAN.items()]
SAVED = {
    "title rows": f"Toys; second batch\nexported 3 March\n\n{TABLE}",
    "title in brackets": f"[draft] toys\n{TABLE}",
    "title that names a column": f"Photo\n{TABLE}",
    "separator line": "sep=;\n" + TABLE.replace(",", ";"),
    "groups above the header": f"Files,Annotations\n{TABLE}",
    "two rows of header": f"Photo,Caption\nfile name,text\n{ROWS}",
    "code fence": f"```csv\n{TABLE}```\n",
    "two files joined": "".join(f"\ufeffimage,caption\n{row}\n" for row in ROWS.splitlines()),
    "Markdown": "| image | caption |\n|---|---|\n| a.jpg | a red ball |\n| b.jpg | a blue box |\n",
    "pandas' index": ",ImageName,Text\n0,a.jpg,a red ball\n1,b.jpg,a blue box\n",
    "carriage returns": TABLE.replace("\n", "\r"),
    "Flickr30k": "image_name| n| comment\na.jpg| 0| a red ball\nb.jpg| 0| a blue box",
    "a huge other cell": f"image,caption,png\na.jpg,a red ball,{'x' * 500_000}\nb.jpg,a blue box",
    "titled token file": "Toys\na.jpg#0\ta red ball\nb.jpg#0 \ta blue box\n",
    "fenced JSON lines": f"```json\n{lines(*RECORDS)}```\n",
    "JSON list": json.dumps(RECORDS, indent=1),
    "half an emoji": lines(*RECORDS).replace("ball", "ball \\ud83d"),
    "Karpathy": json.dumps({"images": KARPATHY}),
    "keyed lists": json.dumps(CLEAN, indent=1),
    "keyed texts": json.dumps({name: text for name, [text] in CLEAN.items()}),
    "keyed objects": json.dumps({n: {"captions": c, "image_id": None} for n, c in CLEAN.items()}),
    "keyed lists of objects": json.dumps({n: [{"text": c}] for n, [c] in CLEAN.items()}),
    "keyed by number": json.dumps(dict(enumerate(RECORDS))),
    "under one key": json.dumps({"data": RECORDS}),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_as_a_clean_one(form):
    assert read(SAVED[form]) == CLEAN


@pytest.mark.parametrize(
    ("text", "captions"),
    [
        ("image,caption,caption 2,caption 3\na.jpg,one,,three", ["one", "three"]),
        ("image,Caption_1,Caption_2,Caption_3\na.jpg,,two", ["two"]),
        ("image,text,text.1\na.jpg,one,two", ["one", "two"]),
        (lines({"image": "a.jpg", "text1": "one", "text2": None, "text3": "3"}), ["one", "3"]),
        (table('a.jpg,"a dog,\nwet, and 2, tired"'), ["a dog, wet, and 2, tired"]),
        ('image\ttext\na.jpg\t"Stop" it says\na.jpg\t"a box', ['"Stop" it says', '"a box']),
        ("image,text,is_rejected\na.jpg,a dog,False\na.jpg,asdf,True", ["a dog"]),
        (table(".\\a.jpg,one", "./a.jpg,two"), ["one", "two"]),
        (coco("a.jpg", "one", None, "two", is_precanned=False), ["one", "two"]),
    ],
)
def test_a_photos_captions_may_stand_in_several_rows_or_columns(text, captions):
    assert read(text) == {"a.jpg": captions}


@pytest.mark.parametrize(
    "cell",
    [
        """['a dog, wet', "a cat's 🙂"]""",
        """['a dog, wet'\n "a cat's 🙂"]""",
        """('a dog, wet', "a cat's 🙂")""",
        json.dumps(["a dog, wet", "a cat's 🙂"]),
    ],
)
def test_a_list_printed_into_a_cell_is_several_captions(cell):
    assert read_cell(cell) == ["a dog, wet", "a cat's 🙂"]


@pytest.mark.parametrize(
    "caption",
    [
        *("[blurred] a dog", "an <unk> dog", "x <a dog> and 1 < 2", "pens&notes"),
        *("start of a race near its end", "a sign says [END] in red"),
        *("नीली गेंद पानी में है", "白色背景上有一个红色的球。", "می\u200cرود"),
    ],
)
def test_plain_text_comes_back_as_typed(caption):
    assert read_cell(caption) == [caption]


@pytest.mark.parametrize(
    "cell",
    [
        *("<b>a red</b>&nbsp;ball<br>", '<p class="x">a r<i>e</i>d<BR/>ball</p>'),
        *("&lt;b&gt;a&#32;red ball", "&amp;lt;b&amp;gt;a red ball", "\x1b[31ma red ball\x1b[0m"),
        *("<START>a red ball<END> <pad> <pad>", "<s> a red ball </s>", "[CLS] a red ball [SEP]"),
        *("<b><sos> a red ball <eos></b>", "startseq a red ball endseq"),
        *("<|startoftext|>a red ball<|endoftext|>", "a red ball\nNegative prompt: blurry"),
    ],
)
def test_markup_is_removed_and_noted(cell, capsys):
    assert read_cell(cell) == ["a red ball"]
    assert f"line 2: markup removed: {cell!r}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "note"),
    [
        (SAVED["title rows"], "2 lines above the header passed over: 'Toys; second batch'"),
        (f"{TABLE}c.jpg,\"['a dog', 'a c\"", "line 4: skipped, its caption is a broken list"),
        (f"{TABLE}c.jpg, . ", "1 captions without words dropped"),
        (TABLE + "c.jpg,a dog, wet\n" * 9, "'c.jpg,a dog, wet'\nand 6 more, 9 in all: skipped"),
        (TABLE.replace("caption", "caption,").replace("box", "box, wet"), "line 3: a cell in a"),
        (lines(*RECORDS, {"image": "c.jpg", "text": None}), "line 3: skipped, its caption is miss"),
        (lines(*RECORDS, {"image": "c\0.jpg", "text": "a"}), "line 3: skipped, no file can have"),
        (lines(*RECORDS, {"image": "c\ud83d", "text": "a"}), "line 3: skipped, no file can have"),
        (lines(*RECORDS, RECORDS[0] | {"is_precanned": True}), "skipped, its caption is marked"),
        (lines(*RECORDS) + '{"image": "c.jpg", "te', "line 3: skipped, broken JSON"),
    ],
)
def test_what_is_left_out_is_noted_with_its_line(text, note, capsys):
    assert read(text) == CLEAN
    assert note in capsys.readouterr().err


def test_the_source_names_the_columns_read_and_their_lookalikes():
    read("image,caption_1,caption_2,caption_de,description,width\na.jpg,one,two,eins,x,3\n")
    assert read_captions(Path("c.txt"))[0].source == (
        'c.txt: photos in column "image", captions in "caption_1", "caption_2"; '
        'not read: "description", "caption_de"'
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no captions"),
        (f"{ROWS}image,caption\nz.jpg,a zebra\n", "line 1: .*'a.jpg,a red ball'"),
        (f"\nBild,Beschreibung\n{ROWS}", "line 2: .*'Bild,Beschreibung'"),
        (f"image,Beschreibung\n{ROWS}", "line 1: .*no column of captions.*'image,Beschreibung'"),
        ("image,caption,Caption\na.jpg,x,y\n", "line 1: .*once"),
        (table("a.jpg,a cat", 'b.jpg,"a dog', "c.jpg,a cat"), "line 3: unbalanced quotes"),
        ('[\n{"image": "a.jpg", "text": "a dog"},\n{"image": oops}\n]', "line 3: .*oops"),
        (table("a.jpg,un café").encode("cp1252"), "line 2: .*save it as UTF-8.*CSV UTF-8"),
        (TABLE.encode("utf-16"), "line 1: .*save it as UTF-8"),
        (TABLE.encode("utf-16-le"), "line 1: .*save it as UTF-8"),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused_with_its_line(text, cause):
    with pytest.raises(InputError, match=f"^c.txt.*{cause}"):
        read(text)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("suffix", [".jpg", ""])
def test_rows_between_two_stray_quotes_are_refused_at_the_first(delimiter, suffix):
    text = table("p1.jpg,a dog", 'p2.jpg,"a ball', "p3.jpg,a cat", 'p4.jpg,a box 12"')
    with pytest.raises(InputError, match='line 3: a quote opens in .*"a ball.* line 5'):
        read(text.replace(",", delimiter).replace(".jpg", suffix))


@pytest.mark.parametrize(
    "text", [table("a.jpg,X"), "a.jpg#0\tX", '{"a.jpg": "X"}', coco("a.jpg", "X")]
)
def test_every_format_holds_captions_up_to_one_limit(text):
    assert read(text.replace("X", "x" * 20_000)) == {"a.jpg": ["x" * 20_000]}
    with pytest.raises(InputError, match="c.txt, .*200,000 characters.*20,000: .{,100}$"):
        read(text.replace("X", "x" * 200_000))


# Finding each photo


@pytest.mark.parametrize(
    ("photos", "names", "files"),  # the file of each name, or - for none
    [
        ("images/p.png", "p P.PNG", "images/p.png images/p.png"),
        ("images/p.png", "Images/P.png", "images/p.png"),
        ("images/p.png images/q.png", r"/ann/p.png C:\ann\q.png", "images/p.png images/q.png"),
        ("june/p.png july/p.png", r"D:\june\p.png D:\july\p.png", "june/p.png july/p.png"),
        ("july/p.png june/q.png", "june/p.png june/q.png", "- june/q.png"),
        ("july/p.png june/q.png", "/ann/june/p.png /ann/june/q.png", "- june/q.png"),
        ("july/p.png", "june/p.png july/p.png", "- july/p.png"),
        ("july/p.png", "/ann/june/p.png /ann/july/p.png", "- july/p.png"),
        ("july/p.png may/q.png", "june/p.png may/q.png", "- may/q.png"),
        ("p.png q.png", "/a/p.png /b/p.png /a/q.png", "- - q.png"),
        ("a/p.png b/p.png a/q.png", "p.png q.png", "- a/q.png"),
    ],
)
def test_a_name_finds_its_own_file_and_never_a_namesake(photos, names, files, capsys):
    put({"captions.csv": table(*(f"{name},{n}" for n, name in enumerate(names.split())))}, photos)
    file_of = {n: photo.path.as_posix() for photo in read_dataset(Path()) for n in photo.captions}
    assert [file_of.get(str(n), "-") for n in range(len(names.split()))] == files.split()
    assert ("photos not found" in capsys.readouterr().err) == ("-" in files)


def test_copies_of_a_photo_are_one_photo_and_different_files_are_ambiguous(capsys):
    put({"c.csv": table("p.png,a ball", "q.png,a box"), "a/a/p.png": "a/p.png"})
    put({}, "a/p.png a/q.png a/a/q.png")
    assert found() == ["a/p.png - a ball"]
    assert "q.png (ambiguous)" in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_linked_folders_are_searched_and_loops_are_not():
    put({"set/c.csv": table("p.png,a ball")}, "elsewhere/p.png")
    Path("set/images").symlink_to(Path("elsewhere").resolve())
    Path("elsewhere/up").symlink_to(Path("set").resolve())
    assert found("set") == ["set/images/p.png - a ball"]


# Which files hold the captions

BALL = table("p.png,a ball")
SAMPLED = lines({"image": "p.png", "captions": ["a dog"], "confidence": [0.1]})
BOX = "0 0.5 0.5 0.2 0.2"
SETTINGS = "Steps: 20, Sampler: Euler a, CFG scale: 7, Seed: 0"
BESIDE_OTHER_FILES = {
    "our output": {"metadata.csv": BALL, "captions.jsonl": SAMPLED},
    "our output and text files": {"p.txt": "a ball", "ours.jsonl": SAMPLED},
    "our scores": {"a/c.csv": table("../p.png,a ball"), "captions-1.jsonl": table("p.png,a dog")},
    "an output not yet written": {"toys.csv": BALL, "captions.jsonl": ""},
    "a spreadsheet": {"Captions.CSV": BALL, "captions.xlsx": "PK", "dataset_infos.json": "{}"},
    "boxes": {"toys.csv": BALL, "p.txt": BOX},
    "statistics": {"p.txt": "a ball", "0_stats.json": '{"count": 2}', "stats.csv": "count\n2"},
    "settings": {"p.txt": "a ball", "metadata.json": '{"name": "toys"}', "p.json": '{"width": 3}'},
    "a raw file": {"p.txt": "a ball", "p.dng": "raw"},
    "tags": {"p.caption": "a ball", "p.txt": "toy, still life"},
    "both suffixes": {"p.png.txt": "\ufeffa ball\r\n\r\n", "README.txt": "my toys"},
    "a generator's settings": {"p.txt": f"a\nball\nNegative prompt: blurry,\nugly\n{SETTINGS}"},
    "no negative prompt": {"p.txt": f"a ball\n{SETTINGS}"},
    "folders of texts and boxes": {"text/p.txt": "a ball", "labels/p.txt": BOX},
}


@pytest.mark.parametrize("case", BESIDE_OTHER_FILES)
def test_only_peoples_captions_are_read_from_a_folder(case):
    put(BESIDE_OTHER_FILES[case], "p.png")
    [photo] = read_dataset(Path())
    assert photo.path.samefile("p.png")
    assert photo.captions == ["a ball"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"captions.jsonl": SAMPLED}, "captions.jsonl: this is our own output"),
        ({"a.csv": BALL, "b.csv": BALL}, "several caption files .a.csv, b.csv"),
        ({"metadata.csv": BALL, "metadata.jsonl": lines(*RECORDS)}, "metadata.csv, metadata.jsonl"),
        ({"p.txt": "a ball", "captions.csv": "Bild,Text\np.png,a ball"}, "captions.csv, line 1"),
        ({"train.csv": "é".encode("cp1252"), "test.csv": BALL}, "train.csv, line 1"),
        ({"tags/p.txt": "toy", "text/p.txt": "a ball"}, "tags.p.txt or text.p.txt"),
        ({"p.txt": "Prompt: a ball\nSeed: 3"}, "p.txt: may be captions or a program's settings"),
        ({"p.txt": "a ball\n" + "x" * 20_001}, "p.txt, line 2: a caption of 20,001 characters"),
        ({"c.csv": table("q.png,a box")}, "none of the photos, such as q.png.*--images"),
        ({"c.csv": "image,text,split\np.png,a ball,fold1"}, "p.png is in split 'fold1'"),
        (
            {f"annotations/captions_{part}.json": "{}" for part in ("train2017", "val2014")},
            "captions_train2017.json, .*captions_val2014.json.*move one year",
        ),
    ],
)
def test_an_ambiguous_or_broken_folder_is_refused(files, cause):
    put(files, "p.png")
    with pytest.raises(InputError, match=cause):
        found()


def test_a_text_file_holds_the_captions_of_one_photo_one_a_line(capsys):
    texts = {"p.txt": "Negative space: a wall\n\na toy", "more/p.txt": "a box", "r.txt": "a dog"}
    put(texts, "p.png more/p.JPG q.png r.png r.jpg s.dng")
    assert found() == ["more/p.JPG - a box", "p.png - Negative space: a wall|a toy"]
    notes = capsys.readouterr().err
    assert "q.png: skipped, there is no .txt" in notes
    assert "r.jpg: skipped, another photo has the same .txt" in notes
    assert "s.dng: skipped, it cannot be read" in notes


def test_a_folder_of_text_files_keeps_namesakes_apart():
    put({"text/june/1.txt": "a ball"}, "images/june/1.png images/july/1.png")
    assert found() == ["images/june/1.png - a ball"]


# Published datasets, as their archives unpack


@pytest.mark.parametrize("path", [".", "Flickr8k_text", "Flickr8k_text/Flickr8k.token.txt"])
def test_flickr8k_is_read_with_its_lists_and_without_its_lemmas(path):
    tokens = "".join(f"{name}.jpg#0\tdogs run\n" for name in "abcd")
    texts = {"Flickr8k.token.txt": tokens, "Flickr8k.lemma.token.txt": tokens.replace("s ", " ")}
    for split, name in [("train", "a"), ("dev", "b"), ("test", "c")]:
        texts[f"Flickr_8k.{split}Images.txt"] = f"{name}.jpg\n"
    put({f"Flickr8k_text/{name}": text for name, text in texts.items()})
    put({}, "8k/a.jpg 8k/b.jpg 8k/c.jpg 8k/d.jpg")
    splits = ["a.jpg train", "b.jpg val", "c.jpg test"]
    assert found(path) == [f"8k/{each} dogs run" for each in splits]


@pytest.mark.parametrize("depth", range(3))
def test_coco_is_read_without_opening_its_other_annotations(depth):
    folders = ["annotations_trainval2017", "annotations"]
    for split in ("train", "val"):
        texts = {"captions": coco(f"{split}.jpg", "a dog"), "instances": "{not JSON"}
        put({"/".join([*folders, f"{kind}_{split}2017.json"]): texts[kind] for kind in texts})
    put({}, "train2017/train.jpg val2017/val.jpg")
    expected = ["train2017/train.jpg train a dog", "val2017/val.jpg val a dog"]
    assert found(Path(*folders[:depth])) == expected


@pytest.mark.parametrize(
    ("name", "secret"),
    [
        ("test.json", '{"images": [{"id": 0, "file_name": "t.jpg"}]}'),
        ("test.json", "id,image\n0,t.jpg"),
        ("test.jsonl", '{"image": "t.jpg"}'),
    ],
)
def test_a_test_split_without_captions_is_passed_over_as_in_vizwiz(name, secret, capsys):
    texts = {"train.json": coco("a.jpg", "one"), "val.json": coco("b.jpg", "two"), name: secret}
    put({f"annotations/{name}": text for name, text in texts.items()})
    put({}, "train/a.jpg val/b.jpg test/t.jpg")
    assert found() == ["train/a.jpg train one", "val/b.jpg val two"]
    assert name in capsys.readouterr().err


@pytest.mark.parametrize("top", [".", "cvpr2016_flowers"])
def test_oxford_102_is_read_with_the_captions_of_reed_et_al(top):
    captions = [f"a flower with {n} petals" for n in range(10)]
    for kind, name in [("class_00001", "image_06734"), ("class_00077", "image_00001")]:
        put({f"{top}/text_c10/{kind}/{name}.txt": "\n".join(captions)}, f"jpg/{name}.jpg")
        put({}, f"{top}/text_c10/{kind}/{name}.h5 {top}/text_c10/{kind}.t7 {top}/images/{kind}.t7")
    put({f"{top}/{part}classes.txt": "class_00001\n" for part in ("train", "val", "all")})
    expected = [f"jpg/image_{n}.jpg - {'|'.join(captions)}" for n in ("00001", "06734")]
    assert found() == expected
    assert found(f"{top}/text_c10", images="jpg") == expected


@pytest.mark.parametrize(
    ("path", "sizes"),
    [
        ("flickr8k", [6000, 691, 1000]),
        ("coco", [100, 20, 39]),
        ("coco/annotations", [80, 79, 0]),
    ],
)
def test_real_datasets_keep_their_own_splits(path, sizes):
    if "THOUSAND_WORDS_DATA" not in os.environ:
        pytest.skip("THOUSAND_WORDS_DATA does not name a folder with flickr8k/ and coco/")
    splits = [photo.split for photo in read_dataset(Path(os.environ["THOUSAND_WORDS_DATA"], path))]
    assert [splits.count(split) for split in ("train", "val", "test")] == sizes


# Splits

SPLITS = ("train", "val", "test")
LAYOUTS = {  # the caption file, a photo's place, and its name in that file
    "metadata in each folder": ("{s}/metadata.csv", "{s}/0.png", "0.png"),
    "under data": ("data/{s}/metadata.csv", "data/{s}/images/0.png", "images/0.png"),
    "one metadata file": ("metadata.csv", "{s}/cats/0.png", "{s}/cats/0.png"),
    "folders of several words": ("metadata.csv", "{s}_images/0.png", "{s}_images/0.png"),
    "photos' own names": ("metadata.csv", "{s}-0.png", "{s}-0.png"),
    "bare names": ("captions.csv", "{s}/{n}.png", "{n}.png"),
    "foreign paths": ("captions.csv", "{n}.png", "/x/{s}/{n}.png"),
    "a file for each split": ("{s}.csv", "{s}/0.png", "0.png"),
    "such files under data": ("data/my_{s}_1.csv", "images/{s}/0.png", "0.png"),
}


@pytest.mark.parametrize("names", [SPLITS, ("Training", "dev", "eval"), ("train", "valid", "Test")])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_photo_keeps_its_split_and_its_own_caption(layout, names):
    tables = {}
    expected = []
    for n, split in enumerate(SPLITS):
        file, place, name = (each.format(s=names[n], n=n) for each in LAYOUTS[layout])
        tables[file] = tables.get(file, table()) + f"\n{name},photo {n}"
        put(tables, place)
        expected.append(f"{place} {split} photo {n}")
    assert found() == sorted(expected)


def test_photos_of_one_name_in_several_splits_never_stand_in_for_each_other():
    put({f"{split}.csv": table(f"0.png,{split} photo") for split in SPLITS})
    put({}, "train/0.png val/0.png")
    assert [each.name for each in read_captions(Path())] == [f"{s}/0.png" for s in sorted(SPLITS)]
    assert found() == ["train/0.png train train photo", "val/0.png val val photo"]
    assert found("val.csv") == ["val/0.png - val photo"]


@pytest.mark.parametrize("column", ["split", "Subset"])
def test_a_photo_that_is_in_two_splits_is_not_trained_on(column, capsys):
    rows = "a.png,one,train\na.png,two,test\nb.png,three,val\nb.png,four,"
    put({"captions.csv": f"image,caption,{column}\n{rows}"}, "a.png b.png")
    assert found() == ["a.png test one|two", "b.png val three|four"]
    assert "such as a.png, are in several splits" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("photos", "splits"),
    [
        ("a.png test/b.png", ["", "test"]),
        ("test/a.png test/b.png", ["", ""]),
        ("test/cats/a.png test/dogs/b.png", ["", ""]),
        ("test_tubes/a.png flasks/b.png", ["", ""]),
    ],
)
def test_a_folder_that_only_sounds_like_a_split_is_none(photos, splits):
    put({"captions.csv": table(*(f"{name},a toy" for name in photos.split()))}, photos)
    assert [photo.split for photo in read_dataset(Path())] == splits


@pytest.mark.parametrize("output", ["all.jsonl", "set/test.txt", "flickr/all.json"])
def test_what_data_py_prints_is_the_same_dataset(output, monkeypatch, capsys):
    def printed(path):
        monkeypatch.setattr("sys.argv", ["data.py", path])
        data.main()
        return capsys.readouterr().out

    names = [f"{kind}/été_{n}.png" for kind in ("cats", "dogs") for n in range(10)]
    captions = ["a toy", "a toy", "['x', 'y']", "&amp;amp; 球", "<s> <b><s></b> it"]
    put({"set/c.jsonl": lines(*({"image": name, "captions": captions} for name in names))})
    put({"flickr/Flickr_8k.testImages.txt": "été_1.png"}, " ".join(f"set/{n}" for n in names))
    first = printed("set")
    put({output: first})
    assert len(first.splitlines()) == 20
    assert printed(output) == first


# Folders of pictures


def test_other_things_in_a_folder_are_passed_over():
    put({}, ".DS_Store ._x.jpg notes.txt paper.pdf x.h5 .thumbs/x.jpg trip/x.JPG y.nef")
    assert find_photos(Path()) == [Path("trip/x.JPG"), Path("y.nef")]


def test_our_pictures_are_no_photos_but_a_folder_of_them_can_be_scored():
    picture = Image.new("RGB", (6, 4))
    paintings = [Path("paintings/p.png"), Path("paintings/q.png")]
    for path in (*paintings, Path("album/sheet.png")):
        save(path, picture)
    picture.save("album/p.png")
    put({"captions.csv": table("p.png,a ball", "q.png,a box")})
    assert find_photos(Path()) == [Path("album/p.png")]
    assert found() == ["album/p.png - a ball"]
    assert picture_sides(Path("album")) == {Path("album/p.png"): 4}
    assert picture_sides(Path("paintings")) == dict.fromkeys(paintings, 4)
    with pytest.raises(InputError, match="the 3 pictures that we wrote, or the 1 others"):
        picture_sides(Path())


# Results and their references


def scored(results, references):
    put({"results.json": json.dumps(results), "references.json": json.dumps(references)})
    ours, theirs = read_scored(Path("results.json"), Path("references.json"))
    return [(a, b) for [a], [b] in zip(ours, theirs, strict=True)]


@pytest.mark.parametrize(
    ("ours", "theirs", "pairs"),  # the reference of each result, or - for none
    [
        ("x/june/a x/july/a", "july/a june/a", "june/a july/a"),
        ("here/a b", "there/b there/a", "there/a there/b"),
        ("june/a june/b", "july/a june/b", "- june/b"),
        ("june/a b", "july/a june/c b", "- b"),
        ("a b", "june/a july/a b", "- b"),
        ("june/a july/a b", "a b", "- - b"),
    ],
)
def test_a_result_is_scored_only_against_references_that_are_its_own(ours, theirs, pairs):
    files = ({f"{name}.png": name for name in names.split()} for names in (ours, theirs))
    expected = zip(ours.split(), pairs.split(), strict=True)
    assert scored(*files) == [pair for pair in expected if "-" not in pair]


@pytest.mark.parametrize("image_id", [1, 1.0, "1", "1.0"])
def test_an_id_names_its_photo_however_it_was_written(image_id):
    references = json.loads(coco("7.jpg", "a dog"))
    assert scored([{"image_id": image_id, "caption": ""}], references) == [("", "a dog")]


@pytest.mark.parametrize("column", ["prediction", "generated_caption", "hyp", "blip"])
def test_results_with_two_columns_of_captions_are_refused(column):
    results = [{"image": "a.jpg", "captions": ["a red ball"], column: "a dog runs"}]
    with pytest.raises(InputError, match=f'results.json: .*"{column}".*"captions"'):
        scored(results, CLEAN)


@pytest.mark.parametrize("column", ["gt", "references", "prompt"])
def test_results_may_carry_their_references_or_their_prompt(column):
    results = [{"image": "a.jpg", "caption": "a dog", column: "say what it is"}]
    assert scored(results, CLEAN) == [("a dog", "a red ball")]


# Prompts


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("a ball, red\n\n[new] a box\n", {"0001.png": "a ball, red", "0002.png": "[new] a box"}),
        (TABLE, {"a.png": "a red ball", "b.png": "a blue box"}),
        (table("cats/1.jpg,one", "dogs/1.jpg,two"), {"cats-1.png": "one", "dogs-1.png": "two"}),
        (table("a.jpg,one", "A.png,two"), {"a.png": "one", "A-2.png": "two"}),
    ],
)
def test_each_prompt_gets_a_painting_of_its_own(text, prompts):
    put({"prompts.txt": text})
    paintings = read_prompts(Path("prompts.txt"))
    assert {str(name): "|".join(line.captions) for name, line in paintings.items()} == prompts


@pytest.mark.parametrize("text", [ROWS, "id,prompt\n1,a ball", '[{"image": "a", "text": "a ball"'])
def test_a_broken_caption_file_is_not_painted_as_a_list_of_prompts(text):
    put({"prompts.txt": text})
    with pytest.raises(InputError, match="prompts.txt, line 1"):
        read_prompts(Path("prompts.txt"))
