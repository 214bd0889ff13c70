"""Writes counts, sizes, lists and errors as they appear in messages."""

from collections.abc import Sequence


def plural(count: int, noun: str, plural_form: str | None = None) -> str:
    """Writes a count with its noun, like "1 row" or "1,200 rows". `plural_form` is for irregular nouns."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural_form or noun + 's'}"


def format_bytes(count: float) -> str:
    """Writes a size in binary units, to three digits, like "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 999.5 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.3g} {unit}"


def first_line(error: BaseException, limit: int = 200) -> str:
    """Returns the start of an error's message, short enough to quote inside a message of ours."""
    return str(error).partition("\n")[0][:limit]


def list_some(names: Sequence[object]) -> str:
    """Lists the first few names for a note, and counts the rest."""
    listed = ", ".join(map(repr, names[:8]))
    if len(names) > 8:
        return f"{listed} and {len(names) - 8:,} more"
    return listed
