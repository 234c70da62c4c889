"""Photo -> 8x8 grid features -> visual tokens: the backbone, k-means, and their cache.

Captioning reads a photo's grid features. Painting predicts each cell's visual token, which is the
number of its k-means cluster. `python features.py --data PATH` fills the cache ahead of training.
"""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torchvision.transforms.functional import normalize
from tqdm import tqdm

from config import CELLS, GRID, Config, add_settings, chosen_settings
from console import RANK, Parser, choose_device, command, failing_as, note
from data import Photo, load_dataset
from files import hub_file, open_photos, to_pixels, write_tensors

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]  # the mean and spread of the colours that ResNets expect
PATCH = 4  # a cell's own pixels are clustered at PATCH x PATCH


class Backbone(nn.Module):
    """A frozen ResNet, the body of torchvision's Faster R-CNN, cut after `depth` of its four stages."""

    def __init__(self, name: str, weights: str, depth: int = 4) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):  # "random" must mean the same weights every time
            torch.default_generator.manual_seed(0)
            resnet = torchvision.models.get_model(name).eval()
        resnet.fc = nn.Identity()
        if weights != "random":
            load_resnet(resnet, name, weights)
        # A frozen batch norm is a fixed scale and shift. Folded into its convolution, it costs nothing.
        for module in list(resnet.modules()):
            children = list(module.named_children())
            for (conv_name, conv), (norm_name, norm) in zip(children, children[1:], strict=False):
                if isinstance(norm, nn.BatchNorm2d):
                    setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                    setattr(module, norm_name, nn.Identity())
        self.stem = nn.Sequential(resnet.conv1, resnet.relu, resnet.maxpool)
        self.stages = nn.ModuleList([resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4][:depth])
        self.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pictures: Tensor) -> list[Tensor]:
        """(B, 3, S, S) from 0 to 1 -> the output of each stage, at S/4, S/8, S/16 and S/32."""
        x = self.stem(normalize(pictures, *IMAGENET).contiguous(memory_format=torch.channels_last))
        return [x := stage(x) for stage in self.stages]

    def grid(self, pixels: Tensor) -> Tensor:
        """(B, 3, S, S) from 0 to 255 -> (B, 64, F), rounded to half precision as the cache is."""
        # Four at a time stay in a CPU's cache, which is faster than a large batch.
        chunks = pixels.to(device := next(self.parameters()).device).split(4 if device.type == "cpu" else len(pixels))
        return torch.cat([self(chunk / 255)[-1].flatten(2).transpose(1, 2).half() for chunk in chunks])


def read_weights(path: str) -> dict[str, Tensor]:
    with failing_as(f"{path}: not a file of weights ({{cause}})"):
        return load_file(path) if path.endswith(".safetensors") else dict(torch.load(path, "cpu", weights_only=True))


def load_resnet(resnet: nn.Module, name: str, weights: str) -> None:
    if weights == "imagenet":
        state = load_file(hub_file(f"timm/{name}.a1_in1k", "model.safetensors"))
    elif weights == "coco":
        detector = torchvision.models.detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1
        with failing_as(f"could not download {detector.url}; use --weights imagenet, or a file, or --random-weights"):
            state = detector.get_state_dict(progress=True, weights_only=True)
    else:
        state = read_weights(weights)
    if body := {key.removeprefix("backbone.body."): state[key] for key in state if key.startswith("backbone.body.")}:
        state = body
        for module in (module for module in resnet.modules() if isinstance(module, nn.BatchNorm2d)):
            module.eps = 0.0  # as torchvision runs its COCO detector
    with failing_as(f"{weights}: not the weights of a {name} or of a Faster R-CNN built on one"):
        resnet.load_state_dict({key: value for key, value in state.items() if not key.startswith("fc.")})


def grid_backbone(config: Config, device: torch.device) -> Backbone:
    """The run's backbone, cut at the stage whose output is 8x8."""
    return Backbone(config.backbone, config.weights, {64: 2, 128: 3, 256: 4}[config.photo_size]).to(device)


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:24]


def extract(photos: list[Photo], config: Config, device: torch.device) -> tuple[list[Photo], list[Path]]:
    """Cache each photo's features and small picture. Returns the readable photos and their cache files."""
    weights = digest(Path(config.weights)) if Path(config.weights).is_absolute() else config.weights
    # A file is named after the photo's bytes and all that shapes its features, so it never serves anything else.
    folder = Path("cache", f"{config.backbone}-{weights}-{config.photo_size}-{config.picture_size}")
    files = {photo.path: folder / f"{digest(photo.path)}.safetensors" for photo in photos}
    if todo := [path for path, file in files.items() if not file.exists()]:
        backbone, sizes = grid_backbone(config, device), (config.photo_size, config.picture_size)
        for start in tqdm(range(0, len(todo), 16), "features", disable=RANK > 0):
            opened = open_photos(todo[start : start + 16])
            if batch := [(files[path], *(to_pixels(image, size) for size in sizes)) for path, image in opened]:
                names, large, small = zip(*batch, strict=True)
                for file, grid, pixels in zip(names, backbone.grid(torch.stack(large)), small, strict=True):
                    write_tensors(file, {"features": grid, "pixels": pixels})
    good = [photo for photo in photos if files[photo.path].exists()]
    if len(good) < len(photos):
        note(f"{len(photos) - len(good)} of {len(photos)} photos could not be read")
    return good, [files[photo.path] for photo in good]


def cached(files: list[Path], what: str) -> Tensor:
    """Read "features" (B, 64, F) or "pixels" (B, 3, S, S), from 0 to 1, through a memory map."""
    batch = torch.stack([safe_open(file, "pt").get_tensor(what).float() for file in files])
    return batch / 255 if what == "pixels" else batch


def nearest(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's nearest centroid and its squared distance, by |x - c|^2 = |x|^2 - 2 x.c + |c|^2."""
    norms = centroids.square().sum(1)
    # In chunks, so that points x centroids never has to fit in memory.
    scores, ids = zip(*(norms.addmm(chunk, centroids.T, alpha=-2).min(1) for chunk in points.split(2048)), strict=True)
    return torch.cat(ids), (torch.cat(scores) + points.norm(dim=1).square()).clamp(min=0)


def kmeans(points: Tensor, clusters: int, iterations: int = 20) -> Tensor:
    """Lloyd's algorithm: (N, D) -> (K, D)."""
    # Start as k-means++ does, on a sample: draw each centroid far from those before it.
    sample = points[torch.randperm(len(points))[: max(4096, 8 * clusters)]]
    norms = sample.square().sum(1)
    chosen, distances = [0], norms - 2 * (sample @ sample[0]) + norms[0]
    for _ in range(clusters - 1):
        # Of a few draws, keep the one that brings the other points nearest.
        draws = torch.multinomial(distances.clamp(min=1e-12), 8, replacement=True)
        after = (norms - 2 * (sample[draws] @ sample.T) + norms[draws, None]).minimum(distances)
        best = after.sum(1).argmin()
        chosen, distances = [*chosen, int(draws[best])], after[best]
    centroids = sample[chosen]

    for _ in tqdm(range(iterations), "k-means"):
        ids, distances = nearest(points, centroids)
        sizes = ids.bincount(minlength=clusters)
        centroids = torch.zeros_like(centroids).index_add_(0, ids, points) / sizes.clamp(min=1)[:, None]
        empty = sizes == 0  # an empty cluster starts again at a point that is served worst
        centroids[empty] = points[distances.topk(int(empty.sum())).indices]
    return centroids


def cell_pixels(pictures: Tensor) -> Tensor:
    """(B, 3, S, S) -> each cell's own pixels, (B, 64, 3 * PATCH * PATCH)."""
    return F.pixel_unshuffle(F.adaptive_avg_pool2d(pictures, GRID * PATCH), PATCH).flatten(2).transpose(1, 2)


@dataclass
class Codebook:
    """The visual vocabulary. The last stage's features forget colour, so a cell's pixels join them."""

    centroids: Tensor  # (K, F + 3 * PATCH * PATCH)
    pixel_scale: Tensor  # what pixels are multiplied by before they join
    patches: Tensor  # (K, 3 * PATCH * PATCH), the mean look of each cluster

    @staticmethod
    def fit(files: list[Path], config: Config, device: torch.device) -> "Codebook":
        """Cluster about 64 cells for each token, drawn evenly from the photos."""
        files = [files[index] for index in torch.randperm(len(files))[: 64 * config.clusters].tolist()]
        each, width = min(CELLS, -(-64 * config.clusters // len(files))), cached(files[:1], "features").shape[2]
        # Filled in place: a list of small tensors, each cut from a large one, would fragment gigabytes of memory.
        features, pixels = torch.empty(len(files) * each, width), torch.empty(len(files) * each, 3 * PATCH * PATCH)
        for file, its_features, its_pixels in zip(files, features.split(each), pixels.split(each), strict=True):
            cells = torch.randperm(CELLS)[:each]
            its_features[:] = cached([file], "features")[0, cells]
            its_pixels[:] = cell_pixels(cached([file], "pixels"))[0, cells]
        scale = (config.pixel_weight * features.var(0).sum() / pixels.var(0).sum().clamp(min=1e-3)).sqrt()
        points = torch.cat([features, scale * pixels], dim=1).to(device)
        centroids = kmeans(points, min(config.clusters, len(points) // 4))
        ids = nearest(points, centroids)[0].cpu()
        sizes = ids.bincount(minlength=len(centroids))
        patches = torch.zeros(len(centroids), pixels.shape[1]).index_add_(0, ids, pixels) / sizes[:, None]
        return Codebook(centroids.cpu()[sizes > 0], scale, patches[sizes > 0])  # equal cells can leave one empty

    def tokens(self, files: list[Path], device: torch.device) -> Tensor:
        """Cached photos -> their visual tokens, (B, 64)."""
        centroids, ids = self.centroids.to(device), torch.empty(len(files), CELLS, dtype=torch.long)
        for start in tqdm(range(0, len(files), 32), "visual tokens", disable=RANK > 0, delay=2):
            batch = files[start : start + 32]
            pixels = self.pixel_scale * cell_pixels(cached(batch, "pixels"))
            points = torch.cat([cached(batch, "features"), pixels], dim=2).flatten(0, 1)
            ids[start : start + 32] = nearest(points.to(device), centroids)[0].view(-1, CELLS)
        return ids


@command()
def main() -> None:
    parser = Parser(__doc__)
    add_settings(parser, ("data", "images", "limit", "backbone", "weights", "photo_size", "picture_size"))
    args = parser.parse_args()
    preset, given = chosen_settings(args)
    config, device = replace(preset, **given), choose_device(args.device)
    for split, photos in load_dataset(config).items():
        print(f"{split}: {len(extract(photos, config, device)[0])} photos in cache/")


if __name__ == "__main__":
    main()
