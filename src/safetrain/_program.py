"""Runs a script or a module as Python would. Nothing here imports torch."""

from __future__ import annotations

import builtins
import importlib.util
import os
import runpy
import sys
import traceback
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import IO, Any

from safetrain._errors import UsageError

_USAGE = "Write `safetrain {0} train.py ARGS` or `safetrain {0} -m package.train ARGS`."


@dataclass(frozen=True)
class Program:
    target: str
    arguments: Sequence[str]
    is_module: bool = False
    then: Callable[[], None] | None = None
    """Follows the last line, while `sys.argv`, the path and `__main__` are still the script's."""

    @classmethod
    def script(cls, words: Sequence[str], command: str = "check") -> Program:
        usage = _USAGE.format(command)
        words = words[1:] if words and words[0] == "--" else words
        if not words:
            raise UsageError(f"there is no script to run. {usage}")
        path = Path(words[0])
        if path.name.lower().startswith(("python", "torchrun")) and path.suffix != ".py":
            raise UsageError(f"leave out {path.name!r}: {command} runs the script itself. {usage}")
        if path.suffix.lower() in (".ipynb", ".sh", ".bat"):
            raise UsageError(f"{path} isn't a Python script. {usage}")
        if not (path / "__main__.py" if path.is_dir() else path).is_file():
            raise UsageError(f"there is no script {path}. {usage}")
        return cls(words[0], words[1:])

    @classmethod
    def module(cls, words: Sequence[str], command: str = "check") -> Program:
        usage = _USAGE.format(command)
        if not words:
            raise UsageError(f"-m needs a module's name. {usage}")
        return cls(words[0], words[1:], is_module=True)

    def run(self) -> None:
        saved = sys.argv, list(sys.path), sys.modules["__main__"]
        sys.argv = [self.target, *self.arguments]
        if not sys.flags.safe_path:
            del sys.path[:1]  # What Python put there for safetrain itself.
        try:
            if self.is_module:
                sys.path.insert(0, os.getcwd())
                runpy.run_module(self.target, run_name="__main__", alter_sys=True)
            elif os.path.isdir(self.target) or zipfile.is_zipfile(self.target):
                runpy.run_path(self.target, run_name="__main__")
            else:
                self._run_file()
            if self.then is not None:
                self.then()
        finally:
            sys.argv, sys.path[:], sys.modules["__main__"] = saved

    def _run_file(self) -> None:
        # runpy would make either `__file__` relative or `sys.argv[0]` absolute. Python does neither.
        path = os.path.abspath(self.target)
        sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
        main = sys.modules["__main__"] = ModuleType("__main__")
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


class _AfterImport(MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self._action()

            loader.exec_module = exec_module
        return spec


@contextmanager
def after_import(name: str, action: Callable[[], None]) -> Iterator[None]:
    """Call `action` once the script has imported a module, so that what it sets up before that still counts."""
    finder = _AfterImport(name, action)
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)


@contextmanager
def report_stream(*, alone: bool) -> Iterator[IO[str]]:
    """The real standard output, whatever the script does to `sys.stdout`.

    With `alone`, all else that the process and its children print there goes to standard error, for good:
    the script's exit handlers run after the report.
    """
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding=sys.stdout.encoding) as stream:
        if alone:
            os.dup2(2, 1)
        yield stream


def print_traceback(error: BaseException) -> None:
    """As Python would print it, without the frames that the watching adds."""
    added = (
        ("_torch", "watching.py"),
        ("safetrain", "_guards", "calls.py"),
        ("safetrain", "_threads.py"),
        ("safetrain", "_memory", "retry.py"),
        ("safetrain", "_memory", "script.py"),
    )
    ours = (
        os.path.join(os.path.dirname(__file__), "_check"),
        __file__,
        *(os.path.join(*parts) for parts in added),
        "<frozen runpy>",
    )
    relays = ("handle_torch_function", "__torch_function__")
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        kept = [
            f for f in link.stack if f.name not in relays and not any(part in f.filename for part in ours)
        ]
        # A failure of the watching itself must not pass for the script's.
        own = [f for f in link.stack[-1:] if ours[0] in f.filename]
        link.stack[:] = kept + own
        link = link.__cause__ or link.__context__
    print("".join(summary.format()), end="", file=sys.__stderr__)
