"""The client, against a server that misbehaves as each body tells it to."""

import contextlib
import http.server
import json
import threading
import time
from types import SimpleNamespace

import pytest

from compile.bench.traffic.client import send

TOKEN = b'data: {"choices": [{"delta": {"content": ""}}]}\n\n'
USAGE = {"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 2}}
END = (
    b'data: {"choices": [{"delta": {}}]}\n\ndata: %s\n\ndata: [DONE]\n\n'
    % json.dumps({"choices": [], "usage": USAGE}).encode()
)
CROWD = 20


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        if (length := int(self.headers["content-length"])) > 1000:
            self.answer(429, b"{}")
            self.rfile.read(length)
            return
        match self.rfile.read(length):
            case b"whole":
                self.answer(200, TOKEN, TOKEN[:20], TOKEN[20:] + TOKEN, END)
            case b"crowd":
                self.server.crowd.wait(60)
                self.answer(200, TOKEN, END)
            case b"wrong":
                self.answer(400, b"No such option.")
            case b"broken":
                self.answer(200, TOKEN, b'data: {"error": {"message": "No memory."}}\n\n')
            case b"cut":
                self.answer(200, TOKEN, last=b"")
                self.close_connection = True
            case b"stuck":
                self.rfile.read()

    def answer(self, status, *pieces, last=b"0\r\n\r\n"):
        self.wfile.write(b"HTTP/1.1 %d .\r\ntransfer-encoding: chunked\r\n\r\n" % status)
        self.wfile.write(b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces) + last)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()


@pytest.fixture(scope="module")
def ask():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(CROWD)
        server.crowd = threading.Barrier(CROWD)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def run(*bodies, gap=0.0, patience=60):
            now = time.monotonic()
            arrivals = [(n, now + gap * n) for n in range(len(bodies))]
            return send(server.server_address, SimpleNamespace(make=bodies.__getitem__), arrivals, now + patience)[0]

        yield run
        server.shutdown()


def test_no_request_waits_for_an_answer_to_another_and_none_goes_early(ask):
    exchanges = ask(*[b"crowd"] * CROWD, gap=0.005)
    assert all(len(e.stream.times) == 1 and not e.error and e.stream.start > e.due - 1e-3 for e in exchanges)


def test_a_refusal_before_the_body_has_gone_is_no_failure_and_spoils_no_later_request(ask):
    exchanges = ask(bytes(20_000_000), b"whole", bytes(2000), b"whole", gap=0.05)
    assert [(e.status, e.error) for e in exchanges] == [(429, None), (200, None)] * 2
    assert {(len(e.stream.times), e.stream.prompt_tokens, e.stream.cached_tokens) for e in exchanges[1::2]} == {
        (3, 9, 2)
    }


def test_each_failure_has_its_cause(ask):
    wrong, broken, cut = (exchange.error for exchange in ask(b"wrong", b"broken", b"cut"))
    assert "400: No such option." in wrong and "No memory." in broken and "The connection failed" in cut
    assert "still unanswered" in ask(b"stuck", patience=0.05)[0].error
