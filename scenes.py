"""The built-in data: three coloured shapes on a plain background, with five captions.

No caption tells the whole scene, and the five together do. The truth is known, so code can check both directions.
"""

import random
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from console import RANK
from files import write_image

SPLITS = {"train": range(3000), "val": range(3000, 3200), "test": range(3200, 3700)}
COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 80, 230), "yellow": (245, 215, 40),
           "purple": (160, 50, 190)}  # fmt: skip
BACKGROUNDS = {"black": (20, 20, 20), "white": (240, 240, 240)}
SHAPES = ("circle", "square", "triangle")
PLACES = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
PHRASES = ("a {colour} {shape} in the {place}", "there is a {colour} {shape} at the {place}",
           "the {place} corner holds a {colour} {shape}", "the {shape} in the {place} is {colour}",
           "a {background} picture with a {colour} {shape} at the {place}")  # fmt: skip


@dataclass(frozen=True)
class Scene:
    background: str
    objects: dict[str, tuple[str, str]]  # place -> colour, shape

    def describe(self, place: str, phrase: str) -> str:
        colour, shape = self.objects[place]
        return phrase.format(colour=colour, shape=shape, place=place, background=self.background)

    def is_true(self, caption: str) -> bool:
        """Strict: a caption that is not word for word one of the phrases counts as false."""
        return any(caption == self.describe(place, phrase) for place in self.objects for phrase in PHRASES)

    def objects_shown(self, picture: Tensor) -> float:
        """The share of the objects whose colour is at their place in `picture`, (3, S, S) from 0 to 1."""
        palette = torch.tensor([*COLOURS.values(), *BACKGROUNDS.values()]) / 255
        nearest = torch.cdist(picture.permute(1, 2, 0), palette[None]).argmin(-1)  # (S, S)
        shown = 0
        for place, (colour, _) in self.objects.items():
            quarter = nearest.chunk(2)[PLACES[place][1]].chunk(2, dim=1)[PLACES[place][0]]
            area = quarter.flatten().bincount(minlength=len(palette))[: len(COLOURS)] / quarter.numel()
            own = area[list(COLOURS).index(colour)]
            shown += bool(0.1 < own < 0.75 and own > 0.7 * area.sum())  # an object, not a speck, flood or blend
        return shown / len(self.objects)


def make_scene(number: int) -> Scene:
    rng = random.Random(f"scene {number}")
    objects = {place: (rng.choice(list(COLOURS)), rng.choice(SHAPES)) for place in rng.sample(list(PLACES), 3)}
    return Scene(rng.choice(list(BACKGROUNDS)), objects)


def captions_of(number: int) -> list[str]:
    """Each phrase once, and each object at least once."""
    scene, rng = make_scene(number), random.Random(f"captions {number}")
    places, phrases = list(scene.objects) * 2, rng.sample(PHRASES, len(PHRASES))
    return [scene.describe(place, phrase) for place, phrase in zip(places, phrases, strict=False)]


def draw(number: int) -> Image.Image:
    scene, rng = make_scene(number), random.Random(f"drawing {number}")
    pen = ImageDraw.Draw(image := Image.new("RGB", (256, 256), BACKGROUNDS[scene.background]))
    for place, (colour, shape) in scene.objects.items():
        x, y = (64 + 128 * half + rng.randint(-4, 4) for half in PLACES[place])
        r = rng.randint(42, 48)
        if shape == "triangle":
            pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], COLOURS[colour])
        else:
            (pen.ellipse if shape == "circle" else pen.rectangle)((x - r, y - r, x + r, y + r), COLOURS[colour])
    return image.reduce(2)  # drawn large for smooth edges


def scene_file(number: int) -> Path:
    """The scene as a file, so that it takes the same path as any photo."""
    if not (path := Path("cache", "scenes", f"{number}.png")).exists() and RANK == 0:
        write_image(path, draw(number))
    return path
