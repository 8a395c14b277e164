"""A site: the cameras of one file, which share a model, and the receivers of their events."""

import contextlib
import functools
import queue
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from runtime.camera.addresses import hide_password
from runtime.camera.delivery import Delivery
from runtime.camera.events import EventFolder
from runtime.camera.frames import POLL_SECONDS, stop_and_join
from runtime.camera.monitor import CameraResult, Monitor
from runtime.camera.site_file import placed, read_site
from runtime.errors import StillframeError
from runtime.frontend.frontend import Frontend
from runtime.package.folder import Package
from runtime.platform import memory

Report = Callable[[Monitor, CameraResult], None]

# One frame is on the device, and one is being prepared. A GPU has another launched between them, or it would idle
# while the core, which had waited for the first, launches the second. On a CPU that one would only grow old.
_IN_FLIGHT = {"cpu": 2, "cuda": 3}
_MAX_UNREAD = 1024
# Frames and packets of all sizes leave holes in the heap, which glibc keeps until it is told to return them.
_TRIM_SECONDS = 60.0
_LAST_DELIVERY_SECONDS = 3.0


class Site:
    """Cameras take turns on the device, first come first served, and each has one frame in flight at most."""

    def __init__(self, file: str, log: Callable[[str], None], stop: threading.Event | None = None) -> None:
        """Raises for any mistake in the file. It connects to nothing before `watching` or `results`."""
        self._config, self._log, self._stop = read_site(file), log, stop or threading.Event()
        events = self._config.events
        receivers = [name for name, url in (("webhook", events.webhook), ("mqtt", events.mqtt)) if url]
        with placed(events.place):
            self._folder = EventFolder(events.folder, events.max_bytes, receivers, log)
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            cameras = self._config.cameras
            self.monitors = {name: Monitor(camera, self._folder, self._stop, log) for name, camera in cameras.items()}
            stack.pop_all()
        self._deliveries: list[Delivery] = []
        self._threads: list[threading.Thread] = []

    def check_package(self, package: Package) -> None:
        """Refuses the questions that this package could never answer, without loading its weights."""
        self._config.check_package(package)

    @contextlib.contextmanager
    def watching(self, frontend: Frontend, report: Report | None = None) -> Iterator[None]:
        """Answers the cameras' frames in the background, and delivers their events, until the block ends."""
        with contextlib.ExitStack() as stack:
            show = self._connect_receivers(stack)
            self._turns = ThreadPoolExecutor(_IN_FLIGHT[frontend.manifest.device], "stillframe-turn")
            stack.callback(self._turns.shutdown, wait=False, cancel_futures=True)
            stack.callback(stop_and_join, self._stop)
            room = frontend.manifest.limits.cameras
            for monitor in self.monitors.values():
                room = monitor.take_key_frames(room)
                monitor.connect(show)
                run = functools.partial(self._run, monitor, frontend, report)
                self._threads.append(threading.Thread(target=run, name="stillframe-camera", daemon=True))
                self._threads[-1].start()
            threading.Thread(target=self._trim, name="stillframe-trim", daemon=True).start()
            yield

    def results(self, frontend: Frontend) -> Generator[CameraResult, None, None]:
        """Watches until every source has ended. A slow reader loses a live camera's results, never its events."""
        unread: queue.Queue[CameraResult] = queue.Queue(_MAX_UNREAD)

        def report(monitor: Monitor, result: CameraResult) -> None:
            with contextlib.suppress(queue.Full):
                unread.put(result, block=not monitor.source.live)

        with self.watching(frontend, report):
            while not self._stop.is_set() and (any(t.is_alive() for t in self._threads) or not unread.empty()):
                with contextlib.suppress(queue.Empty):
                    yield unread.get(timeout=POLL_SECONDS)
                if frontend.core.failure:
                    break
            if failure := frontend.core.failure:
                raise StillframeError(failure)
            for delivery in () if self._stop.is_set() else self._deliveries:
                delivery.finish(None)

    def describe(self) -> list[dict[str, Any]]:
        return [monitor.describe() for monitor in self.monitors.values()]

    def camera_frame(self, name: str) -> bytes | None:
        return self.monitors[name].jpeg() if name in self.monitors else None

    def event_frame(self, event_id: str) -> bytes | None:
        return self._folder.frame(event_id)

    def close(self) -> None:
        self._folder.close()

    def _connect_receivers(self, stack: contextlib.ExitStack) -> Callable[..., None]:
        """Returns what hears of the cameras' states. Each library is imported only by a site that uses it."""
        events, broker = self._config.events, None
        if events.webhook:
            from runtime.camera.web import post

            send, name = functools.partial(post, events.webhook), hide_password(events.webhook)
            self._deliveries.append(Delivery(self._folder, "webhook", name, send, self._log))
        if events.mqtt:
            from runtime.camera.mqtt import Broker

            broker = stack.enter_context(contextlib.closing(Broker(events.mqtt, self._config, self._log)))
            self._deliveries.append(Delivery(self._folder, "mqtt", broker.name, broker.send, self._log))
        for delivery in self._deliveries:
            stack.callback(delivery.finish, _LAST_DELIVERY_SECONDS)
        return broker.show if broker else lambda *_: None

    def _trim(self) -> None:
        while not self._stop.wait(_TRIM_SECONDS):
            memory.trim()

    def _run(self, monitor: Monitor, frontend: Frontend, report: Report | None) -> None:
        """Whatever ends one camera, the others go on."""
        problem = None
        try:
            for result in monitor.results(frontend, self._turns):
                if report:
                    report(monitor, result)
        except StillframeError as error:
            problem = str(error)
        except Exception as error:  # A library's message may quote the source's URL.
            where = traceback.extract_tb(error.__traceback__)[-1]
            problem = f"It failed with {type(error).__name__} in {where.name}, at {where.filename}:{where.lineno}."
        if not self._stop.is_set():
            monitor.end(problem)
