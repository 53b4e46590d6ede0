"""Clips, animations and stills are read as a player shows them."""

import struct
import zlib
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

import halfbyte
from halfbyte._media import clips
from halfbyte._media.pictures import read_picture

NOISE = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
RATE = 32000


def grey(level, size=(32, 48)):
    return np.full((*size, 3), level, np.uint8)


def write(path, frames, codec="ffv1", form="bgra", *, rate=24, times=None, sound=(), layout="mono", tag=None, **how):
    """`times` are in frames. `sound` is packets as (first sample, int16 [samples, channels]). `tag` edits the track."""
    with av.open(str(path), "w") as container:
        video = container.add_stream(codec, rate=rate, options=how)
        frames = [
            av.VideoFrame.from_ndarray(frame, format="rgba" if frame.shape[2] == 4 else "rgb24")
            if isinstance(frame, np.ndarray)
            else frame
            for frame in frames
        ]
        picture = video.codec_context
        picture.width, picture.height, picture.pix_fmt = frames[0].width, frames[0].height, form
        audio = container.add_stream("pcm_s16le", rate=RATE, layout=layout) if sound else None
        if tag:
            tag(video)
        for time, frame in zip(times or range(len(frames)), frames, strict=True):
            frame.pts, frame.time_base = time, 1 / Fraction(rate)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        for start, samples in sound:
            packet = av.Packet(samples.astype("<i2").tobytes())
            packet.stream, packet.time_base, packet.pts, packet.dts = audio, Fraction(1, RATE), start, start
            container.mux(packet)
    return path


def shown(path):
    return np.stack(list(clips.frames(path)))


def test_tags_need_not_be_utf8(tmp_path):
    path = write(
        tmp_path / "a.mov", [NOISE], "png", "rgb24", tag=lambda video: video.metadata.update(handler_name="cafe")
    )
    assert b"cafe" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    np.testing.assert_array_equal(shown(path), [NOISE])


def levels(path):
    return [np.mean(frame) for frame in clips.frames(path)]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_the_display_matrix_turns_and_mirrors(tmp_path, turns, is_mirrored):
    def tag(video):
        video.set_display_rotation(90 * turns, hflip=is_mirrored)

    expected = np.rot90(NOISE, turns)[:, :: -1 if is_mirrored else 1]
    np.testing.assert_array_equal(shown(write(tmp_path / "a.mov", [NOISE], "png", "rgb24", tag=tag)), [expected])


def test_an_orientation_that_only_the_first_frame_states_holds_for_all(tmp_path):
    plain = write(tmp_path / "plain.mp4", [NOISE] * 4, "libx264", "yuv420p")
    with av.open(str(plain)) as source, av.open(str(tmp_path / "a.mp4"), "w") as target:
        track = target.add_stream_from_template(source.streams.video[0])
        turn = av.BitStreamFilterContext("h264_metadata=display_orientation=insert:rotate=90", source.streams.video[0])
        for packet in source.demux():
            for turned in turn.filter(packet if packet.size else None):
                turned.stream = track
                target.mux(turned)
    np.testing.assert_array_equal(shown(tmp_path / "a.mp4"), np.rot90(shown(plain), axes=(1, 2)))


def test_a_slanted_clip_is_refused(tmp_path):
    with pytest.raises(halfbyte.Error, match=r"a\.mov .* not a right angle"):
        shown(write(tmp_path / "a.mov", [NOISE], "png", "rgb24", tag=lambda video: video.set_display_rotation(30)))


def test_anamorphic_pixels_are_widened_before_they_are_turned(tmp_path):
    def tag(video):
        video.codec_context.sample_aspect_ratio = Fraction(2)
        video.set_display_rotation(90)

    assert shown(write(tmp_path / "a.mp4", [NOISE], "libx264", "yuv420p", tag=tag)).shape == (1, 96, 32, 3)


@pytest.mark.parametrize("suffix", ["avi", "mp4", "mkv", "ts", "flv", "h264"])
def test_b_frames_come_once_each_from_any_container(tmp_path, suffix):
    path = write(
        tmp_path / f"a.{suffix}", [grey(8 * i) for i in range(30)], "libx264", "yuv420p", qp="5", b_strategy="0"
    )
    np.testing.assert_allclose(levels(path), 8 * np.arange(30), atol=2)


@pytest.mark.parametrize("rate", [10, 16, Fraction(24000, 1001), 25, 48, 60])
def test_each_frame_is_what_the_screen_shows_in_its_middle(tmp_path, rate):
    path = write(tmp_path / "take:1.mkv", [grey(4 * i) for i in range(round(rate))], rate=rate)
    assert levels(path) == [4 * (-(-(2 * k + 1) * rate // 48) - 1) for k in range(24)]


@pytest.mark.parametrize(("rate", "count", "expected"), [(25, 40, 39), (30, 48, 39), (24, 38, 38), (240, 1, 1)])
def test_a_frame_counts_if_it_starts_before_the_clip_ends(tmp_path, rate, count, expected):
    assert len(levels(write(tmp_path / "a.mkv", [NOISE] * count, rate=rate))) == expected


def test_a_variable_rate_holds_each_frame_until_the_next(tmp_path):
    path = write(tmp_path / "a.mkv", [grey(i) for i in range(4)], times=[5, 6, 10, 12])
    assert levels(path) == [0, 1, 1, 1, 1, 2, 2, 3]


def test_a_stream_may_change_its_size_but_not_run_backwards(tmp_path):
    def joined(second_start):
        parts = [
            write(tmp_path / "part.ts", [grey(level, size)] * 20, "libx264", "yuv420p", times=times).read_bytes()
            for level, size, times in [(50, (32, 48), range(9, 29)), (200, (64, 64), range(second_start, 99)[:20])]
        ]
        (tmp_path / "a.ts").write_bytes(b"".join(parts))
        return tmp_path / "a.ts"

    np.testing.assert_allclose(levels(joined(29)), [50] * 20 + [200] * 20, atol=2)
    with pytest.raises(halfbyte.Error, match="timestamps jump back"):
        levels(joined(3))


def test_interlaced_fields_are_shown_apart(tmp_path):
    frames = [grey(40 * i, (64, 64)) for i in range(6)]
    for frame in frames:
        frame[::2] += 20
    pixels = shown(write(tmp_path / "a.mp4", frames, "libx264", "yuv420p", rate=12, qp="5", x264opts="bff=1"))
    assert len(pixels) == 12
    assert pixels[2:-2].std(axis=(1, 2, 3)).max() < 2  # woven, it is 10
    np.testing.assert_allclose(pixels[2:-2].mean(axis=(1, 2, 3)), 20 * np.arange(2, 10), atol=3)


@pytest.mark.parametrize(
    ("width", "weights", "options"),
    [
        (64, (0.299, 0.114), {}),
        (1280, (0.2126, 0.0722), {}),
        (1280, (0.299, 0.114), {"colorspace": "smpte170m"}),
        (64, (0.2126, 0.0722), {"colorspace": "bt709", "color_range": "pc"}),
    ],
)
def test_the_matrix_and_the_range_are_as_tagged_or_else_as_usual_for_the_size(tmp_path, width, weights, options):
    (red, green, blue), (k_red, k_blue) = np.array((200, 40, 30)) / 255, weights
    luma = k_red * red + (1 - k_red - k_blue) * green + k_blue * blue
    black, luma_span, chroma_span = (0, 255, 255) if "color_range" in options else (16, 219, 224)
    chroma = np.array([(blue - luma) / (1 - k_blue), (red - luma) / (1 - k_red)]) / 2
    planes = np.round([black + luma_span * luma, *(128 + chroma_span * chroma)]).astype(np.uint8)
    frame = av.VideoFrame.from_ndarray(np.tile(planes[:, None, None], (1, 32, width)), format="yuv444p")
    path = write(tmp_path / "a.mp4", [frame], "libx264", "yuv444p", qp="0", **options)
    np.testing.assert_allclose(shown(path)[0, 0, 0], (200, 40, 30), atol=1)


def test_hdr_is_tone_mapped(tmp_path):
    # HLG's black, 18% grey, reference white and peak; then BT.709's red at the level of that white.
    colours = [(0, 0, 0), (97, 97, 97), (191, 191, 191), (255, 255, 255), (167, 60, 29)]
    pixels = np.array(colours, np.uint8)[None].repeat(32, 0).repeat(8, 1)
    tags = {"color_trc": "arib-std-b67", "color_primaries": "bt2020"}
    (frame,) = shown(write(tmp_path / "a.mp4", [pixels], "libx264rgb", "rgb24", qp="0", **tags))
    black, mid, white, peak, red = frame[0, ::8].astype(int)
    assert max(black) < 4 < 100 < mid[0] < 120 < 205 < white[0] < 230 < 250 < min(peak)
    assert np.ptp(white) <= 1
    assert red[1] < red[0] / 3  # read as SDR it is more washed out, at 0.36

    Image.fromarray(pixels).save(tmp_path / "a.png")
    data, chunk = (tmp_path / "a.png").read_bytes(), b"cICP\x09\x12\x00\x01"
    chunk = struct.pack(">I", 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (tmp_path / "a.png").write_bytes(data[:33] + chunk + data[33:])
    np.testing.assert_array_equal(read_picture(tmp_path / "a.png"), frame)


def test_hdr10_gives_back_the_mid_tones_that_it_was_made_from(tmp_path):
    # Grey, skin, sky and foliage, put into BT.2020 and PQ by ITU-R BT.2087 and BT.2100, with white at 203 nits.
    colours = np.array([(118, 118, 118), (150, 110, 90), (98, 122, 147), (87, 108, 67)])
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    power = ((colours / 255) ** 2.4 @ to_bt2020.T * 0.0203) ** 0.1593017578125
    signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    pixels = (signal * 255).round().astype(np.uint8)[None].repeat(32, 0).repeat(8, 1)
    tags = {"color_trc": "smpte2084", "color_primaries": "bt2020"}
    (frame,) = shown(write(tmp_path / "a.mp4", [pixels], "libx264rgb", "rgb24", qp="0", **tags))
    np.testing.assert_allclose(frame[0, ::8], colours, atol=3)  # one step of 8-bit PQ is two of SDR


@pytest.mark.parametrize(
    ("name", "codec", "form"),
    [("a.mkv", "ffv1", "bgra"), ("a.webm", "libvpx-vp9", "yuva420p"), ("a.mov", "prores_ks", "yuva444p10le")],
)
def test_a_transparent_clip_is_on_white(tmp_path, name, codec, form):
    pixels = np.zeros((32, 48, 4), np.uint8)
    pixels[16:, :, 3] = 128
    frames = shown(write(tmp_path / name, [pixels] * 2, codec, form))
    np.testing.assert_allclose(frames[:, [4, 28], 4], [[[255] * 3, [127] * 3]] * 2, atol=2)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "avif"])
def test_an_animation_is_a_clip(tmp_path, suffix):
    first, *rest = (Image.fromarray(grey(level)) for level in (10, 90, 200))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=rest, duration=[80, 170, 40], lossless=True)
    np.testing.assert_allclose(levels(tmp_path / f"a.{suffix}"), [10, 10, 90, 90, 90, 90, 200], atol=1)


@pytest.mark.parametrize("name", ["pages.tiff", "preview.mpo"])
def test_further_pages_are_no_animation(tmp_path, name):
    Image.fromarray(grey(10)).save(tmp_path / name, save_all=True, append_images=[Image.fromarray(grey(200))])
    assert levels(tmp_path / name) == [10]


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize("orientation", [2, 6])
def test_exif_is_applied_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    expected = np.rot90(NOISE, -1) if orientation == 6 else ImageOps.mirror(Image.fromarray(NOISE))
    np.testing.assert_array_equal(shown(tmp_path / f"a.{suffix}"), [expected])


@pytest.mark.parametrize(
    ("name", "pixels", "options", "expected"),
    [
        ("a.tiff", np.float32([0, 0.2, 1.01]), {}, [0, 51, 255]),
        ("a.tiff", np.uint16([0, 257 * 51, 65535]), {}, [0, 51, 255]),
        ("a.png", np.uint16([0, 257 * 51, 1000]), {"transparency": 1000}, [0, 51, 255]),
        ("a.tiff", np.float32([0, 51, 255]), {}, "from 0 to 255"),
        ("a.tiff", np.float32([0, np.nan]), {}, "nan"),
        ("a.tiff", np.int32([0, 51, 255]), {}, "32-bit integers"),
    ],
)
def test_deep_pixels_are_scaled_or_refused(tmp_path, name, pixels, options, expected):
    Image.fromarray(pixels[None]).save(tmp_path / name, **options)
    if isinstance(expected, str):
        with pytest.raises(halfbyte.Error, match=expected):
            read_picture(tmp_path / name)
    else:
        assert np.asarray(read_picture(tmp_path / name))[0, :, 1].tolist() == expected


def test_a_tiff_of_floating_point_colour_is_scaled_or_refused(tmp_path):
    def tiff(pixels):
        data = pixels.astype("<f4").tobytes()
        sizes = {256: 48, 257: 32, 259: 1, 262: 2, 273: 20, 277: 3, 278: 32, 279: len(data)}
        tags = sorted([(258, 3, 3, 8), (339, 3, 3, 14), *((tag, 4, 1, value) for tag, value in sizes.items())])
        head = b"II*\0" + struct.pack("<I6H", 20 + len(data), 32, 32, 32, 3, 3, 3)
        table = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", *tag) for tag in tags) + bytes(4)
        (tmp_path / "a.tiff").write_bytes(head + data + table)
        return tmp_path / "a.tiff"

    np.testing.assert_allclose(shown(tiff(NOISE / 255)), [NOISE], atol=1)
    with pytest.raises(halfbyte.Error, match="from 0 to 255"):
        shown(tiff(NOISE))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64), "HEIC"),
        (b"v/1\x01" + bytes(64), "OpenEXR"),
        (b"\xff\x0a" + bytes(64), "JPEG XL"),
        (b"ffconcat version 1.0\nfile b.mkv\n", "cannot be read"),
        (b"", "cannot be read"),
    ],
)
def test_what_is_no_clip_of_its_own_is_refused(tmp_path, data, message):
    write(tmp_path / "b.mkv", [NOISE])
    (tmp_path / "a.mp4").write_bytes(data)
    with pytest.raises(halfbyte.Error, match=message):
        shown(tmp_path / "a.mp4")


@pytest.mark.parametrize(
    ("first_frame", "packets", "jitter"),
    [
        (0, range(50), 0),
        (0, range(50), 200),
        (0, range(10, 40), 0),
        (6, range(70), 0),
        (0, [*range(5), *range(20, 50)], 0),
        (0, [k for k in range(50) if k % 7 != 3], 0),
    ],
    ids=["whole", "jitter", "late", "early", "dropout", "lost packets"],
)
def test_sound_stays_in_step_with_the_frames(tmp_path, first_frame, packets, jitter):
    track = np.random.default_rng(1).integers(-9000, 9000, (70, 640))
    sound = [(640 * k + jitter * (k % 3), track[k]) for k in packets]
    path = write(tmp_path / "a.mkv", [NOISE] * 24, times=range(first_frame, first_frame + 24), sound=sound)
    heard = (track * np.isin(range(70), packets)[:, None]).reshape(-1)[first_frame * RATE // 24 :][:RATE] / 32768
    np.testing.assert_array_equal(clips.sound(path, RATE, 1), [heard, heard])


def test_an_avis_sound_starts_with_its_first_frame(tmp_path):
    track = np.arange(RATE)
    path = write(tmp_path / "a.avi", [NOISE] * 24, "libx264", "yuv420p", sound=[(0, track)])
    np.testing.assert_array_equal(clips.sound(path, RATE, 1)[0], track / 32768)


@pytest.mark.parametrize("suffix", ["mov", "mkv"])  # the second does not name its channels
def test_surround_is_mixed_down_without_clipping(tmp_path, suffix):
    # Each of 5.1's channels in turn, and then all. ITU-R BS.775 adds the centre and a surround at -3 dB, and no LFE.
    track = np.vstack([np.eye(6), np.ones(6)]).repeat(1000, 0) * 32000
    path = write(tmp_path / f"a.{suffix}", [NOISE] * 6, "libx264", "yuv420p", sound=[(0, track)], layout="5.1")
    side = np.sqrt(0.5)
    mix = np.array([[1, 0, side, 0, side, 0], [0, 1, side, 0, 0, side]]) / (1 + 2 * side)
    np.testing.assert_allclose(clips.sound(path, RATE, 7000 / RATE)[:, :7000], mix @ track.T / 32768, atol=1e-4)


def with_tracks(path, codecs, spoil=lambda packet, index: packet):
    """A second of a tone in each track, at 0.5 in the first and 0.25 in the second."""
    with av.open(str(path), "w") as container:
        tracks = [container.add_stream(codec, rate=RATE, layout="mono") for codec in codecs]
        for number, track in enumerate(tracks, 1):
            tone = np.sin(np.arange(RATE, dtype=np.float32) / 10)[None] / 2**number
            frame = av.AudioFrame.from_ndarray(tone, format="fltp", layout="mono")
            frame.sample_rate, frame.pts, frame.time_base = RATE, 0, Fraction(1, RATE)
            for index, packet in enumerate([*track.encode(frame), *track.encode(None)]):
                spoil(packet, index)
                container.mux(packet)
    return path


def test_spatial_audio_yields_to_the_stereo_beside_it(tmp_path):
    def as_spatial(path):
        path.write_bytes(path.read_bytes().replace(b"alac", b"apac"))
        return path

    heard = clips.sound(as_spatial(with_tracks(tmp_path / "a.mov", ["alac", "pcm_s16le"])), RATE, 1)
    assert heard.max() == pytest.approx(0.25, abs=1e-3)
    with pytest.raises(halfbyte.Error, match="no decoder for its sound"):
        clips.sound(as_spatial(with_tracks(tmp_path / "b.mov", ["alac"])), RATE, 1)


def test_a_damaged_packet_is_a_gap(tmp_path):
    def spoil(packet, index):
        if index == 3:
            packet.update(bytes(packet.size))

    whole = clips.sound(with_tracks(tmp_path / "a.mkv", ["flac"]), RATE, 1)[0]
    heard = clips.sound(with_tracks(tmp_path / "b.mkv", ["flac"], spoil), RATE, 1)[0]
    (lost,) = np.nonzero(heard != whole)
    assert 0 < len(lost) <= np.ptp(lost) + 1 <= 4608  # FLAC's longest block
    assert not heard[lost].any()
