"""The former place of `catalog.digests`."""

from trainshards.catalog.digests import (
    START_BYTES,
    Digester,
    Share,
    crc_of,
    crc_of_first,
    joined_pieces,
    start_of,
    unpacked_digest,
)

__all__ = [
    "START_BYTES",
    "Digester",
    "Share",
    "crc_of",
    "crc_of_first",
    "joined_pieces",
    "start_of",
    "unpacked_digest",
]
