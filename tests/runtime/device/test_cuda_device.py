import contextlib

import numpy as np
import pytest

from runtime.device.backends import PointerKernel
from runtime.device.cuda_device import CudaDevice
from runtime.device.driver import CudaError, NoGpuError, open_driver
from runtime.device.interface import Storage
from runtime.package.manifest import Call, Program, Spec


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "fake":
        request.getfixturevalue("cuda").allocations_left = 99
    with contextlib.closing(CudaDevice()) as device:
        yield device


def put(device, pointer, values):
    staged = device.staging(len(values))
    staged[:] = values
    device.upload(pointer, staged)


def get(device, pointer, size):
    staged = device.staging(size)
    device.download(staged, pointer)
    device.record_event().wait()
    return staged.tolist()


class Copy(PointerKernel):
    """Copies its input to its output, by way of its scratch memory."""

    def prepare(self, shapes):
        ((self.size,),) = shapes
        return self.size

    def launch(self, addresses, scratch, scratch_bytes, stream):
        driver, (source, target) = open_driver(), addresses
        driver.call("cuMemcpyDtoDAsync_v2", scratch, source, scratch_bytes, stream)
        driver.call("cuMemcpyDtoDAsync_v2", target, scratch, self.size, stream)


def capture(device, *sizes):
    """A program for each size, which copies `input` to `output` through two temporary values."""
    calls = tuple(Call("copy", (a,), (b,)) for a, b in [("input", "%0"), ("%0", "%1"), ("%1", "output")])
    names = ("input", "%0", "%1", "output")
    programs = [Program("any", size, calls, dict.fromkeys(names, Spec("uint8", (size,)))) for size in sizes]
    pointers = {name: device.allocate(max(sizes)) for name in ("input", "output")}
    return pointers, device.capture(programs, Storage({"copy": Copy()}, {}, pointers))


@pytest.mark.parametrize(("active", "limits"), [(False, {0: 0}), (True, {})])
def test_the_stack_is_given_up_unless_the_caller_already_uses_the_context(cuda, active, limits):
    cuda.context_active = active
    CudaDevice().close()
    assert cuda.limits == limits


def test_memory_starts_as_zeros_and_copies_honour_their_offsets(device):
    first, second = device.allocate(6), device.allocate(6)
    put(device, first.at(1), [1, 2, 3])
    device.copy(second.at(np.int64(3)), first.at(2), np.int64(2))
    assert get(device, first, 6) == [0, 1, 2, 3, 0, 0] and get(device, second.at(2), 4) == [0, 2, 3, 0]


def test_each_graph_replays_its_own_program_on_new_inputs(device):
    pointers, (short, long) = capture(device, 2, 4)
    put(device, pointers["input"], [1, 2, 3, 4])
    long()
    put(device, pointers["input"], [5, 6, 7, 8])
    short()
    assert get(device, pointers["output"], 4) == [5, 6, 3, 4]


def test_an_event_is_reached_once_it_has_been_waited_for(device):
    start = device.record_event()
    device.allocate(1 << 20)
    end = device.record_event()
    end.wait()
    assert start.query() and end.query() and end.elapsed_since(start) > 0


def test_events_are_not_reached_ahead_of_the_gpu_and_time_it_in_seconds(cuda):
    device = CudaDevice()
    start, end = device.record_event(), device.record_event()
    assert not start.query()
    end.wait()
    assert end.elapsed_since(start) == pytest.approx(0.001)


def test_events_are_used_again_and_closing_frees_everything(cuda):
    cuda.allocations_left = 99
    device = CudaDevice()
    pointers, _ = capture(device, 2, 4)
    for _ in range(3):
        get(device, pointers["output"], 4)
    assert len(cuda.events) == 1 and len(cuda.executables) == 2
    device.close()
    assert not any([cuda.buffers, cuda.streams, cuda.events, cuda.graphs, cuda.executables])


@pytest.mark.parametrize("method", ["allocate", "staging"])
def test_running_out_of_memory_is_called_that(cuda, method):
    cuda.allocations_left = 0
    with pytest.raises(CudaError, match="OUT_OF_MEMORY"):
        getattr(CudaDevice(), method)(1)


def test_a_gpu_that_is_not_there_is_refused(cuda):
    with pytest.raises(NoGpuError):
        CudaDevice(1)
