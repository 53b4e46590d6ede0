"""One H3 model call, for another runtime's sampler."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from halfbyte import _core
from halfbyte._calls import Array, Progress, Report, as_array

BlockWrapper = Callable[[int, Array, Callable[[], None]], None]  # (index, hidden, run)


class Velocity:
    """The model under one conditioning, from `H3Model.velocity`. It serves until the LoRAs change."""

    def __init__(self, native: _core.H3Call, lock: Any) -> None:
        self._native, self._lock = native, lock

    def __call__(
        self,
        video: Array,
        audio: Array,
        sigma: float,
        *,
        timesteps: Array | None = None,
        next_sigma: float | None = None,
        step: int = 0,
        stream: int | None = None,
        additions: Mapping[int, Array] | None = None,
        wrap_block: BlockWrapper | None = None,
        on_block: Progress | None = None,
        adaln: tuple[Array, Array] | None = None,
    ) -> tuple[Array, Array]:
        """clean - noise of both streams in float32, at any `sigma` of the video; the audio's follows from the shifts.

        `video` is [tokens, 4 * channels] and `audio` [tokens, channels], on the CPU or the model's GPU, where the
        results stay too. The work is ordered with the CUDA `stream`, or else with the default one. `timesteps` gives
        each packed token its own 1 - sigma. A PDD LoRA needs `next_sigma`, where the step ends, and Sol needs the
        `step`, from 0, to keep the first ones dense.

        `additions` are [packed tokens, hidden] to add to the output of the blocks that they name. `wrap_block(index,
        hidden, run)` stands in for each block: it may change `hidden` in place, as `run()` does by running the block,
        and must not keep it. `on_block(done, total)` follows each block. Either may raise to stop.

        `adaln` spares reading AdaLN's weights, for a caller that holds them. For the T distinct timesteps, ascending,
        it is the blocks' vectors [blocks * T * 3, 6 * hidden] and the final layer's [T, 2 * hidden].
        """
        by_row = None if timesteps is None else as_array(timesteps)
        tables = adaln or (None, None)
        with self._lock:
            return self._native(
                video,
                audio,
                sigma,
                by_row,
                next_sigma,
                step,
                stream,
                dict(additions or {}),
                wrap_block,
                on_block,
                *tables,
            )

    def prepare(self, sigmas: Sequence[float], timesteps: Sequence[float] = ()) -> None:
        """Computes AdaLN ahead for the video's coming `sigmas`, which spares those calls reading its weights.

        `timesteps` are any others that those calls will have, such as that of masked tokens.
        """
        with self._lock:
            self._native.prepare(sigmas, timesteps)

    @property
    def report(self) -> Report:
        """The "rows", "attention", "sparse" and "resident_blocks", "notes" on them, and the stages "guarded" so far."""
        with self._lock:
            return dict(self._native.report())
