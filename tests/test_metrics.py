import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import scenes
from data import read_captions
from metrics import Judge, cider_d, div_n, frechet_distance, ptb_tokenize, score_captions

# What pycocoevalcap's tokenizer gives, with its -lrb- and -rrb- written as brackets.
PTB = {
    "A man's T-shirt isn't red, it's blue.": "a man 's t-shirt is n't red it 's blue",
    'The dogs\' "ball" (red) cannot roll...': "the dogs ball ( red ) can not roll",
    "It costs $3.50, or 1,000% at 10:30 a.m.": "it costs $ 3.50 or 1,000 % at 10:30 a.m.",
    "Mr. Smith on Main St. in the U.S.": "mr. smith on main st. in the u.s.",
    "black/white -- AT&T & five o'clock!!": "black/white at&t & five o'clock !!",
    "A café’s sign; 2.5-inch - wide?": "a café 's sign 2.5-inch wide",
}


def test_div_n_of_a_case_worked_by_hand():
    captions = [["a", "dog", "runs"], ["a", "dog", "sits", "down"]]
    assert div_n(captions, 1) == pytest.approx(100 * 5 / 7)
    assert div_n(captions, 2) == pytest.approx(100 * 4 / 7)  # over words, as in the paper, not over bigrams


@pytest.mark.parametrize("text", PTB)
def test_tokens_follow_the_penn_treebank(text):
    assert ptb_tokenize(text) == PTB[text].split()


@pytest.mark.skipif(not shutil.which("java"), reason="Stanford's tokenizer needs Java")
def test_tokens_equal_stanfords_on_real_captions(real_data):
    tokenizer = pytest.importorskip("pycocoevalcap.tokenizer.ptbtokenizer").PTBTokenizer()
    files = [real_data / "scores/magic_references.json", real_data / "flickr8k/Flickr8k.token.txt"]
    texts = [*PTB, *(text for file in files for photo in read_captions(file) for text in photo.captions)]
    theirs = tokenizer.tokenize({index: [{"caption": text}] for index, text in enumerate(texts)})
    theirs = [theirs[index][0].replace("-lrb-", "(").replace("-rrb-", ")").split() for index in range(len(texts))]
    wrong = [text for text, tokens in zip(texts, theirs, strict=True) if ptb_tokenize(text) != tokens]
    assert len(wrong) < len(texts) / 2000 and not set(wrong) & set(PTB), wrong


def test_best_position_and_best_of_each_photo_differ():
    dog, cat = "one dog runs fast", "the cat sits still"
    scores = score_captions([[dog, "x"], ["x", cat]], [[dog], [cat]])  # a perfect match scores 1000
    assert [scores[key] for key in ("cider_avg", "cider_best", "cider_oracle")] == pytest.approx([500, 500, 1000])


def test_cider_equals_pycocoevalcaps_on_random_sentences():
    peer = pytest.importorskip("pycocoevalcap.cider.cider").Cider()
    rng = np.random.default_rng(0)
    sentences = [[rng.choice(list("abcdefgh"), rng.integers(1, 12)).tolist() for _ in range(4)] for _ in range(40)]
    joined = [[" ".join(words) for words in photo] for photo in sentences]
    theirs = peer.compute_score(dict(enumerate(p[1:] for p in joined)), dict(enumerate(p[:1] for p in joined)))[1]
    assert np.ravel(cider_d([p[:1] for p in sentences], [p[1:] for p in sentences])) == pytest.approx(100 * theirs)


def test_cider_of_a_published_system(real_data, cli):
    files = ["--captions", real_data / "scores/magic_results.json"]
    scores = json.loads(
        cli("metrics", *files, "--references", real_data / "scores/magic_references.json", "--json").out
    )
    assert scores["images"] == 4982 and scores["cider_avg"] == pytest.approx(49.289, abs=0.05)


def test_scoring_says_what_had_no_references_and_why_one_photo_scores_zero(cli):
    Path("ours.jsonl").write_text(
        '{"image": "in/a.jpg", "captions": ["a dog"]}\n{"image": "b.jpg", "captions": ["x", "y"]}'
    )
    Path("theirs.csv").write_text("image,caption\na.jpg,a dog\n")
    result = cli("metrics", "--captions", "ours.jsonl", "--references", "theirs.csv")
    assert (
        "2 captions of 1 photos, such as b.jpg, had no references" in result.err
        and "0 for a single photo" in result.err
    )
    assert "CIDEr-D, average (percent)" in result.out


def test_frechet_distance_of_a_case_worked_by_hand():
    a, b = torch.tensor([[-1.0], [0.0], [1.0]]), torch.tensor([[2.0], [5.0], [8.0]])
    assert frechet_distance(a, b) == pytest.approx(5**2 + (3 - 1) ** 2)


@pytest.mark.parametrize("pictures", [200, 10])
def test_frechet_distance_equals_pytorch_fids(pictures):
    peer = pytest.importorskip("pytorch_fid.fid_score")
    a, b = torch.randn(pictures, 24).double(), (torch.randn(pictures + 5, 24) @ torch.rand(24, 24)).double()
    theirs = peer.calculate_frechet_distance(a.mean(0).numpy(), a.T.cov().numpy(), b.mean(0).numpy(), b.T.cov().numpy())
    assert frechet_distance(a, b) == pytest.approx(theirs, rel=1e-5)


def test_inception_equals_pytorch_fids_on_the_same_random_weights(monkeypatch):
    peer = pytest.importorskip("pytorch_fid.inception")
    network = peer._inception_v3(num_classes=1008, aux_logits=False, weights=None)
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)  # so that the picture still matters in the last layer
    torch.save(network.state_dict(), "inception.pth")
    monkeypatch.setattr(peer, "load_state_dict_from_url", lambda *_, **__: network.state_dict())
    pictures = torch.randint(256, (2, 3, 40, 40))
    judge = Judge("inception.pth", torch.device("cpu"), 2)
    assert judge.name == "FID-Inception"
    torch.testing.assert_close(judge.features(pictures), peer.InceptionV3().eval()(pictures / 255)[0].flatten(1))


def test_a_folder_is_at_zero_from_itself_and_sizes_may_be_mixed(cli):
    for number in range(6):
        Path("ab"[number % 2]).mkdir(exist_ok=True)
        scenes.draw(number).resize((40 + 9 * number, 64)).save(f"{'ab'[number % 2]}/{number}.png")
    Path("b/broken.png").write_text("nothing")
    same, other = (cli("metrics", "--fid", "a", folder, "--network", "random", "--json") for folder in "ab")
    assert json.loads(same.out) == {"fid": 0, "network": "FD-ResNet50 with random weights"}
    assert json.loads(other.out)["fid"] > 0 and "fewer than the 2048 features" in other.err
    assert "broken.png: not a picture" in other.err and "3 readable pictures with 3" in other.err
