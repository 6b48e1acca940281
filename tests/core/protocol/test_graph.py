"""The graphs of shares and masks, and the smaller graphs that would reveal more than one sum."""

from itertools import combinations

import numpy as np
import pytest

import secagg
from secagg import Plan, ThreatModel
from secagg.protocol.graph import Graph, get_harary_neighbours
from secagg.protocol.index_set import IndexSet


def is_connected(members, neighbours):
    remaining = set(members)
    frontier = [remaining.pop()]
    while frontier:
        reached = remaining.intersection(neighbours[frontier.pop()])
        remaining -= reached
        frontier += reached
    return not remaining


def are_all_subsets_connected(members, size, neighbours):
    return all(is_connected(subset, neighbours) for subset in combinations(members, size))


def build_harary_graph(vertex_count, connectivity):
    return [get_harary_neighbours(vertex, vertex_count, connectivity) for vertex in range(vertex_count)]


@pytest.mark.parametrize("vertex_count", range(3, 12))
def test_harary_graph_has_exact_connectivity_and_minimum_edge_count(vertex_count):
    vertices = range(vertex_count)
    for connectivity in range(2, vertex_count):
        graph = build_harary_graph(vertex_count, connectivity)
        assert all(vertex in graph[neighbour] for vertex in vertices for neighbour in graph[vertex])
        assert sum(map(len, graph)) // 2 == -(-vertex_count * connectivity // 2)
        assert are_all_subsets_connected(vertices, vertex_count - connectivity + 1, graph)
        if connectivity < vertex_count - 1:
            assert not are_all_subsets_connected(vertices, vertex_count - connectivity, graph)


def test_mask_connectivity_is_at_least_two_because_diameters_alone_are_disconnected():
    assert not is_connected(range(6), build_harary_graph(6, 1))
    graph = Graph(secagg.plan(6, ThreatModel(0, 0)), bytes(32))
    assert is_connected(range(6), [graph.get_neighbours(client_index) for client_index in range(6)])


@pytest.mark.parametrize(("clients", "colluders", "dropouts"), [(4, 1, 1), (5, 1, 1), (7, 0, 3), (9, 2, 2), (10, 1, 2)])
def test_partners_connect_any_honest_members_of_any_sharers(clients, colluders, dropouts):
    plan = secagg.plan(clients, ThreatModel(colluders, dropouts))
    graph = Graph(plan, bytes(32))
    for size in range(plan.survivors, clients + 1):
        for members in combinations(range(clients), size):
            sharers = IndexSet.of(members, clients)
            partners = {member: graph.get_partners(member, sharers, sharers.bitmap) for member in members}
            assert max(map(len, partners.values())) <= plan.pair_masks
            assert are_all_subsets_connected(members, plan.honest, partners)


def test_connectivity_one_lower_isolates_a_client():
    plan = secagg.plan(10)
    assert plan.pair_masks == 4
    assert not are_all_subsets_connected(range(10), plan.honest, build_harary_graph(10, 3))


def test_graph_on_cohort_indices_isolates_a_client_once_sharers_are_fewer():
    plan = secagg.plan(10)
    members = range(1, 10)
    connectivity = len(members) - plan.honest + 1
    assert not are_all_subsets_connected(members, plan.honest, build_harary_graph(10, connectivity))


def test_one_message_neighbours_connect_the_clients_that_do_not_collude():
    for clients, colluders in [(3, 1), (5, 1), (7, 2), (8, 2), (9, 4)]:
        plan = secagg.plan(clients, ThreatModel(colluders, 0))
        neighbours = [Graph(plan, bytes(32)).get_neighbours(client_index) for client_index in range(clients)]
        assert max(map(len, neighbours)) == plan.pair_masks
        assert are_all_subsets_connected(range(clients), clients - colluders, neighbours)


def test_ring_is_symmetric():
    plan = secagg.plan(1000)
    graph = Graph(plan, bytes(32))
    assert len(graph.committee) == plan.committee
    assert len(set(graph.get_neighbours(7)) - {7}) == plan.neighbours
    assert all(7 in graph.get_neighbours(peer) for peer in graph.get_neighbours(7))


def test_ring_admits_one_sparse_window_but_not_two():
    plan = secagg.plan(1000)
    graph = Graph(plan, bytes(32))
    member_count = plan.window_survivors // 2  # in each sparse window: together one too few
    gap = plan.neighbours // 2 - member_count
    first_gap = set(graph.ring.take(range(-10, gap - 10), mode="wrap"))
    second_gap = set(graph.ring[500 : 500 + gap])
    cohort = set(range(1000))
    assert graph.is_admissible(IndexSet.of(cohort - first_gap, 1000))
    assert graph.is_admissible(IndexSet.of(cohort - first_gap - second_gap | {graph.ring[500]}, 1000))
    assert not graph.is_admissible(IndexSet.of(cohort - first_gap - second_gap, 1000))


@pytest.mark.parametrize(("clients", "width", "colluders"), [(8, 2, 1), (9, 3, 2), (10, 2, 0), (10, 4, 3), (11, 2, 1)])
def test_window_rule_matches_its_definition_and_keeps_honest_members_connected(clients, width, colluders):
    # Every dropout is allowed, so that the rule on windows alone decides.
    graph = Graph(Plan("malicious", clients, colluders, clients, 2 * width, 2, 1, 1, colluders + 1), bytes(32))
    neighbours = [graph.get_neighbours(client_index) for client_index in range(clients)]
    windows = [set(np.roll(graph.ring, -start)[:width].tolist()) for start in range(clients)]
    window_pairs = [first | second for first, second in combinations(windows, 2) if not first & second]
    for size in range(1, clients + 1):
        for members in combinations(range(clients), size):
            is_dense = all(len(pair.intersection(members)) > colluders for pair in window_pairs)
            assert graph.is_admissible(IndexSet.of(members, clients)) == is_dense
            if is_dense:
                assert are_all_subsets_connected(members, size - colluders, neighbours)
