"""A picture of example images, one labelled row per kind."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from unmask.data.image_dataset import Pixels, resize_and_crop, to_uint8

GRID_COLUMN_COUNT = 10
TILE, GAP, MARGIN = 84, 4, 110


def save_image_grid(path: Path, rows: dict[str, Pixels]) -> None:
    step = TILE + GAP
    sheet = Image.new("RGB", (MARGIN + GRID_COLUMN_COUNT * step, GAP + len(rows) * step), "white")
    for row, (name, images) in enumerate(rows.items()):
        top = GAP + row * step
        ImageDraw.Draw(sheet).text(
            (8, top + TILE // 2), name[:14], "black", anchor="lm", font_size=14
        )
        for column, image in enumerate(images[:GRID_COLUMN_COUNT]):
            sheet.paste(create_thumbnail(image), (MARGIN + column * step, top))
    sheet.save(path)


def create_thumbnail(pixels: Pixels) -> Image.Image:
    image = Image.fromarray(resize_and_crop(to_uint8(pixels), channels=3))
    return ImageOps.contain(image, (TILE, TILE), Image.Resampling.NEAREST)


def save_heat_maps(path: Path, rows: dict[str, tuple[Pixels, Pixels]]) -> None:
    """The first row's images, then each row's under its maps: blue for 0, red for 1."""
    tinted = {"image": next(iter(rows.values()))[0]}
    for name, (images, heat) in rows.items():
        colours = (1.5 - np.abs(4 * heat - np.array([3, 2, 1]))).clip(0, 1)
        tinted[name] = (images.mean(3, keepdims=True) + colours) / 2
    save_image_grid(path, tinted)
