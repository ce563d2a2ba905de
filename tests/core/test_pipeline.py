import attrs
import pytest
from support import toy

import kohaku_ir as kir


def factors(module):
    return [op.by for op in module.walk(toy.Scale)]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "toy-merge-one",
        'toy-multiply{by=-0.5, note="a, b}", sizes=[1, 2]}, toy-merge-one',
        "fixpoint{limit=3}(toy-merge-one, fixpoint(toy-multiply{by=1})), toy-multiply",
    ],
)
def test_a_pipeline_prints_as_the_string_it_came_from(text):
    pipeline = kir.Pipeline(text)
    assert str(pipeline) == text
    assert kir.Pipeline(str(pipeline)) == pipeline


def test_steps_may_be_names_functions_classes_objects_or_pipelines():
    pipeline = kir.Pipeline(
        ["toy-multiply{note=bare by=3}", toy.merge_one, toy.Multiply, kir.Pipeline(toy.Multiply(5))]
    )
    assert pipeline.names == ["toy-multiply", "toy-merge-one", "toy-multiply", "toy-multiply"]
    assert factors(pipeline.run(toy.chain(2))) == [360]
    assert (
        pipeline.without("toy-multiply").insert_before("toy-merge-one", toy.Multiply).names
        == pipeline.names[:2]
    )
    assert pipeline.until("toy-merge-one").names == pipeline.names[:2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("toy-multiple", "did you mean 'toy-multiply'"),
        ("toy-multiply{bye=2}", "did you mean 'by'"),
        ("toy-multiply{by=two}", "by must be float"),
        ("toy-multiply{by=2", "the line ends"),
        ("toy-multiply toy-multiply", "expected ','"),
        ("fixpoint(toy-multiply", "expected"),
        ("fixpoint(" * 5000, "nesting"),
    ],
)
def test_a_bad_pipeline_is_refused(text, message):
    with pytest.raises(kir.KohakuError, match=message):
        kir.Pipeline(text)


def test_a_fixed_point_runs_until_nothing_changes():
    assert factors(kir.Pipeline("fixpoint(toy-merge-one, toy-multiply{by=1})").run(toy.chain(5))) == [32]
    with pytest.raises(kir.PassError, match="no fixed point in 3 rounds"):
        kir.Pipeline("fixpoint{limit=3}(toy-multiply)").run(toy.chain(1))


def test_one_pipeline_serves_many_modules_and_no_analysis_is_stale():
    computed = []

    def length(module):
        computed.append(module)
        return len(factors(module))

    def record(module, ctx):
        assert ctx.analysis(length) == ctx.analysis(length) == len(factors(module))
        ctx.rewriter.insert(toy.Note(ctx.analysis(length)))

    steps = [record, toy.merge_one, record]
    shared = kir.Pipeline(steps)
    shared.run(toy.chain(2))
    assert len(computed) == 2
    assert str(shared.run(toy.chain(9))) == str(kir.Pipeline(steps).run(toy.chain(9)))


@pytest.mark.parametrize("fault", [ZeroDivisionError, KeyboardInterrupt])
def test_a_pass_that_raises_leaves_the_module_unchanged(fault):
    def broken(module, ctx):
        toy.merge_one(module, ctx)
        raise fault("oops")

    module = toy.chain(3)
    with pytest.raises(fault if fault is KeyboardInterrupt else kir.PassError) as caught:
        kir.Pipeline(broken).run(module)
    assert str(module) == str(toy.chain(3))
    if fault is ZeroDivisionError:
        assert str(caught.value).startswith(f"pass 'broken' failed: ZeroDivisionError: oops (at {__file__}:")
        assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_the_pass_that_breaks_the_module_is_named():
    def reverse(module, ctx):
        first, second = module.walk(toy.Scale)
        ctx.rewriter.move(second, before=first)

    with pytest.raises(kir.VerifyError, match="before pass 'reverse' and not after"):
        kir.Pipeline([toy.Multiply, kir.FixedPoint([reverse])]).run(toy.chain(2))


def test_a_returned_module_is_not_silently_dropped():
    with pytest.raises(kir.PassError, match=r"edits through ctx\.rewriter"):
        kir.Pipeline(lambda module, ctx: module.copy()).run(toy.chain(1))


def test_an_unmet_need_names_the_pass_that_meets_it():
    class Last(kir.Pass):
        needs = (
            kir.Need(
                "merged scalings",
                lambda op: not isinstance(getattr(op, "x", None), toy.Scale),
                "toy-merge-one",
            ),
        )

        def run(self, module, ctx):
            ctx.rewriter.insert(toy.Note())

    with pytest.raises(kir.PassError, match="run 'toy-merge-one' before it"):
        kir.Pipeline(Last).run(toy.chain(2))
    assert list(kir.Pipeline([toy.merge_one, Last]).run(toy.chain(2)).walk(toy.Note))


def test_a_name_is_registered_once():
    with pytest.raises(kir.KohakuError, match=r"already defined by support\.toy"):
        kir.register_pass("toy-multiply")(lambda module, ctx: None)
    with pytest.raises(kir.KohakuError, match="words and hyphens"):
        kir.register_pass("two words")


def test_passes_see_a_registered_machine():
    machine = kir.register_machine(attrs.evolve(kir.machine.resolve_machine("2+2"), name="toy-machine"))
    seen = []
    kir.Pipeline(lambda module, ctx: seen.append(ctx.machine)).run(toy.chain(1), "toy-machine")
    assert seen == [machine]
    with pytest.raises(kir.KohakuError, match="already named"):
        kir.register_machine(attrs.evolve(machine, dram_latency=9))


@pytest.mark.parametrize(
    "line",
    [
        "json.loads('{')",
        "np.linalg.inv(np.zeros((2, 2)))",
        "np.random.default_rng(-1)",
        "ctx.rewriter.erase(None)",
        "module.walk('no.such_op')",
        "kir.TensorType()",
    ],
)
@pytest.mark.parametrize("path", ["/home/me/mine.py", "/venv/lib/site-packages/mine/passes.py"])
def test_an_error_in_a_library_cites_the_line_of_the_pass(line, path):
    source = f"import json, numpy as np, kohaku_ir as kir\ndef helper(module, ctx):\n    {line}\n"
    names = {"__name__": "mine.passes"}
    exec(compile(source + "def broken(module, ctx):\n    helper(module, ctx)", path, "exec"), names)
    with pytest.raises(kir.PassError) as caught:
        kir.Pipeline(names["broken"]).run(toy.chain(1))
    assert str(caught.value).endswith(f"(at {path}:3)")
