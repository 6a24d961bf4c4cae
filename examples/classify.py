"""Classify a picture with the pretrained microsoft/resnet-50, on the best device here.

pip install ".[examples]"
python examples/classify.py [PICTURE] [--device DEVICE] [--precision fp16]
"""

import argparse
import math
import statistics
import sys
import time

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

import devfw

SIDE = 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # Of ImageNet, on which the model was trained.


def draw_a_clock() -> Image.Image:
    """The default picture, which needs no download."""
    picture = Image.new("RGB", (640, 640), "lightsteelblue")
    pen = ImageDraw.Draw(picture)

    def point(hours: float, radius: float) -> tuple[float, float]:
        angle = hours / 12 * math.tau
        return 320 + radius * math.sin(angle), 320 - radius * math.cos(angle)

    pen.ellipse((70, 70, 570, 570), fill="white", outline="black", width=16)
    for minute in range(60):
        pen.line([point(minute / 5, 212), point(minute / 5, 228)], "black", 3)
    for hour in range(1, 13):
        pen.text(point(hour, 178), str(hour), "black", ImageFont.load_default(52), anchor="mm")
    for hours, length, width, color in ((10.15, 110, 14, "black"), (1.8, 165, 9, "black"), (7, 190, 3, "red")):
        pen.line([point(hours, -20), point(hours, length)], color, width)
    return picture


def to_pixels(picture: Image.Image) -> np.ndarray:
    """The centre of the picture, as the model saw its training set: float32 [1, 3, 224, 224]."""
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    opaque = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")).convert("RGB")
    centre = ImageOps.fit(opaque, (SIDE, SIDE), Image.Resampling.BICUBIC, bleed=1 / 16)
    return ((np.asarray(centre) / 255 - MEAN) / DEVIATION).astype(np.float32).transpose(2, 0, 1)[None].copy()


def why_no_gpu() -> str | None:
    try:
        gpu = devfw.Target.from_device("vulkan:0")
    except devfw.DeviceError as error:
        return str(error).splitlines()[0]
    return f"{gpu} is only a software driver." if gpu.attrs["device_type"] == "software" else None


def classify(pixels: np.ndarray, device: str | None, precision: str | None) -> None:
    from transformers import AutoModelForImageClassification

    module = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    with devfw.compile(module, (pixels,), device=device, precision=precision) as model:
        seconds = []
        while len(seconds) < 3 or sum(seconds) < 2:  # A GPU takes a second or two to reach its full clock.
            start = time.perf_counter()
            scores = model(pixels).logits[0]
            seconds.append(time.perf_counter() - start)
    odds = np.exp(scores - scores.max())
    for label in np.argsort(-scores)[:5]:
        print(f"{odds[label] / odds.sum():6.1%}  {module.config.id2label[label]}")
    print(f"device: {model.target}")
    print(f"time: {statistics.median(seconds[len(seconds) // 2 :]) * 1000:.2f} ms a picture")
    if model.device.type == "cpu" and (reason := why_no_gpu()):
        print(f"No GPU was used: {reason} `devfw doctor` says what to do.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify a picture with ResNet-50.")
    parser.add_argument("picture", nargs="?", help="by default, a drawing of a clock")
    parser.add_argument("--device", help="such as vulkan:0 or cpu; by default, the best one")
    parser.add_argument("--precision", help="native, fp32 or fp16")
    arguments = parser.parse_args()
    try:
        picture = Image.open(arguments.picture) if arguments.picture else draw_a_clock()
        classify(to_pixels(picture), arguments.device, arguments.precision)
    except (OSError, devfw.Error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
