"""Times each kernel of one request, and measures its error. This imports torch, and loads the package."""

from dataclasses import dataclass, field

import msgspec
from torch.utils.flop_counter import FlopCounterMode

from compile.assemble import read_built_settings
from compile.bench.floor import product_rate, read_rates
from compile.config.hardware import seconds_per_call
from compile.config.plan import BLUEPRINT, Blueprint
from compile.graph.blocks import empty, spec_of
from compile.graph.operators import Operators
from compile.verify.diagnose import WRITTEN, Comparison, comparing
from compile.verify.pictures import draw_picture
from compile.verify.verdict import Case
from runtime.core.protocol import Job, Query
from runtime.frontend.messages import Message
from runtime.frontend.prompts import Prompter
from runtime.media.pictures import PictureSource, open_picture
from runtime.package.folder import Package
from runtime.package.manifest import Spec

_READ_BYTES = 1 << 29


@dataclass
class Measured:
    """One kernel at one shape. Time, operations and bytes are those of one call."""

    kernel: str
    seconds: float
    flops: int
    bytes: int
    errors: list[float] = field(default_factory=list)
    """One for each call."""
    torch_errors: list[float] = field(default_factory=list)


def measure(package: Package, image: PictureSource | None, question: str) -> list[Measured]:
    """A package that generates also decodes one token."""
    prompter, found = Prompter(package), dict[tuple[str, tuple[Spec, ...]], Measured]()
    if image is None and prompter.processor.max_tokens:
        image = draw_picture(*read_built_settings(package)["shapes"]["images"][0])
    parts = (question,) if image is None else (open_picture(image), question)
    tiles, (prompt,) = prompter.build([[Message("user", parts)]])
    generates = package.manifest.generates
    query = Query(prompt, prompt.ids[-1:].tolist() * generates, [0])

    def observe(seen: Comparison) -> None:
        if seen.failure:
            return
        key = seen.call.kernel, tuple(map(spec_of, seen.inputs))
        if key not in found:
            # What a CUDA graph cannot capture is timed by the wall clock, as on a CPU. Each such call waits for the
            # GPU.
            seconds = seconds_per_call(seen.again, seen.inputs[0].device.type if captured else "cpu", 0.02)
            found[key] = Measured(key[0], seconds, *_work(seen))
        found[key].errors.append(max(ours for ours, _ in seen.errors))
        found[key].torch_errors.append(max(theirs for _, theirs in seen.errors))

    captured = all(kernel.backend != "eager" for kernel in package.manifest.kernels.values()) or not generates
    blueprint = msgspec.json.decode(package.path(BLUEPRINT).read_bytes(), type=Blueprint)
    with comparing(package, prompter.tokenizer, blueprint, observe) as runner:
        runner.run_case(Case(Job(tiles, [query]), [], generates))
    return list(found.values())


def ceilings(package: Package) -> tuple[float, float]:
    """The measured FLOP/s and bytes a second of the language stage's device."""
    manifest = package.manifest
    return product_rate(manifest.device, manifest.dtype)[0], max(read_rates(manifest.device, _READ_BYTES).values())


def _work(seen: Comparison) -> tuple[int, int]:
    """The operations of its matrix products, and the bytes of its inputs and results, leaving out the KV cache."""
    inputs = [empty(spec_of(x), "meta") for x in seen.inputs]
    with FlopCounterMode(display=False) as counter:
        results = seen.block.function(Operators())(*inputs)
    flops = counter.get_total_flops()
    unread = WRITTEN if flops else (*WRITTEN, "text.embedding")  # An embedding reads only the rows that it returns.
    read = [x for x, name in zip(inputs, seen.call.inputs, strict=True) if not name.startswith(unread)]
    return flops, sum(x.nbytes for x in (*read, *results))
