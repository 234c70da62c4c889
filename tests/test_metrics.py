"""metrics.py: Div-n, CIDEr-D and the Frechet distance, by hand and against their peers."""

from statistics import fmean

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from evaluate import FeatureExtractor
from metrics import cider_d, frechet_distance, score_captions
from support.datasets import read_scored

DOG, CAT = "one dog runs fast", "the cat sits still"


def test_div_n_of_a_case_worked_by_hand():
    scores = score_captions([["A dog runs.", "a dog sits down"], [DOG, DOG]])
    assert scores["words"] == [3.5, 4]
    assert scores["div1"] == pytest.approx([100 * 5 / 7, 100 * 4 / 8])
    assert scores["div2"] == pytest.approx([100 * 4 / 7, 100 * 3 / 8])  # over words, not bigrams


@pytest.mark.parametrize(
    ("captions", "expected"),
    [
        ([[DOG, "x"], ["x", CAT]], [500, 500, 1000]),
        ([[DOG, DOG], ["x", CAT]], [750, 1000, 1000]),
        ([["x"], ["x", CAT]], [250, 500, 500]),  # a missing caption scores 0 ...
        ([[DOG], [""]], [500, 500, 500]),  # ... as an empty one does
    ],
)
def test_cider_on_average_at_the_best_position_and_at_each_photos_best(captions, expected):
    scores = score_captions(captions, [[DOG], [CAT]])  # a match scores 1000
    ciders = [fmean(scores[f"cider_{kind}"]) for kind in ("avg", "best", "oracle")]
    assert ciders == pytest.approx(expected)


def test_cider_equals_pycocoevalcaps_on_random_sentences():
    peer = pytest.importorskip("pycocoevalcap.cider.cider").Cider()
    rng = np.random.default_rng(0)
    sentences = [rng.choice(list("abcdefgh"), rng.integers(1, 12)).tolist() for _ in range(160)]
    captions = [sentences[n : n + 1] for n in range(0, 160, 4)]
    references = [sentences[n + 1 : n + 4] for n in range(0, 160, 4)]
    joined = [{n: list(map(" ".join, x)) for n, x in enumerate(y)} for y in (references, captions)]
    _, theirs = peer.compute_score(*joined)
    assert np.ravel(cider_d(captions, references)) == pytest.approx(100 * theirs)


def test_cider_of_a_published_system(real_data):
    files = (real_data / f"scores/magic_{name}.json" for name in ("results", "references"))
    scores = score_captions(*read_scored(*files))["cider_avg"]
    assert len(scores) == 4982 and fmean(scores) == pytest.approx(49.289, abs=0.05)


def test_frechet_distance_of_a_case_worked_by_hand():
    a = torch.tensor([[-1.0], [0.0], [1.0]])
    assert frechet_distance(a, 3 * a + 5) == pytest.approx(5**2 + (3 - 1) ** 2)


@pytest.mark.parametrize("pictures", [200, 10])
def test_frechet_distance_equals_pytorch_fids(pictures):
    peer = pytest.importorskip("pytorch_fid.fid_score").calculate_frechet_distance
    a = torch.randn(pictures, 24).double()
    b = (torch.randn(pictures + 5, 24) @ torch.rand(24, 24)).double()
    theirs = peer(*(x.numpy() for x in (a.mean(0), a.T.cov(), b.mean(0), b.T.cov())))
    assert frechet_distance(a, b) == pytest.approx(theirs, rel=1e-5) and not frechet_distance(b, b)


def test_inceptions_features_equal_pytorch_fids_on_the_same_random_weights(monkeypatch):
    inception = pytest.importorskip("pytorch_fid.inception")
    state = inception._inception_v3(num_classes=1008, aux_logits=False, weights=None).state_dict()
    for weight in [x for x in state.values() if x.dim() == 4]:
        torch.nn.init.kaiming_normal_(weight)  # so that the picture matters to the end
    torch.save(state, "inception.pth")
    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: state)
    peer = inception.InceptionV3().eval()
    noise = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype="u1")
    pictures = [Image.fromarray(noise), Image.fromarray(noise[:40, :40])]  # any resizing would show
    theirs = torch.cat([peer(to_tensor(picture)[None])[0].flatten(1) for picture in pictures])
    ours = FeatureExtractor("inception.pth", torch.device("cpu")).features(pictures, 40)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
