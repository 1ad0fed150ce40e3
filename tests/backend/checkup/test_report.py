"""`raysponse doctor --gpu`, as far as a CPU can run it."""

import re

import pytest
import torch
from typer.testing import CliRunner

from raysponse.backend.checkup.report import Plan, examine
from raysponse.backend.checkup.speed import Workload, covered_share
from raysponse.backend.paged.forward import PagedForward
from raysponse.deployments.cli.main import app

TINY = Plan("tiny", Workload(1, 8, 16), Workload(8, 4, 8), steady_s=0.5, bandwidth_bytes=1 << 20)


def findings():
    found = {}
    return examine(torch.device("cpu"), TINY, found.__setitem__), found


def test_a_sound_device_passes_and_is_timed():
    has_passed, found = findings()
    assert has_passed
    assert re.fullmatch(r"[\d,]+ tokens/s; \d+% of memory bandwidth", found["One stream"])
    assert re.fullmatch(r"[\d,]+ tokens/s with [\d.]+ arrivals/s; busy time .+", found["8 reasoning streams"])


def test_a_device_that_errs_only_in_long_prompts_fails_and_is_not_timed(monkeypatch):
    logits = PagedForward.logits

    def faulty(self, spans, *others):
        return logits(self, spans, *others) + 0.1 * any(span.end > 100 for span in spans)

    monkeypatch.setattr(PagedForward, "logits", faulty)
    has_passed, found = findings()
    assert (has_passed, list(found)) == (False, ["Device", "Logits", "Draws"])
    assert found["Logits"].endswith("FAILED")


def test_busy_time_counts_overlapping_work_once():
    assert covered_share([(6, 10), (0, 3), (1, 2), (2, 4)]) == 0.8
    assert covered_share([]) is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="Needs a machine without a GPU.")
def test_without_a_gpu_the_doctor_says_why():
    result = CliRunner().invoke(app, ["doctor", "--gpu"])
    assert result.exit_code == 1
    assert re.search("sees no GPU|built without CUDA", " ".join(result.output.split()))
