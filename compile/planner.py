"""A build's first step: reads the checkpoint's description and this machine, and plans the package."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from msgspec.structs import replace

from compile import backends
from compile.config import hardware
from compile.config.buckets import Buckets, embedding_buckets, generation_buckets, scoring_buckets
from compile.config.plan import Plan, Quantization, Stage
from compile.config.settings import Settings, source_name
from compile.graph.blocks import Block
from compile.graph.operators import Matrix
from compile.models.families import Family, build_model
from compile.models.programs import record_programs
from compile.weights import random
from compile.weights.adapter import open_weights, write_adapted
from compile.weights.description import check_pooling, describe, read_config
from compile.weights.formats import declared_scheme
from compile.weights.matrices import QuantizedMatrix
from compile.weights.quantization import apply_quantization, choose_quantization
from compile.weights.source import fetch_base, find_base, still_to_fetch
from compile.weights.tensor_parallel import check_split, rank_weight_bytes, split_model
from compile.weights.tensors import Tensors
from runtime.device.arena import cache_remedy, working_bytes
from runtime.device.backends import BUILT_IN
from runtime.errors import StillframeError
from runtime.media.processor import Processor
from runtime.package.folder import TEMPLATE, TOKENIZER
from runtime.package.manifest import VISION_PROGRAMS, Model, Placement, Program
from runtime.package.ranks import rank_ordinal, rank_programs
from runtime.platform.system import is_jetson

# A block belongs to the stage that its name begins with.
_PREFIXES = {"vision": "vision_", "language": "text_"}
_KERNEL_BYTES = 200_000_000
_MIN_TEXT_TOKENS = 96


def make_plan(settings: Settings, source: Path | None, work: Path) -> Plan:
    """Also writes the package's tokenizer and chat template. A preset with random weights has no `source`."""
    placements = {stage: hardware.choose_placement(settings, stage) for stage in _PREFIXES}
    device = placements["language"].device
    if settings.multiprocessors and all(placement.device == "cpu" for placement in placements.values()):
        raise StillframeError("multiprocessors tunes a GPU's kernels, and this build is for the CPU. Leave it out.")
    if source and settings.embeds:
        check_pooling(source)
    lineage = None
    if source and (base := find_base(source, settings.model.base)):
        lineage = write_adapted(source, fetch_base(base, source), base, work / "adapted")
        settings, source = replace(settings, model=replace(settings.model, base=base)), work / "adapted"
    checkpoint = source if source and not settings.random else work / "checkpoint"
    config = read_config(source) if source else settings.model.geometry or {}
    declared_scheme(config)  # Refuses a format before transformers asks for its library.
    if settings.random:
        random.write_description(config, checkpoint)
    shapes = settings.shapes
    found = describe(checkpoint, video=settings.generates)
    if settings.embeds:  # It needs no LM head, and an embedding model's checkpoint may have none.
        found.config["tie_word_embeddings"] = True

    model = build_model(found.config, found.processor_config, placements["language"].dtype, placements["vision"].dtype)
    processor = model.make_processor(found.names, shapes)
    if not processor.max_tokens:
        placements["vision"] = placements["language"]
    _check_shapes(settings, found.config, processor)
    if settings.generates:
        buckets = generation_buckets(processor, shapes, device, settings.cache_dtype == "fp8")
    elif settings.embeds:
        buckets = embedding_buckets(processor, shapes, device)
    else:
        buckets = scoring_buckets(processor, shapes)
    quantization = choose_quantization(model, found.config, settings, device)
    download = _download_bytes(model, quantization)
    programs, stages = _plan_stages(settings, _as_built(model, quantization, settings, placements), buckets, placements)
    size = sum(rank_weight_bytes(model, settings.tensor_parallel))
    _check_memory(model, programs, placements)
    weights = lineage.base if lineage else checkpoint
    hardware.check_disk(work, size + _KERNEL_BYTES + _checkpoint_bytes(settings, weights, work, download))

    package = work / "package"
    package.mkdir()
    (package / TOKENIZER).write_text(json.dumps(found.tokenizer, ensure_ascii=False, separators=(",", ":")), "utf-8")
    (package / TEMPLATE).write_text(found.template, "utf-8")
    return Plan(
        settings=settings,
        checkpoint=checkpoint,
        package=package,
        config=found.config,
        processor_config=found.processor_config,
        model=Model(
            source_name(settings.model.source),
            settings.random,
            msgspec.to_builtins(processor),
            found.end_tokens,
            found.template_tokens,
            found.sampling if settings.generates else {},
            model.text.vocabulary,
        ),
        placements=placements,
        hardware=_describe(placements),
        buckets=buckets,
        programs=programs,
        stages=stages,
        download=download,
        jobs=settings.jobs or min(hardware.count_jobs(hardware.enter(placement)) for placement in placements.values()),
        quantization=quantization,
        lineage=None if settings.random else lineage,
    )


def revise_plan(plan: Plan) -> Plan:
    """Corrects the plan where the weights show that the config is wrong about the head or the quantization."""
    tensors = open_weights(plan)
    config, model = (
        plan.config,
        build_model(plan.config, plan.processor_config, plan.dtype, plan.placements["vision"].dtype),
    )
    embedding = f"{model.TEXT_ROOT}.embed_tokens.weight"
    if model.text.head is None and not plan.settings.embeds and tensors.has_own_head(embedding):
        # A fine-tune with an untied head often keeps the base model's config.
        config = config | {"tie_word_embeddings": False}
        model = build_model(config, plan.processor_config, plan.dtype, plan.placements["vision"].dtype)
    _check_biases(model, tensors)
    quantization = choose_quantization(model, config, plan.settings, plan.device, tensors)
    if (config, quantization) == (plan.config, plan.quantization):
        return plan
    model = _as_built(model, quantization, plan.settings, plan.placements)
    programs, stages = _plan_stages(plan.settings, model, plan.buckets, plan.placements)
    return replace(plan, config=config, quantization=quantization, programs=programs, stages=stages)


def _as_built(
    model: Family, quantization: Quantization, settings: Settings, placements: dict[str, Placement]
) -> Family:
    """Splits and quantizes a whole model, in place."""
    if (ranks := settings.tensor_parallel) > 1:
        check_split(model, quantization, ranks, hardware.count_gpus(placements["language"]))
    return apply_quantization(split_model(model, ranks), quantization)


def _check_biases(model: Family, tensors: Tensors) -> None:
    """AutoGPTQ gives every layer a bias of zeros. Any other would be lost, as the text model has none."""
    matrices = (path for path, module in model.text.named_modules() if isinstance(module, Matrix))
    for name in (f"{stem}.bias" for path in matrices for stem in model.text.sources(path, model.TEXT_ROOT)):
        if name in tensors and tensors.read(name).any():
            raise StillframeError(f"{name} is not zero, and a text model's biases are not supported. Choose another.")


def _plan_stages(
    settings: Settings, model: Family, buckets: Buckets, placements: dict[str, Placement]
) -> tuple[tuple[Program, ...], dict[str, Stage]]:
    """A model's programs, and its stages with the backends that each may use."""
    quantized = any(isinstance(module, QuantizedMatrix) for module in model.modules())
    usable = {stage: _usable(settings, stage, placements[stage].device, quantized) for stage in _PREFIXES}
    programs, blocks = record_programs(model, buckets)
    # A CPU has one backend with kernels for quantized weights.
    times_language = not settings.generates and (not quantized or placements["language"].device == "cuda")
    stages = {
        stage: _stage(own, programs, *usable[stage], timed=stage == "vision" or times_language)
        for stage, prefix in _PREFIXES.items()
        if (own := [block for name, block in blocks.items() if name.startswith(prefix)])
    }
    if settings.workload == "chat":
        stages["language"] = replace(stages["language"], any_backend=True)
    return tuple(programs), stages


def _describe(placements: dict[str, Placement]) -> str:
    vision, language = (hardware.device_name(hardware.enter(placements[stage])) for stage in _PREFIXES)
    apart = placements["vision"] != placements["language"]
    return language + f", and vision in {placements['vision'].dtype} for {vision}" * apart


def _check_memory(model: Family, programs: tuple[Program, ...], placements: dict[str, Placement]) -> None:
    """Stages on a Jetson's CPU and GPU share one memory, so they are counted together."""
    shared = placements["vision"] == placements["language"] or is_jetson()
    for stages in [list(_PREFIXES)] if shared else [[stage] for stage in _PREFIXES]:
        own = [p for p in programs if ("vision" if p.kind in VISION_PROGRAMS else "language") in stages]
        weights = (
            x for name, x in model.named_parameters() if shared or name.startswith("text.") == ("language" in stages)
        )
        needed = sum(x.nbytes for x in weights) + working_bytes(own)
        if "language" in stages:
            needed += _check_other_ranks(model, programs, placements["language"])
        hardware.check_memory(hardware.enter(placements[stages[-1]]), needed, cache_remedy(own))


def _check_other_ranks(model: Family, programs: tuple[Program, ...], first: Placement) -> int:
    """Checks those that have a GPU of their own. Returns what the rest take of rank 0's device."""
    beside = 0
    for rank, weights in enumerate(rank_weight_bytes(model, model.text.ranks)[1:], 1):
        needed = weights + working_bytes(own := rank_programs(programs, rank))
        if first.device == "cpu":
            beside += needed + hardware.SERVING_BYTES
        elif (ordinal := rank_ordinal(first.ordinal, rank)) == first.ordinal:
            beside += needed
        else:
            hardware.check_memory(hardware.enter(replace(first, ordinal=ordinal)), needed, cache_remedy(own))
    return beside


def _download_bytes(model: Family, quantization: Quantization) -> int:
    """The approximate size of the checkpoint's weights."""
    size = 2 * sum(parameter.numel() for parameter in model.parameters())
    for path, (scheme, *_) in quantization.items():
        if scheme and scheme.source != "rounding":
            size -= model.text.get_parameter(f"{path}.weight").numel() * (16 - scheme.bits) // 8
    return size


def _checkpoint_bytes(settings: Settings, checkpoint: Path, work: Path, size: int) -> int:
    """The space that the checkpoint's weights will take on the output's disk, where a download usually goes too."""
    if settings.random:
        return size
    if Path(settings.model.base or settings.model.source).is_dir() or checkpoint.stat().st_dev != work.stat().st_dev:
        return 0
    return still_to_fetch(checkpoint, size)


def _check_shapes(settings: Settings, config: dict[str, Any], processor: Processor) -> None:
    context, trained = settings.shapes.context, config.get("text_config", config)["max_position_embeddings"]
    if context > trained:
        raise StillframeError(f"The model was trained on up to {trained} tokens. Lower shapes.context to that.")
    if settings.generates and context < processor.max_tokens + _MIN_TEXT_TOKENS:
        raise StillframeError(
            f"A picture takes up to {processor.max_tokens} tokens, which leaves too few of a context of {context}. "
            "Raise shapes.context, or lower shapes.max_pixels."
        )
    if settings.shapes.cameras and not processor.max_tokens:
        raise StillframeError("The model reads text alone, so it has no use for shapes.cameras. Leave that key out.")
    if settings.frames and not processor.max_tokens:
        raise StillframeError("The model reads text alone, so it cannot be asked about frames. Leave that key out.")


def _usable(settings: Settings, stage: str, device: str, quantized: bool) -> tuple[tuple[str, ...], dict[str, str]]:
    wanted, key = settings.backends[stage], settings.key(stage, "backend")

    if settings.multiprocessors and wanted == "tensorrt":
        raise StillframeError(f"TensorRT does not run on part of a GPU. Leave multiprocessors out, or use {key}=auto.")
    if settings.shapes.cameras and wanted != "auto" and not backends.find(wanted).GENERATES:
        raise StillframeError(f"{wanted} cannot keep key frames. Leave shapes.cameras out, or use {key}=auto.")

    def unsupported(name: str) -> str | None:
        if settings.multiprocessors and name == "tensorrt":
            return "it does not run on part of a GPU"
        if settings.shapes.cameras and not backends.find(name).GENERATES:  # Both need blocks that write to an input.
            return "it cannot keep key frames"
        if stage == "language" and settings.generates and not backends.find(name).GENERATES:
            return "it has no paged attention"
        if stage == "language" and quantized and not backends.find(name).UNPACKS:
            return "it does not support quantized weights"
        return None

    # `backend=tensorrt` applies to the stages that it supports, and leaves the others to `auto`.
    if wanted != "auto" and not (key == "backend" and unsupported(wanted)):
        if obstacle := unsupported(wanted) or backends.find(wanted).obstacle(device):
            raise StillframeError(f"The {wanted} backend cannot be used: {obstacle}. Or use {key}=auto.")
        return (wanted,), {}
    found = {name: unsupported(name) or backends.find(name).obstacle(device) for name in BUILT_IN}
    return tuple(name for name in found if not found[name]), {name: why for name, why in found.items() if why}


def _stage(
    blocks: list[Block], programs: Sequence[Program], usable: tuple[str, ...], skipped: dict[str, str], timed: bool
) -> Stage:
    # Main blocks come first, as they take longest to compile.
    own = sorted(blocks, key=lambda block: not block.main)
    main = [block for block in own if block.main and len(block.uses) == 1] or own[:1]
    definition = xxhash.xxh3_128_hexdigest("".join(block.name + block.definition() for block in own).encode())
    timed_block = main[len(main) // 2].name if timed else ""
    modules = tuple(sorted({name for block in own for name in block.modules()}))
    layers = max(sum(call.kernel == timed_block for call in program.calls) for program in programs)
    return Stage(tuple(block.name for block in own), timed_block, usable, skipped, definition, modules, layers)
