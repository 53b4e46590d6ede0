"""Clips that start from another: sources, masks, soundtracks and extensions."""

from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import halfbyte
from halfbyte._video.masks import read_mask
from tiny_video import hub, models, noise, video, write_clip, write_sound

__all__ = ["hub", "models", "video"]  # fixtures
FRAMES = noise(30, 32, 64)
SOUND = np.random.default_rng(0).uniform(-0.3, 0.3, (2, 40000)).astype(np.float32)
HOLE = np.s_[10:30, 40:60]  # within one token, of the two


@pytest.fixture
def make(models, device):
    pipeline = halfbyte.load(models, device=device, threads=1, cache=False)
    write_clip("a.mkv", FRAMES, sound=SOUND)
    return lambda **options: pipeline.video("a cat", **{"steps": 2} | options)


def mask(inside=255, outside=0):
    levels = np.full(FRAMES.shape[1:3], outside, np.uint8)
    levels[HOLE] = inside
    return levels


def latents(make, **options):
    return load_file(make(output="out.y4m", **options)["latents"])


def test_what_a_mask_keeps_comes_back_unchanged(make):
    made = make(source="a.mkv", mask=mask())
    assert made["pixels"].shape == FRAMES.shape
    changed = (made["pixels"] != FRAMES).any(axis=(0, 3))
    assert np.array_equal(changed, mask() > 0)
    assert np.array_equal(made["waveform"], SOUND)

    one, other = (latents(make, source="a.mkv", mask=mask(), seed=seed) for seed in (1, 2))
    expected = np.zeros((2, 4), bool)
    expected[:2, 2:4] = True
    assert np.array_equal((one["video"] != other["video"]).any(axis=(0, 1, 2)), expected)
    assert np.array_equal(one["audio"], other["audio"])


def test_masks_as_editors_save_them_agree():
    Image.fromarray(mask()).convert("1").save("bits.png")
    Image.fromarray(np.dstack([FRAMES[0], mask(0, 255)])).save("hole.png")
    Image.fromarray(np.dstack([mask()] * 4)).save("strokes.png")
    write_clip("moving.mkv", np.broadcast_to(mask()[..., None], FRAMES.shape).copy())
    stray = np.dstack([mask()] * 3 + [mask(255, 255)])
    stray[0, 0, 3] = 0
    files = ("bits.png", "hole.png", "strokes.png", "moving.mkv")
    for given in (*files, mask() > 0, mask()[..., None] / 255, stray, Image.open("hole.png")):
        assert (read_mask(given, 39, (64, 32)) == mask()).all()
    soft = np.dstack([mask()] * 4)
    soft[10:30, 39] = 128  # a grey edge, from blending with the clear layer's black
    assert np.array_equal(read_mask(soft, 39, (64, 32))[0] > 127, mask() > 0)


def test_masks_that_could_mean_either_part_are_refused():
    with pytest.raises(halfbyte.Error, match="either could be meant"):
        read_mask(np.dstack([mask(), mask(0), mask(0), mask()]), 5, (64, 32))
    layers = [Image.fromarray(np.dstack([np.roll(mask(), shift, 1)] * 4)) for shift in range(3)]
    layers[0].save("moving.png", save_all=True, append_images=layers[1:], duration=100)
    with pytest.raises(halfbyte.Error, match="has transparency"):
        read_mask("moving.png", 5, (64, 32))


def test_a_guide_at_the_end_of_a_source_is_on_its_last_frame(make):
    one, other = (latents(make, source="a.mkv", steps=1, guides=[(FRAMES[0], frame)]) for frame in (-1, 29))
    assert np.array_equal(one["video"], other["video"])
    with pytest.raises(halfbyte.Error, match="39 frames that were sampled, not its clip's 30"):
        make(extend="out.latents.safetensors")


def test_a_batch_replaces_no_entry_s_input_and_a_flag_goes_where_it_applies(video):
    Path("b").mkdir()
    write_clip("a.mkv", FRAMES[:5])
    Path("b/night.mp4").write_bytes(own := Path("a.mkv").read_bytes())
    Path("p.jsonl").write_text('{"prompt": "x", "name": "night"}\n{"prompt": "y", "source": "b/night.mp4"}')
    assert video("--prompts", "p.jsonl", "-o", "b").refused("b/night.mp4 is an input of this batch")
    assert Path("b/night.mp4").read_bytes() == own
    clips = video("--prompts", "p.jsonl", "-o", "c", "--strength", 0.25).json()["clips"]
    assert [clip.get("strength") for clip in clips] == [None, 0.25]


@pytest.mark.parametrize(
    "options",
    [
        {"source": "a.mkv", "mask_frames": "1-3"},
        {"source": "a.mkv", "strength": "1"},
        {"soundtrack": (SOUND, 32000)},
        {"soundtrack": np.zeros(100, np.int16)},
        {"guides": [("a.mkv", 1.0)]},
        {"references": "a.mkv"},
    ],
)
def test_python_values_of_the_wrong_kind_get_a_message(make, options):
    with pytest.raises(halfbyte.Error, match="must"):
        make(**options)


def test_a_range_of_frames_is_made_anew_with_its_sound(make):
    made = make(source="a.mkv", mask_frames=(9, 14))
    assert np.flatnonzero((made["pixels"] != FRAMES).any(axis=(1, 2, 3))).tolist() == list(range(9, 15))
    seconds = np.flatnonzero((made["waveform"] != SOUND).any(axis=0)) / 32000
    assert [seconds[0], seconds[-1]] == pytest.approx([9 / 24 - 0.05, 15 / 24 + 0.05], abs=1e-3)  # with the fades


def test_strength_leads_from_the_source_to_a_new_clip(make):
    first = latents(make, width=32, height=32, frames=5, seed=1)
    Path("out.latents.safetensors").rename("first.safetensors")
    results = [latents(make, source="first.safetensors", strength=strength) for strength in (1e-5, 0.05, 1.0)]
    fresh = latents(make, width=32, height=32, frames=5)
    for stream in ("video", "audio"):
        distances = [np.abs(result[stream] - first[stream]).mean() for result in results]
        assert distances[0] < 1e-2 * distances[1] < 1e-2 * distances[2]
        assert np.array_equal(results[2][stream], fresh[stream])


def test_a_soundtrack_sets_the_length_stays_and_moves_the_picture(make):
    sound = write_sound("a.wav", 32000, 1, 0.8)
    made = make(soundtrack="a.wav", width=64, height=32)
    assert len(made["pixels"]) == 22
    assert np.array_equal(made["waveform"][:, :25600], np.tile(sound, (2, 1)))
    assert not made["waveform"][:, 25600:].any()
    assert not np.array_equal(make(soundtrack=-sound, width=64, height=32)["pixels"], made["pixels"])


def test_an_extension_holds_its_clip_and_goes_on_from_the_end(make):
    made = make(extend="a.mkv", frames=39)
    assert made["frames"] == len(made["pixels"]) == 30 + 17
    assert made["waveform"].shape[1] == round(47 / 24 * 32000)
    assert np.array_equal(made["pixels"][:30], FRAMES)
    assert np.array_equal(made["waveform"][:, :37866], SOUND[:, :37866])  # until the fade, at the overlap's step 34

    def new_frames(changed):
        frames = FRAMES.copy()
        frames[changed] = 0
        return make(extend={"pixels": frames, "waveform": SOUND}, frames=39)["pixels"][30:]

    assert np.array_equal(new_frames(7), made["pixels"][30:])
    assert not np.array_equal(new_frames(8), made["pixels"][30:])


def test_the_sound_at_the_seam_is_one_run_of_the_decoder(make, models, device):
    made = make(extend="a.mkv", frames=39)["waveform"]
    saved = make(extend="a.mkv", frames=39, output="b.y4m")["latents"]
    with pytest.warns(UserWarning, match="not its clip's 47"):
        decoded = halfbyte.load(models, device=device).decode(saved)
    start = round(8 / 24 * 32000)
    assert np.array_equal(made[:, 39600:], decoded["waveform"][:, 39600 - start :])


def test_an_extension_of_latents_keeps_them_bit_for_bit(make):
    first = latents(make, width=32, height=32, frames=90)
    Path("out.latents.safetensors").rename("first.safetensors")
    made = make(extend="first.safetensors", frames=56, output="b.mp4")
    joined = load_file(made["latents"])
    assert (made["frames"], joined["video"].shape[2], joined["audio"].shape[3]) == (107, 32, 178)
    assert np.array_equal(joined["video"][:, :, :27], first["video"])
    assert np.array_equal(joined["audio"][..., :150], first["audio"])
    with av.open("b.mp4") as container:
        assert container.streams.video[0].frames == 107


def test_a_clip_of_another_size_and_rate_without_sound_is_extended(video):
    write_clip("phone.mkv", noise(20, 50, 70), rate=30)
    report = video("--extend", "phone.mkv", "--frames", 22, "-o", "b.mp4").json()
    assert (report["frames"], report["width"]) == (16 + 22 - 5, 64)
    assert video("--extend", "phone.mkv", "--frames", 22, "-o", "b.mp4", "--skip-existing").json()["skipped"]
    write_clip("phone.mkv", np.concatenate([noise(1, 50, 70), noise(20, 50, 70)[1:]]), rate=30)
    assert video("--extend", "phone.mkv", "--frames", 22, "-o", "b.mp4", "--skip-existing").refused("differs")
    assert video("--extend", "b.mp4", "--frames", 39, "-o", "b.mp4").refused("is an input")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mask black.png", "--mask needs --source"),
        ("--strength 0.5", "--strength needs --source"),
        ("--source a.mkv --strength 1.5", "strength"),
        ("--source a.mkv --strength nan", "strength"),
        ("--source a.mkv --mask black.png", "leaves nothing to make"),
        ("--source a.mkv --mask a.wav", "no picture or clip"),
        ("--source a.mkv --frames 56", "--extend"),
        ("--source a.mkv --mask-frames 9-3", "expected frames such as"),
        ("--source a.mkv --frames 39 --mask-frames 50-60", "the clip has 30"),
        ("--source a.mkv --frames 39 --mask-frames 32-35", "the clip has 30"),
        ("--source a.mkv --frames 39 --guide black.png:30", "the clip has 30"),
        ("--source a.mkv --frames 39 --last-frame black.png", "--guide FILE:-1"),
        ("--source black.png", "--first-frame"),
        ("--source a.wav", "a.wav has no frames"),
        ("--extend a.mkv --frames 22", "--frames must be more"),
        ("--extend a.mkv --soundtrack a.wav", "--soundtrack cannot apply"),
        ("--soundtrack black.png", "has no sound"),
    ],
)
def test_mistakes_are_named(video, flags, words):
    write_clip("a.mkv", FRAMES)
    write_sound("a.wav", 8000, 1, 0.1)
    Image.new("L", (64, 32)).save("black.png")
    assert video(*flags.split()).refused(words)
    assert not list(Path().glob("clip*"))
