"""Sends each request when it is due, whatever has become of the others. httpx would take several times the CPU."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import h11

from compile.bench.streams import Stream
from compile.bench.traffic.bodies import Bodies
from runtime.command import allow_many_files
from runtime.errors import StillframeError

# A connection is not used again after this long, as the server might close it at the same moment.
_IDLE_SECONDS = 2.0


@dataclass
class Exchange:
    """One request. Moments are `time.monotonic()`, which all processes share."""

    due: float
    stream: Stream
    end: float = 0.0
    status: int = 0
    error: str | None = None
    """Why it failed. A refusal is not a failure."""


class Sent(NamedTuple):
    exchanges: list[Exchange]
    busy: float
    """The share of a core that sending and reading took."""


class _Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    http: h11.Connection


def send(address: tuple[str, int], bodies: Bodies, arrivals: Sequence[tuple[int, float]], deadline: float) -> Sent:
    """`arrivals` are each body's number and its moment. A request that is unanswered at `deadline` has failed."""
    allow_many_files()
    start, used = time.monotonic(), time.process_time()
    exchanges = asyncio.run(_Client(address, deadline).send_all(bodies, arrivals))
    return Sent(exchanges, (time.process_time() - used) / (time.monotonic() - start))


class _Client:
    def __init__(self, address: tuple[str, int], deadline: float) -> None:
        self._address, self._deadline = address, deadline
        self._idle: list[tuple[float, _Connection]] = []

    async def send_all(self, bodies: Bodies, arrivals: Sequence[tuple[int, float]]) -> list[Exchange]:
        tasks = []
        for n, due in arrivals:
            if (early := due - time.monotonic()) > 0:  # Even a sleep of 0 waits for every stream's turn.
                await asyncio.sleep(early)
            tasks.append(asyncio.create_task(self._send(bodies, n, due)))
        exchanges = await asyncio.gather(*tasks)
        for _, connection in self._idle:
            connection.writer.close()
        return exchanges

    async def _send(self, bodies: Bodies, n: int, due: float) -> Exchange:
        exchange = Exchange(due, Stream(time.monotonic()))
        try:
            await asyncio.wait_for(self._exchange(bodies, n, exchange), self._deadline - time.monotonic())
        except asyncio.TimeoutError:
            exchange.error = "It was still unanswered long after the last arrival."
        except (OSError, h11.ProtocolError) as error:
            exchange.error = f"The connection failed: {error!r}"
        except StillframeError as error:
            exchange.error = str(error)
        exchange.end = time.monotonic()
        return exchange

    async def _exchange(self, bodies: Bodies, n: int, exchange: Exchange) -> None:
        reader, writer, http = connection = await self._connect()
        reusable, complaint = False, b""
        try:
            writer.write(self._request(http, bodies.make(n)))
            while not isinstance(event := http.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    http.receive_data(await reader.read(1 << 16))
                    moment = time.monotonic()
                elif isinstance(event, h11.Response):
                    exchange.status = event.status_code
                elif isinstance(event, h11.Data) and exchange.status == 200:
                    exchange.stream.read(moment, bytes(event.data))
                elif isinstance(event, h11.Data):
                    complaint += event.data
            # A refusal can come before the whole body has gone.
            reusable = http.our_state is http.their_state is h11.DONE and not writer.transport.get_write_buffer_size()
        finally:
            if reusable:
                http.start_next_cycle()
                self._idle.append((time.monotonic(), connection))
            else:
                writer.transport.abort()
        if exchange.status not in (200, 429):
            raise StillframeError(f"The server answered {exchange.status}: {complaint.decode(errors='replace')}")

    async def _connect(self) -> _Connection:
        while self._idle:
            since, connection = self._idle.pop()
            if time.monotonic() - since < _IDLE_SECONDS and not connection.reader.at_eof():
                return connection
            connection.writer.close()
        return _Connection(*await asyncio.open_connection(*self._address), h11.Connection(h11.CLIENT))

    def _request(self, http: h11.Connection, body: bytes) -> bytes:
        host, port = self._address
        headers = [("host", f"{host}:{port}"), ("content-type", "application/json"), ("content-length", str(len(body)))]
        head = h11.Request(method="POST", target="/v1/chat/completions", headers=headers)
        return b"".join(http.send(event) or b"" for event in (head, h11.Data(body), h11.EndOfMessage()))
