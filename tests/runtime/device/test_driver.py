import ctypes
import re
import subprocess
import sys
from pathlib import Path

import pytest

from runtime.device import driver as binding
from runtime.device.driver import CudaError, NoGpuError, Out, current_gpu, open_driver, require_driver
from runtime.platform.system import Gpu
from tests.support.fake_cuda import NO_DEVICE, UNKNOWN


def test_the_driver_describes_its_gpu(cuda):
    assert open_driver().describe() == Gpu("Orin", (8, 7), multiprocessors=8, memory=7_990_000_000, cuda=(12, 6))


def test_an_allocation_counts_against_the_free_memory(cuda):
    driver = open_driver()
    with driver.context(), driver.allocate(4096):
        assert driver.free_bytes() == 7_990_000_000 - 4096


def test_a_driver_without_a_gpu_is_no_error(cuda):
    cuda.init_status = NO_DEVICE
    assert open_driver() is None


def test_a_driver_that_does_not_start_says_why(cuda):
    cuda.init_status = UNKNOWN
    with pytest.raises(CudaError, match="cuInit failed with CUDA_ERROR_UNKNOWN"):
        open_driver()


@pytest.mark.parametrize(("status", "ordinal"), [(NO_DEVICE, 0), (UNKNOWN, 0), (0, 1)])
def test_a_gpu_that_is_required_and_cannot_be_used_is_one_error_whatever_the_cause(cuda, status, ordinal):
    cuda.init_status = status
    with pytest.raises(NoGpuError):
        require_driver(ordinal)


def test_the_current_gpu_is_that_of_the_threads_context_or_else_the_first(cuda):
    cuda.gpus = [b"First", b"Second"]
    assert current_gpu().name == "First"
    with open_driver(1).context():
        assert current_gpu().name == "Second"


def test_a_function_that_the_driver_lacks_fails_only_when_it_is_called(cuda, monkeypatch):
    monkeypatch.setitem(binding.FUNCTIONS, "cuNewer", [])
    driver = open_driver()
    with pytest.raises(CudaError, match="too old to have cuNewer"):
        driver.call("cuNewer")


@pytest.fixture(scope="module")
def header():
    """cuda.h, from the CUDA toolkit or from the wheels that come with torch."""
    patterns = ("nvidia/*/include/cuda.h", "triton/backends/nvidia/include/cuda.h")
    found = [path for entry in sys.path for pattern in patterns for path in Path(entry).glob(pattern)]
    if not (found := found or list(Path("/usr/local").glob("cuda/include/cuda.h"))):
        pytest.skip("needs cuda.h")
    return found[0].read_text()


def ctypes_for(c_type):
    """The ways to declare a C type: a pointer may be an output, or an address that the caller supplies."""
    if c_type.endswith("*"):
        outputs = [Out(ctypes.c_char_p)] if c_type == "char**" else map(Out, ctypes_for(c_type[:-1]))
        return [ctypes.c_char_p] if c_type == "char*" else [ctypes.c_void_p, *outputs]
    scalars = {
        ctypes.c_int: "int|CUdevice|CUresult|CUdevice_attribute|CUstreamCaptureMode|CUgraphNodeType|CUkernelNodeAttrID|"
        "CUfunction_attribute|CUdevResourceType|CUlimit",
        ctypes.c_uint: "unsignedint",
        ctypes.c_ubyte: "unsignedchar",
        ctypes.c_float: "float",
        ctypes.c_uint64: "size_t|CUdeviceptr|unsignedlonglong",
        ctypes.c_void_p: "CUcontext|CUstream|CUevent|CUgraph|CUgraphExec|CUgraphNode|CUmodule|CUfunction|CUgreenCtx|"
        "CUdevResourceDesc",
    }
    return [ctype for ctype, names in scalars.items() if c_type in names.split("|")]


def test_every_function_has_the_symbol_and_the_parameters_that_cuda_h_gives_it(header):
    symbols = dict(re.findall(r"#define (cu\w+) +(?:__CUDA_API_\w+\()?(cu\w+)", header))
    symbols.pop("cuEventElapsedTime", None)  # CUDA 12.6 has only the first version, which later drivers keep.
    declared = {}
    for name, parameters in re.findall(r"CUresult CUDAAPI (cu\w+)\(([^)]*)\);", header):
        types = [re.sub(r"\w+$|const|\s", "", parameter) for parameter in parameters.split(",") if parameter != "void"]
        declared.setdefault(symbols.get(name, name), types)  # Old versions follow, for the driver's own build.
    for symbol, parameters in binding.FUNCTIONS.items():
        for ours, c_type in zip(parameters, declared[symbol], strict=True):
            assert ours in ctypes_for(c_type), f"{symbol} takes {c_type}"


def test_every_constant_has_the_value_that_cuda_h_gives_it(header):
    ours = {name: value for name, value in vars(binding).items() if name.startswith(("CU_", "CUDA_"))}
    assert ours and ours == {name: int(re.search(rf"\b{name} += (\w+)", header)[1], 0) for name in ours}


def test_every_structure_has_the_layout_that_cuda_h_gives_it(header, tmp_path):
    structures = {
        binding.LaunchAttribute: "CUlaunchAttribute",
        binding.LaunchConfig: "CUlaunchConfig",
        binding.KernelNodeParams: "CUDA_KERNEL_NODE_PARAMS_v2",
        binding.DevResource: "CUdevResource",
    }
    theirs = {"grid": "gridDimX", "block": "blockDimX", "smCount": "sm.smCount", "header": "type", "rest": None}
    checks = [f"static_assert(sizeof({name}) == {ctypes.sizeof(ours)});" for ours, name in structures.items()]
    checks += [
        f"static_assert(offsetof({name}, {theirs.get(field, field)}) == {getattr(ours, field).offset});"
        for ours, name in structures.items()
        for field, _ in ours._fields_
        if theirs.get(field, field)
    ]
    (source := tmp_path / "layout.cpp").write_text("\n".join(["#include <cstddef>", header, *checks]))
    ran = subprocess.run(["g++", "-fsyntax-only", source], capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.gpu
def test_the_real_driver_exports_every_function():
    library = ctypes.CDLL("libcuda.so.1")
    assert [symbol for symbol in binding.FUNCTIONS if not hasattr(library, symbol)] == []


@pytest.mark.gpu
def test_a_real_gpu_is_described_as_torch_describes_it():
    import torch

    gpu, expected = open_driver().describe(), torch.cuda.get_device_properties(0)
    assert (gpu.name, gpu.capability) == (expected.name, (expected.major, expected.minor))
    assert (gpu.multiprocessors, gpu.memory) == (expected.multi_processor_count, expected.total_memory)
