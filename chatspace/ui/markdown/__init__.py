"""A model's Markdown as HTML in which its text stays text: no tags, no images, no script links."""

from chatspace.ui.markdown.formulas import LATEX_DELIMITERS
from chatspace.ui.markdown.rendering import (
    Growing,
    code_block,
    escape,
    images_in,
    render,
    render_with_images,
    unformatted,
)

__all__ = [
    "LATEX_DELIMITERS",
    "Growing",
    "code_block",
    "escape",
    "images_in",
    "render",
    "render_with_images",
    "unformatted",
]
