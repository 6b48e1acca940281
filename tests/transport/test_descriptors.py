"""With few file descriptors, a hub and its sites work or raise a typed error."""

import errno
import os

import pytest

from secagg import InputError
from secagg.transport import Limits, Rejected, TransportError
from secagg.transport.descriptors import SPARE_DESCRIPTORS
from tests.support.network import parametrize_scheme, wait_until

resource = pytest.importorskip("resource")
pytestmark = parametrize_scheme("ws")


@pytest.fixture
def set_soft_limit():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield lambda soft_limit: resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, limits[1]))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def count_open_descriptors():
    return len(os.listdir("/dev/fd"))  # noqa: PTH208


def report_hard_limit(monkeypatch, free_count):
    """A process cannot raise its real hard limit again, so only the reported one is lowered."""
    limit = count_open_descriptors() + SPARE_DESCRIPTORS + free_count
    monkeypatch.setattr(resource, "getrlimit", lambda _: (limit, limit))


async def test_hub_raises_low_soft_limit(network, set_soft_limit):
    set_soft_limit(count_open_descriptors() + 3)
    await network.start_hub()
    await network.connect_sites()
    await network.run_round()


async def test_hub_refuses_roster_above_hard_limit(network, monkeypatch):
    report_hard_limit(monkeypatch, 3)
    with pytest.raises(InputError, match=r"a hub for 5 sites needs \d+ file descriptors.*ulimit -n"):
        await network.start_hub()


async def test_anonymous_connections_stay_within_descriptor_limit(network, monkeypatch):
    report_hard_limit(monkeypatch, 8)
    await network.start_hub(limits=Limits(login_seconds=1000))
    for _ in range(20):
        await network.open_socket()
    assert len(network.get_events(Rejected)) >= 12
    await network.connect_sites()


async def test_site_without_descriptors_raises_at_once(network, set_soft_limit):
    await network.start_hub()
    set_soft_limit(3)
    with pytest.raises(TransportError, match="no free file descriptor"):
        await network.start_site("a")


async def test_failing_accept_logs_once_and_recovers(network, monkeypatch, caplog):
    def fail_to_accept(_):
        attempts.append(None)
        raise OSError(errno.EMFILE, "Too many open files")

    attempts = []
    monkeypatch.setattr("secagg.transport.hub.listener.ACCEPT_RETRY_SECONDS", 0.05)
    with monkeypatch.context() as patch:
        patch.setattr("socket.socket.accept", fail_to_accept)
        hub = await network.start_hub()
        network.start_site("a")
        await wait_until(lambda: len(attempts) >= 3)
    await hub.wait_for(1)
    assert len(attempts) < 10
    assert ["Too many open files" in message for message in caplog.messages] == [True]
