"""The bulk of a page: texts and pictures, each compressed, so that only those that are shown are unpacked."""

import base64
import json
import zlib
from collections.abc import Callable
from typing import Any

from kohaku_ir.draw import rendering
from kohaku_ir.draw.sheet import Sheet


class Contents:
    """Hands out the number by which the page finds each item."""

    def __init__(self) -> None:
        self._items: list[str] = []
        self._pictures: dict[tuple[str, str], tuple[int, Sheet]] = {}

    def add(self, value: Any) -> int:
        self._items.append(_packed(value))
        return len(self._items) - 1

    def picture(self, sheet: Sheet) -> int:
        key = sheet.finish().source, repr(sheet.links)
        if key not in self._pictures:
            self._pictures[key] = self.add(None), sheet
        return self._pictures[key][0]

    def finish(self, progress: Callable[[int, int], None] | None) -> list[str]:
        """Graphviz runs here."""
        svgs = rendering.render_svgs([source for source, _ in self._pictures])
        for done, ((number, sheet), svg) in enumerate(zip(self._pictures.values(), svgs, strict=True), 1):
            drawn = {"svg": svg, "links": sheet.links} if isinstance(svg, str) else {"error": str(svg)}
            self._items[number] = _packed(drawn)
            if progress is not None:
                progress(done, len(self._pictures))
        return self._items


def _packed(value: Any) -> str:
    return base64.b64encode(zlib.compress(json.dumps(value, separators=(",", ":")).encode())).decode()
