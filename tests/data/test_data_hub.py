"""Hub sources, through `datasets`, on folders laid out as the hub has them."""

import json
import socket

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest

from minigpt.data import absolute_source, hub, prepare, prepare_scored
from minigpt.data.sources import named_corpora
from minigpt.data.vocabularies import byte_tokenizer
from minigpt.settings import DataSettings, SourceSettings
from minigpt.support.errors import UserError

HUB_CORPORA = [name for name, entry in named_corpora().items() if "id" in entry]


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))


def lay_out(folder, splits, config=None):
    """Parquet shards in data/, or in a folder of their own that the card lists."""
    shards = folder / (config or "data")
    shards.mkdir(parents=True)
    for split, texts in splits.items():
        table = pa.table({"url": ["about:blank"] * len(texts), "text": texts})
        pa.parquet.write_table(table, shards / f"{split}-00000-of-00001.parquet")
    if config:
        files = [{"split": split, "path": f"{config}/{split}-*"} for split in splits]
        card = {"configs": [{"config_name": config, "data_files": files}]}
        (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    return f"hf:{folder}:{config}" if config else f"hf:{folder}"


def texts_of(store):
    return [byte_tokenizer().decode(store.document(i)) for i in range(store.documents)]


def scored(source, **options):
    return texts_of(prepare_scored(source, SourceSettings(**options), byte_tokenizer())[1])


@pytest.mark.parametrize("name", HUB_CORPORA)
def test_a_named_corpus_uses_its_own_splits(name, tmp_path, monkeypatch):
    entry = named_corpora()[name]
    assert entry["licence"] and entry["about"]
    rows = {split: [f" = {split} {i} = \n" for i in range(7)] for split in entry["splits"]}
    lay_out(tmp_path, {s: [row for t in rows[s] for row in ("", t)] for s in rows}, entry.get("config"))
    monkeypatch.setitem(entry, "id", str(tmp_path))
    corpus = prepare(DataSettings(data=name, tokenizer="byte"))
    train, val = ([text.strip(" =\n") for text in texts_of(store)] for store in (corpus.train, corpus.val))
    if "validation" in rows:
        assert (train, val) == ([f"train {i}" for i in range(7)], [f"validation {i}" for i in range(7)])
    else:
        assert (train, val) == ([f"train {i}" for i in (0, 1, 2, 3, 4, 6)], ["train 5"])
    assert scored(f"{name}:validation") == texts_of(corpus.val)


def test_wikitext_lines_are_put_back_into_articles(tmp_path):
    first = [
        " = Cats = \n",
        "",
        " Cats purr . \n",
        "",
        " = = Sport = = \n",
        "",
        " = Won ; L = \n",
        " Lost \n",
        "",
    ]
    second = [" = Dogs = \n", "", " Dogs bark . \n"]
    source = lay_out(tmp_path, {"test": ["", *first, *second]}, "wikitext-2-raw-v1")
    assert scored(f"{source}:test") == ["".join(row or " \n" for row in rows) for rows in (first, second)]


def test_a_suffix_picks_a_split_and_none_picks_all(tmp_path):
    source = lay_out(tmp_path, {"train": ["a", "b"], "valid": ["c"], "test": ["d"]})
    assert sorted(scored(source)) == ["a", "b", "c", "d"]
    assert scored(f"{source}:validation") == ["c"]
    corpus = prepare(DataSettings(data=source, val_data=f"{source}:test", tokenizer="byte"))
    assert (texts_of(corpus.train), texts_of(corpus.val)) == (["a", "b"], ["d"])


def test_a_split_of_any_name_is_read_without_a_configuration(tmp_path):
    lay_out(tmp_path, {"train": ["a", "b"], "extra": ["c"]})
    assert scored(absolute_source(f"hf:{tmp_path}::extra")) == ["c"]
    assert absolute_source("hf:org/set::extra") == "hf:org/set::extra"


@pytest.mark.parametrize("held_out", ["validation", "test", "unsupervised"])
def test_a_saved_dataset_dict_keeps_its_splits(held_out, tmp_path):
    rows = {split: [f"{split} {number}" for number in range(12)] for split in ("train", held_out)}
    parts = {split: datasets.Dataset.from_dict({"text": texts}) for split, texts in rows.items()}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    corpus = prepare(DataSettings(data=str(tmp_path), tokenizer="byte"))
    train, val = texts_of(corpus.train), texts_of(corpus.val)
    if held_out == "validation":
        assert (train, val) == (rows["train"], rows["validation"])
    else:
        assert val and sorted(train + val) == sorted(rows["train"])
    streamed = prepare(DataSettings(data=f"hf:{tmp_path}", tokenizer="byte"))
    assert held_out == "unsupervised" or (texts_of(streamed.train), texts_of(streamed.val)) == (train, val)


def test_the_stream_stops_at_the_limit_and_says_so(tmp_path, capsys):
    source = lay_out(tmp_path, {"train": ["0123456789"] * 1000})
    assert scored(source, max_data_mb=25e-6) == ["0123456789", "0123456789", "01234"]
    assert "--max-data-mb" in capsys.readouterr().err


def test_another_tokenizer_needs_no_second_download(tmp_path, monkeypatch):
    source = lay_out(tmp_path, {"train": ["ab", "cd"]})
    scored(source)
    monkeypatch.setattr(datasets, "load_dataset", None)
    assert prepare(DataSettings(data=source, tokenizer="char")).tokenizer.vocab_size == 5


def test_a_local_folder_never_touches_the_network(tmp_path, monkeypatch):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network in tests")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    assert scored(lay_out(tmp_path, {"train": ["local"]})) == ["local"]
    assert attempts == []


@pytest.mark.parametrize("source", ["tinystories", "hf:owner/set:config"])
def test_offline_a_hub_source_names_the_default(source):
    with pytest.raises(UserError, match="--data sotu"):
        prepare(DataSettings(data=source))


def test_a_wrong_config_or_column_lists_the_right_ones(tmp_path):
    source = lay_out(tmp_path, {"train": ["a"]}, "english")
    with pytest.raises(UserError, match=r"Available: \['english'\]"):
        scored(f"hf:{tmp_path}:french")
    with pytest.raises(UserError, match=r"no column 'body'\. Found: 'url', 'text'"):
        scored(source, text_column="body")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv", "text\na\nb\n"),
        ("train.txt", "a\nb\n"),
        ("train.json", '[{"text": "a"}, {"text": "b"}]'),
    ],
)
def test_a_folder_whose_columns_are_not_declared(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    assert scored(f"hf:{tmp_path}") == ["a", "b"]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize("cut_at", [130, 2300])
def test_a_download_that_is_cut_off_resumes(suffix, cut_at, tmp_path, monkeypatch):
    texts, fetched, read = [f"{number:010}" for number in range(3600)], [], hub.record_texts
    for shard in range(3):
        rows, path = (
            [{"text": text} for text in texts[1200 * shard :][:1200]],
            tmp_path / f"train-{shard}.{suffix}",
        )
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if suffix == "parquet":
            pa.parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=500)

    def counted(rows, how):
        for item in read(rows, how):
            fetched.append(item)
            if len(fetched) == cut_at:
                raise ConnectionError
            yield item

    monkeypatch.setattr(hub, "record_texts", counted)
    monkeypatch.setattr(hub, "PART_CHARACTERS", 1000)  # 101 rows
    with pytest.raises(UserError, match="ConnectionError"):
        scored(f"hf:{tmp_path}")
    assert scored(f"hf:{tmp_path}") == texts
    assert len(fetched) <= len(texts) + 101
