import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import SCALINGS, assert_close, random_model
from transformers import TopKLogitsWarper, TopPLogitsWarper

import minigpt
from minigpt.cli import main
from minigpt.model import generation


def assert_greedy_without_a_cache(model):
    prompt = [3, 1, 4, 1, 5]
    new = list(generation.sample(model, prompt, 25))
    assert model(torch.tensor([prompt + new[:-1]]))[0, 4:].argmax(dim=-1).tolist() == new


def test_cached_decoding_equals_uncached(pos):
    assert_greedy_without_a_cache(random_model(pos=pos))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_cached_decoding_equals_uncached_under_every_scaling(scaling):
    assert_greedy_without_a_cache(random_model(context=8, rope_scaling=scaling))


@given(st.floats(0.1, 3), st.integers(1, 40), st.floats(0.05, 0.999), st.integers(0, 99))
def test_filters_match_transformers(temperature, top_k, top_p, seed):
    logits = torch.randn(1, 30, generator=torch.Generator().manual_seed(seed))
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k)(None, logits.double() / temperature))
    assert_close(generation.probabilities(logits[0], temperature, top_k, top_p), expected[0].softmax(dim=0))


def test_a_seed_fixes_the_text(rope_run, capsys):
    def text(seed):
        assert (
            main(["generate", str(rope_run), "--prompt", "The dog", "--seed", seed, "--scaling", "yarn"]) == 0
        )
        return capsys.readouterr().out

    assert text("1") == text("1") != text("2")
    assert text("1").startswith("The dog")


def test_pieces_hold_whole_characters_and_stop_at_the_documents_end(rope_run, monkeypatch):
    model, tokenizer = minigpt.load(rope_run)
    script = [*tokenizer.encode("é 日🐕"), tokenizer.start_id, *tokenizer.encode("next")]
    monkeypatch.setattr(generation, "sample", lambda *arguments: iter(script))
    assert list(minigpt.generate(model, tokenizer, "a")) == ["é", " ", "日", "🐕"]


def test_bytes_that_are_not_utf8_are_shown_and_never_dropped(rope_run, monkeypatch):
    model, tokenizer = minigpt.load(rope_run)
    sampled = b"a\xffb\xe7"
    monkeypatch.setattr(generation, "sample", lambda *arguments: iter(sampled))  # a byte's id is its value
    assert "".join(minigpt.generate(model, tokenizer, "a")) == sampled.decode(errors="replace")


def test_a_learned_table_is_never_overrun(learned_run):
    model, tokenizer = minigpt.load(learned_run)
    assert 0 < len("".join(minigpt.generate(model, tokenizer, "The dog", temperature=0))) <= 10
    with pytest.raises(minigpt.UserError, match=r"end at 16 tokens.*--max-new-tokens"):
        minigpt.generate(model, tokenizer, "The dog", max_new_tokens=11)
