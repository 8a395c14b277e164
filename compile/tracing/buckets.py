"""The sizes at which programs are captured."""

from collections.abc import Sequence
from dataclasses import dataclass

from compile.settings import Shapes
from runtime.generation.columns import PAGE
from runtime.package.manifest import Layout

STEP = 32
# A tree holds a picture and this many full-length texts. More questions than fit take another pass.
TREE_TEXTS = 2
MIN_PREFIX, MAX_PREFIX = 32, 1024
# The tokens of prompts in one step: a frame and a question, within these bounds. Replies pause while a step lasts.
MIN_CHUNK, MAX_CHUNK, QUESTION = 1024, 2048, 256
# Up to this many sequences, a step's time goes to reading the weights.
FEW_ROWS = 16
# Up to this many, a GPU multiplies by integer weights faster than it expands them.
SOME_ROWS = 128
# A package for this many conversations keeps a large GPU busy, where every token of padding costs as a real one does.
CROWD, CROWD_STEP = 64, 64


@dataclass(frozen=True)
class Buckets:
    """In tokens. A request is padded to the next."""

    features: int
    vision: Sequence[int]
    padded_vision: Sequence[int]
    causal: Sequence[int] = ()
    declared: Sequence[int] = ()
    """The causal buckets that hold a declared camera's frame and some text. They lie close together."""
    tree: Sequence[int] = ()
    prefix: Sequence[int] = ()
    prefill: Sequence[int] = ()
    decode: Sequence[int] = ()
    context: int = 0
    cache: int = 0
    """These two are whole pages."""
    fp8_cache: bool = False
    some_rows: int = 0
    """With integer weights, steps of up to so many tokens get blocks of their own."""


def ladder(top: int, bottom: Sequence[int] = (128,)) -> list[int]:
    """128, 256, 384, 512, 768… and `top`. On a GPU fewer tokens are no faster, as reading the weights sets the pace."""
    rungs = [*bottom, *(base << shift for shift in range(12) for base in (256, 384))]
    return [rung for rung in rungs if rung * 1.1 < top] + [top]


def choose_buckets(layout: Layout, shapes: Shapes, device: str, fp8_cache: bool = False) -> Buckets:
    tiles = [layout.tile_tokens(*size) for size in shapes.images]
    frames = {sum(counts) for counts in tiles if counts}
    vision = sorted({count for counts in tiles for count in counts})
    padded = [] if layout.uniform_tiles else ladder(layout.max_tokens)
    if shapes.context:
        context, cache = (_round_up(tokens, PAGE) for tokens in (shapes.context, shapes.cache_tokens))
        crowded = device == "cuda" and shapes.batch >= CROWD
        wanted = MAX_CHUNK if crowded else max(MIN_CHUNK, _round_up(max(frames, default=0) + QUESTION, 128))
        chunk = max(min(context, MAX_CHUNK, wanted), shapes.batch)
        # A CPU pays for every token of padding.
        prefill = ladder(chunk, (32, 128) if device == "cuda" else (16, 32, 48, 64, 96, 128, 192))
        decode = sorted({*(1 << n for n in range(shapes.batch.bit_length())), shapes.batch})
        if crowded:
            prefill = sorted({*prefill, *range(CROWD_STEP, chunk, CROWD_STEP)})
            decode = sorted({*decode, *range(CROWD, shapes.batch, CROWD_STEP // 2)})
        # The rows that the vision programs write, and a ring for a chunk's tiles, the last of which may stick out.
        features = chunk + 2 * max([*vision, *padded], default=0)
        return Buckets(
            features, vision, padded, prefill=prefill, decode=decode, context=context, cache=cache,
            fp8_cache=fp8_cache, some_rows=SOME_ROWS if device == "cuda" else 0,
        )  # fmt: skip

    text_tokens = shapes.text_tokens
    step = _round_up(text_tokens, 8 * STEP) // 8
    close = {frame + text for frame in frames for text in [*range(step, text_tokens, step), text_tokens]}

    def with_ladder(top: int) -> list[int]:
        coarse = {rung for rung in ladder(top) if not any(0 < rung - frame < text_tokens for frame in frames)}
        return sorted({*close, *coarse, top})

    return Buckets(
        layout.max_tokens,
        vision,
        padded,
        causal=with_ladder(layout.max_tokens + text_tokens),
        declared=sorted(close),
        tree=with_ladder(layout.max_tokens + TREE_TEXTS * text_tokens),
        prefix=ladder(min(text_tokens, MAX_PREFIX)),
    )


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
