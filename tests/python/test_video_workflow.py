"""Stills, previews, sweeps, and models by their names in ComfyUI."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import halfbyte
from tiny_video import CLIP, FILES, hub, models, noise, own_models, video

__all__ = ["hub", "models", "own_models", "video"]  # fixtures


def latents_of(report):
    return load_file(report["latents"])["video"].tobytes()


def test_a_still_is_the_first_frame_or_the_one_furthest_from_a_given_first(video, models):
    pipeline = halfbyte.load(models, threads=1)
    clip = video().json()
    still = video("-o", "clip.png", "--seed", 1).json()
    assert (clip["latents"], still["latents"]) == ("clip.latents.safetensors", "clip.png.latents.safetensors")
    assert np.array_equal(Image.open("clip.png"), pipeline.video("a cat", seed=1, **CLIP)["pixels"][0])
    assert json.loads(Image.open("clip.png").info["Comment"])["seed"] == 1
    assert video("-o", "clip.png", "--seed", 1, "--skip-existing").json()["skipped"] == ["clip.png"]
    video("-o", "next.png", "--first-frame", "clip.png").json()
    assert np.array_equal(Image.open("next.png"), pipeline.video("a cat", first_frame="clip.png", **CLIP)["pixels"][-1])


def test_the_last_estimate_is_the_result_and_watching_changes_nothing(models, device):
    pipeline, options = halfbyte.load(models, device=device), CLIP | {"steps": 3, "frames": 22}
    estimates = []
    watched = pipeline.video("a", output="a.y4m", preview="sheet.jpg", on_estimate=estimates.append, **options)
    assert latents_of(watched) == latents_of(pipeline.video("a", output="b.y4m", **options))
    assert [(one["step"], one["steps"]) for one in estimates] == [(1, 3), (2, 3), (3, 3)]
    for stream, expected in load_file(watched["latents"]).items():
        np.testing.assert_allclose(estimates[-1][stream], expected, atol=1e-5)
        assert np.abs(estimates[0][stream] - expected).max() > 1e-2
    assert Image.open("sheet.jpg").width / Image.open("sheet.jpg").height == pytest.approx(4, rel=0.2)


def test_a_run_that_is_stopped_leaves_its_preview_alone(models):
    def stop(estimate):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        halfbyte.load(models, cache=False).video("a", output="a.mp4", preview="s.png", on_estimate=stop, **CLIP)
    assert [path.name for path in Path().iterdir()] == ["s.png"]
    assert np.asarray(Image.open("s.png")).std() > 0


def test_the_workspace_bound_never_falls_as_rows_grow(models):
    denoiser = halfbyte.load(models).denoiser
    bounds = [denoiser.memory(rows, 100)["work_bytes"] for rows in (60_000, 65_536, 65_537, 200_000)]
    assert bounds == sorted(bounds)


def test_a_preview_replaces_no_input_or_output(video):
    Image.fromarray(noise(32, 64)).save("a.png")
    assert video("--first-frame", "a.png", "--preview", "a.png").refused("is an input")
    assert video("-o", "b.png", "--preview", "./b.png").refused("both")
    assert video("--preview", "b.gif").refused(".png or .jpg")


def test_a_sweep_makes_each_seed_s_own_clip(video):
    clips = video("--seeds", "7,2-3").json()["clips"]
    assert [clip["output"] for clip in clips] == ["clip-seed7.y4m", "clip-seed2.y4m", "clip-seed3.y4m"]
    assert latents_of(clips[1]) == latents_of(video("--seed", 2).json())
    Path("p.json").write_text('["a", {"prompt": "b", "seed": 9}, {"prompt": "c", "seeds": [4, "5-6"], "name": "c"}]')
    clips = video("--prompts", "p.json", "--seeds", "1", "-o", "out").json()["clips"]
    assert [Path(clip["output"]).stem for clip in clips] == ["0001-seed1", "0002", "c-seed4", "c-seed5", "c-seed6"]
    assert video("--seeds", "0-99999999999").refused("up to 10,000")


def test_each_entry_has_its_own_loras(command, video, own_models):
    command("synth", "h3-tiny-lora", "--layers", 2, "-o", own_models / "loras/people/ann.safetensors")
    Path("p.json").write_text(json.dumps([{"prompt": "a cat", "lora": lora} for lora in ("ann:0.5", None, ["ann"])]))
    clips = video("--prompts", "p.json", model=own_models).json()["clips"]
    for clip, flags in zip(clips, (["--lora", "people\\ann.safetensors:0.5"], [], ["--lora", "ann"]), strict=True):
        assert latents_of(clip) == latents_of(video(*flags, model=own_models).json())
    assert len(set(map(latents_of, clips))) == 3
    Path("ann").mkdir()
    outcome = video("--prompts", "p.json", "--lora-alpha", 32, model=own_models)
    assert outcome.stderr.count("tensors bound") == 2
    assert latents_of(outcome.json()["clips"][2]) == latents_of(clips[0])  # the rank is 64
    assert video("--lora", "bob", model=own_models).refused("bob is missing", str(own_models / "loras"))
    shutil.copytree(own_models / "loras/people", own_models / "loras/old")
    assert video("--lora", "ann", model=own_models).refused("old/ann.safetensors", "people/ann.safetensors")


def test_extra_model_paths_are_searched_and_passed_over_files_are_named(video, own_models, tmp_path, monkeypatch):
    for part, folder in {"denoiser": "big disk/dit", "video_vae": "near/vae"}.items():
        (tmp_path / folder).mkdir(parents=True)
        shutil.move(own_models / FILES[part], tmp_path / folder)
    shutil.copy(tmp_path / "big disk/dit/denoiser.safetensors", tmp_path / "big disk/dit/second.safetensors")
    (own_models / "diffusion_models/h3.gguf").touch()
    (own_models / "vae/cut.safetensors").write_bytes((own_models / FILES["audio_vae"]).read_bytes()[:-9])
    monkeypatch.setenv("DISK", str(tmp_path / "big disk"))
    listing = "a:\n  base_path: $DISK\n  unet: |\n    none\n    dit/\n  loras:\nb:\n  vae: near\\vae # here\nempty:\n"
    Path("extra_model_paths.yaml").write_text(listing, "utf-8-sig", newline="\r\n")
    outcome = video(model=tmp_path)
    assert outcome.json()["parts"]["video_vae"] == str(tmp_path / "near/vae/video_vae.safetensors")
    for words in ("GGUF files are not supported): h3.gguf", "cut.safetensors", "second.safetensors (as large"):
        assert words in outcome.stderr
    assert (
        video("--denoiser", "second", model=own_models).json()["parts"]["denoiser"].endswith("dit/second.safetensors")
    )
    for text, words in (("a:\n\tvae: x", "not valid YAML"), ("- a", "must hold sections")):
        Path("extra_model_paths.yaml").write_text(text)
        assert video(model=tmp_path).refused("extra_model_paths.yaml", words)


def test_a_clip_has_124_frames_unless_it_is_a_still(command, models):
    Path("p.json").write_text('[{"prompt": "a", "name": "still.png"}, "a"]')
    flags = ("--prompts", "p.json", "--width", 32, "--height", 32, "--steps", 1, "-o", "a.y4m", "--json")
    still, clip = command("video", models, *flags).json()["clips"]
    assert clip["frames"] == 124
    assert load_file(still["latents"])["video"].shape[2] == 2
