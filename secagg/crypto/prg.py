"""Two implementations of the same segmented AES-256-CTR keystream, and the choice between them for this CPU."""

from collections.abc import Callable

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

SEGMENT_BYTES = 1 << 19
SCRATCH_BYTES = 16
_MAX_SHORT_STREAM_BYTES = 1 << 14  # up to here, CTR's slower setup outweighs its higher rate
_ZEROS = memoryview(bytes(SEGMENT_BYTES))
_FIRST_COUNTER = (2).to_bytes(4)

# Given a segment index and an output buffer, fills the buffer with the start of that segment. The last SCRATCH_BYTES
# of the buffer are scratch space. Not thread-safe.
type Writer = Callable[[int, memoryview], object]


def create_ctr_writer(key: bytes) -> Writer:
    cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    def write_segment(segment_index: int, output: memoryview) -> None:
        cipher.reset_nonce(segment_index.to_bytes(12) + _FIRST_COUNTER)
        cipher.update_into(_get_zero_plaintext(output), output)

    return write_segment


def create_gcm_writer(key: bytes) -> Writer:
    """GCM encryption of zeros equals CTR from counter 2. The tag is written to the scratch space."""
    encrypt = AESGCM(algorithms.AES256(key).key).encrypt_into
    return lambda segment_index, output: encrypt(segment_index.to_bytes(12), _get_zero_plaintext(output), None, output)


def _get_zero_plaintext(output: memoryview) -> memoryview:
    size = len(output) - SCRATCH_BYTES
    if not 0 <= size <= SEGMENT_BYTES:
        raise ValueError(f"a segment cannot fill {size} bytes")
    return _ZEROS[:size]


# OpenSSL has 512-bit AES for GCM alone. Where that runs, GCM has over twice the rate of CTR; elsewhere, about half.
_HAS_VECTOR_AES = "AVX512_ICL" in np.show_config("dicts").get("SIMD Extensions", {}).get("found", ())
create_writer = create_gcm_writer if _HAS_VECTOR_AES else create_ctr_writer


def select_writer_factory(stream_bytes: int) -> Callable[[bytes], Writer]:
    """Return the implementation that generates a keystream of `stream_bytes` fastest, its key setup included."""
    return create_gcm_writer if stream_bytes <= _MAX_SHORT_STREAM_BYTES else create_writer
