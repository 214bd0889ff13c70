"""Turns the section that a task describes as plain data into HTML."""

from collections.abc import Iterable
from typing import assert_never

from rnnjax._src.report.charts import line_chart
from rnnjax._src.report.page import shaded_table, table, tag
from rnnjax._src.tasks.report_section import Block, Heading, LineChart, Paragraph, Table, Verbatim


def render_section(blocks: Iterable[Block]) -> list[str]:
    """Returns the HTML of each block."""
    return [_render(block) for block in blocks]


def _render(block: Block) -> str:
    match block:
        case Heading():
            return tag("h2", block.text)
        case Paragraph():
            return tag("p", block.text)
        case Verbatim():
            return tag("pre", block.text)
        case Table():
            return shaded_table(block.rows) if block.shaded else table(block.rows)
        case LineChart():
            return line_chart(block)
    assert_never(block)
