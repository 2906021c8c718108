"""CRC-32C, of buffers, of files, and of a whole from the checksums of its parts."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from trainshards import storage
from trainshards.storage.locations import Location

CHECKED_BYTES = 2**18  # a block, which a reader can check alone. Stored outputs depend on it.

_READ_BYTES = 2**20
# Polynomials over GF(2), with the coefficient of x^0 in the top bit.
_MODULUS, _ONE, _X_TO_THE_8 = 0x82F63B78, 1 << 31, 1 << 23


def crc32c(buffer: Any, so_far: int = 0) -> int:
    """The CRC-32C of a buffer. `so_far` is the checksum of the bytes that came before it."""
    if type(buffer) is not bytes:
        buffer = np.frombuffer(buffer, np.uint8)
    return crc32c_extender()(so_far, buffer)


@functools.cache
def crc32c_extender() -> Callable[[int, Any], int]:
    """Gives the library's own `extend(so_far, buffer)`, for a loop over bytes or arrays of them."""
    import google_crc32c  # reading local shards does not need it

    extend: Callable[[int, Any], int] = google_crc32c.extend
    return extend


def crc32c_of_file(path: Location) -> int:
    """The CRC-32C of a file of any size."""
    value = 0
    with storage.open_binary(path) as file:
        while block := file.read(_READ_BYTES):
            value = crc32c(block, value)
    return value


def crc32c_of_blocks(path: Location) -> list[int]:
    """The CRC-32C of each block of a file."""
    with storage.open_binary(path) as file:
        return [crc32c(block) for block in iter(lambda: file.read(CHECKED_BYTES), b"")]


def crc32c_from_blocks(blocks: list[int], size: int) -> int:
    """The CRC-32C of a file of `size` bytes, computed from those of its blocks."""
    value = 0
    for number, block in enumerate(blocks):
        value = joined(value, block, min(CHECKED_BYTES, size - number * CHECKED_BYTES))
    return value


def joined(first: int, second: int, second_size: int) -> int:
    """The checksum of two buffers one after the other, computed from their own checksums."""
    return _shifted(first, second_size) ^ second


def with_zeros(value: int, count: int) -> int:
    """The checksum after `count` more zero bytes, in logarithmic time."""
    return _shifted(value ^ 0xFFFFFFFF, count) ^ 0xFFFFFFFF


def _shifted(value: int, size: int) -> int:
    """Moves a checksum past `size` bytes. A CRC is linear, so that is one multiplication."""
    return _product(value, _power(size)) if value else 0


@functools.lru_cache(256)
def _power(size: int) -> int:
    """x to the power of 8 * size."""
    value, square = _ONE, _X_TO_THE_8
    while size:
        if size & 1:
            value = _product(value, square)
        square, size = _product(square, square), size >> 1
    return value


def _product(left: int, right: int) -> int:
    """Multiplies two polynomials, modulo the one that defines CRC-32C."""
    product = 0
    while left:
        if left & _ONE:
            product ^= right
        left = (left << 1) & 0xFFFFFFFF
        right = (right >> 1) ^ (_MODULUS if right & 1 else 0)
    return product
