"""features.py: the backbone, the visual tokens and the cache."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.transforms.functional import normalize

from config import Config
from data import load_dataset, view_of
from extras.scenes import Scene
from features import Codebook, ResNet, cell_pixels, extract, kmeans, nearest, sample_cells
from support.files import InputError
from support.photos import open_photo

CPU = torch.device("cpu")
SMALL = Config(backbone="resnet18", weights="random", photo_size=64, picture_size=32, clusters=16)
pytestmark = pytest.mark.usefixtures("quick_resnets")


def assert_equals_body(weights, detector):
    pixels = torch.randint(256, (1, 3, 64, 96))
    x = normalize(pixels / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    row_by_row = detector.eval().backbone.body(x)["3"].permute(0, 2, 3, 1).flatten(1, 2)
    assert_close(ResNet("resnet50", weights).grid(pixels).float(), row_by_row, atol=1e-3, rtol=2e-3)


def test_backbone_equals_the_body_of_torchvisions_detector_be_it_the_users_or_cocos(monkeypatch):
    own = detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None)
    state = {key: x for key, x in own.state_dict().items() if "num_batches" not in key}
    for key in [key for key in state if key.endswith("running_var")]:
        state[key].uniform_(1e-4, 2e-4)  # so small that the batch norms' epsilon matters
        state[key.replace("running_var", "weight")].uniform_(0.005, 0.01)
        state[key.replace("running_var", "running_mean")].normal_(0, 0.1)
    torch.save(state, "own.pth")
    assert_equals_body("own.pth", own)
    with pytest.raises(InputError, match="own.pth"):
        ResNet("resnet18", "own.pth")

    for module in ("torch.hub", "torchvision.models._api"):
        monkeypatch.setattr(f"{module}.load_state_dict_from_url", lambda *_, **__: state)
    assert_equals_body("coco", detection.fasterrcnn_resnet50_fpn(weights="COCO_V1"))


def test_kmeans_finds_far_apart_groups_and_leaves_no_cluster_empty_among_equal_points():
    centres = 20 * torch.eye(6)
    found = kmeans(centres.repeat(500, 1) + torch.randn(3000, 6), 6)
    assert torch.cdist(centres, found).min(1).values.max() < 0.3
    points = torch.cat([torch.zeros(3000, 4), torch.randn(40, 4)])
    assert len(nearest(points, kmeans(points, 30))[0].unique()) == 30


@pytest.mark.hub
def test_kmeans_is_within_two_percent_of_scikit_learn_on_real_features(real_data):
    cluster = pytest.importorskip("sklearn.cluster")
    config = Config(data=str(real_data / "flickr8k"), limit=48, backbone="resnet18", photo_size=128)
    points = sample_cells(load_dataset(config)["train"], 48, config, CPU)[0].flatten(0, 1).float()
    inertia = torch.cdist(points, kmeans(points, 48)).min(1).values.square().sum()
    assert inertia < 1.02 * cluster.KMeans(48, random_state=0).fit(points.numpy()).inertia_


@pytest.mark.parametrize(("weight", "alike"), [(1.0, 2), (100.0, 1)])
def test_the_colour_weight_makes_tokens_tell_hues_apart_before_shades(weight, alike):
    colours = [(90, 50, 50), (200, 160, 160), (50, 50, 90), (160, 160, 200)]  # two reds, two blues
    pixels = torch.tensor(colours).view(4, 3, 1, 1).expand(4, 3, 32, 32)
    config = Config(clusters=2, pixel_weight=100.0, colour_weight=weight)
    codebook = Codebook.fit(grids := torch.randn(4, 64, 4), cell_pixels(pixels), config, CPU)
    tokens = codebook.quantize(grids, pixels)[:, 0]
    assert (tokens == tokens[0]).nonzero().flatten().tolist() == [0, alike]
    look = codebook.patches[tokens[0]].view(3, -1).mean(1)  # is the mean of the two
    assert_close(255 * look, pixels[[0, alike], :, 0, 0].float().mean(0), atol=12, rtol=0)


@pytest.fixture
def split():
    return load_dataset(Config(limit=3))["train"]


@pytest.fixture
def codebook(split):
    return Codebook.fit(*sample_cells(split, 3, SMALL, CPU), SMALL, CPU)


@pytest.mark.parametrize("side", [2, 8])
def test_each_view_has_its_own_tokens_and_the_features_of_its_seen_cells(split, codebook, side):
    _, cached = extract(split, replace(SMALL, views=4, seen_cells=side**2), codebook, CPU)
    for photo, features, cells in zip(split, cached["features"], cached["cells"], strict=True):
        views = torch.stack([view_of(photo, open_photo(photo.path), view, 64) for view in range(4)])
        grids = ResNet("resnet18", "random", depth=2).grid(views)
        expected = F.avg_pool2d(grids.float().mT.view(4, 128, 8, 8), 8 // side).flatten(2).mT
        assert_close(features, expected.half())
        assert cells.equal(codebook.quantize(grids, views)) and len(cells.unique(dim=0)) == 4


def test_the_cache_is_reused_but_never_for_another_photo_or_setting(split, codebook, monkeypatch):
    def is_cached(codebook=codebook, **settings):
        with suppress(ZeroDivisionError):
            return extract(list(map(replace, split)), replace(config, **settings), codebook, CPU)

    torch.save(torchvision.models.resnet18().state_dict(), "own.pth")
    config = replace(SMALL, weights="own.pth")
    extract(split, config, codebook, CPU)
    monkeypatch.setattr("features.load_backbone", lambda *_: 1 / 0)
    assert is_cached(seed=1, width=8)
    assert not is_cached(backbone="resnet50") and not is_cached(weights="random")
    assert not is_cached(photo_size=128) and not is_cached(picture_size=64)
    assert not is_cached(views=2) and not is_cached(seen_cells=4)
    assert not is_cached(replace(codebook, centroids=codebook.centroids.flip(0)))
    Scene(9).draw().save(split[0].path)
    assert not is_cached()
    Scene(0).draw().save(split[0].path)
    assert is_cached()
    torch.save(torchvision.models.resnet18().state_dict(), "own.pth")
    assert not is_cached()


def test_an_unreadable_photo_is_named_and_the_others_keep_their_features(split, codebook, capsys):
    whole = extract(split, SMALL, codebook, CPU)[1]["features"]
    broken = replace(split[1], path=Path("broken.png"))
    os.truncate(split[1].path.rename(broken.path), 200)
    readable, cached = extract([split[0], broken, split[2]], SMALL, codebook, CPU)
    assert readable == split[::2] and "broken.png" in capsys.readouterr().err
    assert_close(cached["features"], whole[::2])
    for _ in ("computed", "cached"):
        assert extract([broken], SMALL, codebook, CPU)[0] == []
        assert "broken.png" in capsys.readouterr().err
    with pytest.raises(InputError, match="no readable photo"):
        sample_cells([broken], 1, SMALL, CPU)
