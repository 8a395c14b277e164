"""Compares a package's token ids and pixels with those of the checkpoint's own tokenizer, template and processor.

The reference model is fed our ids and pixels, so it cannot see a fault ahead of them. Video is left out, as
transformers' video processors need torchvision.
"""

import codecs
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec.structs import replace

from compile.config.plan import Plan
from compile.models.families import VisionFamily, build_model
from compile.verify.pictures import draw_picture
from compile.weights.description import takes_pairs
from compile.weights.source import DESCRIPTION
from runtime.errors import InputError, StillframeError
from runtime.frontend.choices import NO_THINKING
from runtime.frontend.embeddings import EmbeddingPrompter, Input
from runtime.frontend.lifecycle import Lifecycle
from runtime.frontend.messages import Message
from runtime.frontend.prompts import Prompter
from runtime.frontend.reranking import TEXT_INSTRUCTION, pair_messages
from runtime.frontend.template import reserved_text
from runtime.package.folder import TEMPLATE, Package
from runtime.package.tokenizer import is_reserved

# A fortieth of a grey level, at the usual standard deviation of 0.5. Both sides resize with Pillow.
_PIXEL_BOUND = 2e-4
_ANY_LENGTH = 2**24
_SMALL_PICTURE = (90, 140)
# An e and its accent are apart here, which a normalizer may join.
_QUESTION = "Is the cafe\u0301's door open at 12:45?\nSay \"Yes\" if it isn't shut. 门开着吗 🚪"
_PARAMETERS = {"type": "object", "properties": {"at": {"type": "string"}}}
_TOOL = {"type": "function", "function": {"name": "look", "description": _QUESTION, "parameters": _PARAMETERS}}


def check_inputs(plan: Plan) -> None:
    """Raises if any probe's ids or pixels differ. It needs no weights."""
    package = Package.open(plan.package)
    limits = replace(package.manifest.limits, text_tokens=_ANY_LENGTH, context=_ANY_LENGTH)
    prompter = Prompter(dataclasses.replace(package, manifest=replace(package.manifest, limits=limits)))
    with tempfile.TemporaryDirectory(dir=plan.package.parent) as folder:
        # A copy, as transformers refuses the byte order mark that an editor on Windows may have left.
        for path in (path for pattern in DESCRIPTION for path in plan.checkpoint.glob(pattern) if path.is_file()):
            Path(folder, path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        reference = _Preprocessor(folder, plan, prompter)
    reserved = reserved_text(package.path(TEMPLATE).read_text("utf-8"), plan.model)
    listed = reference.tokenizer.added_tokens_decoder
    added = [token.content for n, token in listed.items() if not token.special and n < plan.model.vocabulary]
    typed = [text for text in added if not is_reserved(text, reserved)]

    for name, messages in _probes(plan, reference.vision is not None, typed, prompter.calls_tools):
        tools = [_TOOL] if messages[-1].role == "tool" else []
        try:
            tiles, (prompt,) = prompter.build([messages], tools=tools)
        except InputError:
            if len(messages) == 1:
                raise
            continue  # Some templates refuse a role, and a request with it gets that error.
        expected = reference.inputs(messages, tools)
        if tiles and reference.vision:
            _compare_pixels(name, reference.vision.reference_inputs(prompt, tiles), expected)
        _compare_ids(name, prompt.ids.tolist(), expected["input_ids"][0].tolist(), reference.tokenizer)
    if plan.settings.embeds:
        _check_embedding_prompts(prompter, reference)
    if reference.pair_template and not reference.vision:
        _check_pair(prompter, reference)


def _check_embedding_prompts(prompter: Prompter, reference: "_Preprocessor") -> None:
    """With the tokens that the tokenizer adds. Blanks at a text's ends show a template that trims it."""
    builder, tokenizer = EmbeddingPrompter(prompter), reference.tokenizer
    inputs = [Input((_QUESTION,), None, ""), Input((f"\n {_QUESTION} ",), "Find doors", "")]
    (job,) = builder.jobs(inputs, len(inputs), {}, Lifecycle())
    for each, query in zip(inputs, job.queries, strict=True):
        if reference.vision:
            messages = builder.messages(each.parts, each.instruction)
            text = reference.render([{"role": m.role, "content": reference.content(m)} for m in messages])
        else:
            text = f"Instruct: {each.instruction}\nQuery:" * bool(each.instruction) + str(each.parts[0])
        _compare_ids("a text to embed", query.prompt.ids.tolist(), tokenizer(text)["input_ids"], tokenizer)


def _check_pair(prompter: Prompter, reference: "_Preprocessor") -> None:
    """The package does not use a template for pairs, so it must word one as that does."""
    fields = {"system": TEXT_INSTRUCTION, "query": _QUESTION, "document": "It is shut."}
    text = reference.render([{"role": role, "content": text} for role, text in fields.items()], reference.pair_template)
    _, (prompt,) = prompter.build([pair_messages((_QUESTION,), (fields["document"],), None, False)], NO_THINKING)
    theirs = reference.tokenizer(text, add_special_tokens=False)["input_ids"]
    _compare_ids("a query and a document to rerank", prompt.ids.tolist(), theirs, reference.tokenizer)


def _probes(
    plan: Plan, reads_pictures: bool, added: Sequence[str], calls_tools: bool
) -> Iterator[tuple[str, list[Message]]]:
    question = Message("user", (_QUESTION,))
    yield "a question", [question]
    yield "a system message", [Message("system", ("You watch a door.",)), question]
    yield "a second turn", [question, Message("assistant", ("No.",)), Message("user", ("Are you sure?",))]
    if calls_tools:
        call = {"type": "function", "function": {"name": "look", "arguments": {"at": "门 <1>"}}}
        calling = Message("assistant", ("I will look.",), tool_fields={"tool_calls": [call]})
        yield "a tool call", [question, calling, Message("tool", ('{"open": true}',))]
    if added:
        yield "the added tokens", [Message("user", (f"What is at {' or '.join(added)}, and at{''.join(added)}?",))]
    if reads_pictures:
        camera = plan.settings.shapes.images[0]
        yield "a {}x{} picture".format(*camera), [Message("user", (draw_picture(*camera), "Who is it?"))]
        yield "a small picture", [Message("user", ("Look:", draw_picture(*_SMALL_PICTURE), "Who is it?"))]


class _Preprocessor:
    """transformers' own preprocessing of the checkpoint, at the package's pixel budget."""

    def __init__(self, folder: str, plan: Plan, prompter: Prompter) -> None:
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.vision: VisionFamily | None = None
        self._processor = prompter.processor
        # As in AutoProcessor, which itself would load the video processor too.
        self._settings: dict[str, Any] = {}
        if isinstance(family := build_model(plan.config, plan.processor_config, "float32"), VisionFamily):
            self.vision, name = family, family.IMAGE_PROCESSOR
            # In transformers 4, the plain name is the form that uses Pillow.
            pillow = getattr(transformers, f"{name}Pil" if hasattr(transformers, f"{name}Pil") else name)
            self._images = pillow.from_pretrained(folder)
            self._settings = transformers.ProcessorMixin.get_processor_dict(folder)[0]
        template = self._settings.get("chat_template") or self.tokenizer.get_chat_template()
        self._template = template["default"] if isinstance(template, dict) else template
        self.pair_template = self._template if takes_pairs(self._template) else ""
        if self.pair_template:
            self._template = (plan.package / TEMPLATE).read_text("utf-8")

    def render(self, turns: Sequence[Mapping[str, Any]], template: str = "", tools: Sequence[Any] = ()) -> str:
        options = {"chat_template": template or self._template, "add_generation_prompt": True, "tokenize": False}
        return str(self.tokenizer.apply_chat_template(turns, tools or None, **options))

    def inputs(self, messages: Sequence[Message], tools: Sequence[Any]) -> Mapping[str, torch.Tensor]:
        pictures = [part for message in messages for part in message.parts if not isinstance(part, str)]
        turns = [
            {"role": message.role, "content": self.content(message), **message.tool_fields} for message in messages
        ]
        text = self.render(turns, tools=tools)
        if pictures and self.vision:
            parts = self._images, self.tokenizer, self._settings
            return self.vision.reference_preprocess(*parts, self._processor, text, *pictures)
        return dict(self.tokenizer([text], add_special_tokens=False, return_tensors="pt"))

    def content(self, message: Message) -> object:
        if not self.vision:
            return message.parts[0]
        return [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in message.parts]


def _compare_ids(name: str, ours: list[int], theirs: list[int], tokenizer: Any) -> None:
    if ours == theirs:
        return
    first = next(n for n in range(len(ours) + 1) if ours[n : n + 1] != theirs[n : n + 1])
    found, expected = (tokenizer.convert_ids_to_tokens(ids[first : first + 6]) for ids in (ours, theirs))
    raise StillframeError(
        f"For {name}, the package's token ids are not transformers', so no package was written. From token {first} "
        f"it has {found}, and transformers has {expected}. If the checkpoint's tokenizer files disagree with each "
        "other, load its processor in transformers and write it again with save_pretrained."
    )


def _compare_pixels(name: str, ours: Mapping[str, torch.Tensor], theirs: Mapping[str, torch.Tensor]) -> None:
    for key in sorted(ours.keys() & theirs.keys() - {"mm_token_type_ids"}):
        if ours[key].shape != theirs[key].shape:
            cause = f"{key} has the shape {list(ours[key].shape)}, not {list(theirs[key].shape)}"
        elif not (error := float((ours[key] - theirs[key]).abs().max())) <= _PIXEL_BOUND:
            cause = f"{key} differs by up to {error:.2g}"
        else:
            continue
        raise StillframeError(
            f"For {name}, the package's pixels are not transformers', so no package was written: {cause}. The "
            "checkpoint's image processor has a setting that is not supported, such as another resample, "
            "rescale_factor or do_normalize. Compare its preprocessor_config.json with the base model's."
        )
