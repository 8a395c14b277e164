"""Starts the server once, and offers it each rate in turn from client processes while this one watches."""

import contextlib
import itertools
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import httpx
import psutil

from compile.bench.engines import describe_setting
from compile.bench.meters import Meter
from compile.bench.results import Memory
from compile.bench.server import serve
from compile.bench.traffic.bodies import make_bodies
from compile.bench.traffic.client import Sent, send
from compile.bench.traffic.figures import find_fault, judge, summarise
from compile.bench.traffic.inside import Reading, parse_metrics
from compile.bench.traffic.results import Report, Run
from compile.bench.traffic.tables import describe_run, name_run
from compile.bench.traffic.trial import Offer, Trial, draw_arrivals
from compile.bench.trial import last_lines
from compile.children import Children
from compile.progress import Progress
from runtime.command import allow_many_files
from runtime.errors import StillframeError

_HEAD_START = 0.2  # For the clients to take their orders.
_READING_SECONDS, _FEWEST_READINGS = 0.5, 20
_DRAIN_SECONDS, _WARM_UP_SECONDS = 60, 600
_LOG_LINES = 25


def run_rates(trial: Trial, progress: Progress) -> Iterator[Report]:
    """Yields the report so far, before the first rate and after each."""
    report = trial.begin(**describe_setting(trial.package, trial.duration))
    yield report
    flags = [] if trial.max_wait is None else ["--max-wait", str(trial.max_wait)]
    with contextlib.ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stillframe-bench-")))
        pool, log = stack.enter_context(Children(work / "clients.log").pool(trial.clients)), work / "server.log"
        for _ in range(trial.clients):  # They start while the server does.
            pool.submit(allow_many_files)
        with progress.step(f"Starting a server of {report.model}"):
            http, meter, _ = stack.enter_context(serve(trial.package, Children(log), flags))
        driver = _Driver(trial, pool, http, meter)
        for offer in trial.offers:
            try:
                with progress.step(f"Offering {name_run(offer.size, offer.rate)}"):
                    report.runs.append(driver.measure(offer))
                progress.note(f"  {report.model}: {describe_run(report.runs[-1])}")
            except StillframeError as error:
                report.notes.append(f"{name_run(offer.size, offer.rate)} was skipped. {error}")
            report.verdicts = judge(report.runs)
            if stopped := not driver.healthy():
                report.notes.append("The server stopped, so no more rates were offered.")
                progress.note("\n".join(last_lines(log, _LOG_LINES)))
            yield report
            if stopped:
                return


class _Driver:
    def __init__(self, trial: Trial, pool: Executor, http: httpx.Client, meter: Meter) -> None:
        self._trial, self._pool, self._http, self._meter = trial, pool, http, meter
        self._numbers = itertools.count()
        self._warm: set[tuple[int, int] | None] = set()

    def measure(self, offer: Offer) -> Run:
        trial = self._trial
        if offer.size not in self._warm:
            self._warm_up(offer)
        patience = offer.seconds + (trial.max_wait or 0) + max(offer.seconds, _DRAIN_SECONDS)
        readings = self._read()
        start, futures = self._launch(offer, draw_arrivals(offer.rate, offer.seconds).tolist(), patience)
        marks = [start + offer.seconds * part for part in (0, 0.5, 1)]
        memory: list[Memory] = []
        pause = min(_READING_SECONDS, offer.seconds / _FEWEST_READINGS)
        while marks:
            time.sleep(max(0, min(pause, marks[0] - time.monotonic())))
            if time.monotonic() >= marks[0]:
                del marks[0]
                with contextlib.suppress(psutil.Error):  # A server that died shows in the failures.
                    memory.append(self._meter.read())
            readings += self._read()
        while wait(futures, _READING_SECONDS).not_done:
            readings += self._read()
        return summarise(trial, offer, start, _collect(futures), readings + self._read(), memory)

    def healthy(self) -> bool:
        try:
            return self._http.get("/health", timeout=_DRAIN_SECONDS).is_success
        except httpx.TransportError:
            return False

    def _warm_up(self, offer: Offer) -> None:
        """One request from each client. If none can be answered, the run's time is saved."""
        _, futures = self._launch(offer, [0.0] * self._trial.clients, _WARM_UP_SECONDS)
        faults = [find_fault(e, offer, self._trial.new_tokens) for sent in _collect(futures) for e in sent.exchanges]
        if all(faults):
            raise StillframeError(faults[0])
        self._warm.add(offer.size)

    def _launch(self, offer: Offer, offsets: Sequence[float], patience: float) -> tuple[float, list["Future[Sent]"]]:
        bodies = make_bodies(offer.prompts, self._trial.new_tokens)
        url, clients = self._http.base_url, self._trial.clients
        assert url.port is not None
        start = time.monotonic() + _HEAD_START
        arrivals = [(next(self._numbers), start + offset) for offset in offsets]
        shares = (arrivals[n::clients] for n in range(min(clients, len(arrivals))))
        return start, [self._pool.submit(send, (url.host, url.port), bodies, own, start + patience) for own in shares]

    def _read(self) -> list[Reading]:
        """Nothing, if the server does not answer in time."""
        try:
            text = self._http.get("/metrics", timeout=5).raise_for_status().text
        except httpx.HTTPError:
            return []
        return [parse_metrics(time.monotonic(), text)]


def _collect(futures: Sequence["Future[Sent]"]) -> list[Sent]:
    try:
        return [future.result() for future in futures]
    except BrokenProcessPool:
        raise StillframeError("A client's process crashed or was killed, most often for lack of memory.") from None
