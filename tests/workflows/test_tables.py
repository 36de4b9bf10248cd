import io
import json

import openpyxl
import pandas as pd
import pytest

from pykeen_itoe_unibi.workflows import tables
from pykeen_itoe_unibi.workflows.tables import write_tsv, write_xlsx

PATH = [["é", "r", 'a "b"\t']]
TABLE = pd.DataFrame(
    {
        "label": ["<r>&</r>", None, "nan"],
        "score": [0.5, float("nan"), float("-inf")],
        "rank": pd.array([123456789, None, 2], dtype="Int64"),
        "path": [PATH, None, []],
    }
)


def test_missing_values_are_empty_and_lists_are_json(tmp_path):
    write_tsv([TABLE], text := io.StringIO())
    rows = [line.split("\t") for line in text.getvalue().splitlines()[1:]]
    assert json.loads(path := rows[0][3]) == PATH
    assert rows == [["<r>&</r>", "0.5", "123456789", path], [""] * 4, ["nan", "-inf", "2", "[]"]]
    write_xlsx([TABLE], tmp_path / "a.xlsx")
    rows = list(openpyxl.load_workbook(tmp_path / "a.xlsx").active.values)[1:]
    assert rows == [("<r>&</r>", 0.5, 123456789, path), (None,) * 4, ("nan", "-inf", 2, "[]")]


@pytest.mark.parametrize(("row_count", "expected"), [(0, [[]]), (4, [[0, 1], [2, 3]]), (5, [[0, 1], [2, 3], [4]])])
def test_rows_beyond_the_sheet_limit_continue_on_a_new_sheet(row_count, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_MAX_SHEET_ROWS", 3)
    table = pd.DataFrame({"index": range(row_count)})
    write_xlsx([table[:3], table[3:]], tmp_path / "a.xlsx")
    sheets = [[value for (value,) in sheet.values] for sheet in openpyxl.load_workbook(tmp_path / "a.xlsx")]
    assert sheets == [["index", *rows] for rows in expected]


def test_oversized_cell_is_rejected_and_a_failure_keeps_the_old_file(tmp_path):
    def generate_until_interrupted():
        yield TABLE
        raise KeyboardInterrupt

    file = tmp_path / "a.xlsx"
    write_xlsx([pd.DataFrame({"label": ["x" * 32_767], "score": [1]})], file)
    with pytest.raises(ValueError, match="Row 2, column 1 has 32,768"):
        write_xlsx([pd.DataFrame({"label": ["x" * 32_768]})], file)
    with pytest.raises(KeyboardInterrupt):
        write_xlsx(generate_until_interrupted(), file)
    assert list(openpyxl.load_workbook(file).active.values)[1] == ("x" * 32_767, 1)
    assert list(tmp_path.iterdir()) == [file]
