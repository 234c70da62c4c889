"""Mask-predict for formats 1 and 2, whose models choose a caption's length by its padding.

They have three decoding heuristics of their own, which --plain turns off:
    grounding     favours the words that the photo alone suggests
    fluency       chooses the best row of words, and not the best word for each mask
    composition   favours the visual tokens that are usual at each position
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from config import CAPTIONS, CELLS, MASK, PAD, SEP, UNK, Config

import torch
import torch.nn.functional as F
from torch import Tensor

from support.legacy.transformer import Transformer
from support.legacy.trigrams import REPEAT_PENALTY, UNCOMMON, Trigrams
from support.noise import Noise, photo_keys

# (tokens, progress from 0 to 1) -> a guess for each token, its confidence, how many to mask again
_Predict = Callable[[Tensor, float], tuple[Tensor, Tensor, Tensor]]

_NEVER = -1e4  # the logit of a token that may not be chosen
_RETRIES = 10  # attempts at a caption that differs from the earlier ones
_RETRY_TEMPERATURE = 0.2  # added at each attempt, so that the first ones stay near the arg-max
_CANDIDATES = 16  # tokens that `fluency` considers for each mask
_COMMON = math.exp(-3.3)  # a word more frequent than this, 1 in 27, says nothing about the photo
_RARITY_UNIT = 3.0  # a word e^3 = 20 times rarer than that has rarity 1
_EXPECTED = 0.1  # the photo speaks against a word that it expects fewer times than this
_CHOICE_NOISE = 4.5  # MaskGIT's noise on confidence, without which plain cells all come first


@dataclass
class Decoder:
    model: Transformer
    trigrams: Trigrams
    is_word: Tensor  # (V,), false for a piece of a word
    old: dict  # the run's settings that Config lacks

    @torch.inference_mode()
    def write_captions(
        self, config: Config, features: Tensor, given: Tensor, starts: Tensor, seed: int
    ) -> Tensor:
        """Fill `starts`, (B, n, L), in turn, after the captions `given`: (B, n, steps, L)."""
        keys = features.mean(1).argmax(1) if self.old["format_1"] else photo_keys(features)
        bonus = self._grounding_bonus(config, features)
        has_template = bool((starts != MASK).any())
        written = given
        traces = []
        for index, start in enumerate(starts.unbind(1)):
            history = written[:, 1 - CAPTIONS :]  # the model holds five captions, with this one
            trace = start[:, None].repeat(1, config.caption_steps, 1)
            # A caption that equals an earlier one is written again, with more randomness.
            rows = torch.ones(len(start), dtype=torch.bool, device=start.device)
            for attempt in range(1 + _RETRIES if config.diversity else 1):
                temperature = config.caption_temperature + _RETRY_TEMPERATURE * attempt
                noise = Noise((seed, index, attempt), keys[rows])
                bias = self._word_bias(start[rows], has_template, temperature, noise)
                inputs = (features[rows], history[rows], start[rows], bias, bonus[rows])
                trace[rows] = self._fill_caption(config, *inputs)
                is_repeat = (trace[:, -1:] == written).all(2).any(1)
                rows = is_repeat & (start == MASK).all(1)
                if not rows.any():
                    break
            written = torch.cat([written, trace[:, -1:]], dim=1)
            traces.append(trace)
        return torch.stack(traces, dim=1)

    def _weight(self, config: Config, heuristic: str) -> float:
        return 0.0 if config.plain else self.old[heuristic]

    def _grounding_bonus(self, config: Config, features: Tensor) -> Tensor:
        """How far the photo alone speaks for or against each word, (B, V). Rare ones count most."""
        text = torch.full((len(features), 1, config.length), MASK, device=features.device)
        p = self.model.predict_words(features, text).softmax(1)
        expected = p.unflatten(0, (len(features), config.length)).sum(1)  # times in a caption
        frequency = torch.from_numpy(self.trigrams.frequency).float().to(features.device)
        rarity = torch.log(_COMMON / frequency).clamp(min=0) / _RARITY_UNIT  # (V,)
        evidence = rarity.square() * (expected.clamp(max=1) - _EXPECTED)
        return self._weight(config, "grounding") * evidence

    def _word_bias(
        self, start: Tensor, has_template: bool, temperature: float, noise: Noise
    ) -> Tensor:
        """What is added to each token's logit at each position of a caption, (B, L, V)."""
        bias = temperature * noise.gumbel(start.shape[1], len(self.is_word))
        if has_template:  # a piece would join the user's word: "ski [MASK]" -> "skis"
            is_piece = ~self.is_word.to(start.device)
            is_piece[PAD] = False
            bias[:, :, is_piece] = _NEVER
        bias[:, :, [SEP, UNK]] = _NEVER
        bias[:, 0, PAD] = _NEVER  # a caption has a word at least
        bias[(start != MASK).any(1), :, PAD] = _NEVER  # and so has each mask of a template
        return bias

    def _fill_caption(
        self,
        config: Config,
        features: Tensor,
        history: Tensor,
        start: Tensor,
        bias: Tensor,
        bonus: Tensor,
    ) -> Tensor:
        """Fill the masks of `start`, (B, L). Returns the tokens after each step, (B, steps, L)."""
        grounding = self._weight(config, "grounding")
        fluency = self._weight(config, "fluency")
        earlier = history.flatten(1)
        uses = torch.zeros_like(bonus).scatter_add(1, earlier, (earlier != PAD).float())
        bias = bias + (bonus.clamp(max=0) - config.diversity * uses)[:, None]
        # From the left, a small model loops: "a bed and a bed". So a caption's own words count too.
        avoids_loops = config.diversity and config.order == "left" and not (grounding or fluency)
        is_uncommon = torch.from_numpy(self.trigrams.frequency < UNCOMMON).to(start.device)

        def predict(words: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
            masked = words == MASK
            logits = self.model.predict_words(features, torch.cat([history, words[:, None]], dim=1))
            said = torch.zeros_like(bonus).scatter(1, words.clamp(min=PAD), 1)  # (B, V)
            if avoids_loops:
                photo, _ = masked.nonzero(as_tuple=True)  # of each mask
                logits = logits - REPEAT_PENALTY * said[photo] * is_uncommon
            scores = torch.full_like(bias, _NEVER)  # (B, L, V)
            scores[masked] = (logits + bias[masked]).log_softmax(1)
            if grounding:  # a word that the caption lacks gets its bonus where it fits best
                lacking = bonus.clamp(min=0) * (1 - said)
                fits_best = scores == scores.amax(1, keepdim=True)
                scores = (scores + lacking[:, None] * fits_best).log_softmax(2)
            guess = torch.where(masked, scores.argmax(2), words)
            if fluency:
                candidates = _candidates(scores, words)
                own = scores.gather(2, candidates)
                guess = self.trigrams.viterbi(candidates, own, fluency, history, config.diversity)
            if config.order == "left":
                return _from_the_left(guess, masked, progress)
            confidence = scores.gather(2, guess[..., None])[..., 0]
            return _by_confidence(guess, confidence, masked, start, progress)

        return _mask_predict(predict, start, config.caption_steps)

    @torch.inference_mode()
    def paint_tokens(
        self, config: Config, start: Tensor, text: Tensor, noise: Noise
    ) -> tuple[Tensor, Noise]:
        """The visual tokens after each step, (B, steps, 64), and the noise for the generator."""
        if self.old["format_1"]:  # its prompt chooses the noise
            noise = Noise(noise.seed, text)
        temperature = config.paint_temperature
        masks = int((start[0] == MASK).sum())  # every row has as many
        log_p = self.model.predict_cells(torch.full_like(start, MASK), text).log_softmax(1)
        log_p = log_p.unflatten(0, start.shape)  # (B, 64, V)
        bias = self._weight(config, "composition") * (log_p - log_p.mean(1, keepdim=True))

        def gumbel(masked: Tensor, size: int) -> Tensor:
            if self.old["format_1"]:  # only its masked cells draw
                return noise.gumbel(int(masked[0].sum()), size).flatten(0, 1)
            return noise.gumbel(CELLS, size)[masked]

        def predict(cells: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
            masked = cells == MASK
            logits = self.model.predict_cells(cells, text)  # (M, V)
            if config.guidance:
                unprompted = self.model.predict_cells(cells, text[:, :0])
                logits = logits + config.guidance * (logits - unprompted)
            logits = logits + bias[masked]
            if temperature:  # as MaskGIT: sample, and unmask few cells at first, half by chance
                noisy = logits + temperature * gumbel(masked, logits.shape[1])
                guess = noisy.argmax(1, keepdim=True)
                chance = _CHOICE_NOISE * (1 - progress) * gumbel(masked, 1)
                score = logits.log_softmax(1).gather(1, guess) + temperature * chance
                again = torch.tensor(int(masks * math.cos(progress * math.pi / 2)))
            else:
                score, guess = logits.log_softmax(1).max(1)
                again = (torch.tensor(masks) * (1 - progress)).long()
            confidence = score.new_zeros(cells.shape).masked_scatter(masked, score)
            return cells.masked_scatter(masked, guess), confidence, again.clamp(min=1)

        return _mask_predict(predict, start, config.paint_steps), noise

    def line_key(self, name: str) -> int:
        """Every line of --text-file has the same noise."""
        return 0


def _mask_predict(predict: _Predict, tokens: Tensor, steps: int) -> Tensor:
    """Fill the masks of `tokens`, (B, T). Returns the tokens after each step, (B, steps, T)."""
    confidence = torch.full(tokens.shape, math.inf, device=tokens.device)  # given tokens stay
    trace = []
    for step in range(1, steps + 1):
        masked = tokens == MASK
        guess, guess_confidence, again = predict(tokens, step / steps)
        tokens = torch.where(masked, guess, tokens)
        confidence = torch.where(masked, guess_confidence, confidence)
        if step < steps:
            rank = confidence.argsort(dim=1, stable=True).argsort(dim=1)  # 0 is least confident
            tokens = tokens.masked_fill(rank < again, MASK)
        trace.append(tokens)
    return torch.stack(trace, dim=1)


def _candidates(scores: Tensor, words: Tensor) -> Tensor:
    """(B, L, C). A mask's are its likeliest tokens and padding. Any other token's are itself."""
    likeliest = scores.topk(min(_CANDIDATES, scores.shape[2])).indices
    with_padding = F.pad(likeliest, (0, 1), value=PAD)
    return torch.where(words[..., None] == MASK, with_padding, words[..., None])


def _by_confidence(
    guess: Tensor, confidence: Tensor, masked: Tensor, start: Tensor, progress: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The linear schedule. Padding is masked again too: the surest guess, it would come first."""
    words = ((start == MASK) & (guess != PAD)).sum(1, keepdim=True)
    is_padding = masked & (guess == PAD)
    again = (words * (1 - progress)).long() + is_padding.sum(1, keepdim=True)
    return guess, confidence.masked_fill(is_padding, -math.inf), again


def _from_the_left(guess: Tensor, masked: Tensor, progress: float) -> tuple[Tensor, Tensor, Tensor]:
    """Unmask in reading order. The first padding to be unmasked ends the caption."""
    position = torch.arange(guess.shape[1], device=guess.device).expand_as(guess)
    is_later = position >= round(progress * guess.shape[1])
    has_ended = ((guess == PAD) & ~is_later).cumsum(1) > 0
    again = (masked & is_later & ~has_ended).sum(1, keepdim=True)
    return guess.masked_fill(has_ended, PAD), -position.float(), again
