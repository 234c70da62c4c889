"""Not in the paper: fine-tuning ends with the weights that did best on the validation photos.

A few photos are soon learned by heart, and then each step only wears away what the parent knew.
"""

from pathlib import Path

from console import RANK, note
from files import write_tensors
from run_folder import Run, read_metadata, read_tensors, reading

_FEWEST_TO_TELL = 30  # validation photos; with fewer, which weights do best is mostly luck


def save_if_best(run: Run, loss: float, step: int) -> None:
    path = _best_file(run)
    if path.exists():
        with reading(path):
            if float(read_metadata(path)["loss"]) < loss:
                return
    if RANK == 0:
        write_tensors(path, run.transformer.state_dict(), {"loss": str(loss), "step": str(step)})


def end_with_best(run: Run, steps: int, photos: int) -> None:
    """`photos` is the number that were validated on."""
    path = _best_file(run)
    if RANK > 0 or not path.exists():  # --steps may cut a resumed run short of any validation
        return
    with reading(path):
        run.transformer.load_state_dict(read_tensors(path))
        step = read_metadata(path)["step"]
    write_tensors(run.folder / "transformer.safetensors", run.transformer.state_dict())
    note(f"kept the weights of step {step} of {steps}, which did best on validation")
    if photos < _FEWEST_TO_TELL:
        note(f"{photos} validation photos are too few to tell whether it helped: read its captions")


def _best_file(run: Run) -> Path:
    return run.folder / "best.checkpoint.safetensors"
