#!/usr/bin/env python3
"""Checks the workspace's shape: no modules import each other, and the library has no launcher.

Two siblings form a circle when each, with its descendants, uses the other, directly or through
more siblings. A name counts where it is defined, however it is re-exported. A module and its own
ancestors may use each other, and test code does not count.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

# A path below a crate's root, such as ("group", "channel").
ItemPath = tuple[str, ...]

CRATE_ROOTS = ["*/src/lib.rs", "src/lib.rs", "src/bin/*/main.rs"]
LAUNCHER = "noderun-launcher"

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]* | /\*.*?\*/ | \bb?r(\#*)".*?"\1 | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])'""",
    re.VERBOSE | re.DOTALL,
)
TEST_ONLY = re.compile(r"#\[cfg\((?:all\()?test\b[^\]]*\]")


@dataclass
class Module:
    file: Path
    # What each `use` brings into scope, as it is written.
    imports: dict[str, ItemPath] = field(default_factory=dict)
    # Every path that the code spells, those of `use` included.
    paths: list[ItemPath] = field(default_factory=list)


def code_of(file: Path) -> str:
    """The file without its comments, literals and test code."""
    code = COMMENT_OR_LITERAL.sub(" ", file.read_text())
    while attribute := TEST_ONLY.search(code):
        code = code[: attribute.start()] + code[end_of_item(code, attribute.end()) :]
    return code


def end_of_item(code: str, start: int) -> int:
    depth = 0
    for index in range(start, len(code)):
        depth += (code[index] in "([{") - (code[index] in ")]}")
        if depth < 0:
            return index
        if depth == 0 and code[index] in ";}":
            return index + 1
    return len(code)


def use_tree(text: str) -> Iterator[tuple[str, ItemPath]]:
    """The names and paths of `a::{self, b::c as d}`."""
    prefixes: list[ItemPath] = [()]
    path: ItemPath = ()
    name = ""
    tokens = iter(re.findall(r"\w+|[{},*]", text + ","))
    for token in tokens:
        if token == "{":
            prefixes.append(path)
            name = ""
        elif token in ",}":
            if name:
                yield name, path
            if token == "}":
                prefixes.pop()
            path, name = prefixes[-1], ""
        elif token == "as":
            name = next(tokens)
        else:
            path += () if token == "self" and path else (token,)
            name = path[-1]


def read_crate(root: Path) -> dict[ItemPath, Module]:
    modules: dict[ItemPath, Module] = {}
    unread: list[tuple[ItemPath, Path]] = [((), root)]
    while unread:
        name, file = unread.pop()
        code, module = code_of(file), Module(file)
        modules[name] = module
        for tree in re.findall(r"\buse\s+([^;]+);", code):
            for alias, path in use_tree(tree):
                module.imports[alias] = path
                module.paths.append(path)
        rest = re.sub(r"\buse\s+[^;]+;|\bpub\(in [^)]*\)", "", code)
        module.paths += [tuple(path.split("::")) for path in re.findall(r"\w+(?:::\w+)+", rest)]
        for child in re.findall(r"\bmod\s+(\w+);", code):
            base = root.parent.joinpath(*name, child)
            flat = base.with_suffix(".rs")
            unread.append(((*name, child), flat if flat.exists() else base / "mod.rs"))
    return modules


def defining_module(modules: dict[ItemPath, Module], here: ItemPath, path: ItemPath) -> ItemPath:
    """Where `path`, as spelled in the module `here`, leads. Other crates' paths stay `here`."""
    followed = set()
    while path:
        segment, path = path[0], path[1:]
        if segment == "crate":
            here = ()
        elif segment == "super":
            here = here[:-1]
        elif (*here, segment) in modules:
            here = (*here, segment)
        elif segment in modules[here].imports and (here, segment) not in followed:
            followed.add((here, segment))
            path = modules[here].imports[segment] + path
        elif segment != "self":
            break
    return here


def circles(root: Path) -> Iterator[str]:
    modules = read_crate(root)
    # For each sibling, the siblings that it uses, and one place where it does.
    uses: dict[ItemPath, dict[ItemPath, str]] = {}
    for name, module in modules.items():
        for path in module.paths:
            target = defining_module(modules, name, path)
            common = range(min(len(name), len(target)))
            fork = next((depth for depth in common if name[depth] != target[depth]), None)
            if fork is not None:
                evidence = f"{module.file} uses {'::'.join(path)}"
                uses.setdefault(name[: fork + 1], {}).setdefault(target[: fork + 1], evidence)
    while True:
        try:
            TopologicalSorter(uses).prepare()
            return
        except CycleError as error:
            circle: list[ItemPath] = error.args[1][::-1]
            steps = [uses[user].pop(used) for user, used in pairwise(circle)]
            yield "\n  ".join([" -> ".join("::".join(name) for name in circle), *steps])


def library_compiles_launcher() -> bool:
    command = "cargo tree --locked --package noderun --no-default-features --edges no-dev"
    tree = subprocess.run(
        command.split(), check=True, stdout=subprocess.PIPE, text=True, timeout=300
    )
    return LAUNCHER in tree.stdout


def main() -> int:
    roots = [root for pattern in CRATE_ROOTS for root in sorted(Path().glob(pattern))]
    problems = [f"import circle: {circle}" for root in roots for circle in circles(root)]
    if library_compiles_launcher():
        problems.append(f"the library depends on {LAUNCHER} without the feature `cli`")
    print(
        "\n".join(problems)
        or f"no import circles in {len(roots)} crates; no launcher in the library"
    )
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
