"""What a site talks to, on loopback: mosquitto, MediaMTX with cameras that publish to it, and web servers."""

import base64
import contextlib
import hashlib
import http.server
import io
import itertools
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from fractions import Fraction
from urllib.parse import quote
from urllib.request import parse_http_list, parse_keqv_list

import av
import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from tests.support import clips
from tests.support.replies import until

USER, PASSWORD = "viewer", "s3cret#@+"
LOGIN = f"{USER}:{quote(PASSWORD, safe='')}"


def program(name):
    """Debian keeps mosquitto in /usr/sbin."""
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip(f"needs {name}")


class Daemon:
    """A server's process, which may be killed and started again. Its port stays reserved meanwhile."""

    def __init__(self):
        self._reserved = socket.socket()
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self.port, self._process = self._reserved.getsockname()[1], None

    def start(self):
        self._process = subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        until(self._listens)

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        self._reserved.close()

    def _listens(self):
        assert self._process.poll() is None
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", self.port))


class Mosquitto(Daemon):
    """With `persistence`, it keeps its retained messages and its subscribers' sessions across a restart."""

    def __init__(self, folder, persistence=False):
        super().__init__()
        self.command = [program("mosquitto"), "-c", folder / "mosquitto.conf"]
        subprocess.run([program("mosquitto_passwd"), "-b", "-c", folder / "passwords", USER, PASSWORD], check=True)
        (folder / "mosquitto.conf").write_text(
            f"listener {self.port} 127.0.0.1\nuser root\npassword_file {folder}/passwords\n"
            f"persistence {str(persistence).lower()}\npersistence_location {folder}/\n"
        )
        self.url = f"mqtt://{LOGIN}@127.0.0.1:{self.port}"

    @contextlib.contextmanager
    def subscriber(self):
        """Has the `latest` payload of each topic, and the `events` in order."""
        client = Client(CallbackAPIVersion.VERSION2, os.urandom(8).hex(), clean_session=False)
        client.latest, client.events, subscribed = {}, [], threading.Event()

        def hear(_, __, message):
            client.latest[message.topic] = message.payload.decode()
            if message.topic.endswith("/events"):
                client.events.append(json.loads(message.payload))

        client.on_connect, client.on_message = lambda *_: client.subscribe("#", qos=1), hear
        client.on_subscribe = lambda *_: subscribed.set()
        client.username_pw_set(USER, PASSWORD)
        client.reconnect_delay_set(0.05, 0.2)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        try:
            until(subscribed.is_set)
            yield client
        finally:
            client.disconnect()
            client.loop_stop()


class MediaMtx(Daemon):
    """An RTSP server, with every other protocol off."""

    def __init__(self, folder):
        super().__init__()
        self.command = [program("mediamtx"), folder / "mediamtx.yml"]
        user = {"user": USER, "pass": PASSWORD, "permissions": [{"action": "publish"}, {"action": "read"}]}
        settings = {"rtspAddress": f"127.0.0.1:{self.port}", "rtspTransports": ["tcp"], "authInternalUsers": [user]}
        settings |= dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {"paths": {"all_others": {}}}
        (folder / "mediamtx.yml").write_text(json.dumps(settings))

    def url(self, path):
        return f"rtsp://{LOGIN}@127.0.0.1:{self.port}/{path}"


class Publisher:
    """A camera that sends H.264 to an RTSP server. Set `scene` to a clip's name, or to None to unplug it."""

    def __init__(self, url, scenes, scene, rate):
        self._url, self._scenes, self.scene, self._rate = url, scenes, scene, rate
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._run)

    @staticmethod
    def encode(frames, rate, **options):
        """One group of pictures. Clips of one size can follow each other."""
        options = {"bf": "0", "sc_threshold": "0", "x264-params": "stitchable=1"} | options
        return clips.clip(frames, "mp4", rate, options=options)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()

    def _run(self):
        while not self._stop.wait(0.1):
            if self.scene:
                with contextlib.suppress(av.FFmpegError):
                    self._publish()

    def _publish(self):
        numbers, start, stream = itertools.count(), time.monotonic(), None
        with av.open(self._url, "w", "rtsp", {"rtsp_transport": "tcp"}) as server:
            while scene := self.scene:
                with av.open(io.BytesIO(self._scenes[scene])) as clip:
                    stream = stream or server.add_stream_from_template(clip.streams.video[0])
                    for packet in (packet for packet in clip.demux(video=0) if packet.size):
                        packet.stream, packet.time_base = stream, Fraction(1, self._rate)
                        packet.pts = packet.dts = number = next(numbers)
                        if self._stop.wait(start + number / self._rate - time.monotonic()):
                            return
                        server.mux(packet)


@contextlib.contextmanager
def running(server_class, handler):
    """A `socketserver` on a thread, with its `host`. Its `state` is up, and at the end down, which ends any stream."""
    with server_class(("127.0.0.1", 0), handler) as server:
        server.host, server.state = f"127.0.0.1:{server.server_address[1]}", "up"
        (thread := threading.Thread(target=server.serve_forever, args=(0.02,))).start()
        try:
            yield server
        finally:
            server.state = "down"
            server.shutdown()
            thread.join()


@contextlib.contextmanager
def web_server(pictures=()):
    """A webhook that collects `events`, and a camera with /snapshot, /digest and /stream. `state` is up or down."""
    with running(http.server.ThreadingHTTPServer, _Handler) as server:
        server.pictures, server.events, server.requests = itertools.cycle(pictures), [], 0
        server.url = f"http://{LOGIN}@{server.host}"
        yield server


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        event = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self._admit():
            assert self.headers["content-type"] == "application/json"
            self.server.events.append(event)
            self._reply(204)

    def do_GET(self):
        if not self._admit():
            return
        if self.path in ("/snapshot", "/digest"):
            self._reply(200, next(self.server.pictures), {"content-type": "image/jpeg"})
        elif self.path == "/stream":
            self._reply(200, b"", {"content-type": "multipart/x-mixed-replace; boundary=frame"})
            with contextlib.suppress(OSError):
                while self.server.state == "up":
                    self.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\n\r\n%s\r\n" % next(self.server.pictures))
                    time.sleep(0.02)
        else:
            self._reply(200 if self.path == "/" else 404, b"<p>A page</p>", {"content-type": "text/html"})

    def _admit(self):
        """One that is down hangs up without a word."""
        self.server.requests += 1
        if self.server.state != "up":
            return False
        given = self.headers.get("authorization", "")
        if self.path == "/digest":
            known, challenge = self._has_digest(given), 'Digest realm="camera", nonce="1", qop="auth"'
        else:
            known, challenge = given == "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode(), "Basic"
        if not known:
            self._reply(401, b"", {"www-authenticate": challenge})
        return known

    def _has_digest(self, given):
        def md5(*parts):
            return hashlib.md5(":".join(parts).encode()).hexdigest()

        if not given.startswith("Digest "):
            return False
        sent = parse_keqv_list(parse_http_list(given.removeprefix("Digest ")))
        secret, request = md5(USER, "camera", PASSWORD), md5("GET", self.path)
        return sent["response"] == md5(secret, "1", sent["nc"], sent["cnonce"], "auth", request)

    def _reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for header in (headers or {}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
