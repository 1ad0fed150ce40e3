"""A parser replica. It keeps nothing between calls, so any replica takes any call."""

from raysponse.core.errors import ApiError
from raysponse.formats.registry import REGISTRY
from raysponse.service.models.parser_client import Parsed, Work, parse_batch

from .replica import show_logs


class ParserReplica:
    """Turns batches of model output into deltas."""

    def __init__(self, plugins: list[str]) -> None:
        """It gets no more of the config, whose classes take a second to import."""
        show_logs()
        REGISTRY.load(plugins)

    async def parse(self, batch: list[Work]) -> list[Parsed | ApiError]:
        return await parse_batch(batch)
