"""Inputs that share a step, and what becomes of them when one ends early."""

import contextlib
import io
import time
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from runtime import Engine, NumericError, StillframeError
from runtime.core import sockets
from runtime.core.protocol import Output, Request
from runtime.frontend.embeddings import Input, embed
from runtime.frontend.frontend import Frontend
from runtime.frontend.lifecycle import Lifecycle
from tests.support import faults
from tests.support.embedding import FRAME, LONG, OTHER, SMALL, TEXTS, held, same, steps_since
from tests.support.late_device import LateDevice
from tests.support.replies import workload_of


def test_short_inputs_of_different_requests_share_a_step_and_their_instruction(vision_embed):
    """Two pictures of one size have the same ids, and must still not share their tokens."""
    parts = [(Image.open(io.BytesIO(file)),) for file in (SMALL, OTHER, SMALL)] + [("a cat",), ("a dog",)]
    with held(vision_embed.frontend) as before:
        calls = [embed(vision_embed.frontend, [Input(each, None, "input")]) for each in parts]
    expected = [vision_embed.reference("", [file]) for file in (SMALL, OTHER, SMALL)] + [
        *map(vision_embed.reference, TEXTS[:1])
    ]
    assert np.concatenate([call.result() for call in calls[:4]]) == same(expected)
    assert steps_since(before, vision_embed.frontend) == 2
    computed = vision_embed.frontend.core.stats.step_tokens - before.step_tokens
    assert (
        computed
        < vision_embed.reference.inputs(LONG)["input_ids"].shape[1] + sum(c.prompt_tokens for c in calls) - 4 * 20
    )


def test_a_cancelled_aborted_or_late_request_never_runs(text_embed):
    class Late(Lifecycle):
        deadline = time.monotonic()

    inputs = [Input((LONG,), None, "input")] * 20  # Three jobs.
    with held(text_embed.frontend) as before:
        embed(text_embed.frontend, inputs).cancel()
        embed(text_embed.frontend, inputs, lifecycle=(aborted := Lifecycle()))
        aborted.abort()
        late = embed(text_embed.frontend, inputs[:3], lifecycle=Late())
    with pytest.raises(StillframeError, match="deadline"):
        late.result()
    assert steps_since(before, text_embed.frontend) == 1


def test_an_overflow_fails_its_own_request_alone(text_embed, monkeypatch):
    (token,) = text_embed.frontend.prompter.tokenizer.encode_text("@")

    def overflowing(run, inputs):
        poisoned = (inputs[0] == token)[:, None]
        x, *rest = run(inputs)
        return [torch.where(poisoned, torch.nan, x), *rest]

    faults.plant(monkeypatch, "text_embed", overflowing)
    with contextlib.closing(Frontend(text_embed.package)) as frontend:
        with held(frontend):
            calls = [embed(frontend, [Input((each,), None, "input")]) for each in ("a cat", "b @", "c")]
        with pytest.raises(NumericError, match="its embeddings are not finite"):
            calls[1].result()
        assert np.concatenate([calls[0].result(), calls[2].result()]) == same(
            [*map(text_embed.reference, ("a cat", "c"))]
        )


def test_a_fault_in_one_picture_fails_its_own_request_alone(vision_embed, monkeypatch):
    frontend = vision_embed.frontend
    monkeypatch.setattr(workload_of(frontend)._vision, "encode", mock.Mock(side_effect=KeyError))
    with held(frontend):
        inputs = ("a cat", Image.open(io.BytesIO(SMALL)), "a dog")
        calls = [embed(frontend, [Input((each,), None, "input")]) for each in inputs]
    with pytest.raises(StillframeError, match="KeyError"):
        calls[1].result()
    assert np.concatenate([call.result() for call in calls[::2]]) == same([*map(vision_embed.reference, inputs[::2])])


def test_steps_that_run_late_and_messages_that_cross_a_socket_change_nothing(vision_embed):
    """As on a GPU, and in a server of several processes."""
    inputs = [FRAME, *TEXTS, SMALL, OTHER, "a dog", FRAME]
    with (
        mock.patch("runtime.device.executor.open_device", return_value=LateDevice()),
        Engine.load(vision_embed.package) as engine,
    ):
        client, submit = engine._frontend.core.client, engine._frontend.core.submit

        def across(request, lifecycle, read):
            decoded = sockets.decode(sockets.encode(request), Request)
            return submit(decoded, lifecycle, lambda output: read(sockets.decode(sockets.encode(output), Output)))

        assert isinstance(client.loop.workload.executor._device, LateDevice)
        with mock.patch.object(engine._frontend.core, "submit", across):
            assert engine.embed(inputs) == same(vision_embed.engine.embed(inputs))
