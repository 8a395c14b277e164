"""A build's first step: reads the checkpoint's description and this machine, and plans the package."""

import json
from pathlib import Path
from typing import Any

import xxhash

from compile import backends, hardware
from compile.checkpoints import random
from compile.checkpoints.description import describe, read_config
from compile.checkpoints.source import still_to_fetch
from compile.formats.packed import Packed
from compile.formats.packing import apply_packing, choose_packing, recognise
from compile.formats.scheme import Packing
from compile.models.families import build_model
from compile.models.family import Family
from compile.plan import Blueprint, Plan, Stage, fixes_text
from compile.settings import Settings, source_name
from compile.tracing.blocks import Block
from compile.tracing.buckets import Buckets, choose_buckets
from compile.tracing.programs import record_programs
from runtime.backends import BUILT_IN
from runtime.board.system import is_jetson
from runtime.errors import StillframeError
from runtime.execution.needs import cache_remedy, working_bytes
from runtime.package.folder import TEMPLATE, TOKENIZER
from runtime.package.manifest import Layout, Model, Program, Site

# A block belongs to the stage that its name begins with.
_PREFIXES = {"vision": "vision_", "language": "text_"}
_KERNEL_BYTES = 200_000_000
_LEAST_TEXT = 96


def survey(settings: Settings, source: Path | None, work: Path) -> Plan:
    """Also starts the package with its tokenizer and template. There is no `source` for a preset's random weights."""
    sites = {stage: hardware.choose_site(settings, stage) for stage in _PREFIXES}
    device = sites["language"].device
    checkpoint = source if source and not settings.random else work / "checkpoint"
    config = read_config(source) if source else settings.model.geometry or {}
    recognise(config)  # Before transformers, which would ask for the scheme's library.
    if settings.random:
        random.write_description(config, checkpoint)
    shapes = settings.shapes
    found = describe(checkpoint, video=bool(shapes.context))

    model = build_model(found.config, found.processor, sites["language"].dtype, sites["vision"].dtype)
    layout = model.layout(found.names, shapes)
    if not layout.max_tokens:
        sites["vision"] = sites["language"]
    _check_shapes(settings, found.config, layout)
    buckets = choose_buckets(layout, shapes, device, settings.cache_dtype == "fp8")
    packing = choose_packing(model, found.config, settings, device)
    download = _download_bytes(model, packing)
    programs, stages = outline(settings, apply_packing(model, packing), buckets, sites)
    size = sum(parameter.nbytes for parameter in model.parameters())
    _check_memory(model, programs, sites)
    hardware.check_disk(work, size + _KERNEL_BYTES + _checkpoint_bytes(settings, checkpoint, work, download))

    package = work / "package"
    package.mkdir()
    (package / TOKENIZER).write_text(json.dumps(found.tokenizer, ensure_ascii=False, separators=(",", ":")), "utf-8")
    (package / TEMPLATE).write_text(found.template, "utf-8")
    return Plan(
        settings=settings,
        checkpoint=checkpoint,
        package=package,
        config=found.config,
        processor=found.processor,
        model=Model(
            source_name(settings.model.source),
            settings.random,
            layout,
            found.end_tokens,
            found.template_tokens,
            found.sampling if shapes.context else {},
        ),
        sites=sites,
        hardware=_describe(sites),
        buckets=buckets,
        programs=programs,
        stages=stages,
        download=download,
        jobs=settings.jobs or min(hardware.count_jobs(hardware.enter(site)) for site in sites.values()),
        packing=packing,
    )


def outline(
    settings: Settings, model: Family, buckets: Buckets, sites: dict[str, Site]
) -> tuple[tuple[Program, ...], dict[str, Stage]]:
    """A model's programs, and its stages with the backends that each may use."""
    packed = any(isinstance(module, Packed) for module in model.modules())
    usable = {stage: _usable(settings, stage, sites[stage].device, packed) for stage in _PREFIXES}
    programs, blocks = record_programs(model, buckets, fixes_text(usable["language"][0]))
    stages = {
        stage: _stage(own, *usable[stage], timed=stage == "vision" or not (buckets.context or packed))
        for stage, prefix in _PREFIXES.items()
        if (own := [block for name, block in blocks.items() if name.startswith(prefix)])
    }
    return tuple(programs), stages


def packed_model(blueprint: Blueprint) -> Family:
    model = build_model(blueprint.config, blueprint.processor, blueprint.dtype, blueprint.vision_dtype)
    return apply_packing(model, blueprint.packing)


def trace(blueprint: Blueprint) -> tuple[list[Program], dict[str, Block]]:
    """Records the programs and blocks again, in another process."""
    return record_programs(packed_model(blueprint), blueprint.buckets, blueprint.fixed_text)


def _describe(sites: dict[str, Site]) -> str:
    vision, language = (hardware.device_name(hardware.enter(sites[stage])) for stage in _PREFIXES)
    apart = sites["vision"] != sites["language"]
    return language + f", and vision in {sites['vision'].dtype} for {vision}" * apart


def _check_memory(model: Family, programs: tuple[Program, ...], sites: dict[str, Site]) -> None:
    """Stages on a Jetson's CPU and GPU share one memory, so they are counted together."""
    shared = sites["vision"] == sites["language"] or is_jetson()
    for stages in [list(_PREFIXES)] if shared else [[stage] for stage in _PREFIXES]:
        prefixes = tuple(_PREFIXES[stage] for stage in stages)
        own = [program for program in programs if program.calls[0].kernel.startswith(prefixes)]
        weights = (
            x for name, x in model.named_parameters() if shared or name.startswith("text.") == ("language" in stages)
        )
        needed = sum(x.nbytes for x in weights) + working_bytes(own)
        hardware.check_memory(hardware.enter(sites[stages[-1]]), needed, cache_remedy(own))


def _download_bytes(model: Family, packing: Packing) -> int:
    """About what the checkpoint's weights take."""
    size = 2 * sum(parameter.numel() for parameter in model.parameters())
    for path, (scheme, *_) in packing.items():
        if scheme and scheme.source != "rounding":
            size -= model.text.get_parameter(f"{path}.weight").numel() * (16 - scheme.bits) // 8
    return size


def _checkpoint_bytes(settings: Settings, checkpoint: Path, work: Path, size: int) -> int:
    """What the checkpoint's weights will take of the output's disk, which is usually the download's too."""
    if settings.random:
        return size
    if Path(settings.model.source).is_dir() or checkpoint.stat().st_dev != work.stat().st_dev:
        return 0
    return still_to_fetch(checkpoint, size)


def _check_shapes(settings: Settings, config: dict[str, Any], layout: Layout) -> None:
    context, trained = settings.shapes.context, config.get("text_config", config)["max_position_embeddings"]
    if context > trained:
        raise StillframeError(f"The model was trained on up to {trained} tokens. Lower shapes.context to that.")
    if 0 < context < layout.max_tokens + _LEAST_TEXT:
        raise StillframeError(
            f"A picture takes up to {layout.max_tokens} tokens, which leaves too few of a context of {context}. "
            "Raise shapes.context, or lower shapes.max_pixels."
        )
    if settings.frames and not layout.max_tokens:
        raise StillframeError("The model reads text alone, so it cannot be asked about frames. Leave that key out.")


def _usable(settings: Settings, stage: str, device: str, packed: bool) -> tuple[tuple[str, ...], dict[str, str]]:
    wanted, key = settings.backends[stage], settings.key(stage, "backend")

    def unfit(name: str) -> str | None:
        if stage == "language" and settings.shapes.context and not backends.find(name).GENERATES:
            return "it has no paged attention"
        return (
            "it reads no packed weights" if stage == "language" and packed and not backends.find(name).UNPACKS else None
        )

    # `backend=tensorrt` means wherever it can be used.
    if wanted != "auto" and not (key == "backend" and unfit(wanted)):
        if obstacle := unfit(wanted) or backends.find(wanted).obstacle(device):
            raise StillframeError(f"The {wanted} backend cannot be used: {obstacle}. Or use {key}=auto.")
        return (wanted,), {}
    found = {name: unfit(name) or backends.find(name).obstacle(device) for name in BUILT_IN}
    return tuple(name for name in found if not found[name]), {name: why for name, why in found.items() if why}


def _stage(blocks: list[Block], usable: tuple[str, ...], skipped: dict[str, str], timed: bool) -> Stage:
    # Main blocks first: they take longest to lower.
    own = sorted(blocks, key=lambda block: not block.main)
    main = [block for block in own if block.main and len(block.uses) == 1] or own[:1]
    definition = xxhash.xxh3_128_hexdigest("".join(block.name + block.definition() for block in own).encode())
    timed_block = main[len(main) // 2].name if timed else ""
    return Stage(tuple(block.name for block in own), timed_block, usable, skipped, definition)
