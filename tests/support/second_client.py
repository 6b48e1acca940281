"""A second client, written from protocol.md, sizing.md and encoding.md in specs/ alone. It shares no code with secagg.

Its purpose is to test those documents. It has no durable journal, and is not meant for deployment.
"""

import math
import os
import time
from collections import namedtuple
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256

import msgpack
import numpy as np
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

PRIME = 2**256 + 297
SEGMENT_BYTES = 2**19
SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
INTEGER_DTYPES = {"bool"} | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}

# The tag of each request. In a recovery round, the tag of its reply is one higher.
ANNOUNCEMENT_TAG = 1
SHARE_TAG = 3
UPLOAD_TAG = 5
CONFIRM_TAG = 7
UNMASK_TAG = 9
SESSION_REQUEST_TAG = 11
FIELD_TYPES = {
    ANNOUNCEMENT_TAG: [int, bytes, int, bytes, list, str, bytes, int, int, bytes],
    SHARE_TAG: [bytes] * 3,
    UPLOAD_TAG: [bytes] * 3,
    CONFIRM_TAG: [bytes] * 2,
    UNMASK_TAG: [bytes] * 5,
    SESSION_REQUEST_TAG: [bytes] * 4,
}
SESSION_UPLOAD_TAG = 12
SESSION_KEY_TAG = 14
KEY_MISSING_TAG = 16
MAX_KEY_AGE = 4096
MAX_KEY_SECONDS = 24 * 3600
KEY_SHARE_NONCE = (2).to_bytes(12, "big")
SEED_SHARE_NONCE = (3).to_bytes(12, "big")

Plan = namedtuple("Plan", "server client_count colluders dropouts degree threshold committee quorum window_survivors")
Policy = namedtuple("Policy", "server colluders honest", defaults=("malicious", None, None))


class RejectedMessageError(Exception):
    """A message failed a check."""


class UnexpectedMessageError(RejectedMessageError):
    """A message belongs to another phase or round. The client's state is unchanged."""


def require_condition(condition, error_message):
    if not condition:
        raise RejectedMessageError(error_message)


# Section 2: primitives


def encode_label(purpose, *parts):
    return msgpack.packb(["secagg/1/" + purpose, *parts])


def compute_digest(purpose, *parts):
    return sha256(encode_label(purpose, *parts)).digest()


def derive_key(secret, purpose, *parts):
    return HKDF(SHA256(), 32, None, encode_label(purpose, *parts)).derive(secret)


def generate_keystream(key, size):
    segments = []
    for segment_index, offset in enumerate(range(0, size, SEGMENT_BYTES)):
        cipher = Cipher(algorithms.AES(key), modes.CTR(segment_index.to_bytes(12, "big") + b"\0\0\0\2"))
        segments.append(cipher.encryptor().update(bytes(min(SEGMENT_BYTES, size - offset))))
    return b"".join(segments)


def compute_shared_secret(private_key, public_key):
    try:
        return private_key.exchange(X25519PublicKey.from_public_bytes(public_key))
    except ValueError:
        raise RejectedMessageError("low-order key") from None


def verify_signature(public_key, signature, message):
    try:
        Ed25519PublicKey.from_public_bytes(public_key).verify(signature, message)
    except InvalidSignature:
        raise RejectedMessageError("invalid signature") from None


def split_secret(secret, threshold, client_indices, entropy):
    coefficients = [int.from_bytes(secret, "big")]
    coefficients += [int.from_bytes(entropy(64), "big") % PRIME for _ in range(threshold - 1)]
    shares = {}
    for client_index in client_indices:
        value = sum(coefficient * (client_index + 1) ** power for power, coefficient in enumerate(coefficients))
        shares[client_index] = (value % PRIME).to_bytes(33, "big")
    return shares


def unpack_canonical(data):
    try:
        value = msgpack.unpackb(data, max_map_len=0, max_ext_len=0, max_array_len=65536)
    except ValueError:
        raise RejectedMessageError("invalid msgpack") from None
    require_condition(len(data) <= 2**23 and msgpack.packb(value) == data, "oversized or non-canonical msgpack")
    return value


def validate_record(record, field_types):
    is_valid = type(record) is list and [type(field) for field in record] == field_types
    require_condition(is_valid, f"expected a record with field types {field_types}")
    return record


def parse_request(message):
    require_condition(message and message[0] in FIELD_TYPES, "unknown tag")
    tag = message[0]
    fields = validate_record(unpack_canonical(message[1:]), FIELD_TYPES[tag])
    digest_indices = {ANNOUNCEMENT_TAG: (1, 9), SESSION_REQUEST_TAG: (1,)}.get(tag, (0,))
    require_condition(all(len(fields[index]) == 32 for index in digest_indices), "a digest must have 32 bytes")
    return tag, fields


def decode_bitmap(bitmap, size):
    bits = int.from_bytes(bitmap, "little")
    require_condition(len(bitmap) == (size + 7) // 8 and bits >> size == 0, f"invalid bitmap for {size} clients")
    return {index for index in range(size) if bits >> index & 1}


def split_items(data, client_indices, item_size):
    expected_size = len(client_indices) * item_size
    require_condition(len(data) == expected_size, f"field has {len(data)} bytes; expected {expected_size}")
    return {
        client_index: data[item_index * item_size : (item_index + 1) * item_size]
        for item_index, client_index in enumerate(sorted(client_indices))
    }


def pack_message(tag, *fields):
    return bytes([tag]) + msgpack.packb(fields)


def pack_upload(tag, fields, vector):
    record = msgpack.packb(fields)
    return bytes([tag]) + len(record).to_bytes(4, "big") + record + bytes(-(5 + len(record)) % 8) + vector


# Section 4 and sizing.md: plans


def compute_tail_bound(population_size, marked_count, sample_size, inverse_probability):
    """Return the minimum number of marked items that a sample exceeds with probability below 1/inverse_probability."""
    sample_count = math.comb(population_size, sample_size)
    bound = min(marked_count, sample_size)
    tail_count = 0
    while True:
        tail_count += math.comb(marked_count, bound) * math.comb(population_size - marked_count, sample_size - bound)
        if inverse_probability * tail_count >= sample_count:
            return bound
        bound -= 1


def compute_connectivity(member_count, honest_count):
    return min(max(member_count - honest_count + 1, 2), member_count - 1)


def find_malicious_ring_sizes(client_count, colluders, dropouts):
    for degree in range(2, min(client_count - 2, 8192) + 1, 2):
        window_survivors = compute_tail_bound(client_count, colluders, degree, 3 * client_count**2 << 102) + 1
        threshold = max(window_survivors, 2)
        if threshold <= degree - compute_tail_bound(client_count, dropouts, degree, 3 * client_count**2 << 18):
            for committee_size in range(1, min(client_count, 8192) + 1):
                committee_colluders = compute_tail_bound(client_count, colluders, committee_size, 3 << 104)
                quorum = (committee_size + committee_colluders) // 2 + 1
                if quorum <= committee_size - compute_tail_bound(client_count, dropouts, committee_size, 3 << 20):
                    return degree, threshold, committee_size, quorum, window_survivors
            break
    return None


def select_malicious_sizes(client_count, colluders, dropouts):
    majority = (client_count + colluders) // 2 + 1
    complete_sizes = (client_count - 1, majority, client_count, majority, 0)
    ring_sizes = find_malicious_ring_sizes(client_count, colluders, dropouts) if client_count > 32 else None
    if not ring_sizes:
        return complete_sizes
    degree, _, committee_size, quorum, window_survivors = ring_sizes
    partner_count = min(max(colluders + dropouts + 1, 2), client_count - 1)
    is_cheaper = 3 * degree + quorum + 16 * degree < 3 * (client_count - 1) + majority + 16 * partner_count
    is_every_draw_good = window_survivors > colluders and 2 * quorum - committee_size > colluders
    is_ring_chosen = (is_cheaper or client_count > 4096) and (client_count > 128 or is_every_draw_good)
    return ring_sizes if is_ring_chosen else complete_sizes


def find_curious_ring_sizes(client_count, colluders, dropouts):
    for degree in range(2, min(client_count - 2, 8192) + 1, 2):
        neighbour_colluders = compute_tail_bound(client_count, colluders, degree, client_count << 41)
        neighbour_dropouts = compute_tail_bound(client_count, dropouts, degree, client_count << 20)
        disconnecting_count = client_count * (client_count - degree - 1) * math.comb(colluders + dropouts, degree)
        is_connected = 2**40 * disconnecting_count < math.comb(client_count, degree)
        if neighbour_colluders < degree - neighbour_dropouts and is_connected:
            return degree, max(neighbour_colluders + 1, 2), 0, 0, 0
    return None


@cache
def derive_plan(server, client_count, colluders, dropouts, has_shares=False):
    honest_count = client_count - dropouts - colluders
    is_feasible = server == "curious" or (server == "malicious" and colluders + 2 * dropouts < client_count)
    require_condition(
        is_feasible and min(colluders, dropouts) >= 0 and honest_count >= 2,
        f"no plan for server={server!r}, n={client_count}, C={colluders}, D={dropouts}",
    )
    threat = (server, client_count, colluders, dropouts)
    if dropouts == 0 and colluders <= 255 and not (has_shares and client_count == colluders + 2):
        return Plan(*threat, compute_connectivity(client_count, honest_count), 0, 0, 0, 0)
    if server == "curious":
        complete_sizes = (client_count - 1, max(colluders + 1, 2), 0, 0, 0)
        plan = Plan(*threat, *(find_curious_ring_sizes(client_count, colluders, dropouts) or complete_sizes))
    else:
        plan = Plan(*threat, *select_malicious_sizes(client_count, colluders, dropouts))
    require_condition(plan.degree < client_count - 1 or client_count <= 4096, "complete graph exceeds 4096 clients")
    return plan


def derive_permutation(purpose, seed, size):
    keystream = generate_keystream(compute_digest(purpose, seed), 8 * size)
    return np.argsort(np.frombuffer(keystream, "<u8"), kind="stable").tolist()


def get_harary_neighbours(plan, sequence, client_index):
    size = len(sequence)
    connectivity = compute_connectivity(size, plan.client_count - plan.dropouts - plan.colluders)
    edges = [(start, start + distance) for start in range(size) for distance in range(1, connectivity // 2 + 1)]
    if connectivity % 2:
        half_size = (size + 1) // 2
        edges += [(start, start + half_size) for start in range(half_size)]
    pairs = [{sequence[start], sequence[end % size]} for start, end in edges]
    return set().union(*(pair for pair in pairs if client_index in pair)) - {client_index}


class Graph:
    """The graphs of a recovery round."""

    def __init__(self, plan, round_id):
        self.plan = plan
        self.is_complete = plan.degree == plan.client_count - 1
        self.ring = derive_permutation("ring", round_id, plan.client_count)
        self.committee = set(derive_permutation("committee", round_id, plan.client_count)[: plan.committee])

    def get_neighbours(self, client_index):
        client_count = self.plan.client_count
        if self.is_complete:
            return set(range(client_count)) - {client_index}
        window_size = self.plan.degree // 2
        ring_index = self.ring.index(client_index)
        offsets = range(-window_size, window_size + 1)
        return {self.ring[(ring_index + offset) % client_count] for offset in offsets} - {client_index}

    def get_partners(self, client_index, sharers, view_digest):
        if not self.is_complete:
            return self.get_neighbours(client_index) & sharers
        members = sorted(sharers)
        sequence = [members[rank] for rank in derive_permutation("masks", view_digest, len(members))]
        return get_harary_neighbours(self.plan, sequence, client_index)

    def is_admissible(self, survivors):
        plan = self.plan
        if len(survivors) < plan.client_count - plan.dropouts:
            return False
        if not plan.window_survivors:
            return True
        window_size = plan.degree // 2
        survivor_flags = [client_index in survivors for client_index in self.ring] * 2
        window_counts = [sum(survivor_flags[start : start + window_size]) for start in range(plan.client_count)] * 2
        return all(
            window_counts[start] + min(window_counts[start + window_size : start + plan.client_count - window_size + 1])
            >= plan.window_survivors
            for start in range(plan.client_count)
        )


# encoding.md

FloatTensor = namedtuple("FloatTensor", "name size limit bound precision max_mean")
Format = namedtuple("Format", "scale word_count is_checked", defaults=(0, False))  # A lane has `word_count` 0.


def is_in_float_range(value):
    return type(value) is float and 1e-30 <= value <= 1e30


def compute_limit(dtype, bound):
    ulp = 2.0 ** (math.frexp(bound)[1] - SIGNIFICANT_BITS[dtype])
    ulp = max(ulp, 2**-24) if dtype == "float16" else ulp
    return max(bound, round(bound / ulp) * ulp)


def compute_target(tensor, magnitude):
    return magnitude * 2**-22 if tensor.precision is None else tensor.precision


def find_scale(tensor, peak, max_steps, target, sum_size, total_weight):
    """Return `Scale(peak, max_steps)`, or None unless `Error(sum_size, total_weight)` is at most `target`."""
    if max_steps < 1:
        return None
    scale = 2.0 ** math.frexp(max_steps / peak)[1]
    while peak * scale > max_steps:
        scale /= 2
    error = sum_size / (2 * scale * total_weight) + min(tensor.bound * 2**-50, target / 2)
    return scale if error <= target else None


class FixedPoint:
    def __init__(self, record, client_count):
        require_condition(type(record) is list and len(record) == 6, "the encoding must have 6 fields")
        layout, bound, weight_range, precision, max_total_weight, tensor_limits = record
        self.client_count = client_count
        self.min_weight, self.max_weight = validate_record(weight_range, [int, int])
        require_condition(1 <= self.min_weight <= self.max_weight <= 2**40, f"invalid weight range {weight_range}")
        self.max_total_weight = None
        if max_total_weight is not None:
            require_condition(type(max_total_weight) is int and 1 <= max_total_weight < 2**63, "invalid total weight")
            self.max_total_weight = min(max(max_total_weight, self.min_weight), client_count * self.max_weight)
        self.tensors = self.parse_layout(layout)
        self.float_tensors = self.parse_limits(bound, precision, tensor_limits)
        self.integer_bound = (2**63 - 1) // (client_count * self.max_weight)
        self.value_count = sum(math.prod(shape) for _, _, shape in self.tensors)

        narrow_tensors = [tensor for tensor in self.float_tensors if self.find_lane_format(tensor, 32)]
        self.bits = 64 if self.float_tensors and not narrow_tensors else 32
        while narrow_tensors and self.bits > 8:
            if not all(self.find_lane_format(tensor, self.bits // 2) for tensor in narrow_tensors):
                break
            self.bits //= 2
        self.formats = {
            tensor: self.find_lane_format(tensor, self.bits)
            if tensor in narrow_tensors
            else self.find_word_format(tensor)
            for tensor in self.float_tensors
        }
        multiword_count = sum(tensor.size for tensor in self.float_tensors if self.formats[tensor].word_count > 1)
        require_condition(multiword_count <= 2**22, "more than 2**22 values take several words")
        self.has_checksum = any(tensor_format.is_checked for tensor_format in self.formats.values())
        narrow_count = sum(tensor.size for tensor in narrow_tensors)
        self.lane_count = narrow_count + -narrow_count % (64 // self.bits)
        word_count = sum(tensor.size * (self.formats[tensor].word_count - 1) for tensor in self.float_tensors)
        word_count += self.value_count + self.has_checksum + 1
        self.length = self.lane_count + word_count * 64 // self.bits

    def parse_layout(self, layout):
        is_named, tensors = validate_record(layout, [bool, list])
        names = [validate_record(tensor, [str, str, list])[0] for tensor in tensors]
        require_condition(len(set(names)) == len(names) and (is_named or names == [""]), f"invalid names {names}")
        for _, dtype, shape in tensors:
            require_condition(dtype in SIGNIFICANT_BITS or dtype in INTEGER_DTYPES, f"invalid dtype {dtype!r}")
            is_valid_shape = len(shape) <= 32 and all(type(size) is int and size >= 0 for size in shape)
            require_condition(is_valid_shape, f"invalid shape {shape}")
        return tensors

    def parse_limits(self, bound, precision, tensor_limits):
        def validate_limits(limits):
            require_condition(type(limits) is list and len(limits) == 3, f"invalid limits {limits}")
            bound, precision, max_mean = limits
            is_valid = is_in_float_range(bound) and (precision is None or is_in_float_range(precision))
            is_valid = is_valid and type(max_mean) is float and (max_mean == 0 or 1e-30 <= max_mean <= bound)
            require_condition(is_valid, f"invalid limits {limits}")
            return limits

        default_limits = validate_limits([bound, precision, bound])
        tensors = [tensor for tensor in self.tensors if tensor[1] in SIGNIFICANT_BITS]
        require_condition(type(tensor_limits) is list and len(tensor_limits) in (0, len(tensors)), "invalid limits")
        if tensor_limits:
            min_bound = min(validate_limits(limits)[0] for limits in tensor_limits)
            require_condition(bound == min_bound and precision is None, "the limits contradict the record")
        return [
            FloatTensor(name, math.prod(shape), compute_limit(dtype, limits[0]), *limits)
            for (name, dtype, shape), limits in zip(
                tensors, tensor_limits or [default_limits] * len(tensors), strict=True
            )
        ]

    def find_fixed_scale(self, tensor, max_steps):
        target = compute_target(tensor, tensor.bound)
        return find_scale(tensor, tensor.limit * self.max_weight, max_steps, target, 1, self.min_weight)

    def find_lane_format(self, tensor, bits):
        client_count = self.client_count
        is_checked = tensor.max_mean < tensor.bound
        if not is_checked and (scale := self.find_fixed_scale(tensor, (2 ** (bits - 1) - 1) // client_count)):
            return Format(scale)
        if self.max_total_weight is None or tensor.max_mean < tensor.bound * 2**-24:
            return None
        peak = (tensor.max_mean if is_checked else tensor.limit) * self.max_total_weight
        max_steps = 2 ** (bits - 1) - 1 - (client_count + 1) // 2
        target = compute_target(tensor, tensor.max_mean)
        scale = find_scale(tensor, peak, max_steps, target, client_count, self.max_total_weight / 4)
        return Format(scale, 0, is_checked) if scale else None

    def find_word_format(self, tensor):
        if scale := self.find_fixed_scale(tensor, (2**63 - 1) // self.client_count):
            return Format(scale, 1)
        for word_count in range(2, 9) if tensor.precision else ():
            if scale := self.find_fixed_scale(tensor, 2**62 // self.client_count << 24 * (word_count - 1)):
                return Format(scale, word_count)
        raise RejectedMessageError(f"{tensor.name!r} has no format")

    def encode_input(self, values, weight, entropy):
        require_condition(self.min_weight <= weight <= self.max_weight, f"weight {weight} is out of range")
        elements = {}
        for name, _, shape in self.tensors:
            array = np.asarray(values[name])
            require_condition(list(array.shape) == shape, f"{name!r} has shape {array.shape}; expected {shape}")
            elements[name] = array.ravel().tolist()

        lanes = []
        words = []
        checked_indices = []
        noise_shift = 64 - (38 - (self.client_count - 1).bit_length())
        for tensor, (scale, word_count, is_checked) in self.formats.items():
            floats = elements.pop(tensor.name)
            require_condition(np.all(np.abs(floats) <= tensor.limit), f"{tensor.name!r} has a value out of range")
            integers = [round(element * (weight * scale)) for element in floats]
            if is_checked:
                checked_indices += range(len(lanes), len(lanes) + tensor.size)
            if not word_count:
                lanes += integers
                continue
            for integer in integers:
                noise = [0, *(int.from_bytes(entropy(8), "little") >> noise_shift for _ in range(word_count - 1))]
                words += [(integer >> 24 * word_index) + noise[word_index] for word_index in range(word_count)]
        if self.has_checksum:
            coefficients = np.frombuffer(generate_keystream(bytes(32), 8 * len(lanes)), "<u8").tolist()
            words.append(sum(coefficients[index] * lanes[index] for index in checked_indices))
        for name, integers in elements.items():
            is_in_range = all(abs(integer) <= self.integer_bound for integer in integers)
            require_condition(is_in_range, f"{name!r} has a value out of range")
            words += [integer * weight for integer in integers]

        lanes += [0] * (self.lane_count - len(lanes))
        lane_bytes = np.array([lane % 2**self.bits for lane in lanes], f"<u{self.bits // 8}").tobytes()
        return lane_bytes + np.array([word % 2**64 for word in [*words, weight]], "<u8").tobytes()

    def apply_masks(self, vector, masks):
        """Apply each of `masks`, which is a pair of `np.add` or `np.subtract` and a key."""

        def split_lanes_and_words(data):
            lanes = np.frombuffer(data, f"<u{self.bits // 8}", self.lane_count)
            return lanes, np.frombuffer(data, "<u8", offset=lanes.nbytes)

        masked_vector = bytearray(vector)
        for operation, key in masks:
            mask_parts = split_lanes_and_words(generate_keystream(key, len(masked_vector)))
            for vector_part, mask_part in zip(split_lanes_and_words(masked_vector), mask_parts, strict=True):
                operation(vector_part, mask_part, out=vector_part)
        return bytes(masked_vector)


# Sections 5, 6, 8 and 11: the client


class SessionKey(namedtuple("SessionKey", "public_key drawn age")):
    def is_current(self, round_number):
        return self.age <= MAX_KEY_AGE and self.drawn <= round_number < self.drawn + self.age


@dataclass
class Session:
    """What a client keeps between one-message rounds under one roster."""

    key_age: int = MAX_KEY_AGE
    private_key: X25519PrivateKey | None = None
    creation_time: float = 0.0
    keys: dict[str, SessionKey] = field(default_factory=dict)  # By name, including this client's.
    last_upload_round: int = 0


@dataclass
class Journal:
    round_number: int = 0
    phase_number: int = 0

    def is_new_round(self, round_number):
        return self.round_number < round_number <= min(self.round_number + 2**42, 2**62)

    def record_reply(self, round_number, phase_number):
        self.round_number = round_number
        self.phase_number = phase_number


class Client:
    """A client for one round. `roster` maps names to public keys, and `values` maps tensor names to arrays."""

    def __init__(
        self,
        name,
        secret,
        roster,
        values,
        weight=1,
        context=b"",
        policy=None,
        journal=None,
        session=None,
        entropy=os.urandom,
    ):
        self.name = name
        self.signing_key = Ed25519PrivateKey.from_private_bytes(secret)
        self.roster = roster
        self.values = values
        self.weight = weight
        self.context = context
        self.policy = policy or Policy()
        self.journal = journal or Journal()
        self.session = session or Session(key_age=1)
        self.entropy = entropy
        self.round_id = None
        self.expected_tags = {ANNOUNCEMENT_TAG, SESSION_REQUEST_TAG}  # Empty after the last reply or a rejection.

    def receive(self, message):
        expected_tags = self.expected_tags
        self.expected_tags = set()
        tag, fields = parse_request(message)
        if tag in (ANNOUNCEMENT_TAG, SESSION_REQUEST_TAG):
            announcement = message if tag == ANNOUNCEMENT_TAG else fields[0]
            round_id = compute_digest("round", announcement)
        else:
            round_id = fields[0]
        if tag not in expected_tags or self.round_id not in (None, round_id):
            self.expected_tags = expected_tags
            raise UnexpectedMessageError("the message belongs to another phase or round")
        if self.round_id is None:
            self.round_id = round_id
            announcement_tag, announcement_fields = parse_request(announcement)
            require_condition(announcement_tag == ANNOUNCEMENT_TAG, "the nested message is not an announcement")
            self.check_announcement(*announcement_fields)
        if tag == SESSION_REQUEST_TAG:
            return self.handle_session_request(*fields[1:])

        phase_number = (tag + 1) // 2
        if tag == ANNOUNCEMENT_TAG:
            require_condition(self.journal.is_new_round(self.round_number), f"invalid round number {self.round_number}")
            reply = self.advertise_round_keys() if self.plan.threshold else self.advertise_session_key()
        else:
            is_unanswered = self.journal.round_number == self.round_number and self.journal.phase_number < phase_number
            require_condition(is_unanswered, "the journal forbids this phase")
            handlers = {
                SHARE_TAG: self.handle_share_request,
                UPLOAD_TAG: self.handle_upload_request,
                CONFIRM_TAG: self.handle_confirm_request,
                UNMASK_TAG: self.handle_unmask_request,
            }
            reply = handlers[tag](*fields[1:])
        self.journal.record_reply(self.round_number, phase_number)
        return reply

    def check_announcement(
        self, version, roster_digest, round_number, cohort, plan, encoding_kind, encoding, bits, length, context_digest
    ):
        names = sorted(self.roster)
        require_condition(version == 2, f"unsupported version {version}")
        self.roster_digest = compute_digest("roster", names, [self.roster[name] for name in names])
        require_condition(roster_digest == self.roster_digest, "roster digest mismatch")
        self.round_number = round_number
        self.names = [names[index] for index in sorted(decode_bitmap(cohort, len(names)))]
        require_condition(self.name in self.names, f"{self.name!r} is not in the cohort")
        self.client_index = self.names.index(self.name)
        client_count = len(self.names)

        self.plan = Plan(*validate_record(plan, [str] + [int] * 8))
        self.check_policy()
        has_shares = self.plan.threshold > 0
        expected_plan = derive_plan(self.plan.server, client_count, self.plan.colluders, self.plan.dropouts, has_shares)
        require_condition(self.plan == expected_plan, f"plan mismatch: expected {expected_plan}")
        require_condition(encoding_kind == "fixed-point", f"policy: unsupported encoding {encoding_kind!r}")
        self.encoding = FixedPoint(unpack_canonical(encoding), client_count)
        require_condition(self.encoding.value_count <= 2**28, "policy: the input exceeds 2**28 values")
        require_condition((bits, length) == (self.encoding.bits, self.encoding.length), "vector size mismatch")
        self.context_digest = context_digest

    def check_policy(self):
        plan = self.plan
        policy = self.policy
        default_colluders = max(1, len(self.roster) // 10)
        min_colluders = default_colluders if policy.colluders is None else policy.colluders
        require_condition(plan.server in ("malicious", policy.server), f"policy: {plan.server} server is not allowed")
        require_condition(plan.colluders >= min_colluders, f"policy: C must be at least {min_colluders}")
        min_honest = policy.honest
        if min_honest is None:
            max_dropouts = max(1, plan.client_count // 5)
            require_condition(plan.dropouts <= max_dropouts, f"policy: D must be at most {max_dropouts}")
            min_honest = len(self.roster) // 3 if min_colluders >= default_colluders else 0
        honest_count = plan.client_count - plan.dropouts - plan.colluders
        require_condition(honest_count >= min_honest, f"policy: n - D - C must be at least {min_honest}")

    def encode_input(self):
        require_condition(sha256(self.context).digest() == self.context_digest, "context digest mismatch")
        return self.encoding.encode_input(self.values, self.weight, self.entropy)

    def derive_pair_mask(self, peer_index, private_key, public_key, purpose, binding):
        parties = self.get_names_and_keys(min(self.client_index, peer_index), max(self.client_index, peer_index))
        key = derive_key(compute_shared_secret(private_key, public_key), purpose, binding, *parties)
        return (np.add if peer_index > self.client_index else np.subtract), key

    # Section 11

    def advertise_session_key(self):
        session = self.session
        session.private_key = X25519PrivateKey.from_private_bytes(self.entropy(32))
        session.creation_time = time.time()
        key = SessionKey(session.private_key.public_key().public_bytes_raw(), self.round_number, session.key_age)
        session.keys = {self.name: key}
        signature = self.signing_key.sign(encode_label("session-key", self.roster_digest, self.name, *key))
        self.expected_tags = {SESSION_REQUEST_TAG}
        signed_key = key.public_key + key.drawn.to_bytes(8, "big") + key.age.to_bytes(8, "big") + signature
        return pack_message(SESSION_KEY_TAG, self.round_id, signed_key)

    def verify_session_keys(self, owner_indices, signed_keys):
        keys = {}
        for owner_index, item in split_items(signed_keys, owner_indices, 112).items():
            name = self.names[owner_index]
            key = SessionKey(item[:32], int.from_bytes(item[32:40], "big"), int.from_bytes(item[40:48], "big"))
            verify_signature(self.roster[name], item[48:], encode_label("session-key", self.roster_digest, name, *key))
            require_condition(key.is_current(self.round_number), "a session key is not current")
            keys[name] = key
        return keys

    def has_current_key(self, name):
        return name in self.session.keys and self.session.keys[name].is_current(self.round_number)

    def report_missing_key(self):
        self.journal.record_reply(self.round_number, 3)
        return pack_message(KEY_MISSING_TAG, self.round_id)

    def handle_session_request(self, keys_digest, owner_bitmap, signed_keys):
        session = self.session
        round_number = self.round_number
        require_condition(self.plan.threshold == 0, "the plan is not a one-message plan")
        is_allowed = self.journal.is_new_round(round_number) or self.journal == Journal(round_number, 1)
        require_condition(
            is_allowed and round_number > session.last_upload_round, f"invalid round number {round_number}"
        )
        peer_indices = get_harary_neighbours(self.plan, range(self.plan.client_count), self.client_index)
        owner_indices = decode_bitmap(owner_bitmap, self.plan.client_count)
        require_condition(owner_indices <= peer_indices, "an owner is not a neighbour")
        new_keys = self.verify_session_keys(owner_indices, signed_keys)
        if not self.has_current_key(self.name) or abs(time.time() - session.creation_time) >= MAX_KEY_SECONDS:
            return self.report_missing_key()
        for key in new_keys.values():
            compute_shared_secret(session.private_key, key.public_key)
        session.keys |= new_keys
        indices = sorted(peer_indices | {self.client_index})
        if not all(self.has_current_key(self.names[index]) for index in indices):
            return self.report_missing_key()
        self.public_keys = {index: session.keys[self.names[index]].public_key for index in indices}
        if compute_digest("session-keys", self.round_id, b"".join(self.public_keys.values())) != keys_digest:
            return self.report_missing_key()

        masks = [
            self.derive_pair_mask(index, session.private_key, self.public_keys[index], "session-mask", self.round_id)
            for index in peer_indices
        ]
        vector = self.encoding.apply_masks(self.encode_input(), masks)
        self.journal.record_reply(round_number, 3)
        session.last_upload_round = round_number
        return pack_upload(SESSION_UPLOAD_TAG, [self.round_id, keys_digest], vector)

    # Section 6

    def advertise_round_keys(self):
        self.graph = Graph(self.plan, self.round_id)
        self.neighbour_indices = self.graph.get_neighbours(self.client_index)
        self.channel_key = X25519PrivateKey.from_private_bytes(self.entropy(32))
        self.mask_secret = self.entropy(32)
        self.mask_key = X25519PrivateKey.from_private_bytes(self.mask_secret)
        keys = self.channel_key.public_key().public_bytes_raw() + self.mask_key.public_key().public_bytes_raw()
        self.public_keys = {self.client_index: keys}
        self.expected_tags = {SHARE_TAG}
        signature = self.signing_key.sign(encode_label("keys", self.round_id, self.name, keys))
        return pack_message(ANNOUNCEMENT_TAG + 1, self.round_id, keys, signature)

    def compute_share_digests(self, shares):
        return b"".join(sha256(encode_label("share", self.round_id) + share).digest()[:16] for share in shares)

    def decode_survivors(self, bitmap):
        survivors = decode_bitmap(bitmap, self.plan.client_count)
        require_condition(self.client_index in survivors, "the survivors exclude this client")
        require_condition(self.graph.is_admissible(survivors), "the survivors are not admissible")
        return survivors

    def get_names_and_keys(self, first_index, second_index):
        return (
            self.names[first_index],
            self.public_keys[first_index],
            self.names[second_index],
            self.public_keys[second_index],
        )

    def create_cipher(self, sender_index, recipient_index):
        peer_index = sender_index if recipient_index == self.client_index else recipient_index
        parties = self.get_names_and_keys(sender_index, recipient_index)
        return AESGCM(derive_key(self.channel_secrets[peer_index], "channel", self.round_id, *parties))

    def encrypt_shares(self, shares, nonce, associated_data):
        return b"".join(
            self.create_cipher(self.client_index, peer_index).encrypt(nonce, shares[peer_index], associated_data)
            for peer_index in sorted(shares)
        )

    def decrypt_share(self, peer_index, ciphertext, nonce, associated_data):
        try:
            return self.create_cipher(peer_index, self.client_index).decrypt(nonce, ciphertext, associated_data)
        except InvalidTag:
            return b"\xff" * 33

    def handle_share_request(self, advertiser_bitmap, signed_keys):
        self.channel_secrets = {}
        peer_indices = self.neighbour_indices & decode_bitmap(advertiser_bitmap, self.plan.client_count)
        for peer_index, item in split_items(signed_keys, peer_indices, 128).items():
            name = self.names[peer_index]
            keys = item[:64]
            verify_signature(self.roster[name], item[64:], encode_label("keys", self.round_id, name, keys))
            self.public_keys[peer_index] = keys
            self.channel_secrets[peer_index] = compute_shared_secret(self.channel_key, keys[:32])
        distinct_keys = {key for keys in self.public_keys.values() for key in (keys[:32], keys[32:])}
        require_condition(len(distinct_keys) == 2 * len(self.public_keys), "duplicate key")
        shares = split_secret(self.mask_secret, self.plan.threshold, peer_indices, self.entropy)
        self.expected_tags = {UPLOAD_TAG}
        ciphertexts = self.encrypt_shares(shares, KEY_SHARE_NONCE, self.round_id)
        digests = self.compute_share_digests(shares[peer_index] for peer_index in sorted(shares))
        return pack_message(SHARE_TAG + 1, self.round_id, ciphertexts, digests)

    def handle_upload_request(self, sharer_bitmap, encrypted_shares):
        self.sharers = self.decode_survivors(sharer_bitmap)
        peer_indices = self.neighbour_indices & self.sharers
        self.encrypted_key_shares = split_items(encrypted_shares, peer_indices, 49)
        require_condition(peer_indices <= self.public_keys.keys(), "a neighbour in U2 has no keys")
        vector = self.encode_input()

        view_digest = compute_digest("view", self.round_id, sharer_bitmap)
        seed = self.entropy(32)
        masks = [(np.add, derive_key(seed, "self-mask", view_digest, self.name))]
        masks += [
            self.derive_pair_mask(index, self.mask_key, self.public_keys[index][32:], "pair-mask", view_digest)
            for index in self.graph.get_partners(self.client_index, self.sharers, view_digest)
        ]
        shares = split_secret(seed, self.plan.threshold, peer_indices | {self.client_index}, self.entropy)
        self.view_digest = view_digest
        self.local_seed_share = shares.pop(self.client_index)
        self.expected_tags = {CONFIRM_TAG if self.client_index in self.graph.committee else UNMASK_TAG}
        fields = [
            self.round_id,
            compute_digest("commitment", view_digest, self.name, seed),
            self.encrypt_shares(shares, SEED_SHARE_NONCE, view_digest),
            self.compute_share_digests([*(shares[peer_index] for peer_index in sorted(shares)), self.local_seed_share]),
        ]
        return pack_upload(UPLOAD_TAG + 1, fields, self.encoding.apply_masks(vector, masks))

    def decode_uploaders(self, uploader_bitmap):
        """Return U3, and the statement that confirms it."""
        uploaders = self.decode_survivors(uploader_bitmap)
        require_condition(uploaders <= self.sharers, "U3 is not a subset of U2")
        return uploaders, compute_digest("survivors", self.view_digest, uploader_bitmap)

    def handle_confirm_request(self, uploader_bitmap):
        _, statement = self.decode_uploaders(uploader_bitmap)
        self.expected_tags = {UNMASK_TAG}
        return pack_message(CONFIRM_TAG + 1, self.round_id, self.signing_key.sign(statement))

    def handle_unmask_request(self, uploader_bitmap, signer_bitmap, signatures, encrypted_shares):
        uploaders, statement = self.decode_uploaders(uploader_bitmap)
        signers = decode_bitmap(signer_bitmap, self.plan.client_count)
        require_condition(signers <= self.graph.committee and len(signers) >= self.plan.quorum, "no quorum")
        for signer_index, signature in split_items(signatures, signers, 64).items():
            verify_signature(self.roster[self.names[signer_index]], signature, statement)
        encrypted_seed_shares = split_items(encrypted_shares, self.neighbour_indices & uploaders, 49)
        shares = []
        for peer_index, encrypted_key_share in self.encrypted_key_shares.items():
            if peer_index in uploaders:
                share = self.decrypt_share(
                    peer_index, encrypted_seed_shares[peer_index], SEED_SHARE_NONCE, self.view_digest
                )
            else:
                share = self.decrypt_share(peer_index, encrypted_key_share, KEY_SHARE_NONCE, self.round_id)
            shares.append(share)
        return pack_message(UNMASK_TAG + 1, self.round_id, b"".join(shares) + self.local_seed_share)
