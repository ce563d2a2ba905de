import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import toy

import kohaku_ir as kir
from kohaku_ir.ir.data import Data
from kohaku_ir.text.tokens import ParseError


def test_printing_a_parsed_text_gives_it_back():
    module = kir.parse(toy.SAMPLE)
    kir.verify(module)
    assert str(module) == toy.SAMPLE
    assert next(module.walk("toy.add")).location == "<text>:4"


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace("  ", "\t").replace(" = ", "\t=\t"),
        lambda text: "// a model\n\n" + text.replace("\n", " // note\n# more\n"),
        lambda text: text.rstrip(),
        lambda text: text.replace("8+4*%i0-1*%i1", "4 * %i0 - %i1 + 8"),
        lambda text: text.replace("%add0", "%my.sum").replace("by=0.5 : float32[4]", "by=0.5"),
    ],
)
def test_text_as_people_edit_it_reads_as_the_clean_text(edit, tmp_path):
    assert str(kir.parse(edit(toy.SAMPLE))) == toy.SAMPLE
    path = tmp_path / "mö del.KIR"
    path.write_bytes(edit(toy.SAMPLE).encode())
    assert str(kir.load(path)) == toy.SAMPLE


@pytest.mark.parametrize(
    ("old", "new", "line", "column", "message"),
    [
        ("kir 1", "kir 3", 1, 5, "upgrade"),
        ("kir 1", "hello", 1, 1, "starts with a line such as 'kir 1'"),
        ("toy.add", "toy.ad", 4, 9, "did you mean 'toy.add'"),
        ("a=%input0", "a=%nothing", 4, 19, "%nothing is not defined"),
        ("a=%input0", "aa=%input0", 4, 17, "did you mean 'a'"),
        ("a=%input0 ", "", 4, 9, "'a' is missing"),
        ("count=3", 'count="3"', 5, 7, "count must be int"),
        ("count=3", "count=3 count=4", 5, 24, "given twice"),
        ("value=%add0", "value=%scale0", 13, 26, "another body"),
        ("%scale0 =", "%add0 =", 9, 3, "already defined"),
        ('key="x"', 'key="x', 2, 25, "not closed"),
        ('key="x"', "key=x", 2, 25, "double quotes"),
        ("inf, ", "", 3, 32, "has 4 values, not 3"),
        ("3e+38", "3e+39", 3, 32, "do not fit"),
        ("int32[2,0]", "int31[2,0]", 12, 54, "did you mean 'int32'"),
        ("int32[2,0]", "int32[9999999999,9999999999]", 12, 54, "tensor_elements"),
        ("\n}\n", "\n", 5, 24, "never closed"),
        ("\n}\n", "\n}\n}\n", 12, 1, "closes no body"),
    ],
)
def test_errors_give_line_column_and_the_line(old, new, line, column, message):
    text = toy.SAMPLE.replace(old, new)
    with pytest.raises(ParseError, match=message) as caught:
        kir.parse(text)
    heading, shown, pointer = str(caught.value).split("\n")
    assert heading.startswith(f"<text>:{line}:{column}: ")
    assert shown == "  " + text.split("\n")[line - 1]
    assert pointer.index("^") == column + 1
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_deep_nesting_is_refused_and_the_limit_can_be_raised(monkeypatch):
    loops = "kir 1\n" + "toy.loop count=1 {\n" * 2000 + "}\n" * 2000
    for text in (loops, "kir 1\ntoy.note value=" + "[" * 100_000):
        with pytest.raises(kir.KohakuError, match=r"kir\.limits\.nesting"):
            kir.parse(text)
    monkeypatch.setattr(kir.limits, "nesting", 2000)
    assert len(list(kir.parse(loops).walk())) == 2000


def test_too_many_ops_are_refused(monkeypatch):
    monkeypatch.setattr(kir.limits, "ops", 5)
    with pytest.raises(kir.KohakuError, match="ops=5"):
        kir.parse(toy.SAMPLE)


def test_equal_bodies_print_alike():
    body = toy.SAMPLE[toy.SAMPLE.index("  %i1") : toy.SAMPLE.index("toy.note")].replace("+4*%i0", "")
    head = toy.SAMPLE[: toy.SAMPLE.index("%i0 =")]
    printed = str(kir.parse(head + 2 * ("toy.loop count=3 {\n" + body)))
    _, first, second = printed.split("toy.loop count=3 {\n")
    assert first == second


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda items: st.lists(items, max_size=4).map(tuple),
    max_leaves=8,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(values, st.text())
def test_any_value_and_origin_survive_printing(value, origin):
    (note,) = kir.parse(str(kir.Module([toy.Note(value, origin=origin)]))).walk()
    assert repr(note.value) == repr(value)
    assert note.origin == origin


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "int64", "uint8", ">f4"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 4), (5, 5)])
def test_constants_survive_bit_for_bit(dtype, shape):
    rng = np.random.default_rng(0)
    for _ in range(20):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        data = Data(np.frombuffer(rng.bytes(size), dtype).reshape(shape))
        (note,) = pickle.loads(pickle.dumps(kir.Module([toy.Note(data)]))).walk()
        assert note.value == data


def test_a_long_chain_needs_no_recursion(tmp_path):
    b = kir.Builder()
    value = b.input("x", (4,))
    for _ in range(20_000):
        value = b.relu(value)
    module = b.finish({"y": value})
    text = str(module)
    module.save(tmp_path / "chain.kir")
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), kir.load(tmp_path / "chain.kir")):
        kir.verify(twin)
        assert str(twin) == text
