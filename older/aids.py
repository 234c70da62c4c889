"""The decoding aids of formats 1 and 2. With `--plain` none of them is called.

setting            the trouble                                 the aid
diversity          unlikelihood is fixed once training ends    used words lose logit; retries
grounding          later captions drift from the photo         favour the photo's own words
fluency            blanks filled at once give "a dog dog on"   choose the best *row* of words
guidance           paintings ignore parts of the prompt        exaggerate what the prompt does
composition        grass or red floods the whole picture       exaggerate what each place does
paint_temperature  the arg-max floods a picture with grass     sample, as MaskGIT does

Shapes are named as in model.py, and C is the number of candidates for a blank.
"""

import math
from collections import Counter

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from config import CAPTIONS, CELLS, MASK, PAD, SEP, Config
from noise import Noise
from older import Model, decoding
from older.decoding import (
    NEVER,
    fill_picture,
    fill_words,
    mask_predict,
    word_bias,
    words_to_mask,
)

RETRIES = 10  # attempts at a caption that differs from the earlier ones
_RETRY_TEMPERATURE = 0.2  # added at each attempt, so that the first ones stay near the arg-max
CANDIDATES = 16  # words considered for each blank
_COMMON = math.exp(-3.3)  # a word more frequent than this, 1 in 27, says nothing about the photo
_RARITY_UNIT = 3.0  # a word e^3 = 20 times rarer than that has rarity 1
_EXPECTED = 0.1  # the photo speaks against a word that it expects fewer times than this
_CHOICE_NOISE = 4.5  # MaskGIT's noise on confidence, without which plain cells all settle first

BARRED = -30.0  # the score of a word that may follow only as a last resort
_BITS = 20  # of a word's id; no vocabulary is larger
ANY = np.array(2**_BITS - 1, dtype=np.int64)  # stands for any word
_BACK_OFF = 0.5  # a pair seen about this often leans as much on its last word alone
_ENDING_WEIGHT = 4  # stopping is the easy way out of any phrase, so an ending must earn it
_RARE_ENDING = 0.03  # a word that ends captions less often than this ("on a") may not
_UNCOMMON = 0.02  # a word rarer than this should not stand twice ("a baby holds a baby") ...
_TWICE = 3  # ... and loses this much if it does
_TINY = 1e-9  # keeps a logarithm finite


def write_in_turn(
    model: Model,
    features: Tensor,
    given: Tensor,
    starts: Tensor,
    barred: Tensor,
    config: Config,
    noise: Noise,
    phrases: "Phrases",
) -> Tensor:
    """As `decoding.write_in_turn`, with the aids that `config` turns on."""
    bonus = torch.zeros(len(features), len(barred), device=features.device)  # (B, V)
    if config.grounding:
        bonus = config.grounding * photo_words(model, features, config.length, phrases)
    written = given
    traces = []
    for index, start in enumerate(starts.unbind(1)):
        history = written[:, 1 - CAPTIONS :]
        trace = start[:, None].repeat(1, config.caption_steps, 1)
        # A caption that comes out equal to an earlier one is written again, with more randomness.
        rows = torch.ones(len(start), dtype=torch.bool, device=start.device)
        for attempt in range(1 + RETRIES if config.diversity else 1):
            temperature = config.caption_temperature + _RETRY_TEMPERATURE * attempt
            its_noise = Noise(noise.seed, noise.rows[rows]).branch(index, attempt)
            bias = word_bias(start[rows], barred, temperature, its_noise)
            inputs = (features[rows], history[rows], start[rows], bias, bonus[rows])
            trace[rows] = fill_caption(model, *inputs, config, phrases)
            repeated = (trace[:, -1:] == written).all(2).any(1)
            rows = repeated & (start == MASK).all(1)
            if not rows.any():
                break
        written = torch.cat([written, trace[:, -1:]], dim=1)
        traces.append(trace)
    return torch.stack(traces, dim=1)


def photo_words(model: Model, features: Tensor, length: int, phrases: "Phrases") -> Tensor:
    """How far the photo alone speaks for or against each word, (B, V). Rare words count most."""
    blank = torch.full((len(features), 1, length), MASK, device=features.device)
    p = model(features, blank).float().softmax(1)
    expected = p.unflatten(0, (len(features), length)).sum(1)  # times in a caption
    frequency = torch.from_numpy(phrases.frequency).float().to(features.device)
    rarity = torch.log(_COMMON / frequency).clamp(min=0) / _RARITY_UNIT  # (V,)
    return rarity.square() * (expected.clamp(max=1) - _EXPECTED)


def fill_caption(
    model: Model,
    features: Tensor,
    history: Tensor,
    start: Tensor,
    bias: Tensor,
    bonus: Tensor,
    config: Config,
    phrases: "Phrases",
) -> Tensor:
    """As `decoding.fill_caption`. `bonus`, (B, V), is what the photo says of each word."""
    earlier = history.flatten(1)
    uses = torch.zeros_like(bonus).scatter_add(1, earlier, (earlier != PAD).float())
    against = bonus.clamp(max=0) - config.diversity * uses
    bias = bias + against[:, None]
    if not (config.grounding or config.fluency):
        if config.diversity and config.order == "left":
            model = _without_loops(model, phrases)
        return decoding.fill_caption(model, features, history, start, bias, config)

    def predict(words: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        masked = words == MASK
        text = torch.cat([history, words[:, None]], dim=1)
        scores = torch.full_like(bias, NEVER)  # (B, L, V)
        scores[masked] = (model(features, text) + bias[masked]).log_softmax(1)
        if config.grounding:
            scores = _favour_lacking_words(scores, words, bonus)
        guess = torch.where(masked, scores.argmax(2), words)
        if config.fluency:
            candidates = _candidates(scores, words)
            own = scores.gather(2, candidates)
            guess = phrases.best_row(candidates, own, config.fluency, history, config.diversity)
        confidence = scores.gather(2, guess[..., None])[..., 0]
        return guess, confidence, words_to_mask(start, guess, progress)

    return fill_words(predict, start, config, ahead=True)


def _without_loops(model: Model, phrases: "Phrases") -> Model:
    """From the left, a small model loops: "a bed and a bed". So a caption's own words count too."""
    is_uncommon = torch.from_numpy(phrases.frequency < _UNCOMMON)  # (V,)

    def predict(features: Tensor, text: Tensor) -> Tensor:
        logits = model(features, text)  # (M, V)
        words = text[:, -1]
        photo = (words == MASK).nonzero()[:, 0]  # of each blank
        said = torch.zeros_like(logits).scatter(1, words[photo].clamp(min=PAD), 1)
        return logits - _TWICE * said * is_uncommon.to(logits.device)

    return predict


def _favour_lacking_words(scores: Tensor, words: Tensor, bonus: Tensor) -> Tensor:
    """A word that the caption still lacks gets its bonus once, in the blank where it fits best."""
    lacking = bonus.clamp(min=0).scatter(1, words.clamp(min=0), 0)  # (B, V)
    fits_best = scores == scores.amax(1, keepdim=True)
    return (scores + lacking[:, None] * fits_best).log_softmax(2)


def _candidates(scores: Tensor, words: Tensor) -> Tensor:
    """(B, L, C). A blank's are its likeliest words and padding. A settled word's are itself."""
    likeliest = scores.topk(min(CANDIDATES, scores.shape[2])).indices
    with_padding = F.pad(likeliest, (0, 1), value=PAD)
    return torch.where(words[..., None] == MASK, with_padding, words[..., None])


def paint(
    prompted: Model, unprompted: Model, start: Tensor, text: Tensor, config: Config, noise: Noise
) -> Tensor:
    """As `decoding.fill_picture`, with the aids. Every row has as many masks."""
    blanks = int((start[0] == MASK).sum())
    temperature = config.paint_temperature
    favour = config.composition * _own_to_each_place(prompted, text) if config.composition else None

    def guided(cells: Tensor, text: Tensor) -> Tensor:
        """Classifier-free guidance (Ho and Salimans 2022)."""
        logits = prompted(cells, text)
        if config.guidance:
            logits = logits + config.guidance * (logits - unprompted(cells, text[:, :0]))
        return logits if favour is None else logits + favour[cells == MASK]

    def gumbel(masked: Tensor, size: int) -> Tensor:
        """(M, size). A cell's noise is its own, so a changed prompt keeps much of the layout."""
        if config.format_1:
            return noise.gumbel(int(masked[0].sum()), size).flatten(0, 1)
        return noise.gumbel(CELLS, size)[masked]

    def predict(cells: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
        """MaskGIT (Chang et al. 2022): sample, and settle few cells at first, half by chance."""
        masked = cells == MASK
        logits = guided(cells, text)  # (M, V)
        drawn = (logits + temperature * gumbel(masked, logits.shape[1])).argmax(1, keepdim=True)
        log_p = logits.log_softmax(1).gather(1, drawn)
        chance = _CHOICE_NOISE * (1 - progress) * gumbel(masked, 1)
        confidence = log_p.new_zeros(cells.shape).masked_scatter(
            masked, log_p + temperature * chance
        )
        again = max(1, int(blanks * math.cos(progress * math.pi / 2)))
        return cells.masked_scatter(masked, drawn), confidence, torch.tensor(again)

    if not temperature:
        return fill_picture(guided, start, text, config.paint_steps)
    return mask_predict(predict, start, config.paint_steps)


def _own_to_each_place(model: Model, text: Tensor) -> Tensor:
    """How much likelier each token is at each place than elsewhere, on a blank canvas: (B, 64, V).

    That is sky at the top, and the subject in the middle. Left alone, a small model copies the
    cells that are settled first, and so paints a skier as all snow and a red shirt as all red.
    """
    blank = torch.full((len(text), CELLS), MASK, device=text.device)
    log_p = model(blank, text).log_softmax(1).unflatten(0, blank.shape)
    return log_p - log_p.mean(1, keepdim=True)


def count_triples(captions: list[list[int]]) -> Tensor:
    """Rows of (a, b, c, how often). A caption starts after two [SEP]s and ends before [PAD]."""
    counts: Counter[tuple[int, int, int]] = Counter()
    for ids in captions:
        row = [SEP, SEP, *ids, PAD]
        counts.update(zip(row, row[1:], row[2:], strict=False))
    return torch.tensor([(*triple, count) for triple, count in counts.items()])


def key(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """Three words as one number, which a sorted table can look up."""
    a, b = (np.asarray(word, np.int64) for word in (a, b))  # NumPy's own integers may have 32 bits
    return a << 2 * _BITS | b << _BITS | c


class Phrases:
    """How often each word followed each two words in the training captions."""

    def __init__(self, triples: Tensor, vocabulary_size: int) -> None:
        self.triples = triples
        a, b, c, count = triples.numpy().T
        patterns = [key(a, b, c), key(a, b, ANY), key(ANY, b, c), key(ANY, b, ANY)]
        self.keys, index = np.unique(np.concatenate(patterns), return_inverse=True)
        self.counts = np.bincount(index, np.tile(count, len(patterns)))
        self.frequency = (1 + np.bincount(c, count, vocabulary_size)) / count.sum()

    def count(self, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
        keys = key(a, b, c)
        index = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return self.counts[index] * (self.keys[index] == keys)

    def score(self, a: np.ndarray, b: np.ndarray, c: np.ndarray, weight: float) -> np.ndarray:
        """weight * log p(c | a b) / p(c): what the two words before add to a word's own chance."""
        after_b = self.count(ANY, b, c) / self.count(ANY, b, ANY).clip(min=1)
        after_b = after_b * (b != c)  # "a a" is a typing slip
        p = (self.count(a, b, c) + _BACK_OFF * after_b) / (self.count(a, b, ANY) + _BACK_OFF)
        ending = c == PAD
        scores = (
            weight * np.where(ending, _ENDING_WEIGHT, 1) * np.log(p / self.frequency[c] + _TINY)
        )
        scores = np.where(after_b > _RARE_ENDING * ending, scores, BARRED)
        return np.where((b == PAD) & ending, 0, scores)

    def best_row(
        self, ids: Tensor, scores: Tensor, weight: float, earlier: Tensor, penalty: float
    ) -> Tensor:
        """Take one of the candidates `ids` at each place: (B, L, C) -> (B, L).

        `scores` are their own. A pair of words that the `earlier` captions used loses `penalty`.
        """
        words = ids.cpu().numpy()  # NumPy is quicker at this size
        own = scores.cpu().numpy()
        repeats = _repeated_pairs(words, earlier.cpu().numpy())
        photo = np.arange(len(words))

        # Viterbi's algorithm: from the left, keep for each candidate the best row that ends in it.
        rows = np.full((len(words), 1, 2), SEP)  # (B, C, 2 + place)
        totals = np.zeros((len(words), 1))  # (B, C)
        for place in range(words.shape[1]):
            c = words[:, place, None]  # (B, 1, C)
            fit = self.score(rows[..., -2:-1], rows[..., -1:], c, weight)
            joined = totals[..., None] + fit  # (B, C, C): each row with each candidate
            if place:
                joined -= penalty * repeats[:, place - 1]
            in_row = (rows[:, :, None] == c[..., None]).any(3)
            joined -= _TWICE * (in_row & (c != PAD) & (self.frequency[c] < _UNCOMMON))
            best = rows[photo[:, None], joined.argmax(1)]
            rows = np.concatenate([best, c.swapaxes(1, 2)], axis=2)
            totals = joined.max(1) + own[:, place]
        totals += self.score(rows[..., -2], rows[..., -1], np.array(PAD), weight)
        return torch.from_numpy(rows[photo, totals.argmax(1), 2:]).to(ids.device)


def _repeated_pairs(words: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Which candidates of neighbouring places stood together in `earlier`: (B, L - 1, C, C)."""
    photo = np.arange(len(words))[:, None, None]
    used = key(photo, earlier[..., :-1], earlier[..., 1:])[earlier[..., 1:] != PAD]
    pairs = key(photo[..., None], words[:, :-1, :, None], words[:, 1:, None])
    return np.isin(pairs, used)
