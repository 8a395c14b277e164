import itertools

from hypothesis import given
from hypothesis import strategies as st

from compile.config.buckets import embedding_buckets, generation_buckets, scoring_buckets
from compile.config.settings import Shapes
from runtime.media.qwen3_vl import Qwen3VLProcessor
from runtime.media.smolvlm import SmolVLMProcessor
from runtime.package.columns import PAGE

processors = st.one_of(
    st.integers(256**2, 2048**2).map(lambda budget: Qwen3VLProcessor("<image>", 16, 2, 256**2, budget)),
    st.integers(1, 4).map(lambda tiles: SmolVLMProcessor("<image>", 16, 4, 512, tiles)),
)
cameras = st.lists(st.tuples(st.integers(32, 4000), st.integers(32, 4000)), min_size=1, max_size=3)


@given(processors, cameras, st.integers(32, 4096))
def test_every_request_that_a_package_accepts_has_a_bucket(processor, images, text_tokens):
    buckets = scoring_buckets(processor, Shapes(images, None, text_tokens))
    assert {tokens for size in images for tokens in processor.tile_tokens(*size)} == set(buckets.vision)
    assert processor.uniform_tiles or max(buckets.padded_vision) == processor.max_tokens
    assert max(buckets.causal) == processor.max_tokens + text_tokens
    assert max(buckets.tree) >= processor.max_tokens + 2 * text_tokens  # The longest choice after the longest prompt.


@given(processors, cameras, st.integers(1, 256))
def test_a_declared_frame_and_its_text_are_padded_by_under_32_tokens(processor, images, text):
    buckets = scoring_buckets(processor, Shapes(images, None, 256))
    for tokens in (sum(processor.tile_tokens(*size)) + text for size in images):
        for sizes in (buckets.causal, buckets.tree):
            assert any(0 <= size - tokens < 32 for size in sizes)


@given(processors, cameras, st.integers(128, 40960), st.integers(1, 256), st.sampled_from(["cuda", "cpu"]))
def test_every_step_of_generation_has_a_bucket(processor, images, context, batch, device):
    buckets = generation_buckets(
        processor, Shapes(images, None, context=context, batch=batch, cache_tokens=context), device
    )
    assert buckets.decode[0] == 1 and buckets.decode[-1] == batch <= buckets.prefill[-1]
    assert all(small < large <= 2 * small for small, large in itertools.pairwise(buckets.decode))
    assert list(buckets.prefill) == sorted(set(buckets.prefill))
    assert 0 <= buckets.context - context < PAGE and buckets.cache == buckets.context and not buckets.cache % PAGE


def test_a_large_batchs_token_budget_grows_with_it_as_far_as_the_context():
    processor = Qwen3VLProcessor("<image>", 16, 2, 256**2, 1280 * 720)
    shapes = [(64, 8192), (256, 8192), (380, 8192), (512, 8192), (512, 3000)]
    budgets = [
        generation_buckets(processor, Shapes([], None, context=context, batch=batch, cache_tokens=context), "cuda")
        for batch, context in shapes
    ]
    assert [buckets.prefill[-1] for buckets in budgets] == [2048, 2048, 3072, 4096, 3008]


@given(processors, cameras, st.integers(1, 512))
def test_room_for_a_rerankers_long_texts_costs_a_frame_little_padding(processor, images, text):
    buckets = scoring_buckets(processor, Shapes(images, None, 4096))
    for tokens in (sum(processor.tile_tokens(*size)) + text for size in images):
        assert any(0 <= size - tokens < 64 for size in buckets.causal)


@given(processors, cameras, st.integers(64, 8192), st.integers(1, 64), st.sampled_from(["cuda", "cpu"]))
def test_every_step_of_embedding_has_a_bucket_and_room_for_its_features(processor, images, text_tokens, text, device):
    buckets = embedding_buckets(processor, Shapes(images, None, text_tokens, batch=8), device)
    assert max(buckets.causal) == processor.max_tokens + text_tokens
    assert buckets.features >= max(*buckets.vision, *buckets.padded_vision, 0) + max(*buckets.causal, *buckets.tree)
    for tokens in (sum(processor.tile_tokens(*size)) + text for size in images):
        assert any(0 <= size - tokens < 32 for size in buckets.causal)
