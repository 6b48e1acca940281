"""The names that the user documentation of release 0.1.0 shows. Add rows for a new release, and never edit a row.

Each name is resolved through its documented import path, so any other module may move.
"""

import inspect
import pkgutil
import re
import socket
from annotationlib import Format
from functools import reduce
from importlib.metadata import entry_points

import numpy as np
import pytest

import secagg
from secagg import dp
from secagg.fl.keyfiles import save_identity, save_roster

EXPORTS = {
    "secagg": """Aggregate BudgetExhausted Client Encoding Executor FixedPoint Identity InputError Layout
        MalformedMessage MemoryStore OutOfTurn Phase PlanError Policy PolicyViolation Primitives ProtocolViolation
        Quantized Roster RoundAborted SecAggError Server StorageError Store Threads ThreatModel Update plan
        run_in_memory simulate_round""",
    "secagg.dp": """Accountant Adjacency ClientLevel CompactClientLevel GaussianAccountant GaussianEvent Guarantee
        Ledger PldAccountant PrivatePolicy RdpAccountant RecordLevel Records SqliteStore calibrate central_round
        epsilon gdp_delta gdp_epsilon gdp_mu noise_for""",
    "secagg.dp.noisy": "NoisyCodec",
    "secagg.transport": """ClientMachine Connected Deadlines Disconnected Hub Limits LoginRefused PhaseBegan PhaseEnded
        Reason Refused Rejected ServerMachine TransportError client_tls collect_sum collect_sum_async contribute
        contribute_async next_round_number participate server_tls""",
    "secagg.testing": """CHEATS LIES CheatingClient ClientMachine Counterexample LyingServer Scenario check_client
        check_transport cohorts dropouts dtypes layouts scenarios threat_models weights""",
    "secagg.fl": "Task load_config simulate",
    "secagg.fl.adapters.ddp": "RankLost SecureDDP StepAborted",
    "secagg.fl.adapters.flower": "SecureGrid SecureMod",
    "secagg.fl.adapters.opacus": "Accountant",
    "secagg.fl.adapters.ray": "RayExecutor local_ray",
    "secagg.fl.heterogeneity": "heterogeneity_gap",
    "secagg.fl.keyfiles": "load_identity load_roster save_identity save_roster",
    "secagg.fl.leakage": "audit",
    "secagg.fl.partition": "class_counts split",
    "secagg.fl.report": "write_report",
    "secagg.fl.tasks": "digits fashion_mnist",
}

POLICY_OPTIONS = "server colluders honest max_values bound weight_range encodings"
COLLECT_PARAMETERS = "roster encoding host port * cohort threat wait deadlines on_listening save"
CONTRIBUTE_PARAMETERS = "url identity roster values store * weight policy again tls proxy limits on_event client_type"

# Names before `*` are the leading positional parameters, in order. Names after it may have any position.
PARAMETERS = {
    "secagg:Client": "identity roster store policy * primitives",
    "secagg:Client.receive": "self message update",
    "secagg:Client.restore": "self saved",
    "secagg:Client.save": "self",
    "secagg:Executor.map": "self function tasks",
    "secagg:FixedPoint": "layout bound * weight_range",
    "secagg:Identity.generate": "name",
    "secagg:Layout": "* named tensors",
    "secagg:Layout.of": "values",
    "secagg:Policy": f"* {POLICY_OPTIONS}",
    "secagg:Primitives": "* entropy executor",
    "secagg:Quantized": "layout clip * bits weight_range seed probe",
    "secagg:Roster": "public_keys",
    "secagg:Roster.of": "identities",
    "secagg:Server": "roster encoding round_number * cohort threat context primitives",
    "secagg:Server.advance": "self",
    "secagg:Server.receive": "self name message",
    "secagg:Server.request": "self name",
    "secagg:Store.read": "self key",
    "secagg:Store.update": "self key change",
    "secagg:Threads": "workers",
    "secagg:ThreatModel": "* colluders dropouts server",
    "secagg:Update": "values weight * context",
    "secagg:plan": "clients threat * roster",
    "secagg:run_in_memory": "server clients updates dropouts * executor",
    "secagg:simulate_round": "inputs * bound weights dropouts threat weight_range executor",
    "secagg.dp:Accountant.compose": "self",
    "secagg.dp:Accountant.epsilon": "self delta",
    "secagg.dp:Accountant.load": "state",
    "secagg.dp:Accountant.save": "self",
    "secagg.dp:ClientLevel": "layout * clip noise_multiplier",
    "secagg.dp:ClientLevel.fitted": "self clients honest",
    "secagg.dp:ClientLevel.guarantee": "self plan * rounds delta",
    "secagg.dp:CompactClientLevel": "layout * clip noise_multiplier seed",
    "secagg.dp:GaussianAccountant": "* adjacency",
    "secagg.dp:GaussianEvent": "noise_multiplier * sampling_rate steps adjacency",
    "secagg.dp:Ledger": "store * unit epsilon delta",
    "secagg.dp:Ledger.read": "store",
    "secagg.dp:PldAccountant": "* adjacency",
    "secagg.dp:PrivatePolicy": f"* ledger least_noise_multiplier {POLICY_OPTIONS}",
    "secagg.dp:RdpAccountant": "* adjacency",
    "secagg.dp:RecordLevel": "layout * clip noise_multiplier sampling_rate steps batch_size run_id delta",
    "secagg.dp:Records": "count gradients * capacity pad seconds micro_batch",
    "secagg.dp:Records.check": "self layout",
    "secagg.dp:SqliteStore": "path * read_only",
    "secagg.dp:calibrate": "* epsilon delta sampling_rate steps",
    "secagg.dp:central_round": "encoding updates ledger",
    "secagg.dp:epsilon": "* noise_multiplier sampling_rate steps delta method",
    "secagg.dp:gdp_delta": "mu epsilon",
    "secagg.dp:gdp_epsilon": "mu delta",
    "secagg.dp:gdp_mu": "epsilon delta",
    "secagg.dp:noise_for": "* epsilon delta steps sampling_rate",
    "secagg.transport:Connected": "site",
    "secagg.transport:Deadlines": "* advertise share upload confirm unmask",
    "secagg.transport:Disconnected": "site cause",
    "secagg.transport:Hub": "roster host port * tls limits on_event pages fronts spool_directory",
    "secagg.transport:Hub.finish": "self final timeout",
    "secagg.transport:Hub.run_round": "self server context deadlines",
    "secagg.transport:Hub.wait_for": "self count timeout * among",
    "secagg.transport:Limits": """* max_message_bytes login_seconds ping_seconds silence_seconds max_stray_frames
        max_anonymous probe_seconds reconnect_seconds min_upload_rate trickle_seconds upload_memory_bytes spill_seconds
        max_request_bytes max_context_bytes backoff_seconds give_up_seconds""",
    "secagg.transport:PhaseBegan": "machine phase",
    "secagg.transport:PhaseEnded": "machine phase seconds bytes_in bytes_out answered missing",
    "secagg.transport:Refused": "machine site reason error",
    "secagg.transport:Rejected": "address cause",
    "secagg.transport:client_tls": "ca",
    "secagg.transport:collect_sum": COLLECT_PARAMETERS,
    "secagg.transport:collect_sum_async": COLLECT_PARAMETERS,
    "secagg.transport:contribute": CONTRIBUTE_PARAMETERS,
    "secagg.transport:contribute_async": CONTRIBUTE_PARAMETERS,
    "secagg.transport:next_round_number": "after",
    "secagg.transport:participate": "url identity roster new_client compute * tls proxy limits on_event",
    "secagg.transport:server_tls": "certificate key * password",
    "secagg.testing:CheatingClient": "client cheat",
    "secagg.testing:ClientMachine": "make_client * refusals",
    "secagg.testing:LyingServer": "scenario lie * victims round_number",
    "secagg.testing:Scenario": "* cohort threat layout bound weights dropouts bystanders seed",
    "secagg.testing:Scenario.check": "self aggregate included",
    "secagg.testing:Scenario.client": "self name store",
    "secagg.testing:Scenario.silent": "self name phase",
    "secagg.testing:check_client": "make_client * refusals max_examples",
    "secagg.testing:check_transport": "carry * make_client max_examples",
    "secagg.testing:cohorts": "min_size max_size",
    "secagg.testing:dropouts": "cohort max_size",
    "secagg.testing:scenarios": "cohort layout excess_dropouts",
    "secagg.testing:threat_models": "clients",
    "secagg.testing:weights": "cohort",
    "secagg.fl:Task": "model train test * loss",
    "secagg.fl:load_config": "path * overrides",
    "secagg.fl:simulate": "config task",
    "secagg.fl.adapters.ddp:SecureDDP": "module identity roster store * bound colluders process_group",
    "secagg.fl.adapters.flower:SecureGrid": """grid context strategy roster * train_metrics evaluate_metrics bound
        weight_range threat clip noise_multiplier""",
    "secagg.fl.adapters.flower:SecureMod": "policy * plain settings",
    "secagg.fl.adapters.ray:RayExecutor": "workers",
    "secagg.fl.adapters.ray:local_ray": "workers",
    "secagg.fl.heterogeneity:heterogeneity_gap": "task shards * passes",
    "secagg.fl.keyfiles:load_identity": "path",
    "secagg.fl.keyfiles:load_roster": "path",
    "secagg.fl.keyfiles:save_identity": "path identity",
    "secagg.fl.keyfiles:save_roster": "path roster",
    "secagg.fl.leakage:audit": "task * sites examples epsilon steps seed",
    "secagg.fl.partition:class_counts": "shards",
    "secagg.fl.partition:split": "train * sites alpha seed",
    "secagg.fl.report:write_report": "path summary config * partition gap",
    "secagg.fl.tasks:digits": "* site sites",
    "secagg.fl.tasks:fashion_mnist": "* folder model site sites",
}

# These classes need a network or a process group, so an assignment in the class body also counts as an attribute.
CLASS_ATTRIBUTES = {
    "secagg:Phase": "ADVERTISE SHARE UPLOAD CONFIRM UNMASK DONE",
    "secagg.dp:ClientLevel": "kind unit",
    "secagg.dp:RecordLevel": "kind unit",
    "secagg.dp.noisy:NoisyCodec": "radius divisor grid write_clipped",
    "secagg.transport:Hub": "url port connected refusals",
    "secagg.transport:ClientMachine": "phase receive",
    "secagg.transport:ServerMachine": "phase waiting reply_limit request receive advance",
    "secagg.testing:ClientMachine": """finish_round drop_out tell swap_model garble_shares ask_twice replay_round
        restart""",
    "secagg.fl.adapters.ddp:SecureDDP": "error_bound no_sync",
    "secagg.fl.adapters.ddp:RankLost": "rank",
    "secagg.fl.adapters.ddp:StepAborted": "rank",
    "secagg.fl.adapters.flower:SecureGrid": "included error_bound spent model",
    "secagg.fl.adapters.opacus:Accountant": "mechanism get_epsilon state_dict load_state_dict",
}

# Each key names an object of the `instances` fixture.
INSTANCE_ATTRIBUTES = {
    "account": "spent budget rounds reservations",
    "accountant": "events",
    "aggregate": "sum mean included total_weight error_bound norm",
    "audit": "views picture",
    "central_result": "mean",
    "client": "phase round.number round.plan round.encoding",
    "gap": "converged",
    "guarantee": "epsilon delta unit server colluders trust",
    "identity": "name public_key",
    "ledger": "spent",
    "lie": "name",
    "plan": "neighbours threshold honest",
    "roster": "names",
    "round_aborted": "phase answered needed",
    "round_result": "sum mean included total_weight error_bound",
    "scenario": "cohort updates dropouts seed",
    "server": "phase waiting reply_limit",
    "task": "model train test loss",
    "tensor": "name dtype shape",
    "update": "weight",
}

ENUM_VALUES = {
    "secagg:Phase": "advertise share upload confirm unmask done",
    "secagg.dp:Adjacency": "add-or-remove zero-out replace",
    "secagg.transport:Reason": "policy budget protocol failed lost",
}

FLAGS = {
    "audit": "--json --roster --head",
    "calibrate": "--json --epsilon --sampling-rate --steps --delta",
    "contribute": "--json --set --settings --weight --again",
    "epsilon": "--json --noise-multiplier --sampling-rate --steps --delta",
    "join": "--json --set --settings",
    "keygen": "--json --key",
    "leakage": "--json --task --task-arg --weights --sites --examples --epsilon --steps --seed --output",
    "ledger": "--json",
    "plan": "--json --set --sites --values",
    "roster add": "--json --roster",
    "roster remove": "--json --roster",
    "roster show": "--json --roster",
    "serve": "--json --set --front --output",
    "simulate": """--json --set --sites --fraction --rounds --output --task --task-arg --epsilon --noise-multiplier
        --unit --alpha --gap""",
    "sum": "--json --set --like --bound --mean --max-weight",
}

PRIVACY = "security.differential_privacy"
COLLUDERS = "/security.secure_aggregation.colluders=1"

# Each row is a section and a valid combination of its keys. A key with a leading slash is outside the section.
COORDINATOR_SETTINGS = [
    ("task", "function=secagg.fl.tasks:digits arguments.site=0 /roster=roster.yaml /output=output"),
    ("network", "ip=127.0.0.1 port=8443 certificate=server.pem key=server.key max_message_size_bytes=65536"),
    ("network", "wait_seconds=60 upload_seconds=60 phase_seconds=60 silence_seconds=60"),
    ("aggregation", "algorithm=FedAvg selection=Uniform num_rounds=2 max_retries=1 evaluate_every=1"),
    ("aggregation", "min_available_clients=5 min_fit_clients=4 fraction_fit=0.8"),
    ("aggregation", "algorithm=FedProx proximal_mu=0.01"),
    ("aggregation", "algorithm=FedAdam server_learning_rate=0.1 server_momentum=0.5"),
    ("aggregation", "algorithm=FedNova"),
    ("aggregation", f"algorithm=Krum group_size=4 poisoned=1 {COLLUDERS}"),
    ("aggregation", f"algorithm=TrimmedMean {COLLUDERS}"),
    ("aggregation", f"algorithm=Median {COLLUDERS}"),
    ("aggregation", f"selection=PowerOfChoice fraction_fit=0.2 candidates=8 {COLLUDERS}"),
    ("local_training", "optimizer=SGD momentum=0.5 epochs=1 batch_size=8 learning_rate=0.1 learning_rate_decay=0.1"),
    ("local_training", "optimizer=Adam weight_decay=0.1 balance_classes=true time_budget_seconds=10"),
    ("security.secure_aggregation", "enabled=true server=malicious colluders=1 dropouts=1"),
    ("security.secure_aggregation", "server=curious bound=4 min_examples=1 max_examples=100"),
    (PRIVACY, "enabled=true unit=client noise_multiplier=1 l2_norm_clip=1"),
    (PRIVACY, "enabled=true unit=record target_epsilon=3 target_delta=1e-5 sampling_rate=0.2 spare_rounds=1"),
    ("compression", "bits=8 keep=0.5 error_feedback=true"),
    ("compression", "bits=16 prune=0.5"),
    ("compression", "federated_dropout=0.25"),
    ("compression", "threshold=0.1 /security.secure_aggregation.enabled=false"),
    ("simulation", "sites=5 alpha=0.5 dropout_rate=0.1 seed=1"),
]

BUDGET = "/policy.privacy.unit=record /policy.privacy.epsilon=3 /policy.privacy.max_records=500"
SITE_SETTINGS = [
    ("task", f"arguments.site=0 /roster=roster.yaml /state=state.db /output=output /ca=ca.pem {BUDGET}"),
    ("limits", f"give_up_seconds=1 backoff_seconds=1 silence_seconds=40 max_context_bytes=65536 {BUDGET}"),
    ("policy", f"server=malicious colluders=1 honest=2 max_values=100 max_epochs=1 {BUDGET}"),
    ("policy", f"server=curious allow_plaintext=false allow_reweighting=false allow_compression=true {BUDGET}"),
    ("policy.privacy", "unit=client epsilon=3 delta=1e-5 min_noise_multiplier=1 step_seconds=60"),
]


def expand_rows(table):
    return [(owner, name) for owner, names in table.items() for name in names.split()]


def expand_overrides(section, settings):
    return [setting[1:] if setting.startswith("/") else f"{section}.{setting}" for setting in settings.split()]


def run_command(*arguments):
    [script] = entry_points(group="console_scripts", name="secagg")
    try:
        return script.load()(list(arguments))
    except SystemExit as error:
        return error.code


@pytest.fixture(scope="module")
def instances():
    import torch

    task = pkgutil.resolve_name("secagg.fl:Task")(
        torch.nn.Linear(4, 2), torch.utils.data.TensorDataset(torch.rand(40, 4), torch.arange(40) % 2)
    )
    identities = [secagg.Identity.generate(name) for name in "abc"]
    roster = secagg.Roster.of(identities)
    values = np.ones(64)
    layout = secagg.Layout.of(values)
    update = secagg.Update(values)
    policy = secagg.Policy(encodings=(secagg.Quantized,))
    clients = {identity.name: secagg.Client(identity, roster, secagg.MemoryStore(), policy) for identity in identities}
    server = secagg.Server(roster, secagg.Quantized(layout, clip=16.0, bits=8, seed=1), 1)
    store = secagg.MemoryStore()
    ledger = dp.Ledger(store, unit="client", epsilon=3, delta=1e-5)
    with pytest.raises(secagg.RoundAborted) as aborted:
        secagg.Server(roster, secagg.FixedPoint(layout, bound=8), 1).advance()
    return {
        "central_result": dp.central_round(dp.ClientLevel(layout, clip=1, noise_multiplier=9), {"a": update}, ledger),
        "account": dp.Ledger.read(store),
        "accountant": dp.PldAccountant(),
        "aggregate": secagg.run_in_memory(server, clients, dict.fromkeys(clients, update)),
        "audit": pkgutil.resolve_name("secagg.fl.leakage:audit")(task, steps=1),
        "client": clients["a"],
        "gap": pkgutil.resolve_name("secagg.fl.heterogeneity:heterogeneity_gap")(task, [task.train], passes=2),
        "guarantee": ledger.spent,
        "identity": identities[0],
        "ledger": ledger,
        "lie": pkgutil.resolve_name("secagg.testing:LIES")[0],
        "plan": secagg.plan(5),
        "roster": roster,
        "round_aborted": aborted.value,
        "round_result": secagg.simulate_round([values] * 3),
        "scenario": pkgutil.resolve_name("secagg.testing:Scenario")(cohort=tuple("abcde")),
        "server": server,
        "task": task,
        "tensor": layout.tensors[0],
        "update": update,
    }


@pytest.mark.parametrize(("module", "name"), expand_rows(EXPORTS))
def test_module_exports_name(module, name):
    assert hasattr(pkgutil.resolve_name(module), name)


@pytest.mark.parametrize("path", PARAMETERS)
def test_callable_accepts_parameters(path):
    positional, _, keywords = (part.split() for part in PARAMETERS[path].partition("*"))
    signature = inspect.signature(pkgutil.resolve_name(path), annotation_format=Format.FORWARDREF)
    assert list(signature.parameters)[: len(positional)] == positional
    assert set(keywords) <= set(signature.parameters)
    signature.bind_partial(*positional, **dict.fromkeys(keywords))


@pytest.mark.parametrize(("path", "name"), expand_rows(CLASS_ATTRIBUTES))
def test_class_has_attribute(path, name):
    owner = pkgutil.resolve_name(path)
    bases = [base for base in owner.__mro__ if base.__module__.startswith("secagg")]
    assert hasattr(owner, name) or any(
        name in base.__static_attributes__ or name in inspect.get_annotations(base, format=Format.FORWARDREF)
        for base in bases
    )


@pytest.mark.parametrize(("owner", "path"), expand_rows(INSTANCE_ATTRIBUTES))
def test_instance_has_attribute(instances, owner, path):
    *parents, name = path.split(".")
    assert hasattr(reduce(getattr, parents, instances[owner]), name)


@pytest.mark.parametrize(("path", "value"), expand_rows(ENUM_VALUES))
def test_enum_has_value(path, value):
    assert pkgutil.resolve_name(path)(value) == value


@pytest.mark.parametrize("method", ["pld", "rdp", "gaussian"])
def test_epsilon_accepts_method(method):
    assert dp.epsilon(noise_multiplier=2, delta=1e-5, method=method) > 0


@pytest.mark.parametrize(("command", "flag"), expand_rows(FLAGS))
def test_command_has_flag(command, flag, capsys):
    assert run_command(*command.split(), "--help") == 0
    assert flag in re.findall(r"^  (?:-\w, )?(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize(("section", "settings"), COORDINATOR_SETTINGS)
def test_coordinator_accepts_settings(section, settings, tmp_path):
    path = tmp_path / "coordinator.yaml"
    path.write_text("coordinator:\n  roster: roster.yaml\n")
    load_config = pkgutil.resolve_name("secagg.fl:load_config")
    overrides = expand_overrides(section, settings)
    load_config(path, overrides=overrides)
    with pytest.raises(secagg.InputError, match="unknown_key"):
        load_config(path, overrides=[*overrides, f"{section}.unknown_key=1"])


@pytest.mark.parametrize(("section", "settings"), SITE_SETTINGS)
def test_site_accepts_settings(section, settings, tmp_path, capsys):
    """With valid settings, `join` gets as far as the missing identity file, and exits before it connects."""
    path = tmp_path / "site.yaml"
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        path.write_text(
            f"site:\n  identity: absent.key\n  proxy: http://{address}\n  task:\n    function: secagg.fl.tasks:digits\n"
            "  policy:\n    bound: 8\n    weight_range: [1, 100]\n"
        )
        arguments = ["join", f"wss://{address}", "--settings", str(path)]
        arguments += [f"--set={override}" for override in expand_overrides(section, settings)]
        assert run_command(*arguments) == 2
        assert "absent.key" in capsys.readouterr().err
        assert run_command(*arguments, f"--set={section}.unknown_key=1") == 2
        assert "absent.key" not in capsys.readouterr().err


def test_flower_mod_reads_node_config(tmp_path):
    from flwr.app import Context, Message, Metadata, RecordDict
    from flwr.clientapp import ClientApp

    mod_type = pkgutil.resolve_name("secagg.fl.adapters.flower:SecureMod")
    identities = [secagg.Identity.generate(name) for name in "abc"]
    save_identity(tmp_path / "site.key", identities[0])
    save_roster(tmp_path / "roster.yaml", secagg.Roster.of(identities))
    node_config = {
        "secagg-identity": str(tmp_path / "site.key"),
        "secagg-roster": str(tmp_path / "roster.yaml"),
        "secagg-store": str(tmp_path / "site.db"),
        "secagg-epsilon": 8,
        "secagg-delta": 1e-6,
    }
    # Releases after 0.1.0, which have the `clock` parameter, require one more key with a budget.
    if "clock" in inspect.signature(mod_type, annotation_format=Format.FORWARDREF).parameters:
        node_config["secagg-step-seconds"] = 60
    message = Message(content=RecordDict(), metadata=Metadata(1, "1", 0, 1, "", "", 2e9, 60, "train"))
    context = Context(1, 1, node_config, RecordDict(), {})
    app = ClientApp(mods=[mod_type()])
    app.train()(lambda message, context: message)
    app(message, context)
    budget = dp.Ledger.read(dp.SqliteStore(tmp_path / "site.db", read_only=True)).budget
    assert (budget.epsilon, budget.delta) == (8, 1e-6)
