"""Matplotlib figures in one style. They stay out of pyplot, so they change no backend and need no closing."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from rnnjax._src.base.process import ignored_warnings, shared_by_threads

_STYLE: dict[Any, Any] = {  # matplotlib's own type for its keys is private
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "date.converter": "concise",
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@shared_by_threads
@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Applies the style to whatever is drawn or saved inside. Text is never read as mathematics."""
    with matplotlib.rc_context(_STYLE), ignored_warnings("Glyph|constrained_layout"):  # a browser has its own fonts
        yield


class Picture(Figure):
    """A figure that a notebook shows even where pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        with styled():
            self.savefig(content, format="png", dpi=90)
        return content.getvalue()


@contextlib.contextmanager
def drawing(height: float) -> Iterator[Picture]:
    """Gives an empty figure as wide as a page, and so many inches high, to draw on in the style."""
    with styled():
        yield Picture(figsize=(9.5, height), layout="constrained")
