"""A real responder whose steps the test takes itself, so that what happens between two of them is no race."""

from collections import Counter
from unittest import mock

from runtime.execution.executor import Executor
from runtime.inputs.messages import parse_messages
from runtime.responder import Responder
from tests.support.late_device import LateDevice
from tests.support.replies import is_idle


class _Loop:
    def __init__(self, load):
        self.workload = load()
        self.submit = self.workload.add

    def close(self, cancel=False):
        pass


class Stepper:
    """As on a GPU, each step is launched before the one ahead of it has run."""

    def __init__(self, folder):
        def executor(package):
            self.executor = Executor(package, lambda _: LateDevice())
            self.executor.launch = counted(self.executor.launch)
            return self.executor

        def counted(launch):
            return lambda program, *rest: self.launched.update([program.kind]) or launch(program, *rest)

        # A full collection would take longer than most tests.
        with mock.patch.multiple("runtime.responder", Loop=_Loop, Executor=executor, memory=mock.Mock()):
            self.responder = Responder(folder)
        self.generator = self.responder.loop.workload
        self.scheduler, self.tokenizer = self.generator.scheduler, self.responder.prompter.tokenizer
        self.launched, self._flying = Counter(), None
        self.steps = []
        """For each, the start and stop of its chunks."""

    @property
    def empty(self):
        """Whether every slot and page is free."""
        return is_idle(self.responder)

    @property
    def tiles_seen(self):
        return self.launched["vision"] + self.launched["padded_vision"]

    def start(self, prompt, count=8, **options):
        """The future of a reply to messages or to ids. It is greedy and has `count` tokens, unless told otherwise."""
        given = {"temperature": 0, "ignore_eos": True, "top_logprobs": 5, "max_tokens": count} | options
        checked = self.responder.options(given)
        if isinstance(prompt[0], int):
            return self.responder.complete(prompt, checked)
        return self.responder.chat(parse_messages(prompt), checked)

    def step(self, count=1):
        """False once there is nothing to launch or to land."""
        for _ in range(count):
            earlier, self._flying = self._flying, self.generator.launch()
            if self._flying:
                self.steps.append([(chunk.start, chunk.stop) for chunk in self._flying.chunks])
            if earlier:
                earlier.land()
        return bool(earlier or self._flying)

    def finish(self, *futures):
        while self.step():
            pass
        assert self.empty
        return [future.result(0) for future in futures]

    def reply(self, prompt, count=8, **options):
        return self.finish(self.start(prompt, count, **options))[0]

    def forget(self):
        """Empties the cache."""
        self.scheduler.pages.forget(range(self.scheduler.pages.count))
