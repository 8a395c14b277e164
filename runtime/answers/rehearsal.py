"""Compiles a grammar first in a child process with limits, since nothing can interrupt llguidance in this one.

This file is also the child's program. It imports nothing of ours, so that it starts in a moment.
"""

import hashlib
import os
import resource
import subprocess
import sys
import threading

MAX_CPU_SECONDS = 5
MAX_MEMORY_BYTES = 2**30
STACK_BYTES = 256 << 20

_REMEMBERED = 1024
_COMPILED = b"compiled"


class Rehearsals:
    """Thread-safe. Each grammar is tried once."""

    def __init__(self) -> None:
        self._verdicts: dict[bytes, bool] = {}
        self._children = threading.Semaphore(2)

    def fits(self, grammar: str) -> bool:
        """Whether its compilation ends within the limits, be it with an error."""
        key = hashlib.sha256(data := grammar.encode()).digest()
        if (verdict := self._verdicts.get(key)) is None:
            command = [sys.executable, "-I", "-S", __file__, str(MAX_CPU_SECONDS), *sys.path]
            with self._children:
                # In a session of its own, or Ctrl-C at the server's terminal would read as a verdict.
                child = subprocess.run(command, input=data, capture_output=True, check=False, start_new_session=True)
            if child.returncode > 0:  # A limit ends it with a signal.
                raise RuntimeError(f"A schema could not be tried: {child.stderr.decode(errors='replace')[-400:]}")
            if len(self._verdicts) >= _REMEMBERED:
                self._verdicts.clear()
            verdict = self._verdicts[key] = child.stdout == _COMPILED
        return verdict


def _rehearse(seconds: int, grammar: str) -> None:
    from llguidance import LLMatcher, LLTokenizer

    def compile_it() -> None:
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
        os.write(1, _COMPILED)

    limits = {resource.RLIMIT_CPU: seconds, resource.RLIMIT_DATA: MAX_MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=compile_it).start()


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    _rehearse(int(sys.argv[1]), sys.stdin.buffer.read().decode())
