"""What every engine is given: prompts and replies that fit the package's context and cache."""

from dataclasses import dataclass, replace
from typing import Any

from compile.bench.generation.requests import Prompts, shortest_prompts
from compile.bench.generation.results import Report
from compile.bench.requests import TEXT_TOKENS
from compile.pictures import draw_picture
from runtime.errors import StillframeError
from runtime.generation.columns import PAGE
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package
from runtime.package.manifest import Manifest, Spec

NEW_TOKENS = 128
# A second turn's words and its share of the template.
_FOLLOW_UP_TOKENS = 64


@dataclass(frozen=True)
class Trial:
    package: Package
    duration: float
    new_tokens: int
    reference: Prompts
    batched: Prompts
    """The reference itself, if the cache holds a full batch of those."""
    batches: list[int]

    def begin(self, **setting: Any) -> Report:
        reference, most = self.reference, self.package.manifest.limits.batch
        report = Report(
            **setting,
            image=reference.picture.size if reference.picture else None,
            image_tokens=reference.image_tokens,
            text_tokens=reference.text_tokens,
            new_tokens=self.new_tokens,
            sampling=self.package.manifest.model.sampling,
            batch_text_tokens=None if self.batched is reference else self.batched.text_tokens,
        )
        if self.batches[-1] < most:
            report.notes.append(
                f"Batches above {self.batches[-1]} were not measured, as the cache cannot hold them. "
                "Lower --new-tokens, or rebuild with a larger shapes.cache_tokens."
            )
        return report


def plan_trial(
    package: Package, size: tuple[int, int], duration: float, text_tokens: int | None, new_tokens: int
) -> Trial:
    manifest, prompter = package.manifest, Prompter(package)
    reference = batched = fit_prompts(package, prompter, size, text_tokens, new_tokens, _FOLLOW_UP_TOKENS)

    def room(batch: int) -> int:
        """For each prompt. The scheduler keeps a spare page for every sequence."""
        return (cache_specs(manifest)[0].shape[0] // PAGE // batch - 1) * PAGE - new_tokens

    text = shortest_prompts(prompter, None)
    buckets = sorted(program.size for program in manifest.programs if program.kind == "decode")
    batches = [batch for batch in buckets if batch == 1 or room(batch) >= text.tokens]
    if batches[-1] > 1 and room(batches[-1]) < reference.tokens:
        batched = replace(text, text_tokens=max(text.tokens, min(reference.text_tokens, room(batches[-1]))))
    return Trial(package, duration, new_tokens, reference, batched, batches)


def fit_prompts(
    package: Package,
    prompter: Prompter,
    size: tuple[int, int],
    text_tokens: int | None,
    new_tokens: int,
    spare: int = 0,
) -> Prompts:
    """Prompts that leave room for a reply, or for `spare` tokens if that is more."""
    shortest = shortest_prompts(prompter, draw_picture(*size) if prompter.layout.max_tokens else None)
    least, context, reply = shortest.text_tokens, package.manifest.limits.context, max(new_tokens, spare)
    most = context - shortest.image_tokens - reply if context else prompter.text_tokens
    if most < least:
        raise StillframeError(
            f"A context of {context} tokens has no room for a prompt of {shortest.tokens} and a reply of {reply}. "
            "Lower --new-tokens, or rebuild with a larger shapes.context."
            if context
            else f"A prompt takes {least} tokens of text, and this package reads {most}. Raise shapes.text_tokens."
        )
    wanted = max(least, min(TEXT_TOKENS, most)) if text_tokens is None else text_tokens
    if not least <= wanted <= most:
        request = f"Beside a reply of {new_tokens} tokens, a request" if context else "A request"
        raise StillframeError(
            f"{request} to this package has {least} to {most} tokens of text, not {wanted}. "
            "Give --text-tokens a number in that range."
        )
    return replace(shortest, text_tokens=wanted)


def cache_specs(manifest: Manifest) -> list[Spec]:
    """Each layer's keys and values, with a row for each token that the cache can hold."""
    decode = next(program for program in manifest.programs if program.kind == "decode")
    return [spec for name, spec in decode.values.items() if name.startswith("cache.")]
