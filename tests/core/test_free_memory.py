from types import SimpleNamespace

import pytest

from raysponse.core import cgroups, free_memory
from raysponse.core.engine_options import usable_cores

V2 = {"memory.max": "900\n", "memory.current": "700\n", "memory.stat": "file 99\nactive_file 10\ninactive_file 20\n"}
V1 = {
    "memory.limit_in_bytes": "900\n",
    "memory.usage_in_bytes": "700\n",
    "memory.stat": "active_file 1\ntotal_active_file 10\ntotal_inactive_file 20\n",
}


@pytest.fixture
def join(tmp_path, monkeypatch):
    def write(membership, groups):
        monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(cgroups, "CGROUPS", tmp_path)
        if membership:
            (tmp_path / "membership").write_text(membership)
        for folder, files in groups.items():
            (tmp_path / folder).mkdir(exist_ok=True)
            for name, text in files.items():
                (tmp_path / folder / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("membership", "groups", "expected"),
    [
        ("0::/\n", {"": V2}, 230),
        ("0::/pod/box\n", {"pod": V2, "pod/box": V2 | {"memory.max": "max\n"}}, 230),
        ("0::/\n", {"": V2 | {"memory.max": "9000\n"}}, 1000),
        ("5:cpu,cpuacct:/\n4:memory:/docker/unseen\n0::/\n", {"memory": V1}, 230),
        (None, {}, 1000),
    ],
)
def test_the_tightest_limit_counts_and_file_cache_is_free(join, monkeypatch, membership, groups, expected):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    join(membership, groups)
    assert free_memory.free_host_memory() == expected


@pytest.mark.parametrize(
    ("membership", "groups", "expected"),
    [
        ("0::/pod/box\n", {"pod": {"cpu.max": "350000 100000\n"}, "pod/box": {"cpu.max": "max 100000\n"}}, 3),
        ("0::/\n", {"": {"cpu.max": "50000 100000\n"}}, 1),
        ("0::/\n", {"": {"cpu.max": "9900000 100000\n"}}, 64),
        ("5:cpu,cpuacct:/a\n", {"cpu,cpuacct": {"cpu.cfs_quota_us": "400\n", "cpu.cfs_period_us": "100\n"}}, 4),
        ("5:cpu,cpuacct:/a\n", {"cpu,cpuacct": {"cpu.cfs_quota_us": "-1\n", "cpu.cfs_period_us": "100\n"}}, 64),
    ],
)
def test_threads_keep_to_a_containers_quota(join, monkeypatch, membership, groups, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    join(membership, groups)
    assert usable_cores() == expected
