"""A request's path within the application, and what a wrong one says about the client's base URL."""

from starlette.routing import Match
from starlette.types import Scope

PROBE_PATHS = ("/health", "/ready", "/live")  # They need no key, no place in the queue, and no line in the log.


def route_path(scope: Scope) -> str:
    """The path that the router matches: the request's, less the application's route prefix."""
    path: str = scope["path"]
    prefix = scope.get("root_path", "")
    if path == prefix or path.startswith(f"{prefix}/"):
        return path.removeprefix(prefix)
    return path


def base_url_hint(scope: Scope) -> str:
    """A sentence to end an error with, if the path would be a route with one /v1 at its start. Else nothing."""
    segments = [segment for segment in route_path(scope).split("/") if segment]
    versions = next((index for index, segment in enumerate(segments) if segment != "v1"), len(segments))
    if versions == 1 or not _is_route(scope, "/".join(["/v1", *segments[versions:]])):
        return ""
    if versions and segments[versions : versions + 1] == ["messages"]:  # Anthropic's clients add /v1 themselves.
        return " The path has /v1 more than once: this client's base URL should not end in /v1."
    fault = "lacks /v1" if versions == 0 else "has /v1 more than once"
    return f" The path {fault}: the client's base URL should end in {scope.get('root_path', '')}/v1."


def _is_route(scope: Scope, path: str) -> bool:
    request = {**scope, "path": path, "root_path": ""}
    return any(route.matches(request)[0] != Match.NONE for route in scope["app"].routes)
