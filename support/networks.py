"""Other people's networks: downloaded once, and from then on opened with no network."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from config import NAMED_WEIGHTS
from support.checkpoints import load_weights, reading
from support.files import InputError, digest

# A commit cannot change under a saved run, so the hub is never asked about a file that is cached.
_COMMITS = {
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
}
_COCO = "https://download.pytorch.org/models/fasterrcnn_resnet50_fpn_coco-258fb6c6.pth"
_INCEPTION = (
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
    "pt_inception-2015-12-05-6726825d.pth"
)


@contextmanager
def _downloading(what: str) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:  # only a library's download runs here, over any HTTP client
        raise InputError(f"could not download {what} ({' '.join(str(error).split())})") from None


def hub_file(repository: str, name: str) -> str:
    from huggingface_hub import constants, hf_hub_download  # slow, and painting never needs it

    constants.HF_HUB_DISABLE_TELEMETRY = True  # or the client goes online even for a cached file
    with _downloading(f"{name} of {repository} from huggingface.co"):
        return hf_hub_download(repository, name, revision=_COMMITS[repository])


def read_weights(source: str) -> dict[str, Tensor]:
    """From a file, or from one of the two addresses above."""
    if source in (_COCO, _INCEPTION):
        with _downloading(source):
            return torch.hub.load_state_dict_from_url(source, check_hash=True, weights_only=True)
    try:
        with reading(source):
            if source.endswith(".safetensors"):
                return load_file(source)
            return {**torch.load(source, "cpu", weights_only=True)}
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, TypeError):
        raise InputError(f"{source}: not a file of weights") from None


def identity(weights: str) -> str:
    """The weights' name, or their file's digest."""
    return weights if weights in NAMED_WEIGHTS else digest(Path(weights).read_bytes())


@contextmanager
def same_random_weights() -> Iterator[None]:
    """A run does not store its backbone, so "random" must mean the same weights every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def bert_embeddings(name: str) -> tuple[dict[str, int], Tensor]:
    """Each of BERT's pieces with its row, and the table of embeddings."""
    repository, prefix = {
        "minilm": ("sentence-transformers/all-MiniLM-L6-v2", ""),
        "bert-base": ("google-bert/bert-base-uncased", "bert."),
    }[name]
    pieces = Path(hub_file(repository, "vocab.txt")).read_text(encoding="utf-8").split("\n")
    weights = read_weights(hub_file(repository, "model.safetensors"))
    rows = {piece: row for row, piece in enumerate(pieces)}
    return rows, weights[prefix + "embeddings.word_embeddings.weight"]


def faster_rcnn_body(name: str, weights: str) -> nn.ModuleDict:
    """Its ResNet, with an ImageNet classifier's weights, the COCO detector's, or a file's."""
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone  # a slow import

    with same_random_weights():
        body = resnet_fpn_backbone(backbone_name=name, weights=None, norm_layer=nn.BatchNorm2d).body
    if weights == "imagenet":
        state = read_weights(hub_file(f"timm/{name}.a1_in1k", "model.safetensors"))
    elif weights != "random":
        state = read_weights(_COCO if weights == "coco" else weights)
    else:
        return body.eval()
    prefix = "backbone.body."
    of_detector = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
    of_classifier = {key: state[key] for key in state if not key.startswith("fc.")}
    load_weights(body, of_detector or of_classifier, weights)
    if identity(weights) in ("coco", "258fb6c638b15964ddcdd1ae"):  # by name, or as a file
        for module in body.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eps = 0.0  # torchvision runs that detector so, and its file does not say
    return body.eval()


def fold_batch_norms(resnet: nn.ModuleDict) -> nn.ModuleDict:
    """A frozen batch norm is a fixed scale and shift. In its convolution, it costs nothing."""
    for module in list(resnet.modules()):
        children = list(module.named_children())
        for (conv_name, conv), (norm_name, norm) in zip(children, children[1:], strict=False):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, nn.Identity())
    return resnet


def fid_inception(weights: str) -> nn.Module:
    """torchvision's Inception, made to pool as the TensorFlow original does, which defines FID."""
    from torchvision.models import inception_v3  # a slow import

    network = inception_v3(num_classes=1008, aux_logits=False, init_weights=False)
    load_weights(network, read_weights(_INCEPTION if weights == "inception" else weights), weights)
    network.fc = nn.Identity()
    for name, block in network.named_children():
        if name == "Mixed_7c":
            _replace_pool(block, nn.MaxPool2d(3, stride=1, padding=1))
        elif hasattr(block, "branch_pool"):
            _replace_pool(block, nn.AvgPool2d(3, stride=1, padding=1, count_include_pad=False))
    return network.eval()


def _replace_pool(block: nn.Module, pool: nn.Module) -> None:
    """One hook remembers the block's input, and another hands `pool` of it to that branch."""
    inputs: list[Tensor] = []
    block.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    block.get_submodule("branch_pool").register_forward_pre_hook(lambda *_: pool(inputs.pop()))
