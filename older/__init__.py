"""What only releases 0.1 and 0.2 need, frozen. Internal: no new run comes here.

    settings.py      their settings and presets
    transformer.py   their model, with one_way.py: three kinds of attention, and a cache
    losses.py        what trained it, with training.py
    decoding.py      its mask-predict, with aids.py and sampling.py

Nothing here imports today's model or decoder, and nobody adds a feature. See docs/older-runs.md.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Run = Any  # run_folder.Run, which imports this package

# Either entry point of the Transformer: (image, text) -> logits of the masked tokens, (M, V)
Model = Callable[..., Tensor]

LATER = -2  # a hidden word that is not to be predicted yet
