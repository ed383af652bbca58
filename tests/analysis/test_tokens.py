import numpy as np

import ggnb as gg
from ggnb import ops
from ggnb._analysis import tokens
from ggnb._analysis.lines import Lines, passages


def evaluation(ids, start=0):
    """Three heads, and names that give nothing away."""
    table = ops.tensor(np.ones((10, 6)), name="a")
    rows = ops.get_rows(table, ops.tensor(ids, name="b")).named("rows")
    heads = ops.reshape(rows, (2, 3, len(ids))).named("heads")
    turned = ops.rope(heads, ops.tensor(np.arange(len(ids)) + start, name="c"))
    return gg.run(ops.permute(turned, 0, 2, 1, 3).named("by head"))


def test_tokens_and_positions_are_found_by_their_use():
    trace = evaluation([7, 8])
    assert (tokens.token_leaf(trace.graph).name, tokens.token_ids(trace)) == ("b", [7, 8])
    assert tokens.position_leaf(trace.graph).name == "c"


def test_a_name_decides_between_lookups():
    table = ops.tensor(np.ones((4, 2)))
    first, second = (ops.get_rows(table, ops.tensor([1], name=n)) for n in ("types", "inp_tokens"))
    assert tokens.token_leaf(gg.Graph(first + second)).name == "inp_tokens"


def test_a_graph_without_a_lookup_has_no_tokens():
    trace = gg.run(ops.sqr(ops.tensor([1.0], name="inp_tokens")))
    assert (tokens.token_ids(trace), tokens.token_axes(trace.graph)) == (None, {})
    assert passages([Lines().follow(trace)]) == []


def test_three_heads_are_not_taken_for_three_tokens():
    graph = evaluation([1, 2, 3]).graph
    axes = tokens.token_axes(graph)
    assert [axes[graph[name]] for name in ("b", "rows", "heads", "by head")] == [0, 1, 2, 1]


def test_without_a_cache_each_evaluation_is_a_passage():
    lines, batches = Lines(), [([1, 2], 0), ([1, 4], 0)]
    warmup, text = found = passages(lines.follow(evaluation(*batch)) for batch in batches)
    assert (warmup.ids, text.ids) == ([1, 2], [1, 4])
    assert tokens.nearest(found, [1, 2, 3]) is warmup
    assert tokens.nearest(found, [1, 4, 9]) is text


def test_a_prompt_ends_where_single_tokens_begin():
    batches = [([1, 4], 0), ([5, 6], 2), ([7], 4), ([8], 5)]
    steps = [tokens.Step(evaluation(ids, start), start, ids) for ids, start in batches]
    text = tokens.Passage(steps, [1, 4, 5, 6, 7, 8])
    assert (text.prompt_length, text.batch_end(3), text.batch_end(9)) == (4, 4, 6)
