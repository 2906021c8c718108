"""Sends a user's function to the workers with the very values that its digest was made from."""

import os
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

import cloudpickle

from trainshards.core.errors import UsageError
from trainshards.ops.user.modules import is_users_own


class Snapshot:
    """Holds a function as it is now, pickled together with the user's own modules.

    If those went by name, a worker would import them anew, and miss what the program has set in
    them. A snapshot unpickles as the function itself, so a worker never sees this class.
    """

    def __init__(self, function: Callable[[Any], Any], step: str) -> None:
        own = [
            module
            for name, module in list(sys.modules.items())
            if str(getattr(module, "__dict__", {}).get("__file__")).endswith(".py")
            and module.__name__ == name
            and is_users_own(name)
        ]
        # A module may hold what cannot be pickled, such as a lock. It then has to go by name.
        with suppress(Exception):
            self._content = _pickled_with(function, own)
            pickle.loads(self._content)
            return
        try:
            self._content = cloudpickle.dumps(function)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise UsageError(
                f"the step {step!r} cannot be sent to the workers: {error}. "
                "Make such a value inside the function, or on its first call."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._content,)


def _pickled_with(value: Any, modules: list[ModuleType]) -> bytes:
    """Pickles a value with the code and the data that it uses from these modules."""
    with ExitStack() as registered:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(value)


def label_of(function: Callable[..., Any]) -> str:
    """Returns a function's name for a transform's label. A lambda goes by its file and line."""
    name = getattr(function, "__name__", type(function).__name__)
    if name != "<lambda>":
        return name
    code = function.__code__
    return f"<lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}>"
