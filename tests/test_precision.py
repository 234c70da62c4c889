"""Training works in both precisions, whichever of them this CPU would choose."""

from pathlib import Path

import pytest
import torch
from conftest import TINY
from safetensors.torch import load_file


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_a_run_trains_and_samples_in_either_precision(
    precision, cli, no_report, photo, monkeypatch
):
    monkeypatch.setattr("console.has_bfloat16", lambda _: precision == torch.bfloat16)
    computed_in = set()

    def record(module, _, output):
        if isinstance(module, torch.nn.Linear) and module.training:
            computed_in.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(record):
        cli("train", *TINY, "--out", "run")
    assert computed_in == {precision}
    for part in ("transformer", "generator"):
        weights = load_file(f"run/{part}.safetensors").values()
        assert all(weight.isfinite().all() and weight.dtype != torch.bfloat16 for weight in weights)
    assert cli("sample", "--run", "run", "--image", photo).out
    cli("sample", "--run", "run", "--text", "a red circle", "--out", "painting.png")
    assert Path("painting.png").exists()
