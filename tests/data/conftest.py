import pytest


@pytest.fixture(autouse=True)
def undrawn_plots(monkeypatch):
    """Drawing takes longer than training and measuring a tiny model, and these tests look at no plot."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write(b"<svg></svg>"))
