"""The sizes at which programs are compiled, and captured as CUDA graphs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from compile.config.settings import Shapes
from runtime.media.processor import Processor
from runtime.package.columns import PAGE

STEP = 32
# A tree of questions holds one picture and this many full-length texts. Questions beyond that take another pass.
TREE_TEXTS = 2
MIN_PREFIX, MAX_PREFIX = 32, 1024
# Chunked prefill: a chunk fits one frame and a question, within these bounds. Running replies wait for a chunk to end.
MIN_CHUNK, MAX_CHUNK, QUESTION = 1024, 2048, 256
# Buckets lie close together for this much text after a declared picture. A reranker's long texts get coarser ones.
CLOSE_TEXT = 512
# The tokens that short inputs share. Attention's cost grows with its square, and a GPU needs many rows to be busy.
EMBED_STEP = {"cuda": 2048, "cpu": 512}
# Up to this many rows, a linear layer is bound by reading its weights.
FEW_ROWS = 16
# Up to this many rows, a product needs small tiles to fill a large GPU.
SOME_ROWS = 128
# A batch this large keeps a big GPU compute-bound. Padding then costs as much as real tokens, so buckets lie closer.
LARGE_BATCH, LARGE_BATCH_STEP = 64, 64
# A large batch stays full only if a step has room for new prompts beside its replies. So its token budget, which is
# vLLM's `max_num_batched_tokens`, is this many for each sequence, and no less than MAX_CHUNK.
TOKENS_PER_SEQUENCE = 8
_SMALLEST = {"cuda": (32, 128), "cpu": (16, 32, 48, 64, 96, 128, 192)}  # A CPU pays for every token of padding.


@dataclass(frozen=True)
class Buckets:
    """Sizes in tokens, by kind of program. A request is padded to the next size up."""

    features: int
    vision: Sequence[int]
    padded_vision: Sequence[int]
    causal: Sequence[int] = ()
    declared: Sequence[int] = ()
    """The causal buckets for a picture of one of `shapes.images` and some text. They lie close together."""
    tree: Sequence[int] = ()
    prefix: Sequence[int] = ()
    prefill: Sequence[int] = ()
    decode: Sequence[int] = ()
    context: int = 0
    cache: int = 0
    """This and `context` are rounded up to whole pages."""
    fp8_cache: bool = False
    some_rows: int = 0
    """Batches of up to this many get blocks of their own."""
    prefill_bounds: Sequence[int] = ()
    """The longest step of each range of lengths that gets prefill blocks of its own."""
    paired_vision: Sequence[int] = ()
    """Twice a size of `vision`. Only a large batch often has two pictures waiting."""
    cameras: int = 0
    key_tokens: int = 0
    """The tokens of a key frame in the text model: its picture's, and some of the text ahead of it."""
    keyed_vision: Sequence[int] = ()
    keyed_tree: Sequence[int] = ()
    """These two count the tokens that are computed, and not those that a key frame holds."""
    embeddings: int = 0
    """How many a `tree` program gives. 0 where programs end in the LM head."""

    @property
    def generates(self) -> bool:
        """`Settings.generates`, for a blueprint, which holds the buckets and not the settings."""
        return bool(self.decode)


def bucket_sizes(top: int, bottom: Sequence[int] = (128,)) -> list[int]:
    """128, 256, 384, 512, 768… and `top`. On a GPU, fewer tokens are no faster, as reading the weights dominates."""
    sizes = [*bottom, *(base << shift for shift in range(12) for base in (256, 384))]
    return [size for size in sizes if size * 1.1 < top] + [top]


def generation_buckets(processor: Processor, shapes: Shapes, device: str, fp8_cache: bool = False) -> Buckets:
    frames, vision, padded = _picture_sizes(processor, shapes)
    context, cache = (_round_up(tokens, PAGE) for tokens in (shapes.context, shapes.cache_tokens))
    large_batch = device == "cuda" and shapes.batch >= LARGE_BATCH
    wanted = min(MAX_CHUNK, max(MIN_CHUNK, _round_up(max(frames, default=0) + QUESTION, 128)))
    if large_batch:
        wanted = max(MAX_CHUNK, _round_up(TOKENS_PER_SEQUENCE * shapes.batch, LARGE_BATCH_STEP))
    chunk = max(min(context, wanted), shapes.batch)
    prefill = bucket_sizes(chunk, _SMALLEST[device])
    decode = sorted({*(1 << n for n in range(shapes.batch.bit_length())), shapes.batch})
    if large_batch:
        prefill = sorted({*prefill, *range(LARGE_BATCH_STEP, chunk, LARGE_BATCH_STEP)})
        decode = sorted({*decode, *range(LARGE_BATCH, shapes.batch, LARGE_BATCH_STEP // 2)})
    paired = [2 * tile for tile in vision if large_batch and 2 * tile + QUESTION <= chunk]
    # The rows that the vision programs write, then a ring buffer for a chunk's tiles, the last of which may overhang.
    features = max([*vision, *padded, *paired], default=0) + chunk + max([*vision, *padded], default=0)
    # A large batch seldom has a short step.
    bounds = [] if device != "cuda" else [SOME_ROWS] if large_batch else [SOME_ROWS // 4, SOME_ROWS, 4 * SOME_ROWS]
    return Buckets(
        features, vision, padded, prefill=prefill, decode=decode, context=context, cache=cache, fp8_cache=fp8_cache,
        some_rows=SOME_ROWS if device == "cuda" else 0, prefill_bounds=bounds, paired_vision=paired,
    )  # fmt: skip


def scoring_buckets(processor: Processor, shapes: Shapes) -> Buckets:
    frames, vision, padded = _picture_sizes(processor, shapes)
    text_tokens, near = shapes.text_tokens, min(shapes.text_tokens, CLOSE_TEXT)
    step = _round_up(near, 8 * STEP) // 8
    close = {frame + text for frame in frames for text in [*range(step, near, step), near]}

    def sizes_up_to(top: int) -> list[int]:
        coarse = {size for size in bucket_sizes(top) if not any(0 < size - frame < near for frame in frames)}
        return sorted({*close, *coarse, top})

    buckets = Buckets(
        processor.max_tokens,
        vision,
        padded,
        causal=sizes_up_to(processor.max_tokens + text_tokens),
        declared=sorted(close),
        tree=sizes_up_to(processor.max_tokens + TREE_TEXTS * text_tokens),
        prefix=bucket_sizes(min(text_tokens, MAX_PREFIX)),
    )
    return _with_cameras(buckets, shapes) if shapes.cameras else buckets


def embedding_buckets(processor: Processor, shapes: Shapes, device: str) -> Buckets:
    """`causal` takes one input, and `tree` several short ones. A frame comes with little text but its instruction."""
    frames, vision, padded = _picture_sizes(processor, shapes)
    longest, step = processor.max_tokens + shapes.text_tokens, EMBED_STEP[device]
    close = sorted({frame + text for frame in frames for text in (STEP, 2 * STEP)})
    # The rows that the vision programs write, and then a step's tiles.
    features = max([*vision, *padded]) + max(longest, step) if processor.max_tokens else 0
    causal, tree = sorted({*close, *bucket_sizes(longest, _SMALLEST[device])}), bucket_sizes(step, _SMALLEST[device])
    return Buckets(features, vision, padded, causal, close, tree, embeddings=shapes.batch)


def _with_cameras(buckets: Buckets, shapes: Shapes) -> Buckets:
    """Any number of tokens may change, so buckets lie `STEP` apart: closer in a small tile, further in a huge one."""
    tile, frame, longest = max([*buckets.vision, *buckets.padded_vision]), buckets.features, buckets.tree[-1]
    step = max(min(STEP, tile // 16), tile // 32, 2)
    small = (size for size in (8, 16, 32, 64, 128) if size < step)  # For regions.
    text_step = _round_up(frame, 32 * STEP) // 32
    close = range(text_step, frame + min(shapes.text_tokens, QUESTION), text_step)
    return replace(
        buckets,
        cameras=shapes.cameras,
        key_tokens=frame + shapes.text_tokens // 2,
        keyed_vision=sorted({*small, *range(step, tile, step), *buckets.vision, tile}),
        keyed_tree=[*close, *(size for size in bucket_sizes(longest) if size > close[-1])],
    )


def _picture_sizes(processor: Processor, shapes: Shapes) -> tuple[set[int], list[int], list[int]]:
    """In tokens: the pictures of `shapes.images`, their tiles, and the buckets that any other tile is padded to."""
    tiles = [processor.tile_tokens(*size) for size in shapes.images]
    frames = {sum(counts) for counts in tiles if counts}
    vision = sorted({count for counts in tiles for count in counts})
    return frames, vision, [] if processor.uniform_tiles else bucket_sizes(processor.max_tokens)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
