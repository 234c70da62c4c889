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

import metrics
import scenes
from data import read_captions
from files.scoring import read_scored
from metrics import FeatureExtractor, cider_d, div_n, frechet_distance, ptb_tokenize, score_captions

CPU = torch.device("cpu")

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


def test_div_n_of_a_case_worked_by_hand():
    captions = [["a", "dog", "runs"], ["a", "dog", "sits", "down"]]
    assert div_n(captions, 1) == pytest.approx(100 * 5 / 7)
    assert div_n(captions, 2) == pytest.approx(100 * 4 / 7)  # over words, not over bigrams


@pytest.mark.parametrize("text", PTB)
def test_tokens_follow_the_penn_treebank(text):
    assert ptb_tokenize(text) == PTB[text].split()


@pytest.mark.skipif(not shutil.which("java"), reason="Stanford's tokenizer needs Java")
def test_tokens_equal_stanfords_on_real_captions(real_data):
    tokenizer = pytest.importorskip("pycocoevalcap.tokenizer.ptbtokenizer").PTBTokenizer()
    files = [real_data / "scores/magic_references.json", real_data / "flickr8k/Flickr8k.token.txt"]
    texts = [
        *PTB,
        *(text for file in files for photo in read_captions(file) for text in photo.captions),
    ]
    theirs = tokenizer.tokenize({index: [{"caption": text}] for index, text in enumerate(texts)})
    theirs = [
        theirs[index][0].replace("-lrb-", "(").replace("-rrb-", ")").split()
        for index in range(len(texts))
    ]
    wrong = [
        text for text, tokens in zip(texts, theirs, strict=True) if ptb_tokenize(text) != tokens
    ]
    assert len(wrong) < len(texts) / 2000 and not set(wrong) & set(PTB), wrong


def test_best_position_and_best_of_each_photo_differ():
    dog, cat = "one dog runs fast", "the cat sits still"
    scores = score_captions([[dog, "x"], ["x", cat]], [[dog], [cat]])  # a match scores 1000
    assert [scores[key] for key in ("cider_avg", "cider_best", "cider_oracle")] == pytest.approx(
        [500, 500, 1000]
    )


def test_cider_equals_pycocoevalcaps_on_random_sentences():
    peer = pytest.importorskip("pycocoevalcap.cider.cider").Cider()
    rng = np.random.default_rng(0)
    sentences = [
        [rng.choice(list("abcdefgh"), rng.integers(1, 12)).tolist() for _ in range(4)]
        for _ in range(40)
    ]
    joined = [[" ".join(words) for words in photo] for photo in sentences]
    theirs = peer.compute_score(
        dict(enumerate(p[1:] for p in joined)), dict(enumerate(p[:1] for p in joined))
    )[1]
    assert np.ravel(
        cider_d([p[:1] for p in sentences], [p[1:] for p in sentences])
    ) == pytest.approx(100 * theirs)


def test_cider_of_a_published_system(real_data, cli):
    files = ["--captions", real_data / "scores/magic_results.json"]
    scores = json.loads(
        cli(
            "metrics", *files, "--references", real_data / "scores/magic_references.json", "--json"
        ).out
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


@pytest.mark.parametrize(
    ("caption", "words"),
    [
        ("नीली गेंद पानी में है। हाँ॥", "नीली गेंद पानी में है हाँ"),
        ("मे\u095b", "मे\u091c\u093c"),  # one letter that can be typed in two ways
        ("سگ، می\u200cدود؟", "سگ می\u200cدود"),
        ("「一只dog」，在跑！12个人、（球）。", "一 只 dog 在 跑 12 个 人 球"),
        ("สุนัข\u200bวิ่ง", "สุ นั ข วิ่ ง"),
        ("개가 달린다.", "개가 달린다"),
        ("¿Un «perro»?", "un perro"),
        ("50% • § 3", "50 % • § 3"),  # signs that English keeps
    ],
)
def test_other_scripts_keep_their_marks_and_lose_their_punctuation(caption, words):
    assert ptb_tokenize(caption) == words.split()


def test_the_tokenizer_looks_only_so_far_ahead_for_a_hyphen():
    assert ptb_tokenize("a," * 16 + "a-b") == ["a," * 16 + "a-b"]
    assert ptb_tokenize("a," * 17 + "a-b") == ["a", "a," * 16 + "a-b"]


def test_chinese_is_scored_by_its_characters():
    references = [["红色的球。"], ["一只小狗。"]]
    assert score_captions([["红色的球"], ["一只小狗"]], references)["cider_avg"] == pytest.approx(
        1000
    )


def test_the_table_averages_over_photos_and_the_best_position_is_one_position():
    dog, cat = "one dog runs fast", "the cat sits still"
    scores = score_captions([[dog, dog], ["x", cat]], [[dog], [cat]])
    assert scores == pytest.approx(
        {
            "images": 2,
            "words": (4 + 4 + 1 + 4) / 4,
            "div1": 100 * (4 / 8 + 5 / 5) / 2,
            "div2": 100 * (3 / 8 + 3 / 5) / 2,
            "cider_best": 1000,
            "cider_avg": 750,
            "cider_oracle": 1000,
        }
    )


def write_captions(path, names):
    """Each photo's caption is its place in the file."""
    rows = [{"image": name, "captions": [str(place)]} for place, name in enumerate(names)]
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return Path(path)


@pytest.mark.parametrize(
    ("ours", "theirs", "pairs"),
    [
        (["photos/june/a.png", "photos/july/a.png"], ["july/a.png", "june/a.png"], ["01", "10"]),
        (["june/a.png", "july/a.png"], ["/mnt/july/a.png", "/mnt/june/a.png"], ["01", "10"]),
        (["here/a.png", "b"], ["there/b.png", "there/a.png"], ["01", "10"]),
        (["photos/a.png", "photos/june/a.png"], ["june/a.png", "a.png"], ["01", "10"]),
        (["june/a.png", "july/a.png"], ["july/a.png"], ["10"]),
        (["june/a.png", "a.png"], ["a.png"], ["10"]),
        (["a.png", "b.png"], ["june/a.png", "july/a.png", "b.png"], ["12"]),
        (["june/a.png", "july/a.png", "b.png"], ["a.png", "b.png"], ["21"]),
    ],
)
def test_a_photo_is_scored_only_against_references_that_are_clearly_its_own(ours, theirs, pairs):
    files = write_captions("ours.jsonl", ours), write_captions("theirs.jsonl", theirs)
    assert [a + b for [a], [b] in zip(*read_scored(*files), strict=True)] == pairs


def test_cocos_results_are_matched_by_number_and_an_empty_caption_scores_zero(cli):
    images = [{"id": 1, "file_name": "dog.jpg"}, {"id": 2, "file_name": "cat.jpg"}]
    dog = {"image_id": 1, "caption": "one dog runs fast"}
    annotations = [dog, {"image_id": 2, "caption": "a cat"}]
    Path("theirs.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    Path("ours.json").write_text(json.dumps([{"image_id": 2, "caption": ""}, dog]))
    result = cli("metrics", "--captions", "ours.json", "--references", "theirs.json", "--json")
    assert json.loads(result.out)["cider_avg"] == pytest.approx(500)


def scored_pairs(ids, references):
    """Each result's caption is its id, and each reference's is its file's name."""
    Path("ours.json").write_text(json.dumps([{"image_id": n, "caption": str(n)} for n in ids]))
    Path("theirs.json").write_text(json.dumps(references))
    ours, theirs = read_scored(Path("ours.json"), Path("theirs.json"))
    return {int(a): b for [a], [b] in zip(ours, theirs, strict=True)}


def karpathy(**ids):
    names = ["1.png", "2.png", "3.png"]
    images = [{"filename": name, "sentences": [{"raw": name}]} for name in names]
    for key, numbers in ids.items():
        images = [image | {key: n} for image, n in zip(images, numbers, strict=True)]
    return {"images": images}


@pytest.mark.parametrize(
    "references",
    [
        karpathy(imgid=[0, 1, 2]),
        karpathy(imgid=[0.0, 1.0, 2.0]),
        karpathy(imgid=[2, 1, 0], cocoid=[0, 1, 2]),
        {
            "images": [{"id": n, "file_name": f"{n + 1}.png"} for n in range(3)],
            "annotations": [{"image_id": n, "caption": f"{n + 1}.png"} for n in range(3)],
        },
    ],
    ids=["imgid", "floats", "cocoid", "coco"],
)
def test_an_id_that_the_references_declare_wins_over_a_files_stem(references):
    assert scored_pairs([0, 1, 2], references) == {0: "1.png", 1: "2.png", 2: "3.png"}
    assert scored_pairs([0, 3], references) == {0: "1.png"}


def test_results_that_use_none_of_the_ids_are_matched_by_stem():
    assert scored_pairs([1, 3], karpathy(imgid=[7, 8, 9])) == {1: "1.png", 3: "3.png"}


def test_files_with_no_photo_in_common_are_refused(cli):
    ours, theirs = (
        write_captions("ours.jsonl", ["a.png"]),
        write_captions("theirs.jsonl", ["b.png"]),
    )
    cli("metrics", "--captions", ours, "--references", theirs, fails="theirs.jsonl: no references")


def test_scores_of_a_narrow_range_are_printed_with_two_decimals(capsys):
    metrics.print_scores({"images": 3, "div1": 40.24, "confidence_r": 0.347}, as_json=False)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[-1] for line in lines] == ["3", "40.2", "0.35"]


def test_frechet_distance_of_a_case_worked_by_hand():
    a, b = torch.tensor([[-1.0], [0.0], [1.0]]), torch.tensor([[2.0], [5.0], [8.0]])
    assert frechet_distance(a, b) == pytest.approx(5**2 + (3 - 1) ** 2)


@pytest.mark.parametrize("pictures", [200, 10])
def test_frechet_distance_equals_pytorch_fids(pictures):
    peer = pytest.importorskip("pytorch_fid.fid_score")
    a, b = (
        torch.randn(pictures, 24).double(),
        (torch.randn(pictures + 5, 24) @ torch.rand(24, 24)).double(),
    )
    theirs = peer.calculate_frechet_distance(
        a.mean(0).numpy(), a.T.cov().numpy(), b.mean(0).numpy(), b.T.cov().numpy()
    )
    assert frechet_distance(a, b) == pytest.approx(theirs, rel=1e-5)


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
    torch.save(network.state_dict(), "inception.pth")
    monkeypatch.setattr(
        inception, "load_state_dict_from_url", lambda *_, **__: network.state_dict()
    )
    peer = inception.InceptionV3()
    folders = [noise_pictures("a", [(640, 480), (200, 350)]), noise_pictures("b", [(40, 40)] * 2)]
    a, b = (fid_score.get_activations(files, peer, 1, num_workers=0) for files in folders)

    # Four pictures span three dimensions. In those, the peer's matrix square root is quick.
    axes = np.linalg.svd(np.concatenate([a, b]) - a[0], full_matrices=False).Vh[:3].T
    gaussians = [((x @ axes).mean(0), np.cov(x @ axes, rowvar=False)) for x in (a, b)]
    theirs = fid_score.calculate_frechet_distance(*gaussians[0], *gaussians[1])
    result = cli("metrics", "--fid", "a", "b", "--network", "inception.pth", "--json")
    expected = {"fid": pytest.approx(theirs, rel=1e-4), "network": "FID-Inception"}
    assert json.loads(result.out) == expected

    # Paintings come as a tensor and not as files.
    pixels = torch.from_numpy(np.array(Image.open("b/0.png"))).permute(2, 0, 1)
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
    assert json.loads(result.out)["fid"] == pytest.approx(0, abs=1e-6)
    assert decoders.call_count == 4


def test_every_readable_file_has_features_however_many_there_are(monkeypatch, capsys):
    files = noise_pictures("a", [(8, 8)] * 33)
    files[-1].write_text("nothing")  # alone in its batch
    monkeypatch.setattr(FeatureExtractor, "features", lambda _, x: torch.ones(len(x), 2048))
    assert FeatureExtractor("random", CPU, 33).of_files(files, 8).shape == (32, 2048)
    assert f"{files[-1].name}: not a picture" in capsys.readouterr().err


@pytest.mark.parametrize("kept_bytes", [0, 100])  # without a header, and with one
def test_a_folder_with_one_readable_picture_is_refused_by_name(cli, kept_bytes):
    noise_pictures("good", [(16, 16)] * 2)
    broken = noise_pictures("bad", [(16, 16)] * 2)[0]
    broken.write_bytes(broken.read_bytes()[:kept_bytes])
    flags = ["--fid", "good", "bad", "--network", "random"]
    result = cli("metrics", *flags, fails="bad: the Frechet distance needs")
    assert f"skipped {broken}" in result.err


def test_a_folder_is_at_zero_from_itself_and_sizes_may_be_mixed(cli):
    for number in range(6):
        Path("ab"[number % 2]).mkdir(exist_ok=True)
        scenes.draw(number).resize((40 + 9 * number, 64)).save(f"{'ab'[number % 2]}/{number}.png")
    Path("b/broken.png").write_text("nothing")
    same, other = (
        cli("metrics", "--fid", "a", folder, "--network", "random", "--json") for folder in "ab"
    )
    assert json.loads(same.out) == {"fid": 0, "network": "FD-ResNet50 with random weights"}
    assert json.loads(other.out)["fid"] > 0 and "fewer than the 2048 features" in other.err
    assert "broken.png: not a picture" in other.err and "3 readable pictures with 3" in other.err
