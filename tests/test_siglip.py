"""Our SigLIP against the reference, on small random weights, so that nothing is downloaded."""

import pytest
import torch
import torch.nn.functional as F
from conftest import TINY
from safetensors.torch import save_file

from borrowed import siglip
from console import InputError

CPU = torch.device("cpu")
SMALL = {"width": 24, "layers": 2, "heads": 2}


@pytest.fixture
def small(monkeypatch):
    network = siglip.VisionTransformer
    monkeypatch.setattr(siglip, "VisionTransformer", lambda: network(**SMALL))
    monkeypatch.setattr("console.has_bfloat16", lambda _: False)
    monkeypatch.setattr(siglip, "has_bfloat16", lambda _: False)


def test_siglip_equals_the_reference_on_the_same_weights(small, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 24, "intermediate_size": 96, "num_attention_heads": 2}
    config = transformers.SiglipVisionConfig(num_hidden_layers=2, **sizes)
    theirs = transformers.SiglipVisionModel(config).eval()
    for parameter in theirs.parameters():
        parameter.data.normal_(0, 0.2)
    named = {
        "vision_model." + name.removeprefix("vision_model."): weight
        for name, weight in theirs.state_dict().items()
    }
    save_file(named | {"text_model.unused": torch.zeros(1)}, tmp_path / "siglip.safetensors")

    pixels = torch.randint(256, (2, 3, 224, 224), dtype=torch.uint8)
    ours = siglip.SigLIP(str(tmp_path / "siglip.safetensors"), CPU, "").grid(pixels).float()
    expected = theirs(pixel_values=pixels / 127.5 - 1)
    patches = expected.last_hidden_state.view(2, 14, 14, 24).permute(0, 3, 1, 2)
    cells = F.adaptive_avg_pool2d(patches, 8).permute(0, 2, 3, 1).flatten(1, 2)
    torch.testing.assert_close(ours[:, 0], expected.pooler_output, atol=2e-3, rtol=2e-3)
    torch.testing.assert_close(ours[:, 1:], cells, atol=2e-3, rtol=2e-3)


def test_a_run_trains_captions_and_edits_with_siglip(small, cli, no_report, photo):
    cli("train", *TINY, "--backbone", "siglip", "--steps", 2)
    sample = ["sample", "--run", "runs/scenes"]
    assert len(cli(*sample, "--image", photo).out.splitlines()) == 5
    assert cli(*sample, "--edit", photo, "--out", "x.png").out == "x.png\n"


def test_other_weights_are_refused_by_name(tmp_path):
    save_file({"conv1.weight": torch.zeros(1)}, tmp_path / "resnet.safetensors")
    with pytest.raises(InputError, match="resnet.safetensors: not the weights of google/siglip"):
        siglip.SigLIP(str(tmp_path / "resnet.safetensors"), CPU, "")
