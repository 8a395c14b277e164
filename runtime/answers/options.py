"""Everything that a request may say about its reply, apart from the prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from runtime.answers.sampling import Sampling


@dataclass(frozen=True)
class Options:
    """Checked options. `read_options` makes them."""

    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    response_format: Mapping[str, Any] | None = None
    """OpenAI's `json_object` or `json_schema`. None for plain text."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    mm_processor_kwargs: Mapping[str, Any] = field(default_factory=dict)


def read_options(given: Mapping[str, Any], defaults: Mapping[str, float]) -> Options:
    """From the fields of `Options` and `Sampling` in one flat mapping. One that is absent or None takes its default."""
    fields = {**defaults, **{name: value for name, value in given.items() if value is not None}}
    sampling = Sampling(**{name: fields.pop(name) for name in fields.keys() & Sampling.__dataclass_fields__})
    return Options(sampling, **fields)
