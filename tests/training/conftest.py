import pytest

from minigpt.training.recorder import Recorder


@pytest.fixture(scope="module", autouse=True)
def no_loss_plots():
    """Drawing takes longer than these runs do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Recorder, "draw_loss", lambda self: None)
        yield
