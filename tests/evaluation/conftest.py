import pytest

import minigpt


@pytest.fixture(scope="session")
def model(rope_run):
    """A loaded model and its tokenizer. Its results are not saved, so no time goes into plots."""
    return minigpt.load(rope_run)
