"""A wheel and a git URL each install outside the checkout, and work there. Nothing is downloaded."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.docs import pages
from tests.wrap import support

# What a build of the package could pick up, and more, to see that it doesn't.
SOURCES = ["pyproject.toml", "README.md", "LICENSE", "src", "tests", "examples", "benchmarks"]
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def run(*command, cwd, **options):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))
    }
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree, since setuptools builds in place."""
    if int(version("setuptools").partition(".")[0]) < 77:
        pytest.skip("needs setuptools 77, from the dev extra")
    folder = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        if (pages.ROOT / name).is_dir():
            shutil.copytree(
                pages.ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
            )
        else:
            shutil.copy(pages.ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    copy = shutil.copytree(source, folder / "source")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, copy, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def git_url(source):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in ["init"], ["add", "."], ["commit", "--no-verify", "--message=Everything"]:
        run(*git, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


def test_the_wheel_holds_the_package_and_nothing_else(wheel, source):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        assert any(name.endswith("/LICENSE") for name in archive.namelist())
    modules = {path.relative_to(source / "src").as_posix() for path in source.glob("src/**/*.py")}
    assert names == modules | {"safetrain/py.typed"}


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_it_installs_and_runs(origin, request, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", vars={"base": home, "platbase": home})
    python, safetrain = Path(paths["scripts"], "python"), Path(paths["scripts"], "safetrain")
    # This lends it torch and pip. The lent folders' own .pth files aren't read, so an editable safetrain stays out.
    lent = [folder for folder in sys.path if Path(folder).name in ("site-packages", "dist-packages")]
    Path(paths["purelib"], "lent.pth").write_text("\n".join(lent))
    target = request.getfixturevalue(origin)
    run(python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", "--no-compile", target, cwd=tmp_path)

    where = run(python, "-c", "import safetrain; print(safetrain.__file__)", cwd=tmp_path)
    assert Path(where.strip()).resolve().is_relative_to(home.resolve())
    (tmp_path / "train.py").write_text(pages.python_blocks(pages.README)[0], encoding="utf-8")
    if origin == "wheel":
        run(python, "train.py", cwd=tmp_path)
    else:  # A wrapper too, in the same process.
        support.write_videos(tmp_path / "clips", length=3)
        flags = "--dataroot clips --label_nc 4 --n_frames_total 1 --checkpoints_dir runs --gpu_ids -1"
        both = "import runpy; runpy.run_path('train.py', run_name='__main__'); from safetrain._cli import main; main()"
        checkout = support.vid2vid_miniature(tmp_path / "checkout")
        run(python, "-c", both, "wrap", "vid2vid", checkout, *flags.split(), cwd=tmp_path)
        assert support.weights(tmp_path / "runs" / "run").keys() == {"G0", "D"}
    log = "RuntimeError: Trying to backward through the graph a second time"
    for command in [safetrain], [python, "-m", "safetrain"]:
        assert "gan_step" in run(*command, "explain", cwd=tmp_path, input=log)
    if origin == "wheel":  # Once is enough, since importing torch is slow.
        report = json.loads(run(safetrain, "check", "--json", "train.py", cwd=tmp_path))
        assert report["steps"]
        assert report["findings"] == []
