from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from runtime.media import resizing
from runtime.media.processor import to_tile


def check(source, target, patch, merge):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*source[::-1], 3), np.uint8))
    found = resizing.resize_to_tile(image, target, patch, merge)
    expected = to_tile(image.resize(target, Image.Resampling.BICUBIC), patch, merge)
    assert (found.rows, found.columns) == (expected.rows, expected.columns)
    np.testing.assert_array_equal(found.pixels, expected.pixels)


@settings(max_examples=150)
@given(st.tuples(*[st.integers(1, 90)] * 2), st.tuples(*[st.integers(1, 22)] * 2), st.sets(st.integers(0, 1)))
def test_any_sizes_give_pillows_bytes(source, tokens, kept_axes):
    target = tuple(4 * count for count in tokens)
    check(tuple(target[n] if n in kept_axes else source[n] for n in (0, 1)), target, 2, 2)


@pytest.mark.parametrize(
    ("source", "target"), [((1280, 720), (1280, 704)), ((720, 1280), (704, 1280)), ((1920, 1080), (1248, 704))]
)
def test_a_cameras_frame_gives_pillows_bytes(source, target):
    check(source, target, 16, 2)


def test_a_second_picture_at_the_same_time_neither_waits_nor_takes_more_cores():
    with resizing._on_threads, mock.patch.object(resizing, "_threads") as threads:
        check((1280, 720), (1280, 704), 16, 2)
    threads.assert_not_called()
