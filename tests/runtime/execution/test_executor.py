import contextlib

import numpy as np
import pytest

from compile.verify.running import score
from runtime.errors import StillframeError
from runtime.execution.executor import Executor
from runtime.execution.torch_device import TorchDevice
from runtime.inputs.messages import parse_messages
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package
from runtime.scoring.job import Job, Query, Task
from runtime.scoring.scorer import Scorer
from tests.support.late_device import LateDevice
from tests.support.reference import frame, user


def test_jobs_in_flight_together_keep_their_own_inputs_and_outputs(qwen_package, qwen_reference):
    package = Package.open(qwen_package)
    prompter = Prompter(package)
    sizes = [(512, 320), (512, 320), (320, 512), (256, 256), (288, 480), (512, 128), (512, 320), (512, 320)]
    conversations = [user(str(n // 3) * 40, frame(*size, n), f"Is it {n}?") for n, size in enumerate(sizes)]
    with contextlib.closing(Scorer(Executor(package, lambda _: LateDevice()))) as scorer:
        built = [prompter.build([parse_messages(messages)]) for messages in conversations]
        tasks = [Task(Job(picture, [Query(prompt)])) for picture, (prompt,) in built]
        for task in tasks:
            scorer.add(task)
        flying = list(iter(scorer.launch, None))
        assert not flying[-1].ready()
        for step, task, messages in zip(flying, tasks, conversations, strict=True):
            step.land()
            np.testing.assert_allclose(task.future.result(0).rows[0], qwen_reference.logprobs(messages), atol=1e-4)


def test_requests_allocate_nothing_once_each_kind_has_run(qwen_package, monkeypatch):
    package, device = Package.open(qwen_package), TorchDevice("cpu")
    prompter = Prompter(package)

    def ask(scorer, seed):
        for size in [(512, 320), (256 + 32 * seed, 256)] * 2:
            messages = user(str(seed) * (40 + 30 * seed), frame(*size, seed))
            picture, (prompt,) = prompter.build([parse_messages(messages)])
            score(scorer, Job(picture, [Query(prompt)]))

    with contextlib.closing(Scorer(Executor(package, lambda _: device))) as scorer:
        for seed in range(2):
            ask(scorer, seed)
        for name in ("allocate", "staging"):
            monkeypatch.setattr(device, name, lambda size: pytest.fail(f"a request allocated {size} bytes"))
        for seed in range(2, 6):
            ask(scorer, seed)


def test_a_package_that_cannot_fit_is_refused_before_any_allocation(qwen_package, monkeypatch):
    device = TorchDevice("cpu")
    monkeypatch.setattr(device, "free_bytes", lambda: 1000)
    monkeypatch.delattr(TorchDevice, "allocate")
    with pytest.raises(StillframeError, match=r"needs .* is free"):
        Executor(Package.open(qwen_package), lambda _: device)
