"""Dictionary encoding of short strings of few distinct values, a few times as fast as Arrow's general encoder."""

from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic
from numpy.typing import NDArray

Array = NDArray[Any]

_MAX_LENGTH = 16
_MAX_VALUES = 2048
_SLOT_BITS = 13

# For each length, the masks of the bytes that a string has in its first and second word.
_MASKS = (255 * np.tri(_MAX_LENGTH + 1, _MAX_LENGTH, k=-1, dtype=np.uint8)).view(np.uint64)


@intrinsic
def _load_word(_typing: Any, address: Any) -> Any:
    """Return the 8 bytes at `address`, which need not be aligned."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word_type = context.get_value_type(types.uint64)
        return builder.load(builder.inttoptr(arguments[0], word_type.as_pointer()), align=1, typ=word_type)

    return types.uint64(address), generate


@njit(cache=True, nogil=True)
def _encode_strings(
    address: int, offsets: Array, tail: Array, slots: Array, entries: Array, first_rows: Array, codes: Array
) -> int:
    """Return the number of distinct strings, or -1 if one is too long or they are too many.

    A string is identified by its length and two words, which are a row of `entries`. `slots` is a hash table of codes
    with linear probing. `tail` is a padded copy of the last bytes, so that no read goes past the end of the content.
    """
    tail_start = max(offsets[-1] - _MAX_LENGTH, 0)
    tail_address = np.intp(tail.ctypes.data) - tail_start
    count = 0
    for i in range(len(codes)):
        start = offsets[i]
        length = np.uint64(offsets[i + 1] - start)
        if length > _MAX_LENGTH:
            return -1
        string_address = start + (address if start < tail_start else tail_address)
        low = _load_word(string_address) & _MASKS[length, 0]
        high = _load_word(string_address + 8) & _MASKS[length, 1]
        mixed = (low ^ (high + length) * np.uint64(0xC2B2AE3D27D4EB4F)) * np.uint64(0x9E3779B97F4A7C15)
        slot = mixed >> np.uint64(64 - _SLOT_BITS)
        while slots[slot] >= 0:
            code = np.uintp(slots[slot])
            if not (entries[code, 0] ^ low) | (entries[code, 1] ^ high) | (entries[code, 2] ^ length):
                break
            slot = (slot + np.uint64(1)) % np.uint64(2**_SLOT_BITS)
        if slots[slot] < 0:
            if count == _MAX_VALUES:
                return -1
            slots[slot] = count
            entries[count, 0] = low
            entries[count, 1] = high
            entries[count, 2] = length
            first_rows[count] = i
            count += 1
        codes[i] = slots[slot]
    return count


def encode_short_strings(content: Array, offsets: Array) -> tuple[NDArray[np.int32], NDArray[np.intp]] | None:
    """Return a code for each string ``content[offsets[i]:offsets[i + 1]]``, and the first row of each code.

    The result is None if a string has over 16 bytes, or if there are over 2,048 distinct ones.
    """
    last_bytes = content[: offsets[-1]][-_MAX_LENGTH:]
    codes = np.empty(len(offsets) - 1, dtype=np.int32)
    first_rows = np.empty(_MAX_VALUES, dtype=np.intp)
    count = _encode_strings(
        address=content.ctypes.data,
        offsets=np.require(offsets, np.int64, requirements=["C", "W"]),
        tail=np.concatenate([last_bytes, np.zeros(_MAX_LENGTH, dtype=np.uint8)]),
        slots=np.full(2**_SLOT_BITS, -1, dtype=np.int16),
        entries=np.empty((_MAX_VALUES, 3), dtype=np.uint64),
        first_rows=first_rows,
        codes=codes,
    )
    return None if count < 0 else (codes, first_rows[:count])
