"""Real photos for benchmarks: the samples that Gradio installs."""

import io
import random
from importlib.util import find_spec
from pathlib import Path

import PIL.Image
import PIL.ImageOps

from engines.parts import Image
from engines.pictures import read_picture

NAMES = ("cheetah1.jpg", "lion.jpg", "tower.jpg", "bus.png", "groot.jpeg")


def photo(name: str, rng: random.Random, size: tuple[int, int] = (1024, 768)) -> Image:
    """A fresh JPEG: each is cut a little differently."""
    folder = Path(find_spec("gradio").origin).parent / "media_assets" / "images"  # type: ignore[union-attr,arg-type]
    pixels = PIL.Image.open(folder / name).convert("RGB")
    file = io.BytesIO()
    PIL.ImageOps.fit(pixels, size, bleed=rng.uniform(0, 0.1), centering=(rng.random(), rng.random())).save(file, "JPEG")
    return read_picture(file.getvalue())
