import pytest

pytest.register_assert_rewrite("support")

from support.scripted import scripted_server  # noqa: E402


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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests on Ray often wait, so the others run beside them. Two clusters at once would starve each other."""
    deployments = config.rootpath / "tests" / "deployments"
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if item.path.is_relative_to(deployments) else "plain"))
