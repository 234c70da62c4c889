"""metrics.py: Div-n, CIDEr-D and the Frechet distance, by hand and against their peers."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torchvision
import torchvision.transforms.functional as transforms
from PIL import Image

from metrics import cider_d, div_n, frechet_distance, score_captions
from support.distance_networks import FeatureExtractor
from support.ptb import ptb_tokenize
from support.readers.layouts import read_captions
from support.readers.scoring import read_scored
from support.tables import print_scores

CPU = torch.device("cpu")
DOG, CAT = "one dog runs fast", "the cat sits still"

# What pycocoevalcap's tokenizer gives, with its -lrb- and -rrb- written as brackets.
PTB = {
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
    "สุนัข\u200bวิ่ง": "สุ นั ข วิ่ ง",
    "개가 달린다.": "개가 달린다",
    "¿Un «perro»?": "un perro",
    "50% • § 3": "50 % • § 3",  # signs that English keeps
    "a," * 16 + "a-b": "a," * 16 + "a-b",  # it looks only so far ahead for a hyphen
    "a," * 17 + "a-b": "a " + "a," * 16 + "a-b",
}


@pytest.mark.parametrize(("text", "words"), (PTB | BEYOND_PTB).items())
def test_tokens_follow_the_penn_treebank_and_other_scripts_keep_their_marks(text, words):
    assert ptb_tokenize(text) == words.split()


@pytest.mark.skipif(not shutil.which("java"), reason="Stanford's tokenizer needs Java")
def test_tokens_equal_stanfords_on_real_captions(real_data):
    tokenizer = pytest.importorskip("pycocoevalcap.tokenizer.ptbtokenizer").PTBTokenizer()
    texts = list(PTB)
    for file in ("scores/magic_references.json", "flickr8k/Flickr8k.token.txt"):
        texts += [text for photo in read_captions(real_data / file) for text in photo.captions]
    theirs = tokenizer.tokenize({text: [{"caption": text}] for text in texts})
    wrong = set()
    for text, [tokens] in theirs.items():
        if ptb_tokenize(text) != tokens.replace("-lrb-", "(").replace("-rrb-", ")").split():
            wrong.add(text)
    assert len(wrong) < len(texts) / 2000 and not wrong & set(PTB), wrong


# Captions


def test_div_n_of_a_case_worked_by_hand():
    captions = [["a", "dog", "runs"], ["a", "dog", "sits", "down"]]
    assert div_n(captions, 1) == pytest.approx(100 * 5 / 7)
    assert div_n(captions, 2) == pytest.approx(100 * 4 / 7)  # over words, not over bigrams


def test_the_table_averages_over_photos():
    scores = score_captions([[DOG, DOG], ["x", CAT]])
    assert (scores["images"], scores["words"]) == (2, (4 + 4 + 1 + 4) / 4)
    assert scores["div1"] == pytest.approx(100 * (4 / 8 + 5 / 5) / 2)
    assert scores["div2"] == pytest.approx(100 * (3 / 8 + 3 / 5) / 2)


@pytest.mark.parametrize(
    ("captions", "references", "expected"),
    [
        ([[DOG, "x"], ["x", CAT]], [DOG, CAT], [500, 500, 1000]),
        ([[DOG, DOG], ["x", CAT]], [DOG, CAT], [750, 1000, 1000]),
        ([["x"], ["x", CAT]], [DOG, CAT], [250, 500, 500]),  # a missing caption scores 0 ...
        ([[DOG], [""]], [DOG, CAT], [500, 500, 500]),  # ... as an empty one does
        ([["红色的球"], ["一只小狗"]], ["红色的球。", "一只小狗。"], [1000] * 3),
        ([["iki kırmızı top var"], [CAT]], ["İKİ KIRMIZI TOP VAR", CAT], [1000] * 3),
    ],
)
def test_cider_on_average_at_the_best_position_and_at_each_photos_best(
    captions, references, expected
):
    scores = score_captions(captions, [[text] for text in references])  # a match scores 1000
    ciders = [scores[f"cider_{kind}"] for kind in ("avg", "best", "oracle")]
    assert ciders == pytest.approx(expected)


def test_cider_equals_pycocoevalcaps_on_random_sentences():
    peer = pytest.importorskip("pycocoevalcap.cider.cider").Cider()
    rng = np.random.default_rng(0)
    sentences = [rng.choice(list("abcdefgh"), rng.integers(1, 12)).tolist() for _ in range(160)]
    captions = [sentences[n : n + 1] for n in range(0, 160, 4)]
    references = [sentences[n + 1 : n + 4] for n in range(0, 160, 4)]

    def joined(photos):
        return {n: [" ".join(words) for words in photo] for n, photo in enumerate(photos)}

    _, theirs = peer.compute_score(joined(references), joined(captions))
    assert np.ravel(cider_d(captions, references)) == pytest.approx(100 * theirs)


def test_cider_of_a_published_system(real_data, cli):
    ours, theirs = (real_data / f"scores/magic_{name}.json" for name in ("results", "references"))
    scores = json.loads(cli("metrics", "--captions", ours, "--references", theirs, "--json").out)
    assert scores["images"] == 4982 and scores["cider_avg"] == pytest.approx(49.289, abs=0.05)


def test_scoring_says_what_had_no_references_and_why_one_photo_scores_zero(cli):
    Path("ours.csv").write_text("image,caption\nin/a.jpg,a dog\nb.jpg,x\nb.jpg,y")
    Path("theirs.csv").write_text("image,caption\na.jpg,a dog")
    flags = ["--captions", "ours.csv", "--references", "theirs.csv"]
    result = cli("metrics", *flags, "--network", "random")
    assert "2 captions of 1 photos, such as b.jpg, had no references" in result.err
    assert "0 for a single photo" in result.err and "--network has no effect" in result.err
    assert "CIDEr-D, average (percent)" in result.out
    Path("theirs.csv").write_text("image,caption\nc.jpg,a dog")
    cli("metrics", *flags, fails="theirs.csv: no references")


@pytest.mark.parametrize(
    ("declared", "ids", "files"),  # the ids of 1.png, 2.png and 3.png; the results'; their files
    [
        ({"imgid": [0, 1, 2]}, [0, 1, 2], [1, 2, 3]),
        ({"imgid": [0, 1, 2]}, [0, 3], [1]),
        ({"imgid": [0.0, 1.0, 2.0]}, [0, 1, 2], [1, 2, 3]),
        ({"imgid": [2, 1, 0], "cocoid": [0, 1, 2]}, [0, 1, 2], [1, 2, 3]),
        ({"imgid": [7, 8, 9]}, [1, 3], [1, 3]),
    ],
)
def test_a_results_number_is_an_id_of_the_references_or_else_a_files_stem(declared, ids, files):
    images = [{"filename": f"{n}.png", "sentences": [{"raw": str(n)}]} for n in (1, 2, 3)]
    for key, numbers in declared.items():
        images = [image | {key: n} for image, n in zip(images, numbers, strict=True)]
    Path("theirs.json").write_text(json.dumps({"images": images}))
    Path("ours.json").write_text(json.dumps([{"image_id": n, "caption": "x"} for n in ids]))
    _, references = read_scored(Path("ours.json"), Path("theirs.json"))
    assert references == [[str(n)] for n in files]


def test_scores_of_a_narrow_range_are_printed_with_two_decimals(capsys):
    print_scores({"images": 3, "div1": 40.24, "confidence_r": 0.347}, as_json=False)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in lines] == ["3", "40.2", "0.35"]


# Pictures


def test_frechet_distance_of_a_case_worked_by_hand():
    a, b = torch.tensor([[-1.0], [0.0], [1.0]]), torch.tensor([[2.0], [5.0], [8.0]])
    assert frechet_distance(a, b) == pytest.approx(5**2 + (3 - 1) ** 2)


def peers_distance(a, b):
    peer = pytest.importorskip("pytorch_fid.fid_score")
    return peer.calculate_frechet_distance(a.mean(0), np.cov(a.T), b.mean(0), np.cov(b.T))


@pytest.mark.parametrize("pictures", [200, 10])
def test_frechet_distance_equals_pytorch_fids(pictures):
    a = torch.randn(pictures, 24).double()
    b = (torch.randn(pictures + 5, 24) @ torch.rand(24, 24)).double()
    assert frechet_distance(a, b) == pytest.approx(peers_distance(a.numpy(), b.numpy()), rel=1e-5)


def noise_pictures(folder, sizes):
    """Pictures of noise, which any extra resizing would change beyond recognition."""
    Path(folder).mkdir()
    for number, (width, height) in enumerate(sizes):
        pixels = torch.randint(256, (height, width, 3), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(f"{folder}/{number}.png")
    return sorted(Path(folder).iterdir())


def test_two_folders_give_pytorch_fids_number_on_the_same_random_weights(cli, monkeypatch):
    inception = pytest.importorskip("pytorch_fid.inception")
    fid_score = pytest.importorskip("pytorch_fid.fid_score")
    network = inception._inception_v3(num_classes=1008, aux_logits=False, weights=None)
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)  # so that the picture matters to the end
    state = network.state_dict()
    torch.save(state, "inception.pth")
    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: state)
    peer = inception.InceptionV3()
    folders = [noise_pictures("a", [(640, 480), (200, 350)]), noise_pictures("b", [(40, 40)] * 2)]
    a, b = (fid_score.get_activations(files, peer, 1, num_workers=0) for files in folders)

    # Four pictures span three dimensions. In those, the peer's matrix square root is quick.
    axes = np.linalg.svd(np.concatenate([a, b]) - a[0], full_matrices=False).Vh[:3].T
    theirs = pytest.approx(peers_distance(a @ axes, b @ axes), rel=1e-4)
    result = cli("metrics", "--fid", "a", "b", "--network", "inception.pth", "--json")
    assert json.loads(result.out) == {"fid": theirs, "network": "FID-Inception"}

    # Paintings come as a tensor and not as files.
    pixels = transforms.pil_to_tensor(Image.open("b/0.png"))
    ours = FeatureExtractor("inception.pth", CPU, 2).features(pixels[None])
    torch.testing.assert_close(ours[0], torch.from_numpy(b[0]).float())


def test_the_resnets_features_are_torchvisions_pooled_last_stage_at_128_pixels():
    extractor = FeatureExtractor("random", CPU, 1)
    torch.manual_seed(0)  # the seed of "random" weights
    peer = torchvision.models.resnet50().eval()
    peer.fc = torch.nn.Identity()
    pictures = torch.randint(256, (1, 3, 200, 200))
    x = transforms.resize(pictures / 255, [128, 128])
    theirs = peer(transforms.normalize(x, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    torch.testing.assert_close(extractor.features(pictures), theirs, rtol=1e-3, atol=1e-2)


def test_the_resnet_sees_both_folders_at_the_smaller_size_and_decodes_once(cli, monkeypatch):
    Path("small").mkdir()
    for file in noise_pictures("large", [(96, 96), (96, 128)]):
        Image.open(file).resize((32, 32), Image.Resampling.BICUBIC).save(f"small/{file.name}")
    decoders = Mock(wraps=Image._getdecoder)
    monkeypatch.setattr(Image, "_getdecoder", decoders)
    result = cli("metrics", "--fid", "large", "small", "--network", "random", "--json")
    assert json.loads(result.out) == {"fid": 0, "network": "FD-ResNet50 with random weights"}
    assert "fewer than the 2048 features" in result.err
    assert decoders.call_count == 4


@pytest.mark.parametrize("kept_bytes", [0, 100], ids=["no header", "a sound header"])
def test_a_broken_picture_is_named_and_two_must_be_left(cli, monkeypatch, kept_bytes):
    monkeypatch.setattr(FeatureExtractor, "features", lambda _, x: torch.rand(len(x), 2048))
    many = noise_pictures("many", [(16 + number, 16) for number in range(33)])
    two = noise_pictures("two", [(16, 16)] * 2)
    flags = ["--fid", "many", "two", "--network", "random", "--json"]
    many[-1].write_bytes(many[-1].read_bytes()[:kept_bytes])  # alone in its batch
    result = cli("metrics", *flags)
    assert f"skipped {many[-1]}" in result.err and "32 readable pictures with 2" in result.err
    assert json.loads(result.out)["fid"] > 0
    two[0].write_bytes(two[0].read_bytes()[:kept_bytes])
    cli("metrics", *flags, fails="two: the Frechet distance needs")
