"""What one-way attention allows, none of it in the paper: more to learn from a pass, and a cache.

    --attention full      the paper's: every token looks at every other
    --attention one-way   a part of the sequence looks at itself and at the parts before it
    --attention causal    as one-way, and a word looks only at the words before it

What never looks ahead is not changed by what comes later. So it can be computed once, for all the
predictions that follow it. Shapes are named as in model.py.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from config import CELLS, MASK, PAD

_Transformer = Any  # the class of transformer.py, which imports this file
_PHOTO = 1 + CELLS  # tokens: the whole photo, and each cell


def _has_gap(text: Tensor) -> Tensor:
    """Which captions show a token after a blank, as "a [MASK] runs" does: (B, N, L) -> (B, N)."""
    blank = text <= MASK
    return (blank[..., :-1] & ~blank[..., 1:]).any(2)


def no_looking_ahead(barred: Tensor, text: Tensor, start: int) -> Tensor:
    """Causal attention: a word may not look at later words. Row 0 of `barred` is token `start`.

    A caption with a gap is spared, since the words after a blank help to fill it.
    """
    in_order = (~_has_gap(text)).repeat_interleave(1 + text.shape[2], dim=1)  # for each token
    in_order = F.pad(in_order, (barred.shape[3] - in_order.shape[1], 0))  # the photo's are not
    is_later = torch.ones_like(barred[0, 0], dtype=torch.bool).triu(1 + start)
    return barred.masked_fill(is_later & in_order[:, None, start:, None], -torch.inf)


def predict_five_at_once(
    model: _Transformer, features: Tensor, masked: Tensor, whole: Tensor
) -> Tensor:
    """Each caption stands twice: masked, to be predicted, and whole, for later captions to see.

    [ photo | masked 1 | whole 1 | masked 2 | whole 2 ... | masked 5 ]
    """

    def in_turn(of_masked: Tensor, of_whole: Tensor) -> Tensor:
        pairs = torch.stack([of_masked, of_whole], dim=2)
        return pairs.flatten(1, 2)[:, :-1]  # nothing comes after the last whole caption

    photo = model.embed_features(features)
    captions = in_turn(model.embed_captions(masked), model.embed_captions(whole))
    present = (whole != PAD).any(2)
    shown = F.pad(in_turn(torch.zeros_like(present), present), (1, 0), value=True)
    outputs = model.trunk([photo, *captions.unbind(1)], shown, in_turn(masked, whole))
    return model.word_logits(torch.stack(outputs[1::2], dim=1), masked == MASK)


def to_be_written(text: Tensor) -> Tensor:
    """What decoding from the left has to choose: each word, and the [PAD] that ends its caption."""
    is_word = text != PAD
    follows_word = F.pad(is_word, (1, -1))
    return is_word | follows_word


def predict_next_words(model: _Transformer, features: Tensor, text: Tensor) -> Tensor:
    """The logits of each `to_be_written` token, as if it and all after it were masked.

    With causal attention no mask is needed for that, and one pass does the work of sixty.
    """
    return model.word_logits(model.read_captions(features, text), to_be_written(text))


class KVCache:
    """Stands in for the model while one batch is decoded, and gives the same logits sooner.

    The keys and values of finished tokens are kept. Only the last part may hold masks.
    """

    def __init__(self, model: _Transformer, layers: list[Tensor] | None = None) -> None:
        self.model = model
        self.layers = [] if layers is None else layers  # each (2, B, heads, T, D / heads)
        self.text: Tensor | None = None  # the captions that those are of

    def predict_words(self, features: Tensor, text: Tensor) -> Tensor:
        model = self.model
        if model.config.attention == "full":
            return model.predict_words(features, text)
        span = 1 + text.shape[2]
        sizes = [_PHOTO] + [span] * text.shape[1]
        before_last = sum(sizes[:-1])
        blanks = text[:, -1:] == MASK

        # The places of the last caption to run. Word by word, those of the blanks are enough.
        is_causal = model.config.attention == "causal"
        by_word = is_causal and bool(blanks.any()) and not _has_gap(text[:, -1:]).any()
        places = range(span)
        if by_word:
            asked = blanks.nonzero()[:, 2]
            places = range(int(asked.min()), int(asked.max()) + 1)

        # Forget what has changed, and run what is then missing.
        self._keep(min(self._unchanged(text, by_word), before_last + places.start))
        cached = self._tokens()
        needed = before_last + places.stop
        x = self._embed_from(cached, features, text)
        shown = F.pad((text != PAD).any(2), (1, 0), value=True)
        barred = model.attention_mask(sizes, shown, text, cached)
        x = self._run(x[:, : needed - cached], barred[:, :, : needed - cached, :needed])
        self.text = text
        if not by_word:  # its words have seen each other, and will change when one does
            self._keep(before_last)

        caption = F.pad(x[:, -len(places) :], (0, 0, places.start, span - places.stop))
        return model.word_logits(caption[:, None], blanks)

    def predict_cells(self, cells: Tensor, text: Tensor) -> Tensor:
        model = self.model
        if model.config.attention == "full":
            return model.predict_cells(cells, text)
        sizes = [1 + text.shape[2]] * text.shape[1] + [CELLS]
        x = model.embed_cells(cells)
        if not self.layers:
            x = torch.cat([model.embed_text(text), x], dim=1)
        shown = F.pad((text != PAD).any(2), (0, 1), value=True)
        x = self._run(x, model.attention_mask(sizes, shown, start=self._tokens()))
        self._keep(sum(sizes[:-1]))
        return model.cell_logits(x[:, -CELLS:], cells)

    def _unchanged(self, text: Tensor, by_word: bool) -> int:
        """How many tokens are as they were in the last call: word by word, or in whole captions."""
        span = 1 + text.shape[2]
        if self.text is None:  # a list from release 0.1, whose whole captions are trusted
            return _PHOTO + span * (max(0, self._tokens() - _PHOTO) // span)
        if len(self.text) != len(text):  # some of the photos are being captioned again
            return 0
        both = min(self.text.shape[1], text.shape[1])
        same = (self.text[:, :both] == text[:, :both]).all(0)  # (N, L)
        same = F.pad(same, (1, 0), value=True).flatten()  # a [SEP] never changes
        leading = int(same.cumprod(0).sum())
        return _PHOTO + (leading if by_word else leading - leading % span)

    def _embed_from(self, token: int, features: Tensor, text: Tensor) -> Tensor:
        """The sequence from that token on."""
        if not token:
            return torch.cat([self.model.embed_features(features), self.model.embed_text(text)], 1)
        caption, place = divmod(token - _PHOTO, 1 + text.shape[2])
        return self.model.embed_captions(text[:, caption:], caption).flatten(1, 2)[:, place:]

    def _tokens(self) -> int:
        return self.layers[0].shape[3] if self.layers else 0

    def _keep(self, tokens: int) -> None:
        self.layers[:] = [layer[:, :, :, :tokens] for layer in self.layers if tokens]

    def _run(self, x: Tensor, barred: Tensor) -> Tensor:
        """Run tokens that follow the cached ones, and cache them too."""
        x = self.model.norm_in(x)
        layers = []
        for number, block in enumerate(self.model.blocks):
            x, key_value = block(x, barred, self.layers[number] if self.layers else None)
            layers.append(key_value)
        self.layers[:] = layers
        return x
