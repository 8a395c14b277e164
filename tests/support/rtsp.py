"""An RTSP camera on loopback: H.264 in RTP, interleaved on the connection, behind a password."""

import base64
import contextlib
import itertools
import re
import select
import socketserver
import struct

from tests.support import clips, services

LOGIN = "viewer:s3cret/p@ss"
_RATE = 50
_SDP = "v=0\r\ns=Camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:video\r\n"


@contextlib.contextmanager
def camera(pixels):
    """Shows one picture for ever. Set `pixels` for the next connection, and `state` to up, down or silent."""
    with services.running(socketserver.ThreadingTCPServer, _Connection) as server:
        server.pixels, server.methods = pixels, []
        server.url = f"rtsp://viewer:s3cret%2Fp%40ss@{server.host}/door"
        yield server


class _Connection(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        self.frames = None
        with contextlib.suppress(OSError):
            for number in itertools.count():
                if self.server.state == "down":
                    return
                if select.select([self.request], [], [], 1 / _RATE)[0] and not self.answer():
                    return
                if self.frames and self.server.state == "up":
                    with contextlib.suppress(OSError):  # A client that has gone may have left a last request.
                        self.send_frame(number)

    def answer(self):
        if not (first := self.rfile.read(1)):
            return False
        if first == b"$":  # The client's report on what it received.
            return self.rfile.read(struct.unpack(">xH", self.rfile.read(3))[0])
        request = (first + b"".join(itertools.takewhile(bytes.strip, self.rfile))).decode()
        method, url = request.split()[:2]
        self.server.methods.append(method)
        status, headers, body = "200 OK", "Session: 1\r\n", ""
        if base64.b64encode(LOGIN.encode()).decode() not in request:
            status, headers = "401 Unauthorized", 'WWW-Authenticate: Basic realm="camera"\r\n'
        elif "/door" not in url:
            status = "404 Not Found"
        elif method == "DESCRIBE":
            body = _SDP
        elif method == "SETUP":
            headers += "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
        elif method == "PLAY":
            self.frames, self.count = itertools.cycle(_encode(self.server.pixels)), itertools.count()
        sequence = re.search(r"CSeq: \d+", request)[0]
        self.wfile.write(
            f"RTSP/1.0 {status}\r\n{sequence}\r\n{headers}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        return True

    def send_frame(self, number):
        for unit in next(self.frames):
            last = 0x80 if unit[0] & 31 in (1, 5) else 0
            packet = struct.pack(">BBHII", 0x80, last | 96, next(self.count) % 2**16, number * 90000 // _RATE, 1) + unit
            self.wfile.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)


def _encode(pixels):
    """Each frame's NAL units. The first two frames come ahead of a key frame, as when one joins a running camera."""
    stream = clips.clip([pixels] * 5, "h264", _RATE, codec="libx264", options={"bf": "0", "crf": "10"})
    frames = [[]]
    for unit in re.split(b"\0?\0\0\1", stream)[1:]:
        frames[-1].append(unit)
        if unit[0] & 31 in (1, 5):
            frames.append([])
    return frames[3:5] + frames[:3]
