"""Answers closed questions from anything that gives log-probabilities at these rows of these sequences."""

from collections.abc import Callable, Sequence

from runtime.answers.choices import MAX_QUESTIONS, Question, spellings, tally
from runtime.answers.results import Answer, Usage
from runtime.errors import InputError
from runtime.inputs.messages import Message
from runtime.inputs.prompts import Prompter
from runtime.scoring.job import Job, Query, Scores


def decide(
    prompter: Prompter, score: Callable[[Job], Scores], messages: Sequence[Message], questions: Sequence[Question]
) -> tuple[list[Answer], Usage]:
    """Answers each question as if it alone ended the last user message, or followed any other kind."""
    if not 1 <= len(questions) <= MAX_QUESTIONS:
        raise InputError(f"A request takes 1 to {MAX_QUESTIONS} questions, not {len(questions)}.", "questions")
    owners = [spellings(question.choices, prompter.encode_choice) for question in questions]
    # A model that may think would open its turn with that, and not with a choice.
    conversations = [_ask(messages, question.wording) for question in questions]
    picture, prompts = prompter.build(conversations, {"enable_thinking": False})

    # One query for each point where a spelling goes on: the tokens so far, and those that may follow.
    forks: dict[tuple[int, tuple[int, ...]], set[int]] = {}
    for index, spelt in enumerate(owners):
        for tokens in spelt:
            for n, token in enumerate(tokens):
                forks.setdefault((index, tokens[:n]), set()).add(token)
    queries = [Query(prompts[index], start, sorted(following)) for (index, start), following in forks.items()]
    scores = score(Job(picture, queries))
    step = {
        fork: dict(zip(sorted(following), row.tolist(), strict=True))
        for (fork, following), row in zip(forks.items(), scores.rows, strict=True)
    }

    answers = []
    for index, (question, spelt) in enumerate(zip(questions, owners, strict=True)):
        logprobs = {tokens: sum(step[index, tokens[:n]][t] for n, t in enumerate(tokens)) for tokens in spelt}
        answers.append(tally(question.choices, spelt, logprobs))
    shared = min(prompts[0].shared_length(prompt) for prompt in prompts)
    return answers, Usage(shared + sum(len(prompt) - shared for prompt in prompts), scores.cached_tokens, 0)


def _ask(messages: Sequence[Message], wording: str) -> list[Message]:
    if not messages or messages[-1].role != "user":
        return [*messages, Message("user", (wording,))]
    parts = messages[-1].parts
    if parts and isinstance(parts[-1], str):
        parts, wording = parts[:-1], f"{parts[-1]}\n{wording}"
    return [*messages[:-1], Message("user", (*parts, wording))]
