"""Memory allocator hints that reduce page faults in large uploads. Neither changes a result."""

import ctypes
import mmap
import sys
from functools import lru_cache

from secagg.crypto.masks import Lanes

_MIN_HUGE_PAGE_BYTES = 1 << 22  # NumPy's own threshold
_MAX_MMAP_THRESHOLD_BYTES = 31 << 20  # glibc ignores blocks above 32 MiB


def prefer_huge_pages(vector: Lanes) -> None:
    """Request huge pages for `vector`, which must not have been written yet.

    NumPy does so for its own arrays but not for `bytes`, where small pages cost a third of a large round's time.
    """
    if sys.platform == "linux" and vector.nbytes >= _MIN_HUGE_PAGE_BYTES:
        alignment_offset = -vector.ctypes.data % mmap.PAGESIZE
        start = vector.ctypes.data + alignment_offset
        length = vector.nbytes - alignment_offset
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


@lru_cache(maxsize=8)  # the effect is permanent, and a repeated call would zero `byte_count` bytes
def keep_freed_pages(byte_count: int = 2 << 20) -> None:
    """Stop glibc from returning blocks of up to `byte_count` to the system and faulting them in again.

    glibc retains twice the largest block that it has ever unmapped; see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(min(byte_count, _MAX_MMAP_THRESHOLD_BYTES))
