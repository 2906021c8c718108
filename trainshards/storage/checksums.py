"""CRC-32C, of buffers, of files, and of a whole from the checksums of its parts."""

from typing import Any

import numpy as np

from trainshards import storage
from trainshards.storage.locations import Location

_BLOCK_BYTES = 2**20
# Polynomials over GF(2), with the coefficient of x^0 in the top bit.
_MODULUS, _ONE, _X_TO_THE_8 = 0x82F63B78, 1 << 31, 1 << 23


def crc32c(buffer: Any, so_far: int = 0) -> int:
    """`so_far` is the checksum of the bytes that came before."""
    import google_crc32c  # reading shards does not need it

    return int(google_crc32c.extend(so_far, np.frombuffer(buffer, np.uint8)))


def crc32c_of_file(path: Location) -> int:
    """Streams the file, so its size does not matter."""
    value = 0
    with storage.open_binary(path) as file:
        while block := file.read(_BLOCK_BYTES):
            value = crc32c(block, value)
    return value


def joined(first: int, second: int, second_size: int) -> int:
    """The checksum of two buffers, one after the other."""
    return _shifted(first, second_size) ^ second


def with_zeros(value: int, count: int) -> int:
    """The checksum after `count` more zero bytes, in logarithmic time."""
    return _shifted(value ^ 0xFFFFFFFF, count) ^ 0xFFFFFFFF


def _shifted(value: int, size: int) -> int:
    """Multiplies by x to the power of 8 * size."""
    power = _X_TO_THE_8
    while size:
        if size & 1:
            value = _product(value, power)
        power, size = _product(power, power), size >> 1
    return value


def _product(left: int, right: int) -> int:
    product = 0
    while left:
        if left & _ONE:
            product ^= right
        left = (left << 1) & 0xFFFFFFFF
        right = (right >> 1) ^ (_MODULUS if right & 1 else 0)
    return product
