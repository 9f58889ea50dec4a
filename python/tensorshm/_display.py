"""How a mapping of tensors looks at a prompt and in a notebook. No tensor's bytes are read."""

import html
from collections.abc import Callable

from . import _core
from ._errors import Error

_MOST_LINES = 20
_MOST_TABLE_ROWS = 500
_MOST_KEY_LETTERS = 120


def _describe(
    open_native: Callable[[], _core.TensorMap], most: int
) -> tuple[list[tuple[str, ...]], str]:
    """The first tensors' rows, and words for those that are left out."""
    rows: list[tuple[str, ...]] = []
    try:
        native = open_native()
        keys = native.keys()
        for key in keys[:most]:
            tensor = native.tensor(key)
            shown = repr(key[:_MOST_KEY_LETTERS]) + "..." * (len(key) > _MOST_KEY_LETTERS)
            rows.append((shown, str(tensor.shape), tensor.dtype, tensor.device))
    except Error:  # It is closed, or this is a forked child.
        return [], ""
    return rows, f"and {len(keys) - most} more" if len(keys) > most else ""


def as_text(title: str, open_native: Callable[[], _core.TensorMap]) -> str:
    rows, rest = _describe(open_native, _MOST_LINES)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "<" + "\n  ".join(filter(None, [title, *lines, rest])) + ">"


def as_html(title: str, open_native: Callable[[], _core.TensorMap]) -> str:
    def row_of(tag: str, cells: tuple[str, ...]) -> str:
        parts = (f'<{tag} style="text-align:left">{html.escape(it)}</{tag}>' for it in cells)
        return f"<tr>{''.join(parts)}</tr>"

    rows, rest = _describe(open_native, _MOST_TABLE_ROWS)
    head = row_of("th", ("key", "shape", "dtype", "device"))
    body = "".join(row_of("td", it) for it in rows) + (row_of("td", (rest,)) if rest else "")
    # Notebooks would read what lies between two dollar signs as a formula.
    return (
        f'<table class="tex2jax_ignore mathjax_ignore"><caption>{html.escape(title)}</caption>'
        f"<thead>{head}</thead><tbody>{body}</tbody></table>"
    )
