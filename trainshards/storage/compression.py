"""Forwards to `trainshards.storage.decoding`."""

from trainshards.storage.decoding import (
    BLOCK_BYTES,
    HEAD_BYTES,
    compression_of,
    read_blocks,
    unpacked_head,
    zstd,
)

__all__ = ["BLOCK_BYTES", "HEAD_BYTES", "compression_of", "read_blocks", "unpacked_head", "zstd"]
