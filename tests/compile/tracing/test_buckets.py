import itertools

from hypothesis import given
from hypothesis import strategies as st

from compile.settings import Shapes
from compile.tracing.buckets import choose_buckets
from runtime.generation.columns import PAGE
from runtime.inputs.layouts.qwen3_vl import Qwen3VLLayout
from runtime.inputs.layouts.smolvlm import SmolVLMLayout

layouts = st.one_of(
    st.integers(256**2, 2048**2).map(lambda budget: Qwen3VLLayout("<image>", 16, 2, 256**2, budget)),
    st.integers(1, 4).map(lambda tiles: SmolVLMLayout("<image>", 16, 4, 512, tiles)),
)
cameras = st.lists(st.tuples(st.integers(32, 4000), st.integers(32, 4000)), min_size=1, max_size=3)


@given(layouts, cameras, st.integers(32, 4096))
def test_every_request_that_a_package_accepts_has_a_bucket(layout, images, text_tokens):
    buckets = choose_buckets(layout, Shapes(images, None, text_tokens), "cuda")
    assert {tokens for size in images for tokens in layout.tile_tokens(*size)} == set(buckets.vision)
    assert layout.uniform_tiles or max(buckets.padded_vision) == layout.max_tokens
    assert max(buckets.causal) == layout.max_tokens + text_tokens
    assert max(buckets.tree) >= layout.max_tokens + 2 * text_tokens  # The longest choice after the longest prompt.


@given(layouts, cameras, st.integers(1, 256))
def test_a_declared_frame_and_its_text_are_padded_by_under_32_tokens(layout, images, text):
    buckets = choose_buckets(layout, Shapes(images, None, 256), "cuda")
    for tokens in (sum(layout.tile_tokens(*size)) + text for size in images):
        for sizes in (buckets.causal, buckets.tree):
            assert any(0 <= size - tokens < 32 for size in sizes)


@given(layouts, cameras, st.integers(128, 40960), st.integers(1, 256), st.sampled_from(["cuda", "cpu"]))
def test_every_step_of_generation_has_a_bucket(layout, images, context, batch, device):
    buckets = choose_buckets(layout, Shapes(images, None, context=context, batch=batch, cache_tokens=context), device)
    assert buckets.decode[0] == 1 and buckets.decode[-1] == batch <= buckets.prefill[-1]
    assert all(small < large <= 2 * small for small, large in itertools.pairwise(buckets.decode))
    assert list(buckets.prefill) == sorted(set(buckets.prefill))
    assert 0 <= buckets.context - context < PAGE and buckets.cache == buckets.context and not buckets.cache % PAGE
