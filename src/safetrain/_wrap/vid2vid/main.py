"""`safetrain wrap vid2vid`: runs the checkout's train.py or test.py, on a GPU or a CPU."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import safetrain
from safetrain._patch import Patch
from safetrain._wrap import adapting
from safetrain._wrap.checkout import Project, inside, parse_command, parser_for, run_script
from safetrain._wrap.old_names import restore_old_names
from safetrain._wrap.old_torchvision import provide_torchvision
from safetrain._wrap.places import Places, require_writable
from safetrain._wrap.shared import memory, vgg
from safetrain._wrap.shared.terminal import InputError, tell
from safetrain._wrap.vid2vid import repairs
from safetrain._wrap.vid2vid.frames import SIZE_MULTIPLE, repair_data
from safetrain._wrap.vid2vid.loop import run_training
from safetrain._wrap.vid2vid.weights import Weights, recorded_flags

VID2VID = Project(
    "NVIDIA/vid2vid",
    {
        "train.py": "train",
        "models/vid2vid_model_G.py": "class Vid2VidModelG",
        "models/vid2vid_model_D.py": "class Vid2VidModelD",
        "models/flownet.py": "class FlowNet",
        "data/base_dataset.py": "def prepare_data",
    },
)
_FIRST_FRAMES = (
    "Add --use_real_img to take them from the real frames, or --no_first_img for a model trained with it."
)
# It divides by these.
_COUNTS = ["batchSize", "max_frames_per_gpu", "n_frames_total", "n_scales_spatial", "niter_step"]
_COUNTS += ["display_freq", "print_freq", "save_latest_freq", "save_epoch_freq"]


def main(argv: Sequence[str]) -> None:
    parser = parser_for("vid2vid", VID2VID)
    options, checkout, arguments = parse_command(parser, VID2VID, argv)
    testing, places = options.test, Places(checkout)
    features = vgg.load(options.vgg) if options.vgg else None
    runs: list[Weights] = []

    def prepare(opt: Namespace) -> None:
        opt.isTrain = not testing
        check_flags(opt)
        # With several GPUs it pads each batch to --batchSize, and would misread a piece of one.
        can_split = "," not in opt.gpu_ids
        if options.min_batch and not can_split:
            raise InputError("--min-batch works on one GPU only. Leave it out, and lower --batchSize.")
        if not testing and opt.batchSize > 1:
            ways.extend(adapting.ways_to_split(options) if can_split else ["lower --batchSize"])
        runs.append(Weights(patches, opt))
        repair_data(patches, opt)
        results = Path(opt.results_dir, opt.name).absolute() if testing else runs[0].folder
        require_writable(results, "--results_dir" if testing else "--checkpoints_dir")
        patches.push(lambda failed, *_: None if failed else tell(f"the results are in {results}."))

    def save_models(*args: Any, **named: Any) -> None:
        runs[0].save_models(*args, **named)  # train.py imports this name before it parses its flags.

    ways = ["lower --loadSize"]
    if not testing:
        ways += ["lower --max_frames_per_gpu or --ngf", *memory.ways_to_crop(options, SIZE_MULTIPLE)]
    with inside(checkout) as patches, memory.advising(options, ways):
        restore_old_names(patches)
        provide_torchvision(patches, None if features is None else lambda: features)
        arguments = repairs.choose_device(patches, arguments)
        repairs.repair_torch(patches)
        repairs.repair_checkout(patches)
        places.on_arguments(
            patches,
            prepare,
            inputs=["dataroot", "load_pretrain"],
            folders=["checkpoints_dir"],
            outputs=["results_dir"],
        )
        if testing:
            _repair_testing(patches, options)
            run_script(checkout / "test.py", arguments)
        else:
            patches.enter_context(Patch.around(import_module("models.models"), "save_models", save_models))
            run_training(checkout / "train.py", arguments, options)


def check_flags(opt: Namespace) -> None:
    """Refuse the flags that would end in a traceback, or do nothing."""
    if opt.fp16:
        raise InputError(
            "--fp16 needs apex.amp, which NVIDIA has withdrawn. Drop it, and see --memory-limit."
        )
    for name in _COUNTS:
        if getattr(opt, name, 1) < 1:
            raise InputError(f"--{name} must be at least 1.")
    if opt.output_nc != 3:
        raise InputError("--output_nc must be 3. Grey frames are read as RGB.")
    channels = opt.label_nc or opt.input_nc
    if opt.fg and not all(
        each.strip().isdecimal() and int(each) < channels for each in opt.fg_labels.split(",")
    ):
        raise InputError(
            f"--fg_labels {opt.fg_labels} must list class numbers below {channels}. "
            "Check --label_nc, or leave out --fg."
        )
    if opt.use_instance and opt.dataset_mode == "pose":
        raise InputError("--dataset_mode pose has no instance maps. Leave out --use_instance.")
    # A CPU plays GPU 0.
    known = [str(number) for number in range(max(1, torch.cuda.device_count()))]
    if not set(opt.gpu_ids.replace(" ", "").split(",")) <= set(known):
        raise InputError(
            f"--gpu_ids {opt.gpu_ids} names a GPU that isn't there. This machine has {','.join(known)}."
        )
    if opt.isTrain and opt.niter + opt.niter_decay < 1:
        raise InputError("--niter and --niter_decay add up to no epochs.")
    if not (opt.isTrain or opt.use_real_img or opt.no_first_img or opt.use_single_G):
        recorded = recorded_flags(Path(opt.checkpoints_dir, opt.name))
        cure = (
            "Add --no_first_img, as in training." if recorded.get("no_first_img") == "True" else _FIRST_FRAMES
        )
        raise InputError(f"test.py needs the first frames of each video to start from. {cure}")


def _repair_testing(patches: ExitStack, options: Namespace) -> None:
    def load_single(original: Callable[[Any], Any], model: Any) -> Any:
        try:
            return original(model)
        except (ValueError, OSError) as error:
            raise InputError(
                f"--use_single_G needs NVIDIA's own generator of first frames, for Cityscapes or faces ({error}). "
                f"Leave it out. {_FIRST_FRAMES}"
            ) from error

    guard = functools.cache(lambda device: safetrain.oom_guard(memory_limit=memory.limit(options, device)))

    def infer(original: Callable[..., Any], model: Any, *inputs: Any) -> Any:
        with guard(next(model.parameters()).device):
            return original(model, *inputs)

    generator = import_module("models.vid2vid_model_G").Vid2VidModelG
    patches.enter_context(Patch.around(generator, "load_single_G", load_single))
    patches.enter_context(Patch.around(generator, "inference", infer))
