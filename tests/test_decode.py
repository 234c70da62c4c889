import pytest
import torch

from benchmarks.common import tuned
from decode import Dice, mask_predict, paint_cells, photo_words, write_captions
from run_folder import load_run
from text import MASK, PAD, SEP, UNK


@pytest.fixture
def run(tiny_run):
    """The tiny run, with the arguments of each pass through its Transformer in `run.passes`."""
    run = load_run(tiny_run, "cpu")
    run.passes = []
    run.transformer.register_forward_pre_hook(lambda _, inputs: run.passes.append(inputs))
    return run


def write(run, n=5, seed=0, **settings):
    features = torch.rand(2, 64, 128, generator=torch.Generator().manual_seed(0))
    masks = torch.full((2, n, run.config.length), MASK)
    return write_captions(tuned(run, **settings), features, masks[:, :0], masks, seed)


def test_the_least_confident_tokens_are_masked_again_and_given_ones_never():
    def predict(tokens, progress):
        step = round(3 * progress)
        return (
            torch.full_like(tokens, step),
            torch.tensor([[0.1, -9, 0.3, 0.2]]),
            torch.tensor(3 - step),
        )

    steps = mask_predict(predict, torch.tensor([[MASK, 7, MASK, MASK]]), 3)
    assert steps[0].tolist() == [[MASK, 7, 1, MASK], [MASK, 7, 1, 2], [3, 7, 1, 2]]


@pytest.mark.parametrize("k", [1, 4, 20])
@pytest.mark.parametrize("fluency", [0.0, 0.5])
def test_a_caption_takes_k_passes_and_leaves_no_mask_or_special_token(run, k, fluency):
    text = write(run, caption_steps=k, diversity=0.0, fluency=fluency, grounding=0.0)[:, :, -1]
    assert len(run.passes) == 5 * k
    assert (
        not torch.isin(text, torch.tensor([MASK, SEP, UNK])).any() and (text[..., 0] != PAD).all()
    )


@pytest.mark.parametrize("k", [1, 4, 100])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_picture_takes_k_passes_and_leaves_no_mask(run, k, temperature):
    text = torch.tensor([[[3, 4] + [PAD] * 10]])
    cells = paint_cells(
        tuned(run, paint_steps=k, paint_temperature=temperature, guidance=0.0), text, Dice(0, text)
    )
    assert len(run.passes) == k
    assert (cells[:, -1] != MASK).all() and (cells[:, :-1] == MASK).any(2).all()


def test_the_authors_arg_max_gives_a_prompt_one_grid(run):
    text = torch.tensor([[[3, 4] + [PAD] * 10]])

    def grids(temperature):
        return [
            paint_cells(tuned(run, paint_temperature=temperature), text, Dice(seed, text))
            for seed in (0, 1)
        ]

    assert torch.equal(*grids(0.0)) and not torch.equal(*grids(1.0))


def test_same_seed_same_captions(run):
    first, again, other = (write(run, seed=seed, caption_temperature=1.0) for seed in (0, 0, 1))
    assert first.equal(again) and not first.equal(other)


def test_past_five_a_caption_sees_the_latest_four(run):
    text = write(run, n=7, caption_steps=1, diversity=0.0, caption_temperature=1.0)[:, :, -1]
    assert run.passes[-1][1][:, :-1].equal(text[:, 2:6])


def test_diversity_brings_more_different_words(run):
    safe, varied = (write(run, diversity=x)[0, :, -1] for x in (0.0, 2.0))
    assert len(varied.unique()) > len(safe.unique())


def test_grounding_costs_one_pass_and_speaks_for_rare_words_that_the_photo_suggests(run):
    write(run, caption_steps=2, diversity=0.0, grounding=1.0)
    assert len(run.passes) == 5 * 2 + 1
    common, rare, absent = 3, 4, 5
    run.phrases.frequency[[common, rare, absent]] = 0.1, 1e-4, 1e-4
    run.transformer.word_bias.data[[common, rare, absent]] = torch.tensor([20.0, 20.0, -20.0])
    bonus = photo_words(run, torch.rand(1, 64, 128), [])[0]
    assert bonus[absent] < bonus[common] == 0 < bonus[rare]


def test_gumbel_noise_samples_from_the_softmax():
    logits = torch.tensor([0.5, 0.3, 0.2]).log()
    draws = (logits + Dice(0, torch.zeros(1)).gumbel(20_000, 3)[0]).argmax(1)
    assert (draws.bincount() / 20_000).tolist() == pytest.approx([0.5, 0.3, 0.2], abs=0.015)
