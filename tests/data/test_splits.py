"""Nothing is scored that was trained on."""

import random
import shutil

import pytest
from data_support import saved, split
from hypothesis import given
from hypothesis import strategies as st

import minigpt

WORDS = ["".join(random.Random(n).choices("abcdefghijklmnopqrstuvwxyz", k=3 + n % 5)) for n in range(2000)]
ONCE = {"lengths": "1x", "scalings": "none", "protocol": "chunks", "batch_size": 2000}


def passage(seed, words=60):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def share_in(text, others, size=13):
    """The share of a text's 13-word spans that the others have, counted in the plainest way."""

    def spans(text):
        words = text.lower().split()
        return [tuple(words[at : at + size]) for at in range(len(words) - size + 1)]

    known = {span for other in others for span in spans(other)}
    return sum(span in known for span in spans(text)) / max(1, len(spans(text)))


COPIES = {
    "exact": lambda text: text,
    "spaced": lambda text: text + " \n",
    "shouted": str.upper,
    "wrapped": lambda text: text.replace(" ", "\n", 20),
    "signed": lambda text: f"Posted again: {text} -- a reader",
    "edited": lambda text: " ".join("zz" if at == 30 else word for at, word in enumerate(text.split())),
    "excerpt": lambda text: " ".join(text.split()[10:28]),
    "quoted": lambda text: f"{passage(text, 200)} {text}",
}


@given(st.lists(st.tuples(st.integers(0, 29), st.sampled_from(list(COPIES))), max_size=40), st.integers())
def test_no_near_copy_crosses_the_split_in_any_order(tmp_path_factory, copies, seed):
    texts = [passage(n) for n in range(30)] + [COPIES[kind](passage(n)) for n, kind in copies]
    folder = tmp_path_factory.mktemp("texts")
    train, val = split(saved(folder / "a.jsonl", texts))
    assert val and len(train) > len(texts) / 2
    assert max(share_in(text, train) for text in val) < 1 / 3
    random.Random(seed).shuffle(texts)
    assert list(map(sorted, split(saved(folder / "b.jsonl", texts)))) == [sorted(train), sorted(val)]


@pytest.mark.parametrize("kind", COPIES)
def test_a_text_in_which_every_passage_has_copies(kind, tmp_path):
    texts = [copy for n in range(60) for copy in (passage(n), COPIES[kind](passage(n)), passage(n) + " ")]
    train, val = split(saved(tmp_path / "a.jsonl", texts))
    assert len(val) >= 2 and len(train) >= 120
    assert max(share_in(text, train) for text in val) < 1 / 3
    assert max(share_in(text, val) for text in train) < 1 / 3


def test_what_is_set_aside_is_said_every_time(tmp_path, capsys):
    texts = [passage(n) + end for n in range(24) for end in ("", " ", "\n")]
    path = saved(tmp_path / "a.jsonl", texts)
    said = []
    for _ in range(2):
        train, val = split(path)
        said.append(capsys.readouterr().err)
    assert f"{sum(map(len, texts)) - sum(map(len, train + val)):,} bytes" in said[0] and said[0] == said[1]


def test_short_rows_keep_their_copies_on_one_side(tmp_path):
    train, val = split(
        saved(tmp_path / "a.jsonl", [form(w) for w in WORDS[:200] for form in (str, str.title)])
    )
    assert len(val) >= 10 and not {word.lower() for word in train} & {word.lower() for word in val}


def test_rows_that_cycle_through_twelve_authors(tmp_path):
    _, val = split(saved(tmp_path / "a.jsonl", [f"{n % 12} {passage(n)}" for n in range(1200)]))
    assert len({text.split()[0] for text in val}) == 12
    assert len(val) == pytest.approx(100, abs=5)


@pytest.mark.parametrize("header_words", [30, 100])
def test_a_shared_header_costs_no_training_text(header_words, tmp_path):
    """Under the longer header, the short documents are mostly header, and so cannot validate."""
    header = passage("licence", header_words)
    texts = [f"{header} {passage(n, 400 if n % 2 else 70)}" for n in range(96)]
    train, val = split(saved(tmp_path / "a.jsonl", texts))
    assert val and len(train) >= 84
    assert header_words == 100 or len(train) + len(val) == 96
    assert max(share_in(text, train) for text in val) < 1 / 3


def test_a_long_text_is_compared_by_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("minigpt.data.splits.COMPARED_SPANS", 1000)
    texts = [text for n in range(120) for text in (passage(n, 200), COPIES["signed"](passage(n, 200)))]
    train, val = split(saved(tmp_path / "a.jsonl", texts))
    assert len(val) >= 15 and max(share_in(text, train) for text in val) == 0


def test_the_largest_document_is_trained_on(tmp_path):
    for seed in range(8):
        texts = [passage(seed, 900), passage(seed + 10)]
        assert split(saved(tmp_path / "a.jsonl", texts)) == [texts[:1], texts[1:]]


def test_a_single_text_keeps_its_last_tenth_unless_that_is_a_repeat(tmp_path):
    text = passage(0, 1000)
    cut = int(0.9 * len(text))
    assert split(saved(tmp_path / "a.jsonl", [text])) == [[text[:cut]], [text[cut:]]]
    assert split(saved(tmp_path / "b.jsonl", [text, text])) == [[text[:cut]], [text[cut:]]]
    with pytest.raises(minigpt.UserError, match=r"no text is left to validate on.*--val-data"):
        split(saved(tmp_path / "c.jsonl", [text * 3]))
    with pytest.raises(minigpt.UserError, match="repeats itself"):
        split(f"{tmp_path / 'c.jsonl'}:validation")


def test_a_book_beside_a_note_validates_on_its_last_tenth(tmp_path):
    book, cut = passage(0, 1000), int(0.9 * len(passage(0, 1000)))
    assert split(saved(tmp_path / "a.jsonl", ["A note.", book])) == [["A note.", book[:cut]], [book[cut:]]]


def test_pages_that_were_trained_on_are_cut_from_a_long_validation_text(tmp_path):
    repeat = passage("repeat", 2000)
    val_data = saved(tmp_path / "b.jsonl", [f"{passage(1, 4000)} {repeat} {passage(2, 4000)}", "Short."])
    train, val = split(saved(tmp_path / "a.jsonl", [f"{passage(0, 9000)} {repeat}"]), val_data=str(val_data))
    assert len(train) == 1 and [share_in(text, train) for text in val] == [0, 0, 0]
    assert passage(1, 4000).startswith(val[0]) and passage(2, 4000).endswith(val[1]) and len(val[0]) > 15_000


def test_tuning_leaves_the_validation_split_unseen(tmp_path):
    path = saved(tmp_path / "a.jsonl", map(passage, range(48)))
    (train, _), (rest, held_out) = split(path), split(path, tuning=True)
    assert held_out and sorted(rest + held_out) == sorted(train)


def test_val_data_is_not_trained_on(documents, tmp_path, capsys):
    text = (documents / "07.txt").read_text("utf-8")
    train, val = split(documents, val_data=str(documents / "07.txt"))
    assert (len(train), val) == (
        39,
        [text],
    ) and "07.txt, so that is not trained on" in capsys.readouterr().err
    copy = shutil.copy(documents / "07.txt", tmp_path)
    assert split(documents, val_data=copy) == [train, val]
    with pytest.raises(minigpt.UserError, match="no text is left"):
        split(copy, val_data=copy)


def test_a_named_corpus_does_not_train_on_its_val_data():
    train, val = split("sotu", max_data_mb=0.2)
    with pytest.raises(minigpt.UserError, match="no text is left"):
        split("sotu", max_data_mb=0.2, val_data="sotu")
    assert split("sotu", max_data_mb=0.2, val_data="sotu:validation") == [train, val]


@pytest.mark.parametrize(
    ("names", "train", "val"),
    [
        ("train.txt test.txt", "train.txt", "train.txt"),
        ("plays.txt plays_test.txt", "plays.txt", "plays.txt"),
        ("train.txt test_set.txt dev_set.txt notes.txt", "notes.txt train.txt", "dev_set.txt"),
        ("input.txt test.txt", "input.txt", "input.txt"),
        ("train.txt valid.txt test.txt", "train.txt", "valid.txt"),
        (
            "wiki.train.raw wiki.valid.raw wiki.test.raw notes.txt",
            "notes.txt wiki.train.raw",
            "wiki.valid.raw",
        ),
        (
            "data/train-0-of-2.txt data/train-1-of-2.txt data/dev-0-of-1.txt",
            "data/train-0-of-2.txt data/train-1-of-2.txt",
            "data/dev-0-of-1.txt",
        ),
        ("train/a.txt train/b.txt val/c.txt test/d.txt", "train/a.txt train/b.txt", "val/c.txt"),
    ],
)
def test_a_folder_has_the_splits_that_its_names_show(names, train, val, tmp_path):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(passage(name, 300))
    for source in (tmp_path, tmp_path / "**" / "*"):
        for texts, expected in zip(split(source), (train, val), strict=True):
            assert [
                n for n in sorted(names.split()) if any(t in passage(n, 300) for t in texts)
            ] == expected.split()


@pytest.mark.parametrize(
    "names",
    [
        "night-train.txt the-acid-test.txt rain.txt sun.txt snow.txt",
        "train.py test.py model.py",
        "dev/setup.md dev.md guide.md",
    ],
)
def test_a_word_in_a_name_is_not_always_a_split(names, tmp_path):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(passage(name))
    train, val = split(tmp_path)
    assert (len(train), len(val)) == (len(names.split()) - 1, 1)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_gutenberg_book_is_split_as_the_bare_book(newline, tmp_path):
    book = "    A TITLE\n\n" + "".join(f"{passage(n)}\n" for n in range(30))
    marks = [f"*** {end} OF THE PROJECT GUTENBERG EBOOK A LONG\nTITLE ***" for end in ("START", "END")]
    whole = f"A header\n\n{marks[0]}\n\n\n{book}\n\n{marks[1]}\n\n{passage('licence', 400)}\n"
    (tmp_path / "bare.txt").write_text(book)
    (tmp_path / "whole.txt").write_text(whole, "utf-8-sig", newline=newline)
    assert split(tmp_path / "whole.txt") == split(tmp_path / "bare.txt")
    poem = passage("poem", 200) + "\n"
    (tmp_path / "two.txt").write_text(whole + whole.replace(book, poem))
    assert split(tmp_path / "two.txt") == [[book], [poem]]


def test_the_start_of_the_validation_text_is_shown(tiny, tmp_path, capsys):
    (tmp_path / "book.txt").write_text("A story. " * 90 + "LICENCE \x1b[2J terms. " * 5)
    minigpt.train(**tiny | {"data": tmp_path / "book.txt", "steps": 1}, out=tmp_path / "run")
    assert "LICENCE \\x1b[2J terms" in capsys.readouterr().err


@pytest.fixture(scope="module", params=["one document", "many"])
def trained(request, tiny, tmp_path_factory):
    """A run and its texts. The file that it was trained on is gone."""
    texts = [passage(n, 80) for n in range(36)]
    if request.param == "one document":
        texts = [passage(0, 3000)]
    path = saved(tmp_path_factory.mktemp("trained") / "text.jsonl", texts)
    run = minigpt.train(**tiny | {"data": path, "steps": 2}, out=path.with_name("run"))
    path.unlink()
    return run, texts


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """That run, with an empty cache, and with its texts in text.jsonl in the working folder."""
    run, texts = trained
    saved(tmp_path / "text.jsonl", texts)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path / "empty"))
    return run


def test_a_run_keeps_its_validation_tokens(run):
    [row] = minigpt.evaluate(run, **ONCE)["rows"]
    assert row["loss"] == pytest.approx(run.summary["val_loss"], abs=1e-5)


def test_only_the_held_out_part_of_the_training_file_is_scored(run, tmp_path):
    moved = (tmp_path / "text.jsonl").rename("moved.jsonl")
    found = minigpt.evaluate(run, data=moved, **ONCE)
    assert found["data"] == "the held-out part of moved.jsonl"
    assert found["rows"][0]["loss"] == pytest.approx(run.summary["val_loss"], abs=1e-5)

    trained = minigpt.evaluate(run, data="moved.jsonl:train", **ONCE)
    assert trained["data"] == "moved.jsonl:train, which the model was trained on"
    assert trained["rows"][0]["tokens"] == sum(map(len, split(moved)[0]))


def test_training_text_is_refused_however_it_is_given(run, tmp_path):
    excerpt = split("text.jsonl")[0][0][:400].upper()
    (tmp_path / "excerpt.txt").write_text(excerpt * 5)
    for asked in ({"data": "excerpt.txt"}, {"text": [excerpt * 5]}):
        for measure in (minigpt.evaluate, minigpt.probe):
            with pytest.raises(minigpt.UserError, match=r"trained on.*:train"):
                measure(run, **asked)
    found = minigpt.evaluate(run, text=[excerpt, passage("new")], **ONCE)
    assert found["rows"][0]["tokens"] == len(passage("new"))


def test_a_file_of_which_only_the_start_was_trained_on(tiny, tmp_path):
    (tmp_path / "book.txt").write_text(text := passage(0, 15_000))
    run = minigpt.train(
        **tiny | {"data": tmp_path / "book.txt", "steps": 1}, max_data_mb=0.02, out=tmp_path / "run"
    )
    [row] = minigpt.evaluate(run, data=tmp_path / "book.txt", **ONCE)["rows"]
    assert len(text) - 30_000 < row["tokens"] <= len(text) - 18_000


def test_training_text_in_lines_too_short_to_tell_is_not_scored(run, tmp_path):
    words = max(split("text.jsonl")[0], key=len).split()
    lines = [" ".join(words[at : at + size]) for at in range(0, len(words), 20) for size in (4, 20)]
    with pytest.raises(minigpt.UserError, match="trained on all"):
        minigpt.evaluate(run, data=saved(tmp_path / "lines.jsonl", lines))


def test_models_side_by_side_are_scored_on_what_none_was_trained_on(run, rope_run):
    found = minigpt.evaluate(rope_run, run, data="text.jsonl", **ONCE)
    assert [row["tokens"] for row in found["rows"]] == [run.summary["val_tokens"]] * 2


def test_a_fine_tune_is_not_validated_on_what_its_ancestors_were_trained_on(run, tmp_path):
    other = saved(tmp_path / "other.jsonl", [passage(n) for n in range(100, 130)])
    child = minigpt.train(init_from=shutil.copytree(run, "parent"), data=other, steps=1, out="child")
    mixed = saved(tmp_path / "mixed.jsonl", [split("text.jsonl")[0][0][:400], passage("new")])
    shutil.rmtree("parent")
    grandchild = minigpt.train(init_from=child, val_data=mixed, steps=1, out="grandchild")
    assert grandchild.summary["val_tokens"] == len(passage("new"))
    assert minigpt.train(resume=True, out=grandchild).finished
    with pytest.raises(minigpt.UserError, match="the parent was trained on all"):
        minigpt.train(init_from=child, tuning=True, steps=1, out="tuning")


def test_no_export_or_report_holds_the_text(run, tmp_path):
    minigpt.evaluate(run, **ONCE)
    start = split("text.jsonl")[1][0][:30]
    for folder in (minigpt.export(run, "exported"), minigpt.report(run, out="report").parent):
        for content in (path.read_bytes() for path in folder.rglob("*") if path.is_file()):
            assert start.encode() not in content and start.encode("utf-16-le") not in content


def test_the_defaults_fit_a_small_text_and_flags_win(tmp_path, capsys):
    (tmp_path / "small.txt").write_text(passage(0, 4000))  # 24 kB
    shape = {"data": tmp_path / "small.txt", "layers": 1, "dim": 16}
    s = minigpt.train(**shape, out=tmp_path / "fitted").settings
    assert s.steps < 50 and s.vocab_size < 1100
    assert f"--steps {s.steps} and --vocab-size {s.vocab_size}" in capsys.readouterr().err
    s = minigpt.train(**shape, steps=60, vocab_size=1100, out=tmp_path / "asked").settings
    assert (s.steps, s.vocab_size) == (60, 1100)
