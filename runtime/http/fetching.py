"""Fetches a request's media from the hosts that the owner has listed, and from nowhere else."""

import contextlib
import functools
import http.client
import re
import reprlib
import socket
import ssl
import threading
import time
from collections.abc import Callable, Collection
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from runtime.errors import InputError, StillframeError

# Each is for all the media of one request.
MAX_FETCHED_BYTES = 64 * 2**20
MAX_FETCH_SECONDS = 10
MAX_REDIRECTS = 5

_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"(?:([a-z0-9_][a-z0-9_.-]*)|\[([0-9a-f:.]+)\])(?::([0-9]{1,5}))?")

Host = tuple[str, int | None]


def read_host(text: str) -> Host:
    """An entry of --allow-media-host. With no port, it stands for the usual one of each scheme."""
    if not (host := _split_host(text)):
        raise StillframeError(
            f"--allow-media-host takes a host, such as example.com, 10.0.0.5:8080 or [::1], not {text!r}. "
            "Leave out the scheme and the path, and name each host in full."
        )
    return host


class Fetcher:
    """Serves one request. `hold` hears of the bytes fetched so far, and may raise to end the work."""

    def __init__(self, hosts: Collection[Host], hold: Callable[[int], None]) -> None:
        self._hosts, self._hold = hosts, hold
        self._size, self._deadline = 0, time.monotonic() + MAX_FETCH_SECONDS

    def __call__(self, url: str) -> bytes:
        try:
            parts = urlsplit(url.strip())
            for _ in range(MAX_REDIRECTS + 1):
                if isinstance(found := self._get(parts), bytes):
                    return found
                parts = urlsplit(urljoin(parts.geturl(), found))
        except InputError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            if time.monotonic() >= self._deadline:
                raise _too_slow() from None
            # Not the error's own text, which may quote what the host sent.
            raise _failure(getattr(error, "strerror", None) or type(error).__name__) from None
        raise _failure(f"it redirects more than {MAX_REDIRECTS} times")

    def _get(self, url: SplitResult) -> bytes | str:
        """The file, or where it has moved to. The host that is checked is the very one that is connected to."""
        name, port = self._check(url)
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise _too_slow()
        with contextlib.ExitStack() as stack:
            link = stack.enter_context(socket.create_connection((name, port), seconds))
            # A timeout alone would let a host trickle its answer for ever.
            timer = threading.Timer(self._deadline - time.monotonic(), _cut, [stack.enter_context(link.dup())])
            timer.start()
            stack.callback(timer.cancel)
            if url.scheme == "https":
                link = stack.enter_context(_tls().wrap_socket(link, server_hostname=name))
            connection = http.client.HTTPConnection(name, port)
            connection.sock = link
            target = quote((url.path or "/") + (url.query and f"?{url.query}"), safe="%/:?@!$&'()*+,;=[]~")
            connection.request("GET", target, headers={"Host": url.netloc, "User-Agent": "stillframe"})
            response = stack.enter_context(connection.getresponse())
            if response.status in (301, 302, 303, 307, 308) and (place := response.getheader("location")):
                return place
            if response.status != 200:
                raise _failure(f"its host answered {response.status}")
            return self._read(response)

    def _check(self, url: SplitResult) -> tuple[str, int]:
        if url.scheme not in _PORTS or not (host := _split_host(url.netloc)):
            raise _failure("it, or a redirect, is not a plain http or https address with no user name")
        name, port = host[0], host[1] or _PORTS[url.scheme]
        if (name, port) not in self._hosts and not (port == _PORTS[url.scheme] and (name, None) in self._hosts):
            raise _failure(f"it leads to {reprlib.repr(url.netloc)}, which --allow-media-host does not list")
        return name, port

    def _read(self, response: http.client.HTTPResponse) -> bytes:
        chunks: list[bytes] = []
        while self._size + (response.length or 0) <= MAX_FETCHED_BYTES:
            if not (chunk := response.read(2**18)):
                if time.monotonic() >= self._deadline:
                    raise _too_slow()
                if response.length:
                    raise _failure("its host sent only a part of the file")
                return b"".join(chunks)
            chunks.append(chunk)
            self._size += len(chunk)
            self._hold(self._size)
        raise _failure(f"the request's media are above the limit of {MAX_FETCHED_BYTES >> 20} MiB")


def _split_host(text: str) -> Host | None:
    if not (match := _HOST.fullmatch(text.lower())) or not 0 < int(match[3] or 1) < 2**16:
        return None
    return match[1] or match[2], int(match[3]) if match[3] else None


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _cut(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


def _too_slow() -> InputError:
    return _failure(f"the request's media took more than {MAX_FETCH_SECONDS} s")


def _failure(cause: str) -> InputError:
    return InputError(f"The URL cannot be fetched: {cause}. Send the file itself, in a base64 data URL.")
