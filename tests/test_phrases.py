import math

import numpy as np
import pytest
import torch

from phrases import BARRED, Phrases, count_triples
from text import PAD, SEP

A, DOG, RUNS, ON, THE = range(3, 8)
NO_HISTORY = torch.zeros(1, 0, 4).long()


def learn(captions):
    return Phrases(count_triples(captions), 8)


def score(phrases, *words):
    return float(phrases.score(*map(np.array, words), 1.0))


def test_scores_of_a_case_worked_by_hand():
    phrases = learn([[A, DOG], [A, DOG, RUNS], [THE, DOG, RUNS]])
    # "runs" follows "a dog" once in two, and "dog" twice in three.
    # Alone it is 2 + 1 of 11 tokens, with the ends.
    assert score(phrases, A, DOG, RUNS) == pytest.approx(
        math.log((1 + 0.5 * 2 / 3) / (2 + 0.5) / (3 / 11))
    )
    assert score(phrases, DOG, RUNS, DOG) == score(phrases, DOG, PAD, DOG) == BARRED
    assert score(phrases, DOG, PAD, PAD) == 0


def test_a_slip_in_the_training_captions_allows_no_doubled_word_or_dangling_end():
    phrases = learn([[A, DOG, RUNS, ON, A, DOG]] * 50 + [[A, A, DOG, ON, A]])
    assert score(phrases, SEP, A, A) == score(phrases, ON, A, PAD) == BARRED


def best(phrases, candidates, scores, earlier=NO_HISTORY, penalty=0.0):
    return phrases.best_row(
        torch.tensor([candidates]), torch.tensor([scores]), 1.0, earlier, penalty
    )[0].tolist()


def test_the_best_row_is_not_the_best_word_of_each_place():
    phrases = learn([[A, DOG, RUNS], [THE, DOG, RUNS, ON, A, DOG]])
    candidates = [[A, ON], [DOG, A], [DOG, RUNS], [ON, PAD]]  # the first of each is "a dog dog on"
    assert best(phrases, candidates, [[0.0, -5.0]] * 4) == [A, DOG, RUNS, PAD]


def test_an_early_word_gives_way_to_one_that_is_settled_later():
    phrases = learn([[A, DOG], [THE, RUNS]])
    assert best(phrases, [[A, THE], [RUNS, RUNS]], [[0.0, -9.0], [0.0, 0.0]]) == [THE, RUNS]


def test_a_pair_that_an_earlier_caption_used_is_avoided():
    choice = learn([[A, DOG], [THE, DOG]]), [[A, THE], [DOG, DOG]], [[0.0, -1.0], [0.0, 0.0]]
    assert [best(*choice, torch.tensor([[[A, DOG]]]), penalty)[0] for penalty in (0.5, 1.5)] == [
        A,
        THE,
    ]


def test_an_uncommon_word_is_not_used_twice_when_another_will_do():
    phrases = learn(
        [[DOG, ON, DOG], [DOG, ON, RUNS], [RUNS, ON, RUNS], [RUNS, ON, DOG], *[[A, THE]] * 200]
    )
    assert best(
        phrases, [[DOG, DOG], [ON, ON], [DOG, RUNS]], [[0.0, 0.0], [0.0, 0.0], [0.0, -1.0]]
    ) == [DOG, ON, RUNS]
