"""Times each kernel of one request, and measures its error. This imports torch, and loads the package."""

import contextlib
import functools
from dataclasses import dataclass, field

import msgspec
from torch.utils.flop_counter import FlopCounterMode

from compile.assemble import read_built_settings
from compile.bench.floor import product_rate
from compile.bench.generation.floor import read_rates
from compile.models.operators import Operators
from compile.pictures import draw_picture
from compile.plan import Blueprint
from compile.publish import BLUEPRINT
from compile.survey import trace
from compile.timing import seconds_per_call
from compile.tracing.blocks import empty, spec_of
from compile.verify.comparing import WRITTEN, Comparing, Comparison
from compile.verify.running import run_case
from compile.verify.verdict import Case
from runtime.execution.executor import Executor
from runtime.inputs.messages import Message
from runtime.inputs.pictures import PictureSource, open_picture
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package
from runtime.package.manifest import Spec
from runtime.responder import open_workload
from runtime.scoring.job import Job, Query

_READ_BYTES = 1 << 29


@dataclass
class Measured:
    """One kernel at one shape. Time, operations and bytes are those of one call."""

    kernel: str
    seconds: float
    flops: int
    bytes: int
    errors: list[float] = field(default_factory=list)
    """Of each call."""
    torch_errors: list[float] = field(default_factory=list)


def measure(package: Package, image: PictureSource | None, question: str) -> list[Measured]:
    """A package that generates also decodes one token."""
    prompter, found = Prompter(package), dict[tuple[str, tuple[Spec, ...]], Measured]()
    if image is None and prompter.layout.max_tokens:
        image = draw_picture(*read_built_settings(package)["shapes"]["images"][0])
    parts = (question,) if image is None else (open_picture(image), question)
    picture, (prompt,) = prompter.build([[Message("user", parts)]])
    generates = package.manifest.limits.context > 0
    query = Query(prompt, prompt.ids[-1:].tolist() * generates, [0])

    def observe(seen: Comparison) -> None:
        if seen.failure:
            return
        key = seen.call.kernel, tuple(map(spec_of, seen.inputs))
        if key not in found:
            # What cannot be captured is timed by the clock, as on a CPU. It waits for the GPU within each call.
            seconds = seconds_per_call(seen.again, seen.inputs[0].device.type if captured else "cpu", 0.02)
            found[key] = Measured(key[0], seconds, *_work(seen))
        found[key].errors.append(max(ours for ours, _ in seen.errors))
        found[key].torch_errors.append(max(theirs for _, theirs in seen.errors))

    captured = all(kernel.backend != "eager" for kernel in package.manifest.kernels.values()) or not generates
    blueprint = msgspec.json.decode(package.path(BLUEPRINT).read_bytes(), type=Blueprint)
    device = functools.partial(Comparing, blocks=trace(blueprint)[1], observe=observe)
    with contextlib.closing(open_workload(Executor(package, device), prompter.tokenizer.size)) as workload:
        run_case(workload, Case(Job(picture, [query]), [], generates))
    return list(found.values())


def ceilings(package: Package) -> tuple[float, float]:
    """Operations a second, and bytes a second, of the language stage's device."""
    manifest = package.manifest
    return product_rate(manifest.device, manifest.dtype)[0], max(read_rates(manifest.device, _READ_BYTES).values())


def _work(seen: Comparison) -> tuple[int, int]:
    """The operations of its matrix products, and the bytes of its inputs and results, leaving out the KV cache."""
    inputs = [empty(spec_of(x), "meta") for x in seen.inputs]
    with FlopCounterMode(display=False) as counter:
        results = seen.block.function(Operators())(*inputs)
    flops = counter.get_total_flops()
    unread = WRITTEN if flops else (*WRITTEN, "text.embedding")  # A look-up reads only the rows that it gives.
    read = [x for x, name in zip(inputs, seen.call.inputs, strict=True) if not name.startswith(unread)]
    return flops, sum(x.nbytes for x in (*read, *results))
