"""Helpers that write input files and read them as rows."""

from pathlib import Path

from lit_ctr.sources import ReadOptions, open_source


def write_file(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_rows(rows, columns=None, **options):
    """Return the `columns` of every row as a tuple. `options` are `ReadOptions` arguments."""
    return [
        row
        for chunk in open_source(rows, ReadOptions(**options)).chunks(columns)
        for row in chunk.frame.rows()
    ]


def read_csv_text(text, columns=None, **options):
    return read_rows(write_file("log.csv", text), columns, **options)
