import pytest
import torch
import torch.nn.functional as F

from recipes.imagined import TextToPhoto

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
        ratios.append(mapping.noise(500).std() / (photos - expected).std())
    assert float(torch.stack(ratios).mean()) == pytest.approx(1, abs=0.2)
