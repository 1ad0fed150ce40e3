import pytest

pytest.register_assert_rewrite("support")

from support.scripted import scripted_server  # noqa: E402

SLOW_FOLDERS = {"backend": 0, "store": 1, "service": 2, "api": 3}


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("scripted")) as server:
        yield server


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Keeps the folders that describe models out of the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def api(scripted):
    scripted.say("Hello.")
    return scripted


@pytest.hookimpl(trylast=True)  # pytest's own reorders tests by their fixtures.
def pytest_collection_modifyitems(config, items):
    """One worker takes the tests on Ray, since two clusters at once would starve each other.

    The other files go one by one to whichever worker is free, the slowest first, so that both end together.
    """

    def rank(item):
        folder = item.path.relative_to(config.rootpath / "tests").parts[0]
        return -1 if item.get_closest_marker("ray") else SLOW_FOLDERS.get(folder, len(SLOW_FOLDERS))

    items.sort(key=rank)
    for item in items:
        group = "ray" if item.get_closest_marker("ray") else item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(group))
