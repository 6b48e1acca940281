"""`serve`, `join`, `sum` and `contribute` as separate processes over TLS."""

import asyncio
import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPSConnection
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed

from benchmarks.studies import faults
from secagg import Identity, wire
from secagg.crypto.primitives import sha256
from secagg.fl.audit.comparison import compare_logs
from secagg.fl.audit.log import AuditLog
from secagg.fl.audit.verification import VerifiedLog
from secagg.fl.rounds.requests import ModelReply
from secagg.transport import client_tls
from secagg.transport.frames import Frame, Kind
from tests.support.deployment import COORDINATOR, NAMES, Deployment
from tests.support.network import Network, receive_frame


def fetch_page(deployment, path):
    with closing(HTTPSConnection("127.0.0.1", deployment.port, context=client_tls(deployment.tls.ca))) as connection:
        connection.request("GET", path)
        return connection.getresponse().read().decode()


def run_concurrently(deployment, function, *arguments):
    """Call `function` in a thread while the processes of `deployment` run, and return its result."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(function, *arguments)
        deployment.run_until(future.done)
    return future.result()


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc")
def test_every_round_is_exact_under_faults_in_every_phase(tmp_path):
    run, records = faults.run_with_faults(tmp_path, round_count=24, seed=1)
    assert sum(run.injected_counts.values()) == 43
    assert len(run.coordinator_log.rosters) == 4
    assert run.coordinator_log.counts["one_message"] and run.coordinator_log.counts["certified"]
    assert sum(proxy.abort_count for proxy in run.proxies.values())
    assert any(record["aborted"] for record in records)
    assert any(len(record["included"]) < len(record["cohort"]) and not record["aborted"] for record in records)


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc and /proc")
def test_memory_samples_of_fault_run_detect_retained_uploads(tmp_path, monkeypatch):
    retained_uploads = []
    monkeypatch.setattr(faults, "gc", SimpleNamespace(freeze=int, collect=int))
    monkeypatch.setattr(AuditLog, "append", lambda *_: retained_uploads.append(bytes(faults.UPLOAD_BYTES)))
    faults.record_memory(tmp_path)
    for _ in range(faults.MIN_MEMORY_SAMPLES):
        AuditLog.append(None, "announcement")
    [path] = tmp_path.iterdir()
    assert faults.compute_growth_per_round(np.loadtxt(path))[0] > faults.UPLOAD_BYTES / 2


class MaliciousPeer(Network):
    """A peer that holds the key of site e and violates the transport protocol."""

    def __init__(self, deployment):
        super().__init__(site_tls=client_tls(deployment.tls.ca))
        self.hub = SimpleNamespace(url=deployment.url, port=deployment.port)
        self.identities = deployment.identities
        self.roster = deployment.roster

    async def get_close_code(self, socket, *messages):
        with suppress(ConnectionClosed):
            for message in messages:
                await socket.send(message)
        await socket.wait_closed()
        return socket.close_code

    async def send_invalid_logins(self):
        socket, challenge = await self.open_socket()
        assert await self.get_close_code(socket, self.encode_login(socket, challenge, Identity.generate("e"))) == 4001
        replayed = self.encode_login(socket, challenge, self.identities["e"])
        assert await self.get_close_code((await self.open_socket())[0], replayed) == 4001
        socket, challenge = await self.open_socket()
        assert await self.get_close_code(socket, self.encode_login(socket, challenge, self.identities["a"])) == 4004
        for message in (b"\xc1garbage", b"\x92\x96" + b"\x91" * 5000, bytes(100_000)):
            await self.get_close_code((await self.open_socket())[0], message)
        await self.get_close_code(await self.log_in("e"), *[Frame(Kind.REPLY).encode()] * 2500)

    async def upload_slowly(self):
        socket = await self.log_in("e")
        client = self.create_client("e")
        model_query = await receive_frame(socket, Kind.REQUEST)
        reply = wire.pack(ModelReply((), (), False))
        await socket.send(Frame(Kind.REPLY, model_query.round_token, 0, len(reply), 0, reply).encode())
        for step in range(2):
            request = await receive_frame(socket, Kind.REQUEST)
            reply = client.receive(request.chunk)
            await socket.send(Frame(Kind.REPLY, request.round_token, step, len(reply), 0, reply).encode())
        await receive_frame(socket, Kind.REQUEST)
        upload = Frame(Kind.OFFER, request.round_token, 2, client.round.vector_bytes)
        await socket.send(upload.encode())
        await receive_frame(socket, Kind.PROCEED)
        with suppress(ConnectionClosed):
            for offset in range(0, upload.size, 1024):
                await socket.send(upload._replace(kind=Kind.REPLY, offset=offset, chunk=bytes(1024)).encode())
                await asyncio.sleep(0.5)

    async def stall_connections(self):
        idle_sockets = [(await self.open_socket())[0] for _ in range(20)]
        await asyncio.gather(self.upload_slowly(), *(idle_socket.wait_closed() for idle_socket in idle_sockets))

    def run_attack(self, attack):
        async def run_with_timeout():
            async with asyncio.timeout(100), self.stack:
                await attack(self)

        asyncio.run(run_with_timeout())


def test_honest_sites_train_large_model_slowly_despite_malicious_peer(tmp_path):
    with Deployment(tmp_path, inputs=4096) as deployment:
        limits = "network.max_message_size_bytes=16384", "network.silence_seconds=8"
        hub = deployment.serve("aggregation.num_rounds=1", "aggregation.min_available_clients=5", *limits)
        slow_site = deployment.join("a", "task.arguments.step_seconds=12", "limits.silence_seconds=8")
        sites = [slow_site, *map(deployment.join, "bc")]
        deployment.run_until(lambda: len(hub.get_events("connected")) == 3)
        run_concurrently(deployment, MaliciousPeer(deployment).run_attack, MaliciousPeer.send_invalid_logins)
        sites.append(deployment.join("d"))
        deployment.run_until(lambda: sites[-1].get_events("connected"))
        run_concurrently(deployment, MaliciousPeer(deployment).run_attack, MaliciousPeer.stall_connections)
        assert deployment.wait_for_exit(hub, *sites) == [0] * 5
    [record] = hub.get_events("round")
    assert (record["included"], record["missing"]) == (list("abcd"), {"e": "upload"})
    assert record["bytes_in"] > 4 * 16 * 16384
    assert record["phase_seconds"]["upload"] > 8
    assert len(slow_site.get_events("connected")) == 1
    causes = " ".join(event["cause"] for event in hub.get_events("rejected") + hub.get_events("disconnected"))
    for cause in ("not fresh", "already connected", "bad Login", "before logging in", "flood", "slower", "no login"):
        assert cause in causes


def test_sites_refuse_weak_or_oversized_run_and_time_out_without_coordinator(tmp_path):
    with Deployment(tmp_path, inputs=4096) as deployment:
        hub = deployment.serve("aggregation.max_retries=0", "security.secure_aggregation.enabled=false")
        sites = [deployment.join(name, "policy.allow_plaintext=" + str(name > "b")) for name in NAMES[:4]]
        sites.append(deployment.join("e", "policy.allow_plaintext=true", "limits.max_context_bytes=100000"))
        assert deployment.wait_for_exit(hub) == [1]
        assert "a: policy, b: policy, e: policy" in hub.text_lines[-1]
        deployment.run_until(lambda: sites[0].get_events("refused") and sites[4].get_events("refused"))
        assert "allow_plaintext" in sites[0].get_events("refused")[0]["cause"]
        assert "max_context_bytes" in sites[4].get_events("refused")[0]["cause"]

        weak_settings = "security.secure_aggregation.server=curious", f"output={tmp_path / 'second'}"
        assert deployment.wait_for_exit(deployment.serve("aggregation.max_retries=0", *weak_settings)) == [1]
        deployment.run_until(lambda: sites[0].get_events("refused")[1:])
        assert "trusts the server" in sites[0].get_events("refused")[1]["cause"]

        sites[0].process.terminate()
        assert deployment.wait_for_exit(sites[0]) == [128 + signal.SIGTERM]
        late_site = deployment.join("a", "limits.give_up_seconds=0.3")
        assert deployment.wait_for_exit(late_site) == [1]
        assert "no hub at" in late_site.text_lines[-1]


def test_run_is_monitored_interrupted_finished_and_restarted(tmp_path):
    with Deployment(tmp_path) as deployment:
        settings = "aggregation.num_rounds=2", "network.wait_seconds=300"
        hub = deployment.serve(*settings)
        sites = [deployment.join(name) for name in NAMES[:4]]
        deployment.run_until(lambda: len(hub.get_events("connected")) == 4)
        health = json.loads(run_concurrently(deployment, fetch_page, deployment, "/health"))
        assert health == {"status": "ok", "phase": "waiting", "rounds": 2, "completed": 0, "connected": 4}
        families = text_string_to_metric_families(run_concurrently(deployment, fetch_page, deployment, "/metrics"))
        assert {f.name: f.samples[0].value for f in families if f.samples}["secagg_sites_connected"] == 4

        second_hub = deployment.serve("network.port=0")
        assert deployment.wait_for_exit(second_hub) == [1]
        assert "another process is writing" in second_hub.text_lines[-1]
        os.kill(hub.pid, signal.SIGINT)
        assert deployment.wait_for_exit(hub) == [128 + signal.SIGINT]
        assert VerifiedLog(deployment.get_log_path(COORDINATOR), [deployment.roster]).outcome == "stopped"

        hub = deployment.serve(*settings)
        assert deployment.wait_for_exit(hub, *sites, deployment.join("e")) == [0] * 6
        for name in (COORDINATOR, *NAMES):
            deployment.get_log_path(name).with_name("model.safetensors").unlink()
        restarted_hub = deployment.serve(*settings)
        assert deployment.wait_for_exit(restarted_hub, *map(deployment.join, NAMES)) == [0] * 6
    assert not restarted_hub.get_events("round")
    assert restarted_hub.events[-1] | {"audit_head": ""} == hub.events[-1] | {"audit_head": ""}
    for name in (COORDINATOR, *NAMES):
        model = deployment.get_log_path(name).with_name("model.safetensors").read_bytes()
        assert sha256(model).hex() == hub.events[-1]["model_digest"]


def test_run_that_cannot_finish_needs_consent_and_names_spare_rounds(tmp_path):
    with Deployment(tmp_path) as deployment:
        settings = "aggregation.num_rounds=2", "security.differential_privacy={enabled: true, target_epsilon: 8}"
        hub = deployment.serve(*settings)
        budget = "policy.privacy={unit: client, epsilon: 7, step_seconds: 1}"
        sites = [deployment.join(name, budget, "limits.backoff_seconds=0.2") for name in NAMES]
        assert deployment.wait_for_exit(hub) == [1]
        assert "add --allow-fewer-rounds" in hub.text_lines[-1]
        hub = deployment.start(COORDINATOR, "serve", deployment.config, "--allow-fewer-rounds", settings=settings)
        deployment.wait_for_exit(hub, *sites)
    assert (hub.exit_code, hub.events[-1]["stopped"]) == (0, "budget")
    assert "after 1 of 2 rounds" in hub.text_lines[-1]
    assert "security.differential_privacy.spare_rounds" in hub.text_lines[-1]


@pytest.mark.parametrize("private", [False, True])
def test_sum_of_array_files(tmp_path, private):
    rng = np.random.default_rng(0)
    result = tmp_path / "result.npz"
    inputs = {name: {"w": rng.normal(size=(3, 2)) / 10, "n": rng.integers(10**12, size=2)} for name in NAMES}
    with Deployment(tmp_path) as deployment:
        sites = []
        for weight, (name, values) in enumerate(inputs.items(), 1):
            if private:
                del values["n"]
            file = tmp_path / f"{name}.{'npz' if weight % 2 else 'safetensors'}"
            if weight % 2:
                np.savez(file, **values)
            else:
                safetensors.numpy.save_file(values, file)
            site_option = "--set=policy.privacy={unit: client, epsilon: 50}" if private else f"--weight={weight}"
            arguments = (
                "contribute",
                deployment.url,
                file,
                "--settings",
                deployment.get_settings_path(name),
                site_option,
            )
            sites.append(deployment.start(name, *arguments))
        dp_options = "--set=security.differential_privacy={enabled: true, target_epsilon: 50}", "--mean", "--clip=1"
        options = dp_options if private else ["--max-weight=5"]
        hub = deployment.start(COORDINATOR, "sum", deployment.config, result, "--like", file, *options)
        assert deployment.wait_for_exit(hub, *sites) == [0] * 6
    with np.load(result) as written:
        if private:
            error = np.abs(written["w"] - np.mean([values["w"] for values in inputs.values()], axis=0)).max()
            assert 1e-4 < error <= hub.events[-1]["error_bound"] < 1
            assert 49 < sites[0].events[-1]["epsilon"] == hub.events[-1]["epsilon"] <= 50
        else:
            exact = {key: sum(i * values[key] for i, values in enumerate(inputs.values(), 1)) for key in "wn"}
            np.testing.assert_array_equal(written["n"], exact["n"])
            assert np.abs(written["w"] - exact["w"]).max() <= hub.events[-1]["error_bound"] < 1e-5
    logs = [tmp_path / "result.npz.audit.jsonl", *map(deployment.get_log_path, NAMES)]
    audits = [VerifiedLog(log, [deployment.roster]) for log in logs]
    assert compare_logs(audits) == 1
    assert [audit.counts["certified"] for audit in audits] == [1] * 6


def test_half_precision_mean_meets_error_bound_and_keeps_existing_file(tmp_path):
    inputs = np.random.default_rng(0).uniform(4, 8, (5, 100)).astype(np.float16)
    result = tmp_path / "mean.npy"
    for name, values in zip(NAMES, inputs, strict=True):
        file = tmp_path / f"{name}.npy"
        np.save(file, values)
    with Deployment(tmp_path) as deployment:
        hub = deployment.start(COORDINATOR, "sum", deployment.config, result, "--like", file, "--mean")
        deployment.run_until(lambda: hub.events)
        result.write_text("existing")
        arguments = {
            name: (tmp_path / f"{name}.npy", "--settings", deployment.get_settings_path(name)) for name in NAMES
        }
        sites = [deployment.start(name, "contribute", deployment.url, *arguments[name]) for name in NAMES]
        assert deployment.wait_for_exit(hub, *sites) == [0] * 6
    assert result.read_text() == "existing"
    error = np.abs(np.load(hub.events[-1]["result"]) - inputs.mean(axis=0, dtype=np.float64)).max()
    assert 1e-4 < error <= hub.events[-1]["error_bound"] < 0.01
