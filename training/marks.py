"""Draws the demo's images: brushed plates with nine classes of surface mark, and their boxes."""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

CLASSES = ("scratch", "dent", "crack", "stain", "hole", "rust", "chip", "bubble", "weld")
MARK_SIDE = 128  # A mark is drawn at this size, then scaled and rotated.


def _create_polygon(
    rng: np.random.Generator, corner_count: int, roughness: float
) -> list[tuple[float, ...]]:
    angles = np.linspace(0, 2 * np.pi, corner_count, endpoint=False)
    radii = 56 * (1 - roughness * rng.random(corner_count))
    return list(zip(64 + radii * np.cos(angles), 64 + radii * np.sin(angles), strict=True))


def _draw_mark(name: str, rng: np.random.Generator) -> Image.Image:
    mark = Image.new("RGBA", (MARK_SIDE, MARK_SIDE))
    draw = ImageDraw.Draw(mark)
    if name == "scratch":
        for _ in range(rng.integers(1, 4)):
            end_ys = 64 + rng.integers(-12, 13, 2)
            draw.line(
                [(6, end_ys[0]), (122, end_ys[1])], (245, 245, 245, 240), int(rng.integers(3, 6))
            )
    elif name == "dent":
        draw.ellipse((10, 10, 118, 118), (60, 60, 66, 110))
        draw.arc((10, 10, 118, 118), 180, 340, (20, 20, 24, 210), 16)
        draw.arc((10, 10, 118, 118), 0, 160, (250, 250, 250, 200), 12)
        mark = mark.filter(ImageFilter.GaussianBlur(4))
    elif name == "crack":
        path = zip(np.linspace(6, 122, 9), 64 + rng.integers(-20, 21, 9), strict=True)
        draw.line(list(path), (15, 15, 15, 245), int(rng.integers(3, 7)))
    elif name == "stain":
        draw.polygon(_create_polygon(rng, 16, 0.35), (35, 60, 115, 140))
        mark = mark.filter(ImageFilter.GaussianBlur(3))
    elif name == "hole":
        draw.ellipse((8, 8, 120, 120), (8, 8, 10, 255), (205, 205, 205, 255), 7)
    elif name == "rust":
        for x, y in np.clip(rng.normal(64, 24, (170, 2)), 10, 118):
            color = (int(rng.integers(135, 195)), int(rng.integers(55, 95)), 25, 220)
            draw.ellipse((x - 6, y - 6, x + 6, y + 6), color)
    elif name == "chip":
        draw.polygon(_create_polygon(rng, 6, 0.45), (238, 234, 220, 255), (45, 45, 45, 255), 4)
    elif name == "bubble":
        draw.ellipse((8, 8, 120, 120), (215, 232, 240, 70), (240, 250, 255, 235), 6)
        draw.ellipse((34, 30, 56, 50), (255, 255, 255, 250))
    else:
        for x in range(4, 96, 13):
            draw.ellipse((x, 46, x + 30, 82), (165, 150, 105, 255), (55, 45, 35, 255), 3)
    return mark


def _draw_plate(width: int, height: int, rng: np.random.Generator) -> Image.Image:
    tone = rng.uniform(95, 175) + rng.uniform(-12, 12, 3)
    light = np.linspace(*rng.uniform(-25, 25, 2), width)[None, :, None]
    brushing = rng.normal(0, rng.uniform(0, 5), (height, 1, 1))
    grain = rng.normal(0, rng.uniform(0, 4), (height, width, 1))
    return Image.fromarray(np.clip(tone + light + brushing + grain, 0, 255).astype(np.uint8))


def draw_image(
    width: int, height: int, class_ids: list[int], rng: np.random.Generator, scale: float = 1.0
) -> tuple[Image.Image, np.ndarray]:
    """Return an image and its boxes, as rows of (x1, y1, x2, y2, class). Marks never overlap."""
    image = _draw_plate(width, height, rng)
    boxes: list[tuple[int, ...]] = []
    for class_id in class_ids:
        side = scale * np.exp(rng.uniform(np.log(24), np.log(130)))
        mark = _draw_mark(CLASSES[class_id], rng)
        mark = mark.resize((int(side), int(side * rng.uniform(0.75, 1))), Image.Resampling.LANCZOS)
        mark = mark.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR, expand=True)
        mark = mark.crop(mark.getchannel("A").point(lambda alpha: 255 * (alpha > 40)).getbbox())
        for _ in range(30 if mark.width < width and mark.height < height else 0):
            x, y = int(rng.integers(width - mark.width)), int(rng.integers(height - mark.height))
            right, bottom = x + mark.width, y + mark.height
            if all(x > box[2] or right < box[0] or y > box[3] or bottom < box[1] for box in boxes):
                image.paste(mark, (x, y), mark)
                boxes.append((x, y, right, bottom, class_id))
                break
    return image, np.array(boxes, np.float32).reshape(-1, 5)
