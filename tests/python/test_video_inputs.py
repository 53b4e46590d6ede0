"""Keyframes and files of prompts, as people save them."""

import numpy as np
import pytest
from PIL import Image

import halfbyte
from halfbyte._media.pictures import read_picture
from halfbyte._video.keyframes import put_on_canvas
from halfbyte._video.prompt_file import read_prompts


@pytest.mark.parametrize(
    ("name", "mode", "stored", "options", "expected"),
    [
        ("half.png", "RGBA", (0, 0, 255, 128), {}, (127, 127, 255)),
        ("grey.png", "LA", (7, 0), {}, (255, 255, 255)),
        ("grey.jpg", "L", 90, {}, (90, 90, 90)),
        ("deep.png", "I;16", 257 * 90, {}, (90, 90, 90)),
        ("palette.png", "P", (9, 8, 7), {}, (9, 8, 7)),
        ("keyed.png", "P", (9, 8, 7), {"transparency": 0}, (255, 255, 255)),
        ("print.jpg", "CMYK", (255, 0, 0, 0), {}, (0, 255, 255)),
        ("bad profile.png", "RGB", (1, 2, 3), {"icc_profile": b"nonsense"}, (1, 2, 3)),
    ],
)
def test_every_kind_of_pixel_becomes_rgb(tmp_path, name, mode, stored, options, expected):
    Image.new(mode, (8, 8), stored).save(tmp_path / name, **options)
    assert read_picture(tmp_path / name).getpixel((3, 3)) == expected


def test_a_photograph_is_turned_upright_before_it_sets_the_canvas(tmp_path):
    pixels = np.zeros((90, 160, 3), np.uint8)
    pixels[:, :80] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held upright: the stored left is the top
    Image.fromarray(pixels).save(tmp_path / "photo.jpg", exif=exif)
    canvas, (first, last) = put_on_canvas(tmp_path / "photo.jpg", None, None, None)
    assert (canvas, first.shape, last) == ((768, 1344), (1344, 768, 3), None)
    assert first[:600].min() > 250 > 5 > first[-600:].max()


def test_a_picture_that_is_cut_short_is_refused(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:500])
    with pytest.raises(halfbyte.Error, match=r"cut\.png cannot be read"):
        read_picture(tmp_path / "cut.png")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("p.txt", "\ufeffa cat \r\n\r\n#2: a dog\u2028runs\r\n", ["a cat", "#2: a dog\u2028runs"]),
        ("p.txt", "one\n\noverall_soundscape: rain\n\n--- \ntwo\n---\n", ["one\n\noverall_soundscape: rain", "two"]),
        ("p.txt", '{"prompt": "a\\nb"}\n', ["a\nb"]),
        ("p.JSONL", '"a"\n\n{"prompt": "b", "seed": 3.0, "steps": null}\n', ["a", "b"]),
        ("p.json", '{"prompt": "a"}\n{"prompt": "b"}', ["a", "b"]),
        ("p.json", '{"prompts": ["a", "b"]}', ["a", "b"]),
        ("p.txt", '[\n  "a",\n  "b"\n]\n', ["a", "b"]),
        ("p.txt", '["Rain"] on a roof\n"b"', ['["Rain"] on a roof', '"b"']),
        ("p.json", '[\n "a",\n {"prompt": "b"}\n]', ["a", "b"]),
    ],
)
def test_prompts_are_read(tmp_path, name, text, expected):
    (tmp_path / name).write_bytes(text.encode())
    assert [entry.prompt for entry in read_prompts(tmp_path / name)] == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", " \n", "holds no prompt"),
        ("p.txt", "one\n\noverall_soundscape: rain\n", "line 3 continues"),
        ("p.csv", "prompt,seed\n", "not from .csv"),
        ("p.jsonl", '"a"\n{"prompt": "b",}', "line 2 is not valid JSON"),
        ("p.jsonl", '{"prompt": "b", "sead": 1}', "unknown key 'sead'"),
        ("p.jsonl", '{"prompt": "b", "seed": "1"}', "must be a whole number"),
        ("p.jsonl", '{"prompt": "b", "steps": NaN}', "must be a whole number"),
        ("p.jsonl", '{"prompt": "b", "name": "../b"}', "plain file name"),
        ("p.jsonl", '"a"\n{"prompt": "b", "name": "0001.mp4"}', "is taken by"),
    ],
)
def test_an_unclear_file_is_refused_with_the_place(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(halfbyte.Error, match=message):
        read_prompts(tmp_path / name)
