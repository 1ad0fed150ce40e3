"""Tells the log what a long load is doing."""

from raysponse.core.logs import logger
from raysponse.core.source.model_source import ModelSource

LONG_LOAD_BYTES = 1 << 30


def log_phase(source: ModelSource, phase: str) -> None:
    if source.weight_bytes >= LONG_LOAD_BYTES:
        logger.info(f"Loading the model: {phase}.")
