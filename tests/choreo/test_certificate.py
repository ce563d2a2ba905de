import ast
import copy
import json
import random
from pathlib import Path

import attrs
import double_buffered_matmul
import multicast_matmul
import pytest
import variable_length
from support.mutants import mutate, verdict
from support.small_programs import random_program

import kohaku_ir as kir
from kohaku_ir.safety.certificate import CertificateError, program_digest

SAMPLES = Path(__file__).parents[1] / "data" / "formats"
BUILDS = [lambda: double_buffered_matmul.build(3, 40), multicast_matmul.build, variable_length.build]


@pytest.mark.parametrize("build", BUILDS)
def test_a_saved_certificate_passes_for_its_program_alone(build, tmp_path):
    module = build()
    kir.certify(module).save(tmp_path / "proof.json")
    certificate = kir.Certificate.load(tmp_path / "proof.json")
    certificate.recheck(kir.parse(str(module)))
    kir.Rewriter(module).update(next(module.walk("choreo.fifo")), depth=3)
    with pytest.raises(CertificateError, match="another program"):
        certificate.recheck(module)


def test_the_sample_of_version_1_still_passes():
    kir.Certificate.load(SAMPLES / "certificate-1.json").recheck(kir.load(SAMPLES / "certified-1.kir"))


def numbers_in(value, path=()):
    if isinstance(value, int):
        yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from numbers_in(value[key], (*path, key))


@pytest.mark.parametrize("build", BUILDS)
def test_any_number_off_by_one_fails_the_replay(build):
    module, rng = build(), random.Random(0)
    certificate = kir.certify(module)
    content = [certificate.orders, certificate.proofs]
    for *path, last in rng.sample(list(numbers_in(content)), 60):
        holder = damaged = copy.deepcopy(content)
        for key in path:
            holder = holder[key]
        holder[last] += rng.choice((-1, 1))
        with pytest.raises(CertificateError):
            kir.Certificate(certificate.program, *damaged).recheck(module)


def test_a_missing_trip_count_or_a_reversed_order_fails():
    module = variable_length.build()
    certificate = kir.certify(module)
    with pytest.raises(CertificateError, match="lacks a run"):
        attrs.evolve(certificate, proofs=certificate.proofs[:2] + certificate.proofs[3:]).recheck(module)
    with pytest.raises(CertificateError, match="has to wait"):
        attrs.evolve(certificate, orders=[order[::-1] for order in certificate.orders]).recheck(module)


def test_a_forged_certificate_does_not_pass_an_unsafe_program():
    """These mutants run in the original's order, so only the replay's own checks can refuse them."""
    refused = 0
    for seed in range(300):
        rng = random.Random(seed)
        module = random_program(rng, 3)
        mutant, change = mutate(module, rng)
        if not change.startswith(("drop", "double")) and verdict(mutant) is not None:
            forged = attrs.evolve(kir.certify(module), program=program_digest(mutant))
            with pytest.raises(kir.KohakuError):
                forged.recheck(mutant)
            refused += 1
    assert refused > 80


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: "[1]", "not a certificate"),
        (lambda text: text.replace('"version":1', '"version":2'), "version 2"),
        (lambda text: json.dumps(json.loads(text) | {"orders": [[]]}), "checksum"),
    ],
)
def test_a_damaged_file_is_refused(damage, message, tmp_path):
    path = tmp_path / "proof.json"
    path.write_text(damage((SAMPLES / "certificate-1.json").read_text()))
    with pytest.raises(CertificateError, match=message):
        kir.Certificate.load(path)


def test_the_recheck_imports_nothing_of_the_prover():
    for path in Path(kir.safety.certificate.__file__).parent.glob("*.py"):
        imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        assert imports and not [node for node in imports if ".proof" in node.module]
