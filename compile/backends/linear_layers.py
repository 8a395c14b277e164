"""Turns a block's linear layers into `Product`s on a GPU, with what each fuses."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from compile.backends.kernels import fp8, quantized, rowwise
from compile.backends.products import Product, Stored, stored_as
from compile.config.buckets import FEW_ROWS
from compile.graph.operators import Dense, Matrix, Norm, Operators
from compile.weights.matrices import Fp8Matrix, IntMatrix, QuantizedMatrix, Reordered

# The most weights to dequantize at once. Every decoder matrix is smaller, and an LM head goes in slices.
_MAX_DEQUANTIZED = 128 << 20


class LinearOperators(Operators):
    """With `libraries`, many rows go to cuBLAS, on weights that are dequantized first if need be.

    For integers in FP16, and FP8 on FP8 tensor cores, cuBLAS is only one candidate. For a 16-bit LM head it is none, as
    Inductor cannot ask it for an FP32 result in every supported torch.
    """

    def __init__(self, rows: int, libraries: bool) -> None:
        super().__init__(rows)
        self.libraries = libraries

    def compute(self, call: Any) -> Any:
        """Gives the result of a `Product`, or of another call whose kernel is autotuned."""
        raise NotImplementedError

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return super().linear(x, weight, bias) if self.libraries else self._biased(x, weight, bias)

    def linear_residual(self, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        if self.libraries:
            return super().linear_residual(x, weight, bias, residual)
        return self._biased(x, weight, bias, residual=residual.contiguous())

    def gelu_linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if self.libraries:
            # Private API, torch 2.8 to 2.14. On a GPU it is cuBLASLt's GELU epilogue, which is the tanh form.
            return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)
        return self._biased(x, weight, bias, "gelu")

    def project(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        if self.uses_fp8(x, matrix):
            fused = not gated
        else:
            in_registers = isinstance(matrix, IntMatrix) and x.dtype == torch.float16  # As `int_matmul` dequantizes.
            fused = self.rows(x) <= FEW_ROWS or not self.libraries or in_registers
        if not fused or not isinstance(matrix, (Dense, QuantizedMatrix, Reordered)):
            return super().project(x, matrix, norm, gated, residual)
        y: Tensor = self.compute(self._product(x, matrix, x.dtype, norm, gated, residual))
        return y

    def feed_forward(self, x: Tensor, norm: Norm, gate_up: Matrix, down: Matrix, residual: Tensor | None) -> Tensor:
        if not (self.uses_fp8(x, gate_up) and self.uses_fp8(x, down)):
            return super().feed_forward(x, norm, gate_up, down, residual)
        codes, scales = self.compute(self._product(x, gate_up, x.dtype, norm, gated=True))
        return self.project_fp8(codes, scales, down, x.dtype, residual)

    def project_fp8(
        self, codes: Tensor, scales: Tensor, matrix: Matrix, dtype: torch.dtype, residual: Tensor | None
    ) -> Tensor:
        """`project` for activations that their producer has rounded."""
        assert isinstance(matrix, Fp8Matrix)
        y: Tensor = self.compute(Product(codes, stored_as(matrix), dtype, residual=residual, x_scales=scales))
        return y

    def logits(self, x: Tensor, head: Matrix, norm: Norm) -> Tensor:
        if x.dtype == torch.float32:
            return self.project(x, head, norm)
        if not isinstance(head, (Dense, QuantizedMatrix, Reordered)):
            return super().logits(x, head, norm)
        y: Tensor = self.compute(self._product(x, head, torch.float32, norm))
        return y

    def multiply_fp32(self, x: Tensor, matrix: Matrix) -> Tensor:
        if not isinstance(matrix, (Dense, QuantizedMatrix)):
            return super().multiply_fp32(x, matrix)
        y: Tensor = self.compute(self._product(x, matrix, torch.float32))
        return y

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        if self.uses_fp8(x, matrix):
            return self.project(x, matrix)
        if not isinstance(matrix, QuantizedMatrix):
            return super().multiply(x, matrix)
        codes, scales, kind, group = stored_as(matrix)
        assert scales is not None
        band, whole = matrix.outputs // len(scales), slice(0, matrix.outputs)  # A band shares a row of scales.
        parts = []
        for rows in matrix.slices() if matrix.outputs * matrix.inputs > _MAX_DEQUANTIZED else [whole]:
            own = scales[rows.start // band : rows.stop // band]
            parts.append(functional.linear(x, quantized.dequantize(codes[rows], own, kind, group, x.dtype)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def uses_fp8(self, x: Tensor, matrix: Matrix) -> bool:
        return isinstance(matrix, Fp8Matrix) and matrix.uses_fp8_activations(self.rows(x))

    def _biased(
        self, x: Tensor, weight: Tensor, bias: Tensor, activation: str = "none", residual: Tensor | None = None
    ) -> Tensor:
        product = Product(x.flatten(0, -2).contiguous(), Stored(weight), x.dtype, None, bias, activation, residual)
        return torch.unflatten(self.compute(product), 0, x.shape[:-1])

    def _product(
        self,
        x: Tensor,
        matrix: Matrix,
        dtype: torch.dtype,
        norm: Norm | None = None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Product:
        """Many rows get their norm here, in one kernel with their rounding to FP8 if they have that."""
        if isinstance(matrix, Reordered):  # Permuting the inputs does not change their RMS.
            norm = norm and Norm(norm.weight.index_select(0, matrix.order), norm.eps)
            x, matrix = x.index_select(1, matrix.order), matrix.inner
        assert isinstance(matrix, (Dense, QuantizedMatrix))
        x, activation = x.contiguous(), "swiglu" if gated else "none"
        product = Product(x, stored_as(matrix), dtype, activation=activation, residual=residual)
        if self.rows(x) <= FEW_ROWS:
            return product._replace(norm=norm, few=self.rows(x))
        if self.uses_fp8(x, matrix) and dtype == x.dtype:
            codes, scales = fp8.quantize(x, *(norm or (None, 0.0)), False)
            return product._replace(x=codes, x_scales=scales)
        return product._replace(x=rowwise.rms_norm(x, *norm)) if norm else product
