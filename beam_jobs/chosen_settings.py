"""Picks the settings that a user chose from all those that a manifest records.

A manifest names the flags of the run that made it. Older outputs lack that list, and a later run
may change a setting for the loaders and leave the list alone, so the job's defaults count too.
"""

import dataclasses
import importlib
from typing import Any

from beam_jobs.__main__ import JOBS
from beam_jobs.invocation import is_default
from beam_jobs.trainer_options import TrainerOptions
from trainshards.sink.command import GIVEN_FLAGS


def with_chosen_settings(described: dict[str, Any]) -> dict[str, Any]:
    """Leaves the defaults out of a description's settings, and out of those that it inherited.

    The defaults of a user's own pipeline are not known, so its settings all stay.
    """
    job, settings = described.get("job"), described.get("settings", {})
    chosen = _chosen(job, settings) if job in JOBS else dict(settings)
    if origin := settings.get("converted_from"):
        chosen["converted_from"] = with_chosen_settings(origin)
    return described | {"settings": chosen}


def _chosen(job: str, settings: dict[str, Any]) -> dict[str, Any]:
    options = importlib.import_module(f"beam_jobs.{job}").Options
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    # The other settings are no flags, but what the job tells the loaders.
    flags = {name: value for name, value in settings.items() if name in defaults}
    changed = {
        name: value for name, value in flags.items() if not is_default(value, defaults[name])
    }
    given = settings.get(GIVEN_FLAGS)
    chosen = {}
    for name, value in flags.items():
        usual = defaults[name]
        if issubclass(options, TrainerOptions):
            others = {other: changed[other] for other in changed if other != name}
            usual = options.implied_by(others).get(name, usual)
        # Where the default is None, the job records what it worked out, such as the EOD's id.
        is_worked_out = given is not None and defaults[name] is None
        if name in (given or ()) or not (is_worked_out or is_default(value, usual)):
            chosen[name] = value
    return chosen
