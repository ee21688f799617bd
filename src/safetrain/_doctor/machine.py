"""Asks the machine for facts: its GPUs, its driver, and the compiled libraries that are installed."""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import torch

from safetrain._doctor.binaries import parse_capabilities
from safetrain._errors import UsageError

_LIBRARY = re.compile(r"\.(?:so(?:\.\d+)*|pyd|dll)$", re.IGNORECASE)
# Folders that aren't searched. torch reports its own architectures, NVIDIA's libraries and Triton come with it,
# and `build` holds leftovers that nothing loads.
_NOT_EXTENSIONS = frozenset({"torch", "nvidia", "triton", "build", "node_modules", "site-packages"})
_NO_DEVICES = 6  # nvidia-smi's exit status for "No devices were found"
_NO_GPU = ("", "NoDevFiles")  # The second is Slurm's, in a job that asked for no GPU.
_COPY_ELEMENTS = (256, 1 << 22)  # Small and large copies take different routes.


def visible_gpus() -> list[tuple[str, int]]:
    """The name and capability of each NVIDIA GPU that torch can use."""
    if torch.version.cuda is None or not torch.cuda.is_available():
        return []
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [(card.name, card.major * 10 + card.minor) for card in cards]


class DriverError(Exception):
    """nvidia-smi is installed, and fails."""


def driver_gpus() -> list[tuple[str, int | None]]:
    """The GPUs that the driver lists, which torch may not see. An old driver doesn't tell their capability."""
    try:
        rows = [line.rpartition(",") for line in _ask_driver("name,compute_cap")]
        return [(name, parse_capabilities(capability)[0]) for name, _, capability in rows]
    except (DriverError, UsageError):
        return [(name, None) for name in _ask_driver("name")]


def _ask_driver(fields: str) -> list[str]:
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        done = subprocess.run(
            query, capture_output=True, text=True, errors="replace", timeout=20, check=False
        )
    except FileNotFoundError:
        return []
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DriverError(str(error)) from error
    if done.returncode in (0, _NO_DEVICES):
        return [] if done.returncode else [line for line in done.stdout.splitlines() if line.strip()]
    said = (done.stdout + done.stderr).strip().partition("\n")[0]
    raise DriverError(said or f"exit status {done.returncode}")


def gpus_asked_for() -> list[str] | None:
    """The entries of CUDA_VISIBLE_DEVICES, or None if it isn't set. CUDA reads them up to the first "-1"."""
    if (value := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    entries = (entry.strip() for entry in value.split(","))
    return list(takewhile(lambda entry: entry not in _NO_GPU and not entry.startswith("-"), entries))


def kernel_fault(device: torch.device) -> str | None:
    """Why a GPU that torch lists can't run a kernel, as when another job has it to itself."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


def libraries_under(folder: Path, skip: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Every shared library in a folder's tree. Hidden files, such as macOS's `._ext.so`, are skipped."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name not in skip and not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files) if _LIBRARY.search(name) and name[0] != ".")


def installed_libraries() -> list[Path]:
    """Shared libraries on Python's path, in editable installs, and in the cache of `cpp_extension.load`."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch_extensions")
    roots = [*map(Path, sys.path), *_editable_roots(), Path(os.environ.get("TORCH_EXTENSIONS_DIR") or cache)]
    # `python -m` puts the working folder first on the path, and it may be a whole disk of data.
    skipped = {Path(os.__file__).parent, Path(), *map(Path, sys.path[:1])}
    folders = dict.fromkeys(root for root in roots if root not in skipped)
    found = (path.resolve() for root in folders for path in libraries_under(root, _NOT_EXTENSIONS))
    return list(dict.fromkeys(found))


def _editable_roots() -> Iterator[Path]:
    for distribution in importlib.metadata.distributions():
        with suppress(ValueError, KeyError, TypeError):
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
            if origin["dir_info"]["editable"]:
                yield Path(url2pathname(urlparse(origin["url"]).path))


def copy_fault(source: torch.device, target: torch.device) -> str | None:
    """What goes wrong when data is copied from one device to the other, if anything."""
    generator = torch.Generator().manual_seed(0)
    try:
        for elements in _COPY_ELEMENTS:
            sent = torch.randint(1, 2**31 - 1, (elements,), dtype=torch.int32, generator=generator)
            # A copy that silently does nothing must not find the right numbers already there.
            arrived = (-sent).to(target).copy_(sent.to(source))
            wrong = int((arrived.cpu() != sent).sum())
            if wrong:
                return f"{wrong} of {elements} values arrived changed"
    except RuntimeError as error:
        return f"the copy failed: {str(error).partition(chr(10))[0]}"
    return None
