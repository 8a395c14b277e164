"""Runs Triton kernels on a GPU, or in Triton's interpreter. That takes a process, as it cannot be switched off."""

import contextlib
import functools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.support.ptx_emulator import Emulator

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ORIN_SHARED_BYTES = 163 * 1024


@contextlib.contextmanager
def runner(device):
    """Yields `run(function, *arguments)`, for one of this module's functions. Tensors go in and out on the CPU."""
    if device == "cuda":
        yield functools.partial(_on, "cuda")
        return
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin) as pool:
        yield lambda *call: pool.submit(_on, "cpu", *call).result()


def _begin():
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor  # A patch for Triton 3.4 to 3.8.

    def patched(tensor, *rest):
        original(tensor, *rest)
        tensor.__index__ = lambda self: self.handle.data.item()  # Its own calls int(), which numpy 2.4 refuses.

    interpreter._patch_lang_tensor = patched
    interpreter.InterpreterBuilder.create_inline_asm = Emulator()
    convert = interpreter._convert_float

    def rounded(values, source, target, mode):  # Its own loses the carry where FP8 rounds up to a power of two.
        if source.is_fp32() and target.is_fp8e4nv():
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return convert(values, source, target, mode)

    interpreter._convert_float = rounded


def _on(device, function, *arguments):
    result = function(*tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), arguments))
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, result)


def attend(qkv, heads, mask, causal, tiling, indices=None):
    from compile.backends.kernels import flash

    q, k, v = qkv.split(heads, -2)
    return flash.launch(flash.kernel, q if indices is None else q[indices], k, v, mask, causal, tiling, indices)


def multiply(*arguments):
    from compile.backends.kernels import matmul

    return matmul.launch(matmul.kernel, *arguments)


def multiply_with_tma(*arguments):
    from compile.backends.kernels import persistent

    return persistent.launch(persistent.persistent_kernel, *arguments)


def row_by_row(name, *arguments):
    """With the arguments, which it may write to."""
    from compile.backends.kernels import rowwise

    kernel = {"rms_norm": rowwise.norm_kernel, "rotate": rowwise.rotary_kernel, "splice": rowwise.splice_kernel}[name]
    return getattr(rowwise, f"launch_{name}")(kernel, *arguments), arguments


def project(x, *arguments):
    from compile.backends.kernels import linear

    return linear.launch(lambda kernel: kernel, x, *arguments)


def project_one_token(*arguments):
    from compile.backends.kernels import gemv

    return gemv.launch(gemv.one_token, *arguments)


def multiply_integers(*arguments):
    from compile.backends.kernels import int_matmul

    return int_matmul.launch(int_matmul.int_matmul_kernel, *arguments)


def multiply_fp8(*arguments):
    from compile.backends.kernels import fp8

    return fp8.launch(fp8.fp8_kernel, *arguments)


def dequantize(*arguments):
    from compile.backends.kernels import quantized

    return quantized.launch_dequantize(quantized.dequantize_kernel, *arguments)


def attend_paged(qkv, rotary, cache, step, *options):
    from compile.backends.kernels import paged

    return *paged.launch(lambda kernel: kernel, qkv, *rotary, cache, *step, *options), cache


def sample_in_triton(logits, sequences, state):
    from compile.backends.kernels import sampler

    return sampler.launch(lambda kernel: kernel, logits, sequences, *state), state


class ForOrin:
    """In place of a kernel: compiles it for SM 8.7 when it is launched, which needs no GPU."""

    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        return self._compile

    def _compile(self, *arguments, num_warps=4, num_stages=3, **constants):
        import triton
        from triton.backends.compiler import GPUTarget

        names = {
            torch.float16: "*fp16",
            torch.bfloat16: "*bf16",
            torch.float32: "*fp32",
            torch.int32: "*i32",
            torch.uint8: "*u8",
        }
        types = [names[x.dtype] if isinstance(x, torch.Tensor) else "i32" for x in arguments]
        signature = dict(zip(self._kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(n,): [["tt.divisibility", 16]] for n, kind in enumerate(types) if kind.startswith("*")}
        source = triton.compiler.ASTSource(self._kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", 87, 32), {"num_warps": num_warps, "num_stages": num_stages})
        assert ".target sm_87" in compiled.asm["ptx"] and compiled.metadata.shared <= ORIN_SHARED_BYTES
        return compiled
