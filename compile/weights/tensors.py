"""Reads and writes weights as safetensors shards, one tensor at a time."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from compile.weights.source import read_json
from runtime.errors import StillframeError
from runtime.package.manifest import Spec
from runtime.package.safetensors import TensorEntry, read_header
from runtime.platform.memory import drop_page_cache, page_cache_crowds_gpu

INDEX = "model.safetensors.index.json"
HEAD = "lm_head.weight"
SHARD_BYTES = 512 << 20
FLOATS = ("float16", "bfloat16", "float32")
SLICE_VALUES = 8 << 20


class Tensors:
    """A checkpoint's weights. Every shard's header is checked at once, and a tensor is read only on demand."""

    def __init__(self, folder: Path, shards: Sequence[str] = ()) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self._entries: dict[str, TensorEntry] = {}
        names = shards or sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
        if not names and len(only := sorted(folder.glob("gptq_model*.safetensors"))) == 1:  # AutoGPTQ's name for it.
            names = [only[0].name]
        # As in transformers, an index beside this file is an earlier save's.
        if not shards and (folder / "model.safetensors").exists():
            names = ["model.safetensors"]
        if not names and any(folder.glob("*.gguf")):
            raise StillframeError(
                f"{folder} holds GGUF weights, which are not supported. Use a safetensors checkpoint."
            )
        if not names:
            raise StillframeError(
                f"{folder} has neither model.safetensors nor {INDEX}. Download them, or save the model as safetensors: "
                "pickled weights can run code, and are never loaded."
            )
        for path in (folder / name for name in names):
            if not path.is_file():
                raise StillframeError(f"The shard {path} is missing. Download the checkpoint again.")
            try:
                for tensor in read_header(path):
                    self._files[tensor.name], self._entries[tensor.name] = path, tensor
            except ValueError as error:
                raise StillframeError(
                    f"The shard {path} is damaged: {error}. Download it again (in a git clone, run git lfs pull)."
                ) from None

        # Qwen3-Embedding is saved as transformers' base model, whose names lack the prefix of one with an LM head.
        if self._files.keys() & {"embed_tokens.weight", "language_model.embed_tokens.weight"}:
            self._files = {f"model.{name}": path for name, path in self._files.items()}
            self._entries = {f"model.{name}": entry for name, entry in self._entries.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def has_own_head(self, embedding: str) -> bool:
        """Whether an LM head is stored, and is not a copy of this embedding."""
        if HEAD not in self:
            return any(name.startswith("lm_head.") and name != "lm_head.bias" for name in self)
        if self.spec(HEAD).dtype not in FLOATS or self.spec(HEAD).shape != self.spec(embedding).shape:
            return True
        return not all(map(torch.equal, self.read_slices(HEAD), self.read_slices(embedding)))

    def write_index(self, folder: Path) -> None:
        """Writes an index in another folder that points to these files. Some file systems have no links."""
        files = {name: str(path.absolute()) for name, path in self._files.items()}
        (folder / INDEX).write_text(json.dumps({"weight_map": files}))

    def spec(self, name: str) -> Spec:
        if name not in self._entries:
            raise StillframeError(
                f"The checkpoint in {self._folder} has no tensor {name}, which its config.json calls for. "
                "Download it again, or save the whole model with save_pretrained."
            )
        return self._entries[name].spec

    def raw(self, name: str, rows: slice | None = None) -> Tensor:
        """A tensor, or some of its rows. It maps the file, unless the page cache must be kept from growing."""
        self.spec(name)
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(self._entries[name].name)
        start = self._entries[name].start
        if rows:
            tensor, start = tensor[rows], start + tensor[: rows.start].nbytes
        if page_cache_crowds_gpu():
            del file  # It and the tensor both hold a mapping.
            tensor = tensor.clone()
            drop_page_cache(self._files[name], start, tensor.nbytes)
        return tensor

    def read_slices(self, name: str) -> Iterator[Tensor]:
        """Reads an unquantized matrix, a few rows at a time."""
        return (self.read(name, rows) for rows in row_slices(*self.spec(name).shape))

    def drop_page_cache(self) -> None:
        for path in set(self._files.values()):
            drop_page_cache(path)

    def read(self, name: str, rows: slice | None = None) -> Tensor:
        """Reads an unquantized tensor, and refuses any other."""
        stem = name.removesuffix("weight")
        if name not in self and (packed := [part for part in ("qweight", "weight_packed") if stem + part in self]):
            kind = packed[0]
        elif (kind := self.spec(name).dtype) in FLOATS:
            return self.raw(name, rows)
        raise StillframeError(
            f"{name} is quantized, as {kind}. That is supported for a text model's layers and head alone, and where "
            "config.json has a quantization_config. Set model.source to the 16-bit original."
        )


def row_slices(rows: int, columns: int) -> list[slice]:
    """Cuts a matrix into parts that are cheap to widen to FP32, where a 2B model's whole embedding takes 1.24 GB."""
    step = max(1, SLICE_VALUES // columns)
    return [slice(first, first + step) for first in range(0, rows, step)]


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, prefix: str = "") -> dict[str, str]:
    """Holds one shard in memory at a time. Returns each tensor's file."""
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        name = f"{prefix}{len(set(files.values())):03}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # The library makes it private, whatever the umask.
        if page_cache_crowds_gpu():
            drop_page_cache(folder / name)
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        shard[name] = tensor.contiguous()
    flush()
    return files


# A prime, so that no two rows of a matrix that repeats these values are alike.
_PERIOD = 1_000_003


def normal(shape: torch.Size, mean: float, deviation: float, generator: torch.Generator, dtype: torch.dtype) -> Tensor:
    """Random weights at the speed of a copy. Sampling every value would take minutes for a large model."""
    count, largest = shape.numel(), torch.finfo(dtype).max
    sampled = torch.empty(min(count, _PERIOD)).normal_(mean, deviation, generator=generator).clamp(-largest, largest)
    return torch.cat([sampled.to(dtype)] * -(-count // len(sampled)))[:count].view(shape)
