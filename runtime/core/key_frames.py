"""Keeps a key frame for each fixed camera, and decides which of a later frame's tokens to compute.

The device holds a key frame's keys and values, for every layer of both towers. They are written once and then only
read, so errors cannot add up. docs/key-frames.md describes the method and its cost.
"""

import logging
from dataclasses import dataclass, field
from time import monotonic

import numpy as np

from runtime.core import changes
from runtime.core.protocol import Camera, Job, Query, Tile
from runtime.device.executor import Executor, Launch
from runtime.package.manifest import KEY_FRAMES

_log = logging.getLogger(__name__)

# A frame becomes the key if this share of it has changed, the light has drifted this much, or the key is this old.
MAX_CHANGED, MAX_DRIFT, MAX_AGE_SECONDS = 0.7, 4.0, 60.0
# So does one in which a small thing appears. Each frame earns this share of such a key, and this many can be saved up,
# so that a blinking light cannot make every other frame one.
CREDIT_PER_FRAME, MAX_CREDIT = 1 / 4, 3
# And one by which things at rest have cost this many times what a key adds. A new key saves less than they seem to
# cost, as whatever moves in it differs from every later frame.
PATIENCE = 3
# Up to this many unchanged tokens of a tile may take it to a larger bucket.
MAX_EXTRA = 3
# A camera keeps its slot until it has been silent this long. Evicting sooner would defeat cameras that take turns.
IDLE_SECONDS = 60.0
_MAX_ANSWERS = 4096

Result = tuple[Launch, slice | None]
"""Where a query's log-probabilities lie among those that its pass picks. None if it wants them all."""


@dataclass
class Scene:
    """What is known of a camera's view, which outlasts its keys."""

    latest: np.ndarray
    """The thumbnail of its last frame."""
    moved: np.ndarray
    """Which patches of that differ from the frame before."""
    things: np.ndarray
    """The contrast that each patch of the key gained when it last changed from one key to the next."""
    credit: float = 0
    """How many keys the things that appear may now take."""

    @classmethod
    def first(cls, thumbnail: np.ndarray) -> "Scene":
        return cls(thumbnail, np.ones(thumbnail.shape[:2], bool), np.zeros(thumbnail.shape[:2], np.float32))

    def advance(self, thumbnail: np.ndarray, changed: np.ndarray, last: Tile) -> bool:
        """Whether this frame takes a key for a small thing that has appeared among the `changed` patches.

        It looks in the last tile alone, which holds the whole picture.
        """
        moved, own = changes.difference(thumbnail, self.latest) > 1, slice(-len(last), None)
        sudden = changed[own] & changes.small_and_sudden(last, moved[own], self.moved[own])
        appeared = (changes.contrast_gain(thumbnail[own], self.latest[own], sudden) > 1).any()
        self.latest, self.moved, self.credit = thumbnail, moved, min(self.credit + CREDIT_PER_FRAME, MAX_CREDIT)
        if taken := bool(appeared) and self.credit >= 1:
            self.credit -= 1
        return taken


@dataclass
class Key:
    camera: Camera
    slot: int
    layout: tuple[object, ...]
    """The tiles' shapes, and the prompt up to its last image token."""
    thumbnail: np.ndarray
    scene: Scene
    used: float = field(default_factory=monotonic)
    wasted: int = 0
    """The tokens computed so far that a newer key would have saved."""
    answers: dict[tuple[object, ...], Result] = field(default_factory=dict)


@dataclass(frozen=True)
class Reuse:
    """How one job meets its camera's key frame."""

    key: Key
    new: bool
    """Whether this frame becomes the key."""
    computed: np.ndarray
    """bool [image tokens]"""
    vision_rows: np.ndarray
    """The row that stores each image token in the vision tower."""
    text_rows: np.ndarray
    """The same in the text model, for each token up to the last image token. 0 for one that is always computed."""
    features: np.ndarray
    """Which image token each of those is, or −1."""

    @property
    def is_key(self) -> bool:
        """Whether the job's answers are the key frame's."""
        return self.new or not self.computed.any()

    def reused(self, stored: bool) -> np.ndarray:
        """Which of `text_rows` a pass reads. A new key frame has been `stored` after its first pass."""
        held = self.text_rows > 0
        return held & stored if self.new else held & ~(self.computed[self.features] & (self.features >= 0))

    def recall(self, query: Query) -> Result | None:
        return self.key.answers.get(self._wording(query)) if self.is_key else None

    def remember(self, query: Query, result: Result) -> None:
        if self.is_key and len(self.key.answers) < _MAX_ANSWERS:
            self.key.answers[self._wording(query)] = result

    def _wording(self, query: Query) -> tuple[object, ...]:
        return query.prompt.ids[len(self.features) :].tobytes(), *query.extra, None, *(query.wanted or ())


def splice(rows: np.ndarray, computed: np.ndarray, store: bool) -> dict[str, np.ndarray]:
    """A keyed program's `sources` and `targets`, from each token's stored row and the indices of those to compute."""
    sources = -rows
    sources[computed] = np.arange(len(computed))
    return {"sources": sources, "targets": rows[computed] * store}


class KeyFrames:
    def __init__(self, executor: Executor) -> None:
        self._vision, self._slots = executor.vision or executor, executor.manifest.limits.cameras
        self._vision_rows, self._text_rows = (
            (owner.largest(kind).values[f"{KEY_FRAMES}{stage}.0.keys"].shape[0] - 1) // self._slots
            for owner, kind, stage in ((self._vision, "keyed_vision", "vision"), (executor, "keyed_tree", "text"))
        )
        self._keys: dict[str, Key] = {}
        self._warned = False

    def plan(self, job: Job) -> Reuse | None:
        """None if the job names no camera, or its camera finds no room."""
        if job.camera is None or (slot := self._slot(job.camera)) is None:
            return None
        camera, prompt, thumbnail = job.camera, job.queries[0].prompt, changes.thumbnail(job.tiles)
        visual = np.flatnonzero(prompt.features >= 0)
        head = prompt[: visual[-1] + 1]
        layout = (*((tile.rows, tile.columns) for tile in job.tiles), head.ids.tobytes())
        key, computed, scene = self._keys.get(camera.name), np.ones(len(visual), bool), Scene.first(thumbnail)
        if key and key.layout == layout:
            scene, scores = key.scene, changes.difference(thumbnail, key.thumbnail)
            if camera.recompute is not None:
                computed = np.isin(np.arange(len(visual)), camera.recompute)
            else:
                expired = abs(camera.time - key.camera.time) >= MAX_AGE_SECONDS
                computed = self._choose(job, key, thumbnail, scores) | expired
            if computed.all():
                gain = changes.contrast_gain(thumbnail, key.thumbnail, scores > 1)
                scene.things = np.where(scores > 1, gain, scene.things)
        if (new := bool(computed.all())) or not key:
            key = self._keys[camera.name] = Key(camera, slot, layout, thumbnail, scene)
        key.used = monotonic()

        # The text ahead of the picture follows it in the slot, as far as there is room. Text between tiles is computed.
        stored = np.concatenate([visual, np.arange(visual[0])])[: self._text_rows]
        text_rows = np.zeros(len(head), np.int32)
        text_rows[stored] = 1 + slot * self._text_rows + np.arange(len(stored))
        vision_rows = 1 + slot * self._vision_rows + np.arange(len(visual), dtype=np.int32)
        return Reuse(key, new, computed, vision_rows, text_rows, head.features)

    def drop(self, name: str) -> None:
        """Forgets a key frame that may be incomplete, or hold an overflow."""
        self._keys.pop(name, None)

    def _choose(self, job: Job, key: Key, thumbnail: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Which image tokens to compute. All of them, where it is time for a new key."""
        scene, computed, start = key.scene, np.zeros(len(scores), bool), 0
        if scene.latest is key.thumbnail:  # What has moved on by the next frame was only passing.
            scene.things[scores > 1] = 0
        for tile in job.tiles:
            own = slice(start, start + len(tile))
            if (changed := changes.changed_tokens(tile, scores[own])).any():
                priorities = changes.priorities(tile, scores[own], changed, scene.things[own])
                wanted = min((priorities > 1).sum(), changed.sum() + MAX_EXTRA)
                room = self._vision.fitting("keyed_vision", int(wanted)).size
                computed[own][np.argsort(-priorities, kind="stable")[:room]] = True
            start = own.stop
        appeared = False
        if not np.array_equal(thumbnail, scene.latest):  # The same frame, with another question, shows nothing new.
            appeared = scene.advance(thumbnail, scores > 1, job.tiles[-1])
            # Ski rental: a new key is bought once doing without it has cost more than it would. Against the last frame,
            # only what moves would have been computed.
            key.wasted = max(0, key.wasted + int((scores > 1).any(1).sum() - scene.moved.any(1).sum()))
        renew = (
            appeared
            or computed.mean() > MAX_CHANGED
            or key.wasted >= PATIENCE * (~computed).sum()
            or changes.drift(thumbnail[~computed], key.thumbnail[~computed]) > MAX_DRIFT
        )
        return computed | renew

    def _slot(self, camera: Camera) -> int | None:
        if camera.name in self._keys:
            return self._keys[camera.name].slot
        if free := set(range(self._slots)) - {key.slot for key in self._keys.values()}:
            return min(free)
        for key in sorted(self._keys.values(), key=lambda key: key.used):
            if camera.priority > key.camera.priority or monotonic() - key.used >= IDLE_SECONDS:
                return self._keys.pop(key.camera.name).slot
        if not self._warned:
            self._warned = True
            _log.warning(
                "All %d key frames are in use, so further cameras and regions are computed whole. "
                "To give them room, rebuild with a larger shapes.cameras.",
                self._slots,
            )
        return None
