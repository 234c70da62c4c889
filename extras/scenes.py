"""The built-in data: three coloured shapes on a plain background, with five captions.

No caption tells the whole scene. The truth is known, so code can check both directions exactly.
"""

import io
import math
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from config import CAPTIONS
from support import files, photos

SPLITS = {"train": range(3000), "val": range(3000, 3200), "test": range(3200, 3700)}
COLOURS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 80, 230),
    "yellow": (245, 215, 40),
    "purple": (160, 50, 190),
}
BACKGROUNDS = {"black": (20, 20, 20), "white": (240, 240, 240)}
SHAPES = ("circle", "square", "triangle")
PLACES = {"top left": (0, 0), "top right": (1, 0), "bottom left": (0, 1), "bottom right": (1, 1)}
PHRASES = (
    "a {colour} {shape} in the {place}",
    "there is a {colour} {shape} at the {place}",
    "the {place} corner holds a {colour} {shape}",
    "the {shape} in the {place} is {colour}",
    "a {background} picture with a {colour} {shape} at the {place}",
)

# How often a training caption names the salient object and each other, and takes each phrase.
_SALIENCE = (0.4, 0.3, 0.3)
_PHRASING = (0.6, 0.1, 0.1, 0.1, 0.1)

_SIDE = 256  # drawn at twice the final size, for smooth edges
_JITTER = 4  # pixels that a shape may stand off the middle of its quarter
_RADII = (42, 48)  # a shape fills most of its quarter, so that an 8x8 grid can tell its outline


class Scene:
    """All of a scene follows from its number."""

    def __init__(self, number: int) -> None:
        self.number = number
        rng = random.Random(f"scene {number}")
        self.objects = {}  # place -> colour, shape
        for place in rng.sample(list(PLACES), len(_SALIENCE)):
            self.objects[place] = (rng.choice(list(COLOURS)), rng.choice(SHAPES))
        self.background = rng.choice(list(BACKGROUNDS))

    def describe(self, place: str, phrase: str) -> str:
        colour, shape = self.objects[place]
        return phrase.format(colour=colour, shape=shape, place=place, background=self.background)

    def is_true(self, caption: str) -> bool:
        """Strict: a caption that is not word for word one of the phrases counts as false."""
        return self.objects_named([caption]) > 0

    def objects_named(self, captions: list[str]) -> int:
        """How many of the objects have a true caption."""
        return sum(
            any(self.describe(place, phrase) in captions for phrase in PHRASES)
            for place in self.objects
        )

    def objects_shown(self, painting: Image.Image) -> float:
        """The fraction of objects whose colour is in its place."""
        picture = photos.to_pixels(painting, painting.width) / 255
        palette = torch.tensor([*COLOURS.values(), *BACKGROUNDS.values()]) / 255
        nearest = torch.cdist(picture.permute(1, 2, 0), palette[None]).argmin(-1)  # (S, S)
        shown = 0
        for place, (colour, _) in self.objects.items():
            column, row = PLACES[place]
            quarter = nearest.chunk(2)[row].chunk(2, dim=1)[column].flatten()
            areas = quarter.bincount(minlength=len(palette))[: len(COLOURS)] / len(quarter)
            own = areas[list(COLOURS).index(colour)]
            is_sized = 0.1 < own < 0.75  # of its quarter: neither a speck nor a flood
            is_pure = own > 0.7 * areas.sum()  # of all the colour there: not a blend
            shown += bool(is_sized and is_pure)
        return shown / len(self.objects)

    def drawn_captions(self) -> list[str]:
        """What training sees. As people do, each writer works alone, and most say the obvious."""
        rng = random.Random(f"drawn {self.number}")
        (empty,) = set(PLACES) - set(self.objects)  # the salient object is across from this place
        by_salience = sorted(self.objects, key=lambda p: -math.dist(PLACES[p], PLACES[empty]))
        places = rng.choices(by_salience, _SALIENCE, k=CAPTIONS)
        phrases = rng.choices(PHRASES, _PHRASING, k=CAPTIONS)
        return list(map(self.describe, places, phrases))

    def references(self) -> list[str]:
        """What scoring uses, as references and as prompts: each phrase once, and every object."""
        rng = random.Random(f"captions {self.number}")
        places = list(self.objects) * 2
        phrases = rng.sample(PHRASES, len(PHRASES))
        return list(map(self.describe, places, phrases))

    def draw(self) -> Image.Image:
        rng = random.Random(f"drawing {self.number}")
        image = Image.new("RGB", (_SIDE, _SIDE), BACKGROUNDS[self.background])
        pen = ImageDraw.Draw(image)
        for place, (colour, shape) in self.objects.items():
            column, row = PLACES[place]
            x = (2 * column + 1) * _SIDE // 4 + rng.randint(-_JITTER, _JITTER)
            y = (2 * row + 1) * _SIDE // 4 + rng.randint(-_JITTER, _JITTER)
            r = rng.randint(*_RADII)
            if shape == "triangle":
                pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], COLOURS[colour])
            elif shape == "circle":
                pen.ellipse((x - r, y - r, x + r, y + r), COLOURS[colour])
            else:
                pen.rectangle((x - r, y - r, x + r, y + r), COLOURS[colour])
        return image.reduce(2)


def dataset(limit: int) -> Iterator[tuple[str, Path, list[str], str]]:
    """Each scene's name, file, captions and split. As a file, it takes the same path as a photo."""
    for split, numbers in SPLITS.items():
        for number in numbers[: limit or None]:
            path = Path("cache", "scenes", f"{number}.png")
            scene = Scene(number)
            image = scene.draw()
            if not path.exists() or photos.open_photo(path).tobytes() != image.tobytes():
                image.save(png := io.BytesIO(), "png")
                files.write(path, png.getvalue())
            captions = scene.drawn_captions() if split == "train" else scene.references()
            yield str(number), path, captions, split
