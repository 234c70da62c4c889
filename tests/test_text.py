import pytest
import torch.nn.functional as F

from model import reduce
from text import PAD, SEP, UNK, Vocabulary, pad, split_words, word_pieces


def test_words_lose_case_and_punctuation_but_keep_accents():
    assert split_words('The man \'s "T-shirt",\ncafe\u0301 🙂.') == ["the", "man's", "t-shirt", "café"]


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
    vocabulary = Vocabulary({}).extended(["dog puppy car truck man woman red blue run jump snowboarder"], 99, "minilm")
    vectors = F.normalize(reduce(vocabulary.embeddings("minilm"), 8))
    dog, puppy, car = vectors[vocabulary.encode("dog puppy car")]
    assert dog @ puppy > dog @ car + 0.3
    assert vocabulary.spelling["snowboarder"] == ["snow", "##board", "##er"]
