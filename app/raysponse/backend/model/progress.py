"""Reports what a load is doing."""

from raysponse.core.logs import logger
from raysponse.core.progress import PROGRESS
from raysponse.core.source.model_source import ModelSource

LONG_LOAD_BYTES = 1 << 30


def log_phase(source: ModelSource, phase: str) -> None:
    """Its progress is the share of the weights that it has read. Only a long load is logged."""
    PROGRESS.begin(phase, source.weight_bytes)
    if source.weight_bytes >= LONG_LOAD_BYTES:
        logger.info(f"Loading the model: {phase}.")
