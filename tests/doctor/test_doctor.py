import json
import random
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from safetrain._cli import main
from safetrain._doctor import doctor as checks
from safetrain._doctor import machine
from safetrain._doctor.binaries import Code, Unreadable, arch_list, parse_capabilities, read_binary
from tests.doctor.fatbins import elf, extension, fatbin, pe


@pytest.fixture
def doctor(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "visible_gpus", list)
    monkeypatch.setattr(machine, "driver_gpus", list)
    monkeypatch.setattr(machine, "kernel_fault", lambda _: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def run(*arguments, content=None):
        if content is not None:
            (tmp_path / "ext.so").write_bytes(content)
            arguments = (*arguments, tmp_path / "ext.so")
        status = main(["doctor", "--json", *map(str, arguments)])
        report = json.loads(capsys.readouterr().out)
        by_kind = {result["kind"]: result for result in report.get("results", ())}
        return SimpleNamespace(status=status, report=report, **by_kind)

    return run


@pytest.mark.parametrize(
    ("name", "runs", "fails"),
    [
        ("sm_80", [80, 86, 89], [75, 87, 90]),
        ("sm_86", [86, 89], [80, 90]),
        ("sm_70", [70, 75], [72, 80]),
        ("sm_87", [87], [86, 89]),
        ("compute_70", [70, 72, 86, 120], [61]),
        ("sm_90a", [90], [100]),
        ("compute_90a", [90], [100, 120]),
        ("sm_100a", [100], [103]),
        ("sm_100f", [100, 103], [110, 120]),
        ("compute_120f", [120, 121], [100, 130]),
        ("sm_101", [101, 110], [103]),
    ],
)
def test_compatibility(name, runs, fails):
    assert [gpu for gpu in runs + fails if Code.named(name).runs_on(gpu)] == runs


@pytest.mark.skipif(not hasattr(torch.cuda, "DEVICE_REQUIREMENT"), reason="this torch has no such table")
def test_machine_code_rules_agree_with_torch_s_table():
    table = torch.cuda.DEVICE_REQUIREMENT
    gpus = sorted(set(table) - {101})  # One chip has had two numbers, and torch maps them one way only.
    for built, allowed in table.items():
        assert [gpu for gpu in gpus if Code(False, built).runs_on(gpu)] == [g for g in gpus if g in allowed]


def test_capabilities_and_the_list_to_rebuild_with():
    assert parse_capabilities(" 8.6;SM_120, 75 9.0a 8.9+PTX") == [86, 120, 75, 90, 89]
    assert arch_list([86, 75], "12.4") == "7.5;8.6+PTX"
    assert arch_list([120], "12.4") == "9.0+PTX"
    assert arch_list([120], "12.8") == arch_list([120], None) == "12.0+PTX"


@pytest.mark.parametrize("text", ["", "8", "12", "RTX 3090", "8.6.1"])
def test_a_bad_capability_is_refused(doctor, text):
    result = doctor("--capability", text)
    assert result.status == 2
    assert "such as 8.6" in result.report["error"]


@pytest.mark.parametrize(
    ("content", "verdict", "words"),
    [
        (extension("sm_50 sm_70"), "fault", "no code that runs on capability 8.6"),
        (extension("sm_70 sm_80"), "ok", "machine code"),
        (extension("sm_70 compute_70"), "note", "only through PTX"),
        (extension("sm_89 compute_89"), "fault", "no code"),
        (extension("sm_86", "sm_70"), "fault", "1 of its 2"),
        (extension("sm_80 sm_90", "sm_90a"), "note", "other GPUs"),
        (elf({b".nv_fatbin": fatbin("sm_75", kernels=False) + fatbin("sm_86")}), "ok", "machine code"),
        (elf({b".nv_fatbin": fatbin("sm_86", kernels=False) + fatbin("sm_70")}), "fault", "has no code"),
        (elf({b".text": b"host code"}), "note", "no CUDA kernels"),
        (pe(fatbin("sm_70")), "fault", "no code"),
        (fatbin("sm_86"), "ok", "machine code"),
        (b"", "unreadable", "is empty"),
        (b"PK\3\4" + bytes(99), "unreadable", "unpack it"),
        (b"import torch\n", "unreadable", "not a compiled extension"),
        (extension("sm_86")[:300], "unreadable", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_the_given_file_sets_the_status(doctor, content, verdict, words):
    result = doctor("--capability", "8.6", content=content)
    assert result.extension["verdict"] == verdict
    assert words in result.extension["message"]
    assert result.status == {"fault": 1, "unreadable": 2}.get(verdict, 0)
    assert ('TORCH_CUDA_ARCH_LIST="8.6+PTX"' in result.extension["fix"]) == (verdict == "fault")


def test_folders_missing_paths_and_no_gpu(doctor, tmp_path):
    assert doctor("--capability", "8.6", tmp_path).status == 2
    assert "doesn't exist" in doctor("--capability", "8.6", tmp_path / "typo.so").extension["message"]
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/CORR.PYD").write_bytes(pe(fatbin("sm_86")))
    (tmp_path / "deep/._corr.so").write_bytes(b"resource fork")
    assert doctor("--capability", "8.6", tmp_path).status == 0
    assert doctor("--capability", "8.6", "--capability", "9.0", tmp_path).status == 1
    unjudged = doctor(tmp_path)
    assert (unjudged.status, unjudged.extension["code"]) == (2, ["sm_86"])


def test_the_machine_s_gpu_against_torch_and_installed_extensions(doctor, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", ["", str(tmp_path)])
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "none"))
    monkeypatch.setattr(machine, "_editable_roots", list)
    monkeypatch.setattr(machine, "visible_gpus", lambda: [("A GPU", 86)])
    monkeypatch.setattr(checks, "architectures", lambda: ["sm_70", "sm_80"])
    (tmp_path / "other_framework.so").write_bytes(extension("sm_50", links=b"libc.so"))
    (tmp_path / "linker_script.so").write_text("INPUT(libx.so.1)")
    assert doctor().status == 0
    (tmp_path / "correlation.so").write_bytes(extension("sm_50"))
    assert main(["doctor"]) == 1
    assert re.search(r"FAULT\s+\S+correlation.so", capsys.readouterr().out)
    monkeypatch.setattr(checks, "architectures", lambda: ["sm_70"])
    assert doctor().torch["verdict"] == "fault"


def test_a_gpu_that_torch_cannot_use_is_a_fault(doctor, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "installed_libraries", list)
    assert doctor().status == 0
    monkeypatch.setattr(machine, "driver_gpus", lambda: [("A GPU", 86)])
    assert doctor().gpu["verdict"] == "fault"


A100 = "echo 'NVIDIA A100, 8.0'"
OLD_DRIVER = (
    """case $1 in *compute_cap) echo 'Field "compute_cap" is not a valid field'; exit 2;; esac; echo K80"""
)
MISMATCH = "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"
NO_DEVICES = "echo 'No devices were found'; exit 6"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell script for nvidia-smi")
@pytest.mark.parametrize(
    ("driver", "variable", "seen", "fault"),
    [
        (A100, None, 0, "NVIDIA A100: the driver lists this GPU, of capability 8.0"),
        (A100, "0", 0, "NVIDIA A100: the driver lists"),
        (A100, "GPU-8f6e", 0, "NVIDIA A100: the driver lists"),
        (A100, "3", 0, "names 1 GPU (3), but torch can use none"),
        (A100, "0,1", 1, "names 2 GPUs (0,1), but torch can use 1"),
        (OLD_DRIVER, "0", 0, "K80: the driver lists this GPU but"),
        (MISMATCH, None, 0, "version mismatch"),
        (MISMATCH, "0", 0, "version mismatch"),
        (NO_DEVICES, "0", 0, "torch can use none"),
        (None, "0", 0, "torch can use none"),
        (A100, "0", 1, None),
        (A100, "0,-1,1", 1, None),
        (MISMATCH, None, 1, None),
        (NO_DEVICES, None, 0, None),
        (None, None, 0, None),
        *((A100, hidden, 0, None) for hidden in ("", "-1", "NoDevFiles")),
    ],
)
def test_the_gpus_that_torch_should_see(driver, variable, seen, fault, tmp_path, monkeypatch):
    if driver is not None:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{driver}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    monkeypatch.setattr(machine, "installed_libraries", list)
    monkeypatch.setattr(machine, "visible_gpus", lambda: [("NVIDIA A100", 80)] * seen)
    monkeypatch.setattr(machine, "kernel_fault", lambda _: None)
    monkeypatch.setattr(checks, "architectures", lambda: ["sm_80"])
    report = checks.examine([], [])
    faults = [f"{r.subject}: {r.message}" for r in report.results if r.verdict == "fault"]
    assert (report.status, len(faults)) == ((1, 1) if fault else (0, 0))
    assert not fault or (fault in faults[0] and report.summary == "1 fault.")


def test_a_gpu_that_is_listed_and_runs_nothing(monkeypatch):
    def busy(*_, **__):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nMore.")

    assert machine.kernel_fault(torch.device("cpu")) is None
    monkeypatch.setattr(machine, "installed_libraries", list)
    monkeypatch.setattr(machine, "visible_gpus", lambda: [("A GPU", 86)])
    monkeypatch.setattr(torch, "ones", busy)
    gpu = checks.examine([], []).results[0]
    assert gpu.verdict == "fault" and gpu.message.endswith("busy or unavailable")


def test_a_copy_that_does_nothing_is_caught(monkeypatch):
    cpu = torch.device("cpu")
    assert machine.copy_fault(cpu, cpu) is None
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, source: target)
    assert machine.copy_fault(cpu, cpu) == "256 of 256 values arrived changed"


def test_each_ordered_pair_of_gpus_is_tried(doctor, monkeypatch):
    monkeypatch.setattr(machine, "visible_gpus", lambda: [("A GPU", 86)] * 3)
    monkeypatch.setattr(machine, "installed_libraries", list)
    monkeypatch.setattr(
        machine, "copy_fault", lambda a, b: "broken" if (a.index, b.index) == (2, 0) else None
    )
    copies = [result for result in doctor().report["results"] if result["kind"] == "copy"]
    assert len(copies) == 6
    assert [copy["subject"] for copy in copies if copy["verdict"] == "fault"] == ["cuda:2 to cuda:0"]


@pytest.mark.gpu(real="driver")
def test_a_working_gpu_passes():
    results = checks.examine([], []).results
    assert {result.verdict for result in results if result.kind in ("gpu", "torch", "copy")} <= {"ok", "note"}


@pytest.mark.parametrize(
    "whole", [extension("sm_70 compute_70", "sm_90a"), pe(fatbin("sm_86"))], ids=["elf", "pe"]
)
def test_fuzzed_files_are_read_or_refused(whole, tmp_path):
    path, dice, outcomes = tmp_path / "fuzzed", random.Random(0), set()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(Unreadable):
            read_binary(path)
    for _ in range(500):
        data = bytearray(whole)
        for _ in range(dice.randint(1, 6)):
            at, size = dice.randrange(len(data)), dice.choice([1, 2, 4, 8])
            data[at : at + size] = dice.choice([bytes(size), b"\xff" * size, dice.randbytes(size)])
        path.write_bytes(data)
        try:
            outcomes.add(type(read_binary(path)).__name__)
        except Unreadable:
            outcomes.add("Unreadable")
    assert outcomes == {"Binary", "Unreadable"}


@pytest.fixture(scope="module", params=[pytest.param("plain", marks=pytest.mark.sweep), "compressed"])
def built(request, tmp_path_factory):
    """A real shared library, with one kernel."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("nvcc")
    (folder / "k.cu").write_text("__global__ void add_one(float *x) { x[threadIdx.x] += 1; }")
    flags = ["-Xfatbin", "-compress-all"] if request.param == "compressed" else []
    targets = ["-gencode=arch=compute_86,code=sm_86", "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]"]
    nvcc = ["nvcc", "-Xcompiler", "-fPIC", *flags]
    subprocess.run([*nvcc, "-c", "k.cu", *targets], cwd=folder, check=True)
    subprocess.run([*nvcc, "-shared", "k.o", "-o", "k.so"], cwd=folder, check=True)
    return folder


def test_real_nvcc_output(built, doctor):
    statuses = {gpu: doctor("--capability", gpu, built / "k.so").status for gpu in (75, 80, 89, 90, 100)}
    assert statuses == {75: 1, 80: 1, 89: 0, 90: 0, 100: 1}
    assert read_binary(built / "k.so").units == read_binary(built / "k.o").units


def test_against_cuobjdump(built):
    if not shutil.which("cuobjdump"):
        pytest.skip("needs cuobjdump")
    listing = subprocess.run(["cuobjdump", built / "k.o"], capture_output=True, text=True, check=True).stdout
    pairs = re.findall(r"Fatbin (elf|ptx) code:\s+=+\s+arch = sm_(\w+)", listing)
    (unit,) = read_binary(built / "k.o").units
    assert set(map(str, unit)) == {f"{'sm' if kind == 'elf' else 'compute'}_{arch}" for kind, arch in pairs}
