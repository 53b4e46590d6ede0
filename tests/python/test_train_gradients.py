"""The whole model's gradients, against PyTorch's autograd on diffusers' model and against finite differences."""

import numpy as np
import pytest

import halfbyte
import tiny_h3
from halfbyte import _cli, _core
from halfbyte_testing import examine, lora_of, train_example
from test_h3_lora import attach
from tiny_h3 import FFN, Case, distance, torch

BOUND = 1e-4
RANK = 3
BLANK = np.linspace(-1, 1, tiny_h3.TEXT_WIDTH, dtype=np.float32)[None]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    pytest.importorskip("peft", reason="needs the [reference] extra")
    folder = tmp_path_factory.mktemp("h3")
    paths = {kind: tiny_h3.save_as(tiny_h3.make_model(), kind, folder) for kind in ("diffusers", "original", "pruned")}
    assert _cli.main(["convert", str(paths["diffusers"]), "-o", str(folder / "nvfp4"), "--to", "nvfp4"]) == 0
    return paths | {"nvfp4": folder / "nvfp4"}


def text_case(text):
    case = Case()
    case.inputs |= {"text": torch.as_tensor(text)[None], "text_tags": torch.ones(len(text), dtype=torch.long)}
    return case


def make_trainer(path, folder, *, has_sound=True, how=None, **given):
    """On the latents and text of `Case()`, with B no longer zero."""
    model = halfbyte.load(path, **{"device": "cpu", "dtype": "f32", "precision": "w4a16", **(how or {})})
    settings = _core.begin_train_run(str(folder), {"rank": RANK, "alpha": 5, "guidance_from": 0, **given}, False)
    inputs = Case().inputs
    example = train_example("case", inputs["video"], inputs["audio"], has_sound, inputs["text"][0])
    trainer = _core.Trainer(model._native, settings["settings"], [example], BLANK)
    random = np.random.default_rng(0)
    for up in lora_of(trainer).values[1::2]:
        up[:] = random.normal(0, 0.1, up.shape)
    return model, trainer


def diffusers_model_of(ours):
    """With the blocks' weights as `ours` holds them, which may have been quantised."""
    theirs = tiny_h3.make_model()
    for name, weight in theirs.named_parameters():
        if weight.ndim == 2 and "blocks." in name and "adaln" not in name:
            band = next((i for i, part in enumerate(("to_q", "to_k", "to_v")) if part in name), 0)
            whole = torch.from_numpy(
                ours.tensor(tiny_h3.original_name(name.replace("to_k", "to_q").replace("to_v", "to_q")))
            )
            weight.copy_(whole.roll(FFN, 0) if "ff.net.0" in name else whole.split(len(weight))[band])
    return theirs


def autograd(theirs, drawn, guidance, audio_weight):
    """The loss of the draw, with its gradients left on the LoRA; and those of the noisy latents."""
    level = float(drawn["level"][0])
    times = [1 - shift * level / (1 + (shift - 1) * level) for shift in (12, 3)]
    noisy, targets = (
        [torch.from_numpy(drawn[f"{what}.{stream}"]) for stream in ("video", "audio")] for what in ("noisy", "velocity")
    )
    clean = [tiny_h3.video_rows(Case().inputs["video"]), tiny_h3.audio_rows(Case().inputs["audio"])]
    for x, time, velocity, expected in zip(noisy, times, targets, clean, strict=True):
        assert distance(x + (1 - time) * velocity, expected) <= 1e-5
    unprompted = text_case(BLANK).call(theirs, *noisy, *times)
    targets = [u + guidance * (target - u) for u, target in zip(unprompted, targets, strict=True)]
    predictions = text_case(Case().inputs["text"][0]).call(theirs, *(x.requires_grad_() for x in noisy), *times)
    video, audio = map(torch.nn.functional.mse_loss, predictions, targets)
    loss = video + audio_weight * audio
    loss.backward()
    return loss.item(), [x.grad for x in noisy]


def their_gradients(theirs):
    """In our order and layout. Our one A for q, k and v is three equal ones there."""
    for block in theirs.transformer_blocks:
        attention, mlp = block.attn, block.ff.net
        for layers in (
            [attention.to_q, attention.to_k, attention.to_v],
            [attention.to_out[0]],
            [mlp[0].proj],
            [mlp[2]],
        ):
            yield sum(layer.lora_A["lora0"].weight.grad for layer in layers)
            up = torch.cat([layer.lora_B["lora0"].weight.grad for layer in layers])
            yield up.roll(FFN, 0) if layers[0] is mlp[0].proj else up


@pytest.mark.parametrize(
    ("kind", "guidance", "has_sound"),
    [("diffusers", 1, True), ("original", 4, True), ("pruned", 3, False), ("nvfp4", 4, True)],
)
def test_gradients_agree_with_autograd(tmp_path, paths, device, kind, guidance, has_sound):
    how = {"device": device}
    model, trainer = make_trainer(
        paths[kind], tmp_path, has_sound=has_sound, how=how, guidance=guidance, audio_weight=0.5
    )
    drawn = examine(trainer, 0)
    theirs = diffusers_model_of(model)
    attach(theirs, {trainer.save(str(tmp_path), {})["diffusers"]: 1.0})
    loss, (d_video, d_audio) = autograd(theirs, drawn, guidance, 0.5 * has_sound)
    assert drawn["loss"][0] == pytest.approx(loss, rel=BOUND)
    assert distance(drawn["gradient.video"], d_video) <= BOUND
    assert distance(drawn["gradient.audio"], d_audio) <= BOUND
    for index, (ours, expected) in enumerate(zip(lora_of(trainer).gradients, their_gradients(theirs), strict=True)):
        assert distance(ours, expected) <= BOUND, index


def test_gradients_agree_with_finite_differences(tmp_path, paths):
    _, trainer = make_trainer(paths["nvfp4"], tmp_path, guidance=1)
    examine(trainer, 0)
    for values, gradient in zip(
        lora_of(trainer).values, [part.copy() for part in lora_of(trainer).gradients], strict=True
    ):
        start, slope = values.copy(), np.linalg.norm(gradient)
        losses = []
        for step in (0.02, -0.02):
            values[:] = start + step * gradient / slope
            losses.append(float(examine(trainer, 0)["loss"][0]))
        values[:] = start
        # A float32 loss near 4 is good to 2.4e-7, which the step turns into 1.2e-5; curvature adds the rest.
        assert (losses[0] - losses[1]) / 0.04 == pytest.approx(slope, rel=2e-3, abs=2e-5)


def test_the_loss_is_plain_below_guidance_from(tmp_path, paths):
    _, plain = make_trainer(paths["pruned"], tmp_path, guidance=1)
    _, guided = make_trainer(paths["pruned"], tmp_path, guidance=4, guidance_from=0.5)
    draws = [(examine(plain, number), examine(guided, number)) for number in range(6)]
    is_low = [first["level"][0] < 0.5 for first, _ in draws]
    assert [first["loss"][0] == second["loss"][0] for first, second in draws] == is_low
    assert 0 < sum(is_low) < len(draws)


@pytest.mark.parametrize("how", [{"dtype": "bf16"}, {"precision": "w4a8"}])
def test_narrower_activations_give_nearly_the_same_gradients(tmp_path, paths, device, how):
    gradients = []
    for choice in ({}, {**how, "device": device}):
        _, trainer = make_trainer(paths["nvfp4"], tmp_path, how=choice, guidance=1)
        examine(trainer, 0)
        gradients.append(np.concatenate([part.ravel() for part in lora_of(trainer).gradients]))
    assert 0 < distance(gradients[1], gradients[0]) <= 0.05  # each of some thirty roundings adds under 1%
