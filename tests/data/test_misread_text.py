"""A file is read right, or else refused with what is wrong with it. It is never read as other text."""

import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pytest
import zstandard
from data_support import saved, table

from minigpt import UserError
from minigpt.data.formats import read_file

RECORDS = [{"id": number, "text": f"Row {number**3} of många."} for number in range(20_000)]
TEXTS = [record["text"] for record in RECORDS]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


@pytest.fixture
def read(tmp_path):
    def documents(name, content, text_column=None, encoding=None):
        return [piece.text for piece in read_file(saved(tmp_path / name, content), text_column, encoding)]

    return documents


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("text,label,note\nHello, world,pos,\n", 2),
        ("text,label,note\nHello, world,pos,\nBye,neg,\n", 2),
        ("text,label,note\nBye,neg,short\nIt cost 1,000 yen,pos,\n", 3),
        ("text,label,note\nIt cost 1,000 yen,pos,\nBye,neg,\n", 2),
        ("text,label,note\nBye,neg\nHello, world,pos\n", 3),
        ("text,label,note\nHello, world,pos\nBye,neg\n", 2),
        ("text,label,\nBye,neg,\nHello, world,pos\n", 3),
        ("author,text,note\nHomer,Sing,\nAusten, Jane,It is a truth,\n", 3),
        ("id,text\n1,Dear Sir\n2,Dear Madam,\n", 3),
        ("text;label;note\nBye;neg;\nHello;world;pos;\n", 3),
        ("text\tlabel\tnote\nBye\tneg\t\nHello\tworld\tpos\t\n", 3),
    ],
)
def test_a_delimiter_outside_quotes_never_cuts_a_text(content, line, read):
    with pytest.raises(UserError, match=f"a.csv, line {line}: .*belongs in double quotes"):
        read("a.csv", content)


@pytest.mark.parametrize(
    "content",
    [
        'text,label,note\n"Hello, world",pos,,\nBye,neg,short,\n',
        'text,label,note\n"Hello, world",pos\nBye,neg,short\n',
        'text,label,note,,\n"Hello, world",pos,,,\nBye,neg,short,,\n',
        'text,completion\n"Hello, world", and all\nBye, for now\n',
        'text, label, note\n"Hello, world", pos\nBye, neg, short\n',
    ],
)
def test_empty_cells_and_spaces_that_cut_nothing_are_read(content, read):
    assert read("a.csv", content) == ["Hello, world", "Bye"]


@pytest.mark.parametrize("delimiter", [",", ";", "\t", ", "])
@pytest.mark.parametrize("order", ["id text", "text label", "label text", "id text label", "text label note"])
@pytest.mark.parametrize("between", [[], ["Second", "Third"]])
def test_a_stray_quote_never_swallows_rows(between, order, delimiter, read):
    lines = [delimiter.join(order.split())]
    for number, text in enumerate(["First", '"It was late', *between, 'a nail of 5"', "Last"]):
        cells = {"id": str(number), "text": text, "label": ["pos", "neg"][number % 2], "note": ""}
        lines.append(delimiter.join(cells[name] for name in order.split()))
    for name in ("a.csv", "a.tsv"):
        with pytest.raises(UserError, match=f"{name}, line 3: a quotation mark .* look like rows"):
            read(name, "\n".join(lines))


def test_a_quote_that_was_never_closed_is_found_beside_others_that_were(read):
    with pytest.raises(UserError, match="line 4: a quotation mark"):
        read("a.csv", 'id,text\n1,"Two,\nlines"\n2,"Well, it was late\n3,Second\n\n4,a nail of 5"\n')


@pytest.mark.parametrize(
    "text",
    [
        "Roses are red,\nViolets are blue,",
        "Roses, red\nViolets, blue",
        "def f(a):\n\treturn g(a,a)",
        "a\n\n",
        "GONZALO:\nSir,--",
    ],
)
@pytest.mark.parametrize("delimiter", ",\t")
def test_a_cell_of_several_lines_is_not_taken_for_rows(text, delimiter, read):
    for rows in ([["by", "text"], ["Anon", text]], [["text", "by"], [text, "Anon"]]):
        assert read("a.csv", table(rows, delimiter=delimiter)) == [text]


def test_a_cell_may_look_like_rows_in_a_file_that_plainly_quotes(read):
    scores = "The scores\n2,3\n4,5"
    assert read("a.csv", table([["id", "text"], [1, scores]], quoting=csv.QUOTE_ALL)) == [scores]
    texts = ["Two\nlines"] * 10 + [scores]
    assert read("a.csv", table([["id", "text"], *enumerate(texts)])) == texts


@pytest.mark.parametrize(
    "texts",
    [
        ['"Hello," she said', '"Unclosed'],
        ['"Hello"', 'She said "hi" twice'],
        ['"It was late', "Second", 'a nail of 5"', 'She said "hi" twice'],
        ['x = ""', '"Unclosed'],
    ],
)
def test_a_tsv_file_that_shows_that_it_does_not_quote_keeps_its_marks(texts, read, capsys):
    content = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert read("a.tsv", content) == read("a.csv", content) == texts
    assert capsys.readouterr().err == ""


def test_quotes_in_two_cells_of_a_tsv_file_do_not_join_them(read):
    assert read("a.tsv", 'text\treply\tlabel\tnote\n"Hi\tBye"\tpos\t\n') == ['"Hi']


def test_a_tsv_file_that_quotes_is_not_read_with_its_marks_for_one_bad_cell(read):
    content = table([["id", "text"], [1, 'She said "hi"']], delimiter="\t")
    with pytest.raises(UserError, match="line 3: a quoted cell does not end"):
        read("a.tsv", content + '2\t"Cut sho')


COMPRESSORS = {"zst": zstandard.compress, "ZST": zstandard.compress, "GZ": gzip.compress}


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("stem", ["a", "a*[1]", "a::b", "file:a"])
def test_a_compressed_file_is_read_under_any_name(stem, suffix, read):
    assert read(f"{stem}.jsonl.{suffix}", COMPRESSORS[suffix](b'{"text": "a"}')) == ["a"]


def test_every_frame_of_a_zst_file_is_read(read):
    frames = zstandard.compress(JSON_LINES[:100_001]) + zstandard.compress(JSON_LINES[100_001:])
    assert read("a.jsonl.zst", frames) == TEXTS


@pytest.mark.parametrize("name", ["a.txt.zst", "a.jsonl.zst"])
@pytest.mark.parametrize("end", [10, -2000, -1])
def test_a_zst_file_that_is_cut_short_is_refused(name, end, read):
    with pytest.raises(UserError, match=f"cannot read .*{name}.* whole"):
        read(name, zstandard.compress(JSON_LINES)[:end])


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_an_undecodable_byte_is_located_in_a_compressed_file(suffix, read):
    content = COMPRESSORS[suffix](JSON_LINES + b'"\xe5r"')
    with pytest.raises(UserError, match=f"line 20001: .*offset {len(JSON_LINES) + 1} "):
        read(f"a.jsonl.{suffix}", content)
    assert read(f"a.jsonl.{suffix}", content, encoding="cp1252") == [*TEXTS, "år"]


def zipped(*names):
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "words")
    return output.getvalue()


@pytest.mark.parametrize("encoding", [None, "cp1252"])
@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("a.pdf", b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n", "a PDF"),
        ("a.txt", b"%PDF-1.1\n1 0 obj\n", "a PDF"),
        ("a.pdf.gz", gzip.compress(b"%PDF-1.7\n"), "a PDF"),
        ("a.rtf", rb"{\rtf1\ansi Hello}", "an RTF"),
        ("a.DOCX", zipped("word/document.xml"), "a Word document"),
        ("a.xlsx", zipped("xl/workbook.xml"), "an Excel workbook"),
        ("a.epub", zipped("mimetype"), "an EPUB"),
        ("a.doc", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0", "a Microsoft Office"),
        ("a.txt.zip", zipped("a.txt", "b.txt"), "a zip archive"),
        ("a.csv", zipped("a.csv"), "a zip archive"),
        ("a.tar.gz", gzip.compress(tarfile.TarInfo("a.txt").tobuf()), "a tar archive"),
        ("a.jsonl", zstandard.compress(b"{}"), "compressed with Zstandard"),
        ("a.txt", lzma.compress(b"words"), "compressed with xz"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n", "a Git LFS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_text_is_named_for_what_it_is(name, content, what, encoding, read):
    with pytest.raises(UserError, match=f"{name} is {what}") as refusal:
        read(name, content, encoding=encoding)
    assert "--encoding" not in str(refusal.value)


@pytest.mark.parametrize("text", ["PAR1 is a receptor.", "%PDF files", "PK and PD", "x" * 257 + "ustard"])
def test_text_that_starts_a_little_like_another_format_is_text(text, read):
    assert read("a.txt", text) == [text]


@pytest.mark.parametrize("column", [None, "text"])
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "wrapper",
    [
        {"data": RECORDS[:3]},
        {"version": "1.1", "tags": ["a"], "data": RECORDS[:3]},
        {"data": TEXTS[:3]},
        {"data": {"rows": RECORDS[:3]}},
    ],
)
def test_rows_inside_a_json_wrapper_are_named_as_such(wrapper, indent, column, read):
    with pytest.raises(UserError, match=r"a wrapper with its rows inside 'data'.*JSON Lines"):
        read("a.json", json.dumps(wrapper, indent=indent), text_column=column)


@pytest.mark.parametrize("count", [1, 2])
def test_records_that_are_spread_over_lines_are_named_as_such(count, read):
    with pytest.raises(UserError, match="line 1: a JSON object is spread over several lines"):
        read("a.json", "\n".join(json.dumps(record, indent=2) for record in RECORDS[:count]))


def test_several_records_with_lists_are_no_wrapper(read):
    with pytest.raises(UserError, match="line 1: it is not plain which column"):
        read("a.jsonl", '{"turns": ["a", "b"]}\n' * 2)
