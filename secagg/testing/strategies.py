"""Hypothesis strategies. Each generates only feasible rounds, and shrinks towards the simplest one."""

from collections.abc import Sequence

from hypothesis import HealthCheck, Phase, reject, settings
from hypothesis import strategies as st

from secagg.encoding.tensors import INTEGER_DTYPES, Layout, Tensor
from secagg.errors import PlanError
from secagg.planning.plans import CURIOUS, MALICIOUS, MIN_HONEST, ThreatModel, plan
from secagg.protocol.messages import PHASES
from secagg.testing.scenario import Scenario, generate_client_names

# Deterministic, with no deadline and no example database. Stops at the first failure.
SETTINGS = settings(
    deadline=None,
    database=None,
    derandomize=True,
    print_blob=False,
    report_multiple_bugs=False,
    phases=(Phase.generate, Phase.shrink),
    suppress_health_check=list(HealthCheck),
)
_EDGE_CASE_NAMES = ("St. Mary's", "Zürich", "東京", "a/b", "..", "50%", "a?b=c&d#e", '"x"', "SITE0", "0")


def cohorts(min_size: int = MIN_HONEST, max_size: int = 9) -> st.SearchStrategy[tuple[str, ...]]:
    """Generate client names, some of which need escaping in a URL, a header or a path.

    Args:
        min_size: The minimum number of clients.
        max_size: The maximum number of clients.

    Returns:
        A strategy for sorted tuples of distinct names.
    """

    @st.composite
    def draw_cohort(draw: st.DrawFn) -> tuple[str, ...]:
        client_count = draw(st.integers(min_size, max_size))
        edge_case_names = draw(st.lists(st.sampled_from(_EDGE_CASE_NAMES), max_size=2, unique=True))
        return tuple(sorted([*edge_case_names, *generate_client_names(client_count)][:client_count]))

    return draw_cohort()


def threat_models(clients: int) -> st.SearchStrategy[ThreatModel]:
    """Generate threat models with a malicious or a curious server.

    No dropouts result in a one-message round, and few colluders and dropouts in a ring. With a malicious server, a
    ring also needs more than 32 clients.

    Args:
        clients: The number of clients in the cohort.

    Returns:
        A strategy for threat models that have a plan for `clients` clients.
    """

    @st.composite
    def draw_threat_model(draw: st.DrawFn) -> ThreatModel:
        server = draw(st.sampled_from([MALICIOUS, CURIOUS]))
        max_count = draw(st.sampled_from([1, clients]))
        colluder_count = draw(st.integers(0, min(max_count, clients - MIN_HONEST)))
        dropout_count = draw(st.integers(0, min(max_count, clients - MIN_HONEST - colluder_count)))
        threat = ThreatModel(colluder_count, dropout_count, server)
        try:
            plan(clients, threat)
        except PlanError:
            reject()
        return threat

    return draw_threat_model()


def dtypes() -> st.SearchStrategy[str]:
    """Generate tensor dtypes.

    Returns:
        A strategy for the names of the supported floating-point and integer dtypes.
    """
    return st.sampled_from(["float32", "float64", "float16", "bfloat16"]) | st.sampled_from(INTEGER_DTYPES)


def layouts() -> st.SearchStrategy[Layout]:
    """Generate input layouts, including scalars and empty tensors.

    Returns:
        A strategy for layouts of one unnamed array, or of named tensors with mixed dtypes.
    """

    @st.composite
    def draw_layout(draw: st.DrawFn) -> Layout:
        is_named = draw(st.booleans())
        names = [f"layer{index}" for index in range(draw(st.integers(0, 4)))] if is_named else [""]
        shapes = st.lists(st.sampled_from([1, 2, 5, 0]), max_size=3)
        return Layout(is_named, tuple(Tensor(name, draw(dtypes()), tuple(draw(shapes))) for name in names))

    return draw_layout()


def weights(cohort: Sequence[str]) -> st.SearchStrategy[dict[str, int]]:
    """Generate values for `Scenario.weights`.

    Args:
        cohort: The names of the clients.

    Returns:
        A strategy for dictionaries from name to a weight of 2 to 50,000. Omitted clients have weight 1.
    """
    return st.dictionaries(st.sampled_from(cohort), st.integers(2, 50_000))


def dropouts(cohort: Sequence[str], max_size: int) -> st.SearchStrategy[dict[str, str]]:
    """Generate values for `Scenario.dropouts`.

    Args:
        cohort: The names of the clients.
        max_size: The maximum number of clients that drop out.

    Returns:
        A strategy for dictionaries from name to the first phase in which that client does not reply.
    """
    phase_names = [str(phase) for phase in PHASES]
    return st.dictionaries(st.sampled_from(cohort), st.sampled_from(phase_names), max_size=max_size)


def scenarios(
    cohort: st.SearchStrategy[tuple[str, ...]] | None = None,
    layout: st.SearchStrategy[Layout] | None = None,
    excess_dropouts: int = 0,
) -> st.SearchStrategy[Scenario]:
    """Generate complete rounds.

    Args:
        cohort: The strategy for the client names. Defaults to `cohorts()`.
        layout: The strategy for the layout. Defaults to `layouts()`.
        excess_dropouts: The maximum number of dropouts beyond what the threat model allows.

    Returns:
        A strategy for scenarios.
    """

    @st.composite
    def draw_scenario(draw: st.DrawFn) -> Scenario:
        names = draw(cohorts() if cohort is None else cohort)
        threat = draw(threat_models(len(names)))
        return Scenario(
            cohort=names,
            threat=threat,
            layout=draw(layouts() if layout is None else layout),
            bound=draw(st.sampled_from([1.0, 8.0, 0.001, 1000.0])),
            weights=draw(weights(names)),
            dropouts=draw(dropouts(names, (threat.dropouts or 0) + excess_dropouts)),
            bystanders=draw(st.sampled_from([(), ("bystander",)])),
            seed=draw(st.integers(0, 255)),
        )

    return draw_scenario()
