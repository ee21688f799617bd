"""Reads and checks edge-connect's config.yml."""

from __future__ import annotations

import difflib
import math
import re
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import yaml

from safetrain._wrap import files
from safetrain._wrap.shared.terminal import InputError

EDGE, INPAINT, EDGE_INPAINT, JOINT = 1, 2, 3, 4  # Its MODEL.
TRAINING, TESTING = 1, 2  # Its MODE.
MULTIPLE_OF = 4  # Its generators halve their input twice.
MIN_SIZE = 24  # Its discriminators then give a single score.

_CHOICES: dict[str, tuple[object, ...]] = {
    "MODEL": (EDGE, INPAINT, EDGE_INPAINT, JOINT),
    "MASK": (1, 2, 3, 4, 5, 6),
    "EDGE": (1, 2),
    "GAN_LOSS": ("nsgan", "lsgan", "hinge"),
}
# The lowest value of each number, in the type that it must have.
_NUMBERS: dict[str, float] = {
    **dict.fromkeys(["BATCH_SIZE", "SAMPLE_SIZE", "MAX_ITERS"], 1),
    **dict.fromkeys(["INPUT_SIZE", "SEED", *(f"{x}_INTERVAL" for x in ("SAVE", "SAMPLE", "EVAL", "LOG"))], 0),
    **dict.fromkeys(["LR", "D2G_LR", "BETA1", "BETA2", "EDGE_THRESHOLD"], 0.0),
    **dict.fromkeys([f"{x}_LOSS_WEIGHT" for x in ("L1", "FM", "STYLE", "CONTENT", "INPAINT_ADV")], 0.0),
    "SIGMA": -1.0,
}
_LISTS = [f"{part}{kind}_FLIST" for part in ("TRAIN", "VAL", "TEST") for kind in ("", "_EDGE", "_MASK")]
_KNOWN = [*_CHOICES, *_NUMBERS, *_LISTS, "MODE", "NMS", "GPU", "DEBUG", "VERBOSE", "GAN_POOL_SIZE", "RESULTS"]


def read(original: Callable[[Any, str], None], config: Any, path: str) -> None:
    """Stands for `Config.__init__`, which takes a misspelled name for one that isn't set."""
    file = Path(path).absolute()
    text = files.read_text(file, errors="replace")  # A comment may be in an old code page.
    try:
        given = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"Can't read {file}: {error}") from error
    if not isinstance(given, dict):
        raise InputError(f"{file} must hold lines such as `BATCH_SIZE: 8`, with a space after the colon.")
    # It reads its file in the system's encoding, so it is given a copy in plain ASCII.
    with tempfile.TemporaryDirectory() as folder:
        (copy := Path(folder, file.name)).write_text(yaml.safe_dump(given, sort_keys=False), encoding="ascii")
        original(config, str(copy))
    config.PATH = type(config.PATH)(file.parent)  # It took the copy's folder for the run's.
    _refuse_misspelled(given, file)
    _check(config)


def _refuse_misspelled(given: Collection[object], file: Path) -> None:
    """A name that the checkout's code never mentions does nothing, and the setting that was meant keeps its default.

    The checkout is the working folder. A fork's own settings are in its code.
    """
    code = b"".join(path.read_bytes() for pattern in ("*.py", "src/*.py") for path in Path().glob(pattern))
    mentioned = set(re.findall(rb"\w+", code))
    for name in map(str, given):
        meant = difflib.get_close_matches(name.upper(), _KNOWN, 1, cutoff=0.9)
        if meant and meant[0] not in given and not (name.isupper() and name.encode() in mentioned):
            raise InputError(
                f"{name} in {file} is not a setting of edge-connect. Write {meant[0]}, or remove it."
            )


def where(config: Any) -> str:
    return f"in {Path(config.PATH, 'config.yml').absolute()}"


def _check(config: Any) -> None:
    """Refuse values that can't work, and give the others the types that today's torch asks for."""
    for name, choices in _CHOICES.items():
        if (value := getattr(config, name)) not in choices:
            raise InputError(
                f"{name} {where(config)} must be one of {', '.join(map(str, choices))}, not {value!r}."
            )
    for name, lowest in _NUMBERS.items():
        value = getattr(config, name)
        try:
            number = float(value)  # YAML reads 1e-4 as text.
        except (TypeError, ValueError):
            number = math.nan
        if not lowest <= number < math.inf or type(lowest)(number) != number:
            kind = "a whole number" if isinstance(lowest, int) else "a number"
            raise InputError(f"{name} {where(config)} must be {kind} from {lowest:g} up, not {value!r}.")
        setattr(config, name, type(lowest)(number))
    if config.INPUT_SIZE and (config.INPUT_SIZE % MULTIPLE_OF or config.INPUT_SIZE < MIN_SIZE):
        raise InputError(
            f"INPUT_SIZE {where(config)} must be a multiple of {MULTIPLE_OF}, and at least {MIN_SIZE}."
        )
    if max(config.BETA1, config.BETA2) >= 1:
        raise InputError(f"BETA1 and BETA2 {where(config)} must be less than 1.")
    if not isinstance(config.GPU, list):
        raise InputError(f"GPU {where(config)} must be a list, as in `GPU: [0]`, not {config.GPU!r}.")
