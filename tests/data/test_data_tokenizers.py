"""Tokenizers lose no text, and a corpus has the tokens that the library gives."""

import copy
import json
import pickle
from itertools import pairwise

import numpy as np
import pytest
import tokenizers
from data_support import BYTES
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from minigpt.data import Tokenizer, find_store, prepare, prepare_scored, vocabularies
from minigpt.data.encoder import Encoder
from minigpt.data.texts import Piece, Texts
from minigpt.settings import DataSettings, SourceSettings
from minigpt.support.errors import UserError

ASCII = "The cat's  bowl is empty,\n\nand it's 12 o'clock!\tThe dog's bowl is   full. \n" * 40
WHITE_SPACE = "".join(c for c in map(chr, range(0x3001)) if c.isspace())
AWKWARD_TEXT = st.text() | st.text("ab's1!é日\u180e\u200b" + WHITE_SPACE) | st.text("ab \n")

repeatably = settings(max_examples=150)


@pytest.fixture(scope="module")
def ascii_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "ascii.txt"
    path.write_text(ASCII + " ".join(map(str, range(200))))  # an ending to validate on, which repeats nothing
    return str(path)


@pytest.fixture(scope="module")
def bpe(ascii_file):
    return prepare(DataSettings(data=ascii_file, vocab_size=290)).tokenizer


def llama_style(marks_start_in):
    """SentencePiece with byte fallback, in both of the forms that Llama's tokenizer.json has had."""
    vocabulary = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary += ["▁", "a", "c", "t", "é", "▁c", "at", "▁cat", "▁a"]
    merges = [("▁", "c"), ("a", "t"), ("▁c", "at"), ("▁", "a")]
    ids = {token: i for i, token in enumerate(vocabulary)}
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    if marks_start_in == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens(vocabulary[:3])
    return backend


def smollm_style():
    """Byte-level, with digits split off first, and without the bytes that its training text lacked."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    special = ["<|im_start|>", "<|endoftext|>"]
    backend.train_from_iterator([ASCII], trainers.BpeTrainer(special_tokens=special, show_progress=False))
    return backend


def test_a_vocabulary_trained_on_ascii_round_trips_other_scripts(bpe):
    assert bpe.vocab_size == 290
    assert bpe.decode(bpe.encode("naïve 日本🙂")) == "naïve 日本🙂"


@repeatably
@given(text=AWKWARD_TEXT)
def test_bpe_round_trips_and_counts_every_byte(bpe, text):
    ids = bpe.encode(text)
    assert bpe.decode(ids) == text
    assert bpe.token_bytes[ids].sum() == len(text.encode())


@repeatably
@given(text=st.text())
def test_the_id_of_a_byte_is_its_value(text):
    assert BYTES.encode(text) == list(text.encode())


def test_a_start_token_counts_no_bytes_and_decodes_to_nothing(bpe):
    ids = np.array([bpe.start_id, *bpe.encode("é🐕")], dtype=np.uint16)
    assert bpe.token_bytes[ids].sum() == 6
    assert bpe.decode(ids) == "é🐕"


def test_the_spelling_of_a_special_token_is_ordinary_text(bpe):
    ids = bpe.encode(f"a{bpe.start_token}b")
    assert bpe.start_id not in ids
    assert bpe.decode(ids) == f"a{bpe.start_token}b"


def test_a_copy_reads_it_as_ordinary_text_too(bpe):
    for twin in (copy.deepcopy(bpe), pickle.loads(pickle.dumps(bpe))):
        assert twin.encode(f"a{bpe.start_token}b") == bpe.encode(f"a{bpe.start_token}b")


def test_char_covers_validation_and_names_what_it_lacks(tmp_path):
    (tmp_path / "a.txt").write_text("abc " * 30 + "é🐕", encoding="utf-8")
    char = prepare(DataSettings(data=str(tmp_path), tokenizer="char")).tokenizer
    assert char.vocab_size == len("abc é🐕") + 1
    assert char.token_bytes[char.encode("é🐕")].tolist() == [2, 4]
    assert char.decode(char.encode(" a  b")) == " a  b"
    with pytest.raises(UserError, match=r"'z' \(U\+007A\), '日'"):
        char.encode("ab日z")


def test_half_a_character_is_refused(bpe):
    with pytest.raises(UserError, match=r"U\+D83D"):
        bpe.encode("a\ud83d")


@pytest.mark.parametrize("kind", ["bpe", "byte", "char"])
def test_a_saved_tokenizer_is_the_same_here_and_in_tokenizers(kind, ascii_file, tmp_path):
    ours = prepare(DataSettings(data=ascii_file, tokenizer=kind, vocab_size=290)).tokenizer
    (tmp_path / "tokenizer.json").write_text(ours.to_json(), encoding="utf-8")
    loaded = prepare(DataSettings(data=ascii_file, tokenizer=str(tmp_path))).tokenizer
    assert (loaded.fingerprint, loaded.start_id) == (ours.fingerprint, ours.start_id)
    theirs = tokenizers.Tokenizer.from_str(ours.to_json())
    assert theirs.encode(ASCII).ids == ours.encode(ASCII)
    assert theirs.decode(ours.encode(ASCII)) == ASCII


@repeatably
@given(text=AWKWARD_TEXT.filter(bool))
def test_looking_words_up_gives_the_tokens_of_the_whole_text(text, tmp_path_factory):
    # With a merge for every pair of neighbouring bytes, a cut in a wrong place shows.
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    [(symbols, _)] = splitter.pre_tokenize_str(text)
    merges = sorted(set(pairwise(symbols)))
    vocabulary = sorted({*pre_tokenizers.ByteLevel.alphabet(), *map("".join, merges)})
    backend = tokenizers.Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    expected = backend.encode(text).ids
    encoder = Encoder(Tokenizer(backend), drop_unknown=False, work=tmp_path_factory.getbasetemp())
    store = find_store(encoder.store(Texts.write([Piece(text)]), "the text"))
    assert store.tokens[1:].tolist() == expected


@pytest.mark.parametrize("kind", ["bpe", "smollm", "normalizer", "pre_tokenizer"])
def test_a_long_document_has_the_tokens_of_one_call(kind, bpe, tmp_path, monkeypatch):
    monkeypatch.setattr("minigpt.data.texts.PIECE_BYTES", 50)
    monkeypatch.setattr("minigpt.data.encoder.BATCH_CHARACTERS", 200)
    monkeypatch.setattr("minigpt.data.encoder.MEMO_BYTES", 1000)
    builders = {"bpe": lambda: tokenizers.Tokenizer.from_str(bpe.to_json()), "smollm": smollm_style}
    backend = builders.get(kind, lambda: llama_style(kind))()
    (tmp_path / "long.txt").write_text(ASCII)
    expected = backend.encode(ASCII).ids
    tokenizer = Tokenizer(backend)
    _, store = prepare_scored(str(tmp_path / "long.txt"), SourceSettings(), tokenizer)
    assert store.tokens.tolist() == [tokenizer.start_id, *expected]


@pytest.mark.parametrize("form", ["normalizer", "pre_tokenizer"])
def test_llama_style_tokenizers(form, tmp_path, monkeypatch):
    llama = Tokenizer(llama_style(form))
    assert llama.start_id == 1
    for text in ["a cat", " a  cat ", "<s>é🐕</s>\n", ""]:
        assert llama.decode(llama.encode(text)) == text
    assert llama.token_bytes[llama.encode("é🐕")].tolist() == [1, 2, 1, 1, 1, 1]  # after its own space

    monkeypatch.setattr("minigpt.data.texts.PIECE_BYTES", 16)
    (tmp_path / "unspaced.txt").write_text("日本語" * 20, encoding="utf-8")
    assert llama.decode(prepare_scored(str(tmp_path), SourceSettings(), llama)[1].tokens) == "日本語" * 20


def test_text_that_a_foreign_tokenizer_would_drop_is_reported_with_its_source(tmp_path):
    (tmp_path / "bell.txt").write_text("The cat\a")
    tokenizer = Tokenizer(smollm_style())
    assert tokenizer.start_token == "<|endoftext|>"
    with pytest.raises(UserError, match=r"bell\.txt.*U\+0007"):
        prepare_scored(str(tmp_path / "bell.txt"), SourceSettings(), tokenizer)


def test_a_chosen_start_token_survives_saving(tmp_path):
    path = tmp_path / "tokenizer.json"
    smollm_style().save(str(path))
    chosen = Tokenizer.load(path, start_token="<|im_start|>")
    path.write_text(chosen.to_json(), encoding="utf-8")
    assert chosen.start_id == Tokenizer.load(path).start_id == 0
    assert 0 not in chosen.encode("The cat")


def test_a_prompt_gets_a_start_token_only_where_the_file_asks_for_one(bpe):
    backend = llama_style("normalizer")
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    llama = Tokenizer.from_json(backend.to_str())
    assert llama.expects_start
    assert llama.start_id not in llama.encode("a cat")
    assert not bpe.expects_start
    assert not Tokenizer(smollm_style()).expects_start


def test_id_70000_survives_storage_and_a_missing_start_token_is_added(tmp_path):
    vocabulary = {"a": 0, **{f"unused{i}": i for i in range(1, 70_000)}, "z": 70_000}
    tokenizer = Tokenizer(tokenizers.Tokenizer(models.BPE(vocabulary, [])))
    (tmp_path / "a.txt").write_text("za")
    _, store = prepare_scored(str(tmp_path), SourceSettings(), tokenizer)
    assert find_store(store.fingerprint).tokens.tolist() == [70_001, 70_000, 0]
    assert tokenizer.vocab_size == 70_002


def test_bpe_learns_nothing_from_validation(tmp_path):
    (tmp_path / "a.txt").write_text("abc " * 90 + "xyz " * 10)
    bpe = prepare(DataSettings(data=str(tmp_path), vocab_size=300)).tokenizer
    assert (len(bpe.encode(" abc")), len(bpe.encode(" xyz"))) == (1, 4)


def test_the_sample_for_bpe_comes_from_all_over_the_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr("minigpt.data.vocabularies.SAMPLE_BYTES", 400)
    monkeypatch.setattr("minigpt.data.vocabularies.SAMPLE_BYTES_PER_TOKEN", 0)
    (tmp_path / "a.json").write_text(
        json.dumps([f"{i} {word} {word}" for word in ("early", "late") for i in range(300)])
    )
    bpe = prepare(DataSettings(data=str(tmp_path), vocab_size=300)).tokenizer
    assert len(bpe.encode(" early late")) == 2


@pytest.mark.parametrize("word", ["吾輩は猫である。", "räksmörgås "])
def test_bpe_learns_whole_words_of_other_languages(word, tmp_path):
    (tmp_path / "a.txt").write_text(word * 90, encoding="utf-8")
    (tmp_path / "b.txt").write_text(word[::-1] * 10, encoding="utf-8")
    sources = {"data": str(tmp_path / "a.txt"), "val_data": str(tmp_path / "b.txt")}
    corpus = prepare(DataSettings(**sources, vocab_size=300))
    assert len(corpus.train.tokens) <= 1 + 2 * 90
    assert corpus.tokenizer.decode(corpus.val.tokens) == word[::-1] * 10


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 256}, "--vocab-size must be from 257"),
        ({"tokenizer": "bep"}, "not bpe, byte, char"),
        ({"tokenizer": "missing.json"}, "missing.json: No such file"),
        ({"tokenizer": __file__}, "must be a tokenizer.json"),
    ],
)
def test_bad_tokenizer_settings_are_explained(changes, message, ascii_file):
    with pytest.raises(UserError, match=message):
        prepare(DataSettings(data=ascii_file, **changes))


def test_bpe_dropout_is_turned_off(bpe):
    spec, text = json.loads(bpe.to_json()), "the quick brown fox " * 50
    spec["model"]["dropout"] = 0.5
    assert Tokenizer.from_json(json.dumps(spec)).encode(text) == bpe.encode(text)


def test_characters_that_a_tokenizer_lacks_can_be_dropped(tmp_path, capsys):
    (path := tmp_path / "a.txt").write_text("ab\x04ba\x04")
    letters = vocabularies.word_tokenizer(["a", "b"])
    with pytest.raises(UserError, match=r"U\+0004.*--drop-unknown"):
        prepare_scored(str(path), SourceSettings(), letters)
    assert (
        letters.decode(prepare_scored(str(path), SourceSettings(drop_unknown=True), letters)[1].tokens)
        == "abba"
    )
    assert "leaving out 2 characters" in capsys.readouterr().err


def test_bpe_samples_less_of_a_text_with_no_spaces(monkeypatch):
    sizes, sample = [], vocabularies._even_sample
    monkeypatch.setattr(vocabularies, "LONG_WORD_CHARACTERS", 10_000)
    monkeypatch.setattr(
        vocabularies, "_even_sample", lambda text, size: sizes.append(size) or sample(text, size)
    )
    tokenizer = vocabularies.train_bpe(Texts.write([Piece("acgt" * 100_000)]), 260)
    assert sizes[-1] == 10_000
    assert len(tokenizer.encode("acgt" * 8)) <= 8
