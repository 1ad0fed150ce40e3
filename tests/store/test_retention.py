"""Whose rows expire, where several apps have written to one store."""

import time

import pytest

from raysponse.service.state.retention import DAY_S, sweep
from raysponse.store import apps, conversations, responses
from raysponse.store.database import App
from store.databases import sql, using

OURS = App("chat", "today's cluster", "our folder")
RESTARTED = App("chat", "yesterday's cluster", "our folder")
NAMESAKE = App("chat", "another cluster", "another folder")
NEIGHBOUR = App("search", "today's cluster", "our folder")
THEN = int(time.time()) - 10 * DAY_S


def write(url, app, label):
    """A response and a conversation, both ten days old, whose tenant is the label."""

    async def work(database):
        response = {"id": f"resp_{label}", "created_at": THEN, "output": []}
        await database.write(responses.create, responses.Origin(label, []), response)
        return await database.write(conversations.create, label, {}, [])

    conversation = using(url, work, app)
    sql(url, f"UPDATE conversations SET created_at = {THEN}, updated_at = {THEN}")
    return conversation["id"]


def run(url, app, label, retention_days=None, between=(1000, 2000)):
    """The app runs for a while, and writes."""
    using(url, lambda database: database.write(apps.register, app, retention_days, "key"), app)
    sql(url, f"UPDATE apps SET started_at = {between[0]}, seen_at = {between[1]} WHERE id = '{app.id}'")
    return write(url, app, label)


def write_unnamed(url):
    write(url, App(), "unnamed")
    for table in ("responses", "conversations"):
        sql(url, f"UPDATE {table} SET app_id = NULL WHERE tenant = 'unnamed'")


def left_after_sweep(url, **options):
    using(url, lambda database: sweep(database, 1, **options), OURS)
    kept = sql(url, "SELECT tenant FROM responses ORDER BY 1")
    assert sql(url, "SELECT tenant FROM conversations ORDER BY 1") == kept
    return [tenant for (tenant,) in kept]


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
    using(url, lambda database: sweep(database, 1), OURS)
    assert sql(url, "SELECT id FROM conversations") == [(id,)]
