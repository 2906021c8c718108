"""Names of models on the hub, which may pin a revision."""

import os


def name_and_revision(source: str) -> tuple[str, str | None]:
    """Splits `NAME@REVISION`. No name on the hub has an @, but a local path may."""
    if os.path.exists(source):
        return source, None
    name, _, revision = source.partition("@")
    return name, revision or None
