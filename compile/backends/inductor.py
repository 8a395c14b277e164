"""Compiles a block with AOTInductor, for a GPU or a CPU."""

import fcntl
import importlib.util
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from compile.backends import cpu_rows
from compile.formats.cpu_int4 import CpuInt4
from compile.formats.packed import Packed
from compile.hardware import choose_dtype
from compile.models.matrix import Dense, Matrix
from compile.models.operators import Operators, Step, Turn
from compile.tracing.blocks import Block
from compile.tracing.buckets import FEW_ROWS

SUFFIX = ".pt2"
GENERATES = UNPACKS = True


class CpuOperators(Operators):
    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        if (product := self._own(x, matrix)) is not None:
            return product.to(x.dtype)
        if self.rows(x) > FEW_ROWS and _emulated(x):
            if isinstance(matrix, Dense):
                matrix = Dense(matrix.inputs, matrix.outputs, weight=matrix.weight.float())
            return super().multiply(x.float(), matrix).to(x.dtype)
        if self.rows(x) > 1 or isinstance(matrix, CpuInt4) or not isinstance(matrix, (Dense, Packed)):
            return super().multiply(x, matrix)
        # As a sum it becomes one loop over the stored weight, which is faster than the libraries' kernels.
        weight = matrix.weight.float() if isinstance(matrix, Dense) else matrix.expand(slice(0, matrix.outputs))
        return (x.float() * weight).sum(1)[None].to(x.dtype)

    def attend_paged(self, qkv: Tensor, turn: Turn, cache: Tensor, step: Step, decode: bool) -> Tensor:
        if decode:
            attended = cpu_rows.attend_tokens(*turn.split(qkv, cache.shape[2]), cache, step.sequences)
            if attended is not None:
                return attended
        return super().attend_paged(qkv, turn, cache, step, decode)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        matrix = Dense(weight.shape[1], weight.shape[0], weight=weight)
        if (product := self._own(x.flatten(0, -2), matrix)) is not None:
            return (product.view(*x.shape[:-1], -1) + bias).to(x.dtype)
        if _emulated(x):
            return super().linear(x.float(), weight.float(), bias.float()).to(x.dtype)
        return super().linear(x, weight, bias)

    def gelu(self, x: Tensor, approximate: str) -> Tensor:
        if approximate != "tanh":
            return super().gelu(x, approximate)
        # The same function, as (1 + tanh u) / 2 is sigmoid 2u. A CPU's vector exp is much faster than its tanh.
        wide = x.float()
        return (wide * torch.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * wide**3))).to(x.dtype)

    def _own(self, x: Tensor, matrix: Matrix) -> Tensor | None:
        """Many rows go to a library off x86, where the CPU has BF16, and for plain FP32 on AVX-512."""
        widened = isinstance(matrix, Packed) or _emulated(x)
        few = self.rows(x) <= (FEW_ROWS if widened else 1)
        kinds = ("AVX2", "AVX512") if widened else ("AVX2",)
        tuned = torch.backends.cpu.get_cpu_capability() in kinds and choose_dtype("auto", "cpu") == "float32"
        return cpu_rows.multiply_rows(x.float(), matrix) if few or tuned else None


def _emulated(x: Tensor) -> bool:
    """Whether this CPU lacks products in its type. Widening both sides is then several times faster."""
    return x.dtype not in (torch.float32, getattr(torch, choose_dtype("auto", "cpu")))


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


@contextmanager
def _arrays_always_declared() -> Iterator[None]:
    """torch 2.11 remembers where it declared a C array by the `id` of a short-lived object.

    When another takes that address, the C++ does not compile. So all of them are kept alive.
    """
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    declare, kept = CppWrapperCpu.codegen_int_array_var, []

    def keeping(*arguments: Any, **keywords: Any) -> str:
        kept.append((arguments, keywords))
        return declare(*arguments, **keywords)

    with mock.patch.object(CppWrapperCpu, "codegen_int_array_var", keeping):
        yield


def lower(block: Block, device: str, path: Path) -> str:
    from torch._inductor import aoti_compile_and_package
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    settings: dict[str, object] = {
        "compile_threads": 1,  # Blocks are lowered side by side instead, as far as memory allows.
        "shape_padding": False,  # It would copy a weight on every call.
    }
    ops: Operators = CpuOperators(block.rows)
    remark = ""
    if device == "cuda":
        from compile.backends.gpu_operators import tuned_operators

        ops, remark = tuned_operators(block)
        # The C++ only launches kernels, once, into a graph. Probing the CPU's vector units would take a minute.
        settings |= {"cpp.vec_isa_ok": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
    else:  # Without dynamic threads, kernels keep the number that the build had.
        settings |= {"cpp.dynamic_threads": True, **cpu_rows.inductor_settings()}
    # Two builds that compile the same block at once share its files in the cache, and one may package half of one.
    with Path(cache_dir(), f"stillframe-{block.name}.lock").open("w") as lock, _arrays_always_declared():
        fcntl.flock(lock, fcntl.LOCK_EX)
        aoti_compile_and_package(block.export(device, ops), package_path=str(path), inductor_configs=settings)
    torch.compiler.reset()
    return remark
