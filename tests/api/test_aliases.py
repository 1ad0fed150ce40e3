import pytest


@pytest.fixture
def aliased(api, monkeypatch):
    monkeypatch.setattr(api.service.models["capable"], "aliases", ["claude-*", "claude-local", "p*", "big[1m]"])
    monkeypatch.setattr(api.service.models["plain"], "aliases", ["claude-*haiku*"])
    return api


def test_a_served_name_comes_first_and_then_the_closest_alias(aliased):
    names = ["plain", "claude-opus-5", "claude-3-haiku-1", "big[1m]"]
    assert [aliased.create(model=name)["model"] for name in names] == ["plain", "capable", "plain", "capable"]
    assert [aliased.post(model=name).status_code for name in ("big1", "my-claude-1")] == [404, 404]


def test_whole_aliases_are_listed_for_claude_code(aliased):
    listed = aliased.http.get("/models", headers={"anthropic-version": "2023-06-01"}).json()["data"]
    assert [card["id"] for card in listed] == ["capable", "plain", "claude-local", "big[1m]"]
