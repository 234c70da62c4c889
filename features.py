"""Photo -> Faster R-CNN's 8x8 grid features -> visual tokens.

Captioning reads a photo's grid features. Painting predicts each cell's visual token, which is the
number of its k-means cluster. train.py computes both once, before it trains.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import default_collate
from tqdm import tqdm

from config import CELLS, GRID, PATCH, Config
from data import Photo, view_of
from extras.siglip import SigLIP, load_siglip
from model import coarser
from support import checkpoints, devices, files, networks, photos


class ResNet(nn.Module):
    """The body of torchvision's Faster R-CNN, frozen, and cut after `depth` of its four stages.

    The detector goes on to propose boxes and to classify them. A fixed grid needs neither.
    """

    def __init__(self, name: str, weights: str, depth: int = 4) -> None:
        super().__init__()
        body = networks.fold_batch_norms(networks.faster_rcnn_body(name, weights))
        self.stem = nn.Sequential(body["conv1"], body["relu"], body["maxpool"])
        self.stages = nn.ModuleList(body[f"layer{number + 1}"] for number in range(depth))
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406])[:, None, None])  # of ImageNet
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225])[:, None, None])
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
        """(B, 3, S, S) from 0 to 255 -> (B, 64, F), in half precision as the cache is."""
        last_stage = self(pixels.to(self.mean.device) / 255)[-1]  # (B, F, 8, 8)
        return last_stage.flatten(2).mT.half()


Backbone = ResNet | SigLIP


def load_backbone(config: Config, device: torch.device) -> Backbone:
    if config.backbone == "siglip":  # not in the paper
        return load_siglip(config.weights, device)
    depth = {64: 2, 128: 3, 256: 4}[config.photo_size]  # the stage whose output is 8 x 8
    return ResNet(config.backbone, config.weights, depth).to(device)


def kmeans(points: Tensor, clusters: int, iterations: int = 20) -> Tensor:
    """Lloyd's algorithm, (N, D) -> (K, D): move each centroid to the mean of its nearest points."""
    centroids = _kmeans_plus_plus(points, clusters)
    for _ in tqdm(range(iterations), "k-means"):
        ids, distances = nearest(points, centroids)
        centroids, sizes = _means(points, ids, clusters)
        empty = sizes == 0  # an empty cluster starts again at a point far from its centroid
        centroids[empty] = points[distances.topk(int(empty.sum())).indices]
    return centroids


def nearest(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's nearest centroid and squared distance, by |x - c|^2 = |x|^2 - 2 x.c + |c|^2."""
    norms = centroids.square().sum(1)
    chunks = points.split(2048)  # so that points x centroids fits in memory
    best = [norms.addmm(chunk, centroids.T, alpha=-2).min(1) for chunk in chunks]
    ids = torch.cat([chunk.indices for chunk in best])
    distances = torch.cat([chunk.values for chunk in best]) + points.norm(dim=1).square()
    return ids, distances.clamp(min=0)


def _means(points: Tensor, ids: Tensor, clusters: int) -> tuple[Tensor, Tensor]:
    """The mean of each cluster's points, and their number."""
    sizes = ids.bincount(minlength=clusters)
    sums = points.new_zeros(clusters, points.shape[1]).index_add_(0, ids, points)
    return sums / sizes.clamp(min=1)[:, None], sizes


def _kmeans_plus_plus(points: Tensor, clusters: int, draws: int = 8) -> Tensor:
    """The first centroids: each is the best of a few draws, far from those before it."""
    sample = points[torch.randperm(len(points))[: max(4096, 8 * clusters)]]  # enough to draw from
    norms = sample.square().sum(1)
    chosen = [0]
    distances = norms - 2 * (sample @ sample[0]) + norms[0]  # to the nearest centroid so far
    for _ in range(clusters - 1):
        weights = distances.clamp(min=1e-12)  # equal points must leave something to draw
        drawn = torch.multinomial(weights, draws, replacement=True)
        to_drawn = norms - 2 * (sample[drawn] @ sample.T) + norms[drawn, None]
        after = to_drawn.minimum(distances)
        best = after.sum(1).argmin()
        chosen.append(int(drawn[best]))
        distances = after[best]
    return sample[chosen]


@dataclass
class Codebook:
    """The visual vocabulary. Not in the paper: features forget colour, so pixels join them."""

    centroids: Tensor  # (K, F + 3 * PATCH * PATCH)
    pixel_scale: Tensor  # what pixels are multiplied by before they join
    patches: Tensor  # (K, 3 * PATCH * PATCH), the mean look of each cluster
    colour_scale: Tensor = torch.tensor(1.0)  # and what their saturation is multiplied by

    @staticmethod
    def fit(grids: Tensor, patches: Tensor, config: Config, device: torch.device) -> "Codebook":
        """Cluster the cells of some photos, given their features and their `cell_pixels`."""
        drawn = torch.randperm(len(grids) * CELLS)[: 64 * config.clusters]  # enough for each mean
        features = grids[:, -CELLS:].flatten(0, 1)[drawn].float()
        patches = patches.flatten(0, 1)[drawn]
        colour_scale = torch.tensor(config.colour_weight).sqrt()
        saturated = _saturate(patches, colour_scale)
        # At a pixel weight of 1, pixels and features have the same variance in all.
        pixel_variance = saturated.var(0).sum().clamp(min=1e-3)
        scale = (config.pixel_weight * features.var(0).sum() / pixel_variance).sqrt()
        points = torch.cat([features, scale * saturated], dim=1).to(device)

        clusters = min(config.clusters, len(points) // 4)  # at least four cells for each
        centroids = kmeans(points, clusters)
        ids, _ = nearest(points, centroids)
        patches, sizes = _means(patches, ids.cpu(), clusters)
        used = sizes > 0  # equal cells can leave a cluster empty
        return Codebook(centroids.cpu()[used], scale, patches[used], colour_scale)

    def quantize(self, grids: Tensor, pixels: Tensor) -> Tensor:
        """Each cell's nearest centroid: (B, 64, F) and (B, 3, S, S) from 0 to 255 -> (B, 64)."""
        patches = self.pixel_scale * _saturate(cell_pixels(pixels), self.colour_scale)
        points = torch.cat([grids[:, -CELLS:].float(), patches.to(grids.device)], dim=2)
        ids, _ = nearest(points.flatten(0, 1), self.centroids.to(grids.device))
        return ids.view(-1, CELLS)


def cell_pixels(pixels: Tensor) -> Tensor:
    """(B, 3, S, S) from 0 to 255 -> each cell's own, (B, 64, 3 * PATCH * PATCH) from 0 to 1."""
    small = F.adaptive_avg_pool2d(pixels / 255, GRID * PATCH)
    return F.pixel_unshuffle(small, PATCH).flatten(2).mT


def _saturate(patches: Tensor, factor: Tensor) -> Tensor:
    """Move each pixel `factor` times as far from its own grey.

    Nine tenths of the pixels' variance is brightness, so k-means would merge red shirts with brown.
    """
    rgb = patches.unflatten(-1, (3, -1))
    grey = rgb.mean(-2, keepdim=True)
    return (rgb + (factor - 1) * (rgb - grey)).flatten(-2)


# A whole dataset


def sample_cells(
    split: list[Photo], count: int, config: Config, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The grid features and `cell_pixels` of `count` photos, drawn at random."""
    backbone = load_backbone(config, device)
    paths = [split[index].path for index in torch.randperm(len(split))[:count].tolist()]
    opened = photos.open_photos(tqdm(paths, "first features"))
    pixels = (photos.to_pixels(image, config.side) for _, image in opened)
    grids, patches = [], []
    while batch := list(islice(pixels, devices.photos_at_once(device))):
        grids.append(backbone.grid(torch.stack(batch)).cpu())
        patches.append(cell_pixels(torch.stack(batch)))
    if not grids:
        raise files.InputError(f"{config.data}: no readable photo is in the training split")
    if not all(grid.isfinite().all() for grid in grids):
        raise files.InputError(f"{config.weights}: gives features that are not finite")
    return torch.cat(grids), torch.cat(patches)


def extract(
    split: list[Photo], config: Config, codebook: Codebook, device: torch.device
) -> tuple[list[Photo], dict[str, list[Tensor]]]:
    """The readable photos, and what training needs of each, mapped from files in cache/.

    A file's name is a hash of its photos and settings, so a stale one is never read.
    """
    shards = [split[start : start + 256] for start in range(0, len(split), 256)]
    settings = [config.backbone, config.side, config.views, config.seen_cells, config.picture_size]
    settings.append(files.digest(codebook.centroids.numpy().tobytes()))
    settings.append(networks.identity(config.weights))
    names = [files.digest(str([settings, [p.digest for p in shard]]).encode()) for shard in shards]
    paths = [Path("cache", "features", f"{name}.safetensors") for name in names]

    own = list(zip(paths, shards, strict=True))[files.RANK :: devices.WORLD_SIZE]
    if missing := [(path, shard) for path, shard in own if not path.exists()]:
        backbone = load_backbone(config, device)
        for path, shard in tqdm(missing, "features by 256", disable=files.RANK > 0):
            checkpoints.write_tensors(path, _compute(shard, config, backbone, codebook, device))
    devices.barrier()

    readable = []
    cached: dict[str, list[Tensor]] = {"features": [], "cells": [], "pixels": [], "thumbnails": []}
    for path, shard in zip(paths, shards, strict=True):
        with checkpoints.reading(path):
            tensors = load_file(path)
        readable += [shard[index] for index in tensors.pop("readable").tolist()]
        for name, tensor in tensors.items():
            cached[name] += tensor.unbind()
    if skipped := {photo.path for photo in split} - {photo.path for photo in readable}:
        files.note(f"skipped {len(skipped)} photos that cannot be read, such as {min(skipped)}")
    return readable, cached


def _compute(
    shard: list[Photo], config: Config, backbone: Backbone, codebook: Codebook, device: torch.device
) -> dict[str, Tensor]:
    """Of each view, the cells that captioning reads and the visual tokens."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # or a GPU would wait for Pillow
        opened = list(pool.map(partial(_open, config), shard))
    tensors = {"readable": torch.tensor([i for i, each in enumerate(opened) if each])}
    if not any(opened):
        return tensors
    views, tensors["pixels"], tensors["thumbnails"] = default_collate(list(filter(None, opened)))
    features, cells = [], []
    for pixels in views.flatten(0, 1).split(devices.photos_at_once(device)):
        grids = backbone.grid(pixels)
        features.append(coarser(grids.float().cpu(), math.isqrt(config.seen_cells)).half())
        cells.append(codebook.quantize(grids, pixels).cpu())
    tensors["features"] = torch.cat(features).unflatten(0, views.shape[:2])
    tensors["cells"] = torch.cat(cells).unflatten(0, views.shape[:2])
    return tensors


def _open(config: Config, photo: Photo) -> tuple[Tensor, Tensor, Tensor] | None:
    """The views that the backbone reads, the picture that the GAN rebuilds, and a thumbnail."""
    for _, image in photos.open_photos([photo.path]):  # once, or never if it is unreadable
        views = [view_of(photo, image, view, config.side) for view in range(config.views)]
        margin = 1.25 if config.views > 2 else 1  # so that a crop of 80% is still sharp
        picture = photos.to_pixels(image, int(margin * config.picture_size)).permute(1, 2, 0)
        return torch.stack(views), picture, thumbnail(image)
    return None


def thumbnail(image: Image.Image) -> Tensor:
    """(3, 4, 4): enough to know a photo again after it was resized, and too little to see it."""
    return photos.to_pixels(image.resize((4, 4), Image.Resampling.BOX), 4)
