import pytest

from runtime.board.driver import CudaError, Gpu, open_driver
from tests.support.fake_cuda import NO_DEVICE, UNKNOWN


def test_the_driver_describes_its_gpu(cuda):
    assert open_driver().describe() == Gpu("Orin", (8, 7), multiprocessors=8, memory=7_990_000_000, cuda=(12, 6))


def test_an_allocation_counts_against_the_free_memory(cuda):
    driver = open_driver()
    with driver.context(), driver.allocate(4096):
        assert driver.free_bytes() == 7_990_000_000 - 4096


def test_a_driver_without_a_gpu_is_no_error(cuda):
    cuda.init_status = NO_DEVICE
    assert open_driver() is None


def test_a_driver_that_does_not_start_says_why(cuda):
    cuda.init_status = UNKNOWN
    with pytest.raises(CudaError, match="cuInit failed with CUDA_ERROR_UNKNOWN"):
        open_driver()


@pytest.mark.gpu
def test_a_real_gpu_is_described_as_torch_describes_it():
    import torch

    gpu, expected = open_driver().describe(), torch.cuda.get_device_properties(0)
    assert (gpu.name, gpu.capability) == (expected.name, (expected.major, expected.minor))
    assert (gpu.multiprocessors, gpu.memory) == (expected.multi_processor_count, expected.total_memory)
