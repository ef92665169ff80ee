"""Files of data as people have them: read whole, or refused for the true cause."""

import re
import tarfile
import uuid
import zipfile

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import functrain as ft


def read(path):
    return [document.content for document in ft.data.Text(path).documents()]


def test_a_table_with_no_header_is_refused_though_a_row_looks_like_one(tmp_path):
    from openpyxl import Workbook

    rows, book = [["1", "First row"], ["2", "Second row"], ["3", "text"], ["4", "Last row"]], Workbook()
    (tmp_path / "a.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    (tmp_path / "b.csv").write_text("".join(row[1] + "\n" for row in rows))
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "c.xlsx")
    for file in tmp_path.iterdir():
        with pytest.raises(ft.InputError, match="3 could be the header"):
            read(file)
    (tmp_path / "a.csv").write_text("Exported,today\n\nid,text\n1,Only row\n")
    assert read(tmp_path / "a.csv") == ["Only row"]
    (tmp_path / "a.csv").write_text("Reviews, March 2024\nid,text\n1,Only row\n")
    assert read(tmp_path / "a.csv") == ["Only row"]
    (tmp_path / "a.csv").write_text("1,First row\n2,\n3,text\n4,Last row\n")
    with pytest.raises(ft.InputError, match="3 could be the header"):
        read(tmp_path / "a.csv")


def test_a_link_to_a_folder_is_followed_and_one_back_up_is_not(tmp_path):
    for name in ("data", "elsewhere"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(name)
    (tmp_path / "data/part2").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/up").symlink_to(tmp_path)
    (tmp_path / "data/v2").mkdir()
    (tmp_path / "data/v2/b.txt").write_text("once")
    (tmp_path / "data/latest").symlink_to("v2")
    (tmp_path / "data/same").symlink_to(tmp_path / "elsewhere")
    assert read(tmp_path / "data") == ["data", "elsewhere", "once"]
    (tmp_path / "data/part3").symlink_to(tmp_path / "unmounted")
    with pytest.raises(ft.InputError, match="part3 is a link"):
        read(tmp_path / "data")


def test_bytes_that_are_not_text_are_refused_by_kind(tmp_path):
    (tmp_path / "a.txt").write_text("Some text")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "a.txt")
    for name in ("a.zip", "a.xls", "a.pdf", "a.dat"):
        (tmp_path / name).write_bytes(b"AB\0\0CD")
    kinds = {"tar.gz": "an archive", "zip": "an archive", "xls": "a spreadsheet", "pdf": "a document", "dat": "NUL"}
    for suffix, kind in kinds.items():
        with pytest.raises(ft.InputError, match=kind):
            read(tmp_path / f"a.{suffix}")


def test_ordinary_containers_are_read(tmp_path):
    import datasets

    table = pyarrow.table({"text": ["one", "two"]})
    others = {
        "tags": pyarrow.array([[("a", 1)], []], pyarrow.map_(pyarrow.string(), pyarrow.int64())),
        "id": pyarrow.array([uuid.uuid4().bytes] * 2, pyarrow.uuid()),
    }
    pyarrow.parquet.write_table(pyarrow.table({"text": table["text"], **others}), tmp_path / "a.parquet")
    pyarrow.feather.write_feather(table, tmp_path / "a.feather")
    with pyarrow.output_stream(tmp_path / "a.jsonl.zstd", "zstd") as stream:
        stream.write(b'{"text": "one"}\n{"text": "two"}\n')
    assert [read(file) for file in tmp_path.iterdir()] == [["one", "two"]] * 3
    datasets.Dataset.from_dict({"input_ids": [[1, 2], [3]]}).with_format("torch").save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved") == [[1, 2], [3]]


def test_of_two_writers_of_one_folder_the_second_is_refused(corpus, tmp_path):
    tokenizer, refusals = ft.io.load_tokenizer("bytes"), []

    def second(count):
        with pytest.raises(ft.InputError, match="Another process is writing"):
            ft.data.write_shards(str(corpus), tokenizer, tmp_path / "shards")
        refusals.append(count)

    (shard,) = ft.data.write_shards(str(corpus), tokenizer, tmp_path / "shards", on_tokens=second)
    assert refusals and shard.stat().st_size == 1024 + 2 * (corpus.stat().st_size + 1)
    assert [entry.name for entry in tmp_path.iterdir()] == ["shards"]


def workbook_with(file, cell):
    """A workbook of one record, whose question is this XML of a cell."""
    from openpyxl import Workbook

    book = Workbook()
    book.active.append(["question", "answer", "total"])
    book.active.append([123, "Two.", "=1+1"])
    book.save(file)
    with zipfile.ZipFile(file) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    sheet = "xl/worksheets/sheet1.xml"
    parts[sheet], replaced = re.subn(rb'<c r="A2".*?</c>', lambda _: cell.encode(), parts[sheet])
    assert replaced == 1
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return str(file)


@pytest.mark.parametrize("stored", ["<v/>", "<v>0</v>"], ids=["as openpyxl writes it", "as XlsxWriter writes it"])
def test_a_formula_with_no_stored_value_is_refused_where_it_is_read(stored, tmp_path):
    file = workbook_with(tmp_path / "a.xlsx", f'<c r="A2"><f>1+1 is what?</f>{stored}</c>')
    with pytest.raises(ft.InputError, match="row 2: its question is a formula with no stored value"):
        ft.data.read_records(file)
    with pytest.raises(ft.InputError, match="its question is a formula with no stored value"):
        list(ft.data.Text(file, column="question").documents())


@pytest.mark.parametrize("value", ["ab", ""])
def test_a_formula_gives_its_stored_value(value, tmp_path):
    file = workbook_with(tmp_path / "a.xlsx", f'<c r="A2" t="str"><f>"{value}"</f><v>{value}</v></c>')
    assert ft.data.read_records(file)[0].instruction == value


def test_a_huge_cell_is_refused_before_the_workbook_is_opened(tmp_path, monkeypatch):
    text = "a" * (ft.limits.RECORD + (3 << 20))
    file = workbook_with(tmp_path / "a.xlsx", f'<c r="A2" t="inlineStr"><is><t>{text}</t></is></c>')
    monkeypatch.setattr("openpyxl.load_workbook", lambda *_, **__: pytest.fail("openpyxl would hold the cell whole"))
    with pytest.raises(ft.InputError, match="the limit for one record"):
        ft.data.read_records(file)
