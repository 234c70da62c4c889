from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import text
from config import PRESETS
from model import pca
from start import learn_words
from text import MASK, PAD, SEP, UNK, Vocabulary, pad, split_words, word_pieces


def test_words_lose_case_and_punctuation_but_keep_accents():
    assert split_words('The man \'s "T-shirt",\ncafe\u0301 🙂.') == [
        "the",
        "man's",
        "t-shirt",
        "café",
    ]


def test_word_pieces_take_the_longest_match_first():
    known = dict.fromkeys(["s", "snow", "##b", "##board", "##er"], 0)
    assert word_pieces("snowboarder", known) == ["snow", "##board", "##er"]
    assert word_pieces("snowy", known) == ["snowy"]


def test_pieces_join_into_words_again():
    vocabulary = Vocabulary({"a": ["a"], "snowboarder": ["snow", "##board", "##er"]})
    assert vocabulary.encode("A snowboarder!") == [3, 4, 5, 6]
    assert vocabulary.decode([3, 4, 5, 6, PAD]) == "a snowboarder"


def test_the_commonest_words_are_kept_and_old_ids_stay():
    old = Vocabulary({}).extended(["b a a", "a b c"], 2, "random")
    assert old.encode("a b c") == [3, 4, UNK]
    assert old.extended(["c c a"], 2, "random").encode("a b c") == [3, 4, 5]


def test_a_caption_cannot_spell_a_special_token():
    ids = Vocabulary({}).extended(["a [SEP] [PAD] dog"], 9, "random").encode("a [SEP] [PAD] dog")
    assert len(ids) == 4 and min(ids) > max(PAD, SEP, UNK)


def test_pad_cuts_and_fills():
    assert pad([[5], [5, 6, 7]], 2, rows=3).tolist() == [[5, PAD], [5, 6], [PAD, PAD]]


@pytest.mark.hub
def test_dog_starts_nearer_puppy_than_car():
    vocabulary = Vocabulary({}).extended(
        ["dog puppy car truck man woman red blue run jump snowboarder"], 99, "minilm"
    )
    vectors = F.normalize(pca(vocabulary.embeddings("minilm"), 8))
    dog, puppy, car = vectors[vocabulary.encode("dog puppy car")]
    assert dog @ puppy > dog @ car + 0.3
    assert vocabulary.spelling["snowboarder"] == ["snow", "##board", "##er"]


RELATED = {
    "t-shirt": {"shirt", "sweater", "jacket"},
    "café": {"restaurant", "coffee"},
    "man's": {"man"},
    "snowboarder": {"snow", "skier", "surfer"},
}


@pytest.mark.hub
def test_a_word_that_bert_splits_starts_nearest_to_a_related_word():
    others = "dog cat car bus tree grass water beach red blue runs jumps girl child ball street sky"
    known = sorted(set(others.split()).union(*RELATED.values()))
    config = replace(PRESETS["laptop"], bert="minilm")
    vocabulary = learn_words(config, [*known, *RELATED], parent=None)
    vectors = F.normalize(pca(vocabulary.embeddings("minilm"), config.width))
    for word, related in RELATED.items():
        (vector,) = vectors[vocabulary.encode(word)]
        nearest = (vectors[vocabulary.encode(" ".join(known))] @ vector).argmax()
        assert known[nearest] in related, word


@pytest.fixture
def small_bert(monkeypatch):
    """A BERT that, like the real one, knows Hindi only letter by letter. Row i is (i, 100)."""
    pieces = ["snow", "##y", "dog", "ल", "##ा", "##ल"]
    pieces += ["t", "shirt", "cafe", "man", "##board", "##er", "s", "-", "'"]  # from row 6 on
    Path("vocab.txt").write_text("\n".join(pieces), encoding="utf-8")
    table = torch.tensor([[row, 100.0] for row in range(len(pieces))])
    save_file({"embeddings.word_embeddings.weight": table}, "model.safetensors")
    monkeypatch.setattr(text, "hub_file", lambda _, name: name)


def test_a_token_starts_from_berts_vector_or_from_one_like_berts(small_bert):
    vocabulary = Vocabulary({}).extended(["dog snowy zebra"], 9, "minilm")
    dog, snow, y, zebra = vocabulary.embeddings("minilm")[vocabulary.encode("dog snowy zebra")]
    assert [dog.tolist(), snow.tolist(), y.tolist()] == [[2, 100], [0, 100], [1, 100]]
    assert zebra[1] == 100 and zebra[0] != 7  # BERT's mean, plus noise where BERT's rows differ


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_a_new_run_has_whole_words_where_bert_has_pieces(small_bert, preset):
    vocabulary = learn_words(preset, ["A snowy snowboarder's T-shirt"], parent=None)
    assert vocabulary.tokens[3:] == ["a", "snowy", "snowboarder's", "t-shirt"]
    assert vocabulary.is_word().tolist() == [False] * 3 + [True] * 4


@pytest.mark.parametrize(
    ("word", "rows"),
    [("t-shirt", [6, 7]), ("café", [8]), ("man's", [9, 12]), ("snowboarder", [0, 10, 11])],
)
def test_a_whole_word_starts_from_the_mean_of_its_pieces_less_accents_and_punctuation(
    small_bert, word, rows
):
    vocabulary = Vocabulary({}).extended([word], 9)
    (vector,) = vocabulary.embeddings("minilm")[vocabulary.encode(word)]
    assert vector.tolist() == pytest.approx([sum(rows) / len(rows), 100])


def test_a_word_of_over_a_hundred_letters_is_not_searched_for_pieces():
    known = {"a": 0, "##a": 1}
    assert len(word_pieces("a" * 100, known)) == 100
    assert word_pieces("a" * 101, known) == ["a" * 101]


# Each caption as it is typed, and its words with a bar between them.
LANGUAGES = {
    "नीली गेंद पानी में है": "नीली|गेंद|पानी|में|है",
    "நாய் ஓடுகிறது": "நாய்|ஓடுகிறது",
    "سگ می\u200cدود": "سگ|می\u200cدود",
    "ශ්\u200dරී ලංකා": "ශ්\u200dරී|ලංකා",
    "개가 공원에서 달린다": "개가|공원에서|달린다",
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
    vocabulary = Vocabulary({}).extended([caption], 99, "random")
    assert vocabulary.decode(vocabulary.encode(caption)) == caption


def test_punctuation_and_emoji_are_no_words_in_any_script():
    assert split_words("狗，跑。・है। ខ។ dog❤\ufe0f") == ["狗", "跑", "है", "ខ", "dog"]


def test_a_blank_among_characters_has_no_spaces_around_it():
    vocabulary = Vocabulary({"一": ["一"], "狗": ["狗"]})
    assert vocabulary.decode([3, MASK, 4]) == "一[MASK]狗"


def test_word_pieces_do_not_spell_other_alphabets_letter_by_letter(small_bert):
    vocabulary = Vocabulary({}).extended(["लाल snowy"], 9, "minilm")
    assert vocabulary.spelling == {"लाल": ["लाल"], "snowy": ["snow", "##y"]}


def test_a_vocabulary_of_format_1_splits_and_joins_as_it_was_trained_to():
    vocabulary = Vocabulary({}, format_1=True).extended(["नीली 一只狗 在跑"], 9, "random")
    assert list(vocabulary.spelling) == ["न", "ल", "一只狗", "在跑"]
    assert vocabulary.decode(vocabulary.encode("一只狗，在跑")) == "一只狗 在跑"
