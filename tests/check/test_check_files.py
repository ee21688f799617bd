"""`check` leaves every file that existed as it was, however the script writes it."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest
import torch

import safetrain
from safetrain._check import syscalls
from tests.check.loops import checked

needs_the_kernel = pytest.mark.skipif(not syscalls.is_available(), reason="needs Linux 5.5")

# Each statement harms the file or folder of its name.
THROUGH_PYTHON = {
    "written": "open('written', 'w').write('new'); assert open('written').read() == 'new'",
    "appended": "open('appended', 'a').write('new')",
    "patched": "open('patched', 'r+b').write(b'X')",
    "cut": "os.truncate('cut', 0)",
    "removed": "os.remove('removed')",
    "replaced": "open('part', 'w').write('new'); os.replace('part', 'replaced')",
    "moved": "os.rename('moved', 'moved.old'); open('moved.old', 'w')",
    "copied over": "shutil.copy(__file__, 'copied over')",
    "tree/deep/file": "shutil.rmtree('tree'); open('tree', 'w')",
    "run/file": "os.rename('run', 'run.old'); os.mkdir('run')",
    "pointed at": "os.symlink('pointed at', 'pointer'); open('pointer', 'w'); os.remove('pointer')",
    "linked": "os.link('linked', 'twin'); open('twin', 'w'); os.remove('twin')",
    "locked": "os.chmod('locked', 0o600); open('locked', 'w')",
    "../outside": "open(os.path.abspath('../outside'), 'w')",
}
PAST_PYTHON = {
    "shell": "os.system('echo new > shell')",
    "shell tree/file": "os.system('rm -r \"shell tree\"')",
    "native": "ctypes.CDLL(None).fopen(b'native', b'w')",
    "by descriptor": "open(f\"/dev/fd/{os.open('.', os.O_RDONLY)}/by descriptor\", 'w')",
    "worker": "os.waitpid(pid, 0) if (pid := os.fork()) else (open('worker', 'w'), os._exit(0))",
    "at exit": "atexit.register(open, 'at exit', 'w')",
}
IMPORTS = "import atexit, ctypes, os, shutil, time\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return Path.cwd()


def make(names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"the old {name}")
        os.utime(name, (1e9, 1e9))
        os.chmod(name, 0o640)


def assert_untouched(names):
    for name in names:
        status = os.stat(name)
        assert (Path(name).read_text(), status.st_mtime, status.st_mode & 0o777) == (
            f"the old {name}",
            1e9,
            0o640,
        )


def start(source, *words, **options):
    Path("train.py").write_text(IMPORTS + source)
    words = words or ("-m", "safetrain")
    return subprocess.Popen(
        [sys.executable, *words, "check", "--json", "train.py"], stdout=subprocess.PIPE, text=True, **options
    )


def paths(names):
    return sorted(os.path.abspath(name) for name in names)


@needs_the_kernel
def test_the_command_puts_back_whatever_wrote(folder):
    make(ways := THROUGH_PYTHON | PAST_PYTHON)
    os.symlink("written", "latest")
    source = "\n".join([*ways.values(), "os.remove('latest'); os.symlink('cut', 'latest'); open('new', 'w')"])
    report = json.loads(start(source).communicate()[0])
    assert "ran to its end" in report["ending"]
    assert_untouched(ways)
    assert os.readlink("latest") == "written"
    assert sorted(report["files"]["restored"]) == paths([*ways, "latest"])
    assert report["files"]["created"] == paths(["moved.old", "new", "run.old/file"])


def test_without_the_kernel_python_s_writes_are_put_back(folder):
    make(THROUGH_PYTHON)
    report = checked(folder, IMPORTS + "\n".join(THROUGH_PYTHON.values()))
    assert "ran to its end" in report.ending
    assert_untouched(THROUGH_PYTHON)
    assert sorted(report.files.restored) == paths(THROUGH_PYTHON)
    assert "New files, left in place: moved.old, run.old/file." in str(report)
    Path("written").write_text("the user's own, later")
    checked(folder, "")
    assert Path("written").read_text() == "the user's own, later"


@pytest.mark.parametrize("refusal", ["is_available = lambda: False", "install = lambda: None"])
def test_where_the_kernel_refuses_exit_handlers_are_covered_too(refusal, folder):
    make(names := ["written", "at exit"])
    command = f"from safetrain import _check, _cli; _check.syscalls.{refusal}; exit(_cli.main())"
    process = start(THROUGH_PYTHON["written"] + "\n" + PAST_PYTHON["at exit"], "-c", command)
    assert json.loads(process.communicate()[0])["files"]["restored"] == paths(["written"])
    assert process.returncode == 2
    assert_untouched(names)


def test_a_notebook_s_checkpoints_survive(folder, capsys):
    from safetensors.torch import save_file

    make(names := ["model.pt", "model.safetensors", "scripted.pt"])
    model = torch.nn.Linear(2, 1)
    optimizer, scripted = torch.optim.SGD(model.parameters()), torch.jit.script(torch.nn.ReLU())
    with safetrain.check(steps=3) as report:
        try:
            while True:
                optimizer.zero_grad()
                model(torch.ones(2)).backward()
                optimizer.step()
        finally:
            torch.save(model.state_dict(), "model.pt")
            save_file(model.state_dict(), "model.safetensors")
            torch.jit.save(scripted, "scripted.pt")
    assert_untouched(names)
    assert (report.status, report.files.restored) == (0, paths(names))
    printed = capsys.readouterr().out
    assert "model.pt, model.safetensors" in printed
    assert "weren't protected" in printed


@needs_the_kernel
def test_files_in_memory_are_put_back_and_shared_memory_is_left_alone(folder):
    segment = SharedMemory(create=True, size=1)
    try:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as place:
            make(names := [f"{place}/model.pt"])
            source = f"""open({names[0]!r}, 'w')
os.write(ctypes.CDLL('librt.so.1').shm_open(b'/{segment.name}', os.O_RDWR, 0), b'x')"""
            assert json.loads(start(source).communicate()[0])["files"]["restored"] == names
            assert_untouched(names)
        assert segment.buf[0] == ord("x")
    finally:
        segment.close()
        segment.unlink()


@needs_the_kernel
@pytest.mark.parametrize("kill", [os.kill, getattr(os, "killpg", None)], ids=["process", "group"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_files_are_put_back_when_the_command_is_killed(kill, name, folder):
    make(["written"])
    process = start("open('written', 'w'); open('ready', 'w'); time.sleep(60)", start_new_session=True)
    while not os.path.exists("ready") and process.poll() is None:
        time.sleep(0.01)
    kill(process.pid, getattr(signal, name))
    assert json.loads(process.communicate(timeout=30)[0])["status"] == 2
    assert_untouched(["written"])


def test_a_file_that_cannot_be_copied_is_not_written(folder, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    make(["written"])
    monkeypatch.setattr(shutil, "copy2", full)
    assert "raised OSError" in checked(folder, "open('written', 'w')").ending
    assert_untouched(["written"])


def test_a_file_that_cannot_be_put_back_keeps_its_copy(folder, monkeypatch):
    make(["written"])
    monkeypatch.setattr(shutil, "copy2", shutil.copy2)  # The script breaks it.
    monkeypatch.setattr("tempfile.tempdir", str(folder.parent))
    source = "open('written', 'w')\nshutil.copy2 = lambda *_, **__: os.stat('missing')"
    report = checked(folder, IMPORTS + source)
    (reason,) = report.files.not_restored.values()
    assert Path(reason.partition("The original is ")[2]).read_text() == "the old written"
    assert "Could not put back written" in str(report)
