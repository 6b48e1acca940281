"""`secagg init`"""

from pathlib import Path

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

from secagg.fl import load_config
from secagg.fl.config.site import load_site_settings
from secagg.transport import server_tls


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def verify_certificate(host_name):
    authority, server = (x509.load_pem_x509_certificate(Path(name).read_bytes()) for name in ("ca.pem", "server.pem"))
    return PolicyBuilder().store(Store([authority])).build_server_verifier(x509.DNSName(host_name)).verify(server, [])


def test_init_writes_certificate_for_hosts_and_private_starter_settings(secagg):
    secagg("init", "Klinik-Köln.example", "192.0.2.1", "--port=9000")
    assert len(verify_certificate("xn--klinik-kln-lcb.example")) == 2
    assert [Path(name).stat().st_mode & 0o777 for name in ("ca.key", "server.key")] == [0o600] * 2
    config = load_config("coordinator.yaml")
    server_tls(config.network.certificate, config.network.key)
    assert (config.network.ip, config.network.port, config.unit) == ("0.0.0.0", 9000, "record")


@pytest.mark.parametrize(("hosts", "expected"), [([], "127.0.0.1"), (["::1"], "::1"), (["2001:db8::1"], "::")])
def test_init_selects_listen_address_from_hosts(secagg, hosts, expected):
    secagg("init", *hosts)
    assert load_config("coordinator.yaml").network.ip == expected


def test_init_never_overwrites_and_renews_with_existing_authority(secagg):
    secagg("init")
    expected = read_files()
    assert "not overwritten" in secagg("init", "other.example", status=2)
    Path("server.pem").unlink()
    assert "server.key already exists" in secagg("init", status=2)
    assert read_files().items() < expected.items()
    Path("server.key").unlink()
    assert secagg("init", "other.example")["files"] == ["server.pem", "server.key"]
    assert verify_certificate("other.example")
    assert all(Path(name).read_bytes() == expected[name] for name in ("ca.pem", "ca.key", "coordinator.yaml"))


def test_init_rejects_missing_or_mismatched_authority_key(secagg):
    secagg("init")
    Path("server.pem").unlink()
    Path("server.key").replace("ca.key")
    assert "not the ECDSA or RSA key of ca.pem" in secagg("init", status=2)
    Path("ca.key").unlink()
    assert "cannot read ca.key" in secagg("init", status=2)
    assert read_files().keys() == {"ca.pem", "coordinator.yaml"}


@pytest.mark.parametrize(
    "arguments",
    [["wss://a.example"], ["a.example:8443"], [""], ["a" * 64], ["--port=0"], ["--task-arg=x"], ["a", "--site=b"]],
)
def test_init_writes_nothing_for_invalid_arguments(secagg, arguments):
    assert secagg("init", *arguments, status=2).startswith("secagg: ")
    assert not read_files()


def test_site_settings_keep_names_and_arguments_as_text(secagg):
    name, value = "St. Mary: #1", "a}, b: 'c\n# 😀"
    secagg("init", "--site", name, "--task=tasks:create", f"--task-arg=path={value}")
    settings = load_site_settings("site.yaml")
    assert settings.identity == Path(secagg("keygen", name)["key"])
    assert (settings.task.function, settings.task.arguments) == ("tasks:create", {"path": value})
    assert settings.policy.budget.unit == "record"
    assert "already exists" in secagg("init", "--site=other", status=2)
