"""The MiniMax-H3 denoiser."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypedDict, Unpack

from halfbyte import _core
from halfbyte._calls import Array, FilePath, Layer, Progress, Report, as_array, refuse_unknown
from halfbyte._comfy_folders import ComfyFolders
from halfbyte._core import Error
from halfbyte._velocity import Velocity

OnEstimate = Callable[[Report], object]
Loras = FilePath | list[FilePath] | Mapping[Any, float] | None


class ScheduleOptions(TypedDict, total=False):
    """None takes the default."""

    steps: int | None
    schedule: str | None
    shift_video: float | None
    shift_audio: float | None
    sigmas: Sequence[float] | None
    preset: str | None
    sparse: str | None
    sol_tau: float | None
    vsa_sparsity: float | None


class ClipOptions(ScheduleOptions, total=False):
    width: int | None
    height: int | None
    frames: int | None
    seed: int | None
    sampler: str | None
    step_cache: float | bool | None
    fast: bool | None
    audit: bool | None


class SampleOptions(ClipOptions, total=False):
    """See `H3Model.sample`."""

    text: FilePath | Array | None
    text_tags: Array | None
    text_tokens: int | None
    conditions: Sequence[tuple[str, FilePath | Mapping[str, Array]]] | None


class Block:
    """One block as a function of hidden rows, from `H3Model.block`."""

    def __init__(self, native: _core.H3Block, lock: Any) -> None:
        self._native, self._lock = native, lock

    def __call__(self, hidden: Array) -> Array:
        with self._lock:
            return self._native(hidden)

    @property
    def density(self) -> float:
        """The share of dense attention's pairs of blocks that the last call computed."""
        with self._lock:
            return self._native.density()


class H3Model:
    """An H3 denoiser, from `halfbyte.load`. Threads may share it; their calls take turns.

    Its blocks reach the device when a call first needs them, and stay there.
    """

    def __init__(self, path: Path, asked: _core.LoadOptions, comfy: ComfyFolders | None = None) -> None:
        self._native = _core.H3Model(str(path), asked)
        self._path, self._comfy = path, comfy
        # For `_follow`: what each LoRA was loaded from, and the last argument of each native setter.
        self._lora_sources: dict[str, dict[str, Any]] = {}
        self._choices: dict[str, str | None] = {}
        self._receipts: dict[str, Report] = {}
        self._lora_defaults: dict[str, Any] = {}  # for `_with_loras`
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        run = self.describe_run()
        return f"<halfbyte.H3Model {self.info['path']} on {run['device']}, {run['dtype']}, {run['precision']}>"

    @property
    def info(self) -> Report:
        """The sizes, and the QKV row order with its evidence."""
        return dict(self._native.describe())

    def describe_run(self) -> Report:
        """The device, dtype, precision, attention mode and kernels, as under "run" in a report."""
        with self._lock:
            return dict(self._native.describe_run())

    def sample(
        self,
        *,
        output: FilePath | None = None,
        progress: Progress | None = None,
        on_plan: Callable[[Report], object] | None = None,
        on_block: Progress | None = None,
        on_estimate: OnEstimate | None = None,
        **options: Unpack[SampleOptions],
    ) -> Report:
        """Returns what `halfbyte sample --json` prints, with the latents under "video" and "audio".

        The options are that command's flags. `text` is a file or an array [tokens, width]. Each of `conditions` is a
        kind ("first", "last", "image", "audio", "video", or a guide's frame, such as "48") with a file of latents, or
        with arrays under "video" and "audio". Before any work, `on_plan` gets the run's "settings", "notes" and
        "memory". `progress(done, total)` is called after each step, and `on_block`, with the same counts, after each
        block. `on_estimate` gets each step's estimate of the finished latents, as "video" and "audio", with "step" and
        "steps". Any of them may raise to stop.
        """
        with self._lock:
            job = self._job(options, output, on_plan)
            return _finish(self._native.sample(job, _once_a_step(progress, on_block), _watching(on_estimate)), output)

    def compare_fusion(
        self,
        name: str,
        *,
        warmup_steps: int = 1,
        output: FilePath | None = None,
        progress: Progress | None = None,
        on_plan: Callable[[Report], object] | None = None,
        on_block: Progress | None = None,
        **options: Unpack[SampleOptions],
    ) -> Report:
        """Samples with the fusion `name` off and on. "equal" in the result says whether the latents are bit-equal."""
        with self._lock:
            job = self._job(options, output, on_plan, name)
            result = self._native.compare_fusion(job, name, warmup_steps, _once_a_step(progress, on_block))
            return _finish(result, output)

    def plan(self, **options: Unpack[SampleOptions]) -> Report:
        """The memory that `sample` would use, without loading anything. Raises if it cannot fit."""
        with self._lock:
            return dict(self._native.plan(self._job(options, None)))

    def load_lora(
        self,
        path: FilePath | Mapping[str, Array],
        *,
        name: str | None = None,
        strength: float = 1.0,
        alpha: float | None = None,
        qkv_order: str | None = None,
        time_grid: FilePath | None = None,
    ) -> Report:
        """Stacks a LoRA on the active ones and returns its receipt. `name` defaults to the file's, without suffix.

        In place of a path it takes a name in the ComfyUI installation that the model is from. Or it takes the arrays
        that a file would hold, by key, and copies them; that needs a `name`.
        """
        grid = None if time_grid is None else os.fspath(time_grid)
        with self._lock:
            if isinstance(path, Mapping):
                if name is None:
                    raise Error("a LoRA from arrays needs a name")
                arrays = {key: as_array(values) for key, values in path.items()}
                receipt = self._native.bind_lora(name, arrays, strength, alpha, qkv_order, grid, self._grid_folders())
                self._receipts[name] = receipt
                return dict(receipt)
            file = self._find_lora(path)
            name = Path(file).stem if name is None else name
            whole = Path(file).expanduser().absolute()
            folders = [str(whole.parent), *self._grid_folders()]
            self._receipts[name] = self._native.load_lora(name, file, strength, alpha, qkv_order, grid, folders)
            self._lora_sources[name] = {"path": whole, "alpha": alpha, "qkv_order": qkv_order, "time_grid": grid}
            return dict(self._receipts[name])

    @property
    def loras(self) -> dict[str, float]:
        """The active LoRAs' strengths by name."""
        with self._lock:
            return dict(self._native.loras())

    def set_loras(self, strengths: Mapping[str, float]) -> None:
        """Makes exactly these of the loaded LoRAs active. With none, the results are the base model's, bit for bit."""
        with self._lock:
            self._native.set_loras(list(strengths.items()))

    def unload_lora(self, name: str) -> None:
        with self._lock:
            self._native.unload_lora(name)
            self._lora_sources.pop(name, None)
            self._receipts.pop(name, None)

    def set_fusion(self, name: str, on: bool) -> None:
        """Switches "modulate_fusion", "swiglu_fusion" or "lora_producer_fusion". None changes a bit of a result."""
        with self._lock:
            self._native.set_fusion(name, on)

    def set_attention(self, mode: str) -> None:
        """Chooses "exact", "int8", "int8-fp8" or the "fastest" that this device has for the blocks' attention."""
        with self._lock:
            self._native.set_attention(mode)
            self._choices["set_attention"] = mode

    def set_max_memory(self, size: int | str | None) -> None:
        """Limits later runs to bytes or a size such as "8G"; None allows all that the device has."""
        with self._lock:
            self._native.set_max_memory(limit := None if size is None else str(size))
            self._choices["set_max_memory"] = limit

    def memory(self, rows: int = 0, text_rows: int = 0) -> Report:
        """Bytes of the device, for a caller that manages its memory.

        The blocks and LoRAs take "weight_bytes", or "least_weight_bytes" if all that can be is streamed. They now take
        "placed_weight_bytes" with "resident_blocks", and "held_bytes" counts the workspace too. "work_bytes" bounds the
        workspace of a `velocity` of `rows` packed tokens.
        """
        with self._lock:
            return dict(self._native.memory(rows, text_rows))

    def place(self, max_weight_bytes: int | None = None) -> None:
        """Frees the workspace, and loads or evicts blocks so that the weights take at most this, or else their least.

        The other blocks stream. Every `velocity` keeps to the limit; `sample` plans by `set_max_memory` alone.
        """
        with self._lock:
            self._native.place(max_weight_bytes, None)

    def release(self, *, keep_weights: bool = False) -> None:
        """Gives the workspace and the weights back to the device. The next call loads them again, with its LoRAs."""
        with self._lock:
            self._native.release(keep_weights)

    def block(
        self, index: int, *, position_ids: Array, timesteps: Array, segments: Array, sol_tau: float | None = None
    ) -> Block:
        """Block `index` as a function of hidden rows [rows, hidden], f32 or bf16, on the CPU or the model's GPU.

        `position_ids` is [rows, 3] of (time, y, x). `timesteps` are the distinct 1 - sigma. `segments` are runs of
        (start, stop, 3 * index in `timesteps` + tag), where the tags are 0 for video, 1 for text and 2 for audio.
        With `sol_tau`, attention is Sol's, and the last segment is the target video.

        The result has the input's dtype and device: a NumPy array for f32 on the CPU, and otherwise an object for
        `from_dlpack`. On a GPU the call is ordered with the default stream and may return before its work has ended,
        as a PyTorch operation does. Work on other streams must be synchronised with it.
        """
        with self._lock:
            native = _core.H3Block(
                self._native, index, as_array(position_ids), as_array(timesteps), as_array(segments), sol_tau
            )
        return Block(native, self._lock)

    def velocity(
        self,
        *,
        text: Array,
        position_ids: Array,
        segments: Sequence[tuple[int, int, str]],
        latent_shape: tuple[int, int, int],
        text_tags: Array | None = None,
        conditions: Sequence[Array] | None = (),
        stream: int | None = None,
        sol_dense_blocks: int | None = None,
        **options: Unpack[ScheduleOptions],
    ) -> Velocity:
        """The whole model as a function, for a caller that packs the tokens and runs the sampler itself.

        `segments` are runs of (start, stop, kind): "text", any of "video_condition" and "audio_condition", "audio" and
        "video". `conditions` has the rows of each condition's run, with their noise. With None, each call's
        `video` and `audio` start with those rows, as in diffusers, and so do its results. `latent_shape` is the video's
        (frames, height, width). The arrays are copied, after the work on the CUDA `stream` has ended. The options are
        `sample`'s, and decide the shifts and the attention. Sol leaves the first `sol_dense_blocks` dense, or 2.
        """
        refuse_unknown(options, ScheduleOptions)
        given: Any = {"text": text, "text_tags": text_tags, **options}
        request = _request(given)
        if sol_dense_blocks is not None:
            request.set_sol_dense_blocks(sol_dense_blocks)
        rows = None if conditions is None else [as_array(condition) for condition in conditions]
        with self._lock:
            native = _core.H3Call(self._native, request, as_array(position_ids), segments, latent_shape, rows, stream)
        return Velocity(native, self._lock)

    def layer_names(self) -> list[str]:
        """The names that `layer` takes."""
        return self._native.layers()

    def layer(self, name: str) -> Layer:
        """One linear layer, such as "blocks.0.mlp.fc1". Each call takes the LoRAs that are active then."""
        if name not in self.layer_names():
            raise Error(f"{self.info['path']} has no linear layer named {name!r}")
        return Layer(
            lambda x: self._native.linear(name, as_array(x)), lambda: self.tensor(f"{name}.weight"), self._lock
        )

    def tensor(self, name: str) -> Array:
        """A tensor by its original name, dequantised and without LoRAs, as float32 NumPy.

        Whatever the checkpoint's layout, QKV rows are [q; k; v] and those of fc1 are [gate; value].
        """
        with self._lock:
            return self._native.tensor(name)

    def _folders(self) -> ComfyFolders:
        self._comfy = self._comfy or ComfyFolders.around(self._path)
        return self._comfy

    def _find_lora(self, name: FilePath) -> str:
        return self._folders().find_lora(name)

    def _grid_folders(self) -> list[str]:
        """Where a time grid or a full model may lie. The node that first needed a grid ships one."""
        comfy = self._folders()
        nodes = [comfy.models.parent / "custom_nodes"] if comfy.models else []
        return list(map(str, [self._path.absolute().parent, *comfy.of("denoiser", "lora"), *nodes]))

    def _unused_lora_name(self, path: FilePath) -> str:
        name = Path(self._find_lora(path)).stem
        while name in self._receipts:
            name += "+"
        return name

    @contextmanager
    def _with_loras(self, strengths: Mapping[Any, float]) -> Iterator[None]:
        with ExitStack() as stack:
            for file, strength in strengths.items():
                self.load_lora(
                    file, name=(name := self._unused_lora_name(file)), strength=strength, **self._lora_defaults
                )
                stack.callback(self.unload_lora, name)
            yield

    def _follow(self, leader: "H3Model") -> None:
        """Takes on the other's active LoRAs, attention mode and memory limit."""
        if unfiled := leader.loras.keys() - leader._lora_sources.keys():
            raise Error(f"the LoRA {min(unfiled)} came from arrays; the denoiser for references needs it as a file")
        for name, source in list(self._lora_sources.items()):
            if source is not leader._lora_sources.get(name):
                self.unload_lora(name)
        for name in leader.loras:
            if name not in self._lora_sources:
                self.load_lora(name=name, **leader._lora_sources[name])
                self._lora_sources[name] = leader._lora_sources[name]
        if list(self.loras.items()) != list(leader.loras.items()):
            self.set_loras(leader.loras)
        self._lora_defaults = leader._lora_defaults
        for setter, value in leader._choices.items():
            getattr(self._native, setter)(value)

    def _job(
        self,
        options: SampleOptions,
        output: FilePath | None,
        on_plan: Callable[[Report], object] | None = None,
        fusion: str | None = None,
    ) -> _core.SampleJob:
        if output is not None:
            given = [options.get("text"), *(latents for _, latents in options.get("conditions") or ())]
            _core.require_writable(os.fspath(output), self._native.files() + paths_among(given))
        job = self._native.make_job(_request(options))
        if on_plan:
            on_plan({"settings": job.settings, "notes": job.notes, "memory": self._native.plan(job, fusion)})
        return job


def paths_among(values: Iterable[object]) -> list[str]:
    return [os.fspath(value) for value in values if isinstance(value, str | os.PathLike)]


def lora_strengths(lora: Loras) -> dict[Any, float]:
    if isinstance(lora, list | tuple):
        return dict.fromkeys(lora, 1.0)
    return {} if lora is None else dict(lora) if isinstance(lora, Mapping) else {lora: 1.0}


def _request(options: SampleOptions) -> _core.SampleRequest:
    refuse_unknown(options, SampleOptions)
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if "text" in given and "text_tokens" in given:
        raise Error("give either the text or a number of random text tokens, not both")
    request = _core.SampleRequest()
    for kind, latents in given.pop("conditions", ()):
        if isinstance(latents, Mapping):
            request.add_condition(kind, latents.get("video"), latents.get("audio"))
        else:
            request.read_condition(kind, os.fspath(latents))
    if isinstance(given.get("text"), str | os.PathLike):
        request.read_text(os.fspath(given.pop("text")))
    if not 0 <= given.get("seed", 0) < 2**63:
        raise Error(f"the seed must be from 0 to 2^63 - 1, not {given['seed']}")
    if (cache := given.pop("step_cache", False)) is not False:
        request.step_cache = _core.USUAL_STEP_CACHE if cache is True else cache
    for name in given.keys() & {"sampler", "schedule", "sparse"}:
        getattr(request, f"set_{name}")(given.pop(name))
    for name, value in given.items():
        setattr(request, name, as_array(value) if name in ("text", "text_tags") else value)
    return request


def _once_a_step(progress: Progress | None, on_block: Progress | None = None) -> Progress:
    """The native job calls back after every block, with the steps done."""
    reported = 0

    def callback(done: int, total: int) -> None:
        nonlocal reported
        if on_block:
            on_block(done, total)
        if progress and done > reported:
            reported = done
            progress(done, total)

    return callback


def _watching(
    on_estimate: OnEstimate | None, show: Callable[[_core.Estimate], None] | None = None
) -> Callable[[_core.Estimate], None] | None:
    if on_estimate is None:
        return show

    def callback(estimate: _core.Estimate) -> None:
        if show:
            show(estimate)
        video, audio = estimate.latents()
        on_estimate({"step": estimate.step, "steps": estimate.steps, "video": video, "audio": audio})

    return callback


def _finish(result: _core.SampleResult, output: FilePath | None) -> Report:
    if output is not None:
        result.save(os.fspath(output))
    return {**result.report, "video": result.video, "audio": result.audio}
