"""Steers and watches the replies of a real responder."""

import contextlib
import threading
import time
from unittest import mock

ENDLESS = {"ignore_eos": True, "max_tokens": 200}


def until(condition, patience=60):
    """Waits for a true value, and gives it."""
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def thinking_options(responder):
    """Makes a random model write `<think>@</think>#`: the penalty spends each bias as its token is written."""
    tokenizer = responder.prompter.tokenizer
    (thought,), (answer,) = map(tokenizer.encode_text, "@#")
    order = [tokenizer.controls["<think>"], thought, tokenizer.controls["</think>"], answer]
    biases = dict(zip(order, (100, 80, 60, 40), strict=True))
    return {"logit_bias": biases, "repetition_penalty": 100, "temperature": 0, "max_tokens": 4}


def is_idle(responder):
    """Whether every slot and page is free."""
    scheduler = responder.loop.workload.scheduler
    return not (scheduler.running or scheduler.waiting) and scheduler.pages.free == scheduler.pages.count


@contextlib.contextmanager
def slowed(responder):
    """Yields the list of replies submitted. Each token is held up, so an endless one outlasts the test."""
    until(lambda: is_idle(responder))  # What an earlier test cancelled may still hold a slot.
    pendings, free = [], threading.Event()

    def slow(start):
        def submit(prompt, options, listener=None, ticket=None):
            def listen(delta):
                free.wait(0.1)
                if listener:
                    listener(delta)

            pendings.append(start(prompt, options, listen, ticket))
            return pendings[-1]

        return submit

    with mock.patch.multiple(responder, chat=slow(responder.chat), complete=slow(responder.complete)):
        try:
            yield pendings
        finally:
            free.set()
