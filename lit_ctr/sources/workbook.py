"""Excel and OpenDocument workbooks."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from lit_ctr.sources.delimited import DelimitedFile
from lit_ctr.sources.file import ReadOptions, wrap_read_errors
from lit_ctr.sources.source import format_names


class Workbook(DelimitedFile):
    """Reads the first visible sheet that has at least two rows and columns, by converting it to TSV."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        import fastexcel

        super().__init__(path, replace(options, separator="\t", quoted=True))
        with wrap_read_errors("a workbook", self.name):
            workbook = fastexcel.read_excel(path)
            self._sheet_names = workbook.sheet_names
            sheets = [
                workbook.load_sheet(name, header_row=None, dtypes="string") for name in self._sheet_names
            ]
            tables = {sheet.name: sheet.to_polars() for sheet in sheets if sheet.visible == "visible"}
            self._sheet_name = max(tables, key=lambda name: min(_drop_empty_columns(tables[name]).shape) > 1)
            numbers = workbook.load_sheet(self._sheet_name, header_row=None, dtypes="float").to_polars()
        table = pl.DataFrame(list(map(_restore_precision, tables[self._sheet_name], numbers, strict=True)))
        table = _drop_empty_columns(table)[options.skip_lines :]
        self._text = table.write_csv(include_header=False, separator="\t")

    def open_text(self) -> Any:
        if len(self._sheet_names) > 1:
            self._log_once(
                f"read only the sheet {self._sheet_name!r} of {format_names(self._sheet_names, 5)}"
            )
        return io.StringIO(self._text)


def _drop_empty_columns(table: pl.DataFrame) -> pl.DataFrame:
    return pl.DataFrame([column for column in table if column.count()])


def _restore_precision(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """Reformat the `numbers` that are rounded in `text`, with Excel's 15 significant digits.

    fastexcel formats a number with nine decimals, so that 1e-12 becomes "0".
    """
    rounded_indices = (text.cast(pl.Float64, strict=False) != numbers).arg_true()
    if rounded_indices.is_empty():
        return text
    return text.scatter(rounded_indices, [f"{number:.15g}" for number in numbers[rounded_indices]])
