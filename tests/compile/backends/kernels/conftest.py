import pytest

from tests.support import triton_interpreter


@pytest.fixture(scope="session", params=triton_interpreter.DEVICES)
def run(request):
    with triton_interpreter.runner(request.param) as run:
        yield run
