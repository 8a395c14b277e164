"""How many replicas there are, and what each reserves."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from runtime.errors import StillframeError
from runtime.package.manifest import Manifest

MAX_REPLICAS = 1024
_RAY_RESOLUTION = 10_000


@dataclass(frozen=True)
class ReplicaResources:
    """Ray gives each replica as many threads as it reserves cores, and one at least."""

    replicas: int
    gpus: int = 0
    cores: float = 0


def check_count(replicas: int | None) -> None:
    if replicas is not None and not 1 <= replicas <= MAX_REPLICAS:
        raise StillframeError(f"--replicas must be from 1 to {MAX_REPLICAS}, not {replicas}.")


def replica_device(manifest: Manifest) -> str:
    if manifest.ranks > 1:
        raise StillframeError("Each replica is one process. Rebuild without tensor_parallel, or use runtime.serve.")
    if manifest.ordinal or (manifest.vision and manifest.vision.placement.ordinal):
        raise StillframeError("Each replica sees one GPU, and this package names another. Rebuild with device=cuda.")
    return "cuda" if "cuda" in manifest.devices else "cpu"


def place(device: str, replicas: int | None, nodes: Sequence[Mapping[str, float]]) -> ReplicaResources:
    """Fits the replicas into what is free on `nodes`. Ray itself would wait for ever for what is not there."""
    if device != "cpu":
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        if not gpus:
            raise StillframeError(
                "This package runs on a GPU, and Ray has none free. Check nvidia-smi, CUDA_VISIBLE_DEVICES and "
                "`ray status`, or rebuild with device=cpu."
            )
        if replicas and replicas > gpus:
            raise StillframeError(
                f"{replicas} replicas need a GPU each, and Ray has {gpus} free. Lower --replicas, or add nodes."
            )
        return ReplicaResources(replicas or gpus, gpus=1)

    free = [node["CPU"] for node in nodes if node.get("CPU")]
    if not free:
        raise StillframeError("Ray has no core free. `ray status` shows what holds them. Stop that, or add nodes.")
    replicas = replicas or len(free)
    # A replica cannot span nodes, so the largest equal share divides one node's cores evenly.
    share = sorted((cores / parts for cores in free for parts in range(1, replicas + 1)), reverse=True)[replicas - 1]
    return ReplicaResources(replicas, cores=math.floor(share) or math.floor(share * _RAY_RESOLUTION) / _RAY_RESOLUTION)
