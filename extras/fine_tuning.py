"""Not in the paper: a run that starts from another, its parent, and learns a few new photos."""

from dataclasses import replace

import torch

from config import MASK, Config
from data import Photo, pad
from run_folder import Run
from support.photos import open_photos

INHERITED = (  # what the parent's weights fix
    *("backbone", "weights", "photo_size", "clusters", "pixel_weight", "colour_weight", "bert"),
    *("layers", "width", "heads", "picture_size", "gan_width"),
)


def settings(parent: Config, preset: Config, photos: int) -> Config:
    """Each photo earns some training: a few dozen that got a hundred's are learned by heart."""
    photos = max(photos, 25)  # what it takes to learn one new name
    return replace(
        parent,
        data="",
        more_data=(),
        images="",
        limit=0,
        steps=0,
        seed=0,
        learning_rate=min(6e-6 * photos, 1.5 * parent.learning_rate),
        transformer_steps=min(4 * photos, preset.transformer_steps),
        gan_steps=min(3 * photos, preset.gan_steps),
        batch_size=min(32, parent.batch_size),  # a larger one would hold the same photos again
        gan_batch_size=min(8, parent.gan_batch_size),
        paint_every=2,  # as in the paper: new shapes take as long to learn as new words
        unlikelihood=min(0.5, parent.unlikelihood),  # more pushes later captions off the truth
        history_ratio=1.0 if parent.plain else 0.25,  # and so does a history that every pass sees
        paint_temperature=min(1.0, parent.paint_temperature),  # hotter, a new domain falls apart
    )


def inherit(run: Run, parent: Run, photos: list[Photo]) -> None:
    """Take the parent's weights. The captions' likely lengths are those of the new photos."""
    own = run.transformer.state_dict()
    state = own | parent.transformer.state_dict()
    old = len(parent.counts)

    # A linear map from BERT's vectors to those that the parent has learned starts the new words.
    bert = own["words"]
    bert_to_trained = torch.linalg.pinv(bert[:old], rtol=0.05) @ state["words"]  # the rest is noise
    state["words"] = torch.cat([state["words"], bert[old:] @ bert_to_trained])
    for name in ("word_bias", "position"):
        state[name] = torch.cat([state[name][: len(own[name])], own[name][len(state[name]) :]])
    state["lengths"] = own["lengths"]
    mean = state["standardise.mean"]
    if not mean.any() or mean.shape != own["standardise.mean"].shape:  # none, or of another grid
        state |= {name: own[name] for name in own if name.startswith("standardise.")}
    run.transformer.load_state_dict(state)
    run.counts[:old] += parent.counts
    run.generator = parent.generator
    imprint_new_words(run, old, photos)


@torch.no_grad()
def imprint_new_words(run: Run, old: int, photos: list[Photo]) -> None:
    """Move each word after the first `old` towards those that the parent would write in its place.

    A dog's name then starts out as "dog", of which BERT knows nothing. Its vector so far counts as
    one use. A word that is used often must also win against "dog", so its bias gets a log prior.
    """
    model = run.transformer.eval()
    texts = {
        p.path: pad(list(map(run.vocabulary.encode, p.captions)), run.config.length) for p in photos
    }
    with_new_words = [path for path, text in texts.items() if (text >= old).any()]
    expected = model.words.new_zeros(len(model.words) - old, old)  # each one's uses, by old word
    for path, image in open_photos(with_new_words[:500]):  # with more, training teaches them
        text = texts[path].to(run.device)
        is_new = text >= old
        features = run.read(image).expand(len(text), -1, -1)
        logits = model("i2t", features, text.masked_fill(is_new, MASK)[:, None])
        expected.index_add_(0, text[is_new] - old, logits[:, :old].softmax(1))
    uses = 1 + expected.sum(1, keepdim=True)
    for table in (model.words, model.word_bias[:, None]):
        table[old:] = (table[old:] + expected @ table[:old]) / uses
    model.word_bias[old:] += 0.5 * uses[:, 0].log()  # at 1, a name spreads to other subjects
