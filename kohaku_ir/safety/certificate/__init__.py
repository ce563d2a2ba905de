"""A proof that can be saved, and checked again by code that has nothing in common with the prover."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import attrs

from kohaku_ir.ir.verifier import check_form
from kohaku_ir.module import Module
from kohaku_ir.safety.certificate.marks import CertificateError
from kohaku_ir.safety.certificate.recheck import recheck
from kohaku_ir.support.files import read_text, write_files

__all__ = ["Certificate", "CertificateError"]

_FORMAT, _VERSION = "kohaku-ir certificate", 1


def program_digest(module: Module) -> str:
    return _digest(str(module))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


@attrs.frozen(repr=False)
class Certificate:
    """`kir.certify` makes one."""

    program: str
    """A digest of the module's whole text."""
    orders: list[list[Any]]
    """Each lists `[engine, ops]` to run, and `{"since": entry, "times": n}` to run entries again."""
    proofs: list[dict[str, Any]]
    """For each section, sharing of tensors and trip count: its order, and the totals that it reaches."""

    def recheck(self, module: Module) -> None:
        """Raise `CertificateError` unless this proves the module safe. Every round is replayed."""
        check_form(module)
        if self.program != program_digest(module):
            raise CertificateError("the certificate is for another program")
        try:
            recheck(module, self.orders, self.proofs)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise CertificateError(f"the certificate is damaged ({type(error).__name__}: {error})") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        content = {"format": _FORMAT, "version": _VERSION, "checksum": self._checksum(), **self._fields()}
        write_files({Path(path): json.dumps(content, separators=(",", ":")).encode() + b"\n"})

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Certificate":
        try:
            content = json.loads(read_text(Path(path)))
        except (ValueError, RecursionError):
            raise CertificateError(f"{path} is not a certificate, or is cut short") from None
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise CertificateError(f"{path} is not a certificate")
        if content.get("version") != _VERSION:
            raise CertificateError(
                f"{path} has version {content.get('version')}; this release reads {_VERSION}"
            )
        certificate = Certificate(*(content.get(field.name, []) for field in attrs.fields(Certificate)))
        if content.get("checksum") != certificate._checksum():
            raise CertificateError(f"{path} is damaged: its checksum does not match")
        return certificate

    def _fields(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def _checksum(self) -> str:
        return _digest(json.dumps(self._fields(), sort_keys=True))

    def __repr__(self) -> str:
        return f"<Certificate of {len(self.proofs)} runs of program {self.program[:12]}>"
