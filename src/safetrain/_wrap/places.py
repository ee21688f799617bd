"""Decides where a relative path starts: in the user's folder, or in the checkout, where the script runs."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from safetrain._patch import Patch
from safetrain._wrap.shared.terminal import InputError, warn


class Places:
    """A path is looked for in the user's folder, and then in the checkout. A new one goes in the user's folder."""

    def __init__(self, checkout: Path) -> None:
        self.here, self.checkout = Path.cwd(), checkout

    def find(self, path: str, *others: Path) -> Path | None:
        """The absolute path, if it exists in one of the two folders or in `others`."""
        if Path(path) == Path():  # Every folder has a ".", and the user can only mean their own.
            return self.here
        tried = (folder / os.path.expanduser(path) for folder in (self.here, self.checkout, *others))
        found = [place for place in tried if os.path.exists(place)]
        if other := next((place for place in found[1:] if not place.samefile(found[0])), None):
            warn(f"{path} could mean {found[0]} or {other}. Using the first.")
        return found[0] if found else None

    def not_found(self, path: str) -> str:
        """The words for a path that `find` didn't find."""
        if os.path.isabs(os.path.expanduser(path)) or self.here == self.checkout:
            return f"{path} does not exist"
        return f"{path} is neither in {self.here} nor in {self.checkout}"

    def on_arguments(
        self,
        patches: ExitStack,
        check: Callable[[argparse.Namespace], None],
        *,
        inputs: Sequence[str],
        folders: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        """When the script has parsed its arguments, make the paths that were typed absolute, and call `check`.

        The three lists hold argparse's names: `inputs` must exist, `folders` are read or else made, and `outputs`
        are only written.
        """

        def parse(original: Callable[..., argparse.Namespace], parser: Any, *args: Any, **named: Any) -> Any:
            if args or named:  # Some library's own parser, which doesn't read the command line.
                return original(parser, *args, **named)
            options = original(parser)
            # argparse gives no default to a name that the namespace already has.
            blank = argparse.Namespace(**dict.fromkeys([*inputs, *folders, *outputs]))
            given = vars(original(parser, None, blank))
            typed: dict[str, str] = {
                name: given[name] for name in (*inputs, *folders, *outputs) if given[name]
            }
            found = {name: self.find(path) for name, path in typed.items() if name not in outputs}
            for name, path in typed.items():
                if name in inputs and found[name] is None:
                    raise InputError(f"--{name} {self.not_found(path)}.")
                setattr(options, name, str(found.get(name) or self.here / os.path.expanduser(path)))
            check(options)
            return options

        patches.enter_context(Patch.around(argparse.ArgumentParser, "parse_args", parse))


def require_writable(folder: Path, flag: str) -> None:
    """Refuse a folder that can't be made or written to, and make nothing."""
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        reason = "is read-only" if nearest.is_dir() else "is not a folder"
        raise InputError(f"Can't write to {folder}: {nearest} {reason}. Choose another {flag}.")
