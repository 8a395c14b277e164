import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from runtime.inputs.layouts.qwen3_vl import VideoLimits
from runtime.inputs.prompts import Prompter
from runtime.package.folder import TEMPLATE, TOKENIZER, Package

MEDIA_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|%s_pad|><|vision_end|>' % part.type }}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\n' }}"
)


@pytest.fixture
def chat_prompter(qwen_package, tmp_path):
    """Makes the tiny Qwen's prompter as a package that generates has it. Other keywords replace the video limits."""

    def make(context=4096, template=MEDIA_TEMPLATE, layout=None, tokens=(), tokenizer=qwen_package, **video):
        manifest = Package.open(qwen_package).manifest
        limits = replace(VideoLimits("<|video_pad|>", 2.0, 768, 512 * 320, 4096, 25165824), **video)
        manifest = replace(
            manifest,
            model=replace(manifest.model, layout=layout or replace(manifest.model.layout, video=limits)),
            limits=replace(manifest.limits, text_tokens=context, context=context),
        )
        definition = json.loads((tokenizer / TOKENIZER).read_bytes())
        added = definition["added_tokens"]
        added += [added[-1] | {"id": added[-1]["id"] + n, "content": text} for n, text in enumerate(tokens, 1)]
        (tmp_path / TOKENIZER).write_text(json.dumps(definition))
        (tmp_path / TEMPLATE).write_text(template)
        return Prompter(SimpleNamespace(manifest=manifest, path=tmp_path.joinpath))

    return make
