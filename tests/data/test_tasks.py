"""The made-up tasks can be solved, and only in the way that each is meant to test."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import undo_last_save, weights_file

import minigpt
from minigpt.cli import main
from minigpt.data.corpus import task_tokenizer
from minigpt.data.tasks import TASKS
from minigpt.measure.scoring import held_out_examples, score_answers

SMALL = {"dim": 32, "heads": 2, "context": 16, "batch_size": 16, "eval_every": 0, "device": "cpu"}


def read(name, length, seed, count=2, held_out=True):
    """Each example as (words, the places of its answers)."""
    task = TASKS[name]
    tokens, scored = task.examples(length, seed, range(count), held_out)
    return [
        ([task.words[i] for i in row[1:]], np.flatnonzero(mask))
        for row, mask in zip(tokens, scored, strict=True)
    ]


def solve(name, before):
    """The next word, from those before it alone."""
    if name == "roles":
        assert before[-1] == " who"
        return before[before.index(" the") + 1]
    if name == "reverse":
        return before[2 * before.index("|") - len(before)]
    assert before[:-1].count(before[-1]) == 1  # so there is only one right answer
    return before[before.index(before[-1]) + 1]


@pytest.mark.parametrize("name", TASKS)
@given(length=st.integers(16, 300), seed=st.integers(0, 2**40))
def test_every_answer_follows_from_the_words_before_it(name, length, seed):
    for words, answers in read(name, length, seed):
        assert len(words) == length
        assert answers[-1] == length - 1
        assert [solve(name, words[:at]) for at in answers] == [words[at] for at in answers]


@given(length=st.integers(16, 100), seed=st.integers(0, 2**40))
def test_roles_come_in_twins_that_a_bag_of_words_cannot_tell_apart(length, seed):
    (first, _), (second, _) = read("roles", length, seed)
    assert sorted(first[:-1]) == sorted(second[:-1])
    assert first[-1] != second[-1]


def test_no_fixed_position_or_offset_solves_copy():
    examples = read("copy", 64, 0, count=400)
    sources = np.array([words.index(words[-1]) for words, _ in examples])
    assert np.bincount(sources).max() < 0.1 * len(examples)


def test_held_out_nouns_are_never_paired_in_training():
    def noun_pairs(count, held_out):
        examples = [words for words, _ in read("roles", 16, 0, count, held_out)]
        return {frozenset((w[w.index(" the") + 1], w[w.index(" the") + 4])) for w in examples}

    held_out = noun_pairs(400, held_out=True)
    assert len(held_out) > 20
    assert not held_out & noun_pairs(3000, held_out=False)


@pytest.mark.parametrize("name", TASKS)
def test_a_batch_is_the_same_however_it_is_divided(name):
    whole, part = (TASKS[name].examples(32, 7, samples, False)[0] for samples in (range(8), range(1, 8, 2)))
    assert np.array_equal(whole[1::2], part)


@pytest.mark.parametrize("name", TASKS)
def test_the_tokenizer_spells_an_example(name):
    tokenizer, [tokens] = task_tokenizer(TASKS[name]), TASKS[name].examples(32, 0, range(1), True)[0]
    assert [tokenizer.start_id, *tokenizer.encode(tokenizer.decode(tokens))] == tokens.tolist()


def test_accuracy_counts_answers_and_exact_counts_examples():
    class Repeats:
        device = torch.device("cpu")
        logits = torch.nn.Identity()

        def hidden(self, ids):
            return torch.eye(3)[ids]

    tokens = np.array([[0, 0, 0, 0], [1, 2, 2, 1]])
    scored = np.array([[True, False, False], [True, True, True]])
    found = score_answers(Repeats(), task_tokenizer(TASKS["copy"]), (tokens, scored))
    assert (found["accuracy"], found["exact"], found["tokens"]) == (2 / 4, 1 / 2, 4)
    assert found["loss"] == pytest.approx(np.log(np.e + 2) - 1 / 2)


@pytest.mark.parametrize(("name", "answers"), [("roles", 600), ("copy", 7)])
def test_max_tokens_is_the_number_of_answers(name, answers):
    assert held_out_examples(TASKS[name], 32, answers)[1].sum() == answers


def test_one_layer_tells_who_bit_whom_with_rope_and_not_without(tmp_path):
    accuracy = {
        pos: minigpt.train(**SMALL, data="task:roles", pos=pos, steps=250, out=tmp_path / pos).summary[
            "val_accuracy"
        ]
        for pos in ("none", "rope")
    }
    assert accuracy["none"] <= 0.5
    assert accuracy["rope"] > 0.99


def test_a_task_resumes_and_is_evaluated_under_every_scaling(tmp_path, capsys):
    run = minigpt.train(**SMALL, data="task:copy", steps=6, save_every=3, out=tmp_path / "run")
    unbroken = weights_file(run)
    undo_last_save(run.folder)
    assert weights_file(minigpt.train(resume=True, out=run)) == unbroken

    flags = ["evaluate", str(run), "--lengths", "8", "1x", "2x", "--scalings", "none", "yarn", "rerope"]
    assert main([*flags, "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["accuracy"] is None for row in rows] == [True, False, False] * 3
    assert rows[1]["accuracy"] == run.summary["val_accuracy"]
    assert main(flags) == 0
    assert "Chance is 1.6%" in capsys.readouterr().out

    found = minigpt.probe(run, samples=1)["probes"]
    assert [name for name, findings in found.items() if findings["applies"]] == [
        "order",
        "bands",
        "attention",
    ]


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--data task:cpy", "Did you mean 'copy'"),
        ("--data task:copy --context 8", "at least 16 tokens"),
        ("--data task:copy --tuning", "holds out its own"),
        ("--val-data task:copy", "text is needed"),
        ("--data task:copy --init-from ROPE", "has its own words"),
    ],
)
def test_bad_requests_are_refused(flags, remedy, rope_run, tmp_path, capsys):
    assert main(["train", *flags.replace("ROPE", str(rope_run)).split(), "--out", str(tmp_path / "run")]) == 2
    assert remedy in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
