"""Embeddings: the prompt that Qwen's models were trained on for each input, and its way to a unit vector."""

import contextlib
import functools
import itertools
import secrets
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from runtime.core.protocol import Job, Output, Prompt, Query, Request
from runtime.errors import InputError, expected
from runtime.frontend.frontend import Frontend, overflow
from runtime.frontend.lifecycle import Lifecycle
from runtime.frontend.messages import Message, Part, check_text
from runtime.frontend.prompts import Prompter
from runtime.media.processor import Media
from runtime.package.manifest import Manifest

DEFAULT_INSTRUCTION = "Represent the user's input."
# A job holds about a GPU's step of text, or one input with pictures. So many jobs of a call are in the core at a time:
# enough to keep it busy, and few enough that others soon have their turn.
_JOB_CHARACTERS, _WINDOW = 8192, 6
_MARK = "\1"


class Input(NamedTuple):
    parts: tuple[Part, ...]
    instruction: str | None
    param: str
    """Its place in the request, for errors."""

    @property
    def is_text(self) -> bool:
        return all(isinstance(part, str) for part in self.parts)


class _Wrapping(NamedTuple):
    """A prompt around any text. `lead` and `trail` are tokenized with that text, as no control token parts them."""

    before: list[int]
    lead: str
    trail: str
    after: list[int]


class EmbeddingPrompter:
    """A vision model takes its chat template, with the instruction as the system message. A text model takes none.

    Either then gets the tokens that its tokenizer adds, which for Qwen's is the `<|endoftext|>` that is pooled.
    """

    def __init__(self, prompter: Prompter) -> None:
        self._prompter, self._tokenizer = prompter, prompter.tokenizer
        self._wrappings: dict[str | None, _Wrapping] = {}

    def jobs(
        self, inputs: Iterable[Input], batch: int, media_kwargs: Mapping[str, Any], lifecycle: Lifecycle
    ) -> Iterator[Job]:
        """Their queries are the inputs, in order. Texts are tokenized `batch` at a time."""
        texts: list[Input] = []
        characters = 0
        for each in inputs:
            lifecycle.check()
            if texts and (not each.is_text or len(texts) == batch or characters > _JOB_CHARACTERS):
                yield self._text_job(texts)
                texts, characters = [], 0
            if each.is_text:
                texts.append(each)
                characters += sum(len(part) for part in each.parts if isinstance(part, str))
            else:
                with naming(each.param):
                    job = self._picture_job(each, media_kwargs, lifecycle)
                yield job
        if texts:
            yield self._text_job(texts)

    def messages(self, parts: tuple[Part, ...], instruction: str | None) -> list[Message]:
        """For a vision model. Qwen's own code ends an instruction with a full stop, if it has no punctuation there."""
        instruction = (instruction or "").strip() or DEFAULT_INSTRUCTION
        instruction += "." * (not unicodedata.category(instruction[-1]).startswith("P"))
        return [Message("system", (instruction,)), Message("user", parts)]

    def _picture_job(self, each: Input, media_kwargs: Mapping[str, Any], lifecycle: Lifecycle) -> Job:
        for part in each.parts:
            if isinstance(part, Media) and part.kind == "video":
                raise InputError("Embeddings take text and pictures. Send a clip's frames as pictures.", part.param)
        prompter, (before, after) = self._prompter, self._tokenizer.added_around
        tiles, (prompt,) = prompter.build([self.messages(each.parts, each.instruction)], {}, media_kwargs, lifecycle)
        if before:
            shifted = Prompt(prompt.ids, prompt.features, prompt.positions + len(before))
            prompt = Prompt.join([prompter.place(before, None), shifted])
        prompt, visual = prompt.extended(after), sum(map(len, tiles))
        prompter.limit.check_prompt(len(prompt) - visual, visual)
        return Job(tiles, [Query(prompt)])

    def _text_job(self, inputs: Sequence[Input]) -> Job:
        """It renders no template and makes one call of the tokenizer, or a large GPU would wait for this thread."""
        limit, joiner = self._prompter.limit, "" if self._prompter.processor.placeholders else "\n"
        wrappings, texts, prompts = [], [], []
        for each in inputs:
            try:
                if not (text := joiner.join(part for part in each.parts if isinstance(part, str))):
                    raise InputError("It is empty. Give it some text, or leave it out.")
                limit.check_characters(len(text))
                wrappings.append(wrapping := self._wrapping(each.instruction))
                texts.append(wrapping.lead + check_text(text) + wrapping.trail)
            except InputError as error:
                raise _named(error, each.param) from None
        with limit.tokenizing(max(texts, key=len)):
            encoded = self._tokenizer.encode_texts(texts)
        for each, wrapping, ids in zip(inputs, wrappings, encoded, strict=True):
            prompts.append(np.array(wrapping.before + ids + wrapping.after, np.int32))
            if len(prompts[-1]) > limit.max_model_len:
                with naming(each.param):
                    limit.check_prompt(len(prompts[-1]))
        longest = max(map(len, prompts))
        features, positions = np.full(longest, -1, np.int32), np.arange(longest, dtype=np.int32)[:, None].repeat(3, 1)
        return Job((), [Query(Prompt(ids, features[: len(ids)], positions[: len(ids)])) for ids in prompts])

    def _wrapping(self, instruction: str | None) -> _Wrapping:
        if instruction not in self._wrappings:
            self._prompter.limit.check_characters(len(check_text(instruction or "")))
            before, after = self._tokenizer.added_around
            if self._prompter.processor.placeholders:
                own = self._from_template(instruction)
            else:
                own = _Wrapping([], f"Instruct: {instruction}\nQuery:" if instruction else "", "", [])
            self._wrappings[instruction] = own._replace(before=before + own.before, after=own.after + after)
        return self._wrappings[instruction]

    def _from_template(self, instruction: str | None) -> _Wrapping:
        """Renders a stand-in for the text, and finds it among the runs of tokens between control tokens."""
        _, (prompt,) = self._prompter.build([self.messages((_MARK,), instruction)])
        ids, controls = prompt.ids.tolist(), set(self._tokenizer.controls.values())
        edges = [-1, *(n for n, token in enumerate(ids) if token in controls), len(ids)]
        for start, stop in reversed(list(itertools.pairwise(edges))):
            text = b"".join(map(self._tokenizer.bytes_of, ids[start + 1 : stop])).decode()
            lead, found, trail = text.rpartition(_MARK)
            if found:
                return _Wrapping(ids[: start + 1], lead, trail, ids[stop:])
        raise InputError("The model's chat template has no place for the text.")


class Embeddings(NamedTuple):
    """A call whose last jobs may still be running. Its caller cancels them if it stops waiting."""

    parts: list["Future[np.ndarray]"]
    """Each job's unit vectors, float32 [inputs, dimensions]."""
    dimensions: int
    prompt_tokens: int

    def result(self) -> np.ndarray:
        try:
            return np.concatenate([np.zeros((0, self.dimensions), np.float32), *(p.result() for p in self.parts)])
        finally:
            self.cancel()

    def cancel(self) -> None:
        for part in self.parts:
            part.cancel()


def check_dimensions(manifest: Manifest, dimensions: int | None) -> int:
    """How many each vector will have."""
    if not manifest.embeds:
        raise InputError(
            f"This package gives no embeddings, as it is for {manifest.workload}. Build with workload=embed."
        )
    width = next(p.values["embeddings"].shape[1] for p in manifest.programs if p.kind == "causal")
    dimensions = width if dimensions is None else dimensions
    if isinstance(dimensions, bool) or not isinstance(dimensions, (int, np.integer)) or not 1 <= dimensions <= width:
        raise expected("dimensions", f"a whole number from 1 to {width}", dimensions)
    return dimensions


def embed(
    frontend: Frontend,
    inputs: Iterable[Input],
    dimensions: int | None = None,
    lifecycle: Lifecycle | None = None,
    media_kwargs: Mapping[str, Any] = {},
) -> Embeddings:
    """Prepares each input while the device works on those before it, and returns once the last is submitted."""
    manifest, lifecycle = frontend.manifest, lifecycle or Lifecycle()
    dimensions = check_dimensions(manifest, dimensions)
    frontend.prompter.processor.with_options(media_kwargs, [])  # A wrong option is refused with text alone too.

    read, parts, tokens = functools.partial(_unit_vectors, dimensions, manifest.dtype), list[Future[np.ndarray]](), 0
    try:
        for job in EmbeddingPrompter(frontend.prompter).jobs(inputs, manifest.limits.batch, media_kwargs, lifecycle):
            if len(parts) >= _WINDOW:
                parts[-_WINDOW].result()
            # The call has started once its first job has.
            request = Request(secrets.randbits(63), job, deadline=None if parts else lifecycle.deadline)
            parts.append(frontend.core.submit(request, lifecycle, read))
            tokens += sum(len(query.prompt) for query in job.queries)
    except BaseException:
        Embeddings(parts, dimensions, tokens).cancel()
        raise
    return Embeddings(parts, dimensions, tokens)


def _unit_vectors(dimensions: int, dtype: str, output: Output) -> np.ndarray:
    """Cut first and normalised after, as Matryoshka embeddings are."""
    if not np.isfinite(rows := np.array(output.rows)).all():
        raise overflow(dtype, "embeddings")
    rows = rows[:, :dimensions]
    vectors: np.ndarray = rows / np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows)), np.float32(1e-12))[:, None]
    return vectors


@contextlib.contextmanager
def naming(param: str) -> Iterator[None]:
    """Names the input that a refusal is about."""
    try:
        yield
    except InputError as error:
        raise _named(error, param) from None


def _named(error: InputError, param: str) -> InputError:
    exact = error.param and error.param.startswith((param, "mm_processor_kwargs"))
    return InputError(f"{param}: {error}", error.param if exact else param)
