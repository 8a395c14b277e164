"""Keeps a key frame for each fixed camera, and decides which of a later frame's tokens to compute.

The device holds a key frame's keys and values, for every layer of both towers. Each token that a later frame
computes takes its place among them. docs/key-frames.md describes the method and its cost.
"""

import logging
from collections.abc import Sequence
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
# Frames may compute this share of their tokens on average, which an Orin Nano can about afford twice a second at 720p.
# What they compute beyond it is a debt, in whole frames. Changed tokens always run, as do those beside a thing that
# has left its rest. The others dwindle in proportion as the debt nears its limit, at which arrivals take no key.
BUDGET, MAX_DEBT = 0.42, 5
# A stale token's weight is 1, and so much more if it is beside a thing, and as much again if that thing is at rest.
BESIDE_WEIGHT = 2
# A patch shows a thing while it has this prominence, of which it loses this share with each frame.
PROMINENT, FADE = 0.75, 0.01
# A thing that was always there has no prominence. It has left where a patch at rest loses this much contrast.
VANISHED = 2
# A scene that has been at rest for this long takes a key, so that its answers are exact.
REST_SECONDS = 2.0
# A camera keeps its slot until it has been silent this long. Evicting sooner would defeat cameras that take turns.
IDLE_SECONDS = 60.0
# After a gap this long in a camera's own time, as between two plays of a recording, its scene starts afresh.
FORGET_SECONDS = 3600.0
_MAX_ANSWERS = 4096

Result = tuple[Launch, slice | None]
"""Where a query's log-probabilities lie among those that its pass picks. None if it wants them all."""


@dataclass
class Scene:
    """What is known of a camera's view, which outlasts its keys."""

    latest: np.ndarray
    """The thumbnail of its last frame."""
    moved: np.ndarray
    """Which patches had changed in that frame."""
    prominence: np.ndarray
    """The `changes.contrast_gain` of each patch, added up. What passes through leaves none."""
    debt: float = 1 - BUDGET
    """It starts with its first key's."""

    @classmethod
    def first(cls, thumbnail: np.ndarray) -> "Scene":
        return cls(thumbnail, np.ones(thumbnail.shape[:2], bool), np.zeros(thumbnail.shape[:2], np.float32))

    @property
    def shown(self) -> np.ndarray:
        """Which patches show a thing."""
        return self.prominence > PROMINENT

    def advance(self, thumbnail: np.ndarray, moved: np.ndarray, last: Tile) -> tuple[bool, np.ndarray]:
        """Takes in a frame. Returns whether a thing has appeared, and the patches that one has left from rest.

        Only the `last` tile is searched for what appears, as it holds the whole picture.
        """
        gain, own = changes.contrast_gain(thumbnail, self.latest, moved | self.moved), slice(-len(last), None)
        stirred, shown, faded = moved & ~self.moved, self.shown, self.prominence * (1 - FADE)
        # A new view or a change of light brings no things, and those that keep their contrast stay.
        self.prominence = faded + gain if moved.any(1).mean() <= MAX_CHANGED else faded * (np.abs(gain) < 1)
        risen = moved & (gain > 1)
        appeared = changes.sudden(last, (risen & (self.prominence > 1))[own], moved[own], self.moved[own])
        appeared = appeared or changes.new_colour(thumbnail[own], self.latest[own], (risen & stirred)[own])
        self.latest, self.moved = thumbnail, moved
        return appeared, stirred & (shown & ~self.shown | (gain < -VANISHED))


@dataclass
class Key:
    camera: Camera
    slot: int
    layout: tuple[object, ...]
    """The tiles' shapes, and the prompt up to its last image token."""
    thumbnail: np.ndarray
    """Each token as it was when it was last computed."""
    staleness: np.ndarray
    """The `changes.influence` on each token since then."""
    scene: Scene
    updated: float | None = None
    """The time of the last frame that replaced some of its tokens. Until one does, it is exact."""
    used: float = field(default_factory=monotonic)
    overflowed: bool = False
    """Whether a frame has stored an overflow in it, which the frames launched behind that one have read."""
    answers: dict[tuple[object, ...], Result] = field(default_factory=dict)

    def update(self, thumbnail: np.ndarray, computed: np.ndarray, time: float) -> None:
        self.thumbnail[computed], self.staleness[computed] = thumbnail[computed], 0
        self.updated, self.answers = time, {}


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

    def reused(self, stored: bool) -> np.ndarray:
        """Which of `text_rows` a pass reads. What a frame computes has been `stored` after its first pass."""
        held = self.text_rows > 0
        return held if stored else held & ~(self.new | self.computed[self.features] & (self.features >= 0))

    def recall(self, query: Query) -> Result | None:
        return self.key.answers.get(self._wording(query))

    def remember(self, query: Query, result: Result) -> None:
        if len(self.key.answers) < _MAX_ANSWERS:
            self.key.answers[self._wording(query)] = result

    def _wording(self, query: Query) -> tuple[object, ...]:
        return query.prompt.ids[len(self.features) :].tobytes(), *query.extra, None, *(query.wanted or ())


def splice(rows: np.ndarray, computed: np.ndarray) -> dict[str, np.ndarray]:
    """A keyed program's `sources` and `targets`, from each token's stored row and the indices of those to compute."""
    sources = -rows
    sources[computed] = np.arange(len(computed))
    return {"sources": sources, "targets": rows[computed]}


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
        if key and key.layout == layout and abs(camera.time - key.camera.time) < FORGET_SECONDS:
            scene = key.scene
            if camera.recompute is not None:
                computed = np.isin(np.arange(len(visual)), camera.recompute)
            else:
                computed = self._choose(job.tiles, key, thumbnail, camera.time)
        if (new := bool(computed.all())) or not key:
            key = self._keys[camera.name] = Key(camera, slot, layout, thumbnail.copy(), np.zeros(len(visual)), scene)
        elif computed.any():
            key.update(thumbnail, computed, camera.time)
        key.used = monotonic()

        # The text ahead of the picture follows it in the slot, as far as there is room. Text between tiles is computed.
        stored = np.concatenate([visual, np.arange(visual[0])])[: self._text_rows]
        text_rows = np.zeros(len(head), np.int32)
        text_rows[stored] = 1 + slot * self._text_rows + np.arange(len(stored))
        vision_rows = 1 + slot * self._vision_rows + np.arange(len(visual), dtype=np.int32)
        return Reuse(key, new, computed, vision_rows, text_rows, head.features)

    def drop(self, name: str) -> None:
        """Forgets a key frame that may be incomplete."""
        self._keys.pop(name, None)

    def drop_overflowed(self, key: Key) -> None:
        """Forgets this key frame, and not one that has replaced it since."""
        key.overflowed = True
        if self._keys.get(key.camera.name) is key:
            self.drop(key.camera.name)

    def _choose(self, tiles: Sequence[Tile], key: Key, thumbnail: np.ndarray, time: float) -> np.ndarray:
        """Which image tokens to compute. All of them, where it is time for a new key."""
        scene, expired = key.scene, abs(time - key.camera.time) >= MAX_AGE_SECONDS
        still = abs(time - (key.camera.time if key.updated is None else key.updated)) >= REST_SECONDS
        rested = still and key.updated is not None
        if np.array_equal(thumbnail, scene.latest):  # The same frame, with another question, shows nothing new.
            scene.moved = scene.moved & (not still)
            return np.full(len(thumbnail), expired or rested)
        scores = changes.difference(thumbnail, key.thumbnail)
        moved = scores > 1
        turned = (moved.any(1) != scene.moved.any(1)) & (key.updated is not None)  # A new key has nothing stale.
        appeared, left = scene.advance(thumbnail, moved, tiles[-1])
        shown = scene.shown
        computed, start = np.zeros(len(scores), bool), 0
        for tile in tiles:
            own = slice(start, start := start + len(tile))
            if (changed := changes.changed_tokens(tile, scores[own])).any():
                key.staleness[own] += changes.influence(tile, changed)
                # The answers about a thing hang on its own tokens and their neighbours, which can swing with any change
                # elsewhere. Once it has gone, its neighbours would still show it.
                things = shown[own].any(1)
                near, resting, traces = (changes.beside(tile, x[own]) for x in (shown, shown & ~moved, left))
                needed = changed | traces
                # Change that stays in place refreshes nothing. Each token that starts or stops changing brings one.
                extra = ((things | resting) & ~needed).sum() + turned[own].sum()
                wanted = needed.sum() + round(extra * max(1 - scene.debt / MAX_DEBT, 0))
                stale = (key.staleness[own] + scores[own].max(1)) * (1 + BESIDE_WEIGHT * np.sum([near, resting], 0))
                order = np.lexsort((stale, things, traces, changed))
                computed[own][order[-self._vision.fitting("keyed_vision", min(wanted, len(tile))).size :]] = True
        computed |= (
            expired
            or (scene.debt < MAX_DEBT and (appeared or (rested and not computed.any())))
            or computed.mean() > MAX_CHANGED
            or changes.drift(thumbnail[~computed], key.thumbnail[~computed]) > MAX_DRIFT
        )
        scene.debt = float(np.clip(scene.debt + computed.mean() - BUDGET, 0, MAX_DEBT + 1))
        return computed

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
