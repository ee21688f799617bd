"""Runs a script of someone's unedited checkout in this process, under patches that are undone afterwards.

A wrapper is `cli.run(main)`, where `main` does:

    options, checkout, arguments = parse_command(parser, PROJECT)
    with inside(checkout) as patches:
        restore_old_names(patches)
        provide_torchvision(patches)
        ...
        run_script(checkout / "train.py", arguments)
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import multiprocessing
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from PIL import Image
from torch.utils.data import DataLoader

from examples.common import images
from safetrain._wrap.shared.terminal import InputError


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


def parse_command(
    parser: argparse.ArgumentParser, project: Project, argv: Sequence[str] | None = None
) -> tuple[argparse.Namespace, Path, list[str]]:
    """Split `CHECKOUT [its own arguments]` into the wrapper's options, the checkout and the rest.

    `parser` holds the wrapper's options, which may stand anywhere. `--help` shows them before CHECKOUT,
    and belongs to the checkout after it.
    """
    words = list(sys.argv[1:] if argv is None else argv)
    # An abbreviation of ours might be one of the checkout's flags in full.
    parser.allow_abbrev = False
    parser.add_argument("checkout", metavar="CHECKOUT", help=f"a checkout of {project.name}")
    parser.usage = "%(prog)s CHECKOUT [its own arguments] [options]"
    helps = [word for word in words if word in ("-h", "--help")]
    if helps and all(word.startswith("-") for word in words[: words.index(helps[0])]):
        parser.print_help()
        parser.exit()
    options, rest = parser.parse_known_args([word for word in words if word not in helps])
    return options, project.find(options.checkout), rest + helps


class Patches(contextlib.ExitStack):
    """A `with` block whose changes to other people's objects are undone at its end, last first."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Replace or add an attribute."""
        self.enter_context(mock.patch.object(owner, name, value, create=True))

    def add(self, owner: object, name: str, value: object) -> None:
        """Add an attribute, unless `owner` has its own."""
        # Not hasattr: NumPy and SciPy answer a question about a removed name with a warning.
        if name not in vars(owner):
            setattr(owner, name, value)
            self.callback(delattr, owner, name)

    def wrap(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        """Make a function or method call `replacement(original, *args, **kwargs)`."""
        original = getattr(owner, name)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        self.set(owner, name, wrapped)

    def module(self, name: str, **members: object) -> ModuleType:
        """Make `import name` give a module of `members`. Its parent package must be importable."""
        made = ModuleType(name)
        vars(made).update(members, __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            self._set_item(vars(importlib.import_module(parent)), child, made)
        self._set_item(sys.modules, name, made)
        return made

    def placeholder(self, name: str, package: str) -> bool:
        """If `name` doesn't import, let it import and fail only when used. Returns whether it did so."""
        if importable(name):
            return False
        parent = name.rpartition(".")[0]
        if parent:
            self.placeholder(parent, package)

        def missing(attribute: str) -> object:
            if attribute.startswith("__"):
                raise AttributeError(attribute)
            raise InputError(f"The checkout uses {name}.{attribute}. Type: pip install {package}")

        self.module(name, __getattr__=missing, __all__=[])
        return True

    def _set_item(self, table: dict[str, Any], key: str, value: object) -> None:
        if key in table:
            self.callback(table.__setitem__, key, table[key])
        else:
            self.callback(table.pop, key, None)
        table[key] = value


def importable(name: str) -> bool:
    """Whether `name` imports. A torchvision built for another torch fails with errors of many kinds."""
    try:
        importlib.import_module(name)
    except Exception:
        return False
    return True


@contextlib.contextmanager
def inside(checkout: Path) -> Iterator[Patches]:
    """As if Python had been started in `checkout`: its modules import, and relative paths start there.

    Nothing is written into it, and its modules are forgotten afterwards.
    """
    names = {path.stem for path in checkout.glob("*.py")} | {p.parent.name for p in checkout.glob("*/*.py")}

    def take_modules() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}

    with Patches() as patches:
        # Names such as `data`, `models` and `test` may be taken already.
        patches.callback(sys.modules.update, take_modules())
        patches.callback(take_modules)
        patches.enter_context(contextlib.chdir(checkout))
        patches.set(sys, "path", [str(checkout), *sys.path])
        patches.set(sys, "dont_write_bytecode", True)
        patches.wrap(DataLoader, "__init__", _loader_with_patched_workers)
        patches.wrap(Image, "open", _open_and_decode)
        importlib.invalidate_caches()
        yield patches


def _open_and_decode(original: Callable[..., Image.Image], fp: Any, *args: Any, **kwargs: Any) -> Image.Image:
    # Pillow decodes at first use, where its errors no longer name the file.
    if not isinstance(fp, str | Path):
        return original(fp, *args, **kwargs)
    with images.reading(fp), contextlib.ExitStack() as on_failure:
        image = on_failure.enter_context(original(fp, *args, **kwargs))
        image.load()
        on_failure.pop_all()
    return image


def _loader_with_patched_workers(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    # Only a forked worker inherits the patches. Forking is unsafe on macOS and absent on Windows.
    if kwargs.get("num_workers"):
        if sys.platform == "linux":
            kwargs["multiprocessing_context"] = multiprocessing.get_context("fork")
        else:
            kwargs["num_workers"] = 0
    original(*args, **kwargs)


def run_script(script: Path, arguments: Sequence[str]) -> None:
    """Run `script` as `python script arguments...` would. Call it within `inside`."""
    if not script.is_file():
        raise InputError(f"The checkout {script.parent} has no {script.name}.")
    with mock.patch.object(sys, "argv", [str(script), *arguments]):
        runpy.run_path(str(script), run_name="__main__")
