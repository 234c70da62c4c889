"""Caption files as people save them read as clean ones do, or are refused with their line."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest

import data
from console import InputError
from data import read_captions
from files import tables

CLEAN = {"a.jpg": ["a red ball"], "b.jpg": ["a blue box"]}
ROWS = "a.jpg,a red ball\nb.jpg,a blue box\n"
JSON_LINES = '{"image": "a.jpg", "text": "a red ball"}\n{"image": "b.jpg", "text": "a blue box"}\n'


def read(text, name="c.csv"):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return {photo.name: photo.captions for photo in read_captions(Path(name))}


def read_cell(cell):
    quoted = cell.replace('"', '""')
    return read(f'image,caption\na.jpg,"{quoted}"\n')["a.jpg"]


def coco(*annotations):
    return json.dumps({"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": annotations})


SAVED = {
    "title rows": f"Toys; second batch\nexported 3 March\n\nimage,caption\n{ROWS}",
    "title in brackets": f"[draft] toys\nimage,caption\n{ROWS}",
    "separator line": "sep=;\nimage;caption\n" + ROWS.replace(",", ";"),
    "groups above the header": f"Files,Annotations\nimage,caption\n{ROWS}",
    "two rows of header": f"Photo,Caption\nfile name,text\n{ROWS}",
    "code fence": f"```csv\nimage,caption\n{ROWS}```\n",
    "fenced JSON lines": f"```json\n{JSON_LINES}```\n",
    "two files joined": "".join(f"\ufeffimage,caption\n{row}\n" for row in ROWS.splitlines()),
    "Markdown": "| image | caption |\n|---|---|\n| a.jpg | a red ball |\n| b.jpg | a blue box |\n",
    "pandas' index": ",ImageName,Text\n0,a.jpg,a red ball\n1,b.jpg,a blue box\n",
    "carriage returns": f"image,caption\n{ROWS}".replace("\n", "\r"),
    "titled token file": "Toys\na.jpg#0\ta red ball\nb.jpg#0 \ta blue box\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_as_a_clean_one(form):
    assert read(SAVED[form]) == CLEAN


def test_lines_above_the_header_are_named(capsys):
    read(SAVED["title rows"])
    assert "2 lines above the header passed over: 'Toys; second batch'" in capsys.readouterr().err


def test_rows_above_the_header_are_not_taken_for_a_title():
    with pytest.raises(InputError, match="line 1: .*'a.jpg,a red ball'"):
        read(f"{ROWS}image,caption\nz.jpg,a zebra\n")


def test_a_header_that_is_not_understood_is_shown():
    with pytest.raises(InputError, match="c.csv, line 2: .*'Bild,Beschreibung'"):
        read(f"\nBild,Beschreibung\n{ROWS}")


@pytest.mark.parametrize(
    "columns",
    ["caption,caption 2,caption 3", "Caption_1,Caption_2,Caption_3", "text,text.1,text.2"],
)
def test_every_numbered_caption_column_is_read(columns, capsys):
    table = f"image,{columns}\na.jpg,one,two,three\nb.jpg,,four\n"
    assert read(table) == {"a.jpg": ["one", "two", "three"], "b.jpg": ["four"]}
    assert capsys.readouterr().err == ""


def test_numbered_keys_of_json_are_read_as_columns_are():
    record = {"image": "a.jpg", "caption1": "one", "caption2": None, "caption3": "three"}
    assert read(json.dumps(record), "c.jsonl") == {"a.jpg": ["one", "three"]}


def test_the_source_names_the_columns_read_and_their_lookalikes():
    read("image,caption_1,caption_2,caption_de,description,width\na.jpg,one,two,eins,x,3\n")
    assert read_captions(Path("c.csv"))[0].source == (
        'c.csv: photos in column "image", captions in "caption_1", "caption_2"; '
        'not read: "description", "caption_de"'
    )


def test_text_in_a_column_without_a_name_is_noted(capsys):
    read("image,caption,\na.jpg,a dog, running\n")
    assert "line 2: a cell in a column without a name" in capsys.readouterr().err


@pytest.mark.parametrize(
    "cell",
    [
        """['a dog, wet', "a cat's 🙂"]""",
        """['a dog, wet'\n "a cat's 🙂"]""",
        """('a dog, wet', "a cat's 🙂")""",
        json.dumps(["a dog, wet", "a cat's 🙂"]),
    ],
    ids=["pandas", "numpy", "tuple", "json"],
)
def test_a_list_printed_into_a_cell_is_several_captions(cell):
    assert read_cell(cell) == ["a dog, wet", "a cat's 🙂"]


def test_a_list_that_was_cut_short_is_no_caption(capsys):
    assert read(f"image,caption\n{ROWS}c.jpg,\"['a dog', 'a c\"\n") == CLEAN
    assert "line 4: skipped, its caption is a broken list" in capsys.readouterr().err


@pytest.mark.parametrize(
    "caption",
    [
        "[blurred] a dog",
        "an <unk> dog",
        "x <a dog> and 1 < 2",
        "pens&notes",
        "नीली गेंद पानी में है",
        "白色背景上有一个红色的球。",
        "می\u200cرود",
    ],
)
def test_plain_text_comes_back_as_typed(caption):
    assert read_cell(caption) == [caption]


@pytest.mark.parametrize(
    "cell",
    [
        "<b>a red</b>&nbsp;ball<br>",
        '<p class="x">a r<i>e</i>d<BR/>ball</p>',
        "&lt;b&gt;a&#32;red ball",
        "\x1b[31ma red ball\x1b[0m",
    ],
)
def test_markup_is_removed_and_noted(cell, capsys):
    assert read_cell(cell) == ["a red ball"]
    assert "line 2: markup removed" in capsys.readouterr().err


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("suffix", [".jpg", ""])
def test_rows_between_two_stray_quotes_are_refused_at_the_first(delimiter, suffix):
    table = 'image,caption\np1.jpg,a dog\np2.jpg,"a ball\np3.jpg,a cat\np4.jpg,a box 12"\n'
    with pytest.raises(InputError, match='line 3: a quote opens in .*"a ball.* line 5'):
        read(table.replace(",", delimiter).replace(".jpg", suffix))


def test_a_quoted_caption_may_hold_lines_and_commas():
    assert read_cell("a dog,\nwet, and 2, tired") == ["a dog, wet, and 2, tired"]


def test_a_table_of_tabs_may_leave_its_quotes_unescaped():
    table = 'image\tcaption\na.jpg\t"Stop" says a sign\nb.jpg\t"a box\nc.jpg\ta 12"\n'
    captions = [['"Stop" says a sign'], ['"a box'], ['a 12"']]
    assert list(read(table).values()) == captions


@pytest.mark.parametrize(
    "text",
    [
        "image,caption\na.jpg,LONG\n",
        'image,caption\na.jpg,"LONG"\n',
        "a.jpg#0\tLONG\n",
        '{"image": "a.jpg", "text": ["LONG"]}',
        coco({"image_id": 1, "caption": "LONG"}),
        '{"images": [{"filename": "a.jpg", "sentences": [{"raw": "LONG"}]}]}',
    ],
)
def test_every_format_holds_captions_up_to_one_limit(text):
    assert read(text.replace("LONG", "x" * 20_000)) == {"a.jpg": ["x" * 20_000]}
    with pytest.raises(InputError, match="c.csv, .*1,000,000 characters.*limit is 20,000") as error:
        read(text.replace("LONG", "x" * 1_000_000))
    assert len(str(error.value)) < 200


def test_a_huge_cell_in_another_column_does_no_harm():
    assert read(f"image,caption,thumbnail\na.jpg,a dog,{'x' * 500_000}\n") == {"a.jpg": ["a dog"]}


def test_a_coco_annotation_without_a_caption_is_skipped(capsys):
    text = coco({"image_id": 1, "caption": "a dog"}, {"image_id": 1, "id": 7})
    assert read(text) == {"a.jpg": ["a dog"]}
    assert "annotation 2: skipped, it needs an image_id and a caption" in capsys.readouterr().err


def test_a_null_caption_is_called_so(capsys):
    assert read(JSON_LINES + '{"image": "c.jpg", "text": null}', "c.jsonl") == CLEAN
    assert "line 3: skipped, its caption is missing or null" in capsys.readouterr().err


def test_half_an_emoji_is_dropped():
    assert read('{"image": "a.jpg", "text": "a dog \\ud83d"}') == {"a.jpg": ["a dog"]}


def test_many_skipped_rows_make_few_lines(capsys):
    assert read(f"image,caption\n{ROWS}" + "c.jpg,a dog, wet\n" * 1000) == CLEAN
    notes = capsys.readouterr().err.splitlines()
    assert len(notes) == 4
    assert notes[0].endswith("'c.jpg,a dog, wet'")
    assert notes[3].startswith("and 997 more")


def test_broken_json_is_shown_where_it_breaks():
    with pytest.raises(InputError, match="c.csv, line 3: .*oops"):
        read('[\n{"image": "a.jpg", "text": "a dog"},\n{"image": oops}\n]')


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_refused_with_the_way_to_save(encoding):
    caption = "un café" if encoding == "cp1252" else "a dog"
    with pytest.raises(InputError, match=r"c.csv, line \d: .*save it as UTF-8.*CSV UTF-8"):
        read(f"image,caption\na.jpg,{caption}".encode(encoding))


def test_photos_of_one_name_keep_their_folders():
    table = "image,caption\njune\\p0.png,a ball\n./july/p0.png,a box\n"
    assert read(table) == {"june/p0.png": ["a ball"], "july/p0.png": ["a box"]}


def test_a_reader_on_its_own_gives_photos_and_prints_what_it_skips(capsys):
    photos = data.read_table(Path("c.csv"), "image;caption\na.jpg;a dog\nb.jpg\n", ";")
    assert list(photos) == [data.Photo("a.jpg", ["a dog"])]
    assert "line 3: skipped" in capsys.readouterr().err


@pytest.mark.parametrize(
    "value",
    [
        lambda text: text,
        lambda text: [text],
        lambda text: {"caption": text, "tags": "toy", "image_id": None},
        lambda text: {"captions": [text]},
        lambda text: [{"text": text}],
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_one_json_object_may_be_keyed_by_photo(value, indent):
    content = {name: value(caption) for name, (caption,) in CLEAN.items()}
    assert read(json.dumps(content, indent=indent), "meta.json") == CLEAN


def test_a_key_that_is_no_files_name_yields_to_the_photo_that_its_object_names():
    records = [json.loads(line) for line in JSON_LINES.splitlines()]
    assert read(json.dumps(dict(enumerate(records)))) == CLEAN
    assert read(json.dumps({"data": records})) == CLEAN
    assert read(json.dumps({"prompt_1": "a dog"})) == {"prompt_1": ["a dog"]}


@pytest.mark.parametrize("flag", ["is_rejected", "is_precanned"])
def test_flagged_captions_are_left_out_and_counted(flag, capsys):
    good = {"image_id": 1, "caption": "a dog", flag: False}
    assert read(coco(good, *[good | {flag: True}] * 5)) == {"a.jpg": ["a dog"]}
    assert "5 in all: skipped, its caption is marked" in capsys.readouterr().err
    assert read(f"image,text,{flag}\na.jpg,a dog,False\na.jpg,asdf,True") == {"a.jpg": ["a dog"]}


@pytest.mark.parametrize(
    "cell",
    [
        "<start> a red ball <end>",
        "<START>a red ball<END> <pad> <pad>",
        "<s> a red ball </s>",
        "[CLS] a red ball [SEP]",
        "<b><start> a red ball <end></b>",
        "<sos> a red ball <eos>",
        "startseq a red ball endseq",
        "<|startoftext|>a red ball<|endoftext|>",
    ],
)
def test_a_tokenizers_markers_are_no_words(cell, capsys):
    assert read_cell(cell) == ["a red ball"]
    assert f"markup removed: {cell!r}" in capsys.readouterr().err


@pytest.mark.parametrize("caption", ["start of a race near its end", "a sign says [END] in red"])
def test_words_that_only_resemble_markers_stay(caption):
    assert read_cell(caption) == [caption]


@pytest.mark.parametrize("name", ["c\0.jpg", "c\ud83d.jpg"], ids=["zero", "half an emoji"])
def test_a_name_that_no_file_can_have_is_skipped(name, capsys):
    assert read(JSON_LINES + json.dumps({"image": name, "text": "a cat"}), "c.jsonl") == CLEAN
    assert "line 3: skipped, no file can have this name" in capsys.readouterr().err


def test_each_of_many_caption_columns_is_looked_at_a_few_times(monkeypatch):
    bare = Mock(wraps=tables.bare)
    monkeypatch.setattr(tables, "bare", bare)
    header = ",".join(f"caption {number}" for number in range(300))
    assert read(f"image,{header}\na.jpg" + ",a dog" * 300) == {"a.jpg": ["a dog"] * 300}
    assert bare.call_count < 3 * 300
