"""A dataset as people save it gives the right captions, photos and splits, or a clear refusal."""

import json
import os
from pathlib import Path

import pytest

from support.captions import read_rows
from support.datasets import SPLITS, find_photos, read_dataset, read_prompts, read_scored
from support.files import InputError


def put(files, photos=""):
    """Reading a dataset opens no photo, so any files will do."""
    for place, text in (dict.fromkeys(photos.split(), "") | files).items():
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
    return [(row.name, caption) for row in read_rows(Path("c.txt")) for caption in row.captions]


def read_cell(cell):
    return [text for _, text in read(table('a.jpg,"{}"'.format(cell.replace('"', '""'))))]


def found(path=".", images=""):
    """A line for each photo: its file, its split if the dataset declares one, and its captions."""
    rows = read_dataset(Path(path), images)
    return sorted(f"{r.path.as_posix()} {r.split or '-'} {'|'.join(r.captions)}" for r in rows)


# One caption file

CLEAN = [("a.jpg", "a red ball"), ("b.jpg", "a blue box")]
ROWS = "a.jpg,a red ball\nb.jpg,a blue box\n"
TABLE = f"image,caption\n{ROWS}"
RECORDS = [{"image": name, "text": text} for name, text in CLEAN]
KARPATHY = [{"filename": name, "sentences": [{"raw": text}]} for name, text in CLEAN]
SAVED = {
    "title rows": f"[draft] Toys; second batch\nPhoto\n\n{TABLE}",
    "separator line": "sep=;\n" + TABLE.replace(",", ";"),
    "two files joined": "".join(f"\ufeffimage,caption\n{row}\n" for row in ROWS.splitlines()),
    "Markdown": "| image | caption |\n|---|---|\n| a.jpg | a red ball |\n| b.jpg | a blue box |\n",
    "pandas' index": ",ImageName,Text\n0,a.jpg,a red ball\n,,\n1,b.jpg,a blue box\n",
    "carriage returns": TABLE.replace("\n", "\r"),
    "Flickr30k": "image_name| n| comment\na.jpg| 0| a red ball\nb.jpg| 0| a blue box",
    "a huge other cell": f"image,caption,png\na.jpg,a red ball,{'x' * 500_000}\nb.jpg,a blue box",
    "titled token file": "Toys\na.jpg#0\ta red ball\nb.jpg#0 \ta blue box\n",
    "JSON list": json.dumps(RECORDS, indent=1),
    "half an emoji": lines(*RECORDS).replace("ball", "ball \\ud83d"),
    "Karpathy": json.dumps({"images": KARPATHY}),
    "keyed lists": json.dumps({name: [text] for name, text in CLEAN}, indent=1),
    "keyed texts": json.dumps(dict(CLEAN)),
    "keyed objects": json.dumps({n: {"captions": [c], "image_id": None} for n, c in CLEAN}),
    "keyed lists of objects": json.dumps({name: [{"text": text}] for name, text in CLEAN}),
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
        ("image,text,text.1\na.jpg,one,two", ["one", "two"]),
        ("image,description,caption\na.jpg,one,two", ["two"]),
        (lines({"image": "a.jpg", "text1": "one", "text2": None, "text3": "3"}), ["one", "3"]),
        (table('a.jpg,"a dog,\nwet, and 2, tired"'), ["a dog, wet, and 2, tired"]),
        (table('a.jpg,"a crowd\nof 1,000"', 'a.jpg,"no.\n7"'), ["a crowd of 1,000", "no. 7"]),
        (table("a.jpg,a red, white flag", "a.jpg,1,000 dogs"), ["a red, white flag", "1,000 dogs"]),
        ("image,caption,\na.jpg,a dog, wet,", ["a dog, wet"]),
        ('image\ttext\na.jpg\t"Stop" it says\na.jpg\t"a box', ['"Stop" it says', '"a box']),
        ("image,text,is_rejected\na.jpg,a dog,False\na.jpg,asdf,True", ["a dog"]),
        (coco("a.jpg", "one", None, "two", is_precanned=False), ["one", "two"]),
    ],
)
def test_a_photos_captions_may_stand_in_several_rows_columns_or_cells(text, captions):
    assert read(text) == [("a.jpg", caption) for caption in captions]


@pytest.mark.parametrize("form", ["[{}, {}]", "[{}\n {}]", "({}, {})"])
@pytest.mark.parametrize("quoted", [repr, json.dumps])
def test_a_list_printed_into_a_cell_is_several_captions(form, quoted):
    captions = ["a dog, wet", "a cat's 🙂"]
    assert read_cell(form.format(*map(quoted, captions))) == captions


@pytest.mark.parametrize(
    "caption",
    [
        *("[blurred] a dog", "an <unk> dog", "x <a dog> and 1 < 2", "pens&notes"),
        *(
            "start of a race near its end",
            "a sign says [END] in red",
            "Steps: 3, red carpet: a door",
        ),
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
def test_markup_is_removed(cell):
    assert read_cell(cell) == ["a red ball"]


@pytest.mark.parametrize(
    ("text", "count", "line"),
    [
        (f"z.jpg,a zebra\n{TABLE}", 1, 1),
        (f"{TABLE}c.jpg,\"['a dog', 'a c\"", 1, 4),
        (f"{TABLE}c.jpg, . \n,a dog\nd.jpg", 3, 4),
        (TABLE.replace("caption", "caption,width") + "c.jpg,a dog, wet,7\n" * 9, 9, 4),
        (lines(*RECORDS, {"image": "c.jpg", "text": None}, {"image": "c.jpg", "text": 7}, 7), 3, 3),
        (lines(*RECORDS, RECORDS[0] | {"is_precanned": True}), 1, 3),
        (lines(*RECORDS) + '{"image": "c.jpg", "te', 1, 3),
    ],
)
def test_rows_that_cannot_be_used_are_counted_with_the_first_ones_line(text, count, line, capsys):
    assert read(text) == CLEAN
    note = f"c.txt: skipped {count} rows that cannot be used, first line {line}\n"
    assert capsys.readouterr().err == note


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((header + ROWS, "no header") for header in ("", "Bild,Text\n", "image,Beschreibung\n")),
        ("image,caption,caption\na.jpg,x,y\n", "line 1: a column is named twice"),
        (table("a.jpg,a cat", 'b.jpg,"a dog', "c.jpg,a cat"), "line 3: unbalanced quotes"),
        ('[\n{"image": "a.jpg", "text": "a dog"},\n{"image": oops}\n]', "line 3: broken JSON"),
        ('{"images": 3, "annotations": [null]}', "no row has both"),
        (table("a.jpg,un café").encode("cp1252"), "save it as UTF-8"),
        *((TABLE.encode(encoding), "save it as UTF-8") for encoding in ("utf-16", "utf-16-le")),
    ],
)
def test_a_file_that_cannot_be_understood_is_refused(text, cause):
    with pytest.raises(InputError, match=f"^c.txt.*{cause}"):
        read(text)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("suffix", [".jpg", ""])
def test_rows_between_two_stray_quotes_are_refused_at_the_first(delimiter, suffix):
    text = table("p1.jpg,a dog", 'p2.jpg,"a ball', "p3.jpg,a cat", 'p4.jpg,a box 12"')
    with pytest.raises(InputError, match="line 3: unbalanced quotes"):
        read(text.replace(",", delimiter).replace(".jpg", suffix))


# Finding each photo


@pytest.mark.parametrize(
    ("photos", "names", "files"),  # the file of each name, or - for none
    [
        ("images/p.png", "p P.PNG", "images/p.png images/p.png"),
        ("images/p.png", r"Images/P.png .\images\p.png", "images/p.png images/p.png"),
        ("images/p.png images/q.png", r"/ann/p.png C:\ann\q.png", "images/p.png images/q.png"),
        ("june/p.png july/p.png", r"D:\june\p.png D:\july\p.png", "june/p.png july/p.png"),
        ("july/p.png june/q.png", "june/p.png june/q.png", "- june/q.png"),
        ("july/p.png", "june/p.png p.png july/p.png", "- - july/p.png"),
        ("p.png q.png", "/a/p.png /b/p.png /a/q.png", "- - q.png"),
        ("a/p.png b/p.png a/q.png", "p.png q.png", "- a/q.png"),
        ("p.png", "p.png c\0.png", "p.png -"),
    ],
)
def test_a_name_finds_its_own_file_and_never_a_namesake(photos, names, files, capsys):
    rows = [{"image": name, "caption": str(n)} for n, name in enumerate(names.split())]
    put({"captions.jsonl": lines(*rows)}, photos)
    file_of = {n: row.path.as_posix() for row in read_dataset(Path()) for n in row.captions}
    assert [file_of.get(row["caption"], "-") for row in rows] == files.split()
    assert ("missing or ambiguous" in capsys.readouterr().err) == ("-" in files)


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege on Windows")
def test_linked_folders_are_searched_and_loops_are_not():
    put({"set/c.csv": table("p.png,a ball")}, "elsewhere/p.png")
    Path("set/images").symlink_to(Path("elsewhere").resolve())
    Path("elsewhere/up").symlink_to(Path("set").resolve())
    assert found("set") == ["set/images/p.png - a ball"]


BALL = table("p.png,a ball")
SAMPLED = lines({"image": "p.png", "captions": ["a dog"], "confidence": [0.1]})
BOX = "0 0.5 0.5 0.2 0.2"
SETTINGS = "Steps: 20, Sampler: Euler a, CFG scale: 7, Seed: 0"
RUN = {"runs/a/config.json": '{\n "format": 4,\n "settings": {}}', "runs/a/p.png": ""}


def test_only_photos_are_found_in_a_folder():
    put(RUN | {"trip/config.json": "{}"}, "cache/scenes/1.png .thumbs/x.jpg ._x.jpg x.pdf")
    with pytest.raises(InputError, match="no photos in this folder"):
        find_photos(Path())
    put({}, "trip/x.JPG trip-2.heic")
    assert find_photos(Path()) == [Path("trip/x.JPG"), Path("trip-2.heic")]
    assert find_photos(Path("runs/a/p.png")) == [Path("runs/a/p.png")]


# Which files hold the captions

BESIDE_OTHER_FILES = {
    "our captions": {"metadata.csv": BALL, "captions.jsonl": SAMPLED},
    "our captions and text files": {"p.txt": "a ball", "ours.jsonl": SAMPLED},
    "our run": {"toys.csv": BALL, "runs/a/log.csv": table("p.png,a dog")} | RUN,
    "our references": {"p.txt": "a ball", "scores/references.jsonl": table("p.png,a dog")},
    "an output not yet written": {"toys.csv": BALL, "captions.jsonl": ""},
    "a spreadsheet": {"Captions.CSV": BALL, "captions.xlsx": "PK", "toys.csv": table("p.png,no")},
    "a stray JSON file": {"toys.csv": BALL, "dataset_stats.json": '{"photos": 8}'},
    "statistics": {"p.txt": "a ball", "0_stats.json": '{"count": 2}', "stats.csv": "count\n2"},
    "settings": {"p.txt": "a ball", "metadata.json": '{"name": "toys"}', "p.json": '{"width": 3}'},
    "a raw file": {"p.txt": "a ball", "p.dng": "raw"},
    "tags": {"p.caption": "a ball", "p.txt": "toy, still life"},
    "both suffixes": {"p.png.txt": "\ufeffa ball\r\n\r\n", "README.txt": b"caf\xe9"},
    "a generator's settings": {"p.txt": f"a\nball\nNegative prompt: blurry,\nugly\n{SETTINGS}"},
    "no negative prompt": {"p.txt": f"a ball\n{SETTINGS}"},
    "folders of texts and boxes": {"text/p.txt": "a ball", "labels/p.txt": BOX},
}


@pytest.mark.parametrize("case", BESIDE_OTHER_FILES)
def test_only_peoples_captions_are_read_from_a_folder(case):
    put(BESIDE_OTHER_FILES[case], "p.png")
    assert found() == ["p.png - a ball"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"captions.jsonl": SAMPLED}, "no captions here"),
        ({"a.csv": BALL, "b.csv": BALL}, "several caption files .a.csv, b.csv"),
        ({"captions.csv": BALL, "metadata.csv": BALL}, "captions.csv, metadata.csv"),
        ({"train.csv": BALL, "train_old.csv": BALL, "test.csv": BALL}, "train.csv, train_old.csv"),
        ({f"captions_{part}.json": BALL for part in ("train2017", "val2014")}, "2017.*2014"),
        ({"p.txt": "a ball", "captions.csv": "Bild,Text\np.png,a ball"}, "captions.csv: no header"),
        ({"train.csv": "é".encode("cp1252"), "test.csv": BALL}, "train.csv: not UTF-8"),
        ({"tags/p.txt": "toy", "text/p.txt": "a ball"}, "p.png, have no text file that is theirs"),
        ({"p.png.txt": "toy", "p.txt": "a ball"}, "both p.png and p caption p.png"),
        ({"p.txt": "Prompt: a ball\nSeed: 3"}, "p.txt: may be captions or a program's settings"),
        ({"c.csv": table("q.png,a box")}, "all photos, such as q.png, are missing.*--images"),
        ({"c.csv": "image,text,split\np.png,a ball,fold1"}, "p.png is in split 'fold1'"),
    ],
)
def test_an_ambiguous_or_broken_folder_is_refused(files, cause):
    put(files, "p.png")
    with pytest.raises(InputError, match=cause):
        found()


def test_a_text_file_holds_the_captions_of_one_photo_one_a_line(capsys):
    texts = {"p.txt": "Negative space: a wall\n\na toy", "more/p.txt": "a box", "r.txt": "a dog"}
    put(texts, "p.png more/p.JPG q.png r.png r.jpg")
    assert found() == ["more/p.JPG - a box", "p.png - Negative space: a wall|a toy"]
    assert "skipped 3 photos, such as q.png, that have no text file" in capsys.readouterr().err


def test_a_folder_of_text_files_keeps_namesakes_apart():
    put({"text/june/1.txt": "a ball", "text/june/2.txt": "a box"})
    put({}, "images/june/1.png images/july/1.png images/july/2.png")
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
        texts = {"captions": coco(f"{split}.jpg", "a dog"), "instances": '{"broken'}
        put({"/".join([*folders, f"{kind}_{split}2017.json"]): texts[kind] for kind in texts})
    put({}, "train2017/train.jpg val2017/val.jpg")
    expected = ["train2017/train.jpg train a dog", "val2017/val.jpg val a dog"]
    assert found(Path(*folders[:depth])) == expected


@pytest.mark.parametrize("secret", ['{"images": [{"file_name": "t.jpg"}]}', "id,image\n0,t.jpg"])
def test_a_test_split_without_captions_is_passed_over_as_in_vizwiz(secret, capsys):
    texts = {"train": coco("a.jpg", "one"), "val": coco("b.jpg", "two"), "test": secret}
    put({f"annotations/{split}.json": text for split, text in texts.items()})
    put({}, "train/a.jpg val/b.jpg test/t.jpg test/train.jpg")  # a photo may show a train
    assert found() == ["train/a.jpg train one", "val/b.jpg val two"]
    assert "test.json" in capsys.readouterr().err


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
    [("flickr8k", [6000, 691, 1000]), ("coco", [100, 20, 39]), ("coco/annotations", [80, 79, 0])],
)
def test_real_datasets_keep_their_own_splits(real_data, path, sizes):
    splits = [row.split for row in read_dataset(real_data / path)]
    assert [splits.count(split) for split in SPLITS] == sizes


# Splits

LAYOUTS = {  # the caption file, a photo's place, and its name in that file
    "metadata in each folder": ("{s}/metadata.csv", "{s}/0.png", "0.png"),
    "under data": ("data/{s}/metadata.csv", "data/{s}/images/0.png", "images/0.png"),
    "one metadata file": ("metadata.csv", "{s}/cats/0.png", "{s}/cats/0.png"),
    "folders of several words": ("metadata.csv", "{s}_images/0.png", "{s}_images/0.png"),
    "bare names": ("captions.csv", "{s}/{n}.png", "{n}.png"),
    "a file for each split": ("data/my_{s}_1.csv", "images/{n}.png", "{n}.png"),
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
    assert found() == ["train/0.png train train photo", "val/0.png val val photo"]


@pytest.mark.parametrize("column", ["split", "Subset"])
def test_a_photo_that_is_in_two_splits_is_not_trained_on(column):
    rows = "a.png,one,train\na.png,two,Test\nb.png,three,val\nb.png,four,"
    put({"captions.csv": f"image,caption,{column}\n{rows}"}, "a.png b.png")
    assert found() == ["a.png test one|two", "b.png val three|four"]


@pytest.mark.parametrize(
    "photos", ["dev/a.png sales/b.png", "a.png test/b.png", "test/cats/a.png test/dogs/b.png"]
)
@pytest.mark.parametrize("metadata_in_each", [False, True])
def test_folders_give_splits_only_if_every_photo_is_under_one(photos, metadata_in_each):
    tables = {"captions.csv": table(*(f"{name},a toy" for name in photos.split()))}
    if metadata_in_each:
        paths = map(Path, photos.split())
        tables = {path.with_name("metadata.csv"): table(f"{path.name},a toy") for path in paths}
    put(tables, photos)
    assert [row.split for row in read_dataset(Path())] == ["", ""]


def test_a_split_column_goes_before_flickrs_lists():
    put({"all.csv": "image,text,split\na.png,a toy,val", "Flickr_8k.testImages.txt": "a.png"})
    put({}, "a.png")
    assert found() == ["a.png val a toy"]


# Results and their references


def scored(results, references):
    put({"results.json": json.dumps(results), "references.json": json.dumps(references)})
    ours, theirs = read_scored(Path("results.json"), Path("references.json"))
    return [(a, b) for [a], [b] in zip(ours, theirs, strict=True)]


@pytest.mark.parametrize(
    ("ours", "theirs", "pairs"),  # the reference of each result, or - for none
    [
        ("/x/june/a /x/july/a", "july/a june/a", "june/a july/a"),
        ("/one/a /two/a", "/two/a /one/a", "/one/a /two/a"),
        ("here/a b", "there/b there/a", "there/a there/b"),
        ("june/a june/b", "july/a june/b", "- june/b"),
        ("a b", "june/a july/a b", "- b"),
        ("june/a july/a b", "a b", "- - b"),
    ],
)
def test_a_result_is_scored_only_against_references_that_are_its_own(ours, theirs, pairs):
    files = ({f"{name}.png": name for name in names.split()} for names in (ours, theirs))
    expected = zip(ours.split(), pairs.split(), strict=True)
    assert scored(*files) == [pair for pair in expected if "-" not in pair]


@pytest.mark.parametrize("image_id", [1, 1.0, "1", "1.0", 7])
def test_an_id_or_else_a_stem_names_a_photo_and_an_empty_result_counts(image_id):
    references = json.loads(coco("7.jpg", "a dog"))
    assert scored([{"image_id": image_id, "caption": ""}], references) == [("", "a dog")]


def test_our_own_lines_are_results():
    put({"ours.jsonl": SAMPLED})
    assert read_scored(Path("ours.jsonl"), None) == ([["a dog"]], None)


@pytest.mark.parametrize("column", ["prediction", "generated_caption", "hyp"])
def test_results_with_two_columns_of_captions_are_refused(column):
    with pytest.raises(InputError, match=f"results.json: the results may be in '{column}'"):
        scored([{"image": "a.jpg", "captions": ["a ball"], column: "a dog"}], dict(CLEAN))


# Prompts


@pytest.mark.parametrize(
    ("text", "prompts"),
    [
        ("[new] a ball, red\n\na box\n", {"0001.png": "[new] a ball, red", "0002.png": "a box"}),
        ("a ball\nNegative prompt: ugly\na box", {"0001.png": "a ball", "0002.png": "a box"}),
        (
            table("a.jpg,one", "../../b.jpg,two", "a.jpg,three"),
            {"a.png": "one|three", "b.png": "two"},
        ),
        (table("cats/1.jpg,one", "dogs/1.jpg,two"), {"cats-1.png": "one", "dogs-1.png": "two"}),
        (table("a.jpg,one", "A.png,two"), {"a.png": "one", "A-2.png": "two"}),
    ],
)
def test_each_prompt_gets_a_painting_of_its_own(text, prompts):
    put({"prompts.txt": text})
    paintings = read_prompts(Path("prompts.txt"))
    assert {name: "|".join(captions) for name, captions in paintings.items()} == prompts


@pytest.mark.parametrize("text", [ROWS, "id,prompt\n1,a ball", '[{"image": "a"', "", "..."])
def test_a_broken_caption_file_is_not_painted_as_a_list_of_prompts(text):
    put({"prompts.txt": text})
    with pytest.raises(InputError, match="prompts.txt"):
        read_prompts(Path("prompts.txt"))
