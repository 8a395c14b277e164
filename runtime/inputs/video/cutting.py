"""Cuts a request's clips into pairs of frames, each after its time. Importing it imports PyAV."""

from collections.abc import Sequence
from functools import partial

from runtime.inputs.layouts.qwen3_vl import Qwen3VLLayout
from runtime.inputs.layouts.tiles import Picture, Tile
from runtime.inputs.messages import Media
from runtime.inputs.pictures import Reserve
from runtime.inputs.tokenizer import Tokenizer
from runtime.inputs.video.reading import Clip, ClipSource, read_frames, survey
from runtime.inputs.video.sampling import Sample, Sampler


class Clips:
    """Surveyed clips, with their frames chosen to fit `room` tokens if any choice can."""

    def __init__(
        self, media: Sequence[Media], layout: Qwen3VLLayout, frames: int | None, room: int, tokenizer: Tokenizer
    ) -> None:
        assert layout.video
        self._layout = layout
        self._sampler = sampler = Sampler(layout.video, layout.patch * layout.merge, frames)
        clips = [item.read(lambda source, reserve: sampler.check(survey(source, reserve))) for item in media]
        samples = sampler.fit(clips, room, lambda text: len(tokenizer.encode(text)))
        self._plans = dict(zip(media, zip(clips, samples, strict=True), strict=True))
        self.tokens = sum(sample.pairs * sampler.tokens(sample) for sample in samples)
        """Of all their tiles."""

    def cut(self, item: Media) -> Picture:
        return item.read(partial(self._cut, *self._plans[item]))

    def _cut(self, clip: Clip, sample: Sample, source: ClipSource, reserve: Reserve | None) -> Picture:
        frames = read_frames(source, reserve, clip, sample.frames, sample.size)
        timed = ((time, Tile.of(image, self._layout.patch, self._layout.merge)) for time, image in frames)
        tiles, markup = [], ""
        for start, first in timed:
            end, second = next(timed, (start, first))  # An odd last frame is paired with itself.
            tiles.append(first.before(second))
            markup += self._sampler.markup((start + end) / 2)
        return Picture(tuple(tiles), markup, spatial=True)
