"""Names on the Hugging Face hub, and requests to it that fail.

transformers takes a failed request to mean that a file is absent. It then goes on without that
file, such as the config or the chat template, and silently gives another tokenizer.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_REFUSALS = ("status 401", "status 403")


def name_and_revision(source: str) -> tuple[str, str | None]:
    """Splits `NAME@REVISION`. No name on the hub has an @, but a local path may."""
    if os.path.exists(source):
        return source, None
    name, _, revision = source.partition("@")
    return name, revision or None


@contextmanager
def no_failed_request(snapshot: str) -> Iterator[None]:
    """Raises ConnectionError if a request in the block failed, and no later try made up for it.

    If the hub denied access, as for a gated model, that is a ConnectionRefusedError.

    Args:
        snapshot: The hub library's folder for the commit that is being loaded, or nothing.
    """
    import huggingface_hub

    if snapshot and not huggingface_hub.is_offline_mode():
        # The library remembers absent files for good, whatever made them seem absent.
        commit = Path(snapshot)
        shutil.rmtree(commit.parents[1] / ".no_exist" / commit.name, ignore_errors=True)
    # The class, since the library makes a new client after a connection has failed.
    client: Any = type(huggingface_hub.get_session())
    send, failures = client.send, dict[tuple[str, str], str]()

    def watched(self: Any, request: Any, **options: Any) -> Any:
        path = request.url.path
        if path.startswith("/api/") and not path.startswith("/api/models/"):
            return send(self, request, **options)  # it is about no model
        key = request.method, path
        try:
            response = send(self, request, **options)
        except Exception as error:
            failures[key] = repr(error)
            raise
        failures.pop(key, None)
        if failure := _failure_in(request, response):
            failures[key] = failure
        return response

    client.send = watched
    try:
        yield
    except Exception:
        if not failures:  # or else they are the cause, whatever transformers made of them
            raise
    finally:
        client.send = send
    for (_, path), failure in failures.items():
        kind = ConnectionRefusedError if failure in _REFUSALS else ConnectionError
        raise kind(f"the request to the hub for {path} failed with {failure}")


def _failure_in(request: Any, response: Any) -> str | None:
    """Describes a response that is a failure. A file that is plainly absent is none.

    The library asks whether a file exists with HEAD, and downloads it only if it does.
    """
    status, is_question = response.status_code, request.method == "HEAD"
    if status == 404 and (is_question or "/api/" in request.url.path):
        return None
    if status >= 400:
        return f"status {status}"
    if is_question and status == 200 and "x-repo-commit" not in response.headers:
        return "an answer that is not the hub's"
    return None
