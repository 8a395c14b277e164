"""Checks a request's schemas before they go to the core, where nothing could interrupt llguidance."""

import enum
import hashlib
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from runtime.core.grammar import STACK_BYTES, refuse_schema
from runtime.core.lark import grammar_sources
from runtime.core.protocol import Function, ToolParams
from runtime.frontend.lifecycle import Lifecycle
from runtime.frontend.tools import Tools, parameters_of
from runtime.platform import memory

MAX_SCHEMA_OBJECTS = 5000
MAX_SCHEMA_BYTES = 500_000
MAX_CPU_SECONDS = 5
MAX_MEMORY_BYTES = 2**30
# A schema that takes more is slow, and must not hold up the others.
QUICK_CPU_SECONDS = 0.1

# A schema that is longer than this, or has a pattern, could take hours to compile, so it gets a dry run.
_PLAIN_SCHEMA_BYTES = 4000
_REMEMBERED = 1024
_LEAST_MEMORY_BYTES = 64 * 2**20
# llguidance holds a number's bounds as doubles, and their whole parts in 64 bits. This is the greatest that is both.
_WIDEST_BOUND = 2**63 - 1024
# It writes a bound's digits as nested groups, and has too few for the least double above zero.
_FINEST_BOUND = 1e-45
_BOUND_SIGNS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_VALUES = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_CHECK_SECONDS = 0.05
# The dry run's program. It imports nothing of ours, so that it starts in a moment.
_DRY_RUN = """
import os, resource, signal, sys, threading
seconds, memory, stack = float(sys.argv[1]), *map(int, sys.argv[2:4])
sys.path[:] = sys.argv[4:]
from llguidance import LLMatcher, LLTokenizer

def compile_grammar():
    for grammar in grammars:
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()
    os.write(1, b"compiled")

grammars = sys.stdin.buffer.read().decode().split(chr(0))
for kind, limit in {resource.RLIMIT_DATA: memory, resource.RLIMIT_CORE: 0}.items():
    hard = resource.getrlimit(kind)[1]
    resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard),) * 2)
threading.stack_size(stack)
signal.setitimer(signal.ITIMER_PROF, seconds)
threading.Thread(target=compile_grammar).start()
"""


class Checked(NamedTuple):
    schema: str | None
    tools: ToolParams | None
    slow: bool


class _Cost(enum.Enum):
    QUICK = enum.auto()
    NOT_QUICK = enum.auto()
    """Its full dry run is yet to come."""
    SLOW = enum.auto()
    EXCESSIVE = enum.auto()


class SchemaChecker:
    """Thread-safe. A new grammar gets a short dry run, and only one that outlasts it waits its turn for a full one."""

    def __init__(self) -> None:
        self._costs: dict[bytes, _Cost] = {}
        spare = min(memory.available_bytes(), memory.data_headroom())
        # The stack is counted whole, though a schema uses little of it.
        self._memory = min(MAX_MEMORY_BYTES, STACK_BYTES + max(spare // 8, _LEAST_MEMORY_BYTES))
        self._short_run, self._full_run = threading.Lock(), threading.Lock()

    def check(self, response_format: Mapping[str, Any] | None, tools: Tools | None, lifecycle: Lifecycle) -> Checked:
        """The reply's schema and its possible calls, if they are within the limits. They have passed `read_options`."""
        schema, calls, slow = None, None, False
        if response_format:
            named = response_format["type"] == "json_schema"
            schema = _written(response_format["json_schema"]["schema"] if named else {"type": "object"})
            slow = self._check_cost([schema], None, lifecycle)
        if tools and tools.callable:
            functions = tuple(
                Function(each["name"], _written(parameters_of(each), "tools", each["name"]), bool(each.get("strict")))
                for each in tools.callable
            )
            calls = ToolParams(functions, tools.required, tools.parallel)
            slow |= self._check_cost([each.schema for each in functions], calls, lifecycle)
        return Checked(None if calls and calls.required else schema, calls, slow)

    def _check_cost(self, schemas: Sequence[str], calls: ToolParams | None, lifecycle: Lifecycle) -> bool:
        """Of one `response_format`, or of all tools together. True if it is slow."""
        param = "tools" if calls else "response_format"
        if (size := sum(map(len, schemas))) > MAX_SCHEMA_BYTES:
            raise refuse_schema(f"it takes {size:,} bytes, and the most is {MAX_SCHEMA_BYTES:,}", param)
        objects: list[dict[str, Any]] = []
        json.loads(f"[{','.join(schemas)}]", object_hook=objects.append)
        if len(objects) > MAX_SCHEMA_OBJECTS:
            raise refuse_schema(f"it holds {len(objects):,} objects, and the most is {MAX_SCHEMA_OBJECTS:,}", param)
        if size <= _PLAIN_SCHEMA_BYTES and not any('"pattern' in schema for schema in schemas):
            return False
        cost = self._cost("\0".join(grammar_sources(None if calls else schemas[0], calls)).encode(), lifecycle)
        if cost is _Cost.EXCESSIVE:
            cause = f"it takes more than {MAX_CPU_SECONDS} s or {self._memory / 2**30:.2g} GiB to compile"
            raise refuse_schema(cause, param)
        return cost is _Cost.SLOW

    def _cost(self, grammar: bytes, lifecycle: Lifecycle) -> _Cost:
        key = hashlib.sha256(grammar).digest()

        def known() -> _Cost | None:
            return self._costs.get(key)

        def dry_run(seconds: float, passed: _Cost, failed: _Cost) -> _Cost:
            cost = passed if _dry_run(grammar, seconds, self._memory, lifecycle) else failed
            if len(self._costs) >= _REMEMBERED:
                self._costs.clear()
            self._costs[key] = cost
            return cost

        if not (cost := known()):
            with _taking(self._short_run, lifecycle):
                cost = known() or dry_run(QUICK_CPU_SECONDS, _Cost.QUICK, _Cost.NOT_QUICK)
        if cost in (_Cost.NOT_QUICK, _Cost.SLOW):
            lifecycle.on_slow_grammar(2 * MAX_CPU_SECONDS)  # For its dry run, and again in the core.
        if cost is _Cost.NOT_QUICK:
            with _taking(self._full_run, lifecycle):
                if (cost := known() or cost) is _Cost.NOT_QUICK:
                    cost = dry_run(MAX_CPU_SECONDS, _Cost.SLOW, _Cost.EXCESSIVE)
        return cost


@contextmanager
def _taking(lock: threading.Lock, lifecycle: Lifecycle) -> Iterator[None]:
    while not lock.acquire(timeout=_CHECK_SECONDS):
        lifecycle.check()
    try:
        yield
    finally:
        lock.release()


def _written(schema: Mapping[str, Any], param: str = "response_format", tool: str = "") -> str:
    if "x-guidance" in schema:
        raise refuse_schema("x-guidance is not supported, since it can switch enforcement off", param, tool)
    try:
        return json.dumps(_within_range(dict(schema)), allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise refuse_schema(str(error), param, tool) from None


def _within_range(schema: Any) -> Any:
    """Narrows the bounds that are too wide or fine for llguidance. A double's limits bound nothing, so they go."""
    if isinstance(schema, (list, tuple)):
        return [_within_range(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result: dict[str, Any] = {}
    for key, value in schema.items():
        if (sign := _BOUND_SIGNS.get(key)) and isinstance(value, (int, float)) and sign * value > _WIDEST_BOUND:
            if sign * value < sys.float_info.max:
                result[key] = sign * _WIDEST_BOUND
        elif sign and isinstance(value, float) and 0 < -sign * value < _FINEST_BOUND:
            result[key] = -sign * _FINEST_BOUND
        elif key in _NAMED_SCHEMAS and isinstance(value, dict):
            result[key] = {name: _within_range(named) for name, named in value.items()}
        else:
            result[key] = value if key in _VALUES else _within_range(value)
    return result


def _dry_run(grammar: bytes, seconds: float, room: int, lifecycle: Lifecycle) -> bool:
    """Whether a child process ends its compilation within the limits, be it with an error."""
    limits = map(str, (seconds, room, STACK_BYTES))
    command = [sys.executable, "-I", "-S", "-c", _DRY_RUN, *limits, *sys.path]
    with tempfile.TemporaryFile() as source:
        source.write(grammar)
        source.seek(0)
        # In a session of its own, or Ctrl-C at the server's terminal would read as a verdict.
        child = subprocess.Popen(
            command, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
        )
    with child:
        try:
            while child.returncode is None:
                lifecycle.check()
                with suppress(subprocess.TimeoutExpired):
                    verdict, errors = child.communicate(timeout=_CHECK_SECONDS)
        finally:
            child.kill()
    if child.returncode > 0:  # A limit ends it with a signal.
        raise RuntimeError(f"A schema could not be tried: {errors.decode(errors='replace')[-400:]}")
    return verdict == b"compiled"
