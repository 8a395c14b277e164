"""The scheduler against a model of the cache, in which a place holds its token and all the tokens before it."""

import zlib
from dataclasses import dataclass

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from runtime.generation.columns import PAGE
from runtime.generation.scheduler import Scheduler
from runtime.generation.sequence import Media, Sequence
from runtime.inputs.prompts import Prompt

PAGES = 5


@dataclass
class Request:
    text: bytes
    limit: int
    ends: int
    """Its reply ends early after so many tokens, which the scheduler cannot foresee."""
    arrives: int
    cancels: int | None

    @property
    def whole(self):
        text = self.text
        for _ in range(min(self.limit, self.ends)):
            text += bytes([following(text)])
        return text


def following(text):
    return zlib.crc32(text) % 2


@st.composite
def requests(draw):
    """Few letters in long runs, so that many share pages."""
    runs = draw(st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 7, 15, 16, 17])), min_size=1, max_size=4))
    text = b"".join(bytes([letter]) * length for letter, length in runs)
    limit = min(draw(st.sampled_from([1, 2, 17, 40, 80])), PAGES * PAGE - len(text))
    ends, cancels = draw(st.sampled_from([1, 16, 80, 80])), draw(st.sampled_from([None, None, None, 0, 1, 2, 20]))
    return Request(text, limit, ends, draw(st.integers(0, 20)), cancels)


class Model:
    def __init__(self, slots, pages, step_tokens):
        self.scheduler, self.slots, self.step_tokens = Scheduler(slots, pages, step_tokens), slots, step_tokens
        self.cache, self.latest, self.requests = {}, {}, {}

    def add(self, request):
        ids = np.frombuffer(request.text, np.uint8).astype(np.int32)
        prompt = Prompt(ids, np.full_like(ids, -1), np.zeros((len(ids), 3), np.int32))
        sequence = Sequence(prompt, Media(None), print, request.limit)
        self.requests[sequence] = request
        self.scheduler.add(sequence)

    def launch(self, reach):
        chunks = self.scheduler.plan(lambda _, start, stop: min(stop, start + reach))
        self.check_fairness(chunks)
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= self.step_tokens
        assert len({chunk.sequence.slot for chunk in chunks} & set(range(self.slots))) == len(chunks)
        written, views = {}, []
        for sequence, start, stop, _, _ in chunks:
            text = bytes(sequence.content[: sequence.known].tolist())
            text += self.latest[sequence.slot] if stop > sequence.known else b""
            view = {sequence.pages[n // PAGE] * PAGE + n % PAGE: text[: n + 1] for n in range(stop)}
            own = dict(list(view.items())[start:])
            assert start < stop == len(view) <= len(text) and not own.keys() & written.keys()
            written |= own
            views.append((view, own))
        drawn = []
        for chunk, (view, own) in zip(chunks, views, strict=True):
            # In a step of single tokens, a sequence cannot count on what another writes.
            assert view.items() <= (self.cache | (own if len(written) == len(chunks) else written)).items()
            assert view.items() <= (self.cache | written).items()
            if chunk.draws:
                drawn.append((chunk, token := following([*view.values()][-1])))
                self.latest[chunk.sequence.slot] = bytes([token])
        self.cache |= written
        return drawn

    def land(self, drawn):
        for (sequence, _, _, _, stay), token in drawn:
            if stay == sequence.stay:
                sequence.append(token)
                if sequence.usage.completion_tokens == min(sequence.limit, self.requests[sequence].ends):
                    self.scheduler.remove(sequence)
                    if not sequence.future.cancelled():
                        sequence.future.set_result(bytes(sequence.content[: sequence.known].tolist()))

    def check_fairness(self, chunks):
        """Nobody overtakes, the oldest always moves, and only the youngest that runs may sit a step out."""
        scheduler, served = self.scheduler, {chunk.sequence for chunk in chunks}
        unfinished = [sequence for sequence in self.requests if not sequence.future.done()]
        assert [*scheduler.running, *scheduler.waiting] == unfinished
        for sequence in [*unfinished[:1], *scheduler.running[:-1]]:
            assert sequence in served or sequence.drawn == sequence.limit
        held = {page for sequence in scheduler.running for page in sequence.pages}
        assert scheduler.pages.free == scheduler.pages.count - len(held)


# The second arrives in the step in which the first's single token fills a page that it could use.
FIRST = Request(bytes(15), 2, 2, 0, None)


@settings(max_examples=200)
@example([FIRST, Request(FIRST.whole, 1, 1, 1, None)], 2, PAGES, 128, [(True, 128)])
@given(
    st.lists(requests(), min_size=2, max_size=7),
    st.integers(1, 4),
    st.integers(PAGES, 2 * PAGES),
    st.sampled_from([4, 16, 33, 128]),
    st.lists(st.tuples(st.booleans(), st.sampled_from([1, 20, 128, 128])), min_size=1, max_size=4),
)
def test_every_token_attends_to_its_own_text_and_every_request_ends(requests, slots, pages, step_tokens, rhythm):
    """`rhythm` repeats: whether a step lands at once, and how far a prompt's pictures can be made ready in it."""
    model, flying = Model(slots, pages, step_tokens), []
    for now in range(21 + 2 * PAGES * PAGE * len(requests)):
        for request in requests:
            if request.arrives == now:
                model.add(request)
        for sequence, request in model.requests.items():
            if now - request.arrives == request.cancels:
                sequence.future.cancel()
        at_once, reach = rhythm[now % len(rhythm)]
        earlier, flying = flying, model.launch(reach)
        model.land(earlier)
        if at_once:
            model.land(flying)
            flying = []
        if now > 20 and not model.scheduler.running and not model.scheduler.waiting:
            break
    for sequence, request in model.requests.items():
        assert sequence.future.cancelled() or sequence.future.result(0) == request.whole
    assert model.scheduler.pages.free == pages
