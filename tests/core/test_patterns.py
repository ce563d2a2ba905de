import pytest
from support import toy

import kohaku_ir as kir
from kohaku_ir import match, rule


@rule(match(toy.Scale, match(toy.Scale, "x", bind="inner", only_use=True)))
def merge(op, inner, x):
    return toy.Scale(x, op.by * inner.by)


@rule(match("toy.add", "x", match(toy.Scale, "x", bind="scaled", by=lambda by: by > 0), commutes=True))
def factor(x, scaled):
    return toy.Scale(x, scaled.by + 1) if scaled.by < 100 else kir.Decline("the factor is too large")


class Tidy(kir.RewritePass):
    rules = (merge, factor)


def build(body):
    x, other = toy.Input("x", type=toy.VECTOR), toy.Input("other", type=toy.VECTOR)
    return kir.Module([x, other, toy.Output("y", body(x, other))])


def test_rules_feed_each_other_and_leave_no_dead_ops():
    module = build(lambda x, _: toy.Scale(toy.Add(toy.Scale(toy.Scale(x, 2.0), 3.0), x), 10.0))
    assert str(kir.Pipeline(Tidy).run(module)) == str(build(lambda x, _: toy.Scale(x, 70.0)))


def test_a_long_chain_is_rewritten_without_recursion():
    module = kir.Pipeline([toy.Multiply(0.5), Tidy]).run(toy.chain(5000))
    assert [op.by for op in module.walk(toy.Scale)] == [1]


def test_a_rule_fires_once_another_has_taken_a_user_away():
    @rule(match(toy.Add, "a", "b"))
    def first(a):
        return a

    class Both(kir.RewritePass):
        rules = (merge, first)

    module = build(lambda x, _: toy.Add(toy.Scale(shared := toy.Scale(x, 2.0), 3.0), shared))
    assert [op.by for op in kir.Pipeline(Both).run(module).walk(toy.Scale)] == [6]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda x, y: toy.Add(x, toy.Scale(x)), "it fires"),
        (lambda x, y: toy.Add(x, y), "operand 1 is toy.input, not toy.scale"),
        (lambda x, y: toy.Add(toy.Scale(y), x), "operand 0 of operand 0 is not the op already named 'x'"),
        (lambda x, y: toy.Add(x, toy.Scale(x, -1.0)), "operand 1 has by=-1.0, which fails the test"),
        (lambda x, y: toy.Add(toy.Scale(x, -1.0), x), "operand 0 has by=-1.0, which fails the test"),
        (lambda x, y: toy.Add(x, toy.Scale(x, 100.0)), "the factor is too large"),
    ],
)
def test_a_rule_says_why_it_does_not_fire(body, reason):
    module = build(body)
    assert factor.explain(module) == [(next(module.walk(toy.Add)), reason)]


def test_the_explain_option_reports_firings_and_reasons(capsys):
    module = build(lambda x, _: toy.Add(toy.Scale(shared := toy.Scale(x), origin="outer"), shared))
    kir.Pipeline(Tidy(explain=True)).run(module)
    report = capsys.readouterr().err
    assert "rule factor fired 1 time(s)" in report
    assert "operand 0 is toy.input, not toy.scale" in report


def test_endless_rules_are_named():
    @rule(match(toy.Add, "a", "b"))
    def swap(a, b):
        return toy.Add(b, a)

    class Endless(kir.RewritePass):
        rules = (swap,)

    with pytest.raises(kir.PassError, match=r"never stop firing: swap \(\d+ times\)"):
        kir.Pipeline(Endless).run(build(toy.Add))


def test_mistakes_in_a_rule_show_when_it_is_defined():
    with pytest.raises(kir.KohakuError, match="did you mean 'value'"):
        rule(match(toy.Scale, "value"))(lambda valve: valve)
    with pytest.raises(kir.KohakuError, match="did you mean 'by'"):
        match(toy.Scale, bye=1)
