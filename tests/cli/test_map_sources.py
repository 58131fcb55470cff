import re
from pathlib import Path

import pytest

from dispatcher.cli.map_sources import Format, find_files, read_items
from dispatcher.errors import InvalidInputError

ROWS = [{"id": "1", "text": "Zoë, 李"}, {"id": "2", "text": 'say "hi"'}]
ONE, TWO = '{"id": "1", "text": "Zoë, 李"}', r'{"id": "2", "text": "say \"hi\""}'
SAVED = {
    "clean.csv": 'id,text\n1,"Zoë, 李"\n2,"say ""hi"""\n',
    "excel.CSV": '\ufeffid;text;;\r\n1;Zoë, 李;;\r\n;;;\r\n2;"say ""hi""";;\r\n',
    "declared.csv": 'sep=;\nid;text\n1;Zoë, 李\n2;say "hi"',
    "typed.csv": '\nid , text\n\n1, "Zoë, 李"\n2, say "hi" \n\n',
    "joined.csv": 'id,text\r1,"Zoë, 李"\rid,text\r2,say "hi"\r',
    "tabs.tsv": 'id\ttext\n1\tZoë, 李\n2\tsay "hi"\n',
    "windows.jsonl": f"\ufeff{ONE}\r\n\r\n{TWO}",
    "pretty.ndjson": f"{ONE}\n{TWO}\n".replace("{", "{\n  "),
    "a list.json": f"\ufeff[{ONE},\r\n{TWO}]",
    "lines.json": f"{ONE}\n{TWO}\n",
}


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_items_however_it_was_saved(tmp_path, name):
    assert read_items(saved(tmp_path, name, SAVED[name])) == ROWS


def test_plain_lines_are_items_and_only_line_ends_divide_them(tmp_path):
    path = saved(tmp_path, "list", "\ufeffone, two \r\n\r\n 007\na\u2028b")
    assert read_items(path) == ["one, two", "007", "a\u2028b"]


def test_a_cell_may_be_long_and_hold_line_breaks(tmp_path):
    long = "x" * 200_000
    assert read_items(saved(tmp_path, "a.csv", f'text\r\n"a;\r\n{long}"\r\n')) == [{"text": f"a;\n{long}"}]


def test_a_format_that_is_given_beats_the_extension(tmp_path):
    assert read_items(saved(tmp_path, "a.csv", "a,b\nc"), Format.LINES) == ["a,b", "c"]


BAD = {
    "latin.csv": ("id\n1\nZoë\n".encode("cp1252"), "line 3: this is not UTF-8"),
    "wide.txt": ("one".encode("utf-16-le"), "not UTF-8"),
    "title.csv": ("Tickets,\nid,text\n1,a\n", "line 2: column 2 ('text') has no name in line 1"),
    "unquoted.csv": ("id,text\n1,a\n2,a, b\n", "line 3: column 3 ('b') has no name"),
    "short.csv": ("id,text\n1,a\nthe end\n", "line 3: 1 of the 2 columns"),
    "twice.csv": ("id,id\n1,2\n", "two columns are named 'id'"),
    "open.csv": ('id,text\n1,"a\n2,b\n', "line 2: a double quote is out of place"),
    "header.csv": ("id,text\n", "no items below its header"),
    "cut.jsonl": ('{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: not valid JSON"),
    "words.jsonl": ("1 2\n", "line 1: more than one value"),
    "nan.jsonl": ('1\n{"a": NaN}', "line 2: NaN is not JSON"),
    "list.jsonl": ("[1, 2]", "--format json"),
    "comma.json": ("[\n1,\n2,\n]", "line 4: not valid JSON"),
    "object.json": ('{"items": [1]}', "expected a JSON list"),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "many.txt": ("x\n" * 100_001, "more than 100,000 items"),
    "book.xlsx": (b"PK", "export it as CSV"),
    "empty.txt": ("\n", "holds no items"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(InvalidInputError, match=f"{name}.*{re.escape(message)}"):
        read_items(saved(tmp_path, name, content))


def test_paths_globs_and_folders_give_each_file_once_and_never_the_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["[id].py", "my src/b.py", "my src/a.py", "my src/deep/c.md", "my src/.env", "my src/out.jsonl"]:
        saved(tmp_path, name, "x")
    found = find_files(["./[id].py", "**/*.py", "my src"], skip=[Path("my src/out.jsonl")])
    assert found == ["[id].py", "my src/a.py", "my src/b.py", "my src/deep/c.md"]
    with pytest.raises(InvalidInputError, match=r"no file matches \*\.rs"):
        find_files(["my src", "*.rs"])
