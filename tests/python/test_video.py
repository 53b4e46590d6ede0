"""`halfbyte video` and `H3Pipeline`, on the tiny synthetic pipeline."""

import json
import os
import shutil
import subprocess
import time

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import halfbyte
from halfbyte import _core
from halfbyte._video import parts
from tiny_video import CLIP, FILES, FLAGS, hub, models, own_models, video

__all__ = ["hub", "models", "own_models", "video"]  # fixtures


def ffmpeg(program, *words):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    return subprocess.run([program, "-v", "error", *words], check=True, capture_output=True).stdout


def flip_last_weight(path):
    """Changes one low bit, and keeps the size and the time."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def fetched(hub):
    return {str(path.relative_to(hub.snapshot)) for path in hub.snapshot.rglob("*.safetensors")}


@pytest.mark.parametrize("frames", [5, 22])  # the VAE's sound is shorter, and longer
def test_ffprobe_sees_two_tracks_of_one_length_and_the_settings(video, frames):
    pytest.importorskip("av")
    video("-o", "clip.mp4", "--frames", frames - 1, "--seed", 5, "--prompt", '雨, "rain"\n=').json()
    seen = json.loads(ffmpeg("ffprobe", "-count_frames", "-show_streams", "-show_format", "-of", "json", "clip.mp4"))
    picture, sound = seen["streams"]
    expected = {"codec_name": "h264", "width": 64, "height": 32, "avg_frame_rate": "24/1", "pix_fmt": "yuv420p"}
    assert (expected | {"nb_read_frames": str(frames), "color_space": "bt709"}).items() <= picture.items()
    assert {"codec_name": "aac", "sample_rate": "32000", "channels": 2}.items() <= sound.items()
    for track in (picture, sound):
        assert float(track["start_time"]) == 0
        assert float(track["duration"]) == pytest.approx(frames / 24, abs=1e-3)
    settings = json.loads(seen["format"]["tags"]["comment"])
    assert {"prompt": '雨, "rain"\n=', "seed": 5, "frames": frames, "steps": 1}.items() <= settings.items()
    assert "Machine-generated" in seen["format"]["tags"]["description"]


@pytest.mark.parametrize("name", ["clip.mp4", "clip.y4m"])
def test_a_flash_and_a_click_keep_their_colour_time_and_side(tmp_path, name):
    from halfbyte._video import media

    if name.endswith("mp4"):
        pytest.importorskip("av")
    frames = np.zeros((22, 32, 64, 3), np.uint8)
    frames[12] = (200, 60, 30)
    waveform = np.zeros((2, 29333), np.float32)
    waveform[0, 16000] = 0.9
    with media.writing(tmp_path / name, media.Shape(64, 32, 32000), lambda: waveform, {}) as sink:
        sink(frames[:17])
        sink(frames[17:])
    pixels = np.frombuffer(ffmpeg("ffmpeg", "-i", name, "-pix_fmt", "rgb24", "-f", "rawvideo", "-"), np.uint8)
    assert np.abs(pixels.reshape(frames.shape).astype(int) - frames).max() <= 4  # the wrong matrix gives 12
    samples = np.frombuffer(ffmpeg("ffmpeg", "-i", name.replace("y4m", "wav"), "-f", "f32le", "-"), np.float32)
    assert divmod(samples.argmax(), 2) == (16000, 0)


def test_saved_latents_decode_alone_to_the_same_files(video, own_models, tmp_path, device):
    made = video("--prompt", "123", "--device", device).json()
    for folder in ("diffusion_models", "text_encoders", "tokenizer"):
        shutil.rmtree(own_models / folder)
    again = video("--decode", made["latents"], "-o", "again.y4m", "--device", device, model=own_models).json()
    assert (again["prompt"], again["seed"], again["frames"]) == ("123", 0, 5)
    for suffix in (".y4m", ".wav"):
        assert (tmp_path / f"again{suffix}").read_bytes() == (tmp_path / f"clip{suffix}").read_bytes()

    metadata = safe_open(made["latents"], "np").metadata()
    assert metadata["format_version"] == "1"
    save_file(load_file(made["latents"]), "newer.safetensors", metadata | {"format_version": "2"})
    assert video("--decode", "newer.safetensors").refused("newer.safetensors", "version 2")
    save_file({"video": load_file(made["latents"])["video"]}, "mute.safetensors")
    assert video("--decode", "mute.safetensors").refused("mute.safetensors", "audio")


def test_a_failure_while_writing_keeps_the_latents_and_nothing_else(video, tmp_path, monkeypatch):
    def full_disk(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr("halfbyte._video.media._Tracks.write", full_disk)
    assert video("-o", "out/clip.y4m").refused("No space", "--decode out/clip.latents.safetensors")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["clip.latents.safetensors"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--width", 100], ["width", "96 or 128"]),
        (["-o", "clip.avi"], ["clip.avi", ".mp4"]),
        (["-o", "file/clip.y4m"], ["cannot write"]),
        (["-o", "clip.mp4"], ["no H.264 encoder"]),
        (["--max-memory", "1M"], ["--max-memory"]),
        (["--shift-video", "-1"], ["shift"]),
        (["--first-frame", "file"], ["file cannot be read as a picture"]),
        (["--last-frame", "absent.png"], ["absent.png: no such file"]),
        (["--prompt", "<|image_pad|>"], ["<Picture 1>"]),
        (["--tokenizer", "."], ["tokenizer.json"]),
        (["--lora", "file"], ["file"]),
    ],
)
def test_what_would_fail_is_refused_before_anything_runs(video, tmp_path, monkeypatch, flags, words):
    monkeypatch.setattr("av.codecs_available", set())
    monkeypatch.setattr("halfbyte._video.media._try_encoders", halfbyte._video.media._try_encoders.__wrapped__)
    (tmp_path / "file").write_text("no picture")
    assert video(*flags).refused(*words)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_parts_are_known_by_their_keys_and_a_wrong_one_is_named(video, own_models, models):
    (own_models / "vae/audio_vae.safetensors").rename(own_models / "vae/video.safetensors")
    (own_models / "vae/video_vae.safetensors").rename(own_models / "vae/audio.safetensors")
    save_file({"decoder.conv_in.weight": np.zeros((2, 2), np.float32)}, own_models / "vae/another_model.safetensors")
    (own_models / "vae/broken.safetensors").write_text("cut short")
    shutil.copy(own_models / FILES["denoiser"], own_models / "diffusion_models/a_Ref2VA.safetensors")
    for model in (own_models.parent, own_models / FILES["denoiser"]):
        outcome = video(model=model)
        found = {part: path.rpartition("/")[2] for part, path in outcome.json()["parts"].items()}
        assert (found["denoiser"], found["video_vae"]) == ("denoiser.safetensors", "audio.safetensors")
    assert video("--video-vae", models / FILES["audio_vae"]).refused("not an H3 video VAE: it is the audio VAE")
    (own_models / "vae/video.safetensors").unlink()
    assert video(model=own_models).refused("no H3 audio VAE", "--audio-vae", "broken.safetensors")
    assert video("--audio-vae", models / FILES["audio_vae"], model=own_models).status == 0


def test_a_missing_tokenizer_is_fetched_or_asked_for(video, own_models, models, hub):
    shutil.rmtree(own_models / "tokenizer")
    assert video(model=own_models).refused("--tokenizer", "offline")
    hub.files = {path.name: path for path in (models / "tokenizer").iterdir()}
    assert video(model=own_models).json()["parts"]["tokenizer"] == str(hub.snapshot)


def test_a_pipeline_lends_its_tokenizer(video, own_models, models, hub):
    shutil.rmtree(own_models / "tokenizer")
    hub.files = {f"tokenizer/{path.name}": path for path in (models / "tokenizer").iterdir()}
    for name, folder in ((models, models), ("a/b", hub.snapshot)):
        assert video("--tokenizer", name, model=own_models).json()["parts"]["tokenizer"] == str(folder / "tokenizer")


def test_sample_and_check_take_the_denoiser_of_a_pipeline(command, own_models):
    denoiser = own_models / FILES["denoiser"]
    for model, output in ((own_models, "a.safetensors"), (denoiser, "b.safetensors")):
        assert command("sample", model, *FLAGS, "--text-tokens", 3, "-o", output).status == 0
    assert np.array_equal(load_file("a.safetensors")["video"], load_file("b.safetensors")["video"])
    assert command("sample", own_models, *FLAGS, "-o", denoiser).refused("is an input")
    assert str(denoiser) in command("check", own_models, "--layers", 0, "--rows", 8, "--json").json()["actual"]
    assert command("inspect", own_models).refused("pipeline of several models", "diffusion_models")


def test_an_absent_shard_of_the_text_encoder_is_blamed(video, own_models):
    encoder = own_models / FILES["text_encoder"]
    shards = dict.fromkeys(safe_open(encoder, "np").keys(), encoder.name)
    shards["model.layers.1.input_layernorm.weight"] = "absent.safetensors"
    encoder.with_name("model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert video("--text-encoder", encoder.parent).refused("model.layers.1 in a shard that is not there")


def test_a_repository_of_single_files_gives_one_of_each(video, models, hub):
    hub.files = {str(path.relative_to(models)): path for path in models.rglob("*.*")}
    hub.files["diffusion_models/a_ref2va.safetensors"] = models / FILES["denoiser"]
    video("--text-encoder", models / FILES["text_encoder"], "--tokenizer", models / "tokenizer", model="a/b").json()
    assert fetched(hub) == {FILES[part] for part in ("denoiser", "video_vae", "audio_vae")}


def test_a_repository_with_an_index_gives_only_the_shards_that_run(models, hub, tmp_path):
    def document(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(content))
        return path

    names = safe_open(models / FILES["text_encoder"], "np").keys()
    shards = dict.fromkeys(names, "1.safetensors") | {
        "model.layers.50.x": "2.safetensors",
        "lm_head.x": "2.safetensors",
    }
    wanted = {
        "FL2VA/transformer/model.safetensors": models / FILES["denoiser"],
        "FL2VA/text_encoder/1.safetensors": models / FILES["text_encoder"],
        "FL2VA/video_vae/source/model.safetensors": models / FILES["video_vae"],
        "FL2VA/audio_vae/model.safetensors": models / FILES["audio_vae"],
    }
    unwanted = ["FL2VA/text_encoder/2.safetensors", "Ref2VA/transformer/model.safetensors", "vae/model.safetensors"]
    index = {"video_vae": ["diffusers", ""], "_minimax_h3": {"sigma_shift_scales": {"video": 6.0, "audio": 2.0}}}
    hub.files = wanted | dict.fromkeys(unwanted, document({}))
    hub.files |= {f"FL2VA/tokenizer/{path.name}": path for path in (models / "tokenizer").iterdir()}
    hub.files["FL2VA/model_index.json"] = document(index)
    hub.files["FL2VA/text_encoder/config.json"] = models / "text_encoders/config.json"
    hub.files["FL2VA/text_encoder/model.safetensors.index.json"] = document({"weight_map": shards})

    parts.find("a/b/FL2VA", None, {}, _core.LoadOptions(), parts.DECODERS)
    assert fetched(hub) == {name for name in wanted if "vae" in name}
    assert halfbyte.load("a/b/FL2VA").video("a cat", **CLIP)["shift_video"] == 6
    assert fetched(hub) == set(wanted)
    assert isinstance(halfbyte.load(hub.snapshot), halfbyte.H3Pipeline)


def test_embeddings_are_cached_under_all_that_changes_them(video, own_models, tmp_path):
    def is_cached(*flags):
        return video("--device", "cpu", *flags, model=own_models).json()["text_cached"]

    for name in ("red", "blue"):
        Image.new("RGB", (64, 32), name).save(f"{name}.png")
    assert not is_cached()
    first = (tmp_path / "clip.latents.safetensors").read_bytes()
    assert is_cached()
    assert (tmp_path / "clip.latents.safetensors").read_bytes() == first
    assert is_cached("--seed", 1, "--width", 32)
    (entry,) = (tmp_path / "cache/halfbyte/prompts").iterdir()
    entry.write_bytes(entry.read_bytes()[:-90] + bytes(90))
    assert not is_cached()
    for change in (["--no-cache"], ["--dtype", "bf16"], ["--first-frame", "red.png"], ["--first-frame", "blue.png"]):
        assert not is_cached(*change), change
    encoder = own_models / FILES["text_encoder"]
    encoder.touch()
    assert is_cached()
    flip_last_weight(encoder)
    assert not is_cached()
    outcome = video("--cache", "red.png")
    assert outcome.status == 0
    assert "not being cached" in outcome.stderr


def test_ranks_share_a_file_of_prompts_and_give_the_clips_of_single_runs(video, tmp_path, monkeypatch, device):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (10, 10), "red").save("in/red.png")
    lines = ["", {"prompt": "b", "name": "second"}, {"prompt": "c", "seed": 4, "last_frame": "red.png"}]
    (tmp_path / "in/prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    batch = ["--prompts", "in/prompts.jsonl", "-o", "out/clip.y4m", "--no-cache", "--device", device]
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        patch.setenv("RANK", "0")
        assert [clip["prompt"] for clip in video(*batch).json()["clips"]] == ["", "c"]
        patch.setenv("RANK", "2")
        assert video(*batch).refused("RANK=2")
    rest = video(*batch, "--skip-existing").json()
    assert [clip["output"] for clip in rest["clips"]] == ["out/clip-second.y4m"]
    video("--prompt", "c", "--seed", 4, "--last-frame", "in/red.png", "--device", device).json()
    assert (tmp_path / "clip.y4m").read_bytes() == (tmp_path / "out/clip-0003.y4m").read_bytes()

    (tmp_path / "in/prompts.jsonl").write_text('"fine"\n{"prompt": "b", "width": 50}')
    assert video(*batch, "-o", "late/clip.y4m").refused("line 2", "32 or 64")
    assert not (tmp_path / "late").exists()


def test_each_prompt_may_choose_its_schedule_and_speed_ups(command, models, tmp_path):
    assert command("synth", "h3-tiny-fast", "-o", "fast.safetensors", "--layers", 1).status == 0
    flags = ["video", models, "--prompts", "prompts.json", "-o", "clip.y4m", *FLAGS[:-2], "--json", "--audit"]

    def clips(*entries, more=()):
        (tmp_path / "prompts.json").write_text(json.dumps([{"prompt": "a", **entry} for entry in entries]))
        return command(*flags, *more)

    entries = {"preset": "fasth3-4step", "fast": True}, {"sigmas": [1, 0.5], "vsa_sparsity": 0.5}
    made = clips(*entries, more=["--denoiser", "fast.safetensors"]).json()["clips"]
    assert [(clip["steps"], clip["vsa_sparsity"]) for clip in made] == [(4, 0.9), (2, 0.5)]
    assert all("blocks.0.mixed" in [stage["name"] for stage in clip["audit"]["stages"]] for clip in made)
    made = clips({"steps": 6, "step_cache": 100}, {"steps": 1, "step_cache": True}).json()["clips"]
    assert [(clip["step_cache"], clip["cached_steps"]) for clip in made] == [(100, [4]), (0.04, [])]
    for entry in ({"sigmas": ["1"]}, {"step_cache": "yes"}, {"sparse": "sla"}, {"preset": "turbo"}):
        assert clips({}, entry).refused("entry 2", *entry)


def test_the_pipeline_s_schedule_applies_to_a_denoiser_from_elsewhere(command, own_models, models):
    (own_models / "fastvideo_inference.json").write_text('{"dmd_denoising_steps": [999, 500], "shift_audio": 2}')
    flags = ["--prompt", "a", "-o", "a.y4m", *FLAGS[:-2], "--json", "--denoiser", models / FILES["denoiser"]]
    report = command("video", own_models, *flags).json()
    assert (report["sigmas"], report["shift_audio"], report["sampler"]) == ([0.999, 0.5], 2, "euler")


def test_the_least_memory_that_is_offered_gives_the_same_clips(models, device):
    pipeline = halfbyte.load(models, device=device, cache=False, max_memory="1M")
    for _ in range(3):  # each phase names its own need
        try:
            tight = pipeline.video("a cat", **CLIP)
            break
        except halfbyte.Error as error:
            pipeline.denoiser.set_max_memory(str(error).rpartition("--max-memory ")[2])
    again = pipeline.video("a cat", **CLIP)
    pipeline.denoiser.set_max_memory(None)
    free = pipeline.video("a cat", **CLIP)
    assert (free["pixels"].shape, free["waveform"].shape) == ((5, 32, 64, 3), (2, 6667))
    assert free["pixels"].std() > 1
    for other in (tight, again):
        assert np.array_equal(other["pixels"], free["pixels"])
        assert np.array_equal(other["waveform"], free["waveform"])


def test_the_cached_text_and_a_lora_give_the_latents_of_sample(video, command, models, tmp_path):
    command("synth", "h3-tiny-lora", "--layers", 2, "-o", "lora.safetensors")
    shared = ["--lora", "lora.safetensors:0.5", "--sampler", "euler", "--shift-audio", 2, "--precision", "w4a16"]
    video(*shared).json()
    (text,) = (tmp_path / "cache/halfbyte/prompts").iterdir()
    command(
        "sample", models / FILES["denoiser"], "--text", text, "-o", "s.safetensors", *FLAGS, *shared, "--json"
    ).json()
    for name, latents in load_file("s.safetensors").items():
        assert np.array_equal(latents, load_file("clip.latents.safetensors")[name])


def test_bad_audio_is_reported_and_the_picture_still_written(video, own_models, tmp_path):
    tensors = load_file(own_models / FILES["audio_vae"])
    for name in [name for name in tensors if name.startswith("decoder.conv_post.weight")]:
        tensors[name] = tensors[name] * 1e4
    save_file(tensors, "loud.safetensors", safe_open(own_models / FILES["audio_vae"], "np").metadata())
    outcome = video("--audio-vae", "loud.safetensors")
    assert outcome.json()["sound"]["clipped"] > 0.5
    assert "clip.y4m" in next(line for line in outcome.stderr.splitlines() if "clipped" in line)
    assert video().json()["sound"]["problems"] == []


def write_narrow_encoder(models, folder):
    """A Qwen3-VL of half the width, which is smaller and runs, but does not fit the denoiser."""
    config = json.loads((models / "text_encoders/config.json").read_text())
    text = config["text_config"]
    text.update(hidden_size=text["hidden_size"] // 2, num_hidden_layers=1)
    width, head, inner = text["hidden_size"], text["head_dim"], text["intermediate_size"]
    queries, keys = text["num_attention_heads"] * head, text["num_key_value_heads"] * head
    shapes = {"input_layernorm": [width], "post_attention_layernorm": [width], "mlp.down_proj": [width, inner]}
    shapes |= {f"mlp.{name}_proj": [inner, width] for name in ("gate", "up")}
    shapes |= {f"self_attn.{name}_norm": [head] for name in "qk"} | {"self_attn.o_proj": [width, queries]}
    shapes |= {f"self_attn.{name}_proj": [rows, width] for name, rows in zip("qkv", (queries, keys, keys), strict=True)}
    shapes = {f"layers.0.{name}": shape for name, shape in shapes.items()} | {
        "embed_tokens": [text["vocab_size"], width]
    }
    folder.mkdir()
    save_file({f"model.{n}.weight": np.ones(s, np.float16) for n, s in shapes.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("is_remote", [False, True])
def test_parts_are_chosen_among_those_that_run_and_fit(video, own_models, hub, is_remote):
    write_narrow_encoder(own_models, own_models / "text_encoders/captioner")
    marker = np.frombuffer(b'{"format": "awq_w4a16"}', np.uint8)
    layer = {
        "blocks.0.attn.qkv_proj.weight": np.zeros((512, 192), np.int8),
        "blocks.0.attn.qkv_proj.comfy_quant": marker,
    }
    save_file(layer, own_models / "diffusion_models/h3_small.safetensors")
    (own_models / "vae/video_cut.safetensors").write_text("cut short")
    hub.files = {str(path.relative_to(own_models)): path for path in own_models.rglob("*.*")}
    model, root = ("a/b", hub.snapshot) if is_remote else (own_models, own_models)
    assert video(model=model).json()["parts"] == {part: str(root / name) for part, name in FILES.items()}
    assert fetched(hub) == {name for name in FILES.values() if is_remote and "." in name}

    shutil.rmtree(hub.snapshot, ignore_errors=True)
    hub.files.pop(FILES["text_encoder"]).unlink()
    assert video(model=model).refused("captioner", "channels of text", "not parts of one model")
    hub.files.pop(FILES["denoiser"]).unlink()
    assert video(model=model).refused("no H3 denoiser", "h3_small.safetensors", "awq_w4a16")
    assert not fetched(hub)


def test_a_fingerprint_follows_content_and_not_names_or_times(own_models, models, tmp_path):
    def of(part, folder=own_models):
        return _core.fingerprint(part, str(folder / FILES[part]), "")

    assert len({of(part) for part in FILES}) == len(FILES)
    assert all(of(part) == of(part, models) for part in FILES)
    changes = [
        ("denoiser", lambda: flip_last_weight(own_models / FILES["denoiser"])),
        ("video_vae", lambda: (own_models / "vae/config.json").write_text('{"norm_eps": 0.5}')),
        ("audio_vae", lambda: (own_models / "vae/metadata.json").write_text('{"metadata": {}}')),
        ("text_encoder", lambda: (own_models / "text_encoders/preprocessor_config.json").write_text("{}")),
    ]
    for part, change in changes:
        before = of(part)
        change()
        assert of(part) != before, part

    large = tmp_path / "large"
    large.write_bytes(bytes(40 << 20))
    time.sleep(2)  # until the file's times can be trusted
    first = _core.fingerprint_file(str(large), "memo")
    assert len(list((tmp_path / "memo/fingerprints").iterdir())) == 1
    assert _core.fingerprint_file(str(large), "memo") == first
    flip_last_weight(large)
    assert _core.fingerprint_file(str(large), "memo") != first


@pytest.mark.parametrize("output", ["clips", "clips/a.y4m"])
def test_a_batch_keeps_other_clips_and_skips_its_own_wherever_they_are(video, tmp_path, output):
    def batch(prompts, *flags):
        (tmp_path / "p.txt").write_text("\n".join(prompts))
        report = video("--prompts", "p.txt", "-o", output, *flags).json()
        return [clip["prompt"] for clip in report["clips"]], report["skipped"]

    batch(["cat", "dog"])
    before = {path: path.read_bytes() for path in (tmp_path / "clips").iterdir()}
    made, skipped = batch(["bird", "cat", "dog", "cat"], "--skip-existing")
    assert made == ["bird", "cat"]
    assert [name[-8:-4] for name in skipped] == ["0001", "0002"]
    assert batch(["bird", "cat", "dog", "cat"], "--skip-existing")[0] == []
    assert batch(["ship"])[0] == ["ship"]
    assert {path: path.read_bytes() for path in before} == before
    assert len(list((tmp_path / "clips").iterdir())) == 5 * len(before) // 2


def test_skipping_notices_each_input(video, command, own_models, tmp_path):
    command("synth", "h3-tiny-lora", "--layers", 2, "-o", "lora.safetensors")
    Image.new("RGB", (64, 32), "red").save("still.png")

    def again(*flags):
        usual = ["-o", "clip.mp4", "--first-frame", "still.png", "--skip-existing"]
        return video(*usual, *([] if "--lora" in flags else ["--lora", "lora.safetensors"]), *flags, model=own_models)

    made = again().json()
    shutil.copy("lora.safetensors", "copy.safetensors")
    assert again("--lora", "copy.safetensors", "--seed", 0, "--no-cache").json()["skipped"] == ["clip.mp4"]
    for flags in (["--prompt", "a dog"], ["--seed", 1], ["--lora", "lora.safetensors:0.5"], ["--dtype", "bf16"]):
        assert again(*flags).refused("clip.mp4 differs"), flags
    for path in [tmp_path / "lora.safetensors", *(own_models / name for name in FILES.values() if "." in name)]:
        flip_last_weight(path)
        assert again().refused("clip.mp4 differs"), path
        flip_last_weight(path)
    (tmp_path / "clip.mp4").unlink()
    video("--decode", made["latents"], "-o", "clip.mp4", model=own_models).json()
    assert again().json()["skipped"] == ["clip.mp4"]
    Image.new("RGB", (64, 32), "blue").save("still.png")
    assert again().refused("clip.mp4 differs")


def test_skipping_notices_the_config_of_a_linked_lora(video, command, tmp_path):
    command("synth", "h3-tiny-lora", "--layers", 2, "-o", "run/adapter_model.safetensors")
    (tmp_path / "style.safetensors").symlink_to("run/adapter_model.safetensors")
    flags = "-o", "clip.mp4", "--lora", "style.safetensors", "--skip-existing"
    video(*flags).json()
    (tmp_path / "run/adapter_config.json").write_text('{"lora_alpha": 3, "use_rslora": false}')
    assert video(*flags).refused("clip.mp4 differs")


def test_files_beside_an_output_are_replaced_only_if_they_are_its_own(video, models, tmp_path):
    (tmp_path / "song.wav").write_text("my recording")
    (tmp_path / "clip.latents.safetensors").write_text("my latents")
    assert video("-o", "song.y4m").refused("song.wav would be replaced")
    with pytest.raises(halfbyte.Error, match=r"song\.wav would be replaced"):
        halfbyte.load(models).video("a cat", output="song.y4m", **CLIP)
    latents = video().json()["latents"]
    assert video("--decode", latents, "-o", "song.y4m").refused("song.wav would be replaced")
    assert video("--seed", 1).json()["latents"] == latents == "clip.y4m.latents.safetensors"
    assert (tmp_path / "song.wav").read_text() == "my recording"
    assert (tmp_path / "clip.latents.safetensors").read_text() == "my latents"


def test_what_a_folder_declares_is_honoured_or_refused(video, command, own_models):
    def declare(name, **settings):
        (own_models / name).parent.mkdir(exist_ok=True)
        (own_models / name).write_text(json.dumps(settings))

    (own_models / "vae").rename(own_models / "vaes")  # with an index, the first would be one model
    declare("modular_model_index.json", canvas_short_edge=64, canvas_max_pixels=64 * 96)
    declare("scheduler/scheduler_config.json", shift=5)
    report = command("video", own_models, "--prompt", "a", "-o", "a.mp4", "--frames", 5, "--steps", 1, "--json").json()
    assert (report["width"], report["height"], report["shift_video"]) == (96, 64, 5)
    for settings in ({"stochastic_sampling": True}, {"_class_name": "UniPCMultistepScheduler"}):
        declare("audio_scheduler/scheduler_config.json", **settings)
        assert video(model=own_models).refused(*settings, "--sampler")
    assert video("--sampler", "euler", model=own_models).status == 0
    for name, settings in [
        ("processor/preprocessor_config.json", {"resample": 2}),
        ("processor/preprocessor_config.json", {"patch_size": 14}),
        ("vaes/config.json", {"causal_encoder": False}),
        ("vaes/config.json", {"vae_decoder_tiling": 0}),
        ("modular_model_index.json", {"_class_name": "MiniMaxH3ImageModularPipeline"}),
    ]:
        declare(name, **settings)
        assert video("--sampler", "euler", model=own_models).refused(*settings), settings
        (own_models / name).unlink()


def test_an_encoder_that_was_replaced_after_loading_does_not_fill_the_new_ones_cache(own_models, tmp_path):
    pipeline = halfbyte.load(own_models)
    flip_last_weight(shutil.copy(own_models / FILES["text_encoder"], tmp_path / "new"))
    (tmp_path / "new").replace(own_models / FILES["text_encoder"])
    pipeline.video("a cat", **CLIP)
    assert not halfbyte.load(own_models).video("a cat", **CLIP)["text_cached"]
