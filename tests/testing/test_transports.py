"""`check_transport` accepts correct transports, and reports the fault in incorrect ones."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest

from secagg import InputError, MalformedMessage, ProtocolViolation, RoundAborted
from secagg.testing import Counterexample, check_transport
from secagg.testing.transports import TransportChecker

MIB = 1 << 20
TIMEOUT_SECONDS = 1
UPLOAD_TAGS = (b"\x06", b"\x0c")
CONFIRMATION_TAG = b"\x08"


def run_round(
    server,
    sites,
    transform_request=bytes,
    transform_reply=bytes,
    get_sender=lambda name, names: name,
    delivery_count=1,
    suppressed_errors=ProtocolViolation,
):
    while True:
        names = server.waiting
        requests = {name: transform_request(server.request(name)) for name in names}
        replies = [(name, sites[name](requests[name])) for name in names * delivery_count]
        for name, reply in reversed(replies):
            delivered_reply = None if reply is None else transform_reply(reply)
            if delivered_reply is not None:
                with suppress(suppressed_errors):
                    server.receive(get_sender(name, names), delivered_reply)
        if aggregate := server.advance():
            return aggregate


def run_round_and_change_result(server, sites):
    aggregate = run_round(server, sites)
    return replace(aggregate, integers=aggregate.integers + 1)


def run_round_and_suppress_abort(server, sites):
    with suppress(RoundAborted):
        return run_round(server, sites)


def run_round_requiring_all_confirmations(server, sites):
    original_advance = server.advance

    def advance_or_abort():
        aggregate = original_advance()
        if server.phase == "confirm" and len(server.waiting) < server.round.plan.survivors:
            raise RoundAborted("confirm", len(server.waiting), server.round.plan.survivors)
        return aggregate

    server.advance = advance_or_abort
    return run_round(server, sites)


def flip_last_bit_of_upload(reply):
    return reply[:-1] + bytes([reply[-1] ^ 1]) if reply[:1] in UPLOAD_TAGS else reply


def drop_confirmation(reply):
    return None if reply[:1] == CONFIRMATION_TAG else reply


# Each value is a faulty transport and the expected error message.
FAULTS = {
    "corrupts uploads": (
        partial(run_round, transform_reply=flip_last_bit_of_upload),
        "phase upload, the reply from 'site1' was changed at",
    ),
    "translates newlines": (
        partial(run_round, transform_request=lambda request: request.replace(b"\n", b"\r")),
        "request to .* changed",
    ),
    "truncates replies": (
        partial(run_round, transform_reply=lambda reply: reply[:256]),
        r"had \d+ bytes and arrived with 256",
    ),
    "truncates long replies": (
        partial(run_round, transform_reply=lambda reply: reply[: 1 << 20]),
        "arrived with 1048576",
    ),
    "swaps senders": (
        partial(run_round, get_sender=lambda name, names: names[names.index(name) - 1]),
        "belongs to 'site1'",
    ),
    "lowercases names": (partial(run_round, get_sender=lambda name, _: name.lower()), "the reply from .* belongs to"),
    "drops confirmations": (partial(run_round, transform_reply=drop_confirmation), "confirm, .* was lost"),
    "fails on an invalid reply": (partial(run_round, suppressed_errors=()), "the round ended with MalformedMessage"),
    "changes the result": (run_round_and_change_result, "the sum of .* is"),
    "suppresses aborts": (run_round_and_suppress_abort, "carry returned None"),
    "requires all confirmations": (
        run_round_requiring_all_confirmations,
        "0 of 33 clients .* ended with RoundAborted",
    ),
}


def test_check_transport_allows_duplicates_and_reordering():
    TransportChecker(partial(run_round, delivery_count=2), None, 60).check_generated_rounds(40)


@pytest.mark.parametrize("fault", FAULTS)
def test_check_transport_reports_injected_fault(fault):
    faulty_transport, expected_message = FAULTS[fault]
    with pytest.raises(Counterexample, match=expected_message):
        check_transport(faulty_transport, max_examples=30)


def test_check_transport_shrinks_to_two_clients_and_one_value():
    faulty_transport, _ = FAULTS["corrupts uploads"]
    with pytest.raises(Counterexample) as error_info:
        check_transport(faulty_transport)
    notes = "".join(error_info.value.__notes__)
    assert "cohort=('site0', 'site1')," in notes
    assert "Tensor(name='', dtype='float32', shape=())" in notes


def limit_message_size(max_bytes, message):
    if len(message) > max_bytes:
        raise OSError("resource exhausted")
    return message


@pytest.mark.parametrize(("direction", "limit_mib"), [("reply", 4), ("request", 4), ("reply", 16)])
def test_check_transport_names_size_of_rejected_message(direction, limit_mib):
    transport = partial(run_round, **{f"transform_{direction}": partial(limit_message_size, limit_mib * MIB)})
    with pytest.raises(Counterexample, match=rf"with a {direction} of \d+ bytes, which exceeds {limit_mib} MiB"):
        check_transport(transport, max_examples=1)


def test_check_transport_names_size_of_discarded_message():
    transport = partial(run_round, transform_reply=lambda reply: reply if len(reply) <= 4 * MIB else None)
    with pytest.raises(Counterexample, match=r"which exceeds 4 MiB: in phase upload, .* was lost"):
        check_transport(transport, max_examples=1)


@pytest.mark.parametrize("max_bytes", [MIB, 4 * MIB])
def test_messages_do_not_exceed_max_message_bytes(max_bytes):
    sizes = []

    def record_size(message):
        sizes.append(len(message))
        return message

    transport = partial(run_round, transform_request=record_size, transform_reply=record_size)
    TransportChecker(transport, None, 60).check_message_sizes(max_bytes)
    assert 0.98 * max_bytes < max(sizes) <= max_bytes


def run_round_with_timeout(server, sites):
    with ThreadPoolExecutor(4) as pool:
        while True:
            futures = {pool.submit(sites[name], server.request(name)): name for name in server.waiting}
            for future in wait(futures, TIMEOUT_SECONDS).done:
                if (reply := future.result()) is not None:
                    with suppress(ProtocolViolation):
                        server.receive(futures[future], reply)
            if aggregate := server.advance():
                return aggregate


def run_round_with_queue(server, sites, suppressed_errors=ProtocolViolation, should_count_replies=False):
    """All sites put their replies on one queue, so a late reply is read in the next phase."""
    replies = queue.Queue()

    def run_site(name, request):
        if (reply := sites[name](request)) is not None:
            replies.put((name, reply))

    while True:
        remaining_count = len(server.waiting)
        for name in server.waiting:
            threading.Thread(target=run_site, args=(name, server.request(name))).start()
        with suppress(queue.Empty):
            while remaining_count if should_count_replies else server.waiting:
                remaining_count -= 1
                with suppress(suppressed_errors):
                    server.receive(*replies.get(timeout=TIMEOUT_SECONDS))
        if aggregate := server.advance():
            return aggregate


@pytest.mark.parametrize("transport", [run_round_with_timeout, run_round_with_queue])
def test_transport_with_timeout_passes_delay_check(transport):
    TransportChecker(transport, None, 60).check_delays()


def test_check_transport_names_delay_for_transport_without_timeout():
    with pytest.raises(Counterexample, match=r"phase share, 'site0' did not reply, .* after a delay of 2 s"):
        check_transport(run_round, max_examples=1, max_message_bytes=MIB, max_timeout=2)


def test_check_transport_reports_transport_that_blocks_on_dropout():
    test_finished = threading.Event()

    def block_on_dropout(site, request):
        reply = site(request)
        if reply is None:
            test_finished.wait()
        return reply

    def run_blocking_round(server, sites):
        return run_round(server, {name: partial(block_on_dropout, site) for name, site in sites.items()})

    try:
        with pytest.raises(Counterexample, match=r"did not reply, .* after a delay of 2 s"):
            check_transport(run_blocking_round, max_timeout=2)
    finally:
        test_finished.set()


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [({"suppressed_errors": MalformedMessage}, "ended with OutOfTurn"), ({"should_count_replies": True}, "was lost")],
)
def test_delay_check_names_delay_of_mishandled_late_reply(fault, expected_message):
    with pytest.raises(Counterexample, match=rf"upload reply from 'site0' delayed by [\d.]+ s, .*{expected_message}"):
        TransportChecker(partial(run_round_with_queue, **fault), None, 60).check_delays()


@pytest.mark.parametrize("arguments", [{"max_timeout": 0}, {"max_message_bytes": 1000}])
def test_check_transport_rejects_invalid_limit(arguments):
    with pytest.raises(InputError, match=next(iter(arguments))):
        check_transport(run_round, **arguments)


def test_check_rejects_coroutine_function():
    async def carry(server, sites):
        return run_round(server, sites)

    with pytest.raises(InputError, match=r"asyncio\.run"):
        check_transport(carry)


def test_check_names_return_value_that_is_not_aggregate():
    with pytest.raises(Counterexample, match="carry returned 'done'; expected the Aggregate"):
        check_transport(lambda server, sites: run_round(server, sites) and "done", max_examples=1)
