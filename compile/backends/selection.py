"""Chooses each stage's backend, and compiles its kernels. This is where `backend=auto` times, and falls back."""

from collections.abc import Callable
from concurrent.futures import Executor, as_completed
from dataclasses import dataclass, field

from compile import steps
from compile.backends.preference import MARGIN, TORCH_COST, Times, choose_backends, torchless_slowdown
from compile.config.plan import Choice, Plan
from compile.progress import Progress
from compile.steps import Children, CrashError, DiskError, StepError
from runtime.device.backends import TORCHLESS
from runtime.errors import OutOfMemoryError, StillframeError
from runtime.platform.memory import gigabytes


@dataclass
class Selection:
    plan: Plan
    children: Children
    progress: Progress
    reused: dict[str, Choice] = field(default_factory=dict)
    """The stages whose kernels came from the cache."""
    _remarks: dict[tuple[str, str], str] = field(default_factory=dict)
    """By backend and block, for every kernel compiled so far."""
    _files: dict[tuple[str, str], str] = field(default_factory=dict)
    _seconds: dict[tuple[str, str], float] = field(default_factory=dict)
    """By stage and backend."""
    _bindings: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)
    _rejected: dict[tuple[str, str], str] = field(default_factory=dict)
    _crashed: set[str] = field(default_factory=set)
    """Backends that compile one block at a time from now on."""

    def backend(self, stage: str) -> str:
        return choose_backends(self._times(), needs_torch=self.plan.ranks > 1)[stage]

    def reasons(self, stage: str) -> list[str]:
        """Why the stage has its backend and no other."""
        planned = self.plan.stages[stage]
        times = [f"{name} {self._seconds[stage, name] * 1e3:.3g} ms" for name in self.left(stage)
                 if (stage, name) in self._seconds]  # fmt: skip
        rejected = planned.skipped | {name: why for (at, name), why in self._rejected.items() if at == stage}
        rule = f"one that takes more memory must be over {MARGIN - 1:.0%} faster"
        timed = [f"a block takes: {', '.join(times)}; {rule}"] if len(times) > 1 else []
        return timed + [f"not {name}: {why}" for name, why in rejected.items()]

    def reject(self, stage: str, backend: str, why: str) -> None:
        """Moves the stage on to its next backend, or ends the build if it has none."""
        if self.reused.pop(stage, None):
            self.progress.note(f"The {stage} stage drops an earlier build's kernels: {why}")
            return
        self._rejected.setdefault((stage, backend), why)
        if not self.left(stage):
            causes = "".join(f"\n  {reason}" for reason in self.reasons(stage))
            remedy = self._remedy(stage)
            raise StillframeError(f"The {stage} stage cannot be built, so no package was written.{causes}\n{remedy}")
        self.progress.note(f"The {stage} stage drops {backend}: {why}")

    def choices(self) -> dict[str, Choice]:
        """Compiles whichever kernels the stages' backends still lack."""
        stages = {at: stage for at, stage in self.plan.stages.items() if at not in self.reused}
        while True:
            # Only a stage's main block is compiled on every backend. The rest wait for the winner.
            untimed = [(name, stage.main) for at, stage in stages.items() if stage.main and len(self.left(at)) > 1
                       for name in self.left(at) if (at, name) not in self._seconds]  # fmt: skip
            if untimed:
                self._lower("Timing a block of each stage on each backend", untimed, timed=True)
                continue
            wanted = [(at, self.backend(at), block) for at, stage in stages.items() for block in stage.blocks]
            missing = [(name, block) for at, name, block in wanted
                       if (name, block) not in self._files or (at, name) not in self._bindings]  # fmt: skip
            if not missing:
                return {at: self.reused.get(at) or self._choice(at) for at in self.plan.stages}
            self._lower(f"Compiling {len(missing)} blocks", missing, timed=False)

    def left(self, stage: str) -> list[str]:
        return [name for name in self.plan.stages[stage].backends if (stage, name) not in self._rejected]

    def _choice(self, stage: str) -> Choice:
        backend, blocks = self.backend(stage), self.plan.stages[stage].blocks
        remarks = {block: text for block in blocks if (text := self._remarks[backend, block])}
        files = {block: self._files[backend, block] for block in blocks}
        reasons = self.reasons(stage) + self._memory_cost(stage)
        return Choice(backend, files, remarks, self._bindings[stage, backend], reasons)

    def _times(self) -> Times:
        """A stage that is not timed counts for nothing, and has its first backend alone unless any will do."""
        times = {}
        for at, stage in self.plan.stages.items():
            left = [self.reused[at].backend] if at in self.reused else self.left(at)
            timed = left if stage.main or stage.any_backend else left[:1]
            times[at] = {name: stage.layers * self._seconds.get((at, name), 0.0) for name in timed}
        return times

    def _memory_cost(self, stage: str) -> list[str]:
        """What the stage's backend costs or saves, where there was a choice between torch and none."""
        left, slowdown = self.left(stage), torchless_slowdown(self._times())
        without = [name for name in TORCHLESS if name in left]
        if not without or len(without) == len(left) or self.plan.ranks > 1:
            return []
        if self.backend(stage) not in TORCHLESS:
            slower = f", but the package would be {slowdown - 1:.0%} slower" if slowdown else ""
            avoid = f"{self.plan.settings.key(stage, 'backend')}={without[0]} needs none{slower}"
            return [f"it needs torch to serve, which takes {TORCH_COST}; {avoid}"]
        return [f"it serves without torch, which saves {TORCH_COST}"] if slowdown and slowdown <= MARGIN else []

    def _remedy(self, stage: str) -> str:
        settings, wider = self.plan.settings, self.plan.wider_dtype(stage)
        if settings.backends[stage] != "auto":
            return f"Try {settings.key(stage, 'backend')}=auto."
        return f"Try dtype={wider}." if wider else "Run python -m runtime.doctor, to check this machine's libraries."

    def _lower(self, title: str, kernels: list[tuple[str, str]], timed: bool) -> None:
        with self.progress.step(title, len(kernels)) as advance:
            # A pool for each backend: a crash then counts against the right one, and no process holds two compilers.
            for backend in dict.fromkeys(backend for backend, _ in kernels):
                self._lower_on(backend, [block for name, block in kernels if name == backend], timed, advance)

    def _lower_on(self, backend: str, blocks: list[str], timed: bool, advance: Callable[[], None]) -> None:
        batches = [[block] for block in blocks] if backend in self._crashed else [blocks]
        current = blocks[0]
        try:
            with self.children.pool(min(self.plan.jobs, len(batches[0]))) as pool:
                for batch in batches:
                    futures = {self.children.submit(pool, steps.lower, self.plan, backend, b): b for b in batch}
                    for future in as_completed(futures):
                        current = futures[future]
                        file, self._remarks[backend, current] = self.children.result(future)
                        self._inspect(pool, backend, current, file)
                        self._files[backend, current] = file
                        advance()
                for stage in set(map(self.plan.stage_of, blocks)):
                    self._bindings[stage, backend] = self.children.run(pool, steps.bindings, self.plan, backend, stage)
                for current in blocks if timed else ():  # Timed last, when nothing else is running.
                    file = self._files[backend, current]
                    took = self.children.run(pool, steps.time_kernel, self.plan, backend, current, file)
                    self._seconds[self.plan.stage_of(current), backend] = took
        except DiskError:
            raise
        except StillframeError as error:
            if isinstance(error, CrashError | OutOfMemoryError) and len(batches[0]) > 1:
                # Any of them may be the cause, or the memory that they took together.
                self._crashed.add(backend)
                fate = "crashed" if isinstance(error, CrashError) else "ran out of memory"
                self.progress.note(f"A process of {backend} {fate}, so its blocks are tried again one at a time.")
            elif isinstance(error, OutOfMemoryError):
                raise
            else:
                self.reject(self.plan.stage_of(current), backend, f"{current} failed: {error}")

    def _inspect(self, pool: Executor, backend: str, block: str, file: str) -> None:
        if scratch := self.children.run(pool, steps.unfused_bytes, self.plan, backend, block, file):
            cause = f"its attention is not fused, and takes {gigabytes(scratch)} of scratch memory"
            if self.plan.settings.backends[self.plan.stage_of(block)] == "auto":
                raise StepError(cause)
            key = self.plan.settings.key(self.plan.stage_of(block), "backend")
            self.progress.note(f"{block} on {backend}: {cause}. {key}=auto would avoid it.")
