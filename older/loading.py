"""What a run's folder holds in formats 1 and 2, where that differs from today."""

from torch import Tensor

from config import Config
from older import Run
from older.aids import Phrases
from older.transformer import Transformer as Transformer

FORMAT = 2  # the last with this model. A run of format 1 is saved in it too


def phrase_tensors(run: Run) -> dict[str, Tensor]:
    return {"triples": run.phrases.triples.int()}


def read_phrases(config: Config, saved: dict[str, Tensor], words: int) -> Phrases:
    return Phrases(saved["triples"].long(), words)
