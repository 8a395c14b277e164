"""Writes a step's chunks as the arrays that its program reads. `runtime.package.columns` describes them."""

import numpy as np

from runtime.core.scheduler import Chunk
from runtime.core.sequence import Sequence, SequenceError
from runtime.core.vision import EncoderCache
from runtime.device.executor import Executor
from runtime.package import columns as at
from runtime.package.manifest import Program


class BatchBuilder:
    """Keeps each slot's sampling parameters and page table from step to step, like vLLM's persistent batch."""

    def __init__(self, executor: Executor, features: EncoderCache, vocabulary: int) -> None:
        self._executor, self._features, self._vocabulary = executor, features, vocabulary
        self._prefill = executor.largest("prefill")
        self._slots = np.zeros(self._prefill.values["sequences"].shape, np.int32)

    def build(self, chunks: list[Chunk]) -> tuple[Program, dict[str, np.ndarray]]:
        """The step's program, and its inputs."""
        size = sum(chunk.stop - chunk.start for chunk in chunks)
        decodes = size == len(chunks) and all(chunk.sequence.tokens[chunk.start] >= 0 for chunk in chunks)
        program = self._executor.fitting("decode" if decodes else "prefill", size)
        tokens = np.zeros((program.size, at.TOKEN_COLUMNS), np.int32)
        tokens[:, at.FEATURE :] = -1
        inputs = {"tokens": tokens}

        def optional_row(name: str, n: int) -> np.ndarray:
            """Of an input that few steps need. The others leave it stale, and do not read it."""
            if name not in inputs:
                inputs[name] = np.zeros((len(chunks), program.values[name].shape[1]), np.int32)
            return inputs[name][n : n + 1]

        spans: list[int] = []
        uniforms, decoding, first = [], {}, 0
        for n, (sequence, start, stop, samples, _) in enumerate(chunks):
            try:
                self._update_slot(sequence)
                if start >= sequence.num_prompt_tokens and stop - start == 1:
                    decoding[first] = _decode_row(sequence, start)
                else:
                    self._write_prefill(tokens[first : first + stop - start], sequence, start, stop)
                if samples and sequence.picks:
                    optional_row("picks", n)[:, : len(sequence.picks)] = sequence.picks
                if samples and sequence.token_mask is not None:
                    optional_row("allowed", n)[:] = sequence.token_mask
                uniforms.append(sequence.uniform(stop - sequence.num_prompt_tokens) if samples else 0.0)
            except Exception as error:
                raise SequenceError(sequence, error) from error
            spans += first, stop - start, stop, sequence.slot, samples
            first += stop - start
        if decoding:
            tokens[list(decoding)] = list(decoding.values())
        rows = inputs["sequences"] = np.zeros(program.values["sequences"].shape, np.int32)
        rows[: len(chunks)] = self._slots[spans[at.SLOT :: at.SAMPLES + 1]]
        rows[: len(chunks), : at.SAMPLES + 1] = np.reshape(spans, (len(chunks), -1))
        rows[len(chunks) :, at.START] = size
        rows.view(np.float32)[: len(chunks), at.UNIFORM] = uniforms
        return program, inputs

    def _write_prefill(self, tokens: np.ndarray, sequence: Sequence, start: int, stop: int) -> None:
        indices, part = np.arange(start, stop), sequence.prompt[start:stop]
        tokens[:, at.CACHE_SLOT] = np.array(sequence.pages)[indices // at.PAGE] * at.PAGE + indices % at.PAGE
        tokens[: len(part), at.ID], tokens[: len(part), at.POSITION : at.FEATURE] = part.ids, part.positions
        tokens[: len(part), at.FEATURE] = self._features.rows(sequence, start, stop)
        # After a preemption, output tokens are recomputed too.
        tokens[len(part) :, at.ID] = sequence.tokens[start + len(part) : stop]
        tokens[len(part) :, at.POSITION : at.FEATURE] = indices[len(part) :, None] + sequence.rope_delta

    def _update_slot(self, sequence: Sequence) -> None:
        if sequence.written_epoch != sequence.epoch:
            self._write_params(sequence, self._slots[sequence.slot])
            sequence.written_epoch, sequence.num_written_pages = sequence.epoch, 0
        if (written := sequence.num_written_pages) < len(sequence.pages):
            self._slots[sequence.slot, at.PAGES + written : at.PAGES + len(sequence.pages)] = sequence.pages[written:]
            sequence.num_written_pages = len(sequence.pages)

    def _write_params(self, sequence: Sequence, row: np.ndarray) -> None:
        params = sequence.params
        penalties = (params.presence_penalty, params.frequency_penalty, params.repetition_penalty)
        biased, penalised = bool(params.logit_bias), penalties != (0, 0, 1)
        top_k = params.top_k if 0 < params.top_k < self._vocabulary else 0
        row[at.BIASED : at.VOCABULARY] = biased, penalised, sequence.token_mask is not None
        row[at.VOCABULARY : at.UNIFORM] = self._vocabulary, top_k, params.top_logprobs, len(sequence.picks)
        numbers = params.effective_temperature, params.top_p, params.min_p, *penalties
        row.view(np.float32)[at.TEMPERATURE : at.REPETITION + 1] = numbers
        if biased or penalised:
            history = np.zeros(self._prefill.values["history"].shape[1:], np.float32)
            history[at.BIAS, list(params.logit_bias)] = list(params.logit_bias.values())
            history[at.SEEN, sequence.prompt.ids] = 0.5
            np.add.at(history[at.SEEN], sequence.tokens[sequence.num_prompt_tokens : sequence.num_tokens], 1)
            self._executor.write("history", sequence.slot, history[None])


def _decode_row(sequence: Sequence, index: int) -> tuple[int, ...]:
    """An output token's row of `tokens`. One that the host has not seen yet is read on the device."""
    token = int(sequence.tokens[index]) if index < sequence.num_tokens else -1 - sequence.slot
    position = index + sequence.rope_delta
    return token, position, position, position, -1, sequence.pages[index // at.PAGE] * at.PAGE + index % at.PAGE
