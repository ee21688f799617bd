"""Sees to it that vid2vid loads the weights that were meant, saves them whole, and overwrites no other run."""

from __future__ import annotations

import io
import itertools
import re
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from safetrain._patch import Patch
from safetrain._wrap import files
from safetrain._wrap.checkpoint import Checkpoint
from safetrain._wrap.shared.terminal import InputError, tell, warn

Original = Callable[..., Any]

# The flags that decide which layers each network has.
_OF_BOTH = ["input_nc", "label_nc", "output_nc", "use_instance", "norm"]
_SHAPING = {
    "G": [
        *_OF_BOTH,
        "netG",
        "ngf",
        "n_blocks",
        "n_blocks_local",
        "n_downsample_G",
        "n_frames_G",
        "fg",
        "no_flow",
    ],
    "D": [*_OF_BOTH, "ndf", "n_layers_D", "num_D", "n_frames_D", "no_ganFeat"],
}


def recorded_flags(folder: Path) -> dict[str, str]:
    """The flags of the run that wrote to this folder last, as text."""
    try:
        return dict(re.findall(r"(?m)^(\w+): (.*)$", (folder / "opt.txt").read_text(errors="replace")))
    except OSError:
        return {}


class Weights:
    """Make one when the flags are parsed, which is before the checkout writes them to opt.txt."""

    def __init__(self, patches: ExitStack, opt: Namespace) -> None:
        self._opt = opt
        self.folder = Path(opt.checkpoints_dir, opt.name).absolute()
        self._checkpoint = Checkpoint(self.folder)
        self._resumes = opt.isTrain and opt.continue_train
        if self._resumes and opt.load_pretrain and self._file(self.folder, "G0").is_file():
            tell("--continue_train resumes this run's own weights, so --load_pretrain is ignored.")
            opt.load_pretrain = ""
        self._source = Path(opt.load_pretrain).absolute() if opt.load_pretrain else self.folder
        self._recorded = recorded_flags(self._source)
        if self._resumes or opt.load_pretrain or not opt.isTrain:
            self._check_files()

        earlier = sorted(self.folder.glob("*_net_*.pth")) if opt.isTrain else []
        self._in_the_way = [] if self._resumes and not opt.load_pretrain else earlier
        if self._in_the_way:
            warn(
                f"{self.folder} holds trained weights, and this run starts again without them. At its first save they "
                "move to a subfolder. To go on from them instead, stop now and add --continue_train."
            )
        # Until this run saves, opt.txt must go on describing the weights beside it.
        self._keeps_record = bool(earlier)
        self._new_record: _Text | None = None

        model = import_module("models.base_model").BaseModel
        patches.enter_context(Patch.around(model, "load_network", self._load))
        patches.enter_context(Patch.around(model, "save_network", self._save_network))
        patches.enter_context(Patch(import_module("options.base_options"), "open", self._open))

    def _open(self, file: str, mode: str = "r", **options: Any) -> Any:
        """Stands for `open` where the checkout writes opt.txt."""
        if self._keeps_record and "w" in mode and Path(file).name == "opt.txt":
            self._new_record = _Text()
            return self._new_record
        return open(file, mode, **options)

    def _file(self, folder: Path, label: str) -> Path:
        return folder / f"{self._opt.which_epoch}_net_{label}.pth"

    def _check_files(self) -> None:
        opt, source = self._opt, self._source
        scales = next(n for n in itertools.count() if not self._file(source, f"G{n}").is_file())
        # --load_pretrain is how a finer generator is added to trained coarse ones.
        if not scales or (scales < opt.n_scales_spatial and not (opt.isTrain and opt.load_pretrain)):
            cure = f"Check {'--load_pretrain' if opt.load_pretrain else '--name, --checkpoints_dir'} and --which_epoch."
            if scales:
                cure = f"Pass --n_scales_spatial {scales}."
                if opt.isTrain:
                    cure += f" To add a scale, use a new --name and --load_pretrain {source}."
            raise InputError(
                f"There is no {self._file(source, f'G{scales}')}, so that generator would be untrained. {cure}"
            )
        if scales > opt.n_scales_spatial and not opt.load_pretrain:
            raise InputError(
                f"{source} holds generators for {scales} scales. Pass --n_scales_spatial {scales}, or "
                f"--load_pretrain {source}{' and a new --name' if opt.isTrain else ''} to use only the coarse ones."
            )
        progress = self.folder / "iter.txt"
        if self._resumes and progress.is_file():
            if not (numbers := re.fullmatch(r"\s*(\d+)\s+\d+\s*", files.read_text(progress, "replace"))):
                raise InputError(
                    f"{progress} is damaged. Put the epoch to resume on its first line, and 0 on its second."
                )
            if int(numbers[1]) > opt.niter + opt.niter_decay:
                warn(f"This run has finished its {int(numbers[1]) - 1} epochs. To train on, raise --niter.")

    def _load(self, original: Original, model: Any, network: nn.Module, label: str, *args: Any) -> None:
        """Its own takes whatever fits from a file, and leaves the rest of the network random."""
        opt, path = self._opt, self._file(self._source, label)
        if path.is_file():
            self._compare(path, network, label[0])
        elif not opt.load_pretrain:
            warn(f"There is no {path}, so that discriminator starts untrained.")
        original(model, network, label, *args)

    def _compare(self, path: Path, network: nn.Module, letter: str) -> None:
        opt = self._opt
        try:
            saved = _shapes(torch.load(path, map_location="cpu", weights_only=True))
        except Exception as error:  # The unpickler has no one type for a damaged file.
            raise InputError(
                f"{path} is damaged, or doesn't hold a state dict. Try another --which_epoch."
            ) from error
        needed = _shapes(network.state_dict())
        odd = [name for name in needed | saved if saved.get(name) != needed.get(name)]
        if not odd:
            return
        problem = (
            f"{path} doesn't fit these flags: {odd[0]} is {saved.get(odd[0], 'absent')} in the file, and "
            f"{needed.get(odd[0], 'absent')} in the network. {self._changed_flags(letter)}"
        )
        if not (opt.isTrain and opt.load_pretrain):
            raise InputError(problem)
        # A run that starts from another's weights may change a few layers, or add a scale to a discriminator.
        weights = dict(network.named_parameters())
        fitting = sum(weight.numel() for name, weight in weights.items() if name not in odd)
        if letter == "G" and 2 * fitting < sum(weight.numel() for weight in weights.values()):
            raise InputError(problem)
        if letter == "G" or any(name in saved and name in needed for name in odd):
            warn(f"{problem} As it is, the layers that differ start untrained.")

    def _changed_flags(self, letter: str) -> str:
        cures = []
        for name in _SHAPING[letter]:
            now = str(getattr(self._opt, name, None))
            if (then := self._recorded.get(name, now)) != now:
                cures.append(
                    {"True": f"pass --{name}", "False": f"leave out --{name}"}.get(
                        then, f"pass --{name} {then}"
                    )
                )
        if cures:
            return f"To match the run that saved it, {' and '.join(cures)}."
        return (
            f"Use the flags of the run that saved it: {', '.join(f'--{name}' for name in _SHAPING[letter])}."
        )

    def save_models(self, original: Original, opt: Namespace, epoch: int, *args: Any, **named: Any) -> None:
        """Stands for `save_models`, which skips the last epoch unless --save_epoch_freq divides its number."""
        with Patch(
            opt, "save_epoch_freq", 1 if epoch == opt.niter + opt.niter_decay else opt.save_epoch_freq
        ):
            self._checkpoint.save(original, opt, epoch, *args, **named)

    def _save_network(self, original: Original, *args: Any) -> None:
        """The run's first save also brings its opt.txt, and moves an earlier run's files aside."""

        def save() -> None:
            if self._in_the_way:
                aside = next(
                    p for n in itertools.count(1) if not (p := self.folder / f"earlier_{n}").exists()
                )
                names = [path.name for path in self._in_the_way]
                self._checkpoint.set_aside([*names, "iter.txt", "opt.txt"], aside.name)
                tell(f"this save moves the earlier run's weights to {aside}.")
                self._in_the_way = []
            if self._new_record is not None:
                self._checkpoint.write("opt.txt", self._new_record.getvalue())
                self._new_record = None
            original(*args)

        self._checkpoint.save(save)


class _Text(io.StringIO):
    """A file in memory, which can still be read after its writer has closed it."""

    def close(self) -> None:
        pass


def _shapes(state: dict[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    # Files from before torch 0.4.1, such as the published ones, have no counts of batches.
    return {
        name: tuple(each.shape) for name, each in state.items() if not name.endswith("num_batches_tracked")
    }
