import itertools
import math

import numpy as np
import pytest
import torch

from pairs import UNSEEN, WordPairs, count_pairs
from text import PAD, SEP

A, DOG, RUNS, ON = range(3, 7)


def score(pairs, first, second):
    return float(pairs.score(np.array(first), np.array(second), 1.0))


def test_pair_scores_of_a_case_worked_by_hand():
    pairs = WordPairs(count_pairs([[A, DOG], [A, DOG, RUNS]]))
    # Of seven pairs, two start with "dog", one ends in "runs", and one is "dog runs".
    assert score(pairs, DOG, RUNS) == pytest.approx(math.log(1 * 7 / (2 * 1)))
    assert score(pairs, RUNS, DOG) == score(pairs, PAD, DOG) == UNSEEN
    assert score(pairs, PAD, PAD) == 0


def test_a_slip_in_the_training_captions_allows_no_doubled_word_or_dangling_end():
    pairs = WordPairs(count_pairs([[A, DOG, RUNS, ON, A, DOG]] * 50 + [[A, A, DOG, ON, A]]))
    assert score(pairs, A, A) == score(pairs, A, PAD) == UNSEEN


@pytest.mark.parametrize("seed", range(5))
def test_viterbi_finds_the_row_that_trying_every_row_finds(seed):
    torch.manual_seed(seed)
    pairs = WordPairs(count_pairs(torch.randint(3, 8, (30, 3)).tolist()))
    ids, scores = torch.randint(3, 8, (1, 4, 3)), torch.randn(1, 4, 3)

    def total(path):
        words = [SEP, *ids[0, range(4), path].tolist(), PAD]
        return scores[0, range(4), path].sum() + sum(score(pairs, *pair) for pair in itertools.pairwise(words))

    found = pairs.best_row(ids, scores, 1.0, torch.zeros(1, 0, 4).long(), 0.0)[0].tolist()
    assert total(found) == pytest.approx(max(total(list(path)) for path in itertools.product(range(3), repeat=4)))
