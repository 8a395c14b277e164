"""The calls whose answers a release froze, through the public API alone. Changing one voids its frozen answer."""

import dataclasses
import io
from pathlib import Path

import numpy as np
from PIL import Image

FROZEN = Path(__file__).with_name("0.2.0")
"""The latest release's folder."""
OUTSIDE = Path(__file__).with_name("outside")
"""On the import path, this installs the backend `outside`."""

YES_NO = ["yes", "no"]
QUESTIONS = {"Is it dark?": YES_NO, "What is it?": ["red", "red car", "blue van"]}
INSTRUCTION = "You watch the front door of a house, by day and by night, and say what is there."
GREEDY = {"temperature": 0, "max_tokens": 8}
SCHEMA = {
    "type": "object",
    "properties": {"open": {"type": "boolean"}, "who": {"enum": ["courier", "nobody"]}},
    "required": ["open", "who"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "report", "description": "Reports a door.", "parameters": SCHEMA}}


def picture(width=128, height=96, shift=0):
    """By integer arithmetic, so that it is the same everywhere. The default size is the packages' own."""
    y, x, channel = np.indices((height, width, 3))
    return ((x * (channel + 2) + y * y // 7 + 80 * channel + 37 * shift) % 256).astype(np.uint8)


def clip():
    """A grey GIF, which loses nothing to a codec, at a size that needs no scaling."""
    first, *rest = (Image.fromarray(picture(shift=n)[..., 0]) for n in range(4))
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=500)
    return file.getvalue()


def user(text="Why is the sky blue?", **media):
    parts = [{"type": kind, kind: item} for kind, item in media.items()]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def _stop_string(engine):
    tokens = engine.chat(user(), **GREEDY).tokens
    return engine.chat(user(), **GREEDY, stop=[next(x.text for x in tokens[2:] if x.text.isascii() and x.text)])


def _stop_token(engine):
    return engine.chat(user(), **GREEDY, stop_token_ids=[engine.chat(user(), **GREEDY).tokens[3].id])


def _cached_prefix(engine):
    return [engine.chat([{"role": "system", "content": INSTRUCTION}, *user()], max_tokens=1, top_k=1) for _ in "123"][2]


def _tool_call(engine):
    """Without its id, which is random."""
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0, "max_tokens": 128}
    reply = engine.chat(user(), tools=[TOOL], chat_template_kwargs={"enable_thinking": False}, **options)
    (call,) = reply.tool_calls
    return {"name": call.name, "arguments": call.arguments, "finish_reason": reply.finish_reason}


_ANY = {
    "name": lambda engine: engine.name,
    "choose": lambda engine: engine.choose(None, "Is it day?", YES_NO, instruction="Guess.", list_choices=False),
    "choose_many": lambda engine: engine.choose_many(None, QUESTIONS),
    "first_token": lambda engine: engine.chat(user("Hello"), temperature=0, max_tokens=1, top_logprobs=5),
    "cached_prefix": _cached_prefix,
}
_PICTURES = {
    "choose_picture": lambda engine: engine.choose(picture(), "Is the door open?", YES_NO),
    "choose_other_size": lambda engine: engine.choose(picture(64, 160), "Is the door open?", YES_NO),
    "choose_large_picture": lambda engine: engine.choose(picture(400, 300), "Is the door open?", YES_NO),
    "choose_many_picture": lambda engine: engine.choose_many(picture(shift=1), QUESTIONS, instruction=INSTRUCTION),
}
_REPLIES = {
    "greedy": lambda engine: engine.chat(user(), **GREEDY, top_logprobs=3),
    "seeded": lambda engine: engine.chat(user(), max_tokens=8, temperature=0.9, seed=7),
    "chat_many": lambda engine: engine.chat_many([user("One"), user("And two"), user("Three?")], **GREEDY),
}
_OPTIONS = {
    "seeded_filters": lambda engine: engine.chat(
        user(), max_tokens=8, temperature=1.3, top_k=20, top_p=0.8, min_p=0.05, seed=11
    ),
    "stream": lambda engine: list(engine.stream(user("Tell a story."), **GREEDY)),
    "logit_bias": lambda engine: engine.chat(user(), **GREEDY, logit_bias={70: 100}),
    "penalties": lambda engine: engine.chat(
        user(), **GREEDY, logit_bias={70: 8, 71: 8}, presence_penalty=1, frequency_penalty=2, repetition_penalty=1.3
    ),
    "stop_string": _stop_string,
    "stop_token": _stop_token,
    "response_format": lambda engine: engine.chat(
        user(),
        temperature=0,
        max_tokens=96,
        response_format={"type": "json_schema", "json_schema": {"name": "door", "schema": SCHEMA}},
    ),
    "chat_picture": lambda engine: engine.chat(user("Describe it.", image=picture()), **GREEDY, top_logprobs=3),
    "chat_video": lambda engine: engine.chat(user("What happens?", video=clip()), **GREEDY, top_logprobs=3),
}
_THINKING = {
    "no_thinking": lambda engine: engine.chat(user(), **GREEDY, chat_template_kwargs={"enable_thinking": False}),
}
_REGIONS = {
    "region": lambda engine: engine.choose(picture(400, 300), "Is it open?", YES_NO, region=(0.5, 0.1, 1, 0.9)),
    "max_pixels": lambda engine: engine.choose_many(picture(400, 300), QUESTIONS, max_pixels=128 * 96),
}
# Both are exact. Which tokens of a changed frame are computed is a policy, which a release may improve.
_KEY_FRAMES = {
    "key_frame": lambda engine: engine.choose(picture(), "Is the door open?", YES_NO, camera="porch"),
    "same_frame": lambda engine: engine.choose_many(picture(), QUESTIONS, camera="porch"),
}
_EMBEDDINGS = {
    "text": lambda engine: engine.embed("A red door"),
    "several": lambda engine: engine.embed(["A van", picture(), {"image": picture(shift=1), "text": "A porch"}]),
    "instruction": lambda engine: engine.embed("A van", instruction="Find it", dimensions=8),
}
_TOOLS = {
    "tool_call": _tool_call,
    "n": lambda engine: engine.chat(user(), max_tokens=4, temperature=0.9, seed=7, n=2),
    "special_tokens": lambda engine: engine.chat(user(), **GREEDY, skip_special_tokens=False),
}
# By release and package, in the order of asking: `usage.cached_tokens` depends on what came before.
RELEASES = {
    "0.1.0": {
        "score": _ANY | _PICTURES,
        "chat": _ANY | _PICTURES | _REPLIES | _OPTIONS,
        "smolvlm": _ANY | _PICTURES,
        "gptq": _ANY | _REPLIES | _THINKING,
        "fp8": _ANY | _REPLIES,
        "outside": _PICTURES,
    },
    "0.2.0": {
        "cameras": _ANY | _PICTURES | _REGIONS | _KEY_FRAMES,
        "embed": _EMBEDDINGS,
        "awq": _ANY | _REPLIES | _TOOLS,
        "split": {name: (_REPLIES | _OPTIONS)[name] for name in ("greedy", "chat_picture", "chat_video")},
    },
}
CALLS = {name: calls for packages in RELEASES.values() for name, calls in packages.items()}
FOLDERS = {name: FROZEN.with_name(release) for release, packages in RELEASES.items() for name in packages}


def plain(value):
    """A result as JSON holds it."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return {"vectors": value.tolist()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value.hex() if isinstance(value, bytes) else value


def tables(inspection):
    """What `compile.inspect` reads from a package without running it."""
    found = {"programs": inspection.programs(), "kernels": inspection.kernels()}
    for kind in (row["kind"] for row in inspection.programs()):
        found |= {f"calls {kind}": inspection.calls(kind), f"buffers {kind}": inspection.buffers(kind)}
    return plain(found)
