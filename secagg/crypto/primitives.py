"""The cryptography of the state machines, in one object that tests and the model checker can replace."""

import os
from collections.abc import Callable, Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256, Hash
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from nacl.bindings import crypto_scalarmult, crypto_scalarmult_base
from nacl.exceptions import BadSignatureError, CryptoError
from nacl.signing import SigningKey, VerifyKey

from secagg import wire
from secagg.crypto import masks, shamir
from secagg.errors import ProtocolViolation
from secagg.executor import Executor, Threads, validate_executor

Entropy = Callable[[int], bytes]

KEY_BYTES = 32
SIGNATURE_BYTES = 64
SEALED_SHARE_BYTES = shamir.SHARE_BYTES + 16
_SHA256 = SHA256()


def encode_with_domain(purpose: str, *parts: object) -> bytes:
    """Encode `parts` for hashing, signing or key derivation: unambiguously, and valid for `purpose` only."""
    return wire.pack((f"secagg/1/{purpose}", *parts))


def sha256(data: bytes | memoryview) -> bytes:
    return Hash.hash(_SHA256, data)


def _validate_key(key: bytes) -> bytes:
    """Return `key`. PyNaCl passes X25519 keys to libsodium, which reads 32 bytes, without checking their length."""
    if len(key) != KEY_BYTES:
        raise ValueError(f"an X25519 key has {KEY_BYTES} bytes, not {len(key)}")
    return key


class Primitives:
    """X25519, Ed25519, HKDF-SHA-256, AES-256 and Shamir sharing (specs/protocol.md §2). Keys are plain bytes.

    Args:
        entropy: Returns the given number of random bytes. Outside tests it must be a cryptographic source.
        executor: Runs the masking; by default, `Threads()`.

    Raises:
        InputError: `executor` is not an `Executor`.
    """

    def __init__(self, entropy: Entropy = os.urandom, executor: Executor | None = None) -> None:
        self.entropy = entropy
        self.executor = Threads() if executor is None else validate_executor(executor)

    def sign(self, secret: bytes, statement: bytes) -> bytes:
        """Sign with Ed25519.

        Args:
            secret: The 32-byte seed of the signing key.
            statement: The bytes to sign.

        Returns:
            The 64-byte signature.
        """
        return SigningKey(secret).sign(statement).signature

    def verify(self, public: bytes, statement: bytes, signature: bytes) -> bool:
        """Verify an Ed25519 signature.

        Args:
            public: The signer's public key.
            statement: The signed bytes.
            signature: The 64-byte signature.

        Returns:
            Whether the signature is valid.
        """
        try:
            VerifyKey(public).verify(statement, signature)
        except BadSignatureError:
            return False
        return True

    def public_key(self, secret: bytes) -> bytes:
        """Compute an X25519 public key.

        Args:
            secret: The 32-byte private key.

        Returns:
            The 32-byte public key.
        """
        return crypto_scalarmult_base(_validate_key(secret))

    def agree(self, secret: bytes, publics: Sequence[bytes]) -> list[bytes]:
        """Run X25519 key agreement with several peers.

        Args:
            secret: The private key.
            publics: The peers' public keys.

        Returns:
            The shared secret for each of `publics`.

        Raises:
            ProtocolViolation: A public key has low order or the wrong length.
        """
        _validate_key(secret)
        try:
            return [crypto_scalarmult(secret, _validate_key(public)) for public in publics]
        except CryptoError, ValueError:
            raise ProtocolViolation(f"a public key has low order, or is not {KEY_BYTES} bytes") from None

    def derive(self, secret: bytes, info: bytes) -> bytes:
        """Derive a key with HKDF-SHA-256, without a salt.

        Args:
            secret: The input key material.
            info: The context that the key is bound to.

        Returns:
            The 32-byte key.
        """
        return HKDF(_SHA256, KEY_BYTES, None, info).derive(secret)

    def seal(self, key: bytes, nonce: bytes, associated: bytes, share: bytes) -> bytes:
        """Encrypt with AES-256-GCM.

        Args:
            key: The 32-byte key.
            nonce: 12 bytes, never reused under `key`.
            associated: Data that is authenticated but not encrypted.
            share: The plaintext.

        Returns:
            The ciphertext and its 16-byte tag.
        """
        return AESGCM(key).encrypt(nonce, share, associated)

    def open(self, key: bytes, nonce: bytes, associated: bytes, sealed: bytes) -> bytes | None:
        """Decrypt the result of `seal`.

        Args:
            key: The 32-byte key.
            nonce: The nonce given to `seal`.
            associated: The associated data given to `seal`.
            sealed: The ciphertext and its tag.

        Returns:
            The plaintext, or None if authentication fails.
        """
        try:
            return AESGCM(key).decrypt(nonce, sealed, associated)
        except InvalidTag:
            return None

    def split(self, secret: bytes, threshold: int, xs: Sequence[int]) -> list[bytes]:
        """Split a secret into Shamir shares.

        Args:
            secret: 32 bytes.
            threshold: The number of shares that recover `secret`. Fewer reveal nothing.
            xs: Distinct, positive evaluation points.

        Returns:
            One share for each of `xs`.
        """
        return shamir.split(secret, threshold, xs, self.entropy)

    def combine(self, xs: Sequence[int], shares: Sequence[bytes]) -> bytes:
        """Recover a secret from Shamir shares.

        Args:
            xs: The evaluation point of each share.
            shares: As many shares as the threshold.

        Returns:
            The secret. A wrong share gives a wrong secret, so the caller must verify it.
        """
        return shamir.combine(xs, shares)

    def add_masks(self, vector: masks.Lanes, applied: Sequence[masks.Mask], words: int = 0) -> None:
        """Add or subtract keystreams in place.

        Args:
            vector: The lanes to mask.
            applied: The key and sign of each mask.
            words: The number of 64-bit lanes at the end of `vector`.
        """
        masks.add_masks(vector, applied, self.executor, words)
