"""The operators as TensorRT needs them.

Attention never goes through Torch-TensorRT's own converters. Those of 2.8 hold all the scores, or ignore the mask and
turn causal, and later ones refuse grouped heads or guess that a mask is causal.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_tensorrt.dynamo.conversion import dynamo_tensorrt_converter

from compile.backends.lowering import HEAD_GROUPS
from compile.graph.operators import Operators, Tree, batched, count, refine_largest, repeat_heads, unbatched
from runtime.device.backends.tensorrt import RTX, trt

HIDDEN = -30000.0
HAS_ATTENTION = hasattr(trt.INetworkDefinition, "add_attention")
# On FP16 the attention layer accumulates in FP16, and `use_fp32_acc` does not reach it. Casting its inputs to FP32 asks
# for FP32 sums in TensorRT-RTX 1.7, and crashes the builders of 1.4 to 1.6. TensorRT itself has not been tried.
WIDENS_ATTENTION = RTX and tuple(map(int, trt.__version__.split(".")[:2])) >= (1, 7)


@torch.library.custom_op("stillframe::attention", mutates_args=())
def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """TensorRT's attention layer: [1, heads, T, D], with queries already scaled."""
    return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=1.0, enable_gqa=True).contiguous()


attention.register_fake(lambda q, k, v, causal: q.new_empty(q.shape))


@dynamo_tensorrt_converter(torch.ops.stillframe.attention.default, supports_dynamic_shapes=True)
def _convert_attention(context: Any, target: Any, args: Any, kwargs: Any, name: str) -> Any:
    q, k, v, causal = args
    softmax = trt.AttentionNormalizationOp.SOFTMAX
    if hasattr(context.net, "add_attention_v2"):  # Where it exists, the other is deprecated.
        mask = trt.CausalMaskKind.UPPER_LEFT if causal else trt.CausalMaskKind.NONE
        layer = context.net.add_attention_v2(q, k, v, softmax, mask)
    else:
        layer = context.net.add_attention(q, k, v, softmax, causal)
    layer.decomposable = True  # The build then measures its scratch memory, to see whether it was fused.
    return layer.get_output(0)


class TensorRTOperators(Operators):
    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # A bias of lower rank is expanded to the output's shape, and a plan of fixed size writes all of that out.
        return functional.linear(x, weight) + bias.view(*[1] * (x.ndim - 1), -1)

    def linear_fp32(self, x: Tensor, weight: Tensor) -> Tensor:
        # For an FP32 result, TensorRT would write out the whole weight in FP32. FP16 rounds a logit of 20 to a 64th.
        if x.dtype == torch.float16:
            return functional.linear(x, weight).float()
        # As a batch of one: for a plain product, TensorRT copies a weight whose rows are also looked up.
        y = torch.bmm(x[None], weight[None].transpose(1, 2)).squeeze(0).float()
        return refine_largest(y, x, lambda ids: weight.index_select(0, ids))

    def select(self, condition: Tensor, x: Tensor, other: Tensor | int) -> Tensor:
        if x.dtype != torch.bfloat16:
            return super().select(condition, x, other)
        # The stock converter turns BF16 into integers.
        return torch.where(condition, x.float(), other.float() if isinstance(other, Tensor) else other).to(x.dtype)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        # The stock converter expands the weights to the input's shape.
        centred = x.float() - x.float().mean(-1, keepdim=True)
        normed = centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + eps)
        return (normed * weight.float() + bias.float()).to(x.dtype)

    def gelu(self, x: Tensor, approximate: str) -> Tensor:
        if x.dtype == torch.bfloat16 and approximate == "tanh":
            return super().gelu(x, approximate)  # TensorRT-RTX gives NaN for the form below.
        return super().gelu(x.float(), approximate).to(x.dtype)  # In FP16, x³ overflows above 40.

    def attend_rows(self, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, tree: Tree | None) -> Tensor:
        k, v, visible = self.seen_by(rows, k, v, tree)
        if q.shape[0] > 1:
            return self.attend(q, k, v, visible, causal=False)
        # TensorRT-RTX fails to compile one row as matrix products, so this uses sums over [T, KV heads, group, D].
        grouped = (q.float() * q.shape[2] ** -0.5).view(1, k.shape[1], -1, q.shape[2])
        weights = torch.where(visible[0][:, None, None], (grouped * k.float()[:, :, None]).sum(-1), -1e30).softmax(0)
        return (weights[..., None] * v.float()[:, :, None]).sum(0).view(q.shape).to(q.dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, causal: bool) -> Tensor:
        q = q * q.shape[2] ** -0.5
        # The attention layer would copy a mask for every head.
        if visible is None and q.dtype == torch.bfloat16 and HAS_ATTENTION:
            return unbatched(attention(batched(q), batched(k), batched(v), causal))
        if visible is None and q.dtype == torch.float16 and WIDENS_ATTENTION:
            return unbatched(attention(batched(q).float(), batched(k).float(), batched(v).float(), causal).half())

        # TensorRT fuses these products to the same kernel, and `use_fp32_acc` does reach them.
        # TensorRT-RTX 1.4 computes causal attention wrongly when it is given all the heads at once.
        whole = visible is None and not causal and HAS_ATTENTION and q.dtype == torch.float16
        parts = 1 if whole else HEAD_GROUPS
        if causal:
            visible = count(k) <= count(q)[:, None]
        bias = None if visible is None else ((visible.float() - 1) * -HIDDEN).to(q.dtype)[None, None]
        q, k, v = batched(q), batched(repeat_heads(k, q)), batched(repeat_heads(v, q))
        size, groups = math.ceil(q.shape[1] / parts), []
        for first in range(0, q.shape[1], size):
            scores = q[:, first : first + size] @ k[:, first : first + size].transpose(2, 3)
            groups.append((scores if bias is None else scores + bias).softmax(-1) @ v[:, first : first + size])
        return unbatched(torch.cat(groups, 1))
