"""Starts a wrapper, once the packages that it needs are known to import."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from safetrain._errors import UsageError

# The `wrap` extra of pyproject.toml: the name to import, and the name to install.
PACKAGES = {
    "numpy": "numpy",
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "scipy": "scipy",
    "skimage": "scikit-image",
    "yaml": "pyyaml",
    "tqdm": "tqdm",
    "safetensors": "safetensors",
    "huggingface_hub": "huggingface_hub",
}


def wrap(project: str, arguments: Sequence[str]) -> None:
    """Run `safetrain wrap project arguments...`."""
    missing = {}
    for module, package in PACKAGES.items():
        try:
            import_module(module)
        except ImportError as error:
            missing[package] = error
    if missing:
        first = str(next(iter(missing.values()))).partition("\n")[0]
        raise UsageError(f'needs {", ".join(missing)} ({first}). Type: pip install "safetrain[wrap]"')

    from safetrain._wrap.shared.terminal import run

    wrapper = import_module(f"safetrain._wrap.{project.replace('-', '_')}.main")
    # By default SIGTERM ends the process on the spot. With a handler, it waits for a save to be complete.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        run(lambda: wrapper.main(arguments))
    finally:
        signal.signal(signal.SIGTERM, handler)
