"""Matplotlib figures in one style. They stay out of pyplot, so they change no backend and need no closing."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib
from matplotlib.figure import Figure


@contextlib.contextmanager
def styled() -> Iterator[None]:
    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 9, "text.usetex": False}
    style |= {"axes.spines.top": False, "axes.spines.right": False}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|constrained_layout")  # a browser has fonts of its own
        yield


class Picture(Figure):
    """A notebook shows it even where pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        with styled():
            self.savefig(content, format="png", dpi=90)
        return content.getvalue()


@contextlib.contextmanager
def drawing(height: float) -> Iterator[Picture]:
    with styled():
        yield Picture(figsize=(9.5, height), layout="constrained")
