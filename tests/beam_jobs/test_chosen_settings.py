"""`describe` shows the settings that the user chose, and no others."""

from pathlib import Path

import pytest

from beam_jobs.describe import with_chosen_settings
from tests.support.every_job import flags_for
from tests.support.jobs import run
from trainshards.audit.description import describe


def chosen(path):
    description = describe(str(path), samples=0, rows=1, tokenizer=None)
    return with_chosen_settings(description)["settings"]


def test_what_the_job_worked_out_is_left_out(tmp_path):
    flags = flags_for("codegeex", tmp_path / "in") | {"output": tmp_path / "out"}
    made = run("codegeex", **flags, shuffle=True, seed=0)
    assert made.manifest["settings"]["eod_id"] == 50256
    assert made.manifest["settings"]["given_flags"] == ["seq_length", "shuffle"]
    assert chosen(made.output) == {"seq_length": 15, "shuffle": True}
    again = run("codegeex", **flags, shuffle=True, eod_id=50256)
    assert not again.is_new and again.manifest == made.manifest


@pytest.mark.slow
def test_a_later_setting_for_the_loaders_is_shown(tmp_path):
    flags = flags_for("squad", tmp_path / "in") | {"output": tmp_path / "out", "mode": "dev"}
    run("squad", **flags)
    assert not run("squad", **flags, n_best_size=5).is_new
    assert chosen(tmp_path / "out").keys() == {"tokenizer", "mode", "n_best_size"}


def test_an_output_without_given_flags_is_compared_with_the_defaults():
    settings = chosen(Path(__file__).parents[1] / "stored/version-2/mixture")
    inherited = settings.pop("converted_from")["settings"]
    assert settings == {"format": ["arrow"], "weights": [1.0]}
    assert inherited["seq_length"] == 4
    assert inherited.keys().isdisjoint({"fit", "append_eod", "seed", "objective"})


def test_a_pipeline_of_ones_own_keeps_all():
    described = {"job": "pipeline", "settings": {"seed": 0}}
    assert with_chosen_settings(described) == described
