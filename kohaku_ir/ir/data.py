"""The contents of constants."""

import functools
import hashlib
import weakref

import numpy as np

from kohaku_ir.support.errors import KohakuError

_BY_DIGEST: "weakref.WeakValueDictionary[str, Data]" = weakref.WeakValueDictionary()


class Data:
    """An immutable array that compares by content. Text names a large one by its digest."""

    def __init__(self, array: np.ndarray) -> None:
        array = np.asarray(array)
        self.array = np.array(array, array.dtype.newbyteorder("="), order="C")
        self.array.flags.writeable = False

    @functools.cached_property
    def digest(self) -> str:
        content = hashlib.sha256(f"{self.array.dtype.str}{self.array.shape}".encode())
        content.update(self.array.reshape(-1).view(np.uint8).data)
        digest = content.hexdigest()[:24]
        # Equal copies share a digest; each keeps the registered one alive.
        known = _BY_DIGEST.setdefault(digest, self)
        if known is not self:
            self._twin, self.array = known, known.array
        return digest

    @staticmethod
    def find(digest: str) -> "Data":
        """The constant that this process printed under `digest`, so that `parse(str(module))` is whole."""
        data = _BY_DIGEST.get(digest)
        if data is None:
            raise KohakuError(
                f"the constant {digest} is not in the text; save the module with module.save(path) "
                "and read it with kir.load, which finds the .npz beside it"
            )
        return data

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Data) and self.digest == other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Data({self.array.dtype}{list(self.array.shape)})"
