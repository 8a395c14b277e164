"""Writes a package's manifest and records, from the files that the build's steps have left in its folder."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec
import yaml

from compile.plan import Plan
from compile.publish import CONFIG, KERNELS, WEIGHTS
from compile.tracing.buckets import MIN_PREFIX
from compile.verify.verdict import Verdict
from runtime.package.folder import MANIFEST, VERIFICATION, describe, write_manifest
from runtime.package.manifest import FORMAT, File, Kernel, Limits, Manifest


class Assembler:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._files: dict[str, File] = {}
        resolved = msgspec.structs.replace(plan.settings, device=plan.device, dtype=plan.dtype)
        fields = json.loads(msgspec.json.encode(resolved))
        (plan.package / CONFIG).write_text(yaml.safe_dump(fields, sort_keys=False, allow_unicode=True), "utf-8")

    def write(
        self, kernels: Mapping[str, Kernel], bindings: Mapping[str, dict[str, str]], prefix: int = MIN_PREFIX
    ) -> Manifest:
        """Makes the folder a package of these kernels. With none, it serves to build prompts."""
        plan, folder, shapes = self._plan, self._plan.package, self._plan.settings.shapes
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
            bindings={kernel.backend: bindings[kernel.backend] for kernel in kernels.values()},
            kernels=dict(kernels),
            programs=plan.programs,
            weights=tuple(name for name in names if name.startswith(WEIGHTS)),
            files=self._files,
            packed=tuple(sorted({scheme.title for scheme in plan.schemes})),
            activations=plan.activations,
            cache=plan.cache,
        )
        write_manifest(folder, manifest)
        return manifest

    def finish(
        self,
        kernels: Mapping[str, Kernel],
        bindings: Mapping[str, dict[str, str]],
        verdict: Verdict,
        notes: Mapping[str, Any],
    ) -> Manifest:
        """Adds the verification's record, and drops the kernels of backends that were not chosen."""
        folder = self._plan.package
        record = {"model": self._plan.model.title, "command": self._plan.settings.command, "verdict": verdict, **notes}
        (folder / VERIFICATION).write_bytes(msgspec.json.format(msgspec.json.encode(record)))
        for path in set((folder / KERNELS).iterdir()) - {folder / kernel.file for kernel in kernels.values()}:
            path.unlink()
        return self.write(kernels, bindings, verdict.shortest_prefix)
