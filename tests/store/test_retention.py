"""Whose rows expire, where several apps have written to one store."""

import time

import pytest

from raysponse.service.state.retention import DAY_S, Sweeper
from raysponse.store import apps, conversations, responses
from raysponse.store.database import App
from store.databases import sql, using

OURS = App("chat", "today's cluster", "our folder")
RESTARTED = App("chat", "yesterday's cluster", "our folder")
NAMESAKE = App("chat", "another cluster", "another folder")
NEIGHBOUR = App("search", "today's cluster", "our folder")
AUDIENCE = apps.Audience(["tide"], ["ours", "other", "unnamed"])
THEN = int(time.time()) - 10 * DAY_S


def write(url, app, label, model="tide"):
    """A response and a conversation, both ten days old, whose tenant is the label."""

    async def work(database):
        response = {"id": f"resp_{label}", "created_at": THEN, "output": [], "model": model}
        response["metadata"] = {"model": "tide", "odd": "\0 \\u0000"}
        await database.write(responses.create, responses.Origin(label, []), response)
        return await database.write(conversations.create, label, {}, [])

    conversation = using(url, work, app)
    sql(url, f"UPDATE conversations SET created_at = {THEN}, updated_at = {THEN}")
    return conversation["id"]


def run(url, app, label, retention_days=None, between=(1000, 2000), model="tide"):
    """The app runs for a while, and writes."""
    using(url, lambda database: database.write(apps.register, app, retention_days, "key"), app)
    sql(url, f"UPDATE apps SET started_at = {between[0]}, seen_at = {between[1]} WHERE id = '{app.id}'")
    return write(url, app, label, model)


def write_unnamed(url, label="unnamed", model="tide"):
    write(url, App(), label, model)
    for table in ("responses", "conversations"):
        sql(url, f"UPDATE {table} SET app_id = NULL WHERE tenant = '{label}'")


def sweep(url, scope="app", others_may_start=False):
    using(url, lambda database: Sweeper(database, AUDIENCE, 1, scope).sweep(others_may_start), OURS)


def tenants(url, table):
    return [tenant for (tenant,) in sql(url, f"SELECT tenant FROM {table} ORDER BY 1")]


def left_after_sweep(url, **options):
    sweep(url, **options)
    assert tenants(url, "conversations") == tenants(url, "responses")
    return tenants(url, "responses")


@pytest.mark.parametrize(
    ("other", "retention_days", "between", "left"),
    [
        (RESTARTED, None, (0, 900), []),
        (RESTARTED, None, (0, 1500), ["other", "unnamed"]),  # It ran beside ours, so it is another server.
        (NAMESAKE, None, (0, 900), ["other", "unnamed"]),
        (NAMESAKE, 30, (0, 900), ["other", "unnamed"]),
        (NAMESAKE, 2, (0, 900), []),
        (NEIGHBOUR, None, (0, 1500), ["other", "unnamed"]),
        (NEIGHBOUR, 2, (0, 1500), ["other", "unnamed"]),
    ],
)
def test_retention_reaches_only_what_is_surely_the_apps_own(url, other, retention_days, between, left):
    write_unnamed(url)
    run(url, other, "other", retention_days, between)
    run(url, OURS, "ours", 1)
    assert left_after_sweep(url) == left
    assert left_after_sweep(url, scope="store") == []


def test_unnamed_rows_wait_for_apps_that_may_yet_start(url):
    write_unnamed(url)
    run(url, OURS, "ours", 1, between=(1000, 1005))
    assert left_after_sweep(url) == ["unnamed"]
    sql(url, "UPDATE apps SET seen_at = 2000")
    assert left_after_sweep(url, others_may_start=True) == ["unnamed"]
    assert left_after_sweep(url) == []


def test_unnamed_rows_stay_where_a_replica_of_format_1_went_on_writing(url):
    write_unnamed(url)
    run(url, OURS, "ours", 1)
    sql(url, f"UPDATE upgrades SET upgraded_at = upgraded_at - {20 * DAY_S}")
    try:
        assert left_after_sweep(url) == ["unnamed"]
    finally:
        sql(url, f"UPDATE upgrades SET upgraded_at = upgraded_at + {20 * DAY_S}")


def test_a_conversation_stays_if_another_app_added_to_it(url):
    id = run(url, OURS, "ours", 1)
    using(url, lambda database: database.write(conversations.append, "ours", id, [{"id": "a"}]), NEIGHBOUR)
    sql(url, f"UPDATE conversations SET updated_at = {THEN}")
    sweep(url)
    assert sql(url, "SELECT id FROM conversations") == [(id,)]


@pytest.mark.parametrize(("label", "model"), [("other", "moon"), ("stranger", "tide")])
def test_unnamed_rows_stay_that_this_app_could_not_have_written(url, label, model):
    write_unnamed(url)
    write_unnamed(url, label, model)
    run(url, OURS, "ours", 1)
    sweep(url)
    assert (tenants(url, "responses"), tenants(url, "conversations")) == ([label], [label, "unnamed"])


@pytest.mark.parametrize(("retention_days", "left"), [(None, ["other"]), (30, ["other"]), (2, [])])
def test_an_earlier_start_that_served_another_model_keeps_its_own_retention(url, retention_days, left):
    run(url, RESTARTED, "other", retention_days, (0, 900), model="moon")
    run(url, OURS, "ours", 1)
    assert left_after_sweep(url) == left
