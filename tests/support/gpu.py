"""Decides which GPU tests run. On a GPU, a backend that was asked for and is missing fails its tests.

Every built-in backend is asked for, unless a list says otherwise: STILLFRAME_TEST_BACKENDS=inductor,eager
"""

import contextlib
import os

import pytest
import torch

from compile import backends
from runtime.device.backends import BUILT_IN
from runtime.device.driver import CudaError, open_driver

VARIABLE = "STILLFRAME_TEST_BACKENDS"


def has_gpu():
    """Also where torch cannot use it, so that a torch without CUDA fails the GPU's tests and does not skip them."""
    with contextlib.suppress(CudaError):
        return torch.cuda.is_available() or open_driver() is not None
    return False


def require_backends(*names):
    """Skips the test if one of these was not asked for, and fails it if one cannot build for the GPU."""
    asked = os.environ.get(VARIABLE, "").replace(",", " ").split() or BUILT_IN
    if unknown := set(asked) - set(BUILT_IN):
        pytest.fail(f"{VARIABLE} names {min(unknown)}. The backends are {', '.join(BUILT_IN)}.", pytrace=False)
    if left_out := set(names) - set(asked):
        pytest.skip(f"{VARIABLE} leaves out {min(left_out)}")
    for name in names:
        if obstacle := backends.find(name).obstacle("cuda"):
            others = ",".join(other for other in asked if other != name)
            message = f"The {name} backend cannot run: {obstacle}. To test without it, set {VARIABLE}={others}"
            pytest.fail(message, pytrace=False)


def skip_autotuning(monkeypatch, place):
    """Each operator takes the candidate at this place: 0 is the most specialized, and -1 always runs."""
    from compile.backends import tuning

    monkeypatch.setattr(tuning, "fastest_attention", lambda kernels, *_: ([*kernels.values()][place], ""))
    monkeypatch.setattr(
        tuning, "rank", lambda kernels, lengths: tuning.Ranking(lengths[0], kernels).keeping([*kernels][place])
    )


def pretend_orin(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 7))
    for module in ("attention", "products"):
        monkeypatch.setattr(f"compile.backends.{module}.multiprocessors", lambda: 8)
