"""Paged attention, in Triton and as the runtime's operator, against plain attention over each whole sequence."""

import copy

import pytest
import torch

from compile.graph.operators import Operators, Rotary, Step
from compile.weights.matrices import quantize_fp8
from runtime.device.operators import decode, encode
from runtime.package import columns as at
from tests.support.triton_interpreter import ForOrin, attend_paged, runner

paged = pytest.importorskip("compile.backends.kernels.paged")
PAGES = 48
# Each sequence's earlier tokens and new ones, then the sizes of the program: tokens and rows.
STEPS = {
    "decode": ([(0, 1), (16, 1), (150, 1)], 4, 4),
    "mixed": ([(47, 1), (0, 1), (130, 1), (0, 21), (35, 30)], 64, 6),
    "long": ([(5, 75)], 80, 1),
    "full": ([(0, 1), (32, 31)], 32, 2),
}
CROWDED = ([(n % 3, 9 if n in (31, 32) else 1) for n in range(35)], 64, 40)


def in_fp8(x):
    """Four significant bits, down to a step of 2 ** -16 of the power of two below a head's largest value."""
    least = x.abs().amax(-1, keepdim=True).log2().floor() - 16
    step = torch.maximum(x.abs().log2().floor() - 3, least).exp2()
    return (x / step).round() * step


def make_step(name, heads, kv_heads, width, normed, dtype=torch.float32, fp8=False):
    """Pages are shuffled, and all that no sequence has written is NaN."""
    spans, size, rows = CROWDED if name == "crowded" else STEPS[name]
    torch.manual_seed(0)
    free, cache = torch.randperm(PAGES).tolist(), torch.full((PAGES * at.PAGE, 2, kv_heads, width), torch.nan)
    angles, qkv = torch.rand(size, width // 2) * 6, torch.randn(size, (heads + 2 * kv_heads) * width)
    rotary = Rotary(
        torch.randn(heads + kv_heads, width).to(dtype) if normed else None, 1e-6, angles.cos(), angles.sin()
    )
    tokens, sequences = torch.full((size, at.TOKEN_COLUMNS), -1), torch.zeros(rows, at.PAGES + 16, dtype=torch.int64)
    expected, after, start = torch.zeros(size, heads * width), cache.clone(), 0
    q, k, v = Operators().split_heads(qkv, rotary, kv_heads)
    for row, (earlier, count) in zip(sequences, spans, strict=False):
        length, own = earlier + count, slice(start, start + count)
        pages = torch.tensor([free.pop() for _ in range(0, length, at.PAGE)])
        places = (pages[:, None] * at.PAGE + torch.arange(at.PAGE)).flatten()[:length]
        row[:3], row[at.PAGES :][: len(pages)] = torch.tensor([start, count, length]), pages
        tokens[own, at.CACHE_SLOT] = places[earlier:]
        cache[places[:earlier]] = after[places[:earlier]] = torch.randn(earlier, 2, kv_heads, width)
        after[places[earlier:]] = torch.stack([k[own], v[own]], 1)
        if fp8:
            after[places] = in_fp8(after[places])
        queries = torch.cat([torch.zeros(earlier, heads, width), q[own]])
        expected[own] = Operators().attend_text(queries, *after[places].unbind(1), None)[earlier:].flatten(1)
        start += count
    sequences[len(spans) :, at.START] = start
    cache = encode(cache, torch.uint8) if fp8 else cache.to(dtype)
    return (qkv.to(dtype), rotary, cache, Step(tokens.int(), sequences.int())), (expected, after)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("geometry", [(4, 2, 32, True), (3, 1, 24, False)], ids=["qwen", "llama"])
@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
def test_the_kernels_write_the_cache_and_read_only_their_own_tokens(run, name, geometry, fp8):
    inputs, expected = make_step(name, *geometry, fp8=fp8)
    out, _, cache = run(
        attend_paged, *inputs, name == "decode", [4, 32, 4, 2] if name == "decode" else [16, 32, 4, 2, 0, 0]
    )
    torch.testing.assert_close((out, decode(cache, out.dtype)), expected, equal_nan=True, atol=1e-4, rtol=1e-4)


def test_a_tile_finds_its_sequence_among_more_than_a_warp_can_search_at_once(run):
    inputs, (expected, _) = make_step("crowded", 2, 1, 16, False)
    out, *_ = run(attend_paged, *inputs, False, [16, 32, 4, 2, 0, 0])
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "tiling"), [("decode", [4, at.PAGE, 1, 1]), ("mixed", [16, 32, 2, 2, 0, 2])], ids=str)
@pytest.mark.parametrize(("geometry", "fp8"), [((3, 1, 64, False), False), ((2, 2, 128, True), True)], ids=str)
def test_so_do_those_that_load_mma_fragments_themselves(run, name, tiling, geometry, fp8):
    """The operator rounds the new keys to FP16 as they do, so that they get the same FP8 codes."""
    inputs, _ = make_step(name, *geometry, torch.float16, fp8)
    out, *_ = run(attend_paged, *inputs, name == "decode", tiling)
    torch.testing.assert_close(out, Operators().attend_paged(*inputs, False), atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize(("name", "tiling"), [("decode", [4, at.PAGE, 1, 1]), ("mixed", [32, 32, 4, 2, 0, 4])], ids=str)
def test_the_result_can_be_rounded_to_fp8_with_a_scale_for_each_head(run, request, name, tiling):
    if request.node.get_closest_marker("gpu") and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("This GPU has no FP8 arithmetic.")
    inputs, _ = make_step(name, 2, 1, 128, True, torch.float16)
    codes, scales, _ = run(attend_paged, *inputs, name == "decode", tiling, True)
    expected = Operators().attend_paged(*inputs, False).float()
    torch.testing.assert_close(scales.T, quantize_fp8(expected)[1], atol=0, rtol=5e-3)
    values = codes.float() * scales.T.repeat_interleave(128, 1)
    torch.testing.assert_close(values, expected, atol=4e-3, rtol=2**-4 + 4e-3)  # Half a step of E4M3.


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "fp8"), [("decode", False), ("mixed", False), ("mixed", True)])
def test_so_does_every_tiling_that_a_build_may_choose(name, fp8):
    inputs, _ = make_step(name, 16, 2, 128, True, torch.float16, fp8)
    for tiling in paged.tilings(inputs[0], inputs[2], 128, 32, name == "decode", 132):
        with runner("cuda") as run:
            out, *_ = run(attend_paged, *inputs, name == "decode", tiling)
        torch.testing.assert_close(out, Operators().attend_paged(*copy.deepcopy(inputs), False), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
def test_so_does_the_operator(name, fp8):
    inputs, expected = make_step(name, 4, 2, 32, True, fp8=fp8)
    out = Operators().attend_paged(*inputs, False)
    torch.testing.assert_close((out, decode(inputs[2], out.dtype)), expected, equal_nan=True)


def test_an_fp8_cache_clips_nothing_and_keeps_an_overflow():
    entries = torch.randn(5, 2, 3, 8) * torch.logspace(-12, 12, 5)[:, None, None, None]
    entries[0, 0, 0], entries[1, 0, 0, 0], entries[1, 1, 0, 0] = 0, torch.inf, torch.nan
    held = decode(encode(entries, torch.uint8), torch.float32)
    assert not held[0, 0, 0].any() and not held[1, :, 0, 0].isfinite().any()
    assert torch.equal(held[2:], in_fp8(entries[2:]))


@pytest.mark.parametrize("name", ["decode", "mixed"])
@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
def test_they_compile_for_an_orin_within_its_shared_memory(name, fp8):
    (qkv, rotary, cache, step), (expected, _) = make_step(name, 16, 8, 128, True, torch.float16, fp8)
    tiling = paged.tilings(qkv, cache, 128, 4, name == "decode", 8)[-1]
    assert paged.launch(ForOrin, qkv, *rotary, cache, *step, name == "decode", tiling)[0].shape == expected.shape
