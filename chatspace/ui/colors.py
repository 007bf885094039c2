"""The owner's one colour, as the shades that the page needs in order to stay readable."""

from PIL import ImageColor

Color = tuple[int, ...]

WHITE, BLACK = (255, 255, 255), (0, 0, 0)
LIGHT_WASH, DARK_WASH = (244, 244, 245), (34, 34, 39)
"""The backgrounds in page.css that are hardest to read on."""
LEAST_CONTRAST = 4.5
"""WCAG's level AA for text."""


def _luminance(color: Color) -> float:
    linear = [
        value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in (c / 255 for c in color)
    ]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def contrast(one: Color, other: Color) -> float:
    darker, lighter = sorted(map(_luminance, (one, other)))
    return (lighter + 0.05) / (darker + 0.05)


def _mixed(color: Color, other: Color, share: float) -> Color:
    return tuple(round(own + (to - own) * share) for own, to in zip(color, other, strict=True))


def _readable(color: Color, background: Color, towards: Color) -> Color:
    shades = (_mixed(color, towards, step / 20) for step in range(21))
    return next(shade for shade in shades if contrast(shade, background) >= LEAST_CONTRAST)


def _written(color: Color) -> str:
    return "#" + bytes(color).hex()


def styles(name: str) -> str:
    """Buttons get the colour itself, and links the nearest shade that can be read."""
    color = ImageColor.getrgb(name)[:3]
    ink = max(WHITE, BLACK, key=lambda ink: contrast(ink, color))
    light, dark = _readable(color, LIGHT_WASH, BLACK), _readable(color, DARK_WASH, WHITE)
    return (
        f"body, body.dark {{ --button: {_written(color)}; --button-ink: {_written(ink)}; --accent: {_written(light)}; }}"
        f"body.dark {{ --accent: {_written(dark)}; }}"
    )


def palette(name: str) -> dict[str, str]:
    """From light to dark, for Gradio's own components."""
    color = ImageColor.getrgb(name)[:3]
    lighter = {50: 0.95, 100: 0.88, 200: 0.72, 300: 0.5, 400: 0.25, 500: 0}
    darker = {600: 0.15, 700: 0.3, 800: 0.45, 900: 0.6, 950: 0.75}
    return {
        f"c{level}": _written(_mixed(color, towards, share))
        for shares, towards in ((lighter, WHITE), (darker, BLACK))
        for level, share in shares.items()
    }
