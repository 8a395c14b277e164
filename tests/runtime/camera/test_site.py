"""A site with real sources and receivers. A light meter stands in for the model, so that a picture plants an event."""

import contextlib
import itertools
import json
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from runtime.camera import reconnecting
from runtime.camera.site import Site
from runtime.errors import StillframeError
from runtime.frontend.results import Answer
from tests.support import clips, rtsp, services
from tests.support.odd_pictures import saved
from tests.support.replies import until

DARK, LIGHT = (np.full((64, 64, 3), level, np.uint8) for level in (10, 245))
LAMP = {"lamp": {"ask": "Is the lamp on?", "alert": {"choice": "yes"}}}


class LightMeter:
    def __init__(self):
        self.core, self.turn = SimpleNamespace(failure=None, healthy=True), lambda camera: None
        self.manifest = SimpleNamespace(device="cpu", limits=SimpleNamespace(cameras=0))

    def decide(self, messages, questions, **_):
        *instruction, picture = messages[0].parts
        self.turn(*instruction or [None])
        light = float(np.mean(picture)) / 255
        return [Answer("yes" if light > 0.5 else "no", {"yes": light, "no": 1 - light}, 1) for _ in questions], None


@pytest.fixture
def meter():
    return LightMeter()


@pytest.fixture
def opened(tmp_path, logged, monkeypatch):
    monkeypatch.setattr(reconnecting, "FIRST_WAIT", 0.01)
    monkeypatch.setattr(reconnecting, "LONGEST_WAIT", 0.05)

    def opened(cameras, **events):
        cameras = {name: {"questions": LAMP} | camera for name, camera in cameras.items()}
        (tmp_path / "home.yaml").write_text(json.dumps({"cameras": cameras, "events": {"folder": "events"} | events}))
        return contextlib.closing(Site(str(tmp_path / "home.yaml"), logged.append))

    yield opened
    assert "s3cret" not in "".join(logged)


@pytest.fixture
def watching(opened, meter):
    @contextlib.contextmanager
    def watching(cameras, report=None, **events):
        with opened(cameras, **events) as site, site.watching(meter, report):
            yield site

    return watching


@pytest.fixture
def porch():
    """A snapshot camera."""
    with services.web_server([saved(DARK)]) as server:
        server.camera = {"source": f"{server.url}/snapshot", "rate": 20}
        yield server


def switch(camera, pixels, site):
    """Returns once the first camera's alert has followed."""
    camera.pictures = itertools.repeat(saved(pixels))
    until(lambda: site.describe()[0]["answers"].get("lamp", {}).get("alert") == (pixels is LIGHT))


def states(site):
    return [camera["state"] for camera in site.describe()]


def once(events):
    return list({event["id"]: event for event in events}.values())


def test_a_recording_raises_its_alerts_by_its_own_time_each_time_that_it_is_played(opened, meter, tmp_path):
    frames = [LIGHT if second == "#" else DARK for second in ".#.###.#...###" for _ in range(30)]
    (tmp_path / "porch.mp4").write_bytes(clips.clip(frames, rate=30))
    questions = {"lamp": {"ask": "On?", "alert": {"choice": "yes", "for": 2}}}
    for _ in range(2):
        with opened({"porch": {"source": "porch.mp4", "rate": 3, "questions": questions}}) as site:
            results = list(site.results(meter))
        assert [result.number for result in results] == list(range(0, len(frames), 10))
        events = [(event["state"], event["position"]) for result in results for event in result.events]
        assert events == [("start", 5), ("end", 10), ("start", 13)] and states(site) == ["ended"]


def test_cameras_take_turns_on_their_newest_frames_and_a_lost_one_takes_none(watching, meter, tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.camera.site._IN_FLIGHT", {"cpu": 1})
    names, asked, results, gate = "abc", [], [], threading.Semaphore(0)
    meter.turn = lambda camera: (asked.append(camera), gate.acquire())
    for name in (*names, "lost"):
        os.mkfifo(tmp_path / name)
    cameras = {name: {"source": name, "instruction": name} for name in ("lost", *names)}
    with contextlib.ExitStack() as stack:
        site = stack.enter_context(watching(cameras, lambda _, result: results.append(result)))
        stack.callback(gate.release, 100)
        pipes = {name: stack.enter_context((tmp_path / name).open("wb", 0)) for name in names}
        newest = dict.fromkeys(names, -1)

        def send(name, count):
            pipes[name].write(saved(DARK) * count)
            newest[name] += count
            queue = site.monitors[name]._frames._queue
            until(lambda: [frame.number for frame in list(queue)] == [newest[name]])

        pipes["a"].write(saved(DARK))
        newest["a"] = 0
        until(lambda: asked)
        for turn in range(1, 7):
            for name, count in zip(names, (9, 1, 3), strict=True):
                send(name, count)
            until(lambda: site._turns._work_queue.qsize() == 2)
            gate.release()
            until(lambda: len(asked) > turn and len(results) == turn)  # noqa: B023
    assert asked[:7] == [*asked[:3], *asked[:3], "a"] and sorted(asked[:3]) == list(names)
    assert [result.number for result in results if result.camera == "a"][:2] == [0, 27]


def test_a_pipe_that_goes_silent_or_whose_writer_ends_is_lost_until_it_sends_again(
    watching, tmp_path, logged, monkeypatch
):
    monkeypatch.setattr(reconnecting, "SILENCE_SECONDS", 0.3)
    os.mkfifo(tmp_path / "csi0")
    states_seen = []
    with watching({"csi": {"source": "csi0"}}, lambda monitor, _: states_seen.append(monitor.state)) as site:
        for _ in range(2):
            with (tmp_path / "csi0").open("wb", 0) as pipe:
                for _ in range(2):
                    states_seen.clear()
                    until(lambda: pipe.write(saved(DARK)) and "online" in states_seen)
                    until(lambda: "silent" in (site.describe()[0]["problem"] or "") and states(site) == ["lost"])
                logged.clear()
            until(lambda: any(line.startswith("csi: Lost") for line in logged))


def test_a_camera_that_sends_only_what_cannot_be_answered_is_lost(watching, porch, logged, monkeypatch):
    with watching({"porch": porch.camera}) as site:
        switch(porch, DARK, site)
        porch.pictures = itertools.repeat(saved(DARK)[:60])
        monkeypatch.setattr(reconnecting, "SILENCE_SECONDS", 0.2)
        until(lambda: "No frame could be answered" in (site.describe()[0]["problem"] or ""))
        switch(porch, LIGHT, site)
    assert sum("warning" in line for line in logged) == 1


def test_an_outage_does_not_count_towards_a_hold_time(watching, porch):
    results = []
    camera = porch.camera | {"questions": {"lamp": {"ask": "On?", "alert": {"choice": "yes", "for": 1000}}}}
    porch.pictures = itertools.repeat(saved(LIGHT))
    with watching({"porch": camera}, lambda _, result: results.append(result)) as site:
        until(lambda: results)
        porch.state = "down"
        until(lambda: states(site) == ["lost"])
        site.monitors["porch"]._alerts["lamp"]._since = -1000  # As if it had been lost for that long.
        porch.state = "up"
        until(lambda: states(site) == ["online"])
        assert not site.describe()[0]["events"]


def test_a_fault_in_one_camera_spares_the_others_and_one_in_the_engine_ends_the_site(opened, porch, meter, logged):
    meter.turn = lambda camera: camera and {}[porch.url]
    with opened({"bad": porch.camera | {"instruction": "bad"}, "good": porch.camera}) as site:
        results = site.results(meter)
        next(result for result in results if states(site) == ["ended", "online"])
        meter.core.failure = "The device failed."
        with pytest.raises(StillframeError, match="The device failed"):
            list(results)
    assert "bad: error: It failed with KeyError" in "".join(logged)


def test_a_frame_that_the_engine_fails_on_does_not_end_its_camera(watching, porch, meter, logged):
    def fail_once(_):
        meter.turn = lambda _: None
        raise StillframeError("The engine failed on this request with MemoryError.")

    meter.turn = fail_once
    with watching({"porch": porch.camera}) as site:
        until(lambda: states(site) != ["starting"])
        assert states(site) == ["online"] and "MemoryError" in logged[0]


def test_receivers_that_are_down_stall_nothing_and_lose_nothing_across_a_restart(watching, porch, tmp_path, logged):
    with services.web_server() as hook, services.Mosquitto(tmp_path, True) as broker, broker.subscriber() as heard:
        receivers = {"webhook": f"{hook.url}/s3cret", "mqtt": broker.url}
        with watching({"porch": porch.camera}, **receivers) as site:
            switch(porch, LIGHT, site)
            until(lambda: hook.events and heard.events)
            hook.state = "down"
            switch(porch, DARK, site)
            until(lambda: len(once(heard.events)) == 2)
            broker.stop()
            switch(porch, LIGHT, site)
        assert len(once(hook.events)) == 1 and sum("until the next run" in line for line in logged) == 2
        with watching({"porch": porch.camera}, **receivers) as site:
            switch(porch, LIGHT, site)
            switch(porch, DARK, site)
            hook.state = "up"
            broker.start()
            until(lambda: len(once(hook.events)) == len(once(heard.events)) == 4)
            events = site.describe()[0]["events"][::-1]
    assert once(hook.events) == once(heard.events) == events
    assert [event["state"] for event in events] == ["start", "end"] * 2


def entities(latest):
    """Each entity's state, by the rules of Home Assistant's discovery."""
    shown = {}
    for topic, payload in latest.copy().items():
        if topic.startswith("homeassistant/") and payload:
            assert topic.isascii() and " " not in topic and topic.count("/") == 4
            config = json.loads(payload)
            assert config["availability_mode"] == "all" and config["unique_id"]
            available = all(latest.get(each["topic"]) == "online" for each in config["availability"])
            state = latest.get(config["state_topic"]) if available else "unavailable"
            shown[topic.split("/")[1], config["device"]["name"], config["name"]] = state
    return shown


def test_home_assistant_is_told_of_each_question_and_of_when_it_is_unavailable(watching, porch, tmp_path):
    def shows(heard, choice, alert):
        return entities(heard.latest) == {
            ("sensor", "앞 문", "lamp"): choice,
            ("binary_sensor", "앞 문", "lamp alert"): alert,
        }

    with services.Mosquitto(tmp_path) as broker, broker.subscriber() as heard:
        with watching({"since removed": porch.camera}, mqtt=broker.url):
            until(lambda: len(entities(heard.latest)) == 2)
        with watching({"앞 문": porch.camera}, mqtt=broker.url) as site:
            until(lambda: shows(heard, "no", "OFF"))
            porch.state = "down"
            until(lambda: shows(heard, "unavailable", "unavailable"))
            broker.stop()
            porch.state = "up"
            switch(porch, LIGHT, site)
            broker.start()  # It has forgotten everything.
            with broker.subscriber() as late:
                until(lambda: shows(late, "yes", "ON"))
            until(lambda: shows(heard, "yes", "ON"))
        until(lambda: shows(heard, "unavailable", "unavailable"))


def test_a_wrong_password_is_reported_and_tried_again(watching, tmp_path, logged):
    with services.Mosquitto(tmp_path) as broker, rtsp.camera(DARK) as camera:
        cameras = {"porch": {"source": camera.url.replace("viewer", "other")}, "usb": {"source": "/dev/video9999"}}
        with watching(cameras, mqtt=broker.url.replace("viewer", "other")) as site:
            until(lambda: any("mqtt://" in line and "Check the user" in line for line in logged))
            until(lambda: sum("rtsp://" in line and "Check the user" in line for line in logged) > 1)
            until(lambda: states(site) == ["lost", "lost"])


def test_a_camera_behind_a_real_rtsp_server_goes_away_and_comes_back(watching, tmp_path):
    scenes = {name: services.Publisher.encode([pixels] * 5, 25) for name, pixels in (("dark", DARK), ("light", LIGHT))}
    with (
        services.MediaMtx(tmp_path) as server,
        services.Publisher(server.url("porch"), scenes, "dark", 25) as camera,
        watching({"porch": {"source": server.url("porch")}}) as site,
    ):
        for camera.scene, state, events in [("light", "online", 1), (None, "lost", 1), ("dark", "online", 2)]:
            until(lambda: (states(site), len(site.describe()[0]["events"])) == ([state], events))  # noqa: B023
