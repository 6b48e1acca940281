"""The named invariants, and the checks of those that concern the server's transcript. The searches check the others."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from secagg import Phase
from specs.checker.search import Violation
from specs.checker.symbolic import Term, TermRegistry

SECRECY = "Secrecy"  # The server derives only one sum of a round's honest inputs, over at least n − D − C of them.
SINGLE_REPLY = "One answer"  # No client replies twice in a phase, or releases both kinds of share for a peer.
AGREEMENT = "Agreement"  # Clients that unmask have the same view and U3, and release no seed share of another view.
CORRECTNESS = "Correctness"  # The output is the sum over the declared set, for any order of messages.
PROGRESS = "Progress"  # A round with at most D dropouts finishes, and every round ends when its deadlines expire.
BUDGET = "Budget"  # Every upload that is sent is charged and within the budget, even across crashes.
ARITHMETIC = "Arithmetic"  # For all sizes, any two quorums share an honest signer and sums do not overflow.


class UploadFact(NamedTuple):
    """A client uploaded its input under the masks of `mask_keys`."""

    client_index: int
    round_number: int
    view: tuple[bytes, bytes]  # The round id and U2 of the request.
    mask_keys: tuple[Term, ...]


class UnmaskFact(NamedTuple):
    """A client accepted an unmask request for the bitmap `uploaders`."""

    client_index: int
    round_number: int
    uploaders: bytes


class ReleaseFact(NamedTuple):
    """A client released a share of a secret of the client at `owner_index`."""

    client_index: int
    round_number: int
    owner_index: int
    secret_phase: Phase  # ADVERTISE for a mask key, UPLOAD for a self-mask seed.


Fact = Term | UploadFact | UnmaskFact | ReleaseFact


def check_transcript(facts: Collection[Fact], registry: TermRegistry, min_honest_count: int) -> int:
    """Raise a `Violation`, or return the number of sums that the server can derive.

    The check is monotone: adding facts never removes a violation.
    """
    observed_terms = [fact for fact in facts if isinstance(fact, bytes)]
    uploads = sorted(fact for fact in facts if isinstance(fact, UploadFact))
    unmask_facts = [fact for fact in facts if isinstance(fact, UnmaskFact)]
    releases = {fact for fact in facts if isinstance(fact, ReleaseFact)}
    sum_count = _check_secrecy(uploads, registry.compute_closure(observed_terms), min_honest_count)
    _check_nonces(observed_terms, registry)
    _check_share_kinds(releases)
    _check_agreement(uploads, unmask_facts, releases)
    return sum_count


def check_with_colluders(
    facts: Collection[Fact], registry: TermRegistry, min_honest_count: int, colluders: Collection[int]
) -> int:
    """Run `check_transcript` for a run in which `colluders` follow the protocol but give the server their secrets."""
    secrets = [secret for secret, origin in registry.origins.items() if origin.owner_index in colluders]
    honest_facts = [fact for fact in facts if isinstance(fact, bytes) or fact.client_index not in colluders]
    try:
        return check_transcript([*secrets, *honest_facts], registry, min_honest_count)
    except Violation as violation:
        raise violation.prepend_trace([f"the colluders are {sorted(colluders)}"]) from None


def find_derivable_sums(uploads: list[UploadFact], known_terms: Collection[Term]) -> list[list[UploadFact]]:
    """Return a reduced basis of the combinations of `uploads` in which every unknown mask cancels.

    The rank is over GF(2). A combination that cancels modulo 2^b also cancels modulo 2, after its coefficients are
    divided by their largest common power of two.
    """
    columns: defaultdict[Term, int] = defaultdict(lambda: 1 << len(uploads) + len(columns))
    pivots: dict[int, int] = {}
    sums = []
    for upload_index, upload in enumerate(uploads):
        row = 1 << upload_index  # The low bits are the inputs, and the high bits are the unknown masks.
        for mask_key in upload.mask_keys:
            row ^= 0 if mask_key in known_terms else columns[mask_key]
        while row.bit_length() in pivots:
            row ^= pivots[row.bit_length()]
        if row >> len(uploads):
            pivots[row.bit_length()] = row
        else:
            sums.append([summand for bit_index, summand in enumerate(uploads) if row >> bit_index & 1])
    return sums


def _check_secrecy(uploads: list[UploadFact], known_terms: set[Term], min_honest_count: int) -> int:
    sums = find_derivable_sums(uploads, known_terms)
    round_numbers = [number for summands in sums for number in {upload.round_number for upload in summands}]
    has_one_sum_per_round = len(sums) == len(round_numbers) == len(set(round_numbers))
    if not has_one_sum_per_round or any(len(summands) < min_honest_count for summands in sums):
        derived_sums = " and ".join(map(_format_sum, sums))
        raise Violation(
            SECRECY, f"the server derives {derived_sums}; expected one sum of {min_honest_count} or more inputs"
        )
    return len(sums)


def _format_sum(summands: list[UploadFact]) -> str:
    """Format as "x0+x1′", with one prime for each round after the first."""
    return "+".join(f"x{upload.client_index}" + "′" * (upload.round_number - 1) for upload in summands)


def _check_nonces(observed_terms: Iterable[Term], registry: TermRegistry) -> None:
    ciphertexts = [registry.ciphertexts[term] for term in registry.ciphertexts.keys() & observed_terms]
    if len({(ciphertext.key, ciphertext.nonce) for ciphertext in ciphertexts}) < len(ciphertexts):
        raise Violation(SECRECY, "nonce reuse: two shares are encrypted with the same key and nonce")


def _check_share_kinds(releases: set[ReleaseFact]) -> None:
    for release in releases:
        if release.secret_phase is Phase.UPLOAD and release._replace(secret_phase=Phase.ADVERTISE) in releases:
            detail = f"client {release.client_index} releases both kinds of share for client {release.owner_index}"
            raise Violation(SINGLE_REPLY, detail)


def _check_agreement(uploads: list[UploadFact], unmask_facts: list[UnmaskFact], releases: set[ReleaseFact]) -> None:
    views = {(upload.client_index, upload.round_number): upload.view for upload in uploads}
    statements_by_round: dict[int, object] = {}
    for client_index, round_number, uploaders in unmask_facts:
        statement = (views[client_index, round_number], uploaders)
        if statements_by_round.setdefault(round_number, statement) != statement:
            detail = f"client {client_index} unmasks round {round_number} for another view or U3 than a peer"
            raise Violation(AGREEMENT, detail)
    for client_index, round_number, owner_index, secret_phase in releases:
        owner_view = views.get((owner_index, round_number))
        if secret_phase is Phase.UPLOAD and owner_view not in (None, views[client_index, round_number]):
            detail = f"client {client_index} releases a seed share of client {owner_index}, whose view differs"
            raise Violation(AGREEMENT, detail)
