"""Ideal cryptography. Each value is a term, and the server derives a term only by the rules recorded here.

A term is identified by the output of the real primitive, so the state machines and the wire format run unchanged.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from secagg import Identity, Phase, Primitives
from secagg.crypto.masks import Lanes, Mask
from secagg.executor import INLINE
from specs.checker.scenario import create_entropy
from specs.checker.search import ChoiceFunction

Term = bytes
Query = tuple[bytes, ...]  # (public key, statement) for a signature; (key, nonce, associated data) for a ciphertext.

_TERM_BYTES = 32
_PLACEHOLDER_PREFIX = b"placeholder:"
_REAL_PRIMITIVES = Primitives(executor=INLINE)
_sign_cached = cache(_REAL_PRIMITIVES.sign)
_get_public_key_cached = cache(_REAL_PRIMITIVES.public_key)
_agree_cached = cache(_REAL_PRIMITIVES.agree)
_derive_cached = cache(_REAL_PRIMITIVES.derive)
_seal_cached = cache(_REAL_PRIMITIVES.seal)


def get_term(value: bytes) -> Term:
    return value[-_TERM_BYTES:]


def create_placeholder(size: int, *label: object) -> bytes:
    """Represent an arbitrary signature or ciphertext, whose value is chosen when a client verifies or decrypts it."""
    return (_PLACEHOLDER_PREFIX + " ".join(map(str, label)).encode()).ljust(size, b".")


class Origin(NamedTuple):
    """The client, round and phase in which a secret was generated."""

    owner_index: int
    round_number: int
    phase: Phase


class Ciphertext(NamedTuple):
    key: Term
    nonce: bytes
    plaintext: Term


class TermRegistry:
    """Every term created in any branch of one search, and the rules that derive it from other terms."""

    def __init__(self, colluders: Iterable[Identity] = ()) -> None:
        self.colluder_signing_keys = {identity.public_key: identity.secret for identity in colluders}
        self.terms: set[Term] = set()
        self.public_values: set[bytes] = set()  # Used as keys but derived from no secret, so the server knows them.
        self.origins: dict[Term, Origin] = {}
        self.secret_keys: dict[bytes, Term] = {}  # By public key.
        self.derivations: defaultdict[Term, set[Term]] = defaultdict(set)  # The terms that each term reveals.
        self.ciphertexts: dict[Term, Ciphertext] = {}
        self.shares: dict[Term, tuple[Term, int]] = {}  # Each share's secret and threshold.
        # For each query, the values that pass it, with their plaintexts.
        self.valid_values: defaultdict[Query, dict[bytes, bytes]] = defaultdict(dict)
        self.placeholder_queries: set[Query] = set()
        self.available_terms: Collection[object] | None = None  # If set, a placeholder takes only these values.

    def find_terms(self, message: bytes) -> set[Term]:
        """Search every offset of `message`, so that a secret is found in whichever field it leaks."""
        return self.terms.intersection([message[start : start + _TERM_BYTES] for start in range(len(message))])

    def record_key_use(self, *values: bytes) -> None:
        self.public_values.update(value for value in values if value not in self.terms)

    def compute_closure(self, observed_terms: Iterable[Term]) -> set[Term]:
        """Return every term that the server can derive from `observed_terms` and `public_values`."""
        known_terms: set[Term] = set()
        share_counts: Counter[Term] = Counter()
        ciphertexts: list[Ciphertext] = []
        new_terms = self.public_values.union(observed_terms)
        while new_terms:
            known_terms |= new_terms
            ciphertexts += [self.ciphertexts[term] for term in new_terms & self.ciphertexts.keys()]
            derived_terms = {ciphertext.plaintext for ciphertext in ciphertexts if ciphertext.key in known_terms}
            derived_terms.update(*[self.derivations[source] for source in new_terms & self.derivations.keys()])
            for share in new_terms & self.shares.keys():
                secret, threshold = self.shares[share]
                share_counts[secret] += 1
                if share_counts[secret] >= threshold:
                    derived_terms.add(secret)
            new_terms = derived_terms - known_terms
        return known_terms


class SymbolicPrimitives(Primitives):
    """One party's primitives, which record terms in `registry`. Call `begin_step` before each request."""

    def __init__(self, registry: TermRegistry, identity: Identity | None = None) -> None:
        super().__init__(create_entropy("server"), INLINE)
        self.registry = registry
        self._identity = identity

    def begin_step(self, origin: Origin, choose_option: ChoiceFunction = lambda _: 0) -> None:
        seeded_entropy = create_entropy(*origin)
        self._choose_option = choose_option
        self.substitutions: dict[bytes, bytes] = {}  # The valid value chosen for each placeholder.
        self.required_terms: set[Term] = set()  # Those of the chosen values that honest clients created.
        self.masked_vector = b""
        self.mask_keys: tuple[Term, ...] = ()

        def generate_secret(size: int) -> bytes:
            secret = seeded_entropy(size)
            self.registry.origins[self._register_term(secret)] = origin
            return secret

        self.entropy = generate_secret

    def sign(self, secret: bytes, statement: bytes) -> bytes:
        assert self._identity and secret == self._identity.secret
        return self._register_valid_value((self._identity.public_key, statement), _sign_cached(secret, statement), b"")

    def verify(self, public: bytes, statement: bytes, signature: bytes) -> bool:
        if signature.startswith(_PLACEHOLDER_PREFIX) and public in self.registry.colluder_signing_keys:
            is_valid = self._choose_option(2) == 0
            if is_valid:
                self.substitutions[signature] = _sign_cached(self.registry.colluder_signing_keys[public], statement)
            return is_valid
        return self._resolve_query((public, statement), signature) is not None

    def public_key(self, secret: bytes) -> bytes:
        public_key = _get_public_key_cached(secret)
        self.registry.secret_keys[public_key] = secret
        return public_key

    def agree(self, secret: bytes, publics: Sequence[bytes]) -> list[bytes]:
        shared_secrets = _agree_cached(secret, tuple(publics))
        for public_key, shared_secret in zip(publics, shared_secrets, strict=True):
            self._register_term(shared_secret, secret, self.registry.secret_keys[public_key])
        return shared_secrets

    def derive(self, secret: bytes, info: bytes) -> bytes:
        return self._register_term(_derive_cached(secret, info), secret)

    def seal(self, key: bytes, nonce: bytes, associated: bytes, share: bytes) -> bytes:
        sealed = _seal_cached(key, nonce, associated, share)
        self.registry.record_key_use(key)
        self.registry.ciphertexts[get_term(sealed)] = Ciphertext(key, nonce, get_term(share))
        return self._register_valid_value((key, nonce, associated), sealed, share)

    def open(self, key: bytes, nonce: bytes, associated: bytes, sealed: bytes) -> bytes | None:
        return self._resolve_query((key, nonce, associated), sealed)

    def split(self, secret: bytes, threshold: int, xs: Sequence[int]) -> list[bytes]:
        shares = super().split(secret, threshold, xs)
        self.registry.shares.update({self._register_term(share): (secret, threshold) for share in shares})
        return shares

    def add_masks(self, vector: Lanes, applied: Sequence[Mask], words: int = 0) -> None:
        super().add_masks(vector, applied, words)
        self.masked_vector = vector.tobytes()
        self.mask_keys = tuple(mask.key for mask in applied)
        self.registry.record_key_use(*self.mask_keys)

    def _register_term(self, value: bytes, *sources: Term) -> Term:
        """Register `value` as derivable from any one of `sources`, and return its term."""
        term = get_term(value)
        self.registry.terms.add(term)
        self.registry.record_key_use(*sources)
        for source in sources:
            self.registry.derivations[source].add(term)
        return term

    def _register_valid_value(self, query: Query, value: bytes, plaintext: bytes) -> bytes:
        self._register_term(value)
        self.registry.valid_values[query][value] = plaintext
        return value

    def _resolve_query(self, query: Query, value: bytes) -> bytes | None:
        """Return the plaintext of `value`, or None unless an honest party created it for exactly this `query`.

        For a placeholder, the search branches on each valid value and then on an invalid one.
        """
        valid_values = self.registry.valid_values[query]
        if not value.startswith(_PLACEHOLDER_PREFIX):
            return valid_values.get(value)
        self.registry.placeholder_queries.add(query)
        available_terms = self.registry.available_terms
        options = [option for option in valid_values if available_terms is None or get_term(option) in available_terms]
        substitute = [*options, value][self._choose_option(len(options) + 1)]
        if substitute in valid_values:
            self.substitutions[value] = substitute
            self.required_terms.add(get_term(substitute))
        return valid_values.get(substitute)
