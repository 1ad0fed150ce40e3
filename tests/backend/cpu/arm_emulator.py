"""A pytest plugin that puts the Arm kernels, under qemu, in place of this machine's. `make test-arm` loads it.

Structs have the same layout on both processors. So Python packs models here, into memory that a driver maps at the same
address, and the driver runs their steps.
"""

import ctypes
import mmap
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from raysponse.backend.cpu import _kernels
from raysponse.backend.cpu.program import structs
from raysponse.backend.cpu.program.arena import CACHE_LINE_BYTES, Arena

COMPILER = os.environ.get("ARM_CC", "aarch64-linux-gnu-gcc").split()
FLAGS = ["-O3", "-std=gnu11", "-pthread", "-fno-strict-aliasing", "-static"]
QEMU = "qemu-aarch64"
WITH_DOT_PRODUCTS = "neoverse-n1"  # Graviton 2, which has nothing newer.
WITHOUT_DOT_PRODUCTS = "cortex-a72"
NATIVE = Path(__file__).parents[3] / "app/raysponse/backend/cpu/native"

ADDRESS = 0x2000_0000_0000  # Far from all that Linux and qemu map.
MEMORY_BYTES = 1 << 30


class SharedMemory(Arena):
    """One arena for everything that a test packs, at ADDRESS."""

    def __init__(self):
        self.file = os.memfd_create("arena")
        self.clear()
        map_file = ctypes.CDLL(None).mmap
        map_file.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
        map_file.restype = ctypes.c_void_p
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        assert map_file(ADDRESS, MEMORY_BYTES, protection, mmap.MAP_SHARED, self.file, 0) == ADDRESS

    def clear(self):
        os.ftruncate(self.file, 0)
        os.ftruncate(self.file, MEMORY_BYTES)
        self._used = 0

    def reserve(self, size):
        address = ADDRESS + self._used
        self._used += size + -size % CACHE_LINE_BYTES
        assert self._used <= MEMORY_BYTES
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)

    def copy(self, address, size):
        """The address of a copy of some of this process's own memory."""
        copy = self.reserve(size or 1).data_ptr()
        ctypes.memmove(copy, address, size)
        return copy


class EmulatedKernels:
    """The functions of `_kernels`. A model is a process of the driver, and its sizes."""

    def __init__(self, driver, memory, processes):
        self._driver = driver
        self._memory = memory
        self._processes = processes
        self._outputs = []  # The address, its copy and the size of each that the step in progress writes.

    def create(self, instruction_set, sizes, threads):
        memory = self._memory
        sizes = memory.copy(sizes, ctypes.sizeof(structs.Sizes))
        command = [QEMU, "-cpu", WITH_DOT_PRODUCTS, self._driver, memory.file, ADDRESS, MEMORY_BYTES, sizes, threads]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        process = subprocess.Popen(list(map(str, command)), pass_fds=[memory.file], **pipes)
        return self._processes.enter_context(process), structs.Sizes.from_address(sizes)

    def run(self, model, program, spans, tokens, blocks, logits, embeddings=0, embedding_count=0):
        process, sizes = model
        operation = structs.Operation.from_address(structs.Program.from_address(program).operations)
        self._outputs.clear()
        if not ADDRESS <= program < ADDRESS + MEMORY_BYTES:
            program = self._copy_lone_operation(operation, len(tokens))
        if embeddings:  # A model's first operation takes them.
            width = structs.Embed.from_address(operation.arguments).output.count
            embeddings = self._memory.copy(embeddings, 4 * embedding_count * width)
        if logits:
            logits = self._copy_output(logits, 4 * sum(spans[2::4]) * sizes.vocabulary)
        step = [program, self._copy_array(spans), len(spans) // 4, self._copy_array(tokens), len(tokens)]
        step += [self._copy_array(blocks), len(blocks), embeddings, embedding_count, logits]
        print(*step, file=process.stdin)
        reply = process.stdout.readline()
        assert reply, f"The driver ended with status {process.wait()}."
        if reply.strip():
            raise ValueError(reply.strip())
        for output in self._outputs:
            ctypes.memmove(*output)

    def _copy_lone_operation(self, operation, rows):
        """`Kernels` keeps only the weights in an arena."""
        memory = self._memory
        if operation.kind == structs.Kind.EMBED:
            arguments = _read(structs.Embed, operation.arguments)
            arguments.table = memory.copy(arguments.table, ctypes.sizeof(structs.Matrix))
            output = arguments.output
        else:
            arguments = _read(structs.Linear, operation.arguments)
            arguments.input.values = memory.copy(arguments.input.values, 4 * rows * arguments.input.stride)
            product = arguments.products[0]
            product.matrix = memory.copy(product.matrix, ctypes.sizeof(structs.Matrix))
            output = product.output
        output.values = self._copy_output(output.values, 4 * rows * output.stride)
        operations = memory.keep_structs(structs.Operation(operation.kind, memory.keep_structs(arguments)))
        return memory.keep_structs(structs.Program(operations, 1))

    def _copy_array(self, values):
        return self._memory.copy(values.buffer_info()[0], values.itemsize * len(values))

    def _copy_output(self, address, size):
        copy = self._memory.copy(address, size)
        self._outputs.append((address, copy, size))
        return copy


def _read(struct, address):
    return struct.from_buffer_copy(struct.from_address(address))


def instruction_sets_of(driver, processor):
    lines = subprocess.check_output([QEMU, "-cpu", processor, driver], text=True).splitlines()
    return [(name, *map(int, numbers)) for name, *numbers in map(str.split, lines)]


@pytest.fixture(scope="session")
def arm_driver(tmp_path_factory):
    if not shutil.which(COMPILER[0]) or not shutil.which(QEMU):
        reason = "It needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user, or the like."
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    driver = tmp_path_factory.mktemp("arm") / "driver"
    sources = [Path(__file__).with_name("arm_driver.c"), *set(NATIVE.rglob("*.c")) - {NATIVE / "module.c"}]
    includes = [f"-I{folder}" for folder in NATIVE.glob("**/")]
    subprocess.run([*COMPILER, *FLAGS, *includes, *sources, "-lm", "-o", driver], check=True)
    return driver


@pytest.fixture(scope="session")
def arm_instruction_sets(arm_driver):
    sets = instruction_sets_of(arm_driver, WITH_DOT_PRODUCTS)
    assert [name for name, *_ in sets] == ["neon"]  # Or every test would be skipped.
    assert instruction_sets_of(arm_driver, WITHOUT_DOT_PRODUCTS) == []
    return sets


@pytest.fixture(scope="session")
def shared_memory(arm_driver):
    return SharedMemory()


@pytest.fixture(autouse=True)
def emulated_kernels(arm_driver, arm_instruction_sets, shared_memory, monkeypatch):
    with ExitStack() as processes:
        kernels = EmulatedKernels(arm_driver, shared_memory, processes)
        monkeypatch.setattr(Arena, "reserve", lambda _, size: shared_memory.reserve(size))
        monkeypatch.setattr(_kernels, "instruction_sets", lambda: arm_instruction_sets)
        monkeypatch.setattr(_kernels, "create", kernels.create)
        monkeypatch.setattr(_kernels, "run", kernels.run)
        yield
    shared_memory.clear()
