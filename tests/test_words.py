"""support/words.py: words in any script, BERT's pieces, what users type, and the PTB's tokens."""

import shutil

import pytest

from data import Vocabulary
from support import words
from support.captions import read_rows

LANGUAGES = {  # each caption as it is typed, and its words with a bar between them
    "नीली गेंद पानी में है": "नीली|गेंद|पानी|में|है",
    "நாய் ஓடுகிறது": "நாய்|ஓடுகிறது",
    "سگ می\u200cدود": "سگ|می\u200cدود",
    "ශ්\u200dරී ලංකා": "ශ්\u200dරී|ලංකා",
    "개가 공원에서 달린다": "개가|공원에서|달린다",
    "iki kırmızı top": "iki|kırmızı|top",
    "12个人和a red car在跑": "12|个|人|和|a|red|car|在|跑",
    "人々がボールを見る": "人|々|が|ボ|ー|ル|を|見|る",
    "𠮷葛\U000e0100": "𠮷|葛\U000e0100",
    "สุนัขวิ่ง": "สุ|นั|ข|วิ่|ง",
    "ໝາແລ່ນ": "ໝ|າ|ແ|ລ່|ນ",
    "ឆ្កែរត់": "ឆ្|កែ|រ|ត់",
    "ခွေးပြေး": "ခွေး|ပြေး",
}
UNTIDY = {
    'The man \'s "T-shirt",\ncafe\u0301 🙂.': "the man's t-shirt café",
    "A snowy snowboarder\u2019s hat": "a snowy snowboarder's hat",
    "狗，跑。・है। ខ។ dog❤\ufe0f": "狗 跑 है ខ dog",
    "İki I\u0307KI\u0307 iki": "iki iki iki",
    "a [SEP] [PAD] [UNK]": "a sep pad unk",  # so no caption spells a special token
}
PTB = {  # what pycocoevalcap's tokenizer gives, with its -lrb- and -rrb- written as brackets
    "A man's T-shirt isn't red, it's blue.": "a man 's t-shirt is n't red it 's blue",
    'The dogs\' "ball" (red) cannot roll...': "the dogs ball ( red ) can not roll",
    "It costs $3.50, or 1,000% at 10:30 a.m.": "it costs $ 3.50 or 1,000 % at 10:30 a.m.",
    "Mr. Smith on Main St. in the U.S.": "mr. smith on main st. in the u.s.",
    "black/white -- AT&T & five o'clock!!": "black/white at&t & five o'clock !!",
    "A café’s sign; 2.5-inch - wide?": "a café 's sign 2.5-inch wide",
    "Rock 'n' roll in the '90s, ma'am": "rock 'n' roll in the '90s ma'am",
    "I'm gonna see example.com": "i 'm gon na see example.com",
}
BEYOND_PTB = {
    "नीली गेंद पानी में है। हाँ॥": "नीली गेंद पानी में है हाँ",
    "मे\u095b": "मे\u091c\u093c",  # one letter that can be typed in two ways
    "سگ، می\u200cدود؟": "سگ می\u200cدود",
    "「一只dog」，在跑！12个人、（球）。": "一 只 dog 在 跑 12 个 人 球",
    "สุนัข\u200bวิ่ง 개가 달린다.": "สุ นั ข วิ่ ง 개가 달린다",
    "¿Un «perro»? 50% • § 3": "un perro 50 % • § 3",  # English keeps those signs
    "İKİ KIRMIZI kırmızı": "iki kirmizi kirmizi",
    "a," * 16 + "a-b": "a," * 16 + "a-b",  # it looks only so far ahead for a hyphen
    "a," * 17 + "a-b": "a " + "a," * 16 + "a-b",
}


@pytest.mark.parametrize(("caption", "expected"), LANGUAGES.items())
def test_words_keep_their_marks_and_come_back_as_typed(caption, expected):
    assert words.split(caption) == expected.split("|")
    assert words.join(expected.split("|")) == caption


@pytest.mark.parametrize(("caption", "expected"), UNTIDY.items())
def test_words_lose_case_punctuation_and_emoji_in_any_script(caption, expected):
    assert words.split(caption) == expected.split()


def test_bert_takes_the_longest_piece_first_and_none_of_a_word_that_it_cannot_spell():
    known = dict.fromkeys(["s", "snow", "##s", "##b", "##board", "##er"], 0)
    assert words.bert_pieces("snowboarder", known) == ["snow", "##board", "##er"]
    assert words.bert_pieces("snowy", known) == []


def test_unknown_words_are_named_once_and_long_captions_are_counted(capsys):
    words.checked(["A zebra, a Zebra", "a [MASK] gnu"], Vocabulary("a"), length=3)
    unknown, cut = capsys.readouterr().err.splitlines()
    assert unknown.endswith("does not know: zebra, gnu") and cut.startswith("1 captions are longer")


@pytest.mark.parametrize(("text", "expected"), (PTB | BEYOND_PTB).items())
def test_tokens_follow_the_penn_treebank_and_other_scripts_keep_their_marks(text, expected):
    assert words.ptb_tokenize(text) == expected.split()


@pytest.mark.skipif(not shutil.which("java"), reason="Stanford's tokenizer needs Java")
def test_tokens_equal_stanfords_on_real_captions(real_data):
    tokenizer = pytest.importorskip("pycocoevalcap.tokenizer.ptbtokenizer").PTBTokenizer()
    files = ("scores/magic_references.json", "flickr8k/Flickr8k.token.txt")
    texts = [text for file in files for row in read_rows(real_data / file) for text in row.captions]
    theirs = tokenizer.tokenize({text: [{"caption": text}] for text in [*PTB, *texts]})
    theirs = {text: x.replace("-lrb-", "(").replace("-rrb-", ")") for text, [x] in theirs.items()}
    wrong = {text for text in theirs if words.ptb_tokenize(text) != theirs[text].split()}
    assert len(wrong) < len(texts) / 2000 and not wrong & set(PTB), wrong
