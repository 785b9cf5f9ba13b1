"""Hub sources, through `datasets`, on folders laid out as the hub has them."""

import json
import socket

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest
from data_support import documents_in, split, texts_of

from minigpt.data import absolute_source, hub, prepare
from minigpt.data.sources import named_corpora
from minigpt.settings import DataSettings
from minigpt.support.errors import UserError

HUB_CORPORA = [name for name, entry in named_corpora().items() if "id" in entry]


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))


def lay_out(folder, splits, config=None):
    """Parquet shards in data/, or in a folder of their own that the card lists."""
    shards = folder / (config or "data")
    shards.mkdir(parents=True)
    for name, texts in splits.items():
        table = pa.table({"url": ["about:blank"] * len(texts), "text": texts})
        pa.parquet.write_table(table, shards / f"{name}-00000-of-00001.parquet")
    if config:
        files = [{"split": name, "path": f"{config}/{name}-*"} for name in splits]
        card = {"configs": [{"config_name": config, "data_files": files}]}
        (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    return f"hf:{folder}:{config}" if config else f"hf:{folder}"


@pytest.mark.parametrize("name", HUB_CORPORA)
def test_a_named_corpus_uses_its_own_splits(name, tmp_path, monkeypatch):
    entry = named_corpora()[name]
    assert entry["licence"] and entry["about"]
    rows = {part: [f" = {part} {i} = \n" for i in range(7)] for part in entry["splits"]}
    lay_out(tmp_path, {s: [row for t in rows[s] for row in ("", t)] for s in rows}, entry.get("config"))
    monkeypatch.setitem(entry, "id", str(tmp_path))
    corpus = prepare(DataSettings(data=name, tokenizer="byte"))
    train, val = ([text.strip(" =\n") for text in texts_of(store)] for store in (corpus.train, corpus.val))
    if "validation" in rows:
        assert (train, val) == ([f"train {i}" for i in range(7)], [f"validation {i}" for i in range(7)])
    else:
        assert (train, val) == ([f"train {i}" for i in (0, 1, 2, 3, 4, 6)], ["train 5"])
    assert documents_in(f"{name}:validation") == texts_of(corpus.val)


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
    assert documents_in(f"{source}:test") == [
        "".join(row or " \n" for row in rows) for rows in (first, second)
    ]


def test_a_suffix_picks_a_split_and_none_picks_all(tmp_path):
    source = lay_out(tmp_path, {"train": ["a", "b"], "valid": ["c"], "test": ["d"]})
    assert sorted(documents_in(source)) == ["a", "b", "c", "d"]
    assert documents_in(f"{source}:validation") == ["c"]
    assert split(source, val_data=f"{source}:test") == [["a", "b"], ["d"]]


def test_a_split_of_any_name_is_read_without_a_configuration(tmp_path):
    lay_out(tmp_path, {"train": ["a", "b"], "extra": ["c"]})
    assert documents_in(absolute_source(f"hf:{tmp_path}::extra")) == ["c"]
    assert absolute_source("hf:org/set::extra") == "hf:org/set::extra"


@pytest.mark.parametrize("held_out", ["validation", "test", "unsupervised"])
def test_a_saved_dataset_dict_keeps_its_splits(held_out, tmp_path):
    rows = {name: [f"{name} {number}" for number in range(12)] for name in ("train", held_out)}
    parts = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in rows.items()}
    datasets.DatasetDict(parts).save_to_disk(tmp_path)
    train, val = split(tmp_path)
    if held_out == "validation":
        assert (train, val) == (rows["train"], rows["validation"])
    else:
        assert val and sorted(train + val) == sorted(rows["train"])
    assert held_out == "unsupervised" or split(f"hf:{tmp_path}") == [train, val]


def test_the_stream_stops_at_the_limit_and_says_so(tmp_path, capsys):
    source = lay_out(tmp_path, {"train": ["0123456789"] * 1000})
    assert documents_in(source, max_data_mb=25e-6) == ["0123456789", "0123456789", "01234"]
    assert "--max-data-mb" in capsys.readouterr().err


def test_another_tokenizer_needs_no_second_download(tmp_path, monkeypatch):
    source = lay_out(tmp_path, {"train": ["ab", "cd"]})
    documents_in(source)
    monkeypatch.setattr(datasets, "load_dataset", None)
    assert prepare(DataSettings(data=source, tokenizer="char")).tokenizer.vocab_size == 5


@pytest.mark.parametrize("part", ["0.part", "1.part", "3.part"])
def test_a_damaged_part_of_a_download_is_read_again(part, tmp_path, monkeypatch):
    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub, "PART_CHARACTERS", 2)
    source = lay_out(tmp_path / "set", {"train": ["ab", "cd", "ef"]})
    documents_in(source)
    [path] = tmp_path.rglob(part)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert documents_in(source, drop_unknown=True) == ["ab", "cd", "ef"]  # which is another recipe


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
    assert documents_in(lay_out(tmp_path, {"train": ["local"]})) == ["local"]
    assert attempts == []


@pytest.mark.parametrize("source", ["tinystories", "hf:owner/set:config"])
def test_offline_a_hub_source_names_the_default(source):
    with pytest.raises(UserError, match="--data sotu"):
        prepare(DataSettings(data=source))


def test_a_wrong_config_or_column_lists_the_right_ones(tmp_path):
    source = lay_out(tmp_path, {"train": ["a"]}, "english")
    with pytest.raises(UserError, match=r"Available: \['english'\]"):
        documents_in(f"hf:{tmp_path}:french")
    with pytest.raises(UserError, match=r"no column 'body'\. Found: 'url', 'text'"):
        documents_in(source, text_column="body")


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
    assert documents_in(f"hf:{tmp_path}") == ["a", "b"]


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_download_that_is_cut_off_resumes(suffix, tmp_path, monkeypatch):
    texts, fetched, read = [f"{number:010}" for number in range(3600)], [], hub.record_texts
    for shard in range(3):
        rows, path = (
            [{"text": text} for text in texts[1200 * shard :][:1200]],
            tmp_path / f"train-{shard}.{suffix}",
        )
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        if suffix == "parquet":
            pa.parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=500)

    def counted(rows, wanted):
        for item in read(rows, wanted):
            fetched.append(item)
            if len(fetched) in (130, 2300):
                raise ConnectionError
            yield item

    monkeypatch.setattr(hub, "record_texts", counted)
    monkeypatch.setattr(hub, "PART_CHARACTERS", 1000)  # 100 rows
    for _ in range(2):
        with pytest.raises(UserError, match="ConnectionError"):
            documents_in(f"hf:{tmp_path}")
    assert documents_in(f"hf:{tmp_path}") == texts
    assert len(fetched) <= len(texts) + 2 * 100
