"""Streaming TSV and XLSX writers for DataFrames.

Labels are always written as text, a missing value as an empty cell, and a list as JSON.
"""

import io
import json
import math
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
lazy import xlsxwriter

from ..utils import write_atomically

#: The limits of the XLSX format: rows per sheet, and UTF-16 code units per cell.
_MAX_SHEET_ROWS, _MAX_CELL_LENGTH = 2**20, 32_767
_NEEDS_QUOTES = re.compile("[\t\r\n]")


def write_tables(tables: Iterable[pd.DataFrame], xlsx_path: Path | None = None) -> None:
    """Write a command's output.

    :param tables: consecutive chunks of one table.
    :param xlsx_path: the spreadsheet to write, or None to write TSV to standard output.
    """
    return write_xlsx(tables, xlsx_path) if xlsx_path else write_tsv(tables, sys.stdout)


def write_tsv(tables: Iterable[pd.DataFrame], file: TextIO) -> None:
    """Write TSV. Labels are written verbatim, and quoted only if they contain a tab or a line break.

    :param tables: consecutive chunks of one table.
    :param file: the stream to write to.
    """
    for index, table in enumerate(tables):
        if index == 0:
            file.write("\t".join(table.columns) + "\n")
        columns = [_format_cells(_get_cell_values(table[name])) for name in table.columns]
        file.writelines(map("{}\n".format, map("\t".join, zip(*columns, strict=True))))


def _get_cell_values(column: pd.Series) -> np.ndarray:
    """Return a column's values with lists encoded as JSON, shape: (num_rows,)."""
    # NumPy would convert nullable integers to floats.
    values = column.to_numpy(dtype=None if isinstance(column.dtype, np.dtype) else object)
    if values.dtype != object or not pd.api.types.infer_dtype(values).startswith("mixed"):
        return values
    return np.array([json.dumps(x, ensure_ascii=False) if isinstance(x, list | tuple) else x for x in values], object)


def _format_cells(values: np.ndarray) -> list[str]:
    """Format ``values``, shape: (num_rows,), as TSV cells. Each distinct label is formatted only once."""
    if values.dtype.kind == "f":
        return ["" if math.isnan(value) else f"{value:.7g}" for value in values.tolist()]
    codes, uniques = pd.factorize(values)  # a missing value has the code -1
    texts = ['"{}"'.format(x.replace('"', '""')) if _NEEDS_QUOTES.search(x) else x for x in map(str, uniques.tolist())]
    return np.array([*texts, ""], dtype=object)[codes].tolist()


class _UnclosableBuffer(io.BytesIO):
    """After a failure, XlsxWriter leaves its ZipFile open, whose finalizer prints a traceback on a closed buffer."""

    def close(self) -> None:
        """Leave the buffer open."""


def write_xlsx(tables: Iterable[pd.DataFrame], path: Path) -> None:
    """Write a spreadsheet with typed cells, so that the labels ``=1+1`` and ``007`` are not a formula and a number.

    :param tables: consecutive chunks of one table. Rows beyond the limit of a sheet continue on a new sheet.
    :param path: the file, which is replaced atomically.
    """
    with write_atomically(path) as temporary_path:
        options = {"constant_memory": True, "tmpdir": temporary_path.parent, "use_zip64": True}
        workbook = xlsxwriter.Workbook(buffer := _UnclosableBuffer(), options)
        for table in tables:
            if not workbook.worksheets():
                sheet, row_index = workbook.add_worksheet(), 0
                _write_row(sheet, row_index, table.columns)
            for row in zip(*(_get_cell_values(table[name]).tolist() for name in table.columns), strict=True):
                if row_index == _MAX_SHEET_ROWS - 1:
                    sheet, row_index = workbook.add_worksheet(), 0
                    _write_row(sheet, row_index, table.columns)
                row_index += 1
                _write_row(sheet, row_index, row)
        try:
            workbook.close()
        except xlsxwriter.exceptions.XlsxFileError as error:
            raise OSError(f"Could not write {path}: {error}") from error
        temporary_path.write_bytes(buffer.getvalue())


def _write_row(sheet: Any, row_index: int, values: Iterable[Any]) -> None:
    for column_index, value in enumerate(values):
        if not isinstance(value, str):
            if not pd.isna(value):
                sheet.write(row_index, column_index, str(value) if value in (math.inf, -math.inf) else value)
        elif (length := len(value.encode("utf-16-le")) // 2) > _MAX_CELL_LENGTH:
            raise ValueError(
                f"Row {row_index + 1}, column {column_index + 1} has {length:,} characters ({value[:30]!r}...), but "
                f"the limit of a spreadsheet cell is {_MAX_CELL_LENGTH:,}. Omit --xlsx to write TSV, which has none."
            )
        elif value.startswith("<r>") and value.endswith("</r>"):  # XlsxWriter would treat this as rich-text markup
            sheet.write_rich_string(row_index, column_index, value[0], value[1], value[2:])
        else:
            sheet.write_string(row_index, column_index, value)
