"""Matrix products and a decoding step's attention on a CPU, by the C++ in `cpu/`, where the libraries are slower."""

import re
from pathlib import Path

import torch
from torch import Tensor

from compile.formats.cpu_int4 import CpuInt4, read_layout
from compile.formats.fp8 import Float8
from compile.formats.integers import Integers
from compile.models.matrix import Dense, Matrix
from runtime.generation import columns as at

_BF16, _INT8, _FP8, _INT4, _FP32 = range(5)
_PLAIN = {torch.bfloat16: _BF16, torch.float32: _FP32}
_STEP = 32
# Of Int4, on AVX2 and on AVX-512. The others keep PyTorch's kernel.
X86_LAYOUTS = ((32, False), (64, False))


@torch.library.custom_op("stillframe::multiply_rows", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
def _multiply_rows(x: Tensor, weights: Tensor, scales: Tensor, kind: int, group: int) -> Tensor:
    raise NotImplementedError("It exists only inside a compiled block.")


@torch.library.custom_op("stillframe::attend_tokens", mutates_args=("cache",), tags=(torch.Tag.needs_exact_strides,))
def _attend_tokens(q: Tensor, entries: Tensor, cache: Tensor, sequences: Tensor) -> Tensor:
    raise NotImplementedError("It exists only inside a compiled block.")


_attend_tokens.register_fake(lambda q, *_: q.new_empty(q.numel()))
_multiply_rows.register_fake(lambda x, weights, *_: x.new_empty(x.shape[0] * weights.shape[0]))


def inductor_settings() -> dict[str, object]:
    """Inductor writes `extern` and an operator's C declaration into the library. Ours brings its definition along."""
    values = f"PAGE = {at.PAGE}, PAGES = {at.PAGES}, LENGTH = {at.LENGTH}"
    constants = f"namespace rows {{ constexpr int {values}; }}\n#define INT4_BLOCK {read_layout()[0]}"
    folder = Path(__file__).with_name("cpu")
    main = (folder / "operators.h").read_text("utf-8")
    whole = re.sub(r'#include "(.*)"', lambda name: (folder / name[1]).read_text("utf-8"), main)
    source = f'"C++" {{\n{constants}\n{whole}}}'
    own = torch.ops.stillframe
    return {"aot_inductor.custom_ops_to_c_shims": {own.multiply_rows.default: [source], own.attend_tokens.default: []}}


def multiply_rows(x: Tensor, matrix: Matrix) -> Tensor | None:
    """x [T, inputs] → [T, outputs], both in FP32. None for a matrix that has no kernel here."""
    if matrix.inputs % _STEP or matrix.outputs % _STEP:
        return None
    if isinstance(matrix, Dense) and matrix.weight.dtype in _PLAIN:
        stored = matrix.weight, matrix.weight, _PLAIN[matrix.weight.dtype], _STEP
    elif isinstance(matrix, Float8):
        stored = matrix.codes, matrix.scales, _FP8, matrix.scheme.group
    elif isinstance(matrix, Integers) and matrix.scheme.bits == 8:
        stored = matrix.codes, matrix.scales, _INT8, matrix.scheme.group
    elif isinstance(matrix, CpuInt4) and matrix.layout in X86_LAYOUTS:
        stored = matrix.codes, matrix.scales, _INT4, matrix.scheme.group
    else:
        return None
    y: Tensor = _multiply_rows(x.contiguous(), *stored)
    return y.view(x.shape[0], matrix.outputs)


def attend_tokens(q: Tensor, k: Tensor, v: Tensor, cache: Tensor, sequences: Tensor) -> Tensor | None:
    """`Operators.attend_paged` for one token a sequence. None for a cache that has no kernel here."""
    if cache.dtype not in (torch.float32, torch.bfloat16) or q.shape[2] % 8:
        return None
    out: Tensor = _attend_tokens(q.float().contiguous(), torch.cat([k, v], 1).contiguous(), cache, sequences)
    return out.view(q.shape[0], -1).to(q.dtype)
