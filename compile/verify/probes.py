"""The requests that a build is verified on: synthetic probes, and the user's own frames.

On a GPU the probes reach every program, as each is a CUDA graph of its own. They compare only rows of text that
follow the picture, as answers do. A row inside a picture is never read, and rounding moves it further.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from compile.config.buckets import MIN_PREFIX
from compile.config.plan import Plan
from compile.config.settings import PromptSettings
from compile.verify.pictures import draw_picture
from runtime.core.protocol import Camera, Prompt, Query, Tile
from runtime.errors import StillframeError
from runtime.frontend.choices import Question
from runtime.frontend.messages import Message
from runtime.frontend.prompts import Prompter
from runtime.media.listing import list_pictures
from runtime.media.pictures import PictureSource, open_picture
from runtime.package.columns import PAGE

# The replies of a batch have this many different lengths.
_REPLIES = 8
_REPLY_PAGES = 4  # The most pages that a reply needs of its own, with the scheduler's spare one.
# A tree's one pass returns 8 rows of `TOP` tokens. Two end the sequence and one is the decoy's, which leaves these.
_TREE_ROWS, _EARLIER, _SPAN = 8, 5, 64
# These lengths of text alone fit any package. With them, every build has enough positions for a steady mean error.
_TEXT_LENGTHS = range(33, 65)
# The least text after the picture, for a bucket to be probed with one.
_MIN_TEXT = 14
_QUESTION = "Describe it."
TEXT = (
    "The picture shows bright shapes on a soft background. A camera above the front door takes two such frames every "
    "second, and someone wants to know whether a parcel, a cat or 3 cars are there. If it is dark, or raining, the "
    "answer may be no. "
)


@dataclass(frozen=True)
class Request:
    """Asks for the next token after each of these prefixes of a probe. A decoy is a sibling, which forces a tree."""

    lengths: Sequence[int]
    decoy: Query | None = None
    sampled: int = 0
    """How many tokens at the end of each prefix are generated, and not part of the prompt."""
    camera: Camera | None = None
    cached: bool = False
    together: bool = False
    """Whether a `score` package answers them in a tree even with no decoy, and not each in a `causal` pass."""


@dataclass(frozen=True)
class Probe:
    """One sequence. The model is causal, so one pass of the reference gives the logits for all of its prefixes."""

    tiles: Sequence[Tile]
    prompt: Prompt
    requests: Sequence[Request]
    key: Sequence[Tile] = ()
    """The key frame that an earlier probe left, if this one's tiles differ from it."""


def make_probes(plan: Plan, prompter: Prompter) -> Iterator[Probe]:
    processor, buckets, ask = prompter.processor, plan.buckets, functools.partial(_ask, prompter)
    first, *others = sorted(plan.settings.shapes.images, key=lambda size: -sum(processor.tile_tokens(*size)))
    camera = first if processor.max_tokens else None
    generates = plan.settings.generates
    tiles, prompt = ask(camera, _longest_prompt(plan) if generates else buckets.causal[-1])
    fill, shortest = _prefill if generates else _scoring, _text_start(prompt) + _MIN_TEXT
    probe = Probe(tiles, prompt, fill(plan, prompt, lambda size: size >= shortest))
    yield from _generation(plan, ask, probe) if generates else [probe]

    padded = (
        processor.sizes_filling(sizes_to_probe(plan, buckets.padded_vision, "vision"), buckets.vision) if camera else ()
    )
    for shape in [*others, *padded] if camera else ():
        tiles, prompt = ask(shape)
        yield Probe(tiles, prompt, [_ending(prompt)])

    for shape in plan.settings.shapes.images:  # Two pictures of one tile each. Above, several tiles of one have paired.
        if 2 * sum(processor.tile_tokens(*shape)) in buckets.paired_vision:
            tiles, prompt = ask(shape, seeds=(1, 2))
            yield Probe(tiles, prompt, [_ending(prompt)])

    if buckets.cameras:
        (largest,) = processor.sizes_filling(buckets.padded_vision[-1:], ())
        yield from _key_frames(plan, *ask(largest))

    if "video" in processor.placeholders:
        picture = processor.cut_frames(draw_picture(300, 200, 0), draw_picture(300, 200, 1))
        prompt = prompter.place(prompter.tokenizer.encode(_QUESTION + picture.markup + _QUESTION), picture)
        yield Probe(picture.tiles, prompt, [_ending(prompt)])

    # Text alone, after pictures. Each prefix is sent twice, as a `score` package caches one that repeats, and then one
    # that is much longer. In the shortest, a single wrong token shows. The buckets too small for the picture follow.
    kept = buckets.prefill[:1] if generates else [MIN_PREFIX, *sizes_to_probe(plan, buckets.prefix)]
    lists = [buckets.prefill] if generates else [buckets.causal, buckets.tree]
    small = [size for sizes in lists for size in sizes_to_probe(plan, sizes) if size < shortest]
    _, prompt = ask(None, max([kept[-1] + (not generates), _TEXT_LENGTHS[-1], *small]))
    requests = [Request([min(size + 1, len(prompt))], cached=not generates) for size in kept for _ in range(2)]
    requests += fill(plan, prompt, small.__contains__)
    yield Probe((), prompt, [*requests, Request(_TEXT_LENGTHS, together=True)])


def _ending(prompt: Prompt) -> Request:
    """As many of the last positions after the picture as one pass returns."""
    return Request(range(_text_start(prompt) + 1, len(prompt) + 1)[-_TREE_ROWS:], together=True)


def _scoring(plan: Plan, prompt: Prompt, takes: Callable[[int], bool]) -> list[Request]:
    """A request for each of the `causal` and `tree` buckets that this prompt `takes`."""
    causal, trees = (
        [*filter(takes, sizes_to_probe(plan, sizes))] for sizes in (plan.buckets.causal, plan.buckets.tree)
    )
    requests = [Request([size - n % 2 for n, size in enumerate(causal)])] if causal else []
    for size in trees:
        length = min(size - 8, len(prompt))
        # Token 0 sorts first, so the decoy lies between the shared prefix and the rest of the real sequence.
        decoy = Query(prompt[: length - 4], [0] * (size - length - 1), [0])
        requests.append(Request([length, length - 1, *_earlier(prompt, length - 4)], decoy))
    return requests


def _prefill(plan: Plan, prompt: Prompt, takes: Callable[[int], bool]) -> list[Request]:
    """A request for each of the `prefill` buckets that this prompt `takes`."""
    sizes = filter(takes, sizes_to_probe(plan, plan.buckets.prefill))
    return [Request([min(size - n % 2, len(prompt))]) for n, size in enumerate(sizes)]


def _text_start(prompt: Prompt) -> int:
    """How many tokens there are up to the end of the picture."""
    return int(np.flatnonzero(prompt.features >= 0).max(initial=-1)) + 1


def _earlier(prompt: Prompt, length: int) -> list[int]:
    """More lengths, spread over the text up to this one. They cost no pass, and make the mean error steadier."""
    first = max(_text_start(prompt) + 1, length - _SPAN)
    return sorted({*np.linspace(first, length, _EARLIER, dtype=int).tolist()}) if first < length else []


def _key_frames(plan: Plan, tiles: Sequence[Tile], prompt: Prompt) -> Iterator[Probe]:
    """A key frame, and the same frame again with each bucket's worth of tokens recomputed, which must change nothing.

    Then a frame in which a third of the tokens differ, whose last request reads what the others have stored.
    """
    buckets, length, count = plan.buckets, len(prompt), sum(map(len, tiles))
    shuffled = np.random.default_rng(0).permutation(count)
    text = length - count - int(np.argmax(prompt.features >= 0))  # The tokens that are always computed.

    def request(tokens: np.ndarray, decoy: int = 0, back: int = 1) -> Request:
        sibling = Query(prompt[: length - 3], [0] * decoy, [0]) if decoy > 0 else None
        return Request([length, length - back], sibling, camera=Camera("probe", recompute=tokens.tolist()))

    # The second asks something new, or it would get the key's answers with no pass.
    requests = [request(shuffled), request(shuffled[:0], back=2)]
    first_tile = shuffled[shuffled < len(tiles[0])]
    requests += [request(first_tile[:size]) for size in sizes_to_probe(plan, buckets.keyed_vision, "vision")]
    for size in sizes_to_probe(plan, buckets.keyed_tree):
        tokens = shuffled[: min(max(size - text - 4, 1), count - 1)]
        requests.append(request(tokens, min(size - text - len(tokens), buckets.tree[-1] - length)))
    yield Probe(tiles, prompt, requests)

    pixels, changed = np.concatenate([tile.pixels for tile in tiles]), shuffled[: count // 3]
    pixels[changed] = ~pixels[changed]
    parts = np.split(pixels, np.cumsum([len(tile) for tile in tiles[:-1]], dtype=int))
    later = [Tile(part, tile.rows, tile.columns) for part, tile in zip(parts, tiles, strict=True)]
    yield Probe(later, prompt, [request(changed), request(changed, 8, back=2), request(changed[:0], back=3)], tiles)


def _sampled(plan: Plan) -> int:
    return PAGE + 2 if plan.device == "cuda" else 3


def _longest_prompt(plan: Plan) -> int:
    """Two chunks, if the context has room for them and a reply."""
    return min(plan.buckets.prefill[-1] + PAGE + 3, plan.settings.shapes.context - _sampled(plan) - _REPLIES - 1)


def _generation(plan: Plan, ask: Callable[..., tuple[Sequence[Tile], Prompt]], probe: Probe) -> Iterator[Probe]:
    """Adds the whole prompt to a probe's requests. Then replies at each batch size, across a page."""
    buckets, sampled, tiles, prompt = plan.buckets, _sampled(plan), probe.tiles, probe.prompt
    requests = [*probe.requests, Request([len(prompt), *_earlier(prompt, len(prompt) - 7)])]
    if len(prompt) + buckets.decode[-1] * _REPLY_PAGES * PAGE > buckets.cache:
        yield Probe(tiles, prompt, requests)  # Beside this prompt, the KV cache has no room for a full batch.
        (tiles, prompt), requests = ask(None), []
    ends = itertools.cycle(range(len(prompt) + sampled, len(prompt) + sampled + _REPLIES))
    sizes = [size for size in buckets.decode if size == 2 or size in sizes_to_probe(plan, buckets.decode)]
    requests += [Request(list(itertools.islice(ends, size)), sampled=sampled) for size in sizes]
    yield Probe(tiles, prompt.extended(prompt.ids[-1:].tolist() * (sampled + _REPLIES)), requests)


def _ask(
    prompter: Prompter, size: tuple[int, int] | None, length: int = 0, seeds: Sequence[int] = (0,)
) -> tuple[Sequence[Tile], Prompt]:
    pictures = [draw_picture(*size, seed=sum(size) + seed) for seed in seeds] if size else []
    tiles, (prompt,) = prompter.build([[Message("user", (*pictures, _QUESTION))]])
    filler = itertools.cycle(prompter.tokenizer.encode_text(TEXT))
    return tiles, prompt.extended(list(itertools.islice(filler, max(0, length - len(prompt)))))


def sizes_to_probe(plan: Plan, sizes: Sequence[int], stage: str = "language") -> list[int]:
    """All of them on a GPU. A CPU runs the same kernels at every size, and slowly, so it gets the two extremes."""
    return list(sizes) if plan.placements[stage].device == "cuda" else sorted({*sizes[:1], *sizes[-1:]})


def list_frames(folder: str) -> list[Path]:
    """The pictures in a folder and below it, by name."""
    root = Path(folder).expanduser().absolute()
    if not root.is_dir():
        raise StillframeError(f"frames={folder} is not a folder. Name one that holds your pictures.")
    found, _, unread = list_pictures(root)
    if unread:
        raise StillframeError(f"{unread[0]} Move it out of frames={folder}, or let this user read it.")
    if not found:
        raise StillframeError(f"frames={folder} holds no JPEG, PNG, WebP, BMP, TIFF or GIF picture. Name another.")
    return [root / name for name in found]


def spread(frames: Sequence[Path], most: int) -> list[Path]:
    """Samples them evenly from first to last, as a camera's neighbouring frames are much alike."""
    return [frames[n] for n in np.linspace(0, len(frames) - 1, min(most, len(frames))).round().astype(int)]


def ask_about(frame: PictureSource, prompt: PromptSettings) -> tuple[list[Message], list[Question]]:
    """The request that `Engine.choose` makes of this frame."""
    lead = [prompt.instruction] if prompt.instruction else []
    return [Message("user", (*lead, open_picture(frame)))], [Question(prompt.question or "", prompt.choices)]
