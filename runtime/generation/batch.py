"""Writes a step's chunks as the arrays that its program reads."""

import numpy as np

from runtime.execution.executor import Executor
from runtime.generation import columns as at
from runtime.generation.features import Features
from runtime.generation.scheduler import Chunk
from runtime.generation.sequence import Sequence
from runtime.package.manifest import Program


class Batcher:
    def __init__(self, executor: Executor, features: Features, vocabulary: int) -> None:
        self._executor, self._features, self._vocabulary = executor, features, vocabulary
        self._prefill = executor.largest("prefill")
        self._slots = np.zeros(self._prefill.values["sequences"].shape, np.int32)
        # For each slot, the list of pages that its row was written from, which is new at each stay, and its length.
        self._listed: list[tuple[list[int], int]] = [([], 0)] * len(self._slots)

    def arrays(self, chunks: list[Chunk]) -> tuple[Program, dict[str, np.ndarray]]:
        size = sum(chunk.stop - chunk.start for chunk in chunks)
        plain = size == len(chunks) and all(s.given <= start or s.content[start] >= 0 for s, start, _, _, _ in chunks)
        program = self._executor.fitting("decode" if plain else "prefill", size)
        tokens = np.zeros((program.size, at.TOKEN_COLUMNS), np.int32)
        tokens[:, at.FEATURE :] = -1
        heads: list[int] = []
        chances, replies, first = [], {}, 0
        for sequence, start, stop, draws, _ in chunks:
            self._seat(sequence)
            if start >= sequence.given and stop - start == 1:
                replies[first] = _drawn_token(sequence, start)
            else:
                self._write(tokens[first : first + stop - start], sequence, start, stop)
            heads += first, stop - start, stop, sequence.slot, draws
            chances.append(sequence.chance(stop - sequence.given) if draws else 0.0)
            first += stop - start
        if replies:
            tokens[list(replies)] = list(replies.values())
        rows = np.zeros(program.values["sequences"].shape, np.int32)
        rows[: len(chunks)], rows[len(chunks) :, at.START] = self._slots[heads[at.SLOT :: at.DRAWS + 1]], size
        rows[: len(chunks), : at.DRAWS + 1] = np.reshape(heads, (len(chunks), -1))
        rows.view(np.float32)[: len(chunks), at.CHANCE] = chances
        return program, {"tokens": tokens, "sequences": rows} | self._extras(program, chunks)

    def _write(self, tokens: np.ndarray, sequence: Sequence, start: int, stop: int) -> None:
        indices, part = np.arange(start, stop), sequence.prompt[start:stop]
        tokens[:, at.PLACE] = np.array(sequence.pages)[indices // at.PAGE] * at.PAGE + indices % at.PAGE
        # Drawn tokens come this way too, when their sequence has lost its pages.
        tokens[len(part) :, at.ID] = sequence.content[start + len(part) : stop]
        tokens[len(part) :, at.POSITION : at.FEATURE] = indices[len(part) :, None] + sequence.shift
        tokens[: len(part), at.ID], tokens[: len(part), at.POSITION : at.FEATURE] = part.ids, part.positions
        tokens[: len(part), at.FEATURE] = self._features.rows(sequence, start, stop)

    def _seat(self, sequence: Sequence) -> None:
        """Brings a slot's options and pages up to date."""
        pages, listed = self._listed[sequence.slot]
        if pages is not sequence.pages:
            self._introduce(sequence, self._slots[sequence.slot])
            listed = 0
        if listed < len(sequence.pages):
            self._slots[sequence.slot, at.PAGES + listed : at.PAGES + len(sequence.pages)] = sequence.pages[listed:]
            self._listed[sequence.slot] = sequence.pages, len(sequence.pages)

    def _introduce(self, sequence: Sequence, row: np.ndarray) -> None:
        how = sequence.sampling
        penalties = (how.presence_penalty, how.frequency_penalty, how.repetition_penalty)
        biased, penalised = bool(how.logit_bias), penalties != (0, 0, 1)
        top_k = how.top_k if 0 < how.top_k < self._vocabulary else 0
        row[at.BIASED : at.VOCABULARY] = biased, penalised, sequence.guide is not None
        row[at.VOCABULARY : at.CHANCE] = self._vocabulary, top_k, how.top_logprobs, len(sequence.picks)
        row.view(np.float32)[at.TEMPERATURE : at.REPETITION + 1] = how.heat, how.top_p, how.min_p, *penalties
        if biased or penalised:
            history = np.zeros(self._prefill.values["history"].shape[1:], np.float32)
            history[at.BIAS, list(how.logit_bias)] = list(how.logit_bias.values())
            history[at.SEEN, sequence.prompt.ids] = 0.5
            np.add.at(history[at.SEEN], sequence.content[sequence.given : sequence.known], 1)
            self._executor.write("history", sequence.slot, history[None])

    def _extras(self, program: Program, chunks: list[Chunk]) -> dict[str, np.ndarray]:
        """Arrays that few steps need. The rest leave them stale, and do not read them."""
        extras: dict[str, np.ndarray] = {}

        def row(name: str, n: int) -> np.ndarray:
            if name not in extras:
                extras[name] = np.zeros((len(chunks), program.values[name].shape[1]), np.int32)
            return extras[name][n : n + 1]

        for n, (sequence, _, _, draws, _) in enumerate(chunks):
            if draws and sequence.picks:
                row("picks", n)[:, : len(sequence.picks)] = sequence.picks
            if draws and sequence.guide:
                row("allowed", n)[:] = sequence.allowed
        return extras


def _drawn_token(sequence: Sequence, index: int) -> tuple[int, ...]:
    """Its row of `tokens`."""
    token = int(sequence.content[index]) if index < sequence.known else -1 - sequence.slot
    position, place = index + sequence.shift, sequence.pages[index // at.PAGE] * at.PAGE + index % at.PAGE
    return token, position, position, position, -1, place
