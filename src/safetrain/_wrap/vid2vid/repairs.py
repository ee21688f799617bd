"""What NVIDIA/vid2vid needs around its training loop: a device, old defaults and optical flow."""

from __future__ import annotations

import argparse
import functools
import shutil
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import safetrain
from safetrain._guards.labels import label_fault
from safetrain._patch import Patch
from safetrain._wrap import stand_ins
from safetrain._wrap.shared.flow import reference_flow, warp
from safetrain._wrap.shared.terminal import tell
from safetrain._wrap.vid2vid.frames import IF_PICTURES

Original = Callable[..., Any]


def choose_device(patches: ExitStack, arguments: Sequence[str]) -> list[str]:
    """Without a GPU, or with `--gpu_ids -1`, let the CPU play GPU 0. Returns the arguments to pass on."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--gpu_ids", default="0")
    if parser.parse_known_args(arguments)[0].gpu_ids != "-1" and torch.cuda.is_available():
        return list(arguments)
    tell("running on the CPU.")
    patches.enter_context(Patch(Tensor, "cuda", lambda tensor, *_, **__: tensor))
    patches.enter_context(Patch(nn.Module, "cuda", lambda module, *_, **__: module))
    patches.enter_context(Patch(torch.cuda, "set_device", lambda _: None))
    patches.enter_context(Patch(torch.cuda, "FloatTensor", torch.FloatTensor))
    patches.enter_context(Patch(torch.cuda, "ByteTensor", torch.ByteTensor))
    patches.enter_context(Patch(nn, "DataParallel", OnOneDevice))
    patches.enter_context(Patch(torch, "load", functools.partial(torch.load, map_location="cpu")))
    # Its own CPU setting divides by the number of GPUs. The last value of a flag counts.
    return [*arguments, "--gpu_ids", "0", "--n_gpus_gen", "1"]


class OnOneDevice(nn.DataParallel[nn.Module]):
    """DataParallel as it behaves with one GPU."""

    def __init__(self, module: nn.Module, device_ids: object = None) -> None:
        nn.Module.__init__(self)
        self.module, self.device_ids = module, []

    def forward(self, *inputs: object, **named: object) -> object:
        # Scattering rebuilds lists. Without that, the generator would append to its caller's history,
        # and the warp loss would silently compare a frame with itself.
        return self.module(*(list(x) if isinstance(x, list) else x for x in inputs), **named)


def repair_torch(patches: ExitStack) -> None:
    """Bring back the behaviour that the checkout was written for."""
    # Its grids put -1 and 1 at the centres of the outer pixels, which was the default until torch 1.3.
    patches.enter_context(
        Patch(nn.functional, "grid_sample", functools.partial(nn.functional.grid_sample, align_corners=True))
    )
    patches.enter_context(Patch.around(torch.optim.Adam, "__init__", _adam_with_float_betas))
    if shutil.which("nvidia-smi") is None:  # --debug calls it.
        patches.enter_context(
            Patch.around(subprocess, "call", lambda f, c, *a, **k: 0 if "nvidia-smi" in c else f(c, *a, **k))
        )


def _adam_with_float_betas(original: Original, *args: Any, **named: Any) -> None:
    if "betas" in named:  # --TTUR gives an integer.
        named["betas"] = tuple(map(float, named["betas"]))
    original(*args, **named)


def repair_checkout(patches: ExitStack) -> None:
    """Patch the checkout's own modules. Call it within `checkout.inside`."""
    if patches.enter_context(stand_ins.placeholder("dominate.tags", "dominate")):
        tell("pictures are saved without index.html, which needs `pip install dominate`.")
        patches.enter_context(Patch(import_module("util.html"), "HTML", lambda *_, **__: mock.Mock()))
    patches.enter_context(Patch(import_module("models.flownet").FlowNet, "initialize", _initialize_flow))
    generator = import_module("models.vid2vid_model_G").Vid2VidModelG
    patches.enter_context(Patch.around(generator, "encode_input", _encode_checked))
    if hasattr(generator, "return_dummy"):
        patches.enter_context(Patch.around(generator, "return_dummy", _dummy_that_fits))
    patches.enter_context(
        Patch.around(import_module("models.base_model").BaseModel, "build_pyr", _pyramid_of_any_batch)
    )
    for name in ("models", "base_model", "networks", "flownet", "vid2vid_model_G", "vid2vid_model_D"):
        patches.enter_context(Patch(import_module(f"models.{name}"), "torch", TorchWithCheckedCat()))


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


def _dummy_that_fits(original: Original, self: Any, *args: Any) -> tuple[Any, ...]:
    """The first GPU returns placeholders if it has no sample, and DataParallel joins them to the others' results.

    The one for the encoded input has --input_nc channels, which is wrong for label maps and with instance maps.
    """
    *outputs, encoded, real, history = original(self, *args)
    batch, frames, _, height, width = encoded.shape
    channels = (self.opt.label_nc or self.opt.input_nc) + int(self.opt.use_instance)
    return *outputs, encoded.new_zeros(batch, frames, channels, height, width), real, history


def _encode_checked(original: Original, self: Any, labels: Tensor, *args: Any, **named: Any) -> Any:
    if self.opt.label_nc and (fault := label_fault(labels, self.opt.label_nc, [], "--label_nc")) is not None:
        raise safetrain.RangeError(f"{fault} {IF_PICTURES}")
    return original(self, labels, *args, **named)
