"""What a user's pass pins is kept and made to work, or is refused with the field and the limit."""

import numpy as np
import pytest
from support import steering
from support.lowered import error_of, model, residual_block
from support.lowering_judge import check_lowering

import kohaku_ir as kir
from kohaku_ir.layouts import ConvEntry, Entry, Flat


@pytest.mark.parametrize("how", ["candidates", "layouts"])
@pytest.mark.parametrize("seed", [0, 11, 12, 16, 18, 92])
def test_random_candidates_and_layouts_are_right(seed, how):
    assert steering.judge(seed, how) < 0.1


def test_random_tiles_are_right_or_refused_by_name():
    refused = []
    for seed in range(18):
        try:
            assert steering.judge(seed, "tiles") < 0.1
        except kir.VerifyError as error:
            refused.append(error)
    assert 0 < len(refused) < 6
    assert all(map(steering.names_field_and_limit, refused))


def editing(edit, after="form-fusions"):
    def steer(module, ctx):
        for fusion in module.walk("plan.fusion"):
            if fusion.kind == "gemm":
                schedule = fusion.schedule or kir.candidates(fusion, ctx)[0].schedule
                ctx.rewriter.update(fusion, schedule=edit(schedule))

    return kir.default_pipeline().insert_after(after, steer)


def gemm_schedules(module, pipeline):
    planned = pipeline.until("insert-relayouts").run(module)
    return [fusion.schedule for fusion in planned.walk("plan.fusion") if fusion.kind == "gemm"]


def two_layers():
    return model(lambda b, w, x: b.matmul(b.relu(b.matmul(x, w(512, 256))), w(256, 128)), x=(64, 512))


@pytest.mark.parametrize("field", [{"tile_k": 64}, {"tile_m": 28}, {"tile_n": 8}])
def test_an_edited_tile_of_a_convolution_is_kept(field):
    module, inputs = model(residual_block, x=(1, 64, 14, 14))
    pipeline = editing(lambda schedule: schedule.replace(**field))
    ((name, size),) = field.items()
    assert [getattr(schedule, name) for schedule in gemm_schedules(module, pipeline)] == [size, size]
    check_lowering(module, inputs, pipeline)


def halved(name, unit):
    return lambda schedule: schedule.replace(**{name: max(1, getattr(schedule, name) // unit // 2) * unit})


@pytest.mark.parametrize(("name", "unit"), [("tile_k", 32), ("tile_n", 4), ("tile_m", 4)])
def test_a_halved_tile_is_right_before_the_layouts_and_refused_after_them(name, unit):
    module, inputs = two_layers()
    check_lowering(module, inputs, editing(halved(name, unit)))
    with pytest.raises(kir.VerifyError, match=f"{name}=.*set a schedule before assign-layouts"):
        kir.compile(module, pipeline=editing(halved(name, unit), after="assign-layouts"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tile_k": 48}, "tile_k=48 must be a multiple of 32"),
        ({"tile_m": 2048}, "tile_m=2048 .* limit of 1020"),
        ({"tile_m": 1020, "tile_n": 1020}, "tile_m=1020.* limit"),
        ({"mapping": "plans"}, "unknown mapping"),
    ],
)
def test_what_the_machine_cannot_do_is_refused_with_the_limit(fields, message):
    with pytest.raises(kir.VerifyError, match=message):
        kir.compile(two_layers()[0], pipeline=editing(lambda schedule: schedule.replace(**fields)))


def test_candidates_come_cheapest_first_and_differ():
    listed = []

    def look(module, ctx):
        listed.extend(kir.candidates(fusion, ctx) for fusion in module.walk("plan.fusion"))

    kir.Pipeline(["form-fusions", look]).run(two_layers()[0])
    assert [len(candidates) > 4 for candidates in listed] == [True, False, True]
    for candidates in listed:
        assert [each.cycles for each in candidates] == sorted(each.cycles for each in candidates)
        assert len({each.schedule for each in candidates}) == len(candidates)


@pytest.mark.parametrize("before", ["form-fusions", "assign-layouts"])
@pytest.mark.parametrize("layout", [Flat(), Entry(2, 1)])
def test_one_pinned_layout_is_kept_and_the_rest_are_chosen(layout, before):
    def pin(module, ctx):
        (relu,) = module.walk("tensor.relu")
        ctx.rewriter.update(relu, type=relu.type.with_layout(layout))

    module, inputs = two_layers()
    executable = kir.compile(module, pipeline=kir.default_pipeline().insert_before(before, pin))
    stored = [op.type.layout for op in executable.module.walk("choreo.tensor") if op.shape == (64, 256)]
    assert layout in stored
    assert error_of(executable.run(inputs), module, inputs) < 0.03


def test_an_input_is_packed_as_it_is_pinned():
    def pin(module, ctx):
        (x,) = module.walk("tensor.input")
        ctx.rewriter.update(x, type=x.type.with_layout(ConvEntry()))

    module, inputs = model(lambda b, w, x: b.softmax(x, 0), x=(40, 5, 7))
    executable = kir.compile(module, pipeline=[pin, *kir.default_pipeline()])
    assert [op.layout for op in executable.module.walk("choreo.tensor") if op.role == "input"] == [
        ConvEntry()
    ]
    assert error_of(executable.run(inputs), module, inputs) < 0.003


def test_a_stream_takes_another_route_and_gives_the_same_bits():
    def reroute(module, ctx):
        for stream in module.walk("plan.stream"):
            clusters, cores = zip(*stream.route, strict=True)
            ctx.rewriter.update(stream, route=tuple(zip(clusters, cores[::-1], strict=True)))

    module, inputs = model(residual_block, x=(1, 64, 28, 28))
    usual = kir.compile(module).run(inputs)
    rerouted = kir.compile(
        module, pipeline=kir.default_pipeline().insert_after("assign-layouts", reroute)
    ).run(inputs)
    assert np.array_equal(rerouted["y"], usual["y"])
    assert rerouted.report.total_cycles != usual.report.total_cycles
