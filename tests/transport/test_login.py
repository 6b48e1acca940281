"""Which logins and which connections the hub and the sites accept."""

import asyncio
import ssl

import pytest
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed, InvalidStatus

from secagg import Identity, InputError, Roster
from secagg.transport import (
    Connected,
    Hub,
    Limits,
    LoginRefused,
    Rejected,
    TransportError,
    client_tls,
    participate,
    server_tls,
)
from secagg.transport.login import LoginCloseCode
from tests.support.certificates import make_certificates
from tests.support.network import parametrize_scheme, wait_until


@pytest.mark.parametrize("name", ["e", "stranger"])
async def test_unknown_key_is_rejected_and_receives_no_context(network, name):
    await network.start_hub()
    await network.connect_sites("abcd")
    round_task = network.spawn_task(network.run_round(context=b"the model"))
    socket, challenge = await network.open_socket()
    await socket.send(network.encode_login(socket, challenge, Identity.generate(name)))
    with pytest.raises(ConnectionClosed):
        await socket.recv()
    assert socket.close_code == LoginCloseCode.UNKNOWN_KEY
    network.start_site("e")
    await round_task
    assert ["not on the hub's roster" in event.cause for event in network.get_events(Rejected)] == [True]


async def test_replayed_login_is_rejected(network):
    hub = await network.start_hub()
    first, challenge = await network.open_socket()
    login = network.encode_login(first, challenge, network.identities["a"])
    await first.send(login)
    await hub.wait_for(1)
    await first.close()
    second, _ = await network.open_socket()
    await second.send(login)
    await second.wait_closed()
    assert second.close_code == LoginCloseCode.UNKNOWN_KEY
    assert len(network.get_events(Connected)) == 1


async def test_relayed_login_requires_listed_front(network, tmp_path):
    files = make_certificates(tmp_path)  # the relay is a server that the site trusts
    relay_tls = server_tls(files.certificate, files.key) if network.hub_tls else None
    site_tls = client_tls(files.ca) if network.hub_tls else None
    port = await network.start_tcp_server(
        lambda *streams: network.forward_to_hub(*streams, tls=network.site_tls), relay_tls
    )
    await network.start_hub()
    with pytest.raises(LoginRefused, match="relay"):
        await network.start_site("a", url=network.format_url(port), tls=site_tls)
    await network.start_hub(fronts=[files.certificate if network.hub_tls else port])
    await network.connect_sites(url=network.format_url(port), tls=site_tls)
    await network.run_round()


async def test_second_login_is_rejected_while_first_responds(network):
    await network.start_hub(limits=Limits(probe_seconds=30))
    await network.connect_sites()
    with pytest.raises(LoginRefused, match="already connected"):
        await network.start_site("a")
    await network.run_round()
    assert len(network.get_events(Connected)) == 5


async def test_login_replaces_unresponsive_connection(network):
    await network.start_hub(limits=Limits(probe_seconds=0.05, silence_seconds=1000))
    (await network.log_in("a")).transport.pause_reading()
    await network.connect_sites()
    await wait_until(lambda: network.get_events(Connected, "a"))
    await network.run_round()


async def test_roster_mismatch_is_reported(network):
    await network.start_hub()
    network.roster = Roster.of([*network.identities.values(), Identity.generate("f")])
    with pytest.raises(LoginRefused, match="different rosters"):
        await network.start_site("a")


@parametrize_scheme("wss")
async def test_certificate_must_be_trusted_and_match_host(network, tmp_path):
    files = make_certificates(tmp_path, ["hub.example"])
    await network.start_hub(tls=server_tls(files.certificate, files.key))
    with pytest.raises(TransportError, match="not trusted"):
        await network.start_site("a")
    with pytest.raises(TransportError, match=r"not trusted.*mismatch"):
        await network.start_site("a", tls=client_tls(files.ca))
    unverified_tls = client_tls()
    unverified_tls.check_hostname = False
    unverified_tls.verify_mode = ssl.CERT_NONE
    with pytest.raises(InputError, match="must verify"):
        await network.start_site("a", tls=unverified_tls)


@parametrize_scheme("ws")
async def test_plain_connections_require_loopback(network, monkeypatch):
    def fail_on_call(*_, **__):
        raise AssertionError("a socket was about to be opened")

    monkeypatch.setattr("secagg.transport.site.connector.Connector.connect", fail_on_call)
    monkeypatch.setattr("asyncio.BaseEventLoop.create_server", fail_on_call)
    for host in ("0.0.0.0", "", "hub.example"):
        with pytest.raises(InputError, match="loopback only"):
            await Hub(network.roster, host).__aenter__()
    for url, proxy in [("ws://hub.example", None), ("ws://localhost.example", None), ("ws://[::1]", "http://proxy")]:
        with pytest.raises(InputError, match="use wss://"):
            await participate(
                url, network.identities["a"], network.roster, network.create_client, network.compute_update, proxy=proxy
            )


@parametrize_scheme("wss")
async def test_invalid_tls_settings_are_reported(network, certificates, tmp_path):
    with pytest.raises(InputError, match=r"missing\.pem"):
        client_tls(tmp_path / "missing.pem")
    with pytest.raises(InputError, match="cannot load the TLS certificate"):
        server_tls(certificates.certificate, make_certificates(tmp_path).key)
    with pytest.raises(InputError, match="server context with a certificate"):
        await network.start_hub(tls=ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    hub = await network.start_hub()
    with pytest.raises(TransportError, match="one side uses TLS"):
        await network.start_site("a", url=f"ws://127.0.0.1:{hub.port}", tls=None, limits=Limits(give_up_seconds=1e-9))
    assert [event.cause for event in network.get_events(Rejected)] == ["the TLS handshake failed"]


@parametrize_scheme("ws")
async def test_version_1_peer_is_named_in_error(network):
    hub = await network.start_hub()
    with pytest.raises(InvalidStatus, match="400"):
        await connect(hub.url, subprotocols=["secagg.v1"], proxy=None)
    await wait_until(lambda: network.events)
    assert "the site uses protocol version 1" in network.get_events(Rejected)[0].cause

    async with serve(lambda socket: socket.wait_closed(), "127.0.0.1", 0, subprotocols=["secagg.v1"]) as old_hub:
        with pytest.raises(TransportError, match="uses protocol version 1"):
            await network.start_site("a", url=network.format_url(old_hub.sockets[0].getsockname()[1]))


async def test_redirect_is_not_followed(network):
    async def send_redirect(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(f"HTTP/1.1 302 Found\r\nLocation: {hub.url}\r\nContent-Length: 0\r\n\r\n".encode())

    hub = await network.start_hub()
    with pytest.raises(TransportError, match="302"):
        await network.start_site(
            "a", url=network.format_url(await network.start_tcp_server(send_redirect, network.hub_tls))
        )
    assert not network.events


@parametrize_scheme("wss")
async def test_only_explicit_proxy_is_used(network, monkeypatch):
    hub = await network.start_hub()
    proxy = f"http://127.0.0.1:{await network.start_tcp_server(network.run_http_tunnel)}"
    for variable in ("https_proxy", "wss_proxy"):
        monkeypatch.setenv(variable, proxy)
    monkeypatch.setenv("no_proxy", "")
    await network.connect_sites("abcd")
    await network.connect_sites("e", proxy=proxy)
    await network.run_round()
    assert [request.split()[:2] for request in network.proxy_requests] == [
        [b"CONNECT", f"127.0.0.1:{hub.port}".encode()]
    ]


async def test_plain_get_returns_configured_page(network):
    async def fetch_page(path):
        reader, writer = await asyncio.open_connection("127.0.0.1", hub.port, ssl=network.site_tls)
        writer.write(f"GET {path} HTTP/1.1\r\nHost: hub\r\n\r\n".encode())
        response = await reader.read()
        writer.close()
        return response.split()[1], response.partition(b"\r\n\r\n")[2]

    hub = await network.start_hub(pages={"/health": lambda: f"{len(hub.connected)} sites\n"})
    await network.connect_sites("ab")
    assert await fetch_page("/health?full=1") == (b"200", b"2 sites\n")
    assert (await fetch_page("/other"))[0] == b"404"
    assert not network.get_events(Rejected)
