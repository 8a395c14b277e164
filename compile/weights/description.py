"""Reads a checkpoint's small files, wherever each release of transformers puts them."""

import copy
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import tokenizers
import torch

from compile.models.families import VisionFamily, family_of
from compile.weights.source import REMEDY, SWIFT_ARGUMENTS, read_json
from runtime.errors import StillframeError
from runtime.frontend.template import Template

_QUANTIZATION = {"quantization_config"}
_QUESTION = "What is this?"
_VOCABULARY = {"tokenizer.json", "vocab.json", "merges.txt"}
_TOKENIZER = {*_VOCABULARY, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"}
_PROCESSORS = {"image_processor": "preprocessor_config.json", "video_processor": "video_preprocessor_config.json"}


@dataclass(frozen=True)
class Description:
    config: dict[str, Any]
    """With transformers' defaults filled in."""
    processor_config: dict[str, Any]
    tokenizer: dict[str, Any]
    template: str
    template_tokens: dict[str, str]
    end_tokens: tuple[int, ...]
    sampling: dict[str, float]

    @property
    def names(self) -> dict[int, str]:
        """The added tokens, by id."""
        return {token["id"]: token["content"] for token in self.tokenizer["added_tokens"]}


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        raise StillframeError(f"{folder} has no config.json. Set model.source to a transformers checkpoint.")
    config = read_json(folder / "config.json")
    family_of(config)
    if "quantization_config" not in config and (beside := read_json(folder / "quantize_config.json")):
        config["quantization_config"] = {"quant_method": "gptq"} | beside  # As AutoGPTQ saves it.
    text = config.get("text_config", config)
    if isinstance(text, dict) and (rope := text.pop("rope_parameters", None)):
        # Normalized to the form of transformers 4, which 5 reads too. 4 would ignore what 5 writes, and use a default.
        text |= {"rope_theta": rope.pop("rope_theta", text.get("rope_theta")), "rope_scaling": rope}
    return config


def plain(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the same model, unquantized."""
    return {key: value for key, value in config.items() if key not in _QUANTIZATION}


def empty_model(config: dict[str, Any]) -> Any:
    """transformers' own unquantized model, on the meta device."""
    import transformers

    with torch.device("meta"):
        loader = getattr(transformers, family_of(config).AUTO_CLASS)
        return loader.from_config(transformers.AutoConfig.for_model(**plain(copy.deepcopy(config))))


def check_pooling(folder: Path) -> None:
    """Refuses a sentence-transformers checkpoint whose own vector is not the last token's hidden state."""
    others = [f"the layer {path.name}" for path in folder.glob("*_Dense")]
    for path in folder.glob("*_Pooling/config.json"):
        fields = read_json(path)  # Older releases have a flag for each mode.
        flags = [key.removeprefix("pooling_mode_") for key, on in fields.items() if on and "pooling_mode_" in key]
        modes = (*flags, fields.get("pooling_mode"))
        others += [f"{mode} pooling" for mode in modes if mode not in (None, "lasttoken")]
    if others:
        raise StillframeError(
            f"The checkpoint embeds with {others[0]}, and only the last token's hidden state is supported. "
            "Choose another model.source."
        )


def overlay(base: Path, adapter: Path, target: Path) -> None:
    """Writes the base model's small files, with any tokenizer, template and processor that an adapter has."""
    target.mkdir()
    own_vocabulary = any((adapter / name).exists() for name in _VOCABULARY)
    for name in (*_TOKENIZER, *_PROCESSORS.values(), "processor_config.json", "generation_config.json"):
        folder = adapter if (adapter / name).exists() or (own_vocabulary and name in _TOKENIZER) else base
        if name.endswith(".json"):
            read_json(folder / name)  # An error names the user's file, and not its copy.
        if (folder / name).exists():
            shutil.copyfile(folder / name, target / name)
    shutil.copyfile(base / "config.json", target / "config.json")
    # The two may come from releases of transformers that keep one setting in different files.
    if not (adapter / "processor_config.json").exists() and (both := read_json(base / "processor_config.json")):
        kept = {key: x for key, x in both.items() if not (key in _PROCESSORS and (adapter / _PROCESSORS[key]).exists())}
        (target / "processor_config.json").write_text(json.dumps(kept))
    if template := _template(adapter) or _template(base):
        (target / "chat_template.jinja").write_text(template, "utf-8")
    # ms-swift saves no tokenizer with an adapter, and adds these again as it loads one.
    if added := read_json(adapter / SWIFT_ARGUMENTS).get("new_special_tokens"):
        described = _tokenizer(target, read_json(target / "tokenizer_config.json"))
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(described))
        tokenizer.add_special_tokens(added)
        tokenizer.save(str(target / "tokenizer.json"))


def describe(folder: Path, video: bool = False) -> Description:
    """With `video`, `processor_config` includes the video processor's config."""
    from transformers import AutoConfig

    fields = read_config(folder)
    try:
        config = AutoConfig.for_model(**plain(fields)).to_dict() | {
            key: fields[key] for key in fields.keys() & _QUANTIZATION
        }
    except Exception as error:  # transformers validates with errors of many kinds.
        raise StillframeError(f"transformers refuses {folder / 'config.json'}: {error}. {REMEDY}") from None
    has_vision = issubclass(family_of(fields), VisionFamily)
    processor_config = _processor_config(folder, video) if has_vision else {}

    settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    tokenizer = _tokenizer(folder, settings)
    named = {key: value["content"] if isinstance(value, dict) else value for key, value in settings.items()
             if key.endswith("_token")}  # fmt: skip
    tokens = {key: text for key, text in named.items() if isinstance(text, str)}
    generation = read_json(folder / "generation_config.json")
    declared = generation.get("eos_token_id") or []
    ends = {*(declared if isinstance(declared, list) else [declared])}
    ends |= {token["id"] for token in tokenizer["added_tokens"] if token["content"] == tokens.get("eos_token")}
    content = [{"type": "image"}, {"type": "text", "text": _QUESTION}] if has_vision else _QUESTION
    try:
        if not (template := _template(folder)):
            raise StillframeError(
                f"{folder} has no chat template (chat_template.jinja or chat_template.json). {REMEDY}"
            )
        template = _plain_template(config, template) if takes_pairs(template) else template
        rendered = Template(template, tokens).render([{"role": "user", "content": content}])
    # A text model's template adds the list of parts to a string.
    except (jinja2.TemplateError, ValueError, TypeError) as error:
        raise StillframeError(f"The chat template in {folder} cannot be used ({error}). {REMEDY}") from None
    found = Description(
        config, processor_config, tokenizer, template, tokens, tuple(sorted(ends)), _sampling(generation)
    )
    for kind in family_of(fields).STAND_IN.parts:
        if config[f"{kind}_token_id"] not in found.names:
            raise StillframeError(f"The checkpoint's tokenizer has no {kind} token, so it is another model's. {REMEDY}")
    if (found.names[config["image_token_id"]] if has_vision else _QUESTION) not in rendered:
        raise StillframeError(
            f"The chat template in {folder} has no place for {'a picture' if has_vision else 'text'}. {REMEDY}"
        )
    return found


def takes_pairs(template: str) -> bool:
    """Whether it is a reranker's template for sentence-transformers, whose roles are `query` and `document`."""
    return all(re.search(f"['\"]{role}['\"]", template) for role in ("query", "document"))


def _plain_template(config: dict[str, Any], pairs: str) -> str:
    """ChatML, which Qwen's rerankers were trained on. The runtime words a pair itself, as a user's message."""
    thought = "<think>\n\n</think>\n\n" * ("<think>" in pairs)
    return (
        f"{{% set media = {dict(family_of(config).STAND_IN.parts)!r} %}}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{{ media.get(part.type) or part.text }}{% endfor %}"
        f"{{% endif %}}<|im_end|>\n{{% endfor %}}<|im_start|>assistant\n{{{{ {thought!r} }}}}"
    )


def _processor_config(folder: Path, video: bool) -> dict[str, Any]:
    both = read_json(folder / "processor_config.json")
    image: dict[str, Any] = both.get("image_processor") or read_json(folder / "preprocessor_config.json")
    if not image.keys() >= {"image_mean", "image_std"} or not image.keys() & {"size", "min_pixels"}:
        raise StillframeError(f"{folder} has no usable preprocessor_config.json. {REMEDY}")
    if not video:
        return image
    return image | {"video": both.get("video_processor") or read_json(folder / "video_preprocessor_config.json")}


def _sampling(generation: dict[str, Any]) -> dict[str, float]:
    """As in transformers, a checkpoint is greedy unless it says `do_sample`."""
    names = ["repetition_penalty", *["temperature", "top_p", "top_k", "min_p"] * bool(generation.get("do_sample"))]
    found = {name: generation[name] for name in names if generation.get(name) is not None}
    return {"temperature": 1.0} | found if generation.get("do_sample") else found


def _tokenizer(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    tokenizer = read_json(folder / "tokenizer.json")
    if not tokenizer and (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        from transformers import AutoTokenizer

        converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer = json.loads(converted.backend_tokenizer.to_str())
    if "model" not in tokenizer:
        raise StillframeError(f"{folder} has no usable tokenizer.json. {REMEDY}")
    if (tokenizer.get("decoder") or {}).get("type") != "ByteLevel":
        raise StillframeError(f"The tokenizer in {folder} is not byte-level BPE, the one kind that is supported.")
    # transformers also adds the tokens that only its own settings list.
    added = {int(n): {"id": int(n), **token} for n, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens", [])}
    # And any that they name is special, whatever its own entry says.
    listed = [settings.get(key) or () for key in ("additional_special_tokens", "extra_special_tokens")]
    named = [token for group in listed for token in (group.values() if isinstance(group, dict) else group)]
    special = {token["content"] if isinstance(token, dict) else token for token in named}
    for token in added.values():
        token["special"] = token.get("special", False) or token["content"] in special
    return tokenizer | {"added_tokens": [added[n] for n in sorted(added)]}


def _template(folder: Path) -> str:
    """Empty if the folder has none."""
    if (folder / "chat_template.jinja").exists():
        try:
            template = (folder / "chat_template.jinja").read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise StillframeError(f"The chat template in {folder} cannot be used ({error}). {REMEDY}") from None
    else:
        settings = read_json(folder / "tokenizer_config.json")
        template = read_json(folder / "chat_template.json").get("chat_template") or settings.get("chat_template") or ""
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry["name"] == "default"), "")
    return str(template)
