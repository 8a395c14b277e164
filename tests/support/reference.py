"""transformers from end to end, with its own processor and loader. It shares no code with Stillframe."""

import base64
import importlib.util
import inspect
import io
import math

import numpy as np
import torch
from PIL import Image
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from tests.support.odd_pictures import saved, scene

_CLIP_PIXELS = {"shortest_edge": 4096, "longest_edge": 25165824}


class Transformers:
    def __init__(self, checkpoint, pillow=False, **image_options):
        """With `pillow`, it resizes with Pillow, not torchvision."""
        config = AutoConfig.from_pretrained(checkpoint)
        config.text_config.tie_word_embeddings = config.tie_word_embeddings  # Where version 4.57 looks for it.
        self.model = AutoModelForImageTextToText.from_pretrained(checkpoint, config=config, dtype=torch.float32).eval()
        if config.model_type == "idefics3":
            # Version 4.57 numbers a tile's rows and columns 0, 0, 1… 30. Version 5 has them right.
            table = self.model.model.vision_model.embeddings.position_embedding
            table.register_forward_pre_hook(lambda _, ids: torch.arange(ids[0].shape[1]).expand_as(ids[0]))
        self.processor = AutoProcessor.from_pretrained(checkpoint)
        if pillow:
            has_backends = importlib.util.find_spec("transformers.image_processing_backends")  # Version 4.57 has none.
            choice = {"backend": "pil"} if has_backends else {"use_fast": False}
            if not has_backends:  # Its Pillow form for Qwen ignores the checkpoint's size.
                image_options = {"size": self.processor.image_processor.size} | image_options
            self.processor.image_processor = AutoImageProcessor.from_pretrained(checkpoint, **choice)
        self.tokenizer = self.processor.tokenizer
        self.image_options = image_options

    def inputs(self, messages, tools=None):
        """From OpenAI-style messages, whose picture is a data URL, a file's bytes or a PIL image, and clip bytes."""
        images, clips, turns = [], [], []
        for message in messages:
            content = message["content"]
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            images += [_picture(part) for part in parts if part["type"].startswith("image")]
            clips += [_clip(part["video"]) for part in parts if part["type"] == "video"]
            parts = [part if part["type"] == "text" else {"type": part["type"].removesuffix("_url")} for part in parts]
            turns.append(message | {"content": parts})
        text = self.processor.apply_chat_template(turns, tools=tools, add_generation_prompt=True, tokenize=False)
        options = {"images": images, **self.image_options} if images else {}
        if clips:
            # Version 5 keeps the template's start and end around a clip's own, which the model's release did not.
            text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
            frames, metadata = map(list, zip(*clips, strict=True))
            options = {"images": images or None, "images_kwargs": dict(self.image_options), "videos": frames}
            options["videos_kwargs"] = {"video_metadata": metadata, "size": _CLIP_PIXELS}
        return self.processor(text=[text], return_tensors="pt", add_special_tokens=False, **options)

    def positions(self, messages):
        """Qwen3-VL's M-RoPE positions, [tokens, 3]. From version 5, transformers also wants each token's kind."""
        index = self.model.model.get_rope_index
        accepted = inspect.signature(index).parameters
        return index(**{name: x for name, x in self.inputs(messages).items() if name in accepted})[0][:, 0].T.numpy()

    @torch.no_grad()
    def rows(self, messages, extra=(), tools=None):
        """The log-probabilities after the prompt, and after each extra token."""
        inputs = dict(self.inputs(messages, tools))
        for name, values in (("input_ids", extra), ("attention_mask", 1), ("mm_token_type_ids", 0)):
            if name in inputs:
                more = torch.tensor(values, dtype=inputs[name].dtype).expand(1, len(extra))
                inputs[name] = torch.cat([inputs[name], more], 1)
        self.model.model.rope_deltas = None
        return self.model(**inputs, logits_to_keep=len(extra) + 1).logits[0].log_softmax(-1).numpy()

    def generate(self, messages, count, **options):
        """The greedy ids, past any end of the turn, and each step's log-probabilities before any penalty."""
        self.model.model.rope_deltas = None
        unwritable = list(range(len(self.tokenizer), self.model.lm_head.out_features)) or None
        options = {"eos_token_id": None, "pad_token_id": 0, "suppress_tokens": unwritable, "do_sample": False} | options
        inputs = {name: x for name, x in self.inputs(messages).items() if name != "token_type_ids"}  # From 4.57.
        found = self.model.generate(
            **inputs, max_new_tokens=count, output_logits=True, return_dict_in_generate=True, **options
        )
        return found.sequences[0, -len(found.logits) :].tolist(), torch.cat(found.logits).log_softmax(-1).numpy()

    def error(self, messages, reply, tools=None):
        """How far a reply's log-probabilities are from those that its own tokens get here."""
        return reply_error(reply, self.rows(messages, reply_ids(reply)[:-1], tools))

    def logprobs(self, messages):
        return self.rows(messages)[0]

    def probability(self, messages, *replies):
        """That the model's turn begins with one of these texts."""
        total = 0.0
        for reply in replies:
            ids = self.tokenizer.encode(reply, add_special_tokens=False)
            total += math.exp(self.rows(messages, ids[:-1])[range(len(ids)), ids].sum())
        return total

    def distance(self, engine, messages):
        """How far an engine's top 20 log-probabilities are from these: token by token, and rank by rank."""
        top = engine.chat(messages, top_logprobs=20).tokens[0].top_logprobs
        expected = self.logprobs(messages)[: len(self.tokenizer)]
        ours = np.array([token.logprob for token in top])
        return np.abs([ours - expected[[token.id for token in top]], ours - np.sort(expected)[:-21:-1]]).max()


class TextTransformers(Transformers):
    def __init__(self, checkpoint):
        self.model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    def inputs(self, messages, tools=None):
        turns = [m if isinstance(m["content"], str) else m | {"content": m["content"][0]["text"]} for m in messages]
        text = self.tokenizer.apply_chat_template(turns, tools, add_generation_prompt=True, tokenize=False)
        return self.tokenizer([text], return_tensors="pt", add_special_tokens=False)


def reply_ids(reply):
    return [token.id for token in reply.tokens]


def reply_error(reply, rows):
    """The largest distance of any log-probability in a reply from these."""
    steps = zip(reply.tokens, rows, strict=True)
    return np.abs([t.logprob - row[t.id] for token, row in steps for t in (token, *token.top_logprobs)]).max()


def user(*parts):
    """A conversation of one message, from texts, pictures and ready parts. None is left out."""
    return [{"role": "user", "content": [_part(part) for part in parts if part]}]


def frame(width, height, seed=0):
    """A JPEG file, grainy enough to show which filter resized it."""
    grain = np.random.default_rng(seed).integers(-48, 49, (height, width, 1), np.int16)
    return saved((scene(width, height, seed) + grain).clip(0, 255).astype(np.uint8), "JPEG", quality=90)


def _part(part):
    kind = "text" if isinstance(part, str) else "image"
    return part if isinstance(part, dict) else {"type": kind, kind: part}


def _picture(part):
    source = part["image"] if part["type"] == "image" else base64.b64decode(part["image_url"]["url"].partition(",")[2])
    return Image.open(io.BytesIO(source)).convert("RGB") if isinstance(source, bytes) else source


def _clip(data):
    from tests.support.clips import decoded  # PyAV is optional, and the tests of a GPU do without it.

    return decoded(data)
