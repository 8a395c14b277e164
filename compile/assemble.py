"""Writes a package's manifest and records, from the files that the build's steps have left in its folder."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
import yaml

from compile.plan import Choice, Plan
from compile.publish import BLUEPRINT, CONFIG, KERNELS, WEIGHTS
from compile.tracing.buckets import MIN_PREFIX
from compile.verify.verdict import Verdict
from runtime.package.folder import MANIFEST, VERIFICATION, Package, describe, write_manifest
from runtime.package.manifest import FORMAT, Apart, File, Kernel, Limits, Manifest


class Assembler:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._files: dict[str, File] = {}
        resolved = msgspec.structs.replace(plan.settings, device=plan.sites["language"].name, dtype=plan.dtype)
        fields = json.loads(msgspec.json.encode(resolved))
        (plan.package / CONFIG).write_text(yaml.safe_dump(fields, sort_keys=False, allow_unicode=True), "utf-8")
        (plan.package / BLUEPRINT).write_bytes(msgspec.json.encode(plan.blueprint))

    def write(self, choices: Mapping[str, Choice], prefix: int = MIN_PREFIX) -> Manifest:
        """Makes the folder a package of these kernels. With none, it serves to build prompts."""
        plan, folder, shapes = self._plan, self._plan.package, self._plan.settings.shapes
        kernels = {block: Kernel(one.backend, file) for one in choices.values() for block, file in one.files.items()}
        together = dict(choices)
        vision = together.pop("vision", None) if plan.sites["vision"] != plan.sites["language"] else None
        used = {kernel.file for kernel in kernels.values()}
        names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
        names = [name for name in names if name != MANIFEST and (name in used or not name.startswith(KERNELS))]
        # The weights never change, and are read only once.
        known = {name: file for name, file in self._files.items() if name.startswith(WEIGHTS)}
        self._files = {name: known.get(name) or describe(folder / name) for name in names}
        manifest = Manifest(
            format=FORMAT,
            workload=plan.settings.workload,
            device=plan.device,
            dtype=plan.dtype,
            command=plan.settings.command,
            model=plan.model,
            limits=Limits(shapes.text_tokens or shapes.context, prefix, shapes.context, shapes.batch),
            bindings={choice.backend: choice.binding for choice in together.values()},
            kernels=kernels,
            programs=plan.programs,
            weights=tuple(name for name in names if name.startswith(WEIGHTS)),
            files=self._files,
            packed=tuple(sorted({scheme.title for scheme in plan.schemes})),
            activations=plan.activations,
            cache=plan.cache,
            ordinal=plan.sites["language"].ordinal,
            vision=Apart(plan.sites["vision"], {vision.backend: vision.binding}) if vision else None,
        )
        write_manifest(folder, manifest)
        return manifest

    def finish(self, choices: Mapping[str, Choice], verdict: Verdict) -> Manifest:
        """Adds the verification's record, and drops the kernels of backends that were not chosen."""
        plan, folder = self._plan, self._plan.package
        record = {
            "model": plan.model.title,
            "command": plan.settings.command,
            "verdict": verdict,
            "hardware": plan.hardware,
            "reasons": {stage: choice.reasons for stage, choice in choices.items()},
            "remarks": {block: text for choice in choices.values() for block, text in choice.remarks.items()},
        }
        (folder / VERIFICATION).write_bytes(msgspec.json.format(msgspec.json.encode(record)))
        chosen = {folder / file for choice in choices.values() for file in choice.files.values()}
        for path in set((folder / KERNELS).iterdir()) - chosen:
            path.unlink()
        return self.write(choices, verdict.shortest_prefix)


def read_built_settings(package: Package) -> dict[str, Any]:
    """The settings that built the package."""
    return dict(yaml.safe_load(package.path(CONFIG).read_text("utf-8")))
