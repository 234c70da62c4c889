"""Pretrained weights from the Hugging Face hub."""

from console import failing_as

TRAINING_ADVICE = "`train.py --random-weights` makes a run that needs no download"


def hub_file(repository: str, name: str, advice: str = TRAINING_ADVICE) -> str:
    """A file of a model on the hub, downloaded once. If that fails, the error ends in `advice`."""
    from huggingface_hub import hf_hub_download  # slow to import, and painting never needs it

    failure = f"could not download {name} of {repository} from huggingface.co"
    with failing_as(f"{failure} ({{cause}}); {advice}"):
        return hf_hub_download(repository, name)
