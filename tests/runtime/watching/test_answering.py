import itertools
import queue
import threading
import time

import numpy as np
import pytest

from runtime.errors import InputError
from runtime.watching import handover
from runtime.watching.answering import Answering
from runtime.watching.frames import Damage, Frame, Source
from tests.support.odd_pictures import saved
from tests.support.replies import until


def flat(number):
    return Frame(number, saved(np.full((8, 8, 3), number % 256, np.uint8)))


def level(picture):
    return picture.getpixel((0, 0))[0]


def test_later_frames_are_decoded_while_the_first_is_answered_and_still_come_after_it(stop):
    third = threading.Event()

    def ask(picture):
        if level(picture) == 0:
            assert third.wait(60)
        elif level(picture) == 2:
            third.set()
        return level(picture)

    results = Answering(Source(map(flat, range(20))), stop).results(ask)
    assert [(result.number, result.answers) for result in results] == [(n, n) for n in range(20)]


def test_a_reader_that_stalls_holds_the_source_back(stop):
    numbers = itertools.count()
    results = Answering(Source(map(flat, numbers)), stop).results(level)
    next(results)
    time.sleep(0.2)
    results.close()
    assert next(numbers) <= 3


def test_an_answer_does_not_wait_for_the_next_frame(stop):
    arriving = queue.SimpleQueue()
    results = Answering(Source(iter(arriving.get, None)), stop).results(level)
    for number in range(3):
        arriving.put(flat(number))
        assert next(results).number == number
    arriving.put(None)
    assert not list(results)


def test_a_live_source_is_drained_meanwhile_and_gives_its_newest_frame(stop):
    arriving = queue.SimpleQueue()
    answering = Answering(Source(iter(arriving.get, None), live=True), stop)
    arriving.put(flat(0))
    results = answering.results(level)
    assert next(results).answers == 0
    for frame in (*map(flat, range(1, 50)), Frame(50, b"\x89PNG, but damaged"), flat(51), None):
        arriving.put(frame)
    until(lambda: not handover._running(stop))
    assert [(result.number, result.answers) for result in results] == [(51, 51)]


def test_a_fault_in_a_frame_spares_the_rest_and_one_in_the_questions_does_not(stop):
    def ask(picture):
        if level(picture):
            raise InputError("Too long.", {1: "image", 2: "messages"}[level(picture)])

    results = Answering(Source(map(flat, [1, 0, 2, 0])), stop).results(ask)
    assert next(results) == Damage("Frame 1: Too long.") and next(results).number == 0
    with pytest.raises(InputError, match="Too long"):
        next(results)


def test_closing_waits_for_the_source_to_hang_up_though_a_frame_is_being_decoded(stop, monkeypatch):
    monkeypatch.setattr(handover, "_PARTING_SECONDS", 60)
    decoding, hung_up = threading.Event(), threading.Event()

    class Slow(Frame):
        def open(self):
            decoding.set()
            stop.wait()

    def camera():
        try:
            yield from itertools.repeat(Slow(0, b""))
        finally:
            time.sleep(0.2)
            hung_up.set()

    answering = Answering(Source(camera(), live=True), stop)
    assert decoding.wait(60)
    answering.close()
    assert hung_up.is_set()
