"""A picture as a model's input, and a classifier's scores as labels."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from devfw.errors import InputError
from devfw.ir.dtypes import FLOATS, INT8, Array
from devfw.program import Dim, Spec
from devfw.program.loose import ANY_SHAPE, is_loose
from devfw.support.wording import cause, counted, suggestion

if TYPE_CHECKING:
    from PIL.Image import Image

# Each is the means and the deviations of pixels that run from 0 to 1.
NORMALIZATIONS = {
    "imagenet": "0.485,0.456,0.406/0.229,0.224,0.225",
    "0..1": "0/1",
    "-1..1": "0.5/0.5",
    "none": f"0/{1 / 255}",
}
_USUAL_SIZE = 224


class Preparation(NamedTuple):
    """The options for pictures. `size` is for a model that leaves it open."""

    normalize: str = "imagenet"
    size: str | None = None


def open_picture(path: Path) -> Image | None:
    """The picture the right way up, or None if the file is none."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    formats = [name for name in Image.ID if name != "EPS"]  # Pillow would hand that to Ghostscript.
    try:
        with Image.open(path, formats=formats) as picture:
            return ImageOps.exif_transpose(picture)
    except UnidentifiedImageError:
        return None
    except Exception as error:  # Each of Pillow's decoders has its own.
        raise InputError(f"cannot read the picture {path}: {cause(error)}") from error


def _layout(spec: Spec) -> str:
    """The axes of the input: batch, channels, height and width."""
    shape = spec.shape
    layouts = {4: ("NCHW", "NHWC"), 3: ("CHW", "HWC")}.get(len(shape), ())
    fixed = [layout for layout in layouts if shape[layout.index("C")] in (1, 3)]
    found = fixed or [layout for layout in layouts if isinstance(shape[layout.index("C")], Dim)]
    if shape != ANY_SHAPE and not found:
        sizes = ", ".join(size.name if isinstance(size, Dim) else str(size) for size in shape)
        raise InputError(
            f"the input {spec.name!r} is [{sizes}], and a picture needs a height, a width and 1 or 3 channels"
        )
    return found[0] if found else "NCHW"


def _sizes(spec: Spec, layout: str, wanted: str | None) -> dict[str, int]:
    sizes = {"N": 1, "C": 3, "H": _USUAL_SIZE, "W": _USUAL_SIZE}
    for axis, size in zip(layout, spec.shape, strict=False):
        if not is_loose(size):
            sizes[axis] = size if isinstance(size, int) else max(size.min, 1) if axis == "N" else size.example
    if wanted is not None:
        parts = wanted.lower().split("x")
        if len(parts) > 2 or not all(part.isdecimal() and 0 < int(part) <= 2**14 for part in parts):
            raise InputError(f"--size is a number of pixels or WIDTHxHEIGHT, not {wanted!r}")
        sizes.update(W=int(parts[0]), H=int(parts[-1]))
    if not all(sizes.values()):
        raise InputError(f"the input {spec.name!r} is empty, and has no room for a picture")
    return sizes


def _opaque(picture: Image, mode: str) -> Image:
    from PIL import Image

    if picture.mode.startswith("I"):  # Grey of 16 bits, which `convert` would clip.
        picture = Image.fromarray((np.asarray(picture) >> 8).clip(0, 255).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert(mode)


def _mean_and_deviation(normalize: str, channels: int) -> list[Array]:
    try:
        parts = [np.array(part.split(","), float) for part in NORMALIZATIONS.get(normalize, normalize).split("/")]
        if (
            len(parts) != 2
            or any(len(x) not in (1, 3) or not np.isfinite(x).all() for x in parts)
            or not parts[1].all()
        ):
            raise ValueError
    except ValueError:
        raise InputError(
            f"--normalize is a name, or MEAN/STD such as {NORMALIZATIONS['imagenet']}, not {normalize!r}. "
            + suggestion(normalize, NORMALIZATIONS)
        ) from None
    return [x.mean() if channels == 1 else x for x in parts]


def as_input(picture: Image, spec: Spec, preparation: Preparation) -> tuple[Array, str]:
    """The array, and what was done to get it."""
    from PIL import Image, ImageOps

    layout = _layout(spec)
    sizes = _sizes(spec, layout, preparation.size)
    mode, size = "L" if sizes["C"] == 1 else "RGB", (sizes["W"], sizes["H"])
    mean, deviation = _mean_and_deviation(preparation.normalize, sizes["C"])
    pixels = np.atleast_3d(np.asarray(ImageOps.fit(_opaque(picture, mode), size, Image.Resampling.BICUBIC)))
    if spec.dtype in FLOATS:
        values = (pixels / 255 - mean) / deviation
        scaling = "from 0 to 255" if preparation.normalize == "none" else f"normalized as {preparation.normalize}"
    else:
        shift = 128 if spec.dtype == INT8 else 0
        values, scaling = pixels.astype(int) - shift, f"from {-shift} to {255 - shift}"
    values = np.broadcast_to(values, (sizes["N"], *values.shape)) if "N" in layout else values
    array = np.ascontiguousarray(np.moveaxis(values, -1, layout.index("C")), spec.dtype)
    steps = [
        *(["put on white"] if picture.has_transparency_data else []),
        *(["cropped about its centre"] if picture.width * size[1] != picture.height * size[0] else []),
        *([f"resized to {size[0]}x{size[1]}"] if picture.size != size else []),
        *([f"repeated {sizes['N']} times"] if sizes["N"] > 1 else []),
        f"{'grey' if mode == 'L' else mode} {scaling}",
    ]
    return array, f"{picture.width}x{picture.height}, {', '.join(steps)}, laid out as {layout}"


def read_labels(path: Path) -> list[str]:
    """One a line. Or JSON: a list, a table by number, or a config of transformers."""
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() != ".json":
            return [line.strip() for line in text.rstrip().splitlines()]
        table = json.loads(text)
        if isinstance(table, dict):
            table = table.get("id2label", table)
            table = [table[str(index)] for index in range(len(table))]
        return [str(label[-1] if isinstance(label, list) else label) for label in table]
    except (LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot read labels from {path}: {getattr(error, 'strerror', None) or cause(error)}"
        ) from error


def ranking(scores: Array, count: int, labels: Sequence[str] | None) -> Iterator[str]:
    """The best classes of each row. Scores that are not probabilities yet go through a softmax."""
    classes = [size for size in scores.shape[scores.ndim > 1 :] if size != 1]
    if len(classes) != 1 or not scores.size:
        raise InputError(f"--top needs scores of classes, and the first output has the shape {list(scores.shape)}")
    if labels is not None and len(labels) != classes[0]:
        raise InputError(f"the model scores {classes[0]} classes, and --labels has {counted(len(labels), 'label')}")
    rows = scores.reshape(-1, classes[0]).astype(np.float64)
    for number, row in enumerate(rows):
        with np.errstate(all="ignore"):
            weights = row if row.min() >= 0 and abs(row.sum() - 1) < 0.01 else np.exp(row - row.max())
            chances = weights / weights.sum()
        if len(rows) > 1:
            yield f"row {number}:"
        for at in np.argsort(-row, kind="stable")[:count]:
            share = f"{chances[at]:>7.2%}" if scores.dtype in FLOATS else f"{row[at]:>7.0f}"
            yield f"{share}  {f'class {at}' if labels is None else f'{labels[at]} (class {at})'}"
