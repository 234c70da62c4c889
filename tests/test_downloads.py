"""Weights are fetched once, whole, and then open with no network."""

import hashlib
import io
import re
from email.message import Message
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import metrics
import text
from borrowed.siglip import SigLIP
from console import InputError
from features import Backbone
from files import hub_file
from files.downloads import COMMITS

CPU = torch.device("cpu")
LOADERS = {
    "timm/resnet18.a1_in1k": lambda: Backbone("resnet18", "imagenet"),
    "timm/resnet50.a1_in1k": lambda: Backbone("resnet50", "imagenet"),
    "google/siglip-base-patch16-224": lambda: SigLIP("imagenet", CPU, ""),
}
TORCH_HUB = {
    "coco": lambda: Backbone("resnet50", "coco"),
    "inception": lambda: metrics.FeatureExtractor("inception", CPU, 9999),
}


@pytest.fixture
def connections(tmp_path, monkeypatch):
    """Empty caches, and no network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    connect = Mock(side_effect=AssertionError("the network was asked"))
    monkeypatch.setattr("socket.getaddrinfo", connect)
    monkeypatch.setattr("socket.socket.connect", connect)
    return connect


def put_in_cache(repository):
    folder = Path("hub", "models--" + repository.replace("/", "--"), "snapshots")
    file = folder / COMMITS[repository] / "model.safetensors"
    file.parent.mkdir(parents=True)
    file.write_bytes(b"cut sho")
    return file.resolve()


@pytest.mark.parametrize("repository", [*LOADERS, *(name for name, _ in text.BERTS.values())])
def test_a_cached_model_opens_with_no_network(repository, connections):
    file = put_in_cache(repository)
    assert file.samefile(hub_file(repository, file.name))
    assert not connections.called


@pytest.mark.parametrize("repository", LOADERS)
def test_a_damaged_file_in_the_hubs_cache_is_named(repository, connections):
    file = put_in_cache(repository)
    with pytest.raises(InputError, match=f"{re.escape(str(file))}: damaged.*delete it"):
        LOADERS[repository]()


def serve(monkeypatch, content):
    response = io.BytesIO(content)
    response.info = Message
    monkeypatch.setattr("torch.hub.urlopen", lambda *_, **__: response)


@pytest.mark.parametrize("name", TORCH_HUB)
def test_a_cut_download_is_not_kept_and_prints_no_result(name, connections, monkeypatch, capsys):
    serve(monkeypatch, b"cut sho")
    with pytest.raises(InputError, match="could not download.*invalid hash"):
        TORCH_HUB[name]()
    assert not list(Path("torch").rglob("*.pth*"))
    assert capsys.readouterr().out == ""


def test_a_download_that_was_damaged_later_is_named(connections, monkeypatch):
    checksum = hashlib.sha256(b"no weights").hexdigest()[:8]
    monkeypatch.setattr(metrics, "INCEPTION", f"https://example.invalid/x-{checksum}.pth")
    serve(monkeypatch, b"no weights")
    for cause in ("could not download", f"x-{checksum}.pth: damaged.*delete it"):
        with pytest.raises(InputError, match=cause):
            TORCH_HUB["inception"]()
