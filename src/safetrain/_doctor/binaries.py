"""Reads which GPU code a compiled file holds, without loading it, and knows which GPUs can run that code.

A GPU's generation is its compute capability, here a number: 86 stands for 8.6. Code comes in two kinds. Machine
code (`sm_86`) runs on one major version. PTX (`compute_86`) is compiled by the driver, so it runs on later ones too.

nvcc puts one *fat binary* for each source file in a section of the library. A fat binary is a 16-byte
header and a run of entries, each with a header of its own that gives its kind and architecture. Those
headers are never compressed. The layout isn't documented: the tests hold it against `cuobjdump`.
"""

from __future__ import annotations

import mmap
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetrain._errors import UsageError

_ELF, _PE, _FATBIN = b"\x7fELF", b"MZ", b"\x50\xed\x55\xba"
_LINKED, _RELOCATABLE = (b".nv_fatbin", b".nv_fatb"), (b"__nv_relfatbin", b"__nv_rel")  # PE keeps 8 letters
_PTX, _MACHINE_CODE = 1, 2  # The kinds of entry in a fat binary.
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}  # Bits of an entry's flags, for code such as sm_90a and sm_100f.
_EM_CUDA = 190  # ELF's machine number for a file that holds only GPU code.
_NOBITS = 8  # ELF's type for a section that takes no room in the file, such as .bss.
_NO_KERNELS = 2048  # Machine code with no functions takes 1.4 to 1.7 KB; with one, 2.5 KB and up.
_TORCH_LIBRARIES = (b"libc10", b"libtorch", b"c10.dll", b"torch_cpu.dll")
_FOREIGN = {
    b"PK": "a zip archive or a wheel; unpack it, and give the folder",
    b"!<arch>": "a static library; give its .o files, or what it is linked into",
    b"\xcf\xfa\xed\xfe": "a macOS library, which can't hold CUDA code",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}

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


def code_to_load(codes: Iterable[Code], capability: int) -> Code | None:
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


class Unreadable(Exception):
    """A file can't be read. The message is shown after its name, as in "ext.so: is empty"."""


@dataclass(frozen=True)
class Binary:
    """`units` has the GPU code of each source file that holds kernels. The driver loads each on its own."""

    units: tuple[frozenset[Code], ...]
    uses_torch: bool


@dataclass(frozen=True)
class _Span:
    """A range of the file's bytes. Reading past its end raises `Unreadable`, since the file may be damaged."""

    data: mmap.mmap
    start: int
    size: int

    def part(self, offset: int, size: int) -> _Span:
        if offset + size > self.size:
            raise Unreadable("is cut short or damaged; copy or build it again")
        return _Span(self.data, self.start + offset, size)

    def unpack(self, layout: str, offset: int = 0) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self.data, self.part(offset, struct.calcsize(layout)).start)

    def peek(self, offset: int, size: int) -> bytes:
        return self.data[self.start + offset : self.start + min(offset + size, self.size)]


def read_binary(path: Path) -> Binary:
    """Read a shared library, object file, Windows DLL or bare fat binary, of any size."""
    try:
        if not path.is_file():
            raise Unreadable("isn't a file" if path.exists() else "doesn't exist")
        if path.stat().st_size == 0:
            raise Unreadable("is empty; copy or build it again")
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            units = tuple(unit for span in _gpu_sections(_Span(data, 0, len(data))) for unit in _units(span))
            return Binary(units, bool(units) and any(data.find(name) >= 0 for name in _TORCH_LIBRARIES))
    except OSError as error:
        raise Unreadable(f"can't be read: {error.strerror}") from error


def _gpu_sections(file: _Span) -> list[_Span]:
    head = file.peek(0, 32)
    if head.startswith(_FATBIN):
        return [file]
    if head.startswith(_ELF):
        if file.unpack("<H", 18)[0] == _EM_CUDA:
            raise Unreadable("is a bare cubin; give the extension that holds it")
        sections = list(_elf_sections(file))
    elif head.startswith(_PE):
        sections = list(_pe_sections(file))
    else:
        kinds = (kind for start, kind in _FOREIGN.items() if head.startswith(start))
        raise Unreadable("is " + next(kinds, "not a compiled extension (.so, .pyd, .dll, .o or .fatbin)"))
    # After separate compilation both are there, and the driver loads only the linked code.
    linked = [span for name, span in sections if name in _LINKED]
    return linked or [span for name, span in sections if name in _RELOCATABLE]


def _elf_sections(file: _Span) -> Iterator[tuple[bytes, _Span]]:
    if file.unpack("2B", 4) != (2, 1):
        raise Unreadable("isn't built for a 64-bit little-endian machine")
    table, stride, count, names_at = file.unpack("<Q10x3H", 40)
    if table == 0 or stride < 64:
        raise Unreadable("has no table of sections, so its GPU code can't be found")

    def header(index: int) -> tuple[Any, ...]:  # name, type, offset, size, link
        return file.unpack("<II16xQQI", table + index * stride)

    # With very many sections, as C++ templates make, the true numbers stand in the first header.
    count = count or header(0)[3]
    file.part(table, count * stride)
    names = file.part(*header(header(0)[4] if names_at == 0xFFFF else names_at)[2:4])
    for index in range(1, count):
        name, kind, offset, size, _ = header(index)
        if kind != _NOBITS:
            yield names.peek(name, 32).partition(b"\0")[0], file.part(offset, size)


def _pe_sections(file: _Span) -> Iterator[tuple[bytes, _Span]]:
    (start,) = file.unpack("<I", 60)
    signature, count, optional = file.unpack("<4s2xH12xH", start)
    if signature != b"PE\0\0":
        raise Unreadable("isn't a Windows library, though it starts like one")
    for index in range(count):
        name, size, offset = file.unpack("<8s8xII", start + 24 + optional + 40 * index)
        yield name.rstrip(b"\0"), file.part(offset, size)


def _units(section: _Span) -> Iterator[frozenset[Code]]:
    offset = 0
    while offset < section.size:
        word = section.peek(offset, 8)
        if not word.strip(b"\0"):  # The linker pads between fat binaries.
            offset += 8
            continue
        magic, header, size = section.unpack("<4s2xHQ", offset)
        if magic != _FATBIN or header < 16:
            raise Unreadable("has GPU code that is damaged, or in a format that safetrain doesn't know")
        entries = list(_entries(section.part(offset + header, size)))
        # nvcc adds a unit with no kernels when it links, for its default architecture. Nothing runs from it.
        if not all(empty for _, empty in entries):
            yield frozenset(code for code, _ in entries)
        offset += header + size + -size % 8


def _entries(fatbin: _Span) -> Iterator[tuple[Code, bool]]:
    """Each piece of code, and whether it is known to hold no kernel."""
    offset = 0
    while offset < fatbin.size:
        kind, header, size, architecture, flags, unpacked = fatbin.unpack("<H2xIQ12xI8xQ8xQ", offset)
        if header < 64 or not 10 <= architecture < 1000:
            raise Unreadable("has GPU code that is damaged, or in a format that safetrain doesn't know")
        body = fatbin.part(offset + header, size)
        if kind in (_PTX, _MACHINE_CODE):
            suffix = next((letter for bit, letter in _SUFFIXES.items() if flags & bit), "")
            yield Code(kind == _PTX, architecture, suffix), kind != _PTX and _lacks_kernels(body, unpacked)
        offset += header + size


def _lacks_kernels(cubin: _Span, unpacked_size: int) -> bool:
    if cubin.peek(0, 4) != _ELF:  # It is compressed, so its size is all there is to go by.
        return 0 < unpacked_size < _NO_KERNELS
    try:
        return not any(name.startswith(b".text.") for name, _ in _elf_sections(cubin))
    except Unreadable:
        return False
