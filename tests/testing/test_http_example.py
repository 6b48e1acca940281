import runpy
from dataclasses import replace
from types import SimpleNamespace

from secagg.testing import check_client, check_transport
from tests.support.docs import ROOT

EXAMPLE_PATH = ROOT / "examples/http_round.py"
example = SimpleNamespace(**runpy.run_path(EXAMPLE_PATH))


def create_recording_handler(received_requests):
    def handle_request(request):
        received_requests.append(request)
        return b"reply"

    return handle_request


def test_main_prints_mean_of_each_round(capsys):
    example.main()
    assert capsys.readouterr().out.splitlines() == [
        "round 1: the mean of 5 sites is [2. 2. 2.]",
        "round 2: the mean of 5 sites is [4. 4. 4.]",
    ]


def test_http_transport_passes_check_transport(monkeypatch):
    monkeypatch.setitem(example.post_request.__globals__, "TIMEOUT_SECONDS", 3)
    check_transport(example.run_local_round, make_client=example.SerializedClient, max_examples=25)


def test_serialized_client_passes_check_client():
    check_client(example.SerializedClient, max_examples=10)


def test_site_rejects_request_with_wrong_mac_key():
    received_requests = []
    with example.serve_site(create_recording_handler(received_requests)) as endpoint:
        assert example.post_request(replace(endpoint, key=bytes(32)), b"forged", 100) is None
        assert example.post_request(endpoint, b"request", 100) == b"reply"
    assert received_requests == [b"request"]


def test_post_request_rejects_reply_with_wrong_mac_key(monkeypatch):
    def compute_mac_with_wrong_reply_key(key, purpose, body):
        return example.compute_mac(key if purpose == "request" else bytes(32), purpose, body)

    serve_faulty_site = runpy.run_path(EXAMPLE_PATH)["serve_site"]
    monkeypatch.setitem(serve_faulty_site.__wrapped__.__globals__, "compute_mac", compute_mac_with_wrong_reply_key)
    received_requests = []
    with serve_faulty_site(create_recording_handler(received_requests)) as endpoint:
        assert example.post_request(endpoint, b"request", 100) is None
    assert received_requests == [b"request"]


def test_post_request_rejects_oversized_reply():
    with example.serve_site(lambda request: bytes(101)) as endpoint:
        assert example.post_request(endpoint, b"request", 100) is None
        assert example.post_request(endpoint, b"request", 101) == bytes(101)
