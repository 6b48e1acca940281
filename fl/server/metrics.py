"""The coordinator's health check and Prometheus metrics. They need no login, so they name no site."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from secagg.fl.rounds.results import RoundRecord
from secagg.fl.storage.files import format_json_line
from secagg.transport import Connected, Disconnected, Event, PhaseBegan, PhaseEnded, Refused, Rejected

_SECONDS_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


class MetricsCollector:
    """A listener whose `pages` are for the hub. `get_epsilon` is called for each request of `/metrics`."""

    def __init__(self, round_count: int, completed_count: int, get_epsilon: Callable[[], float | None]) -> None:
        self._counts = {"rounds": round_count, "completed": completed_count, "connected": 0}
        self._phase = "waiting"
        registry = CollectorRegistry()
        self.pages = {"/health": self._format_health, "/metrics": lambda: generate_latest(registry).decode()}

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"secagg_{name}", description, labels, registry=registry)

        def register_gauge(name: str, description: str, get_value: Callable[[], float]) -> None:
            Gauge(f"secagg_{name}", description, registry=registry).set_function(get_value)

        register_gauge("rounds_planned", "Rounds in the run", lambda: round_count)
        register_gauge("rounds_completed", "Completed rounds, across restarts", lambda: self._counts["completed"])
        register_gauge("sites_connected", "Sites that are logged in", lambda: self._counts["connected"])
        if get_epsilon() is not None:
            register_gauge("epsilon", "The largest ε of any site in this run", lambda: get_epsilon() or 0)
        self._aborts = create_counter("rounds_aborted", "Attempts that gave no update")
        self._dropouts = create_counter("dropouts", "Sites that did not reply", "phase")
        self._refusals = create_counter("refusals", "Sites that refused a round or were dropped from it", "reason")
        self._rejections = create_counter("connections_rejected", "Connections that were closed before a login")
        self._bytes = create_counter("bytes", "Bytes of requests, replies and models", "direction")
        self._phase_seconds = Histogram(
            "secagg_phase_seconds", "The duration of a phase", ["phase"], registry=registry, buckets=_SECONDS_BUCKETS
        )

    def __call__(self, event: Event | RoundRecord) -> None:
        match event:
            case Connected():
                self._counts["connected"] += 1
            case Disconnected():
                self._counts["connected"] -= 1
            case Rejected():
                self._rejections.inc()
            case Refused():
                self._refusals.labels(event.reason).inc()
            case PhaseBegan():
                self._phase = event.phase
            case PhaseEnded():
                self._phase_seconds.labels(event.phase).observe(event.seconds)
                self._dropouts.labels(event.phase).inc(len(event.missing))
                self._bytes.labels("in").inc(event.bytes_in)
                self._bytes.labels("out").inc(event.bytes_out)
            case RoundRecord():
                if event.aborted is None:
                    self._counts["completed"] += 1
                else:
                    self._aborts.inc()
                self._phase = "waiting"

    def _format_health(self) -> str:
        return format_json_line({"status": "ok", "phase": self._phase, **self._counts}) + "\n"
