"""Writes what a benchmark prints into its place on the benchmarks page, with the command and the machine."""

import contextlib
import io
import re
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def _place(part: str) -> re.Pattern[str]:
    return re.compile(rf"(?<=<!-- bench\.py {part} -->\n).*?(?=<!-- end -->)", re.DOTALL)


@contextlib.contextmanager
def written_to_page(part: str, caption: str, page: Path = PAGE) -> Iterator[None]:
    """Replaces a part's results on the page by what the block prints. A block that fails changes nothing."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        yield
    print(printed.getvalue(), flush=True)
    results = f"\n{printed.getvalue().strip()}\n\n*{caption}*\n\n"
    page.write_text(_place(part).sub(lambda _: results, page.read_text()))
