"""What the compiler needs from a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from compile.models.layers import Table
from compile.models.text import TextModel
from compile.models.vision import PatchEmbedding
from compile.settings import Shapes
from runtime.inputs.layouts.tiles import Picture
from runtime.inputs.prompts import Prompt
from runtime.package.manifest import Layout

Read = Callable[[str], Tensor]


class StandIn(NamedTuple):
    """What a checkpoint of random weights needs beside its geometry."""

    files: Mapping[str, Mapping[str, Any]] = {}
    """The processors' configs."""
    parts: Mapping[str, str] = {}
    """What the chat template writes for an `image`, and for a `video`."""
    tokens: Mapping[str, str] = {}
    """The control tokens that the config gives an id, as `image` for `image_token_id`."""
    markup: Sequence[str] = ()
    """The other control tokens."""


class Family(nn.Module, ABC):
    TEXT_ROOT: ClassVar[str]
    """Where the checkpoint keeps the text model."""
    AUTO_CLASS: ClassVar[str]
    """What loads it in transformers."""
    STAND_IN: ClassVar[StandIn]

    text: TextModel
    feature_sets = 0
    """How many tensors of features a picture has."""

    @abstractmethod
    def __init__(self, config: dict[str, Any], processor: dict[str, Any]) -> None:
        """From the checkpoint's config, with transformers' defaults filled in, and its image processor's.

        The video processor's is under `video`, if the package is to read clips.
        """
        super().__init__()

    @abstractmethod
    def layout(self, names: Mapping[int, str], shapes: Shapes) -> Layout:
        """How the runtime cuts pictures. `names` are the control tokens'."""

    def mend_reference(self, model: Any) -> None:
        """Corrects transformers' model where a supported release is known to compute it wrongly."""

    def weight(self, name: str, read: Read) -> Tensor:
        """The checkpoint's values for one parameter."""
        owner = self.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, Table):
            return owner.constant
        if isinstance(self, VisionFamily) and not name.startswith("text."):
            return self.vision_weight(name, read)
        return self.text.weight(name.removeprefix("text."), self.TEXT_ROOT, read)


class VisionFamily(Family):
    AUTO_CLASS = "AutoModelForImageTextToText"

    patch_embed: PatchEmbedding
    merge: int
    """The patches along a token's side."""

    def grid(self, places: Tensor, corner: Tensor) -> Sequence[Tensor]:
        """The tables that depend only on a tile's shape, from its patches' rows and columns and the last of those."""
        return ()

    @abstractmethod
    def see(self, pixels: Tensor, patches: Tensor | None, tables: Sequence[Tensor]) -> Sequence[Tensor]:
        """A tile's features, each [N, H]. `patches` counts the real ones where the rest are padding."""

    @abstractmethod
    def vision_weight(self, name: str, read: Read) -> Tensor:
        """The checkpoint's values for one parameter outside the text model."""

    @abstractmethod
    def reference_inputs(self, prompt: Prompt, picture: Picture) -> dict[str, Tensor]:
        """The tiles as transformers' model takes it."""
