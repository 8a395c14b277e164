"""Paged attention, in Triton and as the runtime's operator, against plain attention over each whole sequence."""

import pytest
import torch

from compile.models.operators import Operators, Step, Turn
from runtime.generation import columns as at
from tests.support.triton_interpreter import ForOrin, attend_paged

paged = pytest.importorskip("compile.backends.kernels.paged")
PAGES = 40
# Each sequence's earlier tokens and new ones, then the sizes of the program: tokens and rows.
STEPS = {
    "decode": ([(0, 1), (16, 1), (150, 1)], 4, 4),
    "mixed": ([(47, 1), (0, 21), (35, 30)], 64, 4),
    "full": ([(0, 1), (32, 31)], 32, 2),
}


def make_step(name, heads, kv_heads, width, normed, dtype=torch.float32):
    """Pages are shuffled, and all that no sequence has written is NaN."""
    spans, size, rows = STEPS[name]
    torch.manual_seed(0)
    free, cache = torch.randperm(PAGES).tolist(), torch.full((PAGES * at.PAGE, 2, kv_heads, width), torch.nan)
    angles, qkv = torch.rand(size, width // 2) * 6, torch.randn(size, (heads + 2 * kv_heads) * width)
    turn = Turn(torch.randn(heads + kv_heads, width).to(dtype) if normed else None, 1e-6, angles.cos(), angles.sin())
    tokens, sequences = torch.full((size, at.TOKEN_COLUMNS), -1), torch.zeros(rows, at.PAGES + 16, dtype=torch.int64)
    expected, after, start = torch.zeros(size, heads * width), cache.clone(), 0
    q, k, v = turn.split(qkv, kv_heads)
    for row, (earlier, count) in zip(sequences, spans, strict=False):
        length, own = earlier + count, slice(start, start + count)
        pages = torch.tensor([free.pop() for _ in range(0, length, at.PAGE)])
        places = (pages[:, None] * at.PAGE + torch.arange(at.PAGE)).flatten()[:length]
        row[:3], row[at.PAGES :][: len(pages)] = torch.tensor([start, count, length]), pages
        tokens[own, at.PLACE] = places[earlier:]
        cache[places[:earlier]] = after[places[:earlier]] = torch.randn(earlier, 2, kv_heads, width)
        after[places[earlier:]] = torch.stack([k[own], v[own]], 1)
        queries = torch.cat([torch.zeros(earlier, heads, width), q[own]])
        expected[own] = Operators().attend_text(queries, *after[places].unbind(1), None)[earlier:].flatten(1)
        start += count
    sequences[len(spans) :, at.START] = start
    return (qkv.to(dtype), turn, cache.to(dtype), Step(tokens.int(), sequences.int())), (expected, after)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("geometry", [(4, 2, 32, True), (3, 1, 24, False)], ids=["qwen", "llama"])
def test_the_kernels_write_the_cache_and_read_only_their_own_tokens(run, name, geometry):
    inputs, expected = make_step(name, *geometry)
    found = run(attend_paged, *inputs, 4 * (name == "decode"), [16, 32, 4, 2])
    torch.testing.assert_close(found, expected, equal_nan=True, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", STEPS)
def test_so_does_the_operator(name):
    inputs, expected = make_step(name, 4, 2, 32, True)
    torch.testing.assert_close((Operators().attend_paged(*inputs, False), inputs[2]), expected, equal_nan=True)


@pytest.mark.parametrize(("name", "parts", "tiling"), [("decode", 4, [16, 64, 4, 2]), ("mixed", 0, [64, 64, 4, 3])])
def test_they_compile_for_an_orin_within_its_shared_memory(name, parts, tiling):
    (qkv, turn, cache, step), (expected, _) = make_step(name, 16, 8, 128, True, torch.float16)
    assert paged.launch(ForOrin, qkv, *turn, cache, *step, parts, tiling).shape == expected.shape
