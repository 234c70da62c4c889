from statistics import fmean

import torch

from files import to_pixels
from scenes import Scene, captions_of, draw, make_scene


def picture(number):
    return to_pixels(draw(number), 64) / 255


def test_no_caption_tells_the_whole_scene_but_five_do():
    for number in range(50):
        scene, captions = make_scene(number), captions_of(number)
        assert len(set(captions)) == 5 and all(map(scene.is_true, captions))
        assert all(sum(place in text for place in scene.objects) == 1 for text in captions)
        assert all(place in " ".join(captions) for place in scene.objects)


def test_one_wrong_word_makes_a_caption_false():
    scene = Scene("black", {"top left": ("red", "circle"), "top right": ("blue", "square")})
    true = "a black picture with a red circle at the top left"
    assert scene.is_true(true)
    for right, wrong in [
        ("black", "white"),
        ("red", "blue"),
        ("circle", "square"),
        ("left", "right"),
        ("at", "at at"),
    ]:
        assert not scene.is_true(true.replace(right, wrong))


def test_the_painting_checker_passes_real_scenes_and_fails_other_ones():
    assert all(make_scene(number).objects_shown(picture(number)) == 1 for number in range(100))
    # By chance: three places in four hold an object, and one in five of those has the colour.
    assert (
        fmean(make_scene(number).objects_shown(picture(number + 1)) for number in range(100)) < 0.25
    )


def test_the_painting_checker_fails_a_flood_of_colour_and_noise():
    scene = Scene("black", {"top left": ("red", "circle")})
    assert scene.objects_shown(torch.tensor([0.9, 0.1, 0.1]).view(3, 1, 1).expand(3, 64, 64)) == 0
    assert scene.objects_shown(torch.rand(3, 64, 64)) == 0
