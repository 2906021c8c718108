"""Spares Beam two answers that it works out again and again, for each transform of a pipeline."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from beam_jobs.runners.patching import internal, replaced

_OPTIONS, _STATE = "options.pipeline_options.PipelineOptions", "transforms.userstate"


@contextmanager
def taking_shortcuts() -> Iterator[None]:
    """Patches Beam for a while. Workers that are forked meanwhile keep the patches."""
    usual_view = internal(_OPTIONS, "view_as").view_as
    usual_specs = internal(_STATE, "get_dofn_specs").get_dofn_specs
    wrapper = internal("transforms.core.CallableWrapperDoFn")
    views: dict[tuple[int, type], Any] = {}

    def view_as(options: Any, cls: type) -> Any:
        # Each new view builds a parser. All views share their values, so one of a kind will do.
        key = id(options._all_options), cls  # the view keeps that dict alive
        if key not in views:
            views[key] = usual_view(options, cls)
        return views[key]

    def get_dofn_specs(dofn: Any) -> Any:
        # Beam looks for state and timers in each of some thirty methods, and in no plain function.
        if type(dofn) is wrapper and not inspect.ismethod(dofn.process):
            return set(), set()
        return usual_specs(dofn)

    with replaced(_OPTIONS, "view_as", view_as), replaced(_STATE, "get_dofn_specs", get_dofn_specs):
        yield
