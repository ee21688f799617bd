from types import SimpleNamespace

import psutil
import pytest

from safetrain import _host

GIB = 2**30
V2 = "30 25 0:26 {root} {mount} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "40 36 0:36 {root} {mount} rw,relatime - cgroup cgroup rw,memory\n"
OTHER = "37 36 0:33 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Builds the kernel's files for a machine with 64 GiB available."""
    monkeypatch.setattr(_host, "_PROC", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))

    def build(membership, mount, groups, root="/"):
        place = tmp_path / "c groups"
        (tmp_path / "cgroup").write_text(membership)
        escaped = str(place).replace(" ", "\\040")
        (tmp_path / "mountinfo").write_text(OTHER + mount.format(root=root, mount=escaped))
        for name, files in groups.items():
            (place / name).mkdir(parents=True, exist_ok=True)
            for file, content in files.items():
                (place / name / f"memory.{file}").write_text(f"{content}\n")

    return build


def v2(limit, used, cache=0, shared=0):
    stat = (
        f"anon 1\nfile {cache + shared}\nshmem {shared}\ninactive_file {cache // 2}\nactive_file {cache // 2}"
    )
    return {"max": limit, "current": used, "stat": stat}


def v1(limit, used, cache=0):
    stat = f"inactive_file 5\ntotal_inactive_file {cache // 2}\ntotal_active_file {cache // 2}"
    return {"limit_in_bytes": limit, "usage_in_bytes": used, "stat": stat}


def test_without_cgroups_the_machine_decides(machine):
    assert _host.host_room() == 64 * GIB


def test_page_cache_is_room_and_shared_memory_is_not(machine):
    machine("0::/\n", V2, {".": v2(8 * GIB, 7 * GIB, cache=2 * GIB, shared=GIB)})
    assert _host.host_room() == 3 * GIB


def test_the_tightest_ancestor_decides(machine):
    groups = {"job": v2(8 * GIB, 6 * GIB), "job/step": v2("max", GIB), "job/step/task": v2(16 * GIB, GIB)}
    machine("0::/job/step/task\n", V2, groups)
    assert _host.host_room() == 2 * GIB


def test_version_1(machine):
    groups = {".": v1(9223372036854771712, GIB), "job": v1(4 * GIB, 3 * GIB, cache=GIB)}
    machine("4:memory:/job\n1:cpu:/other\n0::/\n", V1, groups)
    assert _host.host_room() == 2 * GIB


def test_a_container_that_mounts_only_its_own_group(machine):
    machine("4:memory:/docker/abc\n", V1, {".": v1(4 * GIB, GIB)}, root="/docker/abc")
    assert _host.host_room() == 3 * GIB


@pytest.mark.parametrize(("group", "room"), [(v2(GIB, 2 * GIB), 0), (v2(99 * GIB, 0), 64), (v2("", ""), 64)])
def test_overdrawn_generous_and_unreadable_groups(machine, group, room):
    machine("0::/\n", V2, {".": group})
    assert _host.host_room() == room * GIB


def test_this_machine():
    assert 0 < _host.host_room() <= psutil.virtual_memory().total
    assert _host.resident() == pytest.approx(psutil.Process().memory_info().rss, rel=0.05)
