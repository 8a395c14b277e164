"""The public Python API."""

import contextlib
import copy
import queue
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict, cast

import numpy as np
from PIL import Image

from runtime.errors import InputError, StillframeError
from runtime.frontend.choices import Question, name_camera
from runtime.frontend.embeddings import Input, embed
from runtime.frontend.frontend import Frontend, wait_for
from runtime.frontend.lifecycle import Lifecycle
from runtime.frontend.messages import parse_messages, picture_messages
from runtime.frontend.results import Answer, Delta, Reply
from runtime.media.pictures import PictureSource, open_picture
from runtime.media.processor import Media
from runtime.media.regions import Region

if TYPE_CHECKING:
    from typing_extensions import Unpack

Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Embeddable: TypeAlias = PictureSource | Mapping[str, Any]


class ChatOptions(TypedDict, total=False):
    """What `chat`, `chat_many` and `stream` take, under OpenAI's and vLLM's names. None asks for the default."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    top_logprobs: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    response_format: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    n: int | None
    chat_template_kwargs: Mapping[str, Any] | None
    mm_processor_kwargs: Mapping[str, Any] | None


class Engine:
    """A loaded package. It may be called from several threads, which overlaps their image decoding with the GPU."""

    def __init__(self, frontend: Frontend) -> None:
        if not isinstance(frontend, Frontend):
            raise TypeError("Open a package with Engine.load(folder).")
        self._frontend = frontend

    @classmethod
    def load(cls, folder: str | Path) -> "Engine":
        """Opens the package that `python -m compile` built in `folder`, checks it and warms it up."""
        return cls(Frontend(folder))

    @property
    def name(self) -> str:
        """The model's name, which says so when its weights are random."""
        return self._frontend.name

    def choose(
        self,
        image: PictureSource | None,
        question: str,
        choices: Sequence[str],
        *,
        instruction: str | None = None,
        list_choices: bool = True,
        region: Region | None = None,
        max_pixels: int | None = None,
        camera: str | None = None,
    ) -> Answer:
        """Answers a closed question about a path, file bytes, PIL image or RGB array, or about no picture.

        `region` is left, top, right and bottom, as shares of the upright picture. The model sees that part alone, cut
        out at full detail and then resized to at most `max_pixels`.

        `camera` names the fixed camera that took the picture. A package built with `shapes.cameras` then computes only
        what differs from that camera's key frame, which is an approximation.
        """
        asked = Question(question, choices, list_choices, region, max_pixels)
        return self._decide(image, [asked], instruction, camera)[0]

    def choose_many(
        self,
        image: PictureSource | None,
        questions: Mapping[str, Sequence[str]],
        *,
        instruction: str | None = None,
        list_choices: bool = True,
        region: Region | None = None,
        max_pixels: int | None = None,
        camera: str | None = None,
    ) -> dict[str, Answer]:
        """Answers each question as `choose` would, and computes the picture and the instruction once for all."""
        if not isinstance(questions, Mapping):
            raise InputError("questions must map each question to its choices: {'Is it dark?': ['yes', 'no']}.")
        asked = [Question(text, choices, list_choices, region, max_pixels) for text, choices in questions.items()]
        return dict(zip(questions, self._decide(image, asked, instruction, camera), strict=True))

    def chat(self, messages: Conversation, **options: "Unpack[ChatOptions]") -> Reply:
        """Replies to OpenAI-style messages. A `score` package replies with one token, greedy by default."""
        checked = self._frontend.options(options)
        return wait_for(self._frontend.chat(parse_messages(messages), checked))

    def chat_many(self, conversations: Iterable[Conversation], **options: "Unpack[ChatOptions]") -> list[Reply]:
        """Replies to each conversation as `chat` would, in batches. The first failure cancels the rest."""
        checked = self._frontend.options(options)
        if not isinstance(conversations, Iterable):
            raise InputError("conversations must be a list, each of whose items is a list of messages.")
        # A batch runs and another stands ready. More would only hold their pictures in memory.
        window = 2 * self._frontend.manifest.slots
        futures: dict[int, Future[Reply]] = {}
        replies: dict[int, Reply] = {}
        ended: queue.SimpleQueue[int] = queue.SimpleQueue()

        def start(index: int, messages: Conversation) -> None:
            with _naming(index):
                futures[index] = self._frontend.chat(parse_messages(messages), checked)
            futures[index].add_done_callback(lambda _: ended.put(index))

        def collect(index: int) -> None:
            with _naming(index):
                replies[index] = futures.pop(index).result()

        try:
            for index, messages in enumerate(conversations):
                start(index, messages)
                while len(futures) >= window or not ended.empty():
                    collect(ended.get())
            while futures:
                collect(ended.get())
        finally:
            for future in futures.values():
                future.cancel()
        return [replies[index] for index in range(len(replies))]

    def stream(self, messages: Conversation, **options: "Unpack[ChatOptions]") -> Generator[Delta, None, None]:
        """Starts `chat`'s reply, and yields it a token at a time. Closing or dropping the iterator cancels it."""
        checked = self._frontend.options(options)
        deltas: queue.SimpleQueue[Delta | None] = queue.SimpleQueue()
        lifecycle = _Streamed()
        future = self._frontend.chat(parse_messages(messages), checked, deltas.put, lifecycle)
        compiles = checked.response_format or (checked.tools and checked.tools.callable)
        stream = self._follow(future, deltas, lifecycle.accepted if compiles else None)
        next(stream)  # A generator that has not started would skip its `finally` when closed.
        return cast("Generator[Delta, None, None]", stream)

    def embed(
        self,
        inputs: Embeddable | Iterable[Embeddable],
        *,
        instruction: str | None = None,
        dimensions: int | None = None,
    ) -> np.ndarray:
        """A float32 unit vector for one input, or a row for each of several, from a package with `workload=embed`.

        A string is text. A picture is a `pathlib.Path`, a file's bytes, a PIL image or an RGB array. For both, give
        `{"image": picture, "text": text}`. `dimensions` keeps the first so many, and normalises those.
        """
        single = (str, bytes, bytearray, memoryview, Image.Image, Mapping)
        pixels = isinstance(inputs, np.ndarray) and inputs.ndim in (2, 3)
        if pixels or isinstance(inputs, single) or not isinstance(inputs, Iterable):
            vector: np.ndarray = embed(self._frontend, [_input(inputs, instruction, "inputs")], dimensions).result()[0]
            return vector
        each = (_input(item, instruction, f"inputs[{index}]") for index, item in enumerate(inputs))
        return embed(self._frontend, each, dimensions).result()

    def close(self) -> None:
        """Finishes the requests under way and frees the device."""
        self._frontend.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow(
        self, future: Future[Reply], deltas: "queue.SimpleQueue[Delta | None]", accepted: Future[None] | None
    ) -> Iterator[Delta | None]:
        """A method, so that a stream keeps its engine from being collected."""
        try:
            future.add_done_callback(lambda _: deltas.put(None))
            if accepted:  # A schema that the core refuses raises at the call, as all bad input does.
                either: list[Future[Any]] = [accepted, future]
                wait(either, return_when=FIRST_COMPLETED)
                (accepted if accepted.done() else future).result()
            yield None
            yield from iter(deltas.get, None)
            future.result()
        finally:
            future.cancel()

    def _decide(
        self, image: PictureSource | None, questions: list[Question], instruction: str | None, camera: str | None
    ) -> list[Answer]:
        if instruction is not None and not isinstance(instruction, str):
            raise InputError(f"instruction must be text, not {instruction!r}.", "instruction")
        messages = picture_messages(None if image is None else open_picture(image), instruction)
        return self._frontend.decide(messages, questions, camera=name_camera(camera))[0]


def _input(item: object, instruction: str | None, param: str) -> Input:
    """A mapping has the keys that Qwen's own `Qwen3VLEmbedder` reads, and its pictures go first, as they do there."""
    kind = "text" if isinstance(item, str) else "image"
    fields: Mapping[str, Any] = item if isinstance(item, Mapping) else {kind: item}
    if unknown := [key for key in fields if key not in ("text", "image", "instruction")]:
        raise InputError(f"{param} has the key {unknown[0]!r}. It takes text, image and instruction.", param)
    text, images, instruction = fields.get("text"), fields.get("image"), fields.get("instruction", instruction)
    for name, value in (("text", text), ("instruction", instruction)):
        if value is not None and not isinstance(value, str):
            raise InputError(f"The {name} of {param} must be text, not {type(value).__name__}.", param)
    listed = [] if images is None else images if isinstance(images, list) and fields is item else [images]
    return Input((*(Media("image", image, param) for image in listed), *filter(None, [text])), instruction, param)


class _Streamed(Lifecycle):
    def __init__(self) -> None:
        super().__init__()
        self.accepted: Future[None] = Future()

    def on_accepted(self) -> None:
        self.accepted.set_result(None)


@contextlib.contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except StillframeError as error:
        named = copy.copy(error)  # Every request of a failed batch may share the original.
        named.args = (f"conversations[{index}]: {error}",)
        raise named from error.__cause__
