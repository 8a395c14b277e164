"""Reads and writes weights as safetensors shards, one tensor at a time."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from compile.checkpoints.description import read_json
from runtime.errors import StillframeError
from runtime.package.manifest import Spec
from runtime.package.safetensors import read_header

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 512 << 20


class Tensors:
    """A checkpoint's weights. Every shard is checked when this is made, and none is read until it is asked for."""

    def __init__(self, folder: Path, shards: Sequence[str] = ()) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        self._specs: dict[str, Spec] = {}
        names = shards or sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))
        if not names and len(only := sorted(folder.glob("gptq_model*.safetensors"))) == 1:  # AutoGPTQ's name for it.
            names = [only[0].name]
        if (folder / "model.safetensors").exists():  # As in transformers: an index beside it is an earlier save's.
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
                    self._files[tensor.name], self._specs[tensor.name] = path, tensor.spec
            except ValueError as error:
                raise StillframeError(
                    f"The shard {path} is damaged: {error}. Download it again (in a git clone, run git lfs pull)."
                ) from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def write_index(self, folder: Path) -> None:
        """Makes these the weights of another folder too. Not by links, which some disks lack."""
        files = {name: str(path.absolute()) for name, path in self._files.items()}
        (folder / INDEX).write_text(json.dumps({"weight_map": files}))

    def spec(self, name: str) -> Spec:
        if name not in self._specs:
            raise StillframeError(
                f"The checkpoint in {self._folder} has no tensor {name}, which its config.json calls for. "
                "Download it again, or save the whole model with save_pretrained."
            )
        return self._specs[name]

    def raw(self, name: str) -> Tensor:
        self.spec(name)
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def read(self, name: str) -> Tensor:
        """One that holds plain numbers."""
        if name not in self and f"{name.removesuffix('weight')}qweight" in self:
            kind = "qweight"
        elif (kind := self.spec(name).dtype) in ("float16", "bfloat16", "float32"):
            return self.raw(name)
        raise StillframeError(
            f"{name} is quantized, as {kind}. That is supported for a text model's layers and head alone, and where "
            "config.json has a quantization_config. Set model.source to the 16-bit original."
        )


def write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> dict[str, str]:
    """Holds one shard in memory at a time. Returns each tensor's file."""
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        name = f"{len(set(files.values())):03}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # The library makes it private, whatever the umask.
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        shard[name] = tensor.contiguous()
    flush()
    return files
