"""ComfyUI's H3 module, with weights on the meta device for LoRA loaders to name, and the engine as its network."""

import traceback
from collections.abc import Mapping
from typing import Any

import comfy.model_management
import torch
from comfy.ldm.common_dit import pad_to_patch_size
from comfy.ldm.minimax import model as h3
from comfy.ldm.modules.attention import get_attention_function
from torch import Tensor

from halfbyte._core import Error
from halfbyte._velocity import BlockWrapper, Velocity
from halfbyte.comfyui import _attention, _blocks, _timesteps
from halfbyte.comfyui._engine import Engine, log
from halfbyte.torch import _bridge

_ROLES = {"text": "text", "audio": "audio", "video": "video"}
_ROLES |= dict.fromkeys(["cond", "ref_img"], "video_condition")
_ROLES |= dict.fromkeys(["cond_audio", "ref_audio"], "audio_condition")
_BACKENDS = {"pytorch": "exact", "comfy_kitchen_int8": "fastest"}
_MOST_STEPS = 1000  # that a schedule of the engine's has


class Denoiser(h3.MiniMaxH3Model):
    """It inherits `forward`, which converts the audio's noise level and runs other nodes' wrappers."""

    def __init__(self, engine: Engine, config: Mapping[str, Any]) -> None:
        super().__init__(**config, device="meta", operations=torch.nn)
        self.engine = engine
        self.rope.inv_freq = torch.from_numpy(engine.model.tensor("rope.inv_freq"))
        # A LoRA may bring FastH3's gates, and ComfyUI drops the keys of layers that a model lacks.
        for block in self.blocks:
            outputs, inputs = block.attn.out_proj.in_features, self.hidden_size
            block.attn.to_gate_compress = torch.nn.Linear(inputs, outputs, bias=False, device="meta")
        self.requires_grad_(False).eval()

    def preprocess_text_embeds(self, text_states: Tensor) -> Tensor:
        """The engine refines the text."""
        return text_states

    @torch.compiler.disable
    def _forward(
        self,
        x: list[Tensor],
        timestep: Tensor,
        context: Tensor,
        transformer_options: dict[str, Any] | None = None,
        minimax_payload: dict[str, Any] | None = None,
        denoise_mask: Tensor | None = None,
        audio_denoise_mask: Tensor | None = None,
        **others: Any,
    ) -> list[Tensor]:
        """noise - clean of the video and the audio."""
        if given := [name for name, value in others.items() if value is not None]:
            raise Error(f"halfbyte cannot run H3 with {' and '.join(given)}. Remove the node that sets it")
        video, audio = x
        if len(video) != 1:
            raise Error(f"H3 makes one clip at a time, but the batch has {len(video)}")
        if video.requires_grad and torch.is_grad_enabled():
            raise Error("halfbyte's loader gives no gradients. Train with `halfbyte train`, or use UNETLoader")
        padded = pad_to_patch_size(video, self.patch_size)
        call = _Call(
            self, (*padded.shape[2:], audio.shape[-1]), context, transformer_options or {}, minimax_payload or {}
        )
        rows = h3.patchify_video(padded.float(), self.patch_size), h3.pack_audio(audio.float())
        try:
            video_rows, audio_rows = call.run(rows, timestep, {"video": denoise_mask, "audio": audio_denoise_mask})
        except BaseException as stop:
            traceback.clear_frames(stop.__traceback__)  # their tensors would keep the workspace from being freed
            raise
        frames, height, width = padded.shape[2:]
        whole = h3.unpatchify_video(video_rows, frames, height // 2, width // 2, self.latents_dim, self.patch_size)
        parts = whole[..., : video.shape[3], : video.shape[4]], h3.unpack_audio(audio_rows)
        return [-part.to(like.dtype) for part, like in zip(parts, x, strict=True)]


class _Call:
    """One call's arguments in the engine's terms."""

    def __init__(
        self, module: Denoiser, size: tuple[int, ...], context: Tensor, options: dict[str, Any], payload: dict[str, Any]
    ) -> None:
        self._module, self._engine, self._options, self._payload = module, module.engine, options, payload
        self._text, self._size = context[0], size
        self._layout: Any = payload.get("layout")
        if self._layout is None or tuple(self._layout.signature) != (len(self._text), *size):
            conditions = {key: payload.get(key) for key in ("keyframes", "refs")}
            self._layout = h3.PackedLayout(len(self._text), *size, **conditions)
        options["minimax_h3_layout"] = self._layout
        if unknown := {kind for _, _, kind in self._layout.segments} - _ROLES.keys():
            raise Error(f"halfbyte does not know H3's tokens of the kind {min(unknown)}. Use UNETLoader")
        self._segments = [(start, stop, _ROLES[kind]) for start, stop, kind in self._layout.segments]
        tags = payload.get("text_token_tags")
        self._tags = torch.ones(len(self._text), dtype=torch.int64) if tags is None else tags.flatten().long().cpu()
        self._shifts = {
            stream: float(options.get(f"minimax_h3_sigma_shift_{stream}", getattr(module, f"sigma_shift_{stream}")))
            for stream in ("video", "audio")
        }
        backends = {get_attention_function(name, object()): mode for name, mode in _BACKENDS.items()}
        override, declared = options.get("optimized_attention_override"), self._engine.outline["vsa_sparsity"]
        self._attention = _attention.choose(self._engine.choices, override, backends, self._engine.has_gates, declared)

    def run(self, rows: tuple[Tensor, Tensor], timestep: Tensor, masks: Mapping[str, Tensor | None]) -> list[Tensor]:
        """clean - noise. `timestep` is 1000 times the video's sigma."""
        patches = _blocks.block_patches(self._options, len(self._module.blocks))
        sigma, levels = _sigmas(timestep)[0], self._options.get("sample_sigmas")
        schedule = [sigma] if levels is None else _sigmas(levels.to(timestep) * 1000)
        steps = min(max(len(schedule) - 1, 1), _MOST_STEPS)
        step = min(range(len(schedule)), key=lambda index: abs(schedule[index] - sigma))
        next_sigma = None if levels is None else schedule[min(step + 1, len(schedule) - 1)]
        velocity, conditions = self._velocity(steps), _timesteps.condition_times(self._payload)
        velocity.prepare(schedule[step:], [*conditions.values(), *_timesteps.CLEANEST.values()])
        if window := self._attention.window:
            step = 0 if window.dense_reason(self._options, self._layout.seq_len, None) else steps
        sigmas = {"video": sigma, "audio": h3.time_shift_sigma(sigma, *self._shifts.values())}
        times = _timesteps.row_timesteps(self._segments, sigmas, conditions, masks).clamp(0, 1)
        results = velocity(
            rows[0].contiguous(),
            rows[1].contiguous(),
            sigma,
            timesteps=times,
            next_sigma=next_sigma,
            step=step,
            stream=_bridge.stream_of(self._engine.device),
            wrap_block=self._wrapper(patches, times) if patches else None,
            on_block=lambda *_: comfy.model_management.throw_exception_if_processing_interrupted(),
        )
        return [torch.from_dlpack(part) for part in results]

    def _velocity(self, steps: int) -> Velocity:
        # The schedule is ComfyUI's. Naming one keeps the model's own from applying, and Sol needs the count.
        options: dict[str, Any] = {f"shift_{stream}": shift for stream, shift in self._shifts.items()}
        options |= {"schedule": "linspace", "steps": steps, **self._attention.sparse}
        noise = (self._payload.get("seed"), _timesteps.condition_times(self._payload))
        latents = [*self._payload.get("cond_video_latents", ()), *self._payload.get("cond_audio_latents", ())]
        return self._engine.velocities.find(
            (options, self._attention.mode, self._segments, self._size, noise),
            [self._text, self._tags, self._layout.position_ids, *latents],
            lambda: self._set_up(options),
        )

    def _set_up(self, options: Any) -> Velocity:
        model = self._engine.model
        comfy.model_management.soft_empty_cache()  # the engine allocates beside PyTorch
        model.set_attention(self._attention.mode)
        velocity = model.velocity(
            text=self._text.cpu().contiguous(),
            text_tags=self._tags,
            position_ids=self._layout.position_ids.cpu(),
            segments=self._segments,
            latent_shape=(self._size[0], self._size[1], self._size[2]),
            conditions=self._condition_rows(),
            **options,
        )
        run, report = model.describe_run(), velocity.report
        log(
            f"{report['rows']} tokens on {run['device']} in {run['dtype']} and {run['precision']}, attention "
            f"{report['attention']}, sparse {report['sparse']}, {report['resident_blocks']} of "
            f"{len(self._module.blocks)} blocks resident"
        )
        for note in [*self._attention.notes, *report["notes"]]:
            log(note)
        return velocity

    def _condition_rows(self) -> list[Tensor]:
        """With ComfyUI's own noise."""
        noised = {"video_condition": self._module._cond_video_rows, "audio_condition": self._module._cond_audio_rows}
        pieces = {}
        for role, rows_of in noised.items():
            if counts := [stop - start for start, stop, other in self._segments if other == role]:
                rows = rows_of(self._payload, "cpu")
                if (found := 0 if rows is None else len(rows)) != sum(counts):
                    raise Error(
                        f"the {role.replace('_', ' ')}s have {found} tokens, but their layout has {sum(counts)}. "
                        "A keyframe must have the clip's width and height"
                    )
                pieces[role] = iter(rows.contiguous().split(counts))
        return [next(pieces[role]) for _, _, role in self._segments if role in pieces]

    def _wrapper(self, patches: Mapping[int, Any], times: Tensor) -> BlockWrapper:
        module, device, dtype = self._module, self._engine.device, self._text.dtype
        distinct, indices = times.unique(return_inverse=True)
        embedding = self._engine.time_embedding(distinct.tolist())
        shared = {
            "t_emb": embedding if module.use_adaln_curves else embedding.to(dtype),
            "mod_segments": _blocks.modulation_runs(self._segments, indices, self._tags, device),
            "rope_freqs": h3.rope_rotation_table(module.rope_freqs(self._layout.position_ids, device), dtype),
            "layout": self._layout,
            "transformer_options": self._options,
        }
        return _blocks.wrapper(patches, shared)


def _sigmas(timesteps: Tensor) -> list[float]:
    """Some schedulers start a rounding error above 1."""
    values = (timesteps.flatten().float() / 1000).clamp(min=1e-6).tolist()
    return [1.0 if 1 < sigma < 1.0001 else sigma for sigma in values]
