"""The requests that a build is verified on. On a GPU they reach every program, as each is a graph of its own."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from compile.pictures import draw_picture
from compile.plan import Plan
from runtime.generation.columns import PAGE
from runtime.inputs.layouts.qwen3_vl import VISION_END, VISION_START, Qwen3VLLayout
from runtime.inputs.layouts.tiles import Picture
from runtime.inputs.messages import Message
from runtime.inputs.prompts import Prompt, Prompter
from runtime.scoring.job import Query

# The replies of a batch have this many different lengths.
_REPLIES = 8
_REPLY_PAGES = 4  # The most that one needs of its own, with the scheduler's spare.
_QUESTION = "Describe it."
_TEXT = (
    "The picture shows bright shapes on a soft background. A camera above the front door takes two such frames every "
    "second, and someone wants to know whether a parcel, a cat or 3 cars are there. If it is dark, or raining, the "
    "answer may be no. "
)


@dataclass(frozen=True)
class Request:
    """One job: what follows the probe's first `lengths` tokens. A decoy makes it a tree."""

    lengths: Sequence[int]
    decoy: Query | None = None
    drawn: int = 0
    """So many tokens at the end of each length are generated, and not given."""


@dataclass(frozen=True)
class Probe:
    """One sequence. A causal model's logits for every start of it come from a single pass of the reference."""

    picture: Picture | None
    prompt: Prompt
    requests: Sequence[Request]


def make_probes(plan: Plan, prompter: Prompter) -> Iterator[Probe]:
    layout, buckets, ask = prompter.layout, plan.buckets, functools.partial(_ask, prompter)
    first, *others = sorted(plan.settings.shapes.images, key=lambda size: -sum(layout.tile_tokens(*size)))
    camera = first if layout.max_tokens else None
    yield from _generation(plan, ask, camera) if buckets.context else [_scoring(plan, functools.partial(ask, camera))]

    for shape in [*others, *_undeclared(plan, _reached(plan, buckets.padded_vision, "vision"))] if camera else ():
        picture, prompt = ask(shape)
        yield Probe(picture, prompt, [Request([len(prompt)])])

    if isinstance(layout, Qwen3VLLayout) and layout.video:
        earlier, later = (layout.cut(draw_picture(300, 200, seed)).tiles[0] for seed in range(2))
        picture = Picture((earlier.before(later),), VISION_START + layout.video.token + VISION_END, spatial=True)
        prompt = prompter.place(prompter.tokenizer.encode(_QUESTION + picture.markup + _QUESTION), picture)
        yield Probe(picture, prompt, [Request([len(prompt)])])

    # Text alone, after pictures. A `score` package keeps a start that comes twice, and then one that is well longer.
    kept = _reached(plan, buckets.prefix or buckets.prefill[:1])
    _, prompt = ask(None, kept[-1] + 1 - bool(buckets.context))
    yield Probe(None, prompt, [Request([min(size + 1, len(prompt))]) for size in kept for _ in range(2)])


def _scoring(plan: Plan, ask: Callable[[int], tuple[Picture | None, Prompt]]) -> Probe:
    picture, prompt = ask(plan.buckets.causal[-1])
    requests = [Request([size - n % 2 for n, size in enumerate(_reached(plan, plan.buckets.causal))])]
    for size in _reached(plan, plan.buckets.tree):
        length = min(size - 8, len(prompt))
        # Token 0 sorts first, so the decoy lies between the shared start and the rest of the real sequence.
        requests.append(Request([length, length - 1], Query(prompt[: length - 4], [0] * (size - length - 1), [0])))
    return Probe(picture, prompt, requests)


def _generation(
    plan: Plan, ask: Callable[..., tuple[Picture | None, Prompt]], camera: tuple[int, int] | None
) -> Iterator[Probe]:
    """A prompt for each prefill program, and one of two chunks. Then replies at each batch size, over a page's end."""
    buckets, drawn = plan.buckets, PAGE + 2 if plan.device == "cuda" else 3
    longest = plan.settings.shapes.context - drawn - _REPLIES - 1
    picture, prompt = ask(camera, min(buckets.prefill[-1] + PAGE + 3, longest))
    sizes = [size - n % 2 for n, size in enumerate(_reached(plan, buckets.prefill))]
    requests = [Request([min(size, len(prompt))]) for size in sizes] + [Request([len(prompt), len(prompt) - 7])]
    if len(prompt) + buckets.decode[-1] * _REPLY_PAGES * PAGE > buckets.cache:
        yield Probe(picture, prompt, requests)  # Beside this prompt, the replies would take turns and form no batch.
        (picture, prompt), requests = ask(None), []
    ends = itertools.cycle(range(len(prompt) + drawn, len(prompt) + drawn + _REPLIES))
    sizes = [size for size in buckets.decode if size == 2 or size in _reached(plan, buckets.decode)]
    requests += [Request(list(itertools.islice(ends, size)), drawn=drawn) for size in sizes]
    yield Probe(picture, prompt.extended(prompt.ids[-1:].tolist() * (drawn + _REPLIES)), requests)


def _ask(prompter: Prompter, size: tuple[int, int] | None, length: int = 0) -> tuple[Picture | None, Prompt]:
    parts = (draw_picture(*size, seed=sum(size)), _QUESTION) if size else (_QUESTION,)
    picture, (prompt,) = prompter.build([[Message("user", parts)]])
    filler = itertools.cycle(prompter.tokenizer.encode_text(_TEXT))
    return picture, prompt.extended(list(itertools.islice(filler, max(0, length - len(prompt)))))


def _reached(plan: Plan, sizes: Sequence[int], stage: str = "language") -> list[int]:
    """A CPU runs the same kernels at every size, and slowly."""
    return list(sizes) if plan.sites[stage].device == "cuda" else sorted({*sizes[:1], *sizes[-1:]})


def _undeclared(plan: Plan, buckets: Sequence[int]) -> list[tuple[int, int]]:
    """For each padded bucket, an upright picture that nearly fills it."""
    layout = plan.model.layout
    if not isinstance(layout, Qwen3VLLayout):
        return [(300, 500)]
    side, most = layout.patch * layout.merge, int(layout.max_tokens**0.5) + 1
    sizes = [(across * side, down * side) for across in range(1, most) for down in range(across, 3 * across + 1)]
    tokens = {size: count for size in sizes if (count := layout.tile_tokens(*size)[0]) not in plan.buckets.vision}
    nearest = (max((s for s in tokens if tokens[s] <= b), key=lambda s: (tokens[s] < b, tokens[s]), default=None)
               for b in buckets)  # fmt: skip
    return list(dict.fromkeys(size for size in nearest if size))
