"""Packing a vision tower's layers. The rest of the tower is small, and stays with transformers."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch.nn.functional import layer_norm

from ....errors import ChatspaceError
from ..architectures import siglip
from ..kernels.team import Team
from ..tower import Tower, find_tower
from .checking import pack_within
from .network import Network, Precision
from .reading import WATCHED, Profile

LARGEST_ERROR = 0.02
"""The mean squared error of the tower's normed output. On SmolVLM, the KL that it adds to replies is a fifth of it."""
PATCHES = 512


class _Reached(Exception):
    pass


def _sample_picture() -> Image.Image:
    """Smooth areas, fine detail, flat areas and text."""
    size = (512, 512)
    fractal = Image.effect_mandelbrot(size, (-0.9, 0.0, -0.5, 0.4), 200)
    picture = Image.merge("RGB", [fractal, Image.radial_gradient("L").resize(size), fractal.rotate(90)])
    drawing = ImageDraw.Draw(picture)
    drawing.rectangle((20, 20, 300, 200), "white")
    drawing.text((30, 40), "Ferries leave at 6:45\nand 12:30, tide allowing.", "black", font_size=22)
    return picture


def _sample_patches(tower: Any, profile: Profile) -> Any:
    """What the encoder is given for some of the sample picture's patches, as [1, patches, width]."""
    picture = _sample_picture().resize([tower.config.image_size] * 2)
    pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1
    found = []

    def stop(_: Any, __: Any, arguments: dict[str, Any]) -> None:
        found.append(arguments["inputs_embeds"])
        raise _Reached

    with tower.encoder.register_forward_pre_hook(stop, with_kwargs=True), contextlib.suppress(_Reached), profile:
        tower(pixel_values=pixels)
    return found[0][:, :: -(-found[0].shape[1] // PATCHES)]


def pack_tower(model: Any, profile: Profile, folder: Path) -> bool:
    """False if the tower has to run in torch."""
    if (tower := find_tower(model)) is None:
        return False
    patches, encoder = _sample_patches(tower, profile), tower.encoder
    encoder.config._attn_implementation = WATCHED
    profile.costs.clear()
    folder.mkdir()

    def normed(x: Any) -> Any:
        return layer_norm(x, x.shape[-1:])

    def float32_output() -> Any:
        return normed(encoder(patches.clone().requires_grad_(torch.is_grad_enabled())).last_hidden_state[0])

    with profile:
        reference = float32_output()

    def pack_with(precision: Precision) -> float:
        net = Network(folder, profile, precision)
        output = siglip.describe(net, encoder)
        net.finish(output.rows, output.width)
        ours = Tower(folder, Team(1)).encode(patches[0].numpy(), lambda _: None)
        return float((normed(torch.from_numpy(ours)) - reference).square().mean())

    def loss() -> Any:
        signs = torch.from_numpy(np.random.default_rng(0).choice(np.array([-1, 1], np.float32), reference.shape))
        return (float32_output() * signs).sum() * (2 / reference.numel()) ** 0.5

    try:
        return pack_within(LARGEST_ERROR, profile, pack_with, loss) <= LARGEST_ERROR
    except ChatspaceError:
        return False
