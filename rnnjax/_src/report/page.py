"""Builds self-contained HTML. Every function escapes the text that it is given, and a page runs no script."""

import base64
import contextlib
import html
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rnnjax._src.base.log import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ACCENT = "#1f5fbf"
MUTED = "#b9bec7"
_STYLE = """
body {font: 15px/1.5 system-ui, sans-serif; color: #1c1f24; background: #fff; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere}
h2 {margin-top: 2.2rem; font-size: 1.15rem}
pre {white-space: pre-wrap; background: #f4f5f7; padding: .8rem}
img {max-width: 100%}
div {overflow-x: auto}
table {border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal}
th, td {padding: .25rem .8rem; text-align: left; border-bottom: 1px solid #e2e5ea}
"""


def format_value(value: object) -> str:
    """Writes a number as every page and table does: to four digits, or in full from 1,000 on. None is nothing."""
    if value is None:
        return ""
    if not isinstance(value, float):
        return str(value)
    if 999.95 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def tag(name: str, text: str) -> str:
    """Returns an element that holds this text."""
    return f"<{name}>{html.escape(printable(text))}</{name}>"


def table(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns a table with a column for every key that any row has."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    return _table(columns, [[tag("td", format_value(row.get(name))) for name in columns] for row in rows])


def shaded_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns a table in which each count is shaded by its share of its row. All rows have the same keys."""
    lines = []
    for row in rows:
        total = sum(cell for cell in row.values() if isinstance(cell, int))
        lines.append([_shaded(cell, total) if isinstance(cell, int) else tag("td", str(cell)) for cell in row.values()])
    return _table(rows[0] if rows else [], lines)


def _shaded(count: int, total: int) -> str:
    share = count / max(total, 1)
    ink = "; color: #fff" if share > 0.6 else ""
    return f'<td style="background: {ACCENT}{round(255 * share):02x}{ink}">{count:,}</td>'


def _table(columns: Iterable[str], cells: Iterable[Iterable[str]]) -> str:
    lines = [[tag("th", name) for name in columns], *cells]
    body = "".join(f"<tr>{''.join(line)}</tr>" for line in lines)
    return f"<div><table>{body}</table></div>"


@contextlib.contextmanager
def chart(into: list[str], about: str, height: float = 3.6) -> Iterator["Axes"]:
    """Gives axes to draw on, and then appends their picture to `into`, with `about` as its alternative text."""
    from rnnjax._src.report.figures import drawing  # matplotlib takes a while to import

    picture = io.BytesIO()
    with drawing(height) as figure:
        yield figure.subplots()
        figure.savefig(picture, format="svg", dpi=130, metadata={"Date": None})
    into.append(image(picture.getvalue(), about))


def image(svg: bytes, about: str) -> str:
    """Returns an element that holds this picture, with `about` as its alternative text."""
    text = printable(svg.decode())  # XML allows no control character, and a label may hold one
    source = base64.b64encode(text.encode()).decode()
    return f'<img alt="{html.escape(printable(about))}" src="data:image/svg+xml;base64,{source}">'


def folded(title: str, parts: Iterable[str]) -> str:
    """Hides these pieces of HTML under a title, until that is clicked."""
    return f"<details>{tag('summary', title)}{''.join(parts)}</details>"


def card(parts: Iterable[str]) -> str:
    """Wraps HTML for a notebook, which has its own styles and would read text between dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def page(title: str, parts: Iterable[str]) -> str:
    """Returns a whole document from these pieces of HTML."""
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    body = "\n".join([tag("h1", title), *parts])
    return f'<!doctype html>\n<html lang="en">{head}{tag("title", title)}<style>{_STYLE}</style>\n{body}\n</html>\n'
