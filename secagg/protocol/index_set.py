"""Sets of indices as bitmaps, which have one encoding and cannot hold a duplicate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from secagg.errors import MalformedMessage

_SET_BITS_BY_BYTE = [[bit for bit in range(8) if byte >> bit & 1] for byte in range(256)]


@dataclass(frozen=True)
class IndexSet:
    """A subset of `range(size)`. Index i is bit i % 8 of byte i // 8."""

    bitmap: bytes
    size: int

    def __post_init__(self) -> None:
        if len(self.bitmap) != (self.size + 7) // 8 or self._bits >> self.size:
            raise MalformedMessage(f"not a bitmap of {self.size} indices")

    @classmethod
    def of(cls, indices: Iterable[int], size: int) -> Self:
        bitmap = bytearray((size + 7) // 8)
        for index in indices:
            bitmap[index >> 3] |= 1 << (index & 7)
        return cls(bytes(bitmap), size)

    def intersect(self, indices: Iterable[int]) -> list[int]:
        """Return the `indices` that are members, in their given order."""
        bitmap = self.bitmap
        return [index for index in indices if bitmap[index >> 3] >> (index & 7) & 1]

    def to_flags(self) -> NDArray[np.uint8]:
        return np.unpackbits(np.frombuffer(self.bitmap, np.uint8), count=self.size, bitorder="little")

    @property
    def _bits(self) -> int:
        return int.from_bytes(self.bitmap, "little")

    def __contains__(self, index: int) -> bool:
        return bool(self.intersect((index,)))

    def __iter__(self) -> Iterator[int]:
        return (8 * offset + bit for offset, byte in enumerate(self.bitmap) if byte for bit in _SET_BITS_BY_BYTE[byte])

    def __len__(self) -> int:
        return self._bits.bit_count()

    def __le__(self, other: Self) -> bool:
        return not self._bits & ~other._bits
