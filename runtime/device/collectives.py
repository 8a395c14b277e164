"""The steps that join tensor-parallel ranks, on torch.distributed.

A CUDA graph captures NCCL's. gloo's run on the host, so a program that holds one is not captured.
"""

import datetime
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from runtime.device.backends import LoadedKernel
from runtime.package.manifest import ALL_GATHER, ALL_REDUCE, BROADCAST, Manifest, Program
from runtime.package.ranks import share_gpu

distributed: Any = torch.distributed  # Its classes have no types, and a torch that was built without it lacks them.

# One rank may wait this long for another to load. A rank's death is noticed at once, and not by this.
_TIMEOUT = datetime.timedelta(minutes=30)


@dataclass(frozen=True)
class _Step:
    run: Callable[..., Tensor]
    waits_for_device: bool

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        return [self.run(*inputs)]


class Collectives:
    """A process group of its own. torch's default group may be the caller's, and a process may hold several engines."""

    def __init__(self, rendezvous: str, rank: int, ranks: int, gpu: int | None) -> None:
        """Waits for all ranks to meet at this file, which may then be deleted. With no `gpu`, it uses gloo."""
        self._ranks, self._nccl = ranks, gpu is not None
        store = distributed.FileStore(rendezvous, ranks)
        store.set_timeout(_TIMEOUT)
        self._group = _gloo(store, rank, ranks) if gpu is None else _nccl(store, rank, ranks, gpu)
        self.all_reduce(torch.zeros(1, device="cpu" if gpu is None else f"cuda:{gpu}")).item()  # NCCL connects lazily.

    @classmethod
    def of(cls, manifest: Manifest, rank: int, rendezvous: str) -> "Collectives":
        """From that rank's own manifest. NCCL refuses ranks that share a GPU."""
        nccl = manifest.device == "cuda" and not share_gpu()
        return cls(rendezvous, rank, manifest.ranks, manifest.ordinal if nccl else None)

    def kernels(self, programs: Sequence[Program]) -> dict[str, LoadedKernel]:
        """The steps, by their names in these programs."""
        gathered = (p.values[call.outputs[0]] for p in programs for call in p.calls if call.kernel == ALL_GATHER)
        vocabulary = max((spec.shape[1] for spec in gathered), default=0)
        steps: dict[str, Callable[..., Tensor]] = {
            ALL_REDUCE: self.all_reduce,
            ALL_GATHER: lambda part: self.all_gather(part, vocabulary),
            BROADCAST: self.broadcast,
        }
        return {name: _Step(run, not self._nccl) for name, run in steps.items()}

    def all_reduce(self, part: Tensor, residual: Tensor | None = None) -> Tensor:
        self._group.allreduce([total := self._reachable(part)]).wait()
        total = total.to(part.device)
        return total if residual is None else total.add_(residual)

    def all_gather(self, part: Tensor, columns: int) -> Tensor:
        own, share = self._reachable(part), part.shape[1]
        parts = [torch.empty_like(own) for _ in range(self._ranks)]
        self._group.allgather([parts], [own]).wait()
        return torch.cat([x[:, : max(0, columns - n * share)] for n, x in enumerate(parts)], 1).to(part.device)

    def broadcast(self, x: Tensor) -> Tensor:
        self._group.broadcast([found := self._reachable(x)]).wait()
        return found.to(x.device)

    def close(self) -> None:
        """Any thread may call it. It ends the group's threads and sockets now, and leaves none to the collector.

        It also ends NCCL's kernels, which would wait for a dead rank for ever, and returns once no graph holds any.
        """
        if self._nccl:
            self._group.abort()
        self._group = None

    def _reachable(self, x: Tensor) -> Tensor:
        return x if self._nccl else x.cpu()


def _gloo(store: Any, rank: int, ranks: int) -> Any:
    # Private API, torch 2.8 to 2.14: the options. By default gloo would listen on the address of the host's name.
    gloo = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], _TIMEOUT
    return gloo(store, rank, ranks, options)


def _nccl(store: Any, rank: int, ranks: int, gpu: int) -> Any:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")  # It would keep reading the rendezvous file.
    torch.cuda.set_device(gpu)
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT  # Private API: torch 2.8 to 2.14.
    return distributed.ProcessGroupNCCL(store, rank, ranks, options)
