"""What the loop drives: a `Scorer`, an `Embedder` or a `Generator`."""

import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from msgspec.structs import replace

from runtime.core.protocol import Event, Output, Request, Stats
from runtime.device.executor import Executor, Launch
from runtime.errors import InputError, StillframeError
from runtime.package.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

Send: TypeAlias = Callable[[list[Output]], None]


@dataclass
class Step:
    """Work that the device has been given."""

    launches: list[Launch]

    def ready(self) -> bool:
        return not self.launches or self.launches[-1].ready()


class Workload(ABC):
    def __init__(self, executor: Executor, tokenizer: Tokenizer, send: Send) -> None:
        self.executor, self.tokenizer, self.send = executor, tokenizer, send
        self.stats = Stats(rank_bytes=executor.rank_bytes)

    @abstractmethod
    def add(self, request: Request) -> None:
        """Queues a request, or raises `InputError`."""

    @abstractmethod
    def abort(self, request_id: int) -> None: ...

    def abort_reply(self, request_id: int, index: int) -> None:
        """Ends one of a request's replies. Only under a `Generator` can the others outlast it."""
        self.abort(request_id)

    @abstractmethod
    def launch(self) -> Step | None:
        """Gives the device its next step, if there is one that need not wait for the last."""

    @abstractmethod
    def outputs(self, step: Any) -> list[Output]:
        """What a finished step has produced."""

    @property
    def poll_seconds(self) -> float | None:
        """How soon `launch` may have work without a new message."""
        return None

    def collect(self, step: Step) -> None:
        """Waits for a step, and sends its outputs."""
        seconds = dict(self.stats.device_seconds)  # The last snapshot keeps the old one.
        for launch in step.launches:
            launch.result()
            seconds[launch.kind] = seconds.get(launch.kind, 0.0) + launch.seconds
        self.stats.device_seconds = seconds
        self.send(self.outputs(step))

    def snapshot(self) -> Stats:
        return replace(self.stats)

    def close(self) -> None:
        self.executor.close()

    def start(self, request: Request) -> bool:
        """Reports that a request's turn has come. False if it came too late."""
        late = request.deadline is not None and time.monotonic() > request.deadline
        self.send([Output(request.id, Event.EXPIRED if late else Event.STARTED, finished=late)])
        return not late

    @contextlib.contextmanager
    def isolated(self, request_id: int) -> Iterator[None]:
        """Around host code that concerns one request, so that an exception fails that request alone."""
        try:
            yield
        except Exception as error:
            self.send([self.fail(request_id, error)])

    def fail(self, request_id: int, error: Exception) -> Output:
        """Ends a request, and gives its last output. An error of the device is raised again."""
        if self.executor.failed:
            raise error
        self.abort(request_id)
        if isinstance(error, InputError):
            return Output(request_id, Event.REFUSED, finished=True, error=str(error), param=error.param)
        if isinstance(error, StillframeError):
            return Output(request_id, Event.FAILED, finished=True, error=str(error))
        _log.error("A request failed in the engine core.", exc_info=error)
        cause = f"The engine failed on this request with {type(error).__name__}. Its log has the details."
        return Output(request_id, Event.FAILED, finished=True, error=cause)

    def count_step(self, sequences: int, tokens: int, padded: int) -> None:
        stats = self.stats
        stats.steps += 1
        stats.step_sequences += sequences
        stats.step_tokens += tokens
        stats.step_padding += padded - tokens
