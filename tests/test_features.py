from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import load_file
from torchvision.models import detection
from torchvision.transforms.functional import normalize

import scenes
from config import Config
from console import InputError
from data import Photo, load_dataset
from features import Backbone, Codebook, cached, extract, grid_backbone, kmeans, nearest
from files import hub_file, open_photo, to_pixels, write_tensors
from files.cache import digest
from gan import mosaic

CPU = torch.device("cpu")
SMALL = Config(backbone="resnet18", weights="random", photo_size=64, picture_size=32, clusters=32)


def imagenet(pictures):
    return normalize(pictures, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


@pytest.mark.hub
def test_backbone_equals_torchvisions_resnet_on_the_hubs_weights():
    theirs = torchvision.models.resnet50().eval()
    theirs.load_state_dict(load_file(hub_file("timm/resnet50.a1_in1k", "model.safetensors")))
    pixels = to_pixels(scenes.draw(0), 256)[None]
    expected = torch.nn.Sequential(*list(theirs.children())[:-2])(imagenet(pixels / 255))
    assert expected.shape == (1, 2048, 8, 8)
    ours = Backbone("resnet50", "imagenet").grid(pixels).float()
    torch.testing.assert_close(
        ours, expected.permute(0, 2, 3, 1).flatten(1, 2), atol=2e-3, rtol=2e-3
    )


def detector_state(variance):
    """Made-up weights, whose tiny variances make eps matter."""
    state = detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).state_dict()
    state = {key: value for key, value in state.items() if "num_batches" not in key}
    for key in [key for key in state if key.endswith("running_var")]:
        state[key].uniform_(variance, 2 * variance)
        state[key.replace("running_var", "weight")].uniform_(0.5, 1).mul_((variance + 1e-5) ** 0.5)
        state[key.replace("running_var", "running_mean")].normal_(0, 0.1)
    return state


def assert_equals_body(weights, detector):
    pictures = torch.rand(1, 3, 64, 64)
    expected = detector.eval().backbone.body(imagenet(pictures))["3"]
    ours = Backbone("resnet50", weights)(pictures)[-1]
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3)


def test_backbone_equals_the_body_of_torchvisions_detector(monkeypatch):
    state = detector_state(1e-4)
    monkeypatch.setattr(
        detection.FasterRCNN_ResNet50_FPN_Weights, "get_state_dict", lambda *_, **__: state
    )
    detector = detection.fasterrcnn_resnet50_fpn(weights="COCO_V1")
    assert_equals_body("coco", detector)
    torch.save(state, "published.pth")
    monkeypatch.setattr("files.weights.COCO_DIGEST", digest(Path("published.pth")))
    assert_equals_body("published.pth", detector)
    with pytest.raises(InputError, match="not the weights of a resnet18"):
        Backbone("resnet18", "published.pth")


def test_a_users_own_detector_is_run_as_torchvision_runs_it():
    state = detector_state(1e-12)  # at eps = 0, these overflow
    detector = detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None)
    detector.load_state_dict(state)
    torch.save(state, "own.pth")
    assert_equals_body("own.pth", detector)


def test_a_photos_features_do_not_depend_on_its_batch():
    backbone = grid_backbone(SMALL, CPU)
    pixels = torch.randint(256, (5, 3, 64, 64), dtype=torch.uint8)
    alone = torch.cat([backbone.grid(photo[None]) for photo in pixels])
    assert backbone.grid(pixels).equal(alone)


def test_an_extraction_that_was_stopped_goes_on_to_the_same_features():
    photos = load_dataset(Config(limit=6))["train"]
    _, files = extract(photos, SMALL, CPU)
    unbroken = cached(files, "features")
    files[-1].unlink()
    assert cached(extract(photos, SMALL, CPU)[1], "features").equal(unbroken)


def test_features_are_the_same_in_training_and_in_sampling(photo):
    _, files = extract([Photo("", [], path=photo)], SMALL, CPU)
    sampled = grid_backbone(SMALL, CPU).grid(to_pixels(open_photo(photo), 64)[None])
    assert sampled.shape == (1, 64, 128) and cached(files, "features").equal(sampled.float())


def test_the_cache_is_reused_but_never_for_another_photo_or_backbone(photo, monkeypatch):
    def features(config):
        return cached(extract([Photo("", [], path=photo)], config, CPU)[1], "features")

    first = features(SMALL)
    with monkeypatch.context() as patch:
        patch.delattr("features.grid_backbone")
        assert features(SMALL).equal(first)
    assert features(replace(SMALL, photo_size=128)).shape == (1, 64, 256)
    torch.manual_seed(1)
    torch.save(torchvision.models.resnet18().state_dict(), "other.pth")
    assert not features(replace(SMALL, weights=str(Path("other.pth").resolve()))).equal(first)
    scenes.draw(1).save(photo)
    assert not features(SMALL).equal(first)


def test_a_broken_photo_is_named_and_the_rest_are_cached(own_photos, cli):
    (own_photos / "3.jpg").write_bytes((own_photos / "3.jpg").read_bytes()[:900])
    result = cli(
        "features",
        "--data",
        "mine",
        "--random-weights",
        "--backbone",
        "resnet18",
        "--photo-size",
        64,
    )
    assert (
        "3.jpg: broken picture" in result.err
        and len(list(Path("cache").rglob("*.safetensors"))) == 19
    )


def test_kmeans_finds_far_apart_groups():
    centres = 20 * torch.eye(6)
    found = kmeans(centres.repeat(500, 1) + torch.randn(3000, 6), 6)
    assert torch.cdist(centres, found).min(1).values.max() < 0.3


def test_kmeans_leaves_no_cluster_empty_when_most_points_are_equal():
    points = torch.cat([torch.zeros(3000, 4), torch.randn(40, 4)])
    assert len(nearest(points, kmeans(points, 30))[0].unique()) == 30


@pytest.mark.hub
def test_kmeans_is_within_two_percent_of_scikit_learn_on_real_features(real_data):
    cluster = pytest.importorskip("sklearn.cluster")
    config = Config(data=str(real_data / "flickr8k"), limit=48, backbone="resnet18")
    points = cached(extract(load_dataset(config)["train"], config, CPU)[1], "features").flatten(
        0, 1
    )
    inertia = torch.cdist(points, kmeans(points, 48)).min(1).values.square().sum()
    assert inertia < 1.02 * cluster.KMeans(48, random_state=0).fit(points.numpy()).inertia_


def test_visual_tokens_keep_a_pictures_colours_and_layout():
    files = extract(load_dataset(Config(limit=40))["train"], SMALL, CPU)[1]
    codebook = Codebook.fit(files[:32], replace(SMALL, clusters=128, pixel_weight=8.0), CPU)
    real, painted = (
        cached(files[32:], "pixels"),
        mosaic(codebook.patches, codebook.tokens(files[32:], CPU), 32),
    )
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
