"""Photo -> Faster R-CNN's 8x8 grid features -> visual tokens.

Captioning reads a photo's grid features. Painting predicts each cell's visual token, which is the
number of its k-means cluster. train.py computes both once, before it trains.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from config import CELLS, GRID, PATCH, Config

import torch
import torch.nn.functional as F
from PIL import ImageOps
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from tqdm import tqdm

from extras.siglip import SigLIP
from support.cache import cache_files, cached, is_whole
from support.console import RANK, WORLD_SIZE, InputError, failing_as, note
from support.devices import barrier
from support.downloads import TRAINING_ADVICE, is_coco_detector, resnet_weights
from support.photos import open_photo, to_pixels
from support.readers.records import Photo
from support.tensors import write_tensors

_IMAGENET_MEAN = (0.485, 0.456, 0.406)  # of red, green and blue
_IMAGENET_STD = (0.229, 0.224, 0.225)
_BODY = "backbone.body."  # where a Faster R-CNN's weights keep its ResNet
_DEPTH_OF_8X8 = {64: 2, 128: 3, 256: 4}  # by the photo's size: a ResNet's stage with that output
_PHOTOS = 16  # read from disk at a time
_POINTS = 2048  # compared with the centroids at a time, so that points x centroids fits in memory
_SEEDING_POINTS = 4096  # the least that k-means++ chooses its first centroids from ...
_SEEDING_POINTS_EACH = 8  # ... or this many for each centroid
_SEEDING_DRAWS = 8  # candidates for each; about scikit-learn's 2 + log K
_CELLS_EACH = 64  # cells clustered for each visual token, enough for a steady mean
_LEAST_CELLS_EACH = 4  # with fewer, a token would be one photo's cell
_LEAST_VARIANCE = 1e-3  # pixels that hardly vary are not blown up


def faster_rcnn_body(name: str, weights: str, advice: str) -> nn.ModuleDict:
    """The ResNet with which torchvision's Faster R-CNN reads a photo.

    The detector goes on to propose boxes and to classify them. A fixed grid needs neither.
    """
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone  # a slow import

    with torch.random.fork_rng(devices=[]):  # "random" must mean the same weights every time
        torch.default_generator.manual_seed(0)
        backbone = resnet_fpn_backbone(backbone_name=name, weights=None, norm_layer=nn.BatchNorm2d)
    body = backbone.body.eval()
    if weights == "random":
        return body

    state = resnet_weights(name, weights, advice)
    of_detector = {key.removeprefix(_BODY): state[key] for key in state if key.startswith(_BODY)}
    of_classifier = {key: state[key] for key in state if not key.startswith("fc.")}
    with failing_as(f"{weights}: not the weights of a {name} or of a Faster R-CNN built on one"):
        body.load_state_dict(of_detector or of_classifier)
    if is_coco_detector(weights):  # torchvision runs it so, and no file records that
        for module in body.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = 0.0
    return body


class Backbone(nn.Module):
    """That body, frozen, and cut after `depth` of its four stages."""

    def __init__(
        self, name: str, weights: str, depth: int = 4, advice: str = TRAINING_ADVICE
    ) -> None:
        super().__init__()
        body = faster_rcnn_body(name, weights, advice)
        _fold_batch_norms(body)
        self.stem = nn.Sequential(body["conv1"], body["relu"], body["maxpool"])
        self.stages = nn.ModuleList(body[f"layer{number + 1}"] for number in range(depth))
        self.mean = nn.Buffer(torch.tensor(_IMAGENET_MEAN)[:, None, None])
        self.std = nn.Buffer(torch.tensor(_IMAGENET_STD)[:, None, None])
        self.requires_grad_(False)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pictures: Tensor) -> list[Tensor]:
        """(B, 3, S, S) from 0 to 1 -> the output of each stage, at S/4, S/8, S/16 and S/32."""
        x = (pictures - self.mean) / self.std
        x = self.stem(x.contiguous(memory_format=torch.channels_last))
        outputs = []
        for stage in self.stages:
            x = stage(x)
            outputs.append(x)
        return outputs

    def grid(self, pixels: Tensor) -> Tensor:
        """(B, 3, S, S) from 0 to 255 -> (B, 64, F), rounded to half precision as the cache is."""
        photos = pixels.to(self.mean.device).split(1)  # in a batch, rounding depends on the others
        maps = torch.cat([self(photo / 255)[-1] for photo in photos])  # (B, F, 8, 8)
        return maps.flatten(2).mT.half()


def _fold_batch_norms(resnet: nn.Module) -> None:
    """A frozen batch norm is a fixed scale and shift. In its convolution, it costs nothing."""
    for module in list(resnet.modules()):
        children = list(module.named_children())
        for (conv_name, conv), (norm_name, norm) in zip(children, children[1:], strict=False):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())


def grid_backbone(
    config: Config, device: torch.device, advice: str = TRAINING_ADVICE
) -> Backbone | SigLIP:
    """The run's backbone. `advice` says what to do if its weights cannot be downloaded."""
    if config.backbone == "siglip":
        return SigLIP(config.weights, device, advice)
    depth = _DEPTH_OF_8X8[config.photo_size]
    return Backbone(config.backbone, config.weights, depth, advice).to(device)


def nearest(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's nearest centroid and squared distance, by |x - c|^2 = |x|^2 - 2 x.c + |c|^2."""
    norms = centroids.square().sum(1)
    best = [norms.addmm(chunk, centroids.T, alpha=-2).min(1) for chunk in points.split(_POINTS)]
    ids = torch.cat([chunk.indices for chunk in best])
    distances = torch.cat([chunk.values for chunk in best]) + points.norm(dim=1).square()
    return ids, distances.clamp(min=0)


def kmeans(points: Tensor, clusters: int, iterations: int = 20) -> Tensor:
    """Lloyd's algorithm, (N, D) -> (K, D): move each centroid to the mean of its nearest points."""
    centroids = _kmeans_plus_plus(points, clusters)
    for _ in tqdm(range(iterations), "k-means"):
        ids, distances = nearest(points, centroids)
        centroids, sizes = _means(points, ids, clusters)
        empty = sizes == 0  # an empty cluster starts again at a point that is served worst
        centroids[empty] = points[distances.topk(int(empty.sum())).indices]
    return centroids


def _means(points: Tensor, ids: Tensor, clusters: int) -> tuple[Tensor, Tensor]:
    """The mean of each cluster's points, and their number."""
    sizes = ids.bincount(minlength=clusters)
    sums = points.new_zeros(clusters, points.shape[1]).index_add_(0, ids, points)
    return sums / sizes.clamp(min=1)[:, None], sizes


def _kmeans_plus_plus(points: Tensor, clusters: int) -> Tensor:
    """The first centroids: each is drawn far from those before it."""
    count = max(_SEEDING_POINTS, _SEEDING_POINTS_EACH * clusters)
    sample = points[torch.randperm(len(points))[:count]]
    norms = sample.square().sum(1)
    chosen = [0]
    distances = norms - 2 * (sample @ sample[0]) + norms[0]  # to the nearest centroid so far
    for _ in range(clusters - 1):
        # Of a few draws, keep the one that brings the other points nearest.
        weights = distances.clamp(min=1e-12)  # equal points must leave something to draw
        draws = torch.multinomial(weights, _SEEDING_DRAWS, replacement=True)
        to_draws = norms - 2 * (sample[draws] @ sample.T) + norms[draws, None]
        after = to_draws.minimum(distances)
        best = after.sum(1).argmin()
        chosen.append(int(draws[best]))
        distances = after[best]
    return sample[chosen]


def cell_pixels(pictures: Tensor) -> Tensor:
    """(B, 3, S, S) -> each cell's own pixels, (B, 64, 3 * PATCH * PATCH)."""
    small = F.adaptive_avg_pool2d(pictures, GRID * PATCH)
    return F.pixel_unshuffle(small, PATCH).flatten(2).mT


def _saturate(pixels: Tensor, factor: Tensor) -> Tensor:
    """Move each pixel `factor` times as far from its own grey: (..., 3 * PATCH * PATCH).

    Nine tenths of the pixels' variance is brightness, so k-means would merge red shirts with brown.
    """
    rgb = pixels.unflatten(-1, (3, -1))
    grey = rgb.mean(-2, keepdim=True)
    return (rgb + (factor - 1) * (rgb - grey)).flatten(-2)


@dataclass
class Codebook:
    """The visual vocabulary. Not in the paper: features forget colour, so pixels join them."""

    centroids: Tensor  # (K, F + 3 * PATCH * PATCH)
    pixel_scale: Tensor  # what pixels are multiplied by before they join
    patches: Tensor  # (K, 3 * PATCH * PATCH), the mean look of each cluster
    colour_scale: Tensor = torch.tensor(1.0)  # and what their colour is, apart from brightness

    @staticmethod
    def fit(files: list[Path], config: Config, device: torch.device) -> "Codebook":
        """Cluster cells of the cached photos."""
        features, pixels = _draw_cells(files, _CELLS_EACH * config.clusters)
        colour_scale = torch.tensor(config.colour_weight).sqrt()
        saturated = _saturate(pixels, colour_scale)
        # At a pixel weight of 1, pixels and features have the same variance in all.
        pixel_variance = saturated.var(0).sum().clamp(min=_LEAST_VARIANCE)
        scale = (config.pixel_weight * features.var(0).sum() / pixel_variance).sqrt()
        points = torch.cat([features, scale * saturated], dim=1).to(device)

        clusters = min(config.clusters, len(points) // _LEAST_CELLS_EACH)
        centroids = kmeans(points, clusters)
        ids, _ = nearest(points, centroids)
        patches, sizes = _means(pixels, ids.cpu(), clusters)
        used = sizes > 0  # equal cells can leave a cluster empty
        return Codebook(centroids.cpu()[used], scale, patches[used], colour_scale)

    def tokens(self, files: list[Path], device: torch.device) -> Tensor:
        """Cached photos -> their visual tokens, (B, 64)."""
        on_device = replace(self, centroids=self.centroids.to(device))
        ids = torch.empty(len(files), CELLS, dtype=torch.long)
        for start in tqdm(range(0, len(files), _PHOTOS), "tokens", disable=RANK > 0, delay=2):
            batch = slice(start, start + _PHOTOS)
            features = cached(files[batch], "features")
            ids[batch] = on_device.quantize(features, cached(files[batch], "pixels"))
        return ids

    def quantize(self, features: Tensor, pictures: Tensor) -> Tensor:
        """Each cell's nearest centroid: (B, 64, F) and (B, 3, S, S) from 0 to 1 -> (B, 64)."""
        pixels = self.pixel_scale * _saturate(cell_pixels(pictures), self.colour_scale)
        points = torch.cat([features[:, -CELLS:], pixels], dim=2).flatten(0, 1)
        ids, _ = nearest(points.to(self.centroids.device), self.centroids)
        return ids.view(-1, CELLS)


def _draw_cells(files: list[Path], count: int) -> tuple[Tensor, Tensor]:
    """The features and pixels of about `count` cells, drawn evenly from the photos."""
    files = [files[index] for index in torch.randperm(len(files))[:count].tolist()]
    each = min(CELLS, math.ceil(count / len(files)))
    # Filled in place: many small tensors, each cut from a large one, would fragment gigabytes.
    features = torch.empty(len(files), each, cached(files[:1], "features").shape[2])
    pixels = torch.empty(len(files), each, 3 * PATCH * PATCH)
    for index, file in enumerate(files):
        cells = torch.randperm(CELLS)[:each]
        features[index] = cached([file], "features")[0, -CELLS:][cells]
        pixels[index] = cell_pixels(cached([file], "pixels"))[0, cells]
    return features.flatten(0, 1), pixels.flatten(0, 1)


def extract(
    photos: list[Photo], config: Config, device: torch.device, advice: str = TRAINING_ADVICE
) -> tuple[list[Photo], list[Path]]:
    """Cache each photo's features and small picture. Returns the readable ones, and their files."""
    files = cache_files(photos, config)
    todo = list(dict(zip(files, photos, strict=True)).items())
    if torch.distributed.is_initialized():
        todo = todo[RANK::WORLD_SIZE]
    todo = [(file, photo) for file, photo in todo if not is_whole(file)]
    if todo:
        backbone = grid_backbone(config, device, advice)
        for file, photo in tqdm(todo, "features", disable=RANK > 0):
            _cache_photo(file, photo, backbone, config)
    barrier()
    readable = [index for index, file in enumerate(files) if file.exists()]
    if len(readable) < len(photos):
        note(f"{len(photos) - len(readable)} of {len(photos)} photos could not be read")
    return [photos[index] for index in readable], [files[index] for index in readable]


def _cache_photo(file: Path, photo: Photo, backbone: Backbone | SigLIP, config: Config) -> None:
    try:
        image = open_photo(photo.path)
    except InputError as error:
        return note(f"skipped {error}")
    if photo.mirrored:
        image = ImageOps.mirror(image)
    grid = backbone.grid(to_pixels(image, config.side)[None])[0]
    if not grid.isfinite().all():
        raise InputError(f"{config.weights}: gives NaN or infinite features for {photo.path}")
    pixels = to_pixels(image, config.picture_size)
    write_tensors(file, {"features": grid, "pixels": pixels}, durable=False)
