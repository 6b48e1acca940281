"""The server's side: a Grid that runs each `send_and_receive` as a secure round, and returns the aggregate."""

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from flwr.app import ArrayRecord, Context, Message, MessageType, RecordDict
from flwr.common.constant import MessageTypeLegacy
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp import Grid

from secagg.dp import Guarantee
from secagg.errors import InputError, RoundAborted
from secagg.fl.adapters.flower.channel import GridChannel, NodeDirectory
from secagg.fl.adapters.flower.envelope import get_category
from secagg.fl.adapters.flower.internals import FLOWER, install_strategy_hook, logger
from secagg.fl.adapters.flower.polling import exchange_messages
from secagg.fl.adapters.flower.records import (
    LEGACY_LOSS_KEY,
    LEGACY_MODEL_KEY,
    WEIGHT_KEY,
    create_reply,
    parse_query_metrics,
    read_model,
)
from secagg.fl.adapters.flower.simulation import ThrowawayKeys
from secagg.fl.adapters.flower.strategies import AnyStrategy, StrategyProbe, validate_strategy_type
from secagg.fl.adapters.host.aggregation_spec import MetricBounds
from secagg.fl.adapters.host.aggregator import DEFAULT_BOUND, DEFAULT_WEIGHT_RANGE, SecureAggregator
from secagg.fl.adapters.host.ties import TiedNames
from secagg.fl.keyfiles import load_roster
from secagg.fl.storage.files import FilePath
from secagg.planning.plans import ThreatModel
from secagg.protocol.identity import Roster

if TYPE_CHECKING:
    from flwr.proto.node_pb2 import NodeInfo
    from flwr.supercore.run import Run
    from torch import nn

_LEGACY_LOSS_BOUND = 1e6


class SecureGrid(Grid):
    """A grid to pass to `strategy.start`. The strategy then receives one reply per round: the weighted mean.

    Args:
        grid: The grid that Flower passed to the ServerApp.
        context: The ServerApp's context.
        strategy: The strategy that will use this grid, if any. It must not need individual updates.
        roster: The sites' public keys, or the path of a roster file.
        simulation: Whether to ignore `roster` and generate throwaway keys, which only the nodes of Flower's simulation
            runtime accept.
        train_metrics: The training metrics to average, each with its maximum absolute value, or a list of those.
        evaluate_metrics: The same for evaluation. Without any, evaluation messages go to `grid` unchanged.
        query_metrics: For query messages, the metrics to sum, under the key of their MetricRecord in the reply.
        bound: The maximum absolute change to one model value in a round.
        weight_range: The minimum and maximum example count of a site.
        low_precision: Whether to accept an error of 2⁻²² of `bound` and of each metric's bound in training rounds. With
            a narrow `weight_range`, the first upload then takes 4 bytes a value too. It requires a lower `bound`.
        precision: The accepted error of each model value. By default, uploads after the first take 4 bytes a value,
            with an error of at most 2e-6 that shrinks with the tensor's changes.
        constants: The tensors that the sites' training does not change: names, patterns such as `"backbone.*"`, or a
            torch module with the same frozen parameters. They are neither sent nor noised. Required with `clip`,
            unless the model has one floating-point tensor.
        tied: The groups of names that refer to one tensor, as in `[["embedding.weight", "head.weight"]]`, or a torch
            module with the same ties. Each group is sent and noised once. Required with `clip` if the initial model has
            identical tensors, unless `constants` is a module.
        threat: The colluders and dropouts to tolerate. By default, `ThreatModel()`.
        clip: The clipping norm for client-level DP. Under DP, sites have equal weights and send no metrics.
        noise_multiplier: The ratio of the noise's standard deviation to `clip`. Required with `clip`.

    Attributes:
        model: The model last sent to the sites, which stays available if the run raises.
        included: The names of the sites in the last training round or query.
        error_bound: The maximum error of each value of the last mean model, before the cast to its dtype.

    Raises:
        InputError: `strategy` is unsupported, or an option is invalid or conflicts with another.
    """

    def __init__(
        self,
        grid: Grid,
        context: Context,
        strategy: AnyStrategy | None = None,
        roster: Roster | FilePath | None = None,
        *,
        simulation: bool = False,
        train_metrics: MetricBounds | None = None,
        evaluate_metrics: MetricBounds | None = None,
        query_metrics: Mapping[str, MetricBounds] | None = None,
        bound: float = DEFAULT_BOUND,
        weight_range: tuple[int, int] = DEFAULT_WEIGHT_RANGE,
        low_precision: bool = False,
        precision: float | None = None,
        constants: Collection[str] | nn.Module | None = None,
        tied: TiedNames | nn.Module | None = None,
        threat: ThreatModel | None = None,
        clip: float | None = None,
        noise_multiplier: float | None = None,
    ) -> None:
        if strategy is not None:
            validate_strategy_type(strategy)
        self._query_metrics = parse_query_metrics(query_metrics)
        if clip is not None and self._query_metrics:
            raise InputError("with DP, sites send no metrics: remove query_metrics")
        self._throwaway_keys = ThrowawayKeys(has_dp=clip is not None) if simulation else None
        if self._throwaway_keys:
            roster = self._throwaway_keys.roster
        elif roster is None:
            raise InputError("SecureGrid needs `roster`, or `simulation=True` in Flower's simulation runtime")
        self._grid = grid
        self._context = context
        self._model_key = getattr(strategy, "arrayrecord_key", "arrays")
        weight_key = getattr(strategy, "weighted_by_key", WEIGHT_KEY)
        if isinstance(strategy, LegacyStrategy):
            self._model_key = LEGACY_MODEL_KEY
            if clip is None and isinstance(evaluate_metrics, Mapping | None):  # every evaluation returns a loss
                evaluate_metrics = {LEGACY_LOSS_KEY: _LEGACY_LOSS_BOUND, **(evaluate_metrics or {})}
        self._probe = None if strategy is None else StrategyProbe(strategy, grid, self._model_key, weight_key)
        self._aggregator = SecureAggregator(
            FLOWER,
            roster if isinstance(roster, Roster) else load_roster(roster),
            model_key=self._model_key,
            weight_key=weight_key,
            train_metrics=train_metrics,
            evaluate_metrics=evaluate_metrics,
            bound=bound,
            weight_range=weight_range,
            low_precision=low_precision,
            precision=precision,
            constants=constants,
            tied=tied,
            threat=threat,
            clip=clip,
            noise_multiplier=noise_multiplier,
        )
        if self._probe:
            aggregator = self._aggregator
            self._probe.validate_metric_functions(
                aggregator.train_metrics, aggregator.evaluate_metrics, aggregator.has_equal_weights
            )
        self._nodes = NodeDirectory(grid, context, self._aggregator.driver)
        self.model = ArrayRecord()
        self.included: list[str] = []
        self.error_bound = 0.0

    @property
    def spent(self) -> dict[str, Guarantee]:
        """Each site's ε over all its runs, as its own ledger last reported it."""
        return dict(self._aggregator.driver.spent)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        """Run a secure round for training messages, and for evaluation and query messages whose metrics are listed.

        Args:
            messages: One message for each node. For a secure round, all must have the same type and content.
            timeout: The maximum seconds to wait in each phase of a secure round, or None for the messages' TTL.

        Returns:
            One reply with the aggregate, or none if an evaluation aborted. For other messages, the nodes' replies.

        Raises:
            InputError: The messages differ or hold no valid model, the strategy needs individual updates, the
                constants or ties of a DP round are unknown, or the sites refuse a query without `query_metrics`.
            PlanError: The sites are too few. The message gives settings that work, and the notes each site's failure.
            RoundAborted: Too many sites dropped out of a training round or query. Its notes give each site's failure.
        """
        messages = list(messages)
        categories = set(map(get_category, messages))
        if MessageType.TRAIN in categories:
            return self._run_training_round(messages, timeout)
        if MessageType.EVALUATE in categories and self._aggregator.evaluate_metrics:
            return self._run_evaluation_round(messages, timeout)
        if MessageType.QUERY in categories:
            return self._run_query(messages, timeout)
        if MessageTypeLegacy.GET_PARAMETERS in categories:
            raise InputError("a site does not send its own model: pass `initial_parameters` to the strategy")
        return list(exchange_messages(self._grid, messages, timeout))

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Send messages through the wrapped grid, outside any secure round.

        Args:
            messages: Messages of any category but training.

        Returns:
            The message IDs.

        Raises:
            InputError: One of `messages` is a training message.
        """
        messages = list(messages)
        if MessageType.TRAIN in map(get_category, messages):
            raise InputError("training messages cannot be pushed: call `grid.send_and_receive(messages, timeout=...)`")
        return self._grid.push_messages(messages)

    def pull_messages(
        self, reply_to_message_ids: Iterable[str] | None = None, *, message_ids: Iterable[str] | None = None
    ) -> Iterable[Message]:
        """Fetch replies from the wrapped grid.

        Args:
            reply_to_message_ids: IDs that `push_messages` returned, or None for all messages.
            message_ids: Flower's deprecated name of `reply_to_message_ids`.

        Returns:
            The replies that have arrived.
        """
        return self._grid.pull_messages(reply_to_message_ids, message_ids=message_ids)

    def get_node_ids(self) -> Iterable[int]:
        """List the wrapped grid's node IDs.

        Returns:
            The ID of each connected node.
        """
        return self._grid.get_node_ids()

    def get_nodes(self) -> Iterable[NodeInfo]:
        """List the wrapped grid's nodes.

        Returns:
            Flower's description of each connected node.
        """
        return self._grid.get_nodes()

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        """Create a message with the wrapped grid.

        Args:
            content: The records to send.
            message_type: The category and optional action, such as `train`.
            dst_node_id: The recipient's node ID.
            group_id: The group of the message, usually the round number.
            ttl: The time to live in seconds, or None for Flower's default.

        Returns:
            The new message.
        """
        return self._grid.create_message(content, message_type, dst_node_id, group_id, ttl)

    def set_run(self, run: Run) -> None:
        """Set the wrapped grid's run.

        Args:
            run: The Flower run in which the grid operates.
        """
        self._grid.set_run(run)

    @property
    def run(self) -> Run:
        """The wrapped grid's run."""
        return self._grid.run

    def _run_training_round(self, messages: list[Message], timeout: float | None) -> list[Message]:
        content = messages[0].content
        model = read_model(content, self._model_key)
        self.model = content.array_records[self._model_key]
        if self._probe:
            self._probe.validate(messages, model, self._aggregator.train_metrics, self._aggregator.has_equal_weights)
            self._probe = None
        channel = self._open_channel(messages, timeout)
        result = self._aggregator.average_models(channel, channel.messages_by_site, model)
        self.included = self._aggregator.included
        self.error_bound = self._aggregator.error_bound
        return [create_reply(messages[0], result, self._model_key)]

    def _run_evaluation_round(self, messages: list[Message], timeout: float | None) -> list[Message]:
        self.model = messages[0].content.array_records.get(self._model_key, self.model)
        channel = self._open_channel(messages, timeout)
        try:
            result = self._aggregator.average_metrics(channel, channel.messages_by_site)
        except RoundAborted as error:  # the model is unaffected, so training continues
            logger.error("secagg: evaluation skipped: %s", error)
            return []
        return [create_reply(messages[0], result, self._model_key)]

    def _run_query(self, messages: list[Message], timeout: float | None) -> list[Message]:
        if not self._query_metrics:
            replies = list(exchange_messages(self._grid, messages, timeout))
            if replies and all(reply.has_error() for reply in replies):  # most apps would report an empty result
                raise InputError(f"every site refused the query, the first with {replies[0].error.reason!r:.1000}")
            return replies
        channel = self._open_channel(messages, timeout)
        result = self._aggregator.sum_metrics(channel, channel.messages_by_site, self._query_metrics)
        self.included = self._aggregator.included
        return [create_reply(messages[0], result, self._model_key)]

    def _open_channel(self, messages: list[Message], timeout: float | None) -> GridChannel:
        keys = self._throwaway_keys
        if keys is None:
            return self._nodes.open_channel(messages, timeout, lambda _: {})
        if keys.add_nodes([*self.get_node_ids(), *(message.metadata.dst_node_id for message in messages)]):
            self._aggregator.driver.roster = keys.roster
            self._nodes = NodeDirectory(self._grid, self._context, self._aggregator.driver)
        return self._nodes.open_channel(messages, timeout, keys.create_fields)


install_strategy_hook(SecureGrid)
