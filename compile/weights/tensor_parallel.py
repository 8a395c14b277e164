"""Splits the text model over ranks, as Megatron-LM does: by heads, by the MLP's width and by vocabulary.

The matrices that lead into attention and the MLP are column-parallel, and a rank has some of their outputs. Those that
lead out are row-parallel: a rank has some of their inputs, and its product is one part of a sum.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from compile.config.plan import Quantization, Scheme
from compile.graph.operators import Dense
from compile.models.families import Family
from compile.models.layers import Constant
from compile.weights.matrices import CPU_INT4_BLOCK, FP8_BLOCK, ROW_BLOCK, Codes
from runtime.errors import StillframeError

OUTPUTS, INPUTS = 0, 1


class Share(NamedTuple):
    """A rank's part of one of the checkpoint's matrices. One that passes the matrix's end is padded with zeros."""

    whole: tuple[int, int]
    axis: int
    start: int
    size: int

    def cut(self, x: Tensor) -> Tensor:
        """Of the matrix, or of a tensor with a value for each group or block of it, such as its scales."""
        have, whole = x.shape[self.axis], self.whole[self.axis]
        start, size = self.start * have // whole, max(1, self.size * have // whole)
        x = x.narrow(self.axis, min(start, have), max(0, min(size, have - start)))
        return x if x.shape[self.axis] == size else torch.cat([x, x.new_zeros(size - len(x), x.shape[1])])

    def cut_codes(self, codes: Codes) -> Codes:
        return Codes(*(self.cut(x).contiguous() if x.numel() else x for x in codes))


def join(shares: Sequence[Share], parts: Sequence[Iterable[Tensor]]) -> Iterator[Tensor]:
    """A matrix's rows in order, a slice at a time, from those of each rank's share."""
    if shares[0].axis == INPUTS:
        yield torch.cat([torch.cat(list(slices)) for slices in parts], 1)
        return
    done = 0
    for share, slices in zip(shares, parts, strict=True):
        for rows in slices if share.start == done else ():  # Any other repeats a KV head, or is all padding.
            yield (rows := rows[: share.whole[OUTPUTS] - done])
            done += len(rows)


def list_shares(model: Family, ranks: int, rank: int) -> dict[str, list[Share]]:
    """For each matrix of a whole, unquantized text model, a rank's share of each of its parts."""
    text, shares = model.text, {}
    kv_heads, head_dim = text.layers[0].kv_heads, text.layers[0].head_dim
    for path, matrix in text.named_modules():
        if not isinstance(matrix, Dense):
            continue
        kind, own = path.rpartition(".")[2], []
        for n, outputs in enumerate(matrix.parts):
            whole, axis = (outputs, matrix.inputs), INPUTS if kind in ("proj", "down") else OUTPUTS
            size, index = whole[axis] // ranks, rank
            if kind in ("embedding", "head"):  # Padded to whole blocks of every layout.
                size = -(-outputs // (ranks * ROW_BLOCK)) * ROW_BLOCK
            elif kind == "qkv" and n and kv_heads < ranks:  # Neighbouring ranks repeat a KV head.
                size, index = head_dim, rank * kv_heads // ranks
            own.append(Share(whole, axis, index * size, size))
        shares[path] = own
    return shares


def shares_by_stem(model: Family, ranks: int, rank: int) -> dict[str, Share]:
    """`list_shares`, under the checkpoint's names."""
    return {
        stem: share
        for path, shares in list_shares(model, ranks, rank).items()
        for stem, share in zip(model.text.sources(path, model.TEXT_ROOT), shares, strict=True)
    }


def split_model(model: Family, ranks: int, rank: int = 0) -> Family:
    """Makes a whole, unquantized model into one rank's, in place. Every rank has the same shapes, and so kernels."""
    if ranks == 1:
        return model
    text, shares = model.text, list_shares(model, ranks, rank)
    with torch.device("meta"):
        for path, parts in shares.items():
            (outputs, inputs), sizes = parts[0].whole, [part.size for part in parts]
            matrix = Dense(inputs, *sizes) if parts[0].axis == OUTPUTS else Dense(sizes[0], outputs)
            text.set_submodule(path, matrix.to(text.dtype))
        text.ranks = ranks
        text.first_id = Constant(torch.tensor([shares["embedding"][0].start], dtype=torch.float32, device="cpu"))
        for layer in text.layers:
            layer.ranks, layer.heads, layer.kv_heads = ranks, layer.heads // ranks, max(1, layer.kv_heads // ranks)
            if layer.qk_norm is not None:
                layer.qk_norm = nn.Parameter(layer.qk_norm.new_empty(layer.heads + layer.kv_heads, layer.head_dim))
    return model.requires_grad_(False)


def rank_weight_bytes(model: Family, ranks: int) -> list[int]:
    """From one rank's model. Rank 0 alone has the vision tower."""
    first, other = (sum(x.nbytes for x in module.parameters()) for module in (model, model.text))
    return [first, *[other] * (ranks - 1)]


def check_split(model: Family, quantization: Quantization, ranks: int, gpus: int | None = None) -> None:
    """Refuses a split that a whole model or the GPUs at hand do not allow, and lists those that they do."""

    def obstacle(count: int) -> str | None:
        found = _obstacle(model, quantization, count) if count > 1 else None
        if not found and gpus is not None and count > gpus:
            return f"each rank needs a GPU, and from the language stage's device on there are {gpus}"
        return found

    if cause := obstacle(ranks):
        working = [str(count) for count in range(1, model.text.layers[0].heads + 1) if not obstacle(count)]
        raise StillframeError(
            f"tensor_parallel={ranks} cannot split this model: {cause}. The values that work are: {', '.join(working)}."
        )


def _obstacle(model: Family, quantization: Quantization, ranks: int) -> str | None:
    layer = model.text.layers[0]
    if layer.heads % ranks:
        return f"its {layer.heads} attention heads do not divide by {ranks}"
    if layer.kv_heads % ranks and ranks % layer.kv_heads:
        return f"its {layer.kv_heads} KV heads can be neither divided among {ranks} ranks nor repeated on them"
    if layer.down.inputs % ranks:
        return f"its MLP's width of {layer.down.inputs} does not divide by {ranks}"
    shares = list_shares(model, ranks, 0)
    for path, schemes in quantization.items():
        for stem, share, scheme in zip(model.text.sources(path, model.TEXT_ROOT), shares[path], schemes, strict=True):
            if scheme and scheme.order:
                return "it is quantized with desc_act (actorder), which scatters each group over a matrix's inputs"
            if scheme and share.size % (unit := _unit(scheme, share.axis)):
                kind = "inputs" if share.axis == INPUTS else "outputs"
                return f"a rank would have {share.size} {kind} of {stem}, which is quantized in groups of {unit}"
    return None


def _unit(scheme: Scheme, axis: int) -> int:
    """How many inputs or outputs share a scale, or a block of the kernel's layout."""
    if axis == INPUTS:
        return scheme.group
    if scheme.source == "fp8":
        return FP8_BLOCK if scheme.activations or not scheme.by_row else 1
    return CPU_INT4_BLOCK if scheme.activations else 1
