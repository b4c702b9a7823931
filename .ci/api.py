#!/usr/bin/env python3
"""Lists what breaks programs between two versions of a crate, given their rustdoc JSON.

Usage: api.py RELEASE.json TODAY.json
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Where a thing is defined, and how its name is qualified there, is not part of the API.
INCIDENTAL = {"id", "has_body", "is_const", "provided_trait_methods"}
# The compiler derives these, and no stable program can name them.
UNSTABLE_TRAITS = {"Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"}


@dataclass(frozen=True)
class Promise:
    signature: str
    # The type or trait whose users must all change when it gains this item.
    closed_parent: str | None = None


def canonical(value: Any) -> Any:  # noqa: ANN401
    """A piece of rustdoc's JSON without ids, modules and the names of parameters."""
    if isinstance(value, list):
        return [canonical(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if key not in INCIDENTAL}
    if "path" in kept:
        kept["path"] = kept["path"].rpartition("::")[2]
    if "is_c_variadic" in kept:
        kept["inputs"] = [type_ for _, type_ in kept["inputs"]]
    return {key: canonical(item) for key, item in kept.items()}


def promise(*facts: object, closed_parent: str | None = None) -> Promise:
    return Promise(json.dumps(canonical(list(facts))), closed_parent)


class Crate:
    def __init__(self, file: str) -> None:
        crate = json.loads(Path(file).read_text())
        self.index: dict[str, Any] = crate["index"]
        self.promises = dict(self.walk(self.index[str(crate["root"])], "noderun"))

    def members(
        self, ids: list[int | None], parent: str, is_closed: bool = False
    ) -> Iterator[tuple[str, Promise]]:
        for item in (self.index[str(id_)] for id_ in ids if str(id_) in self.index):
            name = item["name"] or item["inner"]["use"]["name"]
            yield from self.walk(item, f"{parent}::{name}", parent if is_closed else None)

    def walk(
        self, item: dict[str, Any], path: str, closed: str | None = None
    ) -> Iterator[tuple[str, Promise]]:
        [(kind, inner)] = item["inner"].items()
        is_open = "non_exhaustive" in item["attrs"]
        if kind == "use" and str(inner["id"]) in self.index:
            yield from self.walk(self.index[str(inner["id"])], path)
        elif kind in ("use", "extern_crate"):
            yield path, promise("another crate's")
        elif kind == "module":
            yield from self.members(inner["items"], path)
        elif kind in ("struct", "variant"):
            shape = inner["kind"] if isinstance(inner["kind"], dict) else {"unit": []}
            [(style, fields)] = shape.items()
            ids = fields["fields"] if isinstance(fields, dict) else fields
            is_open |= None in ids or (isinstance(fields, dict) and fields["has_stripped_fields"])
            facts = [kind, inner.get("generics"), "open" if is_open else style]
            yield path, promise(*facts, closed_parent=closed)
            yield from self.members(ids, path, not is_open)
        elif kind == "enum":
            yield path, promise(kind, inner["generics"], is_open)
            yield from self.members(inner["variants"], path, not is_open)
        elif kind == "trait":
            yield (
                path,
                promise(kind, inner["generics"], inner["bounds"], inner["is_dyn_compatible"]),
            )
            for id_ in inner["items"]:
                [member] = self.index[str(id_)]["inner"].values()
                has_default = member.get("has_body") or member.get("value")
                yield from self.members([id_], path, not has_default)
        elif kind in ("constant", "assoc_const"):
            yield path, promise(kind, inner["type"], closed_parent=closed)
        else:
            yield path, promise(kind, inner, closed_parent=closed)
        if kind in ("struct", "enum", "trait"):
            for id_ in inner["implementations" if kind == "trait" else "impls"]:
                yield from self.implementation(self.index[str(id_)]["inner"]["impl"], path)

    def implementation(self, impl: dict[str, Any], path: str) -> Iterator[tuple[str, Promise]]:
        if impl["trait"] is None:
            yield from self.members(impl["items"], path)
            return
        name = canonical(impl["trait"])["path"]
        if not (impl["blanket_impl"] or impl["is_negative"] or name in UNSTABLE_TRAITS):
            which = promise(impl["trait"]["args"], impl["for"]).signature
            yield f"impl {name} of {path} {which}", promise(impl["generics"])


def breaks(release: dict[str, Promise], today: dict[str, Promise]) -> Iterator[str]:
    for path, released in release.items():
        if path not in today:
            yield f"removed: {path}"
        elif today[path].signature != released.signature:
            yield f"changed: {path}\n  was {released.signature}\n  is  {today[path].signature}"
        elif today[path].closed_parent and not released.closed_parent:
            yield f"has lost its default: {path}"
    for path, added in today.items():
        if path not in release and added.closed_parent in release:
            yield f"added to what users build, match or implement in full: {path}"


def main() -> int:
    release, today = (Crate(file).promises for file in sys.argv[1:])
    found = list(breaks(release, today))
    print("\n".join(found) or f"all {len(release)} released items are kept, of {len(today)} today")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
