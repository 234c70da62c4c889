"""The losses of formats 1 and 2. Shapes are named as in model.py."""

import torch
import torch.nn.functional as F
from torch import Tensor

from config import MASK, PAD, SPECIAL, UNK, Config
from older import Model
from older.one_way import to_be_written
from older.transformer import has_words

_LEAST_MASKED = 0.1  # the authors mask at least this share of a caption
_UNPROMPTED = 0.1  # share of paintings trained with no caption, which guidance needs
_SHARING_REACH = 0.3  # at twice the nearest token's squared distance, a thirtieth of its share
_OWN_WORDS_SPARED = 8  # a caption needs this many of the commonest words, such as "a", twice
_TINY = 1e-6  # keeps a logarithm or a division finite


def random_mask(tokens: Tensor, at_least: float = 0.0) -> Tensor:
    """Choose what to hide: in each row a share drawn from U[0, 1], at least one token.

    Decoding starts fully masked and ends unmasked, so training must see every share between.
    """
    share = torch.rand(*tokens.shape[:-1], 1, device=tokens.device)
    return _mask_share(tokens, share.clamp(min=at_least))


def _mask_share(tokens: Tensor, share: Tensor) -> Tensor:
    count = (share * tokens.shape[-1]).ceil().clamp(min=1)
    order = torch.rand(tokens.shape, device=tokens.device).argsort(dim=-1)
    return order < count  # True where hidden


def unlikelihood(logits: Tensor, used: Tensor, counted: Tensor) -> Tensor:
    """-sum_c w_c log(1 - p(c)), averaged over the M predictions (Welleck et al. 2019).

    `used` (M, any) lists word ids, and `counted` says which of its entries apply.
    """
    p = logits.softmax(1)  # (M, V)
    w_c = torch.zeros_like(p).scatter_add(1, used, counted.to(p.dtype))  # how often c was used
    c = w_c.nonzero(as_tuple=True)  # the few words that the sum is over
    return -(w_c[c] * torch.log(1 - p[c] + _TINY)).sum() / len(p)


def caption_losses(
    model: Model, features: Tensor, text: Tensor, config: Config
) -> tuple[Tensor, Tensor]:
    """Likelihood of masked words given the photo and the earlier captions, and unlikelihood."""
    hidden = random_mask(text, at_least=_LEAST_MASKED) & has_words(text)[..., None]
    if config.attention == "full":
        text, hidden = _pick_one_caption(text, hidden)
    masked = text.masked_fill(hidden, MASK)

    # Not in the paper: one-way attention trains all five captions in one pass.
    at_once = config.attention != "full" and config.history == "whole"
    logits = model(features, masked, whole=text) if at_once else model(features, masked)
    used = _used_words(text if at_once else masked, masked)  # (M, any)
    return _word_losses(logits.float(), text[hidden], used, config)


def _word_losses(
    logits: Tensor, targets: Tensor, used: Tensor, config: Config
) -> tuple[Tensor, Tensor]:
    likelihood = F.cross_entropy(
        logits, targets, ignore_index=UNK, label_smoothing=config.smoothing
    )
    # The right word is never a negative. Nor is padding, or the loss would fight a caption's end.
    # Ids go by frequency, so the first few after the special ones are the commonest words.
    first_negative = len(SPECIAL) + config.spared_words
    counted = (used != targets[:, None]) & (used >= first_negative)
    return likelihood, unlikelihood(logits, used.clamp(min=PAD), counted)


def _pick_one_caption(text: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Mask one caption of each photo. Those before it are its history; those after it go."""
    count = has_words(text).sum(1).view(-1, 1, 1)
    picked = (torch.rand(count.shape, device=text.device) * count).long()
    number = torch.arange(text.shape[1], device=text.device)[:, None]  # (N, 1)
    return text.masked_fill(number > picked, PAD), hidden & (number == picked)


def _used_words(history: Tensor, masked: Tensor) -> Tensor:
    """For each masked word, the tokens that it can see: the earlier captions, and its own."""
    photo, caption, _ = (masked == MASK).nonzero(as_tuple=True)  # each (M,)
    number = torch.arange(history.shape[1], device=history.device)
    is_earlier = number < caption[:, None]  # (M, N)
    earlier = history[photo].masked_fill(~is_earlier[..., None], PAD)  # (M, N, L)
    return torch.cat([earlier.flatten(1), masked[photo, caption]], dim=1)


def paint_loss(model: Model, cells: Tensor, text: Tensor, config: Config) -> Tensor:
    """Likelihood of masked visual tokens given the captions."""
    logits, targets = _predict_hidden_cells(model, cells, text, config)
    return F.cross_entropy(logits, targets, label_smoothing=config.smoothing)


def _predict_hidden_cells(
    model: Model, cells: Tensor, text: Tensor, config: Config
) -> tuple[Tensor, Tensor]:
    text = _vary_prompt(text, config.prompt_captions)
    hidden = random_mask(cells) if config.cell_masking == "uniform" else _cosine_mask(cells)
    logits = model(cells.masked_fill(hidden, MASK), text)
    return logits.float(), cells[hidden]


def _cosine_mask(cells: Tensor) -> Tensor:
    """Hide most of a picture, most of the time, as MaskGIT does (Chang et al. 2022).

    A cell whose neighbours show can be guessed without the text, and so teaches nothing of it.
    """
    angle = torch.rand(len(cells), 1, device=cells.device) * torch.pi / 2
    return _mask_share(cells, angle.cos())


def shared_paint_loss(
    model: Model, cells: Tensor, text: Tensor, config: Config, codes: Tensor
) -> Tensor:
    """As `paint_loss`, with label smoothing among like tokens: one red cell teaches other reds too.

    Smoothing among all tokens would drown the rare ones, and bright colours are rare.
    """
    logits, targets = _predict_hidden_cells(model, cells, text, config)
    is_target = F.one_hot(targets, len(codes)).bool()
    distance = torch.cdist(codes[targets], codes).square().masked_fill(is_target, torch.inf)
    nearest = distance.amin(1, keepdim=True).clamp(min=_TINY)
    alike = (-distance / (_SHARING_REACH * nearest)).softmax(1)
    share = config.cell_sharing
    return F.cross_entropy(logits, (1 - share) * is_target + share * alike)


def _vary_prompt(text: Tensor, most: int) -> Tensor:
    """One to `most` captions, and sometimes none, so that one model paints from any prompt."""
    count = int(torch.randint(1, most + 1, ()))
    unprompted = torch.rand(len(text), 1, 1, device=text.device) < _UNPROMPTED
    return text[:, :count].masked_fill(unprompted, PAD)


def next_word_losses(
    model: Model, features: Tensor, text: Tensor, config: Config
) -> tuple[Tensor, Tensor]:
    """As `caption_losses`, for just the masks that decoding from the left will meet.

    A random mask seldom leaves the words before a blank and no others, and so teaches that slowly.
    """
    written = to_be_written(text)
    photo, caption, place = written.nonzero(as_tuple=True)  # each (M,)
    tokens = text[photo].flatten(1)  # (M, N * L)
    index = torch.arange(tokens.shape[1], device=text.device)
    own_start = (caption * text.shape[2])[:, None]
    is_to_come = index >= own_start + place[:, None]
    is_own_and_common = (index >= own_start) & (tokens < len(SPECIAL) + _OWN_WORDS_SPARED)
    used = tokens.masked_fill(is_to_come | is_own_and_common, PAD)
    return _word_losses(model(features, text).float(), text[written], used, config)
