"""`devfw run` on pictures, and its ranking of classes."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from devfw.program import Dim, Method, Program, Ref, Spec, Tree
from tests.files.test_commands import _in_a_scratch_folder, fails, succeeds  # noqa: F401

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def identity(*shape, dtype="float32"):
    spec, leaf = Spec("x", np.dtype(dtype), shape), Tree("leaf")
    Program({"forward": Method("forward", (spec,), (spec,), Tree("dict", (leaf,), ("x",)), leaf, (), (Ref(0),))}).save(
        "m.dfw"
    )
    return "m.dfw"


def seen(model, picture, *options, name="picture.png", **saving):
    picture.save(name, **saving)
    printed = succeeds("run", model, "--input", name, "--output", "out.npz", *options)
    with np.load("out.npz") as saved:
        return saved["out0"], printed


def test_a_picture_is_normalized_as_for_imagenet_and_says_so():
    got, printed = seen(identity(1, 3, 4, 6), Image.fromarray(PIXELS))
    wanted = (PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.testing.assert_allclose(got[0], wanted.transpose(2, 0, 1), atol=1e-6)
    assert "x is the picture picture.png: 6x4, RGB normalized as imagenet, laid out as NCHW." in printed


@pytest.mark.parametrize(
    ("normalize", "wanted"),
    [
        ("none", PIXELS),
        ("0..1", PIXELS / 255),
        ("-1..1", PIXELS / 127.5 - 1),
        ("0,0,1/2", (PIXELS / 255 - [0, 0, 1]) / 2),
    ],
)
def test_other_normalizations(normalize, wanted):
    got, _ = seen(identity(4, 6, 3), Image.fromarray(PIXELS), f"--normalize={normalize}")
    np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_picture_is_turned_upright_and_cropped_without_stretching():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    got, printed = seen(identity(1, 4, 4, 3, dtype="uint8"), Image.fromarray(PIXELS), exif=exif)
    np.testing.assert_array_equal(got[0], np.rot90(PIXELS, -1)[1:5])
    assert "cropped" in printed and "NHWC" in printed


@pytest.mark.parametrize(
    ("picture", "name", "value"),
    [
        (Image.new("L", (9, 9), 70), "a.jpg", 70),
        (Image.new("I;16", (9, 9), 70 * 257), "a.png", 70),
        (Image.new("RGBA", (9, 9), (0, 0, 0, 51)), "a.png", 204),
        (Image.new("LA", (9, 9), (0, 0)), "a.png", 255),
        (Image.new("CMYK", (9, 9), (0, 0, 0, 255)), "a.tiff", 0),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_grey_and_alpha(picture, name, value, channels):
    got, _ = seen(identity(2, channels, 5, 5, dtype="uint8"), picture, name=name)
    np.testing.assert_array_equal(got, np.full((2, channels, 5, 5), value))


def test_an_open_size_is_the_example_or_the_option():
    model = identity(Dim("batch", 4), 3, Dim("h", 8), Dim("w", 8))
    assert seen(model, Image.fromarray(PIXELS))[0].shape == (1, 3, 8, 8)
    assert seen(model, Image.fromarray(PIXELS), "--size", "7x5")[0].shape == (1, 3, 5, 7)


def test_what_does_not_fit_is_explained():
    Image.fromarray(PIXELS).save("a.png")
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:60])
    assert "1 or 3 channels" in fails("run", identity(1, 10), "--input", "a.png")
    assert "cannot read the picture cut.png" in fails("run", identity(3, 4, 4), "--input", "cut.png")
    assert "Did you mean 'imagenet'" in fails("run", "m.dfw", "--input", "a.png", "--normalize", "imagnet")
    assert "WIDTHxHEIGHT" in fails("run", "m.dfw", "--input", "a.png", "--size", "big")
    assert "scores of classes" in fails("run", "m.dfw", "--top", "1")
    Path("labels.txt").write_text("a\nb\n")
    assert "3 classes, and --labels has 2" in fails("run", identity(1, 3), "--labels", "labels.txt")
    assert "cannot read labels" in fails("run", "m.dfw", "--labels", "absent.txt")


@pytest.mark.parametrize("scores", [[0.1, 0.7, 0.2], np.log([0.1, 0.7, 0.2]) + 5])
def test_top_classes_have_their_labels_and_probabilities(scores):
    np.save("scores.npy", np.float32([scores]))
    Path("labels.txt").write_text("cat\r\ndog\r\nowl\r\n")
    Path("config.json").write_text(json.dumps({"id2label": {"2": "owl", "0": "cat", "1": "dog"}}))
    for labels in ("labels.txt", "config.json"):
        printed = succeeds("run", identity(1, 3), "--input", "scores.npy", "--top", 2, "--labels", labels)
        assert printed.splitlines()[1:] == [" 70.00%  dog (class 1)", " 20.00%  owl (class 2)"]
