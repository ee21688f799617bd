"""Runs the doctor's checks, and words the results.

In order: can each GPU run a kernel, does torch see every GPU that it should, do torch and each extension hold code
for these GPUs, do copies between GPUs arrive intact, and is there enough host and shared memory?
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path
from typing import Literal

import psutil
import torch

from safetrain._doctor import machine
from safetrain._doctor.binaries import (
    Code,
    Unreadable,
    arch_list,
    code_to_load,
    dotted,
    parse_capabilities,
    read_binary,
)
from safetrain._host import host_room
from safetrain._text import count, format_size, paragraph
from safetrain._torch.shortcuts import architectures

Verdict = Literal["ok", "note", "fault", "unreadable"]
_STATUS = {"ok": 0, "note": 0, "fault": 1, "unreadable": 2}
_LEAST_HOST_MEMORY = 1 << 30  # Importing a CUDA build of torch can take most of this.
# A few workers' prefetched batches of images. Docker's default is an eighth of it.
_LEAST_SHARED_MEMORY = 1 << 29


@dataclass(frozen=True)
class Result:
    """One thing that was looked at. `code` names the machine code (`sm_`) and PTX (`compute_`) in it."""

    kind: Literal["gpu", "torch", "extension", "copy", "memory"]
    subject: str
    verdict: Verdict
    message: str
    fix: str = ""
    code: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        label = {"fault": "FAULT", "unreadable": "ERROR"}.get(self.verdict, self.verdict)
        lines = [paragraph(f"{self.subject}: {self.message}", f"{label:<6} ", indent=0)]
        parts = {"Has: ": " ".join(self.code), "Fix: ": self.fix}
        return "\n".join(lines + [paragraph(text, name, indent=7) for name, text in parts.items() if text])


@dataclass(frozen=True)
class Report:
    status: int
    summary: str
    capabilities: list[str]
    arch_list: str | None
    results: list[Result]

    def __str__(self) -> str:
        return "\n".join([*map(str, self.results), "", paragraph(self.summary, indent=0)])


def examine(paths: Sequence[Path], capabilities: Sequence[str]) -> Report:
    """Judge torch and the extensions at `paths`, or the installed ones, for these GPUs or those present."""
    asked = [number for text in capabilities for number in parse_capabilities(text)]
    visible = machine.visible_gpus()
    missing, unseen = ([], []) if asked else _unseen_gpus(len(visible))
    targets = sorted(set(asked or [capability for _, capability in visible] + unseen))
    rebuild = arch_list(targets, torch.version.cuda) if targets else None
    files = list(
        _given_extensions(paths, targets, rebuild) if paths else _installed_extensions(targets, rebuild)
    )
    results = [*_gpus(visible), *missing, _torch(targets), *files, *_copies(len(visible)), *_host_memory()]

    # Whoever names files asks about those files, perhaps for another machine, so only they set the status.
    decisive = files if paths else results
    status = max(_STATUS[result.verdict] for result in decisive)
    faults = sum(result.verdict == "fault" for result in decisive)
    summary = f"{count(faults, 'fault') if faults else 'No faults'}{' in the given files' if paths else ''}."
    if status == 2:
        summary = f"Not every file could be read.{f' {summary}' if faults else ''}"
    elif not targets and not faults:
        summary = "There is no GPU to compare with. Name one, as in `safetrain doctor --capability 8.6`."
        status = 2 if paths else status
    return Report(status, summary, [dotted(target) for target in targets], rebuild, results)


def _gpus(visible: list[tuple[str, int]]) -> Iterator[Result]:
    for index, (name, capability) in enumerate(visible):
        device, card = torch.device("cuda", index), f"{name}, capability {dotted(capability)}"
        if (fault := machine.kernel_fault(device)) is None:
            yield Result("gpu", str(device), "ok", card)
        else:
            fix = "If `nvidia-smi` shows another job on it, choose a free GPU. If not, install a torch that suits it."
            yield Result("gpu", str(device), "fault", f"{card}, can't run a kernel: {fault}", fix)


def _unseen_gpus(seen: int) -> tuple[list[Result], list[int]]:
    """What is wrong if torch sees fewer GPUs than it should, and the capabilities of those that it misses."""
    wanted = machine.gpus_asked_for()
    if torch.version.hip is not None or (seen and len(wanted or ()) <= seen):
        return [], []
    if wanted == []:
        return [Result("gpu", "CUDA_VISIBLE_DEVICES", "note", "hides every GPU from this process")], []
    try:
        cards = [] if seen else machine.driver_gpus()
    except machine.DriverError as error:
        fix = (
            "After an update of the driver, reboot. If that doesn't help, install the driver again. On a cluster's "
            "login node, run doctor inside a job that has a GPU."
        )
        return [Result("gpu", "the NVIDIA driver", "fault", f"nvidia-smi fails: {error}", fix)], []
    if wanted and (not cards or (wanted[0].isdecimal() and int(wanted[0]) >= len(cards))):
        message = (
            f"names {count(len(wanted), 'GPU')} ({','.join(wanted)}), but torch can use {seen or 'none'}"
        )
        fix = (
            "List only numbers that `nvidia-smi -L` shows. Under Slurm, leave the variable as the job set it. Start "
            "a container with `--gpus all`, or Apptainer with `--nv`."
        )
        return [Result("gpu", "CUDA_VISIBLE_DEVICES", "fault", message, fix)], []
    fix = "Install a CUDA build of torch, for a CUDA version no newer than `nvidia-smi` shows, or update the driver."
    results = []
    for name, capability in cards:
        card = "this GPU" if capability is None else f"this GPU, of capability {dotted(capability)},"
        results.append(Result("gpu", name, "fault", f"the driver lists {card} but torch can't use it", fix))
    return results, [capability for _, capability in cards if capability is not None]


def _torch(targets: list[int]) -> Result:
    subject = f"torch {torch.__version__}"
    fix = "Install a build of torch for this GPU: new GPUs need a recent CUDA build, and old ones an older."
    codes = frozenset(filter(None, map(Code.named, architectures())))
    if not codes:
        verdict: Verdict = "fault" if targets else "note"
        return Result(
            "torch", subject, verdict, "built without CUDA", "Install a CUDA build." if targets else ""
        )
    return _judge("torch", subject, [codes], targets, fix)


def _given_extensions(paths: Sequence[Path], targets: list[int], rebuild: str | None) -> Iterator[Result]:
    for path in paths:
        in_folder = path.is_dir()
        results = [
            _extension(file, targets, rebuild)
            for file in (machine.libraries_under(path) if in_folder else [path])
        ]
        if in_folder:
            results = [result for result in results if result.code or result.verdict == "unreadable"]
        nothing = "holds no compiled CUDA extension; build it first"
        yield from results or [Result("extension", str(path), "unreadable", nothing)]


def _installed_extensions(targets: list[int], rebuild: str | None) -> Iterator[Result]:
    found = []
    for path in machine.installed_libraries():
        # An unreadable file among other packages is no fault: it may be a linker script, or for another machine.
        with suppress(Unreadable):
            if read_binary(path).uses_torch:
                found.append(_extension(path, targets, rebuild))
    yield from found or [Result("extension", "extensions", "ok", "none with CUDA code is installed")]


def _extension(path: Path, targets: list[int], rebuild: str | None) -> Result:
    try:
        units = read_binary(path).units
    except Unreadable as error:
        return Result("extension", str(path), "unreadable", str(error))
    if not units:
        return Result("extension", str(path), "note", "holds no CUDA kernels")
    fix = (
        f'Delete its build folder, and rebuild with `TORCH_CUDA_ARCH_LIST="{rebuild}"`. If its setup.py '
        "passes `-gencode` or `-arch` flags, remove them: torch then ignores the variable."
    )
    return _judge("extension", str(path), units, targets, fix)


def _judge(
    kind: Literal["torch", "extension"],
    subject: str,
    units: Sequence[frozenset[Code]],
    targets: list[int],
    fix: str,
) -> Result:
    judged = [_judge_for_gpu(units, target) for target in targets] or [("note", "compared with no GPU")]
    verdicts = [verdict for verdict, _ in judged]
    verdict: Verdict = "fault" if "fault" in verdicts else "note" if "note" in verdicts else "ok"
    names = [str(code) for code in sorted(frozenset().union(*units))]
    message = "; ".join(text for _, text in judged)
    return Result(kind, subject, verdict, message, fix if verdict == "fault" else "", names)


def _judge_for_gpu(units: Sequence[frozenset[Code]], target: int) -> tuple[Verdict, str]:
    """Whether a file runs on one GPU. `units` has the code of each source file, and each must have some for it."""
    gpu = dotted(target)
    chosen = [code_to_load(unit, target) for unit in units]
    lacking = [unit for unit, code in zip(units, chosen, strict=True) if code is None]
    if len(lacking) == len(units):
        return "fault", f"has no code that runs on capability {gpu}"
    if lacking:
        share = f"{len(lacking)} of its {len(units)} compiled units"
        # Libraries ship fast paths for particular GPUs beside code for all, and pick one at run time. A unit
        # for an older GPU that the rest of the file doesn't serve is more likely left from an earlier build.
        served = {code for unit, pick in zip(units, chosen, strict=True) if pick for code in unit}
        older = {code for unit in lacking for code in unit if not code.suffix and code.architecture < target}
        if older <= served:
            return "note", f"runs on {gpu}, but for {share}, which seem meant for other GPUs"
        return "fault", f"{share} have no code that runs on capability {gpu}"
    if any(code and code.ptx for code in chosen):
        return "note", (
            f"runs on {gpu} only through PTX, which the driver compiles at first use: that is slow once, "
            "and needs a driver as new as the toolkit that built it"
        )
    return "ok", f"has machine code for {gpu}"


def _copies(gpus: int) -> Iterator[Result]:
    fix = (
        "Direct copies between these GPUs are broken, usually by the IOMMU or by PCIe ACS. Turn those off "
        "in the BIOS, or boot with `iommu=pt`. Until then, train on one GPU."
    )
    for source, target in permutations((torch.device("cuda", index) for index in range(gpus)), 2):
        fault, subject = machine.copy_fault(source, target), f"{source} to {target}"
        if fault is None:
            yield Result("copy", subject, "ok", "copies arrive intact")
        else:
            yield Result("copy", subject, "fault", fault, fix if "arrived" in fault else "")


def _host_memory() -> Iterator[Result]:
    free = host_room()
    message = f"{format_size(free)} free for this process, of {format_size(psutil.virtual_memory().total)}"
    if free < _LEAST_HOST_MEMORY:
        yield Result(
            "memory", "host memory", "fault", message, "Close other programs, or raise the job's limit."
        )
    else:
        yield Result("memory", "host memory", "ok", message)
    with suppress(OSError):
        shared = shutil.disk_usage("/dev/shm").free
        if shared < _LEAST_SHARED_MEMORY:
            message = (
                f"{format_size(shared)} free, and DataLoader workers die with a bus error when it is full"
            )
            yield Result("memory", "/dev/shm", "note", message, "Start the container with `--shm-size=8g`.")
        else:
            yield Result("memory", "/dev/shm", "ok", f"{format_size(shared)} free for DataLoader workers")
