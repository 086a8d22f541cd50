import graphlib
import itertools
import random

import pytest

from tensorgraft.partition.segmenter import Stage, Vertex, _contract, segment


def dag(kinds, edges):
    """Upper-case letters are kinds, and "." is the host."""
    return [
        Vertex([source for source, reader in edges if reader == node], None if kind == "." else kind)
        for node, kind in enumerate(kinds)
    ]


def chain(kinds):
    return dag(kinds, list(itertools.pairwise(range(len(kinds)))))


def random_dag(seed, count=40, reach=None):
    rng = random.Random(seed)
    kinds = rng.choice(["AAAAAA.", "AA.", "AAB.", "AB"])
    reach = reach or rng.choice([3, 8, count])
    return [
        Vertex(
            {rng.randrange(max(0, node - reach), node) for _ in range(rng.randrange(4) if node else 0)},
            rng.choice(kinds).strip(".") or None,
        )
        for node in range(count)
    ]


def has_cycle(graph, owner):
    sorter = graphlib.TopologicalSorter()
    for node, vertex in enumerate(graph):
        sorter.add(owner[node], *(owner[source] for source in vertex.sources if owner[source] != owner[node]))
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return True
    return False


def assert_runnable(graph, stages):
    order = [node for stage in stages for node in stage.nodes]
    assert sorted(order) == list(range(len(graph)))
    position = {node: index for index, node in enumerate(order)}
    assert all(position[source] < position[node] for node in order for source in graph[node].sources)
    for stage in stages:
        kinds = {graph[node].kind for node in stage.nodes}
        assert not stage.compiled or (len(kinds) == 1 and None not in kinds)
    assert all(a.compiled or b.compiled for a, b in itertools.pairwise(stages))


def test_a_segment_does_not_wrap_around_a_host_node():
    stages = segment(dag("AA.A", [(0, 1), (0, 2), (1, 3), (2, 3)]), min_size=1)
    assert stages == [Stage((0,), True), Stage((2,), False), Stage((1, 3), True)]


def test_two_segments_do_not_wait_for_each_other():
    graph = dag("ABAB", [(0, 2), (1, 3), (0, 3), (1, 2)])
    assert_runnable(graph, segment(graph, min_size=1))


def test_small_segments_join_the_host_nodes_around_them():
    assert segment(chain(".AA.AAA"), min_size=3) == [Stage((0, 1, 2, 3), False), Stage((4, 5, 6), True)]


def test_nodes_of_size_zero_do_not_count():
    graph = [Vertex([], None), Vertex([0], "A"), Vertex([1], "A", size=0), Vertex([2], "A")]
    assert segment(graph, min_size=3) == [Stage((0, 1, 2, 3), False)]


def test_a_wholly_supported_graph_is_compiled_however_small():
    assert segment(chain("A"), min_size=3) == [Stage((0,), True)]


def test_a_raised_minimum_holds_even_for_a_whole_model():
    assert segment(chain("AAA"), min_size=4) == [Stage((0, 1, 2), False)]


def test_parallel_branches_share_their_stages():
    stages = segment(dag("A.AA.A", [(0, 1), (1, 2), (3, 4), (4, 5)]), min_size=1)
    assert stages == [Stage((0, 3), True), Stage((1, 4), False), Stage((2, 5), True)]


def test_an_empty_graph_has_no_stages():
    assert segment([], min_size=3) == []


@pytest.mark.parametrize("min_size", [1, 3])
def test_stages_of_random_graphs_can_run_in_order(min_size):
    for seed in range(200):
        graph = random_dag(seed)
        stages = segment(graph, min_size)
        assert_runnable(graph, stages)
        if min_size == 1:
            assert all(graph[node].kind is None for s in stages if not s.compiled for node in s.nodes)


def test_no_two_neighbouring_segments_of_random_graphs_could_be_joined():
    for seed in range(200):
        graph = random_dag(seed)
        owner = {node: index for index, group in enumerate(_contract(graph)) for node in group.nodes}
        assert not has_cycle(graph, owner)
        for node, vertex in enumerate(graph):
            for source in vertex.sources:
                if vertex.kind and graph[source].kind == vertex.kind and owner[source] != owner[node]:
                    joined = {n: owner[node] if old == owner[source] else old for n, old in owner.items()}
                    assert has_cycle(graph, joined), (seed, source, node)


def test_graphs_far_deeper_than_the_recursion_limit():
    graph = random_dag(0, count=10_000, reach=5)
    assert_runnable(graph, segment(graph, min_size=3))
