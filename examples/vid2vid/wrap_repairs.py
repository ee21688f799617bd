"""What NVIDIA/vid2vid needs around its training loop: devices, old defaults, flow and input checks."""

from __future__ import annotations

import argparse
import functools
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image
from torch import Tensor, nn

import safetrain
from examples.common import cli, images
from examples.common.wrapping import Patches
from safetrain._wrap.shared.flow import reference_flow, warp
from safetrain._wrap.shared.maps import check_pairs, class_numbers
from safetrain._wrap.shared.terminal import InputError

Original = Callable[..., Any]

# The checkout can ignore no label.
_LABEL_FLAGS = {"pass ignore=": "use a class number in place of ", "num_classes": "--label_nc"}


def choose_device(patches: Patches, arguments: Sequence[str]) -> list[str]:
    """Without a GPU, or with `--gpu_ids -1`, let the CPU play GPU 0. Returns the arguments to pass on."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--gpu_ids", default="0")
    if parser.parse_known_args(arguments)[0].gpu_ids != "-1" and torch.cuda.is_available():
        return list(arguments)
    print("safetrain: running on the CPU.", file=sys.stderr)
    patches.set(Tensor, "cuda", lambda tensor, *_, **__: tensor)
    patches.set(nn.Module, "cuda", lambda module, *_, **__: module)
    patches.set(torch.cuda, "set_device", lambda _: None)
    patches.set(torch.cuda, "FloatTensor", torch.FloatTensor)
    patches.set(torch.cuda, "ByteTensor", torch.ByteTensor)
    patches.set(nn, "DataParallel", OnOneDevice)
    patches.set(torch, "load", functools.partial(torch.load, map_location="cpu"))
    # Its own CPU setting divides by the number of GPUs. The last value of a flag counts.
    return [*arguments, "--gpu_ids", "0", "--n_gpus_gen", "1"]


class OnOneDevice(nn.Module):
    """DataParallel as it behaves with one GPU."""

    def __init__(self, module: nn.Module, device_ids: object = None) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: object, **named: object) -> object:
        # Scattering rebuilds lists. Without that, the generator would append to its caller's history,
        # and the warp loss would silently compare a frame with itself.
        return self.module(*(list(x) if isinstance(x, list) else x for x in inputs), **named)


def repair_torch(patches: Patches) -> None:
    """Bring back the behaviour that the checkout was written for."""
    # Its grids put -1 and 1 at the centres of the outer pixels, which was the default until torch 1.3.
    patches.set(
        nn.functional, "grid_sample", functools.partial(nn.functional.grid_sample, align_corners=True)
    )
    patches.wrap(torch.optim.Adam, "__init__", _adam_with_float_betas)
    if shutil.which("nvidia-smi") is None:  # --debug calls it.
        patches.wrap(subprocess, "call", lambda f, c, *a, **k: 0 if "nvidia-smi" in c else f(c, *a, **k))


def _adam_with_float_betas(original: Original, *args: Any, **named: Any) -> None:
    if "betas" in named:  # --TTUR gives an integer.
        named["betas"] = tuple(map(float, named["betas"]))
    original(*args, **named)


def repair_checkout(patches: Patches) -> None:
    """Patch the checkout's own modules. Call it within `wrapping.inside`."""
    if patches.placeholder("dominate.tags", "dominate"):
        print("safetrain: pictures are saved without index.html, which needs dominate.", file=sys.stderr)
        patches.set(import_module("util.html"), "HTML", lambda *_, **__: mock.Mock())
    patches.set(import_module("models.flownet").FlowNet, "initialize", _initialize_flow)
    patches.wrap(import_module("models.vid2vid_model_G").Vid2VidModelG, "encode_input", _encode_checked)
    patches.wrap(import_module("models.base_model").BaseModel, "build_pyr", _pyramid_of_any_batch)
    patches.wrap(import_module("models.base_model").BaseModel, "load_network", _load_checked)
    for name in ("models", "base_model", "networks", "flownet", "vid2vid_model_G", "vid2vid_model_D"):
        patches.set(import_module(f"models.{name}"), "torch", TorchWithCheckedCat())
    # Before the datasets import these by name.
    patches.wrap(import_module("data.image_folder"), "make_grouped_dataset", _check_folder)
    patches.wrap(import_module("data.image_folder"), "check_path_valid", _check_counts)
    patches.wrap(import_module("data.temporal_dataset").TemporalDataset, "initialize", _check_lengths)
    for module, dataset in (("temporal_dataset", "TemporalDataset"), ("test_dataset", "TestDataset")):
        patches.wrap(getattr(import_module(f"data.{module}"), dataset), "get_image", _get_checked_image)


class TorchWithCheckedCat:
    """The name `torch` as the checkout's models see it. Everyone else keeps the real `torch.cat`."""

    def __getattr__(self, name: str) -> object:
        return safetrain.cat if name == "cat" else getattr(torch, name)


def _initialize_flow(self: Any, opt: argparse.Namespace) -> None:
    """Put DIS and plain torch where FlowNet2 and its compiled warp would be."""

    def estimate(pairs: Tensor) -> Tensor:
        current, previous = ((pairs + 1) / 2).unbind(2)
        return reference_flow(current, previous)

    import_module("models.base_model").BaseModel.initialize(self, opt)
    self.flowNet, self.resample = estimate, warp


def _pyramid_of_any_batch(original: Original, self: Any, frames: Tensor | None, **named: Any) -> Any:
    # It calls .view on a slice in time, which works only with one sample on each GPU.
    return original(self, None if frames is None else frames.contiguous(), **named)


def _load_checked(
    original: Original, self: Any, network: object, label: str, epoch: str, folder: str = ""
) -> None:
    # Training may add a finer generator to a trained coarse one. Testing would run it untrained.
    path = Path(folder or self.save_dir, f"{epoch}_net_{label}.pth")
    if (label == "G0" or not self.opt.isTrain) and not path.is_file():
        raise InputError(
            f"There is no {path.resolve()}, so that generator would be untrained. "
            "Check --name, --checkpoints_dir, --which_epoch and --n_scales_spatial."
        )
    original(self, network, label, epoch, folder)


def _encode_checked(original: Original, self: Any, labels: Tensor, *args: Any, **named: Any) -> Any:
    if self.opt.label_nc:
        try:
            safetrain.check_labels(labels, self.opt.label_nc)
        except safetrain.RangeError as error:
            raise safetrain.RangeError(cli.reworded(error, _LABEL_FLAGS)) from None
    return original(self, labels, *args, **named)


def _get_checked_image(
    original: Original, self: Any, path: str, transform: object, is_label: bool = False
) -> Tensor:
    """Check label maps where their file is still known. Further on, RGB would pass for three frames."""
    if not is_label:
        return original(self, path, transform)
    with Image.open(path) as image:
        if image.mode.startswith(("I", "F")):
            raise InputError(
                f"{path} has more than 8 bits a pixel. vid2vid reads labels only from 8-bit images."
            )
    labels = original(self, path, transform, is_label)
    class_numbers(labels.permute(1, 2, 0).numpy(), Path(path), self.opt.label_nc, flags=_LABEL_FLAGS)
    return labels[:1]  # Grey may be saved as three equal colours.


def _check_folder(original: Original, folder: str) -> list[list[str]]:
    sequences: list[list[str]] = original(folder) if Path(folder).is_dir() else []
    if not sequences:
        raise InputError(
            f"There are no frames in {Path(folder).resolve()}. Set --dataroot to the folder that holds "
            f"{Path(folder).name}. Relative paths start in the checkout."
        )
    return [
        _Sequence(sorted(files, key=lambda file: images.natural_order(Path(file)))) for files in sequences
    ]


class _Sequence(list[str]):
    """Its files. The datasets sort their sequences, and this puts seq2 before seq10."""

    def __lt__(self, other: list[str]) -> bool:
        return images.natural_order(Path(self[0]).parent) < images.natural_order(Path(other[0]).parent)


def _check_counts(original: Original, these: list[list[str]], those: list[list[str]]) -> None:
    if len(these) != len(those):
        a, b = (Path(clips[0][0]).parents[1] for clips in (these, those))
        raise InputError(f"{a} holds {len(these)} sequences, but {b} holds {len(those)}.")
    for one, other in zip(these, those, strict=True):
        if len(one) != len(other):
            a, b = Path(one[0]).parent, Path(other[0]).parent
            raise InputError(f"{a} holds {len(one)} files, but {b} holds {len(other)}. Each frame needs one.")
        check_pairs(list(map(Path, one)), list(map(Path, other)))
    original(these, those)


def _check_lengths(original: Original, self: Any, opt: argparse.Namespace) -> None:
    original(self, opt)
    needed = opt.n_frames_G - 1 + min(opt.max_frames_per_gpu, opt.n_frames_total)
    for files in self.B_paths:
        if len(files) < needed:
            raise InputError(
                f"{Path(files[0]).parent} is too short: it has {len(files)} frames, and --n_frames_G with "
                f"--max_frames_per_gpu needs {needed}."
            )
