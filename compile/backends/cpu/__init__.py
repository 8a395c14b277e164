"""Inductor's operators on a CPU. The C++ in this folder multiplies and attends where the libraries are slower."""

import math
import re
from pathlib import Path

import torch
from torch import Tensor

from compile.config.buckets import FEW_ROWS
from compile.config.hardware import choose_dtype
from compile.graph.operators import Dense, Matrix, Operators, Rotary, Step
from compile.weights.matrices import CpuInt4Matrix, Fp8Matrix, IntMatrix, QuantizedMatrix, read_layout
from runtime.package import columns as at

_BF16, _INT8, _FP8, _INT4, _FP32, _FP8_ROWS = range(6)
_PLAIN = {torch.bfloat16: _BF16, torch.float32: _FP32}
_STEP = 32
# PyTorch's Int4 layouts on AVX2 and AVX-512. Any other layout keeps PyTorch's kernel.
X86_LAYOUTS = ((32, False), (64, False))


@torch.library.custom_op("stillframe::multiply_rows", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _multiply_rows(x: Tensor, weights: Tensor, scales: Tensor, kind: int, group: int) -> Tensor:
    raise NotImplementedError("It exists only inside a compiled block.")


@torch.library.custom_op("stillframe::attend_tokens", mutates_args=("cache",), tags=(torch.Tag.needs_exact_strides,))
def _attend_tokens(q: Tensor, entries: Tensor, cache: Tensor, sequences: Tensor) -> Tensor:
    raise NotImplementedError("It exists only inside a compiled block.")


_attend_tokens.register_fake(lambda q, *_: q.new_empty(q.numel()))
_multiply_rows.register_fake(lambda x, weights, *_: x.new_empty(x.shape[0] * weights.shape[0]))


def custom_op_options() -> dict[str, object]:
    """Inlines our C++. Inductor pastes `extern` and an operator's C declaration, and ours includes the definition."""
    values = f"PAGE = {at.PAGE}, PAGES = {at.PAGES}, LENGTH = {at.LENGTH}"
    constants = f"namespace rows {{ constexpr int {values}; }}\n#define INT4_BLOCK {read_layout()[0]}"
    folder = Path(__file__).parent
    main = (folder / "operators.h").read_text("utf-8")
    whole = re.sub(r'#include "(.*)"', lambda name: (folder / name[1]).read_text("utf-8"), main)
    source = f'"C++" {{\n{constants}\n{whole}}}'
    own = torch.ops.stillframe
    # Private API: torch 2.8 to 2.14.
    return {"aot_inductor.custom_ops_to_c_shims": {own.multiply_rows.default: [source], own.attend_tokens.default: []}}


def multiply_rows(x: Tensor, matrix: Matrix) -> Tensor | None:
    """x [T, inputs] → [T, outputs], both in FP32. None for a matrix that has no kernel here."""
    if matrix.inputs % _STEP or matrix.outputs % _STEP:
        return None
    if isinstance(matrix, Dense) and matrix.weight.dtype in _PLAIN:
        stored = matrix.weight, matrix.weight, _PLAIN[matrix.weight.dtype], _STEP
    elif isinstance(matrix, Fp8Matrix):
        stored = matrix.codes, matrix.scales, _FP8_ROWS if matrix.scheme.by_row else _FP8, matrix.block[1]
    elif isinstance(matrix, IntMatrix) and matrix.scheme.bits == 8:
        stored = matrix.codes, matrix.scales, _INT8, matrix.scheme.group
    elif isinstance(matrix, CpuInt4Matrix) and matrix.layout in X86_LAYOUTS:
        stored = matrix.codes, matrix.scales, _INT4, matrix.scheme.group
    else:
        return None
    y: Tensor = _multiply_rows(x.contiguous(), *stored)
    return y.view(x.shape[0], matrix.outputs)


def attend_tokens(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, sequences: Tensor) -> Tensor | None:
    """`Operators.attend_paged` for a decode step. None for a KV cache that has no kernel here."""
    if cache.dtype not in (torch.float32, torch.bfloat16) or q.shape[2] % 8:
        return None
    out: Tensor = _attend_tokens(q.float().contiguous(), torch.cat([k, v], 1).contiguous(), cache, sequences)
    return out.view(q.shape[0], -1).to(q.dtype)


class CpuOperators(Operators):
    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        if (product := self._own(x, matrix)) is not None:
            return product.to(x.dtype)
        if self.rows(x) > FEW_ROWS and _emulated(x):
            if isinstance(matrix, Dense):
                matrix = Dense(matrix.inputs, matrix.outputs, weight=matrix.weight.float())
            return super().multiply(x.float(), matrix).to(x.dtype)
        if self.rows(x) > 1 or isinstance(matrix, CpuInt4Matrix) or not isinstance(matrix, (Dense, QuantizedMatrix)):
            return super().multiply(x, matrix)
        # Written as a sum, this compiles to one loop over the stored weight, which beats the libraries' kernels.
        weight = matrix.weight.float() if isinstance(matrix, Dense) else matrix.dequantize(slice(0, matrix.outputs))
        return (x.float() * weight).sum(1)[None].to(x.dtype)

    def multiply_fp32(self, x: Tensor, matrix: Matrix) -> Tensor:
        # No library gives FP32 sums of 16-bit operands, so our C++ takes those at any number of rows.
        narrow = isinstance(matrix, Dense) and x.dtype != torch.float32
        if (product := multiply_rows(x.float(), matrix) if narrow else self._own(x, matrix)) is not None:
            return product
        return self.multiply(x.float(), matrix) if narrow and self.rows(x) == 1 else super().multiply_fp32(x, matrix)

    def attend_paged(self, qkv: Tensor, rotary: Rotary, cache: Tensor, step: Step, decode: bool) -> Tensor:
        if decode:
            attended = attend_tokens(*self.split_heads(qkv, rotary, cache.shape[2]), cache, step.sequences)
            if attended is not None:
                return attended
        return super().attend_paged(qkv, rotary, cache, step, decode)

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
        """The product by our C++, or None where a library is faster.

        For many rows, that is off x86, on a CPU with BF16 instructions, and for unquantized FP32 on AVX-512.
        """
        widened = isinstance(matrix, QuantizedMatrix) or _emulated(x)
        few = self.rows(x) <= (FEW_ROWS if widened else 1)
        kinds = ("AVX2", "AVX512") if widened else ("AVX2",)
        tuned = torch.backends.cpu.get_cpu_capability() in kinds and choose_dtype("auto", "cpu") == "float32"
        return multiply_rows(x.float(), matrix) if few or tuned else None


def _emulated(x: Tensor) -> bool:
    """Whether this CPU only emulates products in x's dtype. Upcasting both sides is then several times faster."""
    return x.dtype not in (torch.float32, getattr(torch, choose_dtype("auto", "cpu")))
