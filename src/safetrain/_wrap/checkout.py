"""Runs a script of someone's unedited checkout in this process, under patches that are undone afterwards."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import multiprocessing
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from safetrain._patch import Patch
from safetrain._wrap.shared import images, memory, vgg
from safetrain._wrap.shared.terminal import InputError, at_least


@dataclass(frozen=True)
class Project:
    """How to know a checkout: `landmarks` maps each file that it must have to a name that the file holds."""

    name: str
    landmarks: Mapping[str, str]

    def find(self, folder: str | Path) -> Path:
        """The absolute path of `folder`, or an error that says why it isn't a checkout of this project."""
        root = Path(folder).expanduser().resolve()
        problem = self._problem(root)
        if problem is None:
            return root
        nearby = [*root.parents[:2], *(sorted(root.glob("*/")) if root.is_dir() else [])]
        found = next((place for place in nearby if self._problem(place) is None), None)
        remedy = f"Did you mean {found}?" if found else "Give the folder that holds its train.py."
        raise InputError(f"{folder} is not a checkout of {self.name}: {problem}. {remedy}")

    def _problem(self, root: Path) -> str | None:
        try:
            if not root.is_dir():
                return "it is a file" if root.exists() else "there is no such folder"
            for name, mark in self.landmarks.items():
                if not (root / name).is_file():
                    return f"it has no {name}"
                if mark.encode() not in (root / name).read_bytes():
                    return f"its {name} has no `{mark}`"
        except OSError as error:
            return f"it can't be read ({error.strerror})"
        return None


def parser_for(command: str, project: Project) -> argparse.ArgumentParser:
    """The flags that both wrappers take."""
    parser = argparse.ArgumentParser(
        prog=f"safetrain wrap {command}",
        usage="%(prog)s PATH [its own arguments] [options]",
        description=f"Train an unedited checkout of {project.name}. Put --help after PATH to see its own flags.",
        allow_abbrev=False,  # An abbreviation of ours might be one of the checkout's flags in full.
    )
    add = parser.add_argument
    add("checkout", metavar="PATH", help="the folder that holds its train.py")
    add("--test", action="store_true", help="run its test.py instead of its train.py")
    add("--vgg", metavar="WEIGHTS", help=f"VGG-19 in place of torchvision's: a file, or {vgg.HUB_NAME}")
    memory.add_memory_flags(parser)
    add(
        "--min-batch",
        type=at_least(1),
        metavar="SAMPLES",
        help="allow a batch to be split into pieces this small",
    )
    return parser


def parse_command(
    parser: argparse.ArgumentParser, project: Project, words: Sequence[str]
) -> tuple[argparse.Namespace, Path, list[str]]:
    """Split `PATH [its own arguments]` into the wrapper's options, the checkout and the rest.

    The wrapper's options may stand anywhere. `--help` shows them before PATH, and belongs to the checkout after it.
    """
    helps = [word for word in words if word in ("-h", "--help")]
    if helps and all(word.startswith("-") for word in words[: words.index(helps[0])]):
        parser.print_help()
        parser.exit()
    options, rest = parser.parse_known_args([word for word in words if word not in helps])
    return options, project.find(options.checkout), rest + helps


@contextlib.contextmanager
def inside(checkout: Path) -> Iterator[ExitStack]:
    """As if Python had been started in `checkout`: its modules import, and relative paths start there.

    Nothing is written into it, and its modules are forgotten afterwards.
    """
    names = {path.stem for path in checkout.glob("*.py")} | {p.parent.name for p in checkout.glob("*/*.py")}

    def take_modules() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}

    with ExitStack() as patches:
        # Names such as `data`, `models` and `test` may be taken already.
        patches.callback(sys.modules.update, take_modules())
        patches.callback(take_modules)
        patches.enter_context(contextlib.chdir(checkout))
        patches.enter_context(Patch(sys, "path", [str(checkout), *sys.path]))
        patches.enter_context(Patch(sys, "dont_write_bytecode", True))
        patches.enter_context(Patch.around(DataLoader, "__init__", _patched_loader))
        patches.enter_context(Patch.around(Image, "open", _open_and_decode))
        patches.enter_context(Patch(nn.DataParallel, "parallel_apply", _replicas_in_turn))
        importlib.invalidate_caches()
        yield patches


def _replicas_in_turn(self: Any, replicas: Sequence[nn.Module], inputs: Any, kwargs: Any) -> list[Any]:
    """DataParallel gives each GPU's replica a thread, where `oom_guard` can't make room. A lone one gets no thread.

    The GPUs still work side by side, except where a forward pass waits for its own results.
    """
    return [
        nn.parallel.parallel_apply([replica], [given], [named], [device])[0]
        for replica, given, named, device in zip(replicas, inputs, kwargs, self.device_ids, strict=False)
    ]


def _open_and_decode(original: Callable[..., Image.Image], fp: Any, *args: Any, **kwargs: Any) -> Image.Image:
    # Pillow decodes at first use, where its errors no longer name the file.
    if not isinstance(fp, str | Path):
        return original(fp, *args, **kwargs)
    with images.reading(fp), ExitStack() as on_failure:
        image = on_failure.enter_context(original(fp, *args, **kwargs))
        image.load()
        on_failure.pop_all()
    return image


def _patched_loader(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    # Only a forked worker inherits the patches. Forking is unsafe on macOS and absent on Windows.
    if kwargs.get("num_workers"):
        if sys.platform == "linux":
            kwargs["multiprocessing_context"] = multiprocessing.get_context("fork")
        else:
            kwargs["num_workers"] = 0
    kwargs.setdefault("collate_fn", _collate)
    original(*args, **kwargs)


def _collate(samples: list[Any]) -> Any:
    for parts in zip(*(each.values() if isinstance(each, dict) else each for each in samples), strict=True):
        if len(shapes := sorted({tuple(part.shape) for part in parts if isinstance(part, Tensor)})) > 1:
            raise InputError(
                f"Two samples of one batch have the shapes {shapes[0]} and {shapes[1]}. Use a batch size of 1, or give "
                "all images one size and all sequences one length."
            )
    return default_collate(samples)


def run_script(script: Path, arguments: Sequence[str]) -> None:
    """Run `script` as `python script arguments...` would. Call it within `inside`."""
    if not script.is_file():
        raise InputError(f"The checkout {script.parent} has no {script.name}.")
    with Patch(sys, "argv", [str(script), *arguments]):
        runpy.run_path(str(script), run_name="__main__")
