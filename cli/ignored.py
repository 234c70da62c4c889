"""Flags that have no effect in the command as given. Each gets a note, and the command runs."""

from argparse import Namespace
from enum import Enum

from cli.settings import flag_of
from config import PLAIN, Config
from console import note


class Work(Enum):
    """What a command may do, in the words of the note."""

    CAPTIONS = "captions"
    NEW_CAPTIONS = "captions without a [MASK]"
    LATER_CAPTIONS = "captions that follow another"
    STEPWISE_CAPTIONS = "captions written in several steps"
    SAMPLED_CAPTIONS = "captions with a --temperature"
    OLDER_CAPTIONS = "captions by runs of releases 0.1 and 0.2"
    PICTURES = "paintings"
    PAINTINGS = "paintings from captions"
    PAINTING_TEXT = "paintings of --text"
    PAINTING_FILES = "paintings that are saved by themselves"
    OLDER_PAINTINGS = "paintings by runs of releases 0.1 and 0.2"
    SCORES = "scores"
    PAINTING_SCORES = "scoring paintings"
    DATASET = "a dataset of your own"


# A flag acts if the command does any of its work. One that is not here always acts.
ACTS_ON = {
    "n": (Work.NEW_CAPTIONS, Work.PAINTING_TEXT),
    "trace": (Work.CAPTIONS, Work.PAINTING_TEXT),
    "size": (Work.PAINTING_FILES,),
    "json": (Work.CAPTIONS, Work.SCORES),
    "steps": (Work.CAPTIONS, Work.PAINTINGS),
    "temperature": (Work.CAPTIONS, Work.PAINTINGS),
    "seed": (Work.SAMPLED_CAPTIONS, Work.PICTURES),
    "order": (Work.STEPWISE_CAPTIONS,),
    "diversity": (Work.LATER_CAPTIONS, Work.OLDER_CAPTIONS),
    "guidance": (Work.PAINTINGS,),
    "fluency": (Work.OLDER_CAPTIONS,),
    "grounding": (Work.OLDER_CAPTIONS,),
    "composition": (Work.OLDER_PAINTINGS,),
    "network": (Work.PAINTING_SCORES,),
    "images": (Work.DATASET,),
}
# The same for each setting that --plain turns off.
_AID_ACTS_ON = ACTS_ON | {"paint_temperature": (Work.PAINTINGS,)}
_CAPTIONING_SETTINGS = """unlikelihood seen_cells feature_dropout caption_steps order diversity
    caption_temperature"""
_PAINTING_SETTINGS = (
    """prompt_captions paint_steps paint_temperature guidance gan_steps gan_width"""
)


def captioning_work(config: Config, captions: int) -> set[Work]:
    """`captions` counts a photo's, given and written."""
    retries = config.is_older and config.diversity  # such a run samples a repeated caption anew
    does = {
        Work.CAPTIONS: True,
        Work.LATER_CAPTIONS: captions > 1,
        Work.STEPWISE_CAPTIONS: config.caption_steps > 1 or config.is_older,
        Work.SAMPLED_CAPTIONS: config.caption_temperature or retries,
        Work.OLDER_CAPTIONS: config.is_older,
    }
    return {work for work in does if does[work]}


def painting_work(config: Config) -> set[Work]:
    older = {Work.OLDER_PAINTINGS} if config.is_older else set()
    return {Work.PICTURES, Work.PAINTINGS} | older


def note_ignored(args: Namespace, runs: list[tuple[Config, Config, set[Work]]]) -> None:
    """`runs` holds each one's saved settings, its settings under the flags, and what it will do."""
    done = {each for _, _, work in runs for each in work}
    for name, acts_on in ACTS_ON.items():
        is_given = name in args.given or getattr(args, name, None) is True
        if is_given and done.isdisjoint(acts_on):
            uses = ", and for ".join(work.value for work in acts_on)
            note(f"{flag_of(name)} has no effect here: it is for {uses}")
    if args.plain and not any(_loses_an_aid(*run) for run in runs):
        note("--plain has no effect here: there is no aid to turn off")


def _loses_an_aid(saved: Config, config: Config, work: set[Work]) -> bool:
    turned_off = [name for name in PLAIN if getattr(saved, name) and not getattr(config, name)]
    return any(work.intersection(_AID_ACTS_ON[name]) for name in turned_off)


def note_ignored_settings(config: Config, given: dict) -> None:
    """The same for the settings that train.py and features.py were given."""
    captions = config.task != "t2i"
    paints = config.task != "i2t"
    gan = "gan_view gan_warmup gan_batch_size generator_rate discriminator_rate"
    needs = {
        "a dataset of your own": (config.data, "images"),
        "a ResNet": (config.backbone != "siglip", "photo_size"),
        "a run that captions": (captions, _CAPTIONING_SETTINGS),
        "a run that paints": (paints, f"{_PAINTING_SETTINGS} {gan}"),
        "--task both": (captions and paints, "paint_every"),
        "a GAN that is trained, by --gan-steps": (config.gan_steps or not paints, gan),
    }
    for need, (is_met, names) in needs.items():
        for name in names.split():
            if name in given and not is_met:
                note(f"{flag_of(name)} has no effect here: it is for {need}")
    if config.backbone == "siglip" and given.get("weights") in ("imagenet", "coco"):
        note(f"--weights {config.weights} has no effect here: it is for a ResNet")
