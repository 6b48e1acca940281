"""Every request that a malicious server can send to one client: any sets, any keys, and placeholders for the rest."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, product

from secagg import Phase
from secagg.crypto.primitives import SEALED_SHARE_BYTES, SIGNATURE_BYTES
from secagg.protocol import messages
from secagg.protocol.index_set import IndexSet
from secagg.protocol.rounds import Round
from specs.checker.symbolic import create_placeholder
from specs.checker.symbolic_client import EncodedRequest


def list_subsets(client_count: int) -> list[IndexSet]:
    """List every set of client indices, largest first."""
    selections = product(*[([index], []) for index in range(client_count)])
    subsets = [IndexSet.of(list(chain.from_iterable(selection)), client_count) for selection in selections]
    return sorted(subsets, key=len, reverse=True)


class RequestBuilder:
    """Builds the requests of `secure_round` to the client at `client_index`."""

    def __init__(self, secure_round: Round, client_index: int) -> None:
        self._round = secure_round
        self._neighbours = secure_round.graph.get_neighbours(client_index)

    def iterate_requests(self, phase: Phase, key_options: Mapping[int, Sequence[bytes]]) -> Iterator[EncodedRequest]:
        """Yield every request of `phase`. `key_options` lists the public keys that may be presented for each client."""
        subsets = list_subsets(self._round.plan.clients)
        match phase:
            case Phase.ADVERTISE:
                yield self.build_announcement()
            case Phase.SHARE:
                for advertisers in subsets:
                    peers = advertisers.intersect(self._neighbours)
                    for keys in product(*[key_options[peer] for peer in peers]):
                        yield self.build_share_request(advertisers, dict(zip(peers, keys, strict=True)))
            case Phase.UPLOAD:
                yield from map(self.build_upload_request, subsets)
            case Phase.CONFIRM:
                yield from map(self.build_confirm_request, subsets)
            case Phase.UNMASK:
                for uploaders, signers in product(subsets, subsets):
                    yield self.build_unmask_request(uploaders, signers)

    def build_announcement(self) -> EncodedRequest:
        return EncodedRequest.from_round(self._round)

    def build_share_request(self, advertisers: IndexSet, keys: Mapping[int, bytes]) -> EncodedRequest:
        peers = advertisers.intersect(self._neighbours)
        signed_keys = b"".join(keys[peer] + self._join_placeholders(SIGNATURE_BYTES, "keys", [peer]) for peer in peers)
        return self._encode_request(messages.ShareRequest(self._round.id, advertisers.bitmap, signed_keys))

    def build_upload_request(self, sharers: IndexSet) -> EncodedRequest:
        sealed_shares = self._join_placeholders(SEALED_SHARE_BYTES, "key share", sharers.intersect(self._neighbours))
        return self._encode_request(messages.UploadRequest(self._round.id, sharers.bitmap, sealed_shares))

    def build_confirm_request(self, uploaders: IndexSet) -> EncodedRequest:
        return self._encode_request(messages.ConfirmRequest(self._round.id, uploaders.bitmap))

    def build_unmask_request(self, uploaders: IndexSet, signers: IndexSet) -> EncodedRequest:
        signatures = self._join_placeholders(SIGNATURE_BYTES, "confirmation", signers)
        sealed_shares = self._join_placeholders(SEALED_SHARE_BYTES, "seed share", uploaders.intersect(self._neighbours))
        message = messages.UnmaskRequest(self._round.id, uploaders.bitmap, signers.bitmap, signatures, sealed_shares)
        return self._encode_request(message)

    def _encode_request(self, message: messages.Message) -> EncodedRequest:
        return EncodedRequest.from_message(self._round, message)

    def _join_placeholders(self, size: int, label: str, senders: Iterable[int]) -> bytes:
        return b"".join(create_placeholder(size, self._round.number, label, "of", sender) for sender in senders)
