import pytest
import torch

from raysponse.backend.cpu.program.processor import INSTRUCTION_SETS


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """OpenMP's barriers make small operators slow on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    kernels = pytest.importorskip("raysponse.backend.cpu._kernels")
    if request.param not in [name for name, *_ in kernels.instruction_sets()]:
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv("RAYSPONSE_CPU_ISA", request.param)
    return request.param
