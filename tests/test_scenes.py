from statistics import fmean

import pytest
import torch

import scenes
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


def test_training_captions_are_true_and_drawn_independently_favouring_one_object_and_phrase():
    first_object = first_phrase = equal_pairs = 0
    for number in range(1000):
        scene, captions = make_scene(number), scenes.drawn_captions(number)
        assert all(map(scene.is_true, captions))
        words = " ".join(scene.objects).split()  # the middle one shares a row and a column
        salient = next(p for p in scene.objects if all(words.count(w) == 2 for w in p.split()))
        first_object += sum(salient in text for text in captions)
        first_phrase += sum(len(text.split()) == 7 for text in captions)
        equal_pairs += captions[0] == captions[1]
    assert first_object / 5000 == pytest.approx(0.4, abs=0.03)
    assert first_phrase / 5000 == pytest.approx(0.6, abs=0.03)
    # Two draws agree in the object with chance .16 + .09 + .09, and in the phrase .36 + 4 * .01.
    assert equal_pairs / 1000 == pytest.approx(0.34 * 0.4, abs=0.03)
