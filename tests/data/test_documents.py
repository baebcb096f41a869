"""Text and tables, as editors and spreadsheets save them."""

import csv
import io

import pytest

from otx.api.errors import InputError
from otx.data.documents import csv_delimiter, read_table, read_text
from otx.data.splitting.groups import group_names

TABLES = {
    "commas in the names": [["filename", "tench, Tinca tinca", "shark, man-eater, Carcharodon"], ["a.png", "0", "1"]],
    "decimal commas": [["filename", "x", "y"], ["a.png", "0,25", "0,5"], ["b.png", "1,5", "2,5"]],
    "short rows": [["filename", "group", "note"], ["a.png", "p1"], ["b.png", "p2", "blurred"]],
    "apostrophes": [["filename", "group"], ["a's.png", "'t Hart"], ["b.png", "O'Neil"]],
    "padded with NUL": [["filename", "group"], ["a.png", "p1\0"], ["b.png", "Doe, J"]],
    "windows paths": [["filename", "group"], ["C:\\data\\a.png", "p1"], ["C:\\data\\b.png", "x\\"]],
}


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_the_same_with_any_separator(tmp_path, name, delimiter, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(TABLES[name])
    (tmp_path / "a.csv").write_bytes(text.getvalue().encode())
    header, rows = read_table(tmp_path / "a.csv", "filename")
    assert [header, *(row for _, row in rows)] == TABLES[name]


@pytest.mark.parametrize("lines", [[], ["score"], ["score", "0.5"]])
def test_a_table_of_one_column_or_none_has_the_usual_separator(lines):
    assert csv_delimiter(lines) == ","


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_short_text_with_symbols_is_not_misread(tmp_path, caplog, encoding):
    (tmp_path / "classes.txt").write_bytes("cat\n90°\n5€\n".encode(encoding))
    assert read_text(tmp_path / "classes.txt") == "cat\n90°\n5€\n"
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


def test_a_groups_table_in_an_unknown_encoding_names_the_cause(tmp_path):
    (tmp_path / "groups.csv").write_bytes("image,group\na.png,、".encode("shift-jis"))
    with pytest.raises(InputError, match=r"groups\.csv.*Give a CSV file in UTF-8"):
        group_names([], str(tmp_path / "groups.csv"))
