"""CUDA's rules for which code runs on which GPU. A capability is a number: 86 stands for 8.6."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from safetrain._errors import UsageError

# Machine code isn't promised to move between Jetson chips, or between one of them and a desktop GPU.
_TEGRA = frozenset({32, 53, 62, 72, 87, 101, 110})
_RENAMED = {101: 110}  # CUDA 13 gave one chip a new number.
# The first CUDA toolkit that compiles for each of the newer GPUs.
_FIRST_TOOLKIT = {
    80: (11, 0),
    86: (11, 1),
    89: (11, 8),
    90: (11, 8),
    100: (12, 8),
    103: (12, 9),
    110: (13, 0),
    120: (12, 8),
    121: (12, 9),
}


@dataclass(frozen=True, order=True)
class Code:
    """Machine code, or PTX, for one architecture. Suffix `a` binds it to that GPU, and `f` to its family."""

    ptx: bool
    architecture: int
    suffix: str = ""

    @classmethod
    def named(cls, name: str) -> Code | None:
        match = re.fullmatch(r"(sm|compute)_(\d+)([af]?)", name)
        return cls(match[1] == "compute", int(match[2]), match[3]) if match else None

    def __str__(self) -> str:
        return f"{'compute' if self.ptx else 'sm'}_{self.architecture}{self.suffix}"

    def runs_on(self, capability: int) -> bool:
        built, gpu = (_RENAMED.get(number, number) for number in (self.architecture, capability))
        if self.ptx and not self.suffix:
            return built <= gpu or self.architecture <= capability
        if self.suffix == "a" or built in _TEGRA or gpu in _TEGRA:
            return built == gpu
        return built // 10 == gpu // 10 and built <= gpu


def best(codes: Iterable[Code], capability: int) -> Code | None:
    """What the driver would load: the newest machine code that runs, or else the newest PTX."""
    usable = [code for code in codes if code.runs_on(capability)]
    return max(usable, key=lambda code: (not code.ptx, code.architecture, code.suffix), default=None)


def parse_capabilities(text: str) -> list[int]:
    """Reads `8.6`, `86`, `sm_86`, and lists like `7.5;8.6`."""
    numbers = []
    for word in re.split(r"[;,\s]+", text.strip()):
        match = re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)[af]?(?:\+ptx)?", word.lower())
        if match is None or int(match[1]) < 2:
            raise UsageError(
                f"--capability takes a compute capability such as 8.6, not {text!r}. To see a GPU's, run "
                "`nvidia-smi --query-gpu=compute_cap --format=csv`."
            )
        numbers.append(int(match[1]) * 10 + int(match[2]))
    return numbers


def dotted(capability: int) -> str:
    return f"{capability // 10}.{capability % 10}"


def arch_list(capabilities: Iterable[int], toolkit: str | None) -> str:
    """The `TORCH_CUDA_ARCH_LIST` for these GPUs. One that is newer than the toolkit is served through PTX."""
    version = tuple(map(int, toolkit.split(".")[:2])) if toolkit else (99, 0)
    known = [75, *(number for number, first in _FIRST_TOOLKIT.items() if first <= version)]

    def buildable(capability: int) -> int:
        too_new = _FIRST_TOOLKIT.get(capability, version) > version
        return max(number for number in known if number <= capability) if too_new else capability

    return ";".join(map(dotted, sorted(set(map(buildable, capabilities))))) + "+PTX"
