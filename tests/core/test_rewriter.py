import random

import networkx as nx
import pytest
from support import relay, toy

import kohaku_ir as kir


def names(module):
    return [op.name.removeprefix("toy.") for op in module.walk()]


def test_nested_new_ops_are_inserted_first_and_inherit_the_origin():
    module = kir.parse(toy.SAMPLE)
    add = next(module.walk(toy.Add))
    new = kir.Rewriter(module).replace(add, toy.Scale(toy.Add(add.b, toy.Scale(add.a))))
    kir.verify(module)
    assert names(module)[:6] == ["input", "constant", "scale", "add", "scale", "loop"]
    assert (new.x.origin, new.x.location) == (add.origin, add.location)
    assert next(module.walk(toy.Touch)).window.source is new


def test_an_op_that_its_replacement_uses_stays():
    module = toy.chain(1)
    old = next(module.walk(toy.Scale))
    new = kir.Rewriter(module).replace(old, toy.Add(old, old))
    kir.verify(module)
    assert old.users == [new]
    assert next(module.walk(toy.Output)).value is new


def test_a_walk_skips_erased_ops_and_using_one_is_an_error():
    module = kir.Module([toy.Note(number) for number in range(6)])
    rewriter, notes, visited = kir.Rewriter(module), list(module.walk()), []
    for note in module.walk():
        visited.append(note.value)
        rewriter.erase(note)
        rewriter.erase(notes[note.value + 1])
    assert visited == [0, 2, 4]
    erased = notes[1]
    for use in (
        lambda: rewriter.erase(erased),
        lambda: rewriter.update(erased, value=1),
        lambda: rewriter.insert(toy.Touch(toy.ToyRef(erased))),
        lambda: rewriter.insert(toy.Note(), after=erased),
        lambda: rewriter.replace(erased, toy.Note()),
    ):
        with pytest.raises(kir.KohakuError, match="was erased"):
            use()
    assert names(module) == []


def test_a_refused_edit_changes_nothing():
    module, other = toy.chain(2), toy.chain(1)
    text, rewriter = str(module), kir.Rewriter(module)
    first, second = module.walk(toy.Scale)
    foreign = next(other.walk())
    for edit, message in [
        (lambda: rewriter.erase(first), "still uses it"),
        (lambda: rewriter.update(second, by=3.0, x=foreign), "not in this module"),
        (lambda: rewriter.update(second, bye=3.0), "did you mean 'by'"),
        (lambda: rewriter.insert(first), "use move"),
        (lambda: rewriter.replace(first, 3), "expected an op"),
        (lambda: rewriter.insert(toy.Note(), into=first), "has no body"),
    ]:
        with pytest.raises(kir.KohakuError, match=message):
            edit()
    assert str(module) == text
    assert first.users == [second]
    with pytest.raises(AttributeError):
        first.by = 3


@pytest.mark.parametrize(
    ("edit", "code"),
    [
        (lambda r, ops: r.move(ops["constant"], after=ops["add"]), "undefined-operand"),
        (lambda r, ops: r.move(ops["add"], before=ops["note"]), "undefined-operand"),
        (lambda r, ops: r.update(ops["output"], value=ops["scale"]), "undefined-operand"),
        (lambda r, ops: r.update(ops["scale"], by="two"), "invalid-field"),
        (lambda r, ops: r.update(ops["touch"], window=toy.ToyRef(ops["add"], 1.5)), "invalid-field"),
        (lambda r, ops: r.update(ops["input"], type=kir.TensorType((5,))), "invalid-op"),
        (lambda r, ops: r.insert(toy.Output("y", ops["add"])), "duplicate-name"),
    ],
)
def test_the_verifier_finds_faults_made_after_it_last_looked(edit, code):
    module = kir.parse(toy.SAMPLE)
    kir.verify(module)
    module = module.copy()
    edit(kir.Rewriter(module), dict(zip(names(module), module.walk(), strict=True)))
    for _ in range(2):
        with pytest.raises(kir.VerifyError) as caught:
            kir.verify(module)
        assert caught.value.diagnostics[0].code == code
    assert str(module).startswith("kir 1")


def test_editing_a_body_rechecks_the_users_of_its_owner():
    module = relay.module()
    kir.verify(module)
    kir.Rewriter(module).update(next(module.walk("choreo.param")), dtype="mxfp7")
    with pytest.raises(kir.VerifyError):
        kir.verify(module)


def test_use_lists_stay_true_under_random_edits():
    rng = random.Random(0)
    module = toy.chain(5)
    rewriter = kir.Rewriter(module)
    for _ in range(300):
        values = [op for op in module.walk() if not isinstance(op, toy.Output)]
        at = rng.randrange(1, len(values))
        op, earlier = values[at], rng.choice(values[:at])
        match rng.randrange(3):
            case 0:
                rewriter.replace(op, toy.Add(toy.Scale(earlier), op))
            case 1 if len(values) > 3:
                rewriter.replace(op, earlier)
            case _:
                rewriter.replace_operand(op, op.operands[0], earlier)
        kir.verify(module)
    ops = list(module.walk())
    for op in ops:
        assert set(op.users) == {user for user in ops if op in user.operands}


def test_the_graph_is_read_only_and_follows_edits():
    module = kir.parse(toy.SAMPLE)
    graph = module.graph
    assert list(graph) == list(module.walk())
    assert nx.is_directed_acyclic_graph(graph)
    with pytest.raises(nx.NetworkXError):
        graph.add_node(1)
    note = kir.Rewriter(module).insert(toy.Note())
    assert note in module.graph
    assert note not in graph


def test_a_choreography_has_order_capacity_and_semaphore_edges():
    graph = relay.module((4,)).graph
    edges = {(a.name[7:], b.name[7:], kind) for a, b, kind in graph.edges(data="kind")}
    assert {
        ("reserve", "read_tiles", "order"),
        ("push", "wait", "data"),
        ("mcast_send", "push", "data"),
        ("pop", "reserve", "capacity"),
        ("sem_inc", "sem_wait", "semaphore"),
        ("mcast_set_valid", "sem_wait", "semaphore"),
    } <= edges
    order = [(a, b) for a, b, kind in graph.edges(data="kind") if kind == "order"]
    engines = [op for op in graph if op.name == "choreo.engine"]
    assert len(list(nx.weakly_connected_components(nx.DiGraph(order)))) == len(engines)
    assert sum(kind == "semaphore" for *_, kind in graph.edges(data="kind")) == 2


def test_numbers_that_no_array_could_hold_are_refused():
    huge = kir.TensorType((4, 32), layout=kir.layouts.Entry(1 << 40, 1))
    for op, message in (toy.Input("x", type=huge), "padded layout"), (toy.Loop(1 << 63), "64 bits"):
        with pytest.raises(kir.VerifyError, match=message):
            kir.verify(kir.Module([op]))
