"""Who gets the length warm-up and the schemes' own defaults, and who keeps a plain recipe."""

import pytest

import minigpt
from minigpt.presets import preset_names, read_config
from minigpt.training.defaults import todays_defaults
from minigpt.training.resolve import run_settings

SCHEMES = ["none", "sinusoidal", "learned", "rope", "alibi"]
PLAIN = {"length_warmup": 0, "start_token": "off", "pos_init": "random", "pos_scale": 1}


def recipe(config=None, parent=None, **given):
    settings = run_settings(read_config(config, given.get("pos")) | given, parent, todays_defaults())
    return settings.model_dump(include=set(PLAIN))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_warms_up_by_default_and_flags_undo_it(scheme):
    found = recipe(pos=scheme)
    assert found == recipe("cpu", pos=scheme)
    assert found["length_warmup"] > 0
    assert (found["start_token"] == "on") == (scheme == "none")
    assert (found["pos_init"] == "smooth") == (scheme == "learned")
    assert recipe(pos=scheme, **PLAIN) == PLAIN


@pytest.mark.parametrize("scheme", SCHEMES)
def test_tasks_and_other_presets_have_the_plain_recipe(scheme):
    assert recipe("cpu", pos=scheme, data="task:copy") == PLAIN
    for preset in set(preset_names()) - {"cpu", "cpu-code"}:
        assert recipe(preset, pos=scheme) == PLAIN


def test_a_fine_tune_has_no_warm_up_and_keeps_what_its_weights_need():
    def tuned(parent, **given):
        return recipe(parent=run_settings({"pos": parent}, None, todays_defaults()), init_from="x", **given)

    assert tuned("none") == PLAIN | {"start_token": "on"}
    assert tuned("sinusoidal") == PLAIN | {"pos_scale": 1.5}
    assert tuned("rope", pos="none") == tuned("sinusoidal", pos="alibi") == PLAIN


def test_a_resumed_run_keeps_its_recipe(tiny, tmp_path):
    first = minigpt.train(**tiny | PLAIN | {"steps": 1}, pos="none", out=tmp_path)
    assert minigpt.train(resume=True, out=tmp_path, pos="none").settings == first.settings
