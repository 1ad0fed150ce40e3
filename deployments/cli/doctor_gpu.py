"""`raysponse doctor --gpu`: checks and times this machine's GPU, with no model's files."""

import transformers
from rich.console import Console

from raysponse.backend.checkup.report import check_gpu


def examine_gpu(console: Console) -> bool:
    """Prints each finding as it is made, and returns whether the GPU computes rightly."""
    transformers.logging.set_verbosity_error()
    return check_gpu(lambda topic, finding: console.print(f"{topic:<22}{finding}"))
