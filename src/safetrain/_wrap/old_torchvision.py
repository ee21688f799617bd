"""The few parts of torchvision that the wrapped programs use, for when it is absent or doesn't import."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from safetrain._patch import Patch
from safetrain._wrap import stand_ins
from safetrain._wrap.shared import vgg
from safetrain._wrap.shared.terminal import InputError

Transform = Callable[[Any], Any]

# The name under which torchvision keeps ImageNet's VGG-19 in torch's cache.
_VGG19_FILE = "vgg19-dcbb9e9d.pth"


def provide_torchvision(patches: ExitStack, vgg19: Callable[[], nn.Sequential] | None = None) -> None:
    """Make `import torchvision` work as it did in 2019.

    `vgg19`, if given, makes the `features` of `torchvision.models.vgg19(pretrained=True)`.
    """
    if not stand_ins.importable("torchvision"):
        patches.enter_context(stand_ins.module("torchvision"))
        patches.enter_context(stand_ins.module("torchvision.models"))
        patches.enter_context(
            stand_ins.module(
                "torchvision.transforms",
                Compose=compose,
                Lambda=lambda f: f,
                Resize=resize,
                ToTensor=lambda: to_tensor,
            )
        )
        patches.enter_context(stand_ins.module("torchvision.transforms.functional", to_tensor=to_tensor))
        vgg19 = vgg19 or _cached_vgg19
    transforms = importlib.import_module("torchvision.transforms")
    patches.enter_context(Patch(transforms, "Scale", resize))
    patches.enter_context(Patch(transforms, "Normalize", normalize))
    models = importlib.import_module("torchvision.models")
    if vgg19 is None:
        patches.enter_context(Patch.around(models, "vgg19", _downloaded_vgg19))
    else:
        patches.enter_context(Patch(models, "vgg19", lambda *_, **__: nn.ModuleDict({"features": vgg19()})))


def to_tensor(image: Image.Image | NDArray[Any]) -> Tensor:
    """Channels first. Bytes become floats from 0 to 1, and other types keep their values."""
    if isinstance(image, Image.Image) and image.mode == "1":
        image = image.convert("L")
    pixels = np.atleast_3d(np.array(image))
    if pixels.dtype == np.uint16:
        pixels = pixels.astype(np.int32)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1).contiguous()
    return tensor.float() / 255 if tensor.dtype == torch.uint8 else tensor


def compose(transforms: Sequence[Transform]) -> Transform:
    def apply(image: Any) -> Any:
        for transform in transforms:
            image = transform(image)
        return image

    return apply


def resize(size: Sequence[int], interpolation: int = Image.Resampling.BILINEAR) -> Transform:
    height, width = size
    return lambda image: image.resize((width, height), interpolation)


def normalize(mean: Sequence[float], std: Sequence[float]) -> Transform:
    """As in 2019, three means also serve an image of one channel, such as an edge map."""

    def apply(image: Tensor) -> Tensor:
        image = image.clone()
        for channel, shift, scale in zip(image, mean, std, strict=False):
            channel.sub_(shift).div_(scale)
        return image

    return apply


def _downloaded_vgg19(original: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> nn.Module:
    try:
        return original(*args, **kwargs)
    except OSError as error:
        raise InputError(
            f"torchvision couldn't get VGG-19's weights ({error}). Pass --vgg with a file, or --vgg {vgg.HUB_NAME}."
        ) from error


def _cached_vgg19() -> nn.Sequential:
    path = Path(torch.hub.get_dir()) / "checkpoints" / _VGG19_FILE
    if not path.is_file():
        raise InputError(
            f"The checkout needs VGG-19's weights, but torchvision doesn't import and there is no {path}. "
            f"Install the torchvision that matches your torch, or pass --vgg {vgg.HUB_NAME}."
        )
    return vgg.load(path)
