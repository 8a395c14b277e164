"""Which of a fixed camera's tokens are computed, and which frames become the key. No model runs."""

import contextlib
import itertools

import numpy as np
import pytest
from PIL import Image

from runtime.core import key_frames
from runtime.core.protocol import Camera, Job, Prompt, Query
from runtime.device.executor import Executor
from runtime.media.processor import to_tile
from runtime.package.folder import Package
from tests.support.key_frames import STEP, TOKENS, with_thing
from tests.support.late_device import LateDevice

GREY = np.full((320, 512, 3), 64, np.uint8)


@pytest.fixture(scope="module")
def executor(camera_build):
    with contextlib.closing(Executor(Package.open(camera_build.folder), lambda _: LateDevice())) as executor:
        yield executor


@pytest.fixture
def filmed(executor):
    """The tokens that each frame computes, bool [frames, rows, columns]. With `noise`, no frame repeats the last."""
    keys = key_frames.KeyFrames(executor)
    prompt = Prompt(np.zeros(TOKENS, np.int32), np.arange(TOKENS), np.zeros((TOKENS, 3), np.int32))

    def plan(frames, time=0, noise=1):
        tiles = (to_tile(Image.fromarray(frame ^ np.uint8(n % 2 * noise)), 16, 2) for n, frame in enumerate(frames))
        jobs = (Job([tile], [Query(prompt)], Camera("porch", time)) for tile in tiles)
        return np.array([keys.plan(job).computed.reshape(10, 16) for job in jobs])

    return plan


def flickering(frame, n):
    """The first 22 tokens, a whole bucket, differ from one frame to the next."""
    return with_thing(frame, 0, 0, 352, 64) if n % 2 else frame


@pytest.mark.parametrize("side", [6, 100])
def test_a_thing_that_appears_takes_a_key_and_none_when_it_leaves(filmed, side):
    *_, arrives, stays, leaves = filmed([*[GREY] * 3, *[with_thing(GREY, 198, 102, side, side)] * 2, GREY])
    assert arrives.all() and not stays.any() and leaves[3, 6] and not leaves.all()


@pytest.mark.parametrize(("left", "top"), [(6, 102), (500, 102), (198, 6), (198, 308)])
def test_what_comes_in_at_the_edge_is_computed_and_takes_no_key(filmed, left, top):
    enters = filmed([*[GREY] * 3, with_thing(GREY, left, top, 6, 6)])[-1]
    assert enters[top // 32, left // 32] and enters.sum() == 8  # The smallest bucket.


def test_a_large_thing_that_strides_beyond_the_reach_takes_no_key(filmed):
    """Each step is 96 pixels, about twice the reach. A wall has its colour."""
    walled = with_thing(GREY, 0, 256, 512, 64)
    computed = filmed([*[walled] * 3, *(with_thing(walled, 0, 102, 6 + 96 * n, 60) for n in range(5))])[3:]
    assert computed[-1, 3:5, 10:13].all() and not computed.all((1, 2)).any()


@pytest.mark.parametrize("place", [(0, 96), (224, 96)], ids=["at the edge", "beside what was moving"])
@pytest.mark.parametrize(("colour", "key"), [((220, 20, 20), True), ((192, 192, 192), False)], ids=["red", "grey"])
def test_a_colour_that_the_picture_lacked_takes_a_key_wherever_it_shows(filmed, place, colour, key):
    frames = [with_thing(GREY, 100 + 20 * n, 100, 20, 40) for n in range(6)]
    left, top = place
    frames[-1][top : top + 12, left : left + 12] = colour
    *walks, arrives = filmed(frames)[1:]
    assert arrives[top // 32, left // 32] and arrives.all() == key and not np.all(walks, (1, 2)).any()


def test_a_thing_that_was_always_there_takes_a_key_by_its_colour_when_it_returns(filmed):
    parked = with_thing(GREY, 200, 100, 40, 40)
    assert np.flatnonzero(filmed([*[parked] * 3, *[GREY] * 3, parked]).all((1, 2))).tolist() == [0, 6]


def test_a_frame_that_has_stood_exactly_still_lets_a_thing_appear(filmed):
    ball = with_thing(GREY, 198, 102, 6, 6)
    for start, pause, key in ((0, key_frames.REST_SECONDS, True), (1e6, 0, False)):  # With none, it is asked again.
        filmed([GREY], start, noise=0)
        assert filmed([GREY, ball], start + pause, noise=0)[1].all() == key


def test_a_lamp_that_keeps_changing_colour_takes_one_key(filmed):
    frames = [GREY.copy() for _ in range(9)]
    for frame, colour in zip(frames[3:], itertools.permutations((250, 130, 0)), strict=True):
        frame[104:140, 104:140] = colour
    assert np.flatnonzero(filmed(frames).all((1, 2))).tolist() == [0, 3]


def test_what_was_moving_nearby_takes_no_key_and_refreshes_the_tokens_beside_and_after_it(filmed):
    computed = filmed([with_thing(GREY, 6 + 32 * n, 134, 6, 6) for n in range(16)])[1:]
    assert not computed.all((1, 2)).any() and computed.sum((1, 2)).max() == 8  # The smallest bucket.
    assert computed[:, 3:6].any(0).mean() > 0.8 and computed[:, 6:].any() and not computed[:, :3].any()


def test_a_change_that_moves_on_refreshes_other_tokens_and_one_in_place_does_not(filmed):
    in_place = filmed([flickering(GREY, n) for n in range(8)])
    assert in_place[1:].sum((1, 2)).tolist() == [22] * 7
    # Two columns change, of which one has started to. Another has stopped.
    moving = filmed([with_thing(GREY + 40, 32 * n, 0, 32, 320) for n in range(16)])[-6:]
    assert moving.sum((1, 2)).max() == 4 * STEP  # The bucket for those 20 that change, and 20 more.


def test_a_thing_that_has_arrived_is_computed_beside_other_changes_until_it_has_gone_or_is_old(filmed):
    ball = with_thing(GREY, 326, 230, 6, 6)  # In row 7 and column 10.
    computed = filmed([flickering(ball if 4 <= n < 10 or n >= 16 else GREY, n) for n in range(240)])
    assert computed[1:, :2, :11].all() and computed[4:11, 7, 10].all() and computed[16:100, 7, 10].all()
    # The tokens within half a token of it, and the next in the sequence, hold a part of it, also when it has just left.
    assert computed[4:11, 6:8, 9:11].all() and computed[4:11, 7, 11].all()
    assert computed[[15, -1]].sum((1, 2)).tolist() == [22, 22]


def test_things_that_keep_appearing_stay_within_the_budget(filmed):
    computed = filmed([with_thing(GREY, 6 + 128 * (n % 4), 6 + 96 * (n % 3), 6, 6) for n in range(240)])
    assert computed[120:].all((1, 2)).any() and computed[120:].mean() == pytest.approx(key_frames.BUDGET, abs=0.02)
    overspent = np.cumsum(computed.mean((1, 2)) - key_frames.BUDGET)
    assert overspent.max() < 6


def test_a_camera_over_its_budget_computes_what_has_changed_and_no_more(filmed):
    ball = with_thing(GREY, 326, 294, 6, 6)
    frames = [with_thing(ball, 0, 0, 352, 256) if n % 2 else ball for n in range(60)]  # 88 tokens, a whole bucket.
    computed = filmed([*[GREY] * 3, *frames])
    assert computed[5, 9, 10] and computed[4:, :8, :11].all()
    assert computed[-10:].sum((1, 2)).tolist() == [88] * 10


def test_a_camera_over_its_budget_still_computes_the_tokens_beside_a_thing_that_leaves(filmed):
    def busy(frame, n):
        """87 tokens flicker, so the ball's own fills the bucket."""
        return with_thing(with_thing(frame, 0, 0, 352, 224), 0, 224, 320, 32) if n % 2 else frame

    ball = with_thing(GREY, 326, 294, 6, 6)  # In row 9 and column 10.
    computed = filmed([*[GREY] * 3, *(busy(ball, n) for n in range(60)), busy(GREY, 60)])
    assert computed[-2].sum() == 88
    assert computed[-1, 8:, 9:11].all() and computed[-1, 9, 11] and not computed[-1].all()


@pytest.mark.parametrize("history", ["always there", "old", "relit"])
def test_the_tokens_beside_a_thing_run_when_it_leaves_however_it_came(filmed, history):
    ball = GREY.copy()
    ball[230:236, 326:332] += 30 if history == "relit" else 128  # In row 7 and column 10. The faint one cannot vanish.
    before = {"always there": [ball], "old": [GREY, GREY, *[ball] * 240], "relit": [GREY, GREY, ball, ball + 12]}
    frames = [*before[history], ball, ball, ball, GREY]
    computed = filmed([flickering(frame, n) for n, frame in enumerate(frames)])[-1]
    assert computed[6:8, 9:11].all() and computed[7, 11] and not computed.all()


def test_a_change_below_the_thresholds_goes_ahead_of_tokens_that_are_as_stale(filmed):
    faint = GREY.copy()
    faint[288:, 224:256] += 7
    frames = [with_thing(frame, 0, 0, 32, 32) for frame in (GREY, faint)]  # One token, in a bucket of 8.
    assert [filmed([GREY, frame], time)[1, 9, 7] for frame, time in zip(frames, (0, 1e6), strict=True)] == [False, True]


def test_a_recording_that_is_played_again_computes_the_same_tokens(filmed):
    frames = [with_thing(GREY, 6 + 128 * (n % 4), 6 + 96 * (n % 3), 6, 6) for n in range(20)]
    first, *again = (filmed(frames, time) for time in (0, 1e6, -1e6))
    assert (first == again).all()
