"""`POST /v1/decisions`: OpenAI's predicates, choices and scores, each asked as a closed question."""

import time
from typing import Any

import msgspec
from starlette.responses import Response

from runtime.answers.choices import Question
from runtime.answers.results import Answer
from runtime.errors import InputError
from runtime.http.body import convert, decode_object
from runtime.http.decision_input import parse_input, parse_instructions
from runtime.http.relay import Relay
from runtime.inputs.messages import Fetch
from runtime.inputs.pictures import Reserve
from runtime.responder import Responder


class _Option(msgspec.Struct):
    value: str | bool
    description: str | None = None

    @property
    def label(self) -> str:
        return self.value if isinstance(self.value, str) else str(self.value).lower()


class _Level(msgspec.Struct):
    label: str
    description: str | None = None


class _Asked(msgspec.Struct, tag_field="type", kw_only=True):
    instructions: str | list[dict[str, Any]]
    name: str | None = None


class _Predicate(_Asked, tag="predicate"):
    def options(self) -> tuple[str, list[_Level]]:
        return "type", [_Level("yes"), _Level("no")]

    def report(self, probabilities: list[float]) -> dict[str, Any]:
        return {"type": "predicate", "probability": probabilities[0]}


class _Choice(_Asked, tag="choice"):
    choices: list[_Option]

    def options(self) -> tuple[str, list[_Option]]:
        return "choices", self.choices

    def report(self, probabilities: list[float]) -> dict[str, Any]:
        shares = [{"value": o.value, "probability": p} for o, p in zip(self.choices, probabilities, strict=True)]
        confidence = max(probabilities)
        choice = self.choices[probabilities.index(confidence)].value
        return {"type": "choice", "choice": choice, "confidence": confidence, "probabilities": shares}


class _Score(_Asked, tag="score"):
    levels: list[_Level]

    def options(self) -> tuple[str, list[_Level]]:
        return "levels", self.levels

    def report(self, probabilities: list[float]) -> dict[str, Any]:
        shares = [{"value": n, "label": self.levels[n].label, "probability": p} for n, p in enumerate(probabilities)]
        score = sum(n * p for n, p in enumerate(probabilities))
        return {"type": "score", "score": score, "confidence": max(probabilities), "probabilities": shares}


class _Request(msgspec.Struct):
    input: str | list[dict[str, Any]]
    questions: list[_Predicate | _Choice | _Score]


def decide(responder: Responder, body: bytearray, reserve: Reserve, fetch: Fetch | None, relay: Relay) -> Response:
    """Answers one request. It blocks, so it belongs on a worker thread."""
    request = convert(decode_object(body), _Request)
    questions = [_question(asked, f"questions[{index}]") for index, asked in enumerate(request.questions)]
    messages = parse_input(request.input, reserve, fetch)
    try:
        answers, usage = responder.decide(messages, questions, relay.ticket)
    except InputError as error:  # The responder names fields as the Python API does.
        if error.param and error.param.startswith("input"):
            raise
        raise InputError(str(error), "questions" if error.param in ("choices", "questions") else "input") from None
    relay.usages.append(usage)
    relay.first_token_at = time.monotonic()
    decision = {
        "model": responder.name,
        "answers": [_report(asked, answer) for asked, answer in zip(request.questions, answers, strict=True)],
        "usage": {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        },
    }
    return Response(msgspec.json.encode(decision), media_type="application/json")


def _question(asked: _Predicate | _Choice | _Score, param: str) -> Question:
    field, options = asked.options()
    lines = [parse_instructions(asked.instructions, f"{param}.instructions")]
    lines += [f"{option.label}: {option.description}" for option in options if option.description]
    try:
        return Question("\n".join(lines), [option.label for option in options])
    except InputError as error:
        param += f".{field if error.param == 'choices' else 'instructions'}"
        raise InputError(f"{param} is not valid. {error}", param) from None


def _report(asked: _Predicate | _Choice | _Score, answer: Answer) -> dict[str, Any]:
    return {"name": asked.name, **asked.report(list(answer.probabilities.values())), "mass": answer.mass}
