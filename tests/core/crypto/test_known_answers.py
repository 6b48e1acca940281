"""Our use of each primitive against published test vectors.

The vectors are those of the RFCs and of NIST's CAVP file gcmEncryptExtIV256.rsp, read from the PyCA project's
`cryptography_vectors` 50.0.2; RFC 7748 §6.1 and GCM test case 14 were read from public test suites that quote them.
"""

import hmac

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from secagg import Identity, Primitives, ProtocolViolation, Threads
from secagg.crypto import prg
from secagg.crypto.masks import Mask, add_masks, generate_keystream

PRIMITIVES = Primitives()
SEGMENT_BYTES = 1 << 19


def test_x25519_matches_rfc_7748_section_5_2():
    scalar = bytes.fromhex("a546e36bf0527c9d3b16154b82465edd62144c0ac1fc5a18506a2244ba449ac4")
    point = bytes.fromhex("e6db6867583030db3594c1a424b15f7c726624ec26b3353b10a903a6d0ab1c4c")
    assert PRIMITIVES.agree(scalar, [point]) == [
        bytes.fromhex("c3da55379de9c6908e94ea4df28d084f32eccf03491c71f754b4075577a28552")
    ]


def test_key_agreement_matches_rfc_7748_section_6_1():
    alice = bytes.fromhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
    bob = bytes.fromhex("5dab087e624a8a4b79e17f8b83800ee66f3bb1292618b6fd1c2f8b27ff88e0eb")
    shared = bytes.fromhex("4a5d9d5ba4ce2de1728e3bf480350f25e07e21c947d19e3376f09b3c1e161742")
    assert PRIMITIVES.public_key(alice).hex() == "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"
    assert PRIMITIVES.public_key(bob).hex() == "de9edb7d7b7dc1b4d35b61c2ece435373f8343c85b78674dadfc7e146f882b4f"
    assert (
        PRIMITIVES.agree(alice, [PRIMITIVES.public_key(bob)])
        == PRIMITIVES.agree(bob, [PRIMITIVES.public_key(alice)])
        == [shared]
    )


@pytest.mark.parametrize("size", [0, 31, 33])
def test_x25519_rejects_key_of_wrong_length(size):
    valid_key = bytes(range(1, 33))
    invalid_key = bytes(range(1, size + 1))
    with pytest.raises(ValueError, match=f"32 bytes, not {size}"):
        PRIMITIVES.public_key(invalid_key)
    with pytest.raises(ValueError, match=f"32 bytes, not {size}"):
        PRIMITIVES.agree(invalid_key, [valid_key])
    with pytest.raises(ProtocolViolation, match="not 32 bytes"):
        PRIMITIVES.agree(valid_key, [invalid_key])


def test_x25519_agrees_with_openssl_for_unclamped_scalars_and_any_high_bit():
    rng = np.random.default_rng(0)
    for _ in range(50):
        secret, public = rng.bytes(32), rng.bytes(32)
        private_key = X25519PrivateKey.from_private_bytes(secret)
        assert PRIMITIVES.public_key(secret) == private_key.public_key().public_bytes_raw()
        assert PRIMITIVES.agree(secret, [public]) == [private_key.exchange(X25519PublicKey.from_public_bytes(public))]


FIELD_PRIME = 2**255 - 19
ORDER_8_POINTS = [
    325606250916557431795983626356110631294008115727848805560023387167927233504,
    39382357235489614581723060781553021112529911719440698176882885853963445705823,
]


@pytest.mark.parametrize("high_bit", [0, 2**255])
@pytest.mark.parametrize("u", [0, 1, FIELD_PRIME - 1, FIELD_PRIME, FIELD_PRIME + 1, *ORDER_8_POINTS])
def test_key_agreement_rejects_every_encoding_of_low_order_point(u, high_bit):
    for secret in bytes(32), bytes(range(32)), b"\xff" * 32:
        with pytest.raises(ProtocolViolation, match="low order"):
            PRIMITIVES.agree(secret, [PRIMITIVES.public_key(secret), (u + high_bit).to_bytes(32, "little")])


@pytest.mark.parametrize("u", range(2, 19))
def test_key_agreement_reduces_non_canonical_point(u):
    publics = [value.to_bytes(32, "little") for value in (u, u + FIELD_PRIME, u + FIELD_PRIME + 2**255)]
    private_key = X25519PrivateKey.from_private_bytes(bytes(range(32)))
    expected = private_key.exchange(X25519PublicKey.from_public_bytes(publics[0]))
    assert PRIMITIVES.agree(bytes(range(32)), publics) == [expected] * 3


@pytest.mark.parametrize(
    ("seed", "public", "message", "signature"),
    [
        (
            "9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60",
            "d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a",
            "",
            "e5564300c360ac729086e2cc806e828a84877f1eb8e5d974d873e06522490155"
            "5fb8821590a33bacc61e39701cf9b46bd25bf5f0595bbe24655141438e7a100b",
        ),
        (
            "c5aa8df43f9f837bedb7442f31dcb7b166d38535076f094b85ce3a2e0b4458f7",
            "fc51cd8e6218a1a38da47ed00230f0580816ed13ba3303ac5deb911548908025",
            "af82",
            "6291d657deec24024827e69c3abe01a30ce548a284743a445e3680d7db5ac3ac"
            "18ff9b538d16f290ae67f760984dc6594a7c15e9716ed28dc027beceea1ec40a",
        ),
    ],
    ids=["test 1", "test 3"],
)
def test_ed25519_matches_rfc_8032_section_7_1(seed, public, message, signature):
    seed, public, message, signature = map(bytes.fromhex, (seed, public, message, signature))
    assert Identity("name", seed).public_key == public
    assert PRIMITIVES.sign(seed, message) == signature
    assert PRIMITIVES.verify(public, message, signature)
    assert not PRIMITIVES.verify(public, message + b"\0", signature)


def test_key_derivation_matches_rfc_5869_case_3():
    """The one SHA-256 case without a salt, as we use it. A shorter output is a prefix of a longer one."""
    assert (
        PRIMITIVES.derive(b"\x0b" * 22, b"").hex() == "8da4e775a563c18f715f802a063c5a31b8a11f5c5ee1879ec3454e5f3c738d2d"
    )


def test_key_derivation_uses_label_as_rfc_5869_info():
    extracted = bytes.fromhex("19ef24a32c717b167f33a91d6f648bdf96596776afdb6377ac434c1c293ccb04")  # the PRK of case 3
    assert PRIMITIVES.derive(b"\x0b" * 22, b"label") == hmac.digest(extracted, b"label\x01", "sha256")


def test_seal_matches_nist_aes_256_gcm():
    key = bytes.fromhex("24501ad384e473963d476edcfe08205237acfd49b5b8f33857f8114e863fec7f")
    nonce = bytes.fromhex("9ff18563b978ec281b3f2794")
    associated = bytes.fromhex("adb5ec720ccf9898500028bf34afccbcaca126ef")
    plaintext = bytes.fromhex(
        "27f348f9cdc0c5bd5e66b1ccb63ad920ff2219d14e8d631b3872265cf117ee86757accb158bd9abb3868fdc0d0b074b5f01b2c"
    )
    sealed = bytes.fromhex(
        "eb7cb754c824e8d96f7c6d9b76c7d26fb874ffbf1d65c6f64a698d839b0b06145dae82057ad55994cf59ad7f67c0fa5e85fab8"
        "bc95c532fecc594c36d1550286a7a3f0"
    )
    assert PRIMITIVES.seal(key, nonce, associated, plaintext) == sealed
    assert PRIMITIVES.open(key, nonce, associated, sealed) == plaintext
    assert PRIMITIVES.open(key, nonce, associated[1:], sealed) is None


def generate_ctr_keystream(key, counter_block, size):
    return Cipher(algorithms.AES256(key), modes.CTR(counter_block)).encryptor().update(bytes(size))


def test_reference_counter_mode_matches_rfc_3686():
    key = bytes.fromhex("f6d66d6bd52d59bb0796365879eff886c66dd51a5b6a99744b50590c87a23884")
    stream = generate_ctr_keystream(key, bytes.fromhex("00faac24c1585ef15a43d87500000001"), 32)
    encrypted = bytes(byte ^ plaintext for plaintext, byte in enumerate(stream))
    assert encrypted.hex() == "f05e231b3894612c49ee000b804eb2a9b8306b508f839d6a5530831d9344af1c"


@pytest.fixture(params=[prg.create_ctr_writer, prg.create_gcm_writer])
def writer_implementation(request, monkeypatch):
    monkeypatch.setattr(prg, "create_writer", request.param)
    monkeypatch.setattr(prg, "_MAX_SHORT_STREAM_BYTES", 0)


@pytest.mark.usefixtures("writer_implementation")
def test_writer_fills_any_length_of_any_segment_in_any_order():
    key = bytes(range(32))
    write = prg.create_writer(key)
    for segment, size in (3, 5), (0, 17), (256, 1), (1, 0), (1 << 32, 33):
        output = memoryview(bytearray(b"x" * (size + prg.SCRATCH_BYTES)))
        write(segment, output)
        assert output[:size] == generate_ctr_keystream(key, segment.to_bytes(12) + (2).to_bytes(4), size)
    with pytest.raises(ValueError, match="cannot fill"):
        write(0, memoryview(bytearray(SEGMENT_BYTES + prg.SCRATCH_BYTES + 1)))
    with pytest.raises(ValueError, match="key size"):
        prg.create_writer(key[:16])


@pytest.mark.usefixtures("writer_implementation")
def test_first_mask_block_matches_gcm_test_case_14():
    assert generate_keystream(bytes(32), 4, "<u4").tobytes().hex() == "cea7403d4d606b6e074ec5d3baf39d18"


@pytest.mark.usefixtures("writer_implementation")
@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("dtype", ["<u1", "<u2", "<u4", "<u8"])
def test_masks_are_aes_256_ctr_from_counter_2_in_each_segment(dtype, workers):
    """At this size and mask count, two workers partition the segments and three partition the masks."""
    size = 4 * SEGMENT_BYTES + 24
    masks = [Mask(bytes([number]) * 32, added=number % 3 > 0) for number in range(8)]
    actual, expected = np.zeros((2, size // np.dtype(dtype).itemsize), dtype)
    for key, added in masks:
        segments = b"".join(
            generate_ctr_keystream(key, index.to_bytes(12) + (2).to_bytes(4), SEGMENT_BYTES) for index in range(5)
        )
        (np.add if added else np.subtract)(expected, np.frombuffer(segments[:size], dtype), out=expected)
    add_masks(actual, masks, Threads(workers))
    assert np.array_equal(actual, expected)
