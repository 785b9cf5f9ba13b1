"""Files and folders as people save them are read like clean ones."""

import bz2
import codecs
import csv
import gzip
import json
import lzma
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest
from data_support import documents_in, json_lines, saved, table
from hypothesis import given
from hypothesis import strategies as st

import minigpt
from minigpt.support.errors import UserError

DOCUMENTS = ["Café, at nine.", 'She said "no"; then\nleft.', "Blåbär\tär gott"]
ROWS = [["id", "text"], *enumerate(DOCUMENTS)]
RECORDS = [{"id": str(i), "text": text} for i, text in enumerate(DOCUMENTS)]


CLEAN = {
    ".txt": ("\n".join(DOCUMENTS), ["\n".join(DOCUMENTS)]),
    ".csv": (table(ROWS), DOCUMENTS),
    ".tsv": (table(ROWS, delimiter="\t"), DOCUMENTS),
    ".jsonl": (json_lines(RECORDS), DOCUMENTS),
    ".json": (json.dumps(RECORDS, indent=2), DOCUMENTS),
}
WAYS_OF_SAVING = {
    "clean": ("", str.encode),
    "bom": ("", lambda text: text.encode("utf-8-sig")),
    "crlf": ("", lambda text: text.replace("\n", "\r\n").encode()),
    "cr": ("", lambda text: text.replace("\n", "\r").encode()),
    "utf-16": ("", lambda text: text.replace("\n", "\r\n").encode("utf-16")),
    "utf-16-be": ("", lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be")),
    "utf-32": ("", lambda text: text.encode("utf-32")),
    "gzip": (".gz", lambda text: gzip.compress(text.encode())),
    "bzip2": (".bz2", lambda text: bz2.compress(text.encode())),
    "xz": (".xz", lambda text: lzma.compress(text.encode())),
}


@pytest.mark.parametrize("way", WAYS_OF_SAVING)
@pytest.mark.parametrize("suffix", CLEAN)
def test_files_as_people_save_them_read_like_clean_ones(suffix, way, tmp_path):
    (content, expected), (compression, save) = CLEAN[suffix], WAYS_OF_SAVING[way]
    path = saved(tmp_path / f"mina böcker [1]/ett två{suffix.upper()}{compression}", save(content))
    assert documents_in(path) == documents_in(path.parent) == expected


@pytest.mark.parametrize(
    "content",
    [
        table(ROWS, delimiter=";"),
        table(ROWS, delimiter="|", quoting=csv.QUOTE_ALL),
        "sep=;\n" + table(ROWS, delimiter=";"),
        "My corpus, second edition\n" + table(ROWS),
        "sep=,\n" + table([row[1:] for row in ROWS]),
        "Exported,2024-01-01\n" + table(ROWS),
        "Top 1,000 reviews\n\n" + table(ROWS),
        "Reviews\n" + table([row[1:] for row in ROWS]),
        "My corpus;\n" + table(ROWS, delimiter=";"),
        table(ROWS).replace("text", "TEXT "),
        table(ROWS).replace("text", "Content"),
        table([[], ROWS[0], ["", ""], *ROWS[1:], [], ["", " "]]),
        table([*ROWS[:2], ROWS[0], *ROWS[2:]]),
        table([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
        table([row[1:] for row in ROWS], delimiter=";"),
        table(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    ],
)
def test_tables_as_spreadsheets_lay_them_out(content, tmp_path):
    assert documents_in(saved(tmp_path / "a.csv", content)) == DOCUMENTS


@given(
    texts=st.lists(st.text('a ,;|\t"\né').filter(str.strip), min_size=1), delimiter=st.sampled_from(",;\t")
)
def test_whatever_the_csv_module_writes_is_read_back(texts, delimiter, tmp_path_factory):
    content = table([["id", "text"], *enumerate(texts)], delimiter=delimiter)
    assert documents_in(saved(tmp_path_factory.mktemp("csv") / "a.csv", content)) == texts


def test_a_tsv_file_need_not_quote(tmp_path):
    path = saved(tmp_path / "a.tsv", 'id\ttext\n1\t"Hello," she said\n2\t"Unclosed\n')
    assert documents_in(path) == ['"Hello," she said', '"Unclosed']


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_chat_is_read_once_its_text_is_named(name, tmp_path):
    chats = [{"id": "e3", "turns": [{"by": "a", "value": "Hi"}, {"by": "b", "value": "Bye"}]}] * 2
    path = saved(tmp_path / name, json_lines(chats))
    if name.endswith("parquet"):
        pa.parquet.write_table(pa.Table.from_pylist(chats), path)
    for column in (None, "turns", "turns.text", "id.text"):
        with pytest.raises(
            UserError, match=r"'(turns.value|id)'.*--text-column" if column == "id.text" else r"'turns.value'"
        ):
            documents_in(path, text_column=column)
    assert documents_in(path, text_column="turns.value") == ["Hi\n\nBye"] * 2


def test_a_quoted_tsv_file_may_hold_indented_lines(tmp_path):
    texts = ["def f():\n\treturn 1", 'He said "hi"']
    assert (
        documents_in(saved(tmp_path / "a.tsv", table([ROWS[0], *enumerate(texts)], delimiter="\t"))) == texts
    )


def test_the_only_plain_strings_of_a_parquet_file_are_its_text(tmp_path):
    data = pa.table({"kind": pa.array(["a", "b"]).dictionary_encode(), "poem": [None, "words"]})
    pa.parquet.write_table(data, tmp_path / "a.parquet")
    assert documents_in(tmp_path / "a.parquet") == ["words"]


def test_a_stray_script_and_pictures_leave_a_book_as_it_is(tmp_path):
    for name in ["prepare.py", *(f"{number}.png" for number in range(20))]:
        saved(tmp_path / name, "pass")
    assert documents_in(saved(tmp_path / "input.txt", "words " * 99).parent) == ["words " * 99]


def test_a_very_long_number_beside_the_text_does_no_harm(tmp_path):
    assert documents_in(saved(tmp_path / "a.jsonl", f'{{"n": {"9" * 5000}, "text": "a"}}')) == ["a"]


def test_line_endings_and_characters_may_straddle_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("minigpt.data.textfile.BLOCK", 7)
    for suffix, (content, expected) in CLEAN.items():
        for encoding in ("utf-8", "utf-16"):
            path = saved(
                tmp_path / f"{encoding}{suffix}", (content + " ").replace("\n", "\r\n").encode(encoding)
            )
            assert "".join(documents_in(path)).strip() == "".join(expected)


def test_a_cell_may_hold_a_book(tmp_path):
    book = "word " * 40_000
    assert documents_in(saved(tmp_path / "a.csv", table([["id", "text"], [1, book]]))) == [book]


def test_json_lines_of_any_usual_shape(tmp_path):
    records = ["bare", {"Text": "a\r\nb", "id": "x"}, {"text": None}, {}, {"id": "y", "text": "c\u2028d"}]
    assert documents_in(saved(tmp_path / "a.jsonl", json_lines(records) + "\n \n")) == [
        "bare",
        "a\nb",
        "c\u2028d",
    ]


def test_the_column_is_named_or_is_the_only_one_with_strings(tmp_path):
    assert documents_in(saved(tmp_path / "a.jsonl", '{"n": 1, "dikt": "ord"}')) == ["ord"]
    assert documents_in(saved(tmp_path / "a.csv", "Fråga,text\nhej,hi"), text_column="fråga") == ["hej"]


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrow"])
def test_columnar_formats(name, tmp_path):
    data = pa.table({"id": range(200), "Words": [*DOCUMENTS, None] * 50})
    writer = {
        "a.parquet": pa.parquet.ParquetWriter,
        "a.feather": pa.ipc.new_file,
        "a.arrow": pa.ipc.new_stream,
    }
    path = tmp_path / name
    with writer[name](str(path), data.schema) as file:
        file.write_table(data)
    assert documents_in(path) == DOCUMENTS * 50
    with pytest.raises(UserError, match="row 1: expected text, found int"):
        documents_in(path, text_column="id")
    with pytest.raises(UserError, match=f"cannot read .*{name}"):
        documents_in(saved(tmp_path / name, path.read_bytes()[:-500]))


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1252", "blåbär"), ("shift_jis", "日本語"), ("utf-16-le", "abc")]
)
def test_a_named_encoding_leaves_utf8_files_alone(encoding, text, tmp_path):
    saved(tmp_path / "legacy.txt", text.encode(encoding))
    saved(tmp_path / "modern.txt", "naïve")
    assert documents_in(tmp_path, encoding=encoding) == [text, "naïve"]


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_an_undecodable_byte_is_located(name, mark, tmp_path):
    good = mark + '"é"\n'.encode() * 5000
    with pytest.raises(UserError, match=f"{name}, line 5001: .*offset {len(good)} .*--encoding"):
        documents_in(saved(tmp_path / name, good + b"\xe5r"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "no text in .*a.txt"),
        ("a.txt", "\ufeff \n\n", "no text in .*a.txt"),
        ("a.csv", "id,text\n", "no text in .*a.csv"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0", "a.txt, line 3: .*binary"),
        ("a.txt", "line\n" * 2000 + "\0", "a.txt, line 2001: .*binary"),
        ("a.txt", "text".encode("utf-16-le"), "--encoding utf-16-le"),
        ("a.txt.gz", gzip.compress(b"words " * 100)[:-10], "cannot read .*a.txt.gz"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}', "line 2: expected text, found int"),
        ("a.jsonl", '{"date": "May"}\n{"date": "June", "text": "a"}', "line 2: .*'text' here, but in 'date'"),
        ("a.jsonl", '{"q": "a", "r": "b"}', "line 1: .*'q', 'r'.*--text-column"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*lone surrogate"),
        ("a.json", '\n["a",\n"b",\n]', r"a.json, line \d: not valid JSON"),
        ("a.csv", "q;r\na;b\n", "line 1: .*'q', 'r'.*--text-column"),
        ("a.csv", "words,kind\na,poem\nb,story\nc,poem\n", "line 1: .*'words', 'kind'.*--text-column"),
        ("a.csv", "sender,type,message\nbob,photo,a\nann,text,b\n", "line 1: .*'message'.*--text-column"),
        ("a.tsv", "who\ttype\tmessage\n1\tann\ttext\thi\n", "line 1: .*'message'.*--text-column"),
        ("a.csv", "bob,photo,\nann,text,hi\n", "line 1: .*--text-column"),
        ("a.tsv", 'id\ttext\tn\n1\t"a\tx\n2\tb\n3\tc"\ty\n', "line 2: a quotation mark"),
        ("a.csv", ",type,message\n0,text,a\n", "line 1: .*'message'.*--text-column"),
        ("a.csv", "who, type, message\nann, text, a b\n", "line 1: .*message'.*--text-column"),
        ("a.csv", "who;message\nann;a, text\n", "line 1: .*'message'.*--text-column"),
        ("a.jsonl", '{"id": "e3", "chat": [{"value": "Hi"}]}', "line 1: .*'id', 'chat.value'.*--text-column"),
        ("a.jsonl", '{"id": "a", "poem": null}\n{"id": "b", "poem": "c"}', "line 2: .*'poem'.*--text-column"),
        ("a.jsonl", '{"content": [{"text": "a"}]}', "'content.text'.*--text-column"),
        ("a.jsonl", "[" * 5000 + "]" * 5000, "line 1: nested"),
        ("a.csv", "text,text\na,b\n", "several columns are called 'text'"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "a.csv, line 4: 3 cell"),
        ("a.csv", "text,kind\nbroken\nin two,poem\n", "a.csv, line 2: 1 cell"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "a.csv, line 3: a quoted cell"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and value.isprintable() else "",
)
def test_a_bad_file_is_refused_by_name_and_line(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        documents_in(saved(tmp_path / name, content))


def test_a_folder_is_read_in_order_and_says_what_it_leaves_out(tmp_path, capsys):
    for name in ["b.txt", "a/z.md", "README.md", "cover.jpg", ".hidden.txt", ".git/HEAD"]:
        saved(tmp_path / name, name)
    saved(tmp_path / "empty.txt", "")
    assert documents_in(tmp_path) == ["a/z.md", "b.txt"]
    warnings = capsys.readouterr().err
    assert all(name in warnings for name in ["README.md", "cover.jpg", "empty.txt"])
    assert documents_in(tmp_path / "**" / "*.md") == ["README.md", "a/z.md"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_each_file_is_read_once_however_links_lead_to_it(tmp_path):
    data = saved(tmp_path / "data/v2/b.txt", "b").parents[1]
    saved(tmp_path / "elsewhere/c.txt", "c")
    saved(tmp_path / "outside.txt", "not asked for")
    links = {"latest": "v2", "self": ".", "again": ".", "up": "..", "a.txt": "v2/b.txt", "z": "../elsewhere"}
    for name, target in links.items():
        (data / name).symlink_to(target)
    assert documents_in(data) == documents_in(data / "**" / "*.txt") == ["b", "c"]


def test_source_code_is_text_and_a_folder_that_is_nearly_all_left_out_is_refused(tmp_path, capsys):
    for name in ["a.py", "b.rs", "c.txt", "__pycache__/a.pyc"]:
        saved(tmp_path / name, name)
    assert documents_in(tmp_path) == ["a.py", "b.rs", "c.txt"]
    assert "1 .py, 1 .rs, 1 .txt" in capsys.readouterr().err
    for number in range(40):
        saved(tmp_path / f"{number}.page", "words")
    with pytest.raises(UserError, match="leave out") as refusal:
        documents_in(tmp_path)
    assert documents_in(str(refusal.value).split("'")[-2]) == ["words"] * 40


def test_what_minigpt_wrote_is_never_data(rope_run, tmp_path):
    saved(tmp_path / "mine.txt", "mine")
    shutil.copytree(rope_run, tmp_path / "runs" / "rope")
    minigpt.evaluate(rope_run, lengths="1x", scalings="none", out=tmp_path)
    assert documents_in(tmp_path) == documents_in(tmp_path / "**") == ["mine"]


def test_a_size_limit_cuts_between_characters_and_reads_no_further(tmp_path):
    path = saved(tmp_path / "a.jsonl", '"abcd"\n"åäöåäö"\nbroken')
    assert documents_in(path, max_data_mb=9e-6) == ["abcd", "åä"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("wikitext2", {}, "Did you mean 'wikitext-2'"),
        ("nowhere/*.txt", {}, "no file, folder or corpus matches"),
        ("", {}, "no file, folder or corpus matches"),
        ("sotu:valdation", {}, "Did you mean 'validation'"),
        ("sotu:test", {}, "unknown split"),
        ("hf:", {}, "hf:ID:CONFIG"),
        ("sotu", {"encoding": "klingon"}, "--encoding"),
        ("sotu", {"max_data_mb": 0}, "--max-data-mb"),
    ],
)
def test_a_bad_source_is_explained(source, options, message):
    with pytest.raises(UserError, match=message):
        documents_in(source, **options)
