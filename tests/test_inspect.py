import math
import re
import unicodedata

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import CHROMIUM

import minigpt
from minigpt.cli import main
from minigpt.data.vocabularies import byte_tokenizer
from minigpt.model.transformer import Transformer
from minigpt.settings import ModelSettings
from minigpt.support.tables import table

TEXTS = ["The dog bit.", "犬が人を噛んだ", "</script><img src=x onerror=alert(1)>\x1b[31m\n"]
MARGIN = 76  # pixels beside the map, for its labels


@pytest.fixture(scope="module")
def found(rope_run, tmp_path_factory):
    return minigpt.inspect(rope_run, text=TEXTS, out=tmp_path_factory.mktemp("page"))


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH, or in $CHROMIUM")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(params=[360, 1280])
def page(browser, found, request):
    """The page on a phone and on a laptop. No script may fail, and no user's text may run as one."""
    trouble = []
    page = browser.new_page(offline=True, viewport={"width": request.param, "height": 640})
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: trouble.append(dialog.dismiss()))
    page.goto(f"file://{found['page']}")
    yield page
    page.close()
    assert trouble == []


@pytest.fixture
def undrawn(monkeypatch):
    """Figures are made but not rendered, which would take most of the time."""
    monkeypatch.setattr("minigpt.measure.inspection.texts.as_png", lambda figure, title: b"")


def test_losses_equal_a_direct_computation_and_characters_stay_whole(found, rope_run):
    for scaling, name in (("none", "unscaled"), ("yarn", "yarn")):
        model, tokenizer = minigpt.load(rope_run, scaling)
        ids = torch.tensor([tokenizer.start_id, *tokenizer.encode(TEXTS[1])])
        losses = F.cross_entropy(model(ids[None])[0, :-1], ids[1:], reduction="none")
        pieces = found["texts"][1]["pieces"]
        assert [piece["text"] for piece in pieces] == list(TEXTS[1])
        assert [p["loss"][name] for p in pieces] == pytest.approx(
            losses.view(-1, 3).sum(1).tolist(), rel=1e-4
        )
        assert found["texts"][1]["nats"][name] == pytest.approx(losses.sum().item(), rel=1e-5)


def test_a_table_lines_up_in_any_script_and_leaves_text_as_it_is(found):
    totals = found.summary().split("\n\n")[1].splitlines()[1:]
    widths = {sum(1 + (unicodedata.east_asian_width(c) == "W") for c in line) for line in totals}
    assert len(widths) == 1 and TEXTS[1] in totals[3]
    assert table(["", ""], [["1e3", "007"]]).splitlines()[2] == "| 1e3 | 007 |"


def test_the_terminal_gets_the_losses_and_no_escape_code(rope_run, capsys, undrawn):
    assert main(["inspect", str(rope_run), "--text", "The dog", "hTe gdo", TEXTS[2]]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("The model finds “The dog” likelier than “hTe gdo”")
    assert "\x1b" not in printed and "inspect.html" in printed


@pytest.mark.parametrize(
    ("scheme", "shown"),
    [
        ("none", []),
        ("sinusoidal", ["vector", "similarity"]),
        ("t5", ["bias"]),
        ("fox", []),
        ("rope", ["pair's angle"]),
    ],
)
def test_each_scheme_shows_its_own_positions(scheme, shown, undrawn):
    model = Transformer(ModelSettings(pos=scheme, layers=1, heads=2, dim=16, context=16), 257)
    page = minigpt.inspect((model, byte_tokenizer()), "The dog", scalings="none").page
    captions = re.findall("<figcaption>(.*)</figcaption>", page.replace("&#39;", "'"))
    assert all(word in caption for word, caption in zip([*shown, "score"], captions, strict=True))


@pytest.mark.parametrize("kind", ["char", "task", "short"])
def test_a_model_that_cannot_read_our_sentences_gets_its_own_text(kind, tiny, tmp_path, undrawn):
    (tmp_path / "dogs.txt").write_text(" ".join(f"犬が{n}人を噛んだ。" for n in range(300)), "utf-8")
    settings = {
        "char": tiny | {"data": tmp_path / "dogs.txt", "tokenizer": "char"},
        "task": {"data": "task:copy", "layers": 1, "dim": 16},
        "short": tiny | {"pos": "learned"},
    }[kind]
    run = minigpt.train(**settings | {"steps": 1}, out=tmp_path / "run")
    first, second = minigpt.inspect(minigpt.load(run), length="0", scalings="none")["texts"]
    assert first["tokens"] == second["tokens"] >= 15
    assert first["text"] != second["text"]


def test_bad_requests_lose_nothing(learned_run, tmp_path, capsys):
    (tmp_path / "inspect.html").write_text("Mine")
    for flags, remedy in (
        (["--text", "a", "--out", str(tmp_path)], "would be replaced"),
        (["--text", "a" * 16], "positions end at 16"),
        (["--text", ""], "not empty"),
        (["--text", "a", "--length", "2x"], "positions end at 16"),
        (["--text", "a", "--scalings", "yarn"], "needs RoPE"),
    ):
        assert main(["inspect", str(learned_run), *flags]) == 2
        assert remedy in capsys.readouterr().err
    assert (tmp_path / "inspect.html").read_text() == "Mine"


@torch.no_grad()
def test_the_controls_choose_the_map(page, found, rope_run):
    model, tokenizer = minigpt.load(rope_run, "yarn")
    ids = torch.tensor([[tokenizer.start_id, *tokenizer.encode(TEXTS[1])]])
    rotation, block = model.plan(torch.arange(22), 22)[0], model.blocks[1]
    q, k, _ = block.attention.project(
        block.attention_norm(model.blocks[0](model.token_vectors(ids), rotation, None))
    )
    weights = (rotation(k)[0, :, 1] @ rotation(q)[0, -1, 1] / 8**0.5).softmax(dim=0)
    key = int(weights.argmax())

    for control, index in (("text", 1), ("layer", 1), ("head", 2), ("scaling", 1)):
        page.select_option(f"#{control}", index=index)
    assert f"{found['texts'][1]['nats']['yarn']:.2f} nats" in page.inner_text("#texts")
    assert page.locator("figure:visible").count() == 2
    cell = (page.locator("#map").bounding_box()["width"] - MARGIN) / 22
    page.click("#map", position={"x": MARGIN + (key + 0.5) * cell, "y": 21.5 * cell})
    reading = page.inner_text("#reading")
    assert reading.startswith("“だ 3/3” at 21") and reading.endswith(f"at {key}.")
    percent = float(re.search(r"([\d.]+)%", reading)[1])
    assert percent == pytest.approx(100 * float(weights[key]), rel=0.07)


def test_the_page_fits_and_the_reading_is_in_sight_with_the_map(page):
    screen = page.viewport_size
    assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
    page.evaluate("scrollBy(0, document.getElementById('map').getBoundingClientRect().top - innerHeight / 2)")
    corner = page.locator("#map").bounding_box()
    page.mouse.move(corner["x"] + MARGIN + 5, corner["y"] + 5)
    assert "100%" in page.inner_text("#reading")
    reading = page.locator("#reading").bounding_box()
    assert corner["y"] + 100 < reading["y"] <= screen["height"] - reading["height"] + 1


def test_the_controls_agree_with_the_picture_after_back(page):
    def state():
        menus = [menu.input_value() for menu in page.locator("select").all()]
        return menus, page.inner_text("#texts"), page.locator("#map").evaluate("map => map.toDataURL()")

    untouched = state()
    for control in ("scaling", "text", "layer", "head"):
        page.select_option(f"#{control}", index=1)
    chosen = state()
    page.goto("about:blank")
    page.go_back()
    page.evaluate("new Promise(done => setTimeout(done, 100))")  # Menus are restored after the page loads.
    assert state() in (untouched, chosen)


def test_the_keyboard_reaches_each_token_and_each_cell(page, found):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.locator(":focus")

    page.focus("#scaling")
    token = press("Tab", "Tab", "End", "ArrowRight", "ArrowLeft")
    assert token.inner_text().startswith("ん")
    assert token.evaluate("token => getComputedStyle(token).outlineStyle") == "solid"
    loss = found["texts"][1]["pieces"][-2]["loss"]["unscaled"]
    assert f"“ん” at 16 has a loss of {loss:.2f} nats" in page.inner_text("#texts")
    assert press("Tab", "Shift+Tab").inner_text().startswith("ん")
    assert press(*["Tab"] * 6).get_attribute("id") == "map"  # past two more texts and three menus
    press("ArrowUp", *["ArrowDown"] * 3, "End", "ArrowRight", "ArrowLeft")
    assert re.fullmatch("“e” at 3 gives .* to “h” at 2.", page.inner_text("#reading"))
    assert page.locator("#marker").is_visible()


@pytest.mark.parametrize("term", ["token", "1×", "scaling", "loss", "nats", "query", "key", "layer", "head"])
def test_a_term_is_defined_in_the_paragraph_where_it_first_appears(found, term):
    paragraphs = found.page.split("</h1>")[1].split("</p>")
    first = next(text for text in paragraphs if re.search(rf"\b{term}s?(?!\w)", text))
    assert re.search(f"<dfn>{term}s?</dfn>", first)


def first_plot(monkeypatch, scheme, scaling):
    """The axes of the first plot of a model whose training length is 16, so that the plot spans 32."""
    figures = []
    monkeypatch.setattr(
        "minigpt.measure.inspection.texts.as_png", lambda figure, title: figures.append(figure) or b""
    )
    model = Transformer(ModelSettings(pos=scheme, layers=1, heads=2, dim=16, context=16), 257)
    minigpt.inspect((model, byte_tokenizer()), "The dog", scalings=scaling)
    return figures[0].axes[0]


@pytest.mark.parametrize(
    ("scaling", "offsets", "blur"),
    [
        ("none", [*range(32)], 0),
        ("rerope", [*range(8), *[8] * 24], 0),
        ("self-extend:group=4", [*range(4), *[4 + far // 4 for far in range(28)]], 0),
        ("window:sinks=1", [*range(16), *[math.nan] * 15, 15], 0),
        ("tempered", [*range(12), *[8] * 20], 0),
        ("peaks", [*range(12), *[8] * 16, *[10] * 4], 8),
        ("auto", [*range(12), *[8] * 16, *[10] * 4], 8),
    ],
)
def test_the_rotation_is_drawn_at_the_offset_that_a_scaling_gives_a_key(scaling, offsets, blur, monkeypatch):
    frequencies = 10_000 ** (-np.arange(4)[:, None] / 4)
    expected = np.cos(frequencies * offsets)
    expected[:, 12:] *= np.sinc(frequencies * blur / (2 * math.pi))
    drawn = first_plot(monkeypatch, "rope", scaling).images[0].get_array().filled(math.nan)
    np.testing.assert_allclose(drawn, expected, atol=1e-5)


def test_no_bias_is_drawn_for_a_key_that_a_window_hides(monkeypatch):
    bias = first_plot(monkeypatch, "alibi", "window").lines[0].get_ydata()
    assert np.isfinite(bias[:16]).all() and np.isnan(bias[16:31]).all()


def test_a_leading_space_stays_in_the_table_and_none_is_no_text(rope_run, tmp_path):
    summary = minigpt.inspect(rope_run, " a b", "a b", length="0", out=tmp_path).summary()
    assert "|  a b " in summary and "| a b " in summary
    with pytest.raises(minigpt.UserError, match="--text"):
        minigpt.inspect(rope_run, None)
