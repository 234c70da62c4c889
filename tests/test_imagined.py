import zlib
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import scenes
from data import Photo
from recipes.imagined import TextToPhoto
from sample import caption, load_run, paint

NOISE = 0.1


def pairs(count, turn):
    """Photos that are a linear map of their texts' directions, with noise."""
    texts = torch.randn(count, 12)
    return texts, 5 + F.normalize(texts) @ turn + NOISE * torch.randn(count, 12)


def test_the_map_finds_the_photos_of_texts_that_it_was_not_fitted_on():
    turn = 2 * torch.eye(12) + torch.randn(12, 12)
    mapping = TextToPhoto.fit(*pairs(400, turn))
    texts, photos = pairs(200, turn)
    assert float((mapping.expected(texts) - photos).std()) == pytest.approx(NOISE, rel=0.1)


def test_imagined_features_scatter_as_unseen_photos_do_even_when_pairs_are_few():
    turn = torch.randn(12, 12)
    ratios = []
    for _ in range(20):
        mapping = TextToPhoto.fit(*pairs(24, turn))  # on these it would seem twice as good
        texts, photos = pairs(500, turn)
        expected = mapping.expected(texts)
        ratios.append((mapping.imagine(texts) - expected).std() / (photos - expected).std())
    assert float(torch.stack(ratios).mean()) == pytest.approx(1, abs=0.2)


def test_the_recipe_learns_words_that_no_photo_has_and_exports_a_model_and_its_baseline(
    tiny_run, monkeypatch
):
    pytest.importorskip("transformers")
    from recipes import shipped

    def text_vectors(texts):
        seeds = [torch.Generator().manual_seed(zlib.crc32(text.encode())) for text in texts]
        return torch.stack([torch.randn(128, generator=seed) for seed in seeds])

    monkeypatch.setattr(shipped, "text_vectors", text_vectors)
    photos = [Photo(str(n), scenes.captions_of(n), path=scenes.scene_file(n)) for n in range(12)]
    unseen = [Photo(str(n), ["a zebra grazes"] * (1 + n % 2)) for n in range(40)]
    sources = shipped.Sources(photos[:4], photos[4:10], photos[10:], unseen)
    tiny = load_run(tiny_run, "cpu").config
    trunk = replace(tiny, unlikelihood=0.0, steps=0, transformer_steps=30, gan_steps=1)
    out = Path("out")
    shipped.train_transformers(
        out, replace(trunk, learning_rate=0.02), sources, torch.device("cpu")
    )
    shipped.train_generator(out, trunk, sources, torch.device("cpu"))
    shipped.export(out)

    model, baseline = (load_run(out / "exported" / name, "cpu") for name in shipped.BRANCHES)
    assert model.config.unlikelihood > baseline.config.unlikelihood == 0
    assert not model.transformer.words.equal(baseline.transformer.words)
    assert caption(baseline, photos[0].path, given=["a zebra [MASK]"]) == ["a zebra grazes"]
    assert paint(model, "a red circle").size == (tiny.picture_size,) * 2
