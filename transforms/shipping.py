"""Sends a user's function to the workers with the very values that its digest was made from."""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from trainshards.core.errors import UsageError
from trainshards.ops.user.modules import is_users_own
from transforms.beam_internals import pickled


class Snapshot:
    """A function, pickled now and with the user's own modules by value.

    By name, a worker would import such a module anew, and miss what the program has set in it.
    It unpickles as the function, which is how Beam hands it to a worker on every runner.
    """

    def __init__(self, function: Callable[[Any], Any], step: str) -> None:
        own = [
            module
            for name, module in list(sys.modules.items())
            if str(getattr(module, "__dict__", {}).get("__file__")).endswith(".py")
            and module.__name__ == name
            and is_users_own(name)
        ]
        # A module may hold what no pickle can, such as a lock, which an import makes anew.
        with suppress(Exception):
            self._content = pickled(function, own)
            pickle.loads(self._content)
            return
        try:
            self._content = pickled(function)
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise UsageError(
                f"the step {step!r} cannot be sent to the workers: {error}. "
                "Make such a value inside the function, or on its first call."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._content,)
