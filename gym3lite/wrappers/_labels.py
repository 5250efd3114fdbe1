"""Write a row's name on its picture."""

from functools import lru_cache

import numpy as np

from gym3lite._values.aliases import Array

_LEAST_HEIGHT = 40  # a label would hide too much of a smaller picture
_HEIGHT_PER_SCALE = 200


def write_label(picture: Array, text: str) -> None:
    """In its top left corner, as far as it fits."""
    height, width, _ = picture.shape
    if height >= _LEAST_HEIGHT:
        label = _drawn(text, max(1, min(height, width) // _HEIGHT_PER_SCALE))[:height, :width]
        picture[: label.shape[0], : label.shape[1]] = label[..., None]


@lru_cache(maxsize=1024)
def _drawn(text: str, scale: int) -> Array:
    """White on black."""
    try:
        from PIL import Image, ImageDraw, ImageFont
    except ImportError:  # the extras bring it, but a viewer can do without
        return np.zeros((0, 0), np.uint8)
    font, text = ImageFont.load_default(), text.encode("latin-1", "replace").decode("latin-1")
    width, height = font.getbbox(text)[2], font.getbbox("Ag")[3]
    image = Image.new("L", (int(width) + 4, int(height) + 2))
    ImageDraw.Draw(image).text((2, 0), text, 255, font)
    return np.asarray(image).repeat(scale, 0).repeat(scale, 1)
