from contextlib import ExitStack

from raysponse.api.transport import slots
from support.scripted import scripted_server, wait_until


def test_a_tenant_that_holds_every_place_it_can_leaves_some_for_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(slots, "MAX_REQUESTS", slots.SPARE + 8)
    with scripted_server(tmp_path, keys=["greedy", "modest"]) as api:
        api.say("x" * 3000, pause_s=0.01)

        def open_stream(stack, key):
            body = {"input": "Hi", "stream": True}
            request = api.http.stream("POST", "/responses", json=body, headers={"authorization": f"Bearer {key}"})
            return stack.enter_context(request).status_code

        def is_admitted_again():
            with ExitStack() as stack:
                return open_stream(stack, "greedy") == 200

        with ExitStack() as stack:
            assert [open_stream(stack, "greedy") for _ in range(6)] == [200] * 4 + [429] * 2
            assert open_stream(stack, "modest") == 200
            assert api.http.get(api.http.base_url.join("/health")).status_code == 200
        wait_until(is_admitted_again)
