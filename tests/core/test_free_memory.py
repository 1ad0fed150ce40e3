from types import SimpleNamespace

import pytest

from raysponse.core import free_memory

V2 = {"memory.max": "900\n", "memory.current": "700\n", "memory.stat": "file 99\nactive_file 10\ninactive_file 20\n"}
V1 = {
    "memory.limit_in_bytes": "900\n",
    "memory.usage_in_bytes": "700\n",
    "memory.stat": "active_file 1\ntotal_active_file 10\ntotal_inactive_file 20\n",
}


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
def test_the_tightest_limit_counts_and_file_cache_is_free(tmp_path, monkeypatch, membership, groups, expected):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    monkeypatch.setattr(free_memory, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(free_memory, "CGROUPS", tmp_path)
    if membership:
        (tmp_path / "membership").write_text(membership)
    for folder, files in groups.items():
        (tmp_path / folder).mkdir(exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text)
    assert free_memory.free_host_memory() == expected
