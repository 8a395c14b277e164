"""Compiles a block with AOTInductor, for a GPU or a CPU."""

import fcntl
import importlib.util
import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch

from compile.backends import inductor_patches as patches
from compile.backends.cpu import CpuOperators, custom_op_options
from compile.graph.blocks import Block
from compile.graph.operators import Operators

SUFFIX = ".pt2"
GENERATES = UNPACKS = True

# Private API, torch 2.8 to 2.14: these options, and everything that this module imports from `torch._inductor`.
OPTIONS: dict[str, object] = {
    "compile_threads": 1,  # Blocks are compiled in parallel instead, as far as memory allows.
    "shape_padding": False,  # It would copy a weight on every call.
}
# The C++ only launches kernels, once, into a CUDA graph. Probing the CPU's vector units would take a minute.
GPU_OPTIONS: dict[str, object] = {"cpp.vec_isa_ok": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
CPU_OPTIONS = {"cpp.dynamic_threads": True}  # Otherwise kernels keep the build's number of threads.


def obstacle(device: str) -> str | None:
    if not shutil.which(os.environ.get("CXX", "g++")):
        return "it needs a C++ compiler to build, though not to serve. Install g++ (sudo apt install g++), or set CXX"
    if device == "cuda":
        from torch.utils.cpp_extension import CUDA_HOME

        if not importlib.util.find_spec("triton"):
            return "it needs Triton on a GPU. Run: pip install triton"
        if not CUDA_HOME:
            return "it needs the CUDA toolkit's headers to build. Install the toolkit, or set CUDA_HOME"
    return None


def lower(block: Block, device: str, path: Path) -> str:
    if device != "cuda":
        compile_block(block, device, CpuOperators(block.rows), CPU_OPTIONS | custom_op_options(), path)
        return ""
    from compile.backends.gpu import GpuOperators

    compile_block(block, device, ops := GpuOperators(block, libraries=True), GPU_OPTIONS, path)
    return "; ".join(ops.remarks)


def compile_block(block: Block, device: str, ops: Operators, options: Mapping[str, object], path: Path) -> None:
    from torch._inductor import aoti_compile_and_package
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    # Two builds that compile the same block at once share files in Inductor's cache, and one may package a half-written
    # file.
    with Path(cache_dir(), f"stillframe-{block.name}.lock").open("w") as lock, ExitStack() as patched:
        fcntl.flock(lock, fcntl.LOCK_EX)
        patched.enter_context(patches.arrays_always_declared())
        if device == "cuda":
            patched.enter_context(patches.scratch_for_every_program())
            patched.enter_context(patches.register_limits())
            patched.enter_context(patches.assembly_writes_no_input())
        exported = block.export(device, ops)
        aoti_compile_and_package(exported, package_path=str(path), inductor_configs={**OPTIONS, **options})
    torch.compiler.reset()
