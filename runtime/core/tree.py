"""Packs sequences that share a prefix into passes of tree attention, with their tokens in depth-first order."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from runtime.core.protocol import Job, Prompt, shared_length


@dataclass(frozen=True)
class Capacity:
    """What one pass holds."""

    tokens: int
    rows: int
    picks: int


@dataclass
class Pass:
    parts: list[Prompt] = field(default_factory=list)
    end: list[int] = field(default_factory=list)
    """Token i sees token j when j ≤ i < end[j]."""
    queries: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    """The token that each query ends on."""
    picks: int = 0
    path: list[int] = field(default_factory=list)
    """The tokens from the root to the latest row."""

    def add(self, query: int, context: Prompt, shared: int, picks: int) -> None:
        start, fresh = len(self.end), len(context) - shared
        self.close(shared)
        self.parts.append(context[shared:])
        self.path += range(start, start + fresh)
        self.end += [0] * fresh
        self.queries.append(query)
        self.rows.append(self.path[-1])
        self.picks += picks

    def close(self, depth: int = 0) -> "Pass":
        """Ends the branch below `depth`: no later token sees it."""
        end, stop = self.end, len(self.end)
        for token in self.path[depth:]:
            end[token] = stop
        del self.path[depth:]
        return self

    def inputs(self, size: int, prefix_length: int = 0) -> dict[str, np.ndarray]:
        """A closed pass's mask and rows. The tokens that pad it to `size` each see themselves alone."""
        end = np.arange(1, size + 1, dtype=np.int32)
        end[: len(self.end)] = self.end
        return {"rows": np.array(self.rows), "end": end, "prefix_length": np.array([prefix_length])}


def pack(job: Job, skip: int, capacity: Capacity) -> Iterator[Pass]:
    """Passes that answer every query, leaving out the first `skip` tokens. Each query must fit a pass alone."""
    queries = job.queries
    common = min(queries[0].prompt.shared_length(prompt) for prompt in job.prompts)

    def tail(index: int) -> bytes:
        return queries[index].prompt.ids[common:].tobytes() + np.array(queries[index].extra, np.int32).tobytes()

    current, previous = Pass(), np.zeros(0, np.int32)
    for index in sorted(range(len(queries)), key=tail):  # Any lexical order keeps each subtree together.
        query = queries[index]
        context = query.prompt.extended(query.extra)[skip:]
        shared, picks = shared_length(context.ids, previous), len(query.wanted or ())
        if current.queries and (
            query.wanted is None  # Only a pass's first row comes back whole.
            or len(current.end) + len(context) - shared > capacity.tokens
            or len(current.rows) == capacity.rows
            or current.picks + picks > capacity.picks
        ):
            yield current.close()
            current, shared = Pass(), 0
        current.add(index, context, shared, picks)
        previous = context.ids
    yield current.close()
