"""Closed questions: how one is worded, which token sequences count for each choice, and how they add up."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from runtime.core.protocol import Camera, Job, Query
from runtime.errors import InputError, expected
from runtime.frontend.lifecycle import Lifecycle
from runtime.frontend.messages import Message, check_text
from runtime.frontend.prompts import Prompter
from runtime.frontend.results import Answer, Usage
from runtime.media.processor import number_fault
from runtime.media.regions import Region, View, check_region

MAX_CHOICES = 255
MAX_QUESTIONS = 400
MAX_VIEWS = 16
MAX_CAMERA_NAME = 256
# A spelling of n tokens is scored after each of its n prefixes, which hold n × (n + 1) / 2 tokens with those scored.
MAX_CHOICE_TOKENS = 2**21
MAX_QUERIES = 2**16
LONG_QUERIES = 1024  # A request with more counts as long, since its thread waits until all are scored.
MAX_CHARACTERS = 2**26  # Of all the questions' prompts together, since each is tokenized whole.
_QUERY_BYTES = 1200  # Of its objects here, and of its result.
# A model that may think would open its turn with that, and not with a choice.
NO_THINKING = {"enable_thinking": False}

Tokens = tuple[int, ...]
Forks = dict[tuple[int, Tokens], set[int]]
"""For each point where a spelling goes on, the question and the tokens so far: the tokens that may follow."""


class Scores(NamedTuple):
    rows: Sequence[np.ndarray]
    """For each query of a job, its wanted log-probabilities."""
    cached_tokens: int = 0
    reused: float = 0.0


@dataclass(frozen=True)
class Question:
    """A question and the texts that may answer it."""

    text: str
    choices: Sequence[str]
    list_choices: bool = True
    region: Region | None = None
    """The part of the picture that the model sees: left, top, right and bottom, as shares of the upright frame."""
    max_pixels: int | None = None
    """The most pixels that the region, or the whole picture, keeps when it is resized."""

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise InputError(f"A question must be text that is not empty, not {self.text!r}.", "question")
        if not isinstance(self.choices, (list, tuple)) or not all(isinstance(c, str) for c in self.choices):
            raise InputError(f"Choices must be a list of texts such as ['yes', 'no'], not {self.choices!r}.", "choices")
        if not 2 <= len(self.choices) <= MAX_CHOICES:
            raise InputError(f"A question takes 2 to {MAX_CHOICES} choices, not {len(self.choices)}.", "choices")
        for choice, count in Counter(check_text(choice, "choices").strip() for choice in self.choices).items():
            if not choice:
                raise InputError("A choice is empty. Give each one some text.", "choices")
            if count > 1:
                raise InputError(f"The choice {choice!r} is given {count} times. Give each once.", "choices")
        if self.region is not None:
            object.__setattr__(self, "region", check_region(self.region))
        if self.max_pixels is not None and (fault := number_fault("max_pixels", self.max_pixels)):
            raise InputError(f"max_pixels {fault}", "max_pixels")

    @property
    def wording(self) -> str:
        """The text that the model reads."""
        if not self.list_choices:
            return self.text
        *others, last = (choice.strip() for choice in self.choices)
        return f"{self.text}\nAnswer {', '.join(others)} or {last}."


def spellings(choices: Sequence[str], encode: Callable[[str], Sequence[int]]) -> dict[Tokens, str]:
    """Maps each token sequence that counts to its choice: as given, in lower case or with a capital, spaced or not."""

    def spaced(*texts: str) -> set[Tokens]:
        return {tuple(encode(space + text)) for text in set(texts) for space in ("", " ")}

    given: dict[Tokens, str] = {}
    recased: dict[Tokens, list[str]] = {}
    for choice in choices:
        text = choice.strip()
        for tokens in spaced(text):
            if given.setdefault(tokens, choice) != choice:
                raise InputError(f"The model reads {given[tokens]!r} and {choice!r} alike. Give one.", "choices")
        for tokens in spaced(text.lower(), text.capitalize(), text[0].upper() + text[1:]):
            recased.setdefault(tokens, []).append(choice)
    # With both `US` and `us` on offer, each keeps its own spelling, and `Us` counts for neither.
    return {tokens: owners[0] for tokens, owners in recased.items() if len(owners) == 1} | given


def combine(choices: Sequence[str], owners: Mapping[Tokens, str], logprobs: Mapping[Tokens, float]) -> Answer:
    """Adds up each choice's spellings. A reply counts for the longest spelling that it begins with."""
    best = max(logprobs[tokens] for tokens in owners)  # Scaled by this, so that long choices do not underflow.
    totals = dict.fromkeys(choices, 0.0)
    for tokens, choice in owners.items():
        share = float(np.exp(logprobs[tokens] - best))
        totals[choice] += share
        shorter = next((tokens[:n] for n in range(len(tokens) - 1, 0, -1) if tokens[:n] in owners), None)
        if shorter:
            totals[owners[shorter]] -= share
    mass = sum(max(total, 0.0) for total in totals.values())
    probabilities = {choice: max(total, 0.0) / mass for choice, total in totals.items()}
    return Answer(max(choices, key=probabilities.__getitem__), probabilities, min(mass * float(np.exp(best)), 1.0))


def decide(
    prompter: Prompter,
    score: Callable[[Job], Scores],
    messages: Sequence[Message],
    questions: Sequence[Question],
    lifecycle: Lifecycle | None = None,
    media_kwargs: Mapping[str, Any] = {},
    camera: Camera | None = None,
) -> tuple[list[Answer], Usage]:
    """Answers each question as if it alone ended the last user message, or followed any other kind.

    The questions on one view of the picture are one job, and share its pass and its key frame.
    """
    check_question_count(len(questions))
    lifecycle, groups = lifecycle or Lifecycle(), group_by_view(questions)
    owners, forks = _plan_queries(prompter, questions, lifecycle)
    _check_length(prompter, messages, questions, lifecycle)
    if len(forks) > LONG_QUERIES:
        lifecycle.on_long()
    pictures = {} if list(groups) == [View()] else prompter.cut_views(messages, groups, media_kwargs, lifecycle)

    # All jobs are built before any runs, so that a refusal wastes none of the device's time.
    jobs: dict[View, Job] = {}
    asked: list[tuple[int, Tokens]] = []
    prompt_tokens = 0
    for view, members in groups.items():
        conversations = [_ask(messages, questions[index].wording) for index in members]
        tiles, prompts = prompter.build(conversations, NO_THINKING, media_kwargs, lifecycle, pictures.get(view))
        prompt_of = dict(zip(members, prompts, strict=True))
        asked += (own := [fork for fork in forks if fork[0] in prompt_of])
        if camera and not tiles:
            raise InputError("camera names the source of a picture, and there is none. Leave it out.", "camera")
        queries = [Query(prompt_of[index], start, sorted(forks[index, start])) for index, start in own]
        jobs[view] = Job(tiles, queries, camera and structs.replace(camera, name=repr((camera.name, *view))))
        shared = min(prompts[0].shared_length(prompt) for prompt in prompts)
        prompt_tokens += shared + sum(len(prompt) - shared for prompt in prompts)
    lifecycle.on_prepared(sum(tile.pixels.nbytes for job in jobs.values() for tile in job.tiles))

    scores = [score(job) for job in jobs.values()]
    rows = zip(asked, (row for each in scores for row in each.rows), strict=True)
    step = {fork: dict(zip(sorted(forks[fork]), row.tolist(), strict=True)) for fork, row in rows}
    reused = {index: each.reused for members, each in zip(groups.values(), scores, strict=True) for index in members}
    answers = []
    for index, (question, spelled) in enumerate(zip(questions, owners, strict=True)):
        logprobs = {tokens: sum(step[index, tokens[:n]][t] for n, t in enumerate(tokens)) for tokens in spelled}
        answers.append(replace(combine(question.choices, spelled, logprobs), reused=reused[index]))
    return answers, Usage(prompt_tokens, sum(each.cached_tokens for each in scores), 0)


def group_by_view(questions: Sequence[Question]) -> dict[View, list[int]]:
    """The indices of the questions on each region and size, in the order of their first questions."""
    groups: dict[View, list[int]] = {}
    for index, question in enumerate(questions):
        groups.setdefault(View(question.region, question.max_pixels), []).append(index)
    if len(groups) > MAX_VIEWS:
        raise InputError(
            f"The questions have {len(groups)} different pairs of region and max_pixels, each of which takes a pass "
            f"of its own, and a request takes {MAX_VIEWS}. Ask fewer at a time.",
            "questions",
        )
    return groups


def name_camera(name: object) -> Camera | None:
    """A request's `camera`, for a frame that was taken now."""
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= MAX_CAMERA_NAME):
        raise expected("camera", f"a name of 1 to {MAX_CAMERA_NAME} characters", name)
    return None if name is None else Camera(name)


def check_question_count(count: int) -> None:
    if not 1 <= count <= MAX_QUESTIONS:
        raise InputError(f"A request takes 1 to {MAX_QUESTIONS} questions, not {count}.", "questions")


def _plan_queries(
    prompter: Prompter, questions: Sequence[Question], lifecycle: Lifecycle
) -> tuple[list[dict[Tokens, str]], Forks]:
    """Each question's spellings, and the forks, of which each is one query. It stops as soon as they are too many."""
    owners, spent = [], 0
    forks: Forks = {}
    too_many = "The choices are too many and too long to score together. Shorten them, or ask fewer at a time."

    def encode(text: str) -> list[int]:
        nonlocal spent
        tokens = prompter.encode_choice(text)
        if (spent := spent + len(tokens) * (len(tokens) + 1) // 2) > MAX_CHOICE_TOKENS:
            raise InputError(too_many, "choices")
        return tokens

    for index, question in enumerate(questions):
        lifecycle.check()
        num_forks, spent_before = len(forks), spent
        owners.append(spellings(question.choices, encode))
        for tokens in owners[-1]:
            for n, token in enumerate(tokens):
                forks.setdefault((index, tokens[:n]), set()).add(token)
        if len(forks) > MAX_QUERIES:
            raise InputError(too_many, "choices")
        lifecycle.hold(_QUERY_BYTES * (len(forks) - num_forks) + 8 * (spent - spent_before))
    return owners, forks


def _check_length(
    prompter: Prompter, messages: Sequence[Message], questions: Sequence[Question], lifecycle: Lifecycle
) -> None:
    """Refuses text that is too long after tokenizing it for one question, and not for each."""
    if len(questions) == 1:
        return
    texts = [replace(m, parts=tuple(part for part in m.parts if isinstance(part, str))) for m in messages]
    shared = sum(len(part) + 1 for m in texts for part in (*m.parts, m.reasoning) if isinstance(part, str))
    wordings = [question.wording for question in questions]
    if shared + len(longest := max(wordings, key=len)) > prompter.limit.text_tokens:
        prompter.build([_ask(texts, longest)], NO_THINKING, lifecycle=lifecycle)
    if (total := shared * len(questions) + sum(map(len, wordings))) > MAX_CHARACTERS:
        raise InputError(
            f"With the text that they share, the questions have {total:,} characters, and a request takes "
            f"{MAX_CHARACTERS:,}. Ask fewer at a time.",
            "questions",
        )


def _ask(messages: Sequence[Message], wording: str) -> list[Message]:
    if not messages or messages[-1].role != "user":
        return [*messages, Message("user", (wording,))]
    parts = messages[-1].parts
    if parts and isinstance(parts[-1], str):
        parts, wording = parts[:-1], f"{parts[-1]}\n{wording}"
    return [*messages[:-1], Message("user", (*parts, wording))]
