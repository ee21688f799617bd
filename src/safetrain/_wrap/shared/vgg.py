"""VGG-19's convolutional layers, from weights that the user names."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from safetrain._wrap.shared.terminal import InputError

HUB_NAME = "timm/vgg19.tv_in1k"
_STAGES = ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4))
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


def layers() -> nn.Sequential:
    """Untrained layers, numbered as in torchvision's `vgg19().features`."""
    stack: list[nn.Module] = []
    channels = 3
    for width, depth in _STAGES:
        for _ in range(depth):
            stack += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(inplace=True)]
            channels = width
        stack.append(nn.MaxPool2d(2))
    return nn.Sequential(*stack)


def load(source: str | Path) -> nn.Sequential:
    """Frozen layers from a file, or from a name on the Hugging Face hub, in torchvision's or timm's layout."""
    weights = {name.removeprefix("features."): value for name, value in _read(_locate(str(source))).items()}
    with torch.device("meta"):
        features = layers()
    needed = features.state_dict()
    for name, expected in needed.items():
        if getattr(weights.get(name), "shape", None) != expected.shape:
            raise InputError(
                f"{source} doesn't hold VGG-19 without batch norm: it has no features.{name} of shape "
                f"{tuple(expected.shape)}. Try --vgg {HUB_NAME}."
            )
    features.load_state_dict({name: weights[name].float() for name in needed}, assign=True)
    return features.requires_grad_(False).eval()


def _locate(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.exists() or path.suffix.lower() in _SUFFIXES or source.count("/") != 1:
        raise InputError(f"--vgg {source} is neither a file nor a hub name such as {HUB_NAME}.")
    try:
        return Path(hf_hub_download(source, "model.safetensors"))
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"--vgg {source} isn't a file, and the hub didn't supply it: {reason}") from error


def _read(path: Path) -> Mapping[str, Tensor]:
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        saved = torch.load(path, map_location="cpu", weights_only=True)
        return {str(name): value for name, value in saved.get("state_dict", saved).items()}
    except Exception as error:  # Neither reader has one type for a damaged file.
        raise InputError(f"{path} is damaged, or doesn't hold a state dict.") from error
