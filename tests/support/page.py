"""What a user does on the web page, what they see there, and a proxy in front of it."""

import base64
import contextlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from playwright.sync_api import expect

from tests.support.odd_pictures import orientation_tag, saved, scene
from tests.support.services import running

MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
PHOTO = saved(scene(), "JPEG", exif=orientation_tag(6))
DECISIONS, CHAT = "**/v1/decisions", "**/v1/chat/completions"
DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 360, "height": 640}


def pick(page, data, name="photo.jpg"):
    page.set_input_files("#file", {"name": name, "mimeType": "image/jpeg", "buffer": data})


def hand_over(page, kind, data, name="picture"):
    """`kind` is "drop" or "paste"."""
    script = """([kind, text, name]) => {
        const data = new DataTransfer();
        data.items.add(new File([Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0))], name));
        const options = { dataTransfer: data, clipboardData: data, bubbles: true };
        document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
    }"""
    page.evaluate(script, [kind, base64.b64encode(data).decode(), name])


def say(page, text):
    page.fill("#message", text)
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json


def give_key(page, key):
    page.get_by_role("dialog").get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def steer(page, **options):
    """Adds options to the page's chat requests, which makes a random model write what a test needs."""
    page.route(CHAT, lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | options)))


def bars(within):
    script = "(bars) => bars.map((bar) => [bar.ariaLabel, bar.ariaValueNow / 100])"
    return [tuple(bar) for bar in within.get_by_role("meter").evaluate_all(script)]


def expect_in_view(element):
    expect(element).to_be_in_viewport(ratio=0.99)  # Scrolling is by whole pixels, and layout is not.


@contextlib.contextmanager
def proxied(url, prefix):
    """Yields the address of a proxy that serves `url` under `prefix`, and the list of paths that missed the prefix."""
    strays = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"{prefix}/"):
                strays.append(self.path)
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            request = self.command, self.path.removeprefix(prefix)
            with (
                contextlib.suppress(OSError),
                upstream.stream(*request, headers=self.headers.items(), content=body) as reply,
            ):
                self.send_response_only(reply.status_code)
                for name, value in reply.headers.items():
                    if name != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                for chunk in reply.iter_raw():
                    self.wfile.write(chunk)

        do_POST = do_GET

    upstream = httpx.Client(base_url=url, timeout=60, trust_env=False)
    with upstream, running(ThreadingHTTPServer, Proxy) as proxy:
        yield f"http://{proxy.host}{prefix}/", strays
