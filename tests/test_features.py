"""features.py: the backbone, the cache and the visual tokens."""

import os
from dataclasses import replace
from pathlib import Path

from config import Config

import pytest
import torch
import torchvision
from safetensors.torch import load_file
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.transforms.functional import normalize

from data import load_dataset, mirror_image
from extras import scenes
from features import Backbone, Codebook, extract, grid_backbone, kmeans, nearest
from gan import mosaic
from support.cache import cached, digest
from support.console import InputError
from support.downloads import hub_file
from support.photos import open_photo, to_pixels
from support.readers.records import Photo
from support.tensors import write_tensors

CPU = torch.device("cpu")
SMALL = Config(backbone="resnet18", weights="random", photo_size=64, picture_size=32)


def imagenet(pictures):
    return normalize(pictures, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def features_of(photos, **settings):
    _, files = extract(photos, replace(SMALL, **settings), CPU)
    return cached(files, "features")


# The backbone


@pytest.mark.hub
def test_backbone_equals_torchvisions_resnet_on_the_hubs_weights():
    theirs = torchvision.models.resnet50().eval()
    theirs.load_state_dict(load_file(hub_file("timm/resnet50.a1_in1k", "model.safetensors")))
    pixels = to_pixels(scenes.draw(0), 256)[None]
    expected = torch.nn.Sequential(*list(theirs.children())[:-2])(imagenet(pixels / 255))
    assert expected.shape == (1, 2048, 8, 8)
    ours = Backbone("resnet50", "imagenet").grid(pixels).float()
    assert_close(ours, expected.permute(0, 2, 3, 1).flatten(1, 2), atol=2e-3, rtol=2e-3)


def with_variance(detector, variance):
    """Its made-up weights, changed so that tiny variances make the batch norms' epsilon matter."""
    state = {key: x for key, x in detector.state_dict().items() if "num_batches" not in key}
    for key in [key for key in state if key.endswith("running_var")]:
        state[key].uniform_(variance, 2 * variance)
        state[key.replace("running_var", "weight")].uniform_(0.5, 1).mul_((variance + 1e-5) ** 0.5)
        state[key.replace("running_var", "running_mean")].normal_(0, 0.1)
    return state


def assert_equals_body(weights, detector):
    pictures = torch.rand(1, 3, 64, 64)
    expected = detector.eval().backbone.body(imagenet(pictures))["3"]
    assert_close(Backbone("resnet50", weights)(pictures)[-1], expected, atol=1e-4, rtol=1e-3)


def test_backbone_equals_the_body_of_torchvisions_detector_be_it_the_users_or_cocos(monkeypatch):
    own = detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None)
    torch.save(with_variance(own, 1e-12), "own.pth")  # at an epsilon of 0, these overflow
    assert_equals_body("own.pth", own)
    with pytest.raises(InputError, match="own.pth: not the weights of a resnet18"):
        Backbone("resnet18", "own.pth")

    state = with_variance(own, 1e-4)
    published = detection.FasterRCNN_ResNet50_FPN_Weights
    monkeypatch.setattr(published, "get_state_dict", lambda *_, **__: state)
    coco = detection.fasterrcnn_resnet50_fpn(weights="COCO_V1")
    assert_equals_body("coco", coco)
    torch.save(state, "coco.pth")
    monkeypatch.setattr("support.downloads._COCO_DIGEST", digest(Path("coco.pth")))
    assert_equals_body("coco.pth", coco)


def test_features_are_the_same_in_training_and_in_sampling_in_any_batch():
    photos = scenes.photos("train", 5)
    pixels = torch.stack([to_pixels(open_photo(photo.path), 64) for photo in photos])
    sampled = grid_backbone(SMALL, CPU).grid(pixels).float()
    assert sampled.shape == (5, 64, 128)
    assert features_of(photos).equal(sampled)


# The cache


def test_an_extraction_that_was_stopped_goes_on_to_the_same_features():
    photos = scenes.photos("train", 4)
    _, files = extract(photos, SMALL, CPU)
    unbroken = cached(files, "features")
    files[-1].unlink()
    os.truncate(files[-2], files[-2].stat().st_size // 2)
    assert features_of(photos).equal(unbroken)


def test_the_cache_is_reused_but_never_for_another_photo_or_backbone(photo, monkeypatch):
    photos = [Photo("", [], path=photo)]
    first = features_of(photos)
    with monkeypatch.context() as patched:
        patched.delattr("features.grid_backbone")
        assert features_of(photos).equal(first)
    assert features_of(photos, photo_size=128).shape == (1, 64, 256)
    torch.manual_seed(1)
    torch.save(torchvision.models.resnet18().state_dict(), "other.pth")
    assert not features_of(photos, weights=os.path.abspath("other.pth")).equal(first)
    scenes.draw(1).save(photo)
    assert not features_of(photos).equal(first)


def test_a_mirror_image_is_cached_beside_its_photo():
    (photo,) = scenes.photos("train", 1)
    _, files = extract([photo, mirror_image(photo)], SMALL, CPU)
    pixels, mirrored = cached(files, "pixels")
    assert_close(mirrored, pixels.flip(2), atol=0.01, rtol=0)


def test_a_broken_photo_is_named_and_the_rest_are_cached(capsys):
    photos = scenes.photos("train", 3)
    os.truncate(photos[1].path, 200)
    readable, _ = extract(photos, SMALL, CPU)
    assert readable == photos[::2] and len(list(Path("cache").rglob("*.safetensors"))) == 2
    assert "1.png: broken picture" in capsys.readouterr().err


# Visual tokens


def test_kmeans_finds_far_apart_groups():
    centres = 20 * torch.eye(6)
    found = kmeans(centres.repeat(500, 1) + torch.randn(3000, 6), 6)
    assert torch.cdist(centres, found).min(1).values.max() < 0.3


def test_kmeans_leaves_no_cluster_empty_when_most_points_are_equal():
    points = torch.cat([torch.zeros(3000, 4), torch.randn(40, 4)])
    ids, _ = nearest(points, kmeans(points, 30))
    assert len(ids.unique()) == 30


@pytest.mark.hub
def test_kmeans_is_within_two_percent_of_scikit_learn_on_real_features(real_data):
    cluster = pytest.importorskip("sklearn.cluster")
    photos = load_dataset(Config(data=str(real_data / "flickr8k"), limit=48))["train"]
    points = features_of(photos, weights="imagenet", photo_size=256).flatten(0, 1)
    inertia = torch.cdist(points, kmeans(points, 48)).min(1).values.square().sum()
    assert inertia < 1.02 * cluster.KMeans(48, random_state=0).fit(points.numpy()).inertia_


def test_visual_tokens_keep_a_pictures_colours_and_layout():
    _, files = extract(scenes.photos("train", 40), SMALL, CPU)
    codebook = Codebook.fit(files[:32], replace(SMALL, clusters=128, pixel_weight=8.0), CPU)
    real = cached(files[32:], "pixels")
    painted = mosaic(codebook.patches, codebook.tokens(files[32:], CPU), 32)
    assert (painted - real).abs().mean() < 0.5 * (painted.transpose(2, 3) - real).abs().mean()


@pytest.mark.parametrize(("weight", "alike"), [(1.0, "brightness"), (100.0, "hue")])
def test_the_colour_weight_makes_tokens_tell_hues_apart_before_shades(weight, alike):
    colours = [(90, 50, 50), (200, 160, 160), (50, 50, 90), (160, 160, 200)]  # two reds, two blues
    files = [Path(f"{number}.safetensors") for number in range(len(colours))]
    for file, colour in zip(files, colours, strict=True):
        pixels = torch.tensor(colour, dtype=torch.uint8).view(3, 1, 1).expand(3, 32, 32)
        write_tensors(file, {"features": torch.randn(64, 4), "pixels": pixels})
    config = Config(clusters=2, pixel_weight=100.0, colour_weight=weight)
    dark_red, light_red, dark_blue, _ = Codebook.fit(files, config, CPU).tokens(files, CPU)[:, 0]
    assert (dark_red == light_red) == (alike == "hue")
    assert (dark_red == dark_blue) == (alike == "brightness")
