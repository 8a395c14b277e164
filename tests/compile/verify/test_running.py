import contextlib

from compile.config.buckets import MIN_PREFIX
from compile.config.overrides import read_settings
from compile.planner import make_plan
from compile.verify.running import Runner, _shortest_prefix
from runtime.core.protocol import Job, Query
from runtime.frontend.messages import Message
from runtime.frontend.prompts import Prompter
from runtime.package.folder import Package
from tests.support import tiny


def test_a_prefix_is_timed_whatever_the_last_request_picked(qwen_checkpoint, qwen_package, tmp_path):
    plan, package = make_plan(read_settings(tiny.DEFAULTS), qwen_checkpoint, tmp_path), Package.open(qwen_package)
    prompter = Prompter(package)
    _, (prompt,) = prompter.build([[Message("user", ("?",))]])
    with contextlib.closing(Runner(package, prompter.tokenizer)) as runner:
        runner.score(Job([], [Query(prompt, [token], [1]) for token in (1, 2)]))
        assert MIN_PREFIX <= _shortest_prefix(runner.executor, plan) < plan.buckets.causal[-1]
