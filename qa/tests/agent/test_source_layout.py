"""The rules of docs/architecture.md that the compiler does not enforce."""

import graphlib
import re
from collections import defaultdict

import pytest

from harness import REPO

SOURCE = REPO / "src"
LEAVES = {
    "text": set(),
    "metric": set(),
    "os": {"text"},
    "settings": {"os", "text"},
    "slurm": {"os", "text"},
    "source::nvml": {"os", "text"},
}
# In these, and in every directory below them, no import cycle joins the children.
LAYERED = ["lock", "source/gpu", "report/show"]
PARENT = "mod.rs"
REEXPORT = re.compile(r"\bpub(?:\(\w+\))? use [^;]*;")


def rust_files(root):
    """Each module's code by its path, without comments or unit tests."""
    files, only_for_tests = {}, set()
    for path in sorted(root.rglob("*.rs")):
        parts = path.relative_to(root).with_suffix("").parts
        module = tuple(part for part in parts if part != "mod")
        if module[0] in ("bin", "lib"):
            continue
        text = re.sub(r"//.*", "", path.read_text())
        # A visibility names a module without using it.
        text = re.sub(r"\bpub\(in [\w:]+\)", "pub", text)
        for name in re.findall(r"#\[cfg\(test\)\]\n(?:pub\S* )?mod (\w+);", text):
            only_for_tests.add((*module, name))
        files[module] = re.split(r"#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+ \{", text)[0]
    return {
        module: code
        for module, code in files.items()
        if not any(module[: len(test)] == test for test in only_for_tests)
    }


def without_braces(code):
    """Writes `a::{b, c::{d, e}}` out as `a::b a::c::d a::c::e`."""

    def spread(match):
        return " ".join(f"{match[1]}{path}" for path in re.findall(r"[\w:*]+", match[2]))

    code = re.sub(r" as \w+", "", code)
    while (plainer := re.sub(r"((?:\w+::)+)\{([^{}]*)\}", spread, code)) != code:
        code = plainer
    return code


def paths_in(code, module, files):
    """Each path of this crate that some code of `module` names, from the crate's root."""
    for text in re.findall(r"(?<![\w:])\w+(?:::(?:\w+|\*))+", without_braces(code)):
        parts = [part for part in text.split("::") if part != "self"]
        levels_up = parts.count("super")
        if parts[0] == "crate":
            yield tuple(parts[1:])
        elif levels_up:
            yield (*module[:-levels_up], *parts[levels_up:])
        elif (*module, parts[0]) in files:
            yield (*module, *parts)


def imports(root):
    """What each top-level module uses. Each directory of `source` counts as one."""

    def owner(path):
        is_source = path[0] == "source" and len(path) > 1 and (root / "source" / path[1]).is_dir()
        return "::".join(path[: 1 + is_source])

    files, graph = rust_files(root), defaultdict(set)
    for module, code in files.items():
        graph[owner(module)] |= {owner(path) for path in paths_in(code, module, files)}
    return {module: used - {module} for module, used in graph.items()}


def imports_within(directory, files):
    """For each child of a directory, the others that it uses, each with one example.

    The directory's own mod.rs is a child too. What it only re-exports counts where it is defined.
    """
    depth = len(directory)
    statements = " ".join(re.findall(r"\buse [^;]*;", files[directory]))
    origins = {path[-1]: path for path in paths_in(statements, directory, files)}

    def child(path):
        if path[:depth] != directory:
            return None
        if len(path) > depth and path[: depth + 1] in files:
            return path[depth]
        if len(path) > depth and path[depth] in origins:
            return child(origins[path[depth]])
        return PARENT

    graph = defaultdict(dict)
    for module, code in files.items():
        if (user := child(module)) is None:
            continue
        if module == directory:
            code = re.sub(r"\bmod \w+;", "", REEXPORT.sub("", code))
        used = list(paths_in(code, module, files))
        if module == directory:
            used += [origins[name] for name in re.findall(r"\w+", code) if name in origins]
        for path in used:
            if child(path) not in (None, user):
                graph[user][child(path)] = f"{'::'.join(module)} uses {'::'.join(path)}"
    return graph


def cycles_below(root, top):
    """One cycle of each directory that has any, as lines to print."""
    files, lines = rust_files(root), []
    for path in [root / top, *sorted((root / top).rglob("*/"))]:
        directory = path.relative_to(root).parts
        if directory not in files:
            continue
        graph = imports_within(directory, files)
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            lines.append(f"{'/'.join(directory)}: {' -> '.join(cycle)}")
            lines += [f"    {graph[a][b]}" for a, b in zip(cycle, cycle[1:], strict=False)]
    return lines


def write_files(root, files):
    for name, code in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(code)


def test_no_import_cycle_joins_top_level_modules():
    graph = imports(SOURCE)
    assert "source::perf" in graph["config"]
    graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    "back", ["use crate::{text, a::{X, Y}};", "use super::super::a::X;", "type T = crate::a::X;"]
)
def test_a_cycle_is_found_however_it_is_written(tmp_path, back):
    write_files(tmp_path, {"a.rs": "use crate::b::inner;", "b/inner.rs": back})
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports(tmp_path)).prepare()


@pytest.mark.parametrize("top", LAYERED)
def test_no_import_cycle_joins_the_children(top):
    assert imports_within(tuple(top.split("/")), rust_files(SOURCE)), "no import was recognised"
    if cycles := cycles_below(SOURCE, top):
        pytest.fail("\n".join(cycles), pytrace=False)


LAYERS = {
    "top/mod.rs": "mod a; mod b; pub use a::A; pub struct Own;\n#[cfg(test)]\nmod model;",
    "top/a.rs": "use super::{Own, b::x::X};",
    "top/b/mod.rs": "pub mod x; mod y;",
    "top/b/x.rs": "use super::y::Y;",
    "top/b/y.rs": "pub(in crate::top) struct Y;",
    "top/model.rs": "use super::*;",
}


@pytest.mark.parametrize(
    ("file", "added", "directory", "members"),
    [
        ("top/b/y.rs", "use crate::top::a::A;", "top", {"a", "b"}),
        ("top/b/y.rs", "use super::super::A as Renamed;", "top", {"a", "b"}),
        ("top/b/y.rs", "fn f() { super::x::g() }", "top/b", {"x", "y"}),
        ("top/mod.rs", "fn f() { a::g() }", "top", {"a", PARENT}),
        ("top/mod.rs", "fn f(_: A) {}", "top", {"a", PARENT}),
    ],
)
def test_a_cycle_among_children_is_named(tmp_path, file, added, directory, members):
    write_files(tmp_path, LAYERS)
    assert cycles_below(tmp_path, "top") == []
    write_files(tmp_path, {file: f"{added}\n{LAYERS[file]}"})
    where, _, cycle = cycles_below(tmp_path, "top")[0].partition(": ")
    assert (where, set(cycle.split(" -> "))) == (directory, members)


def test_leaves_import_nothing_above_them():
    graph = imports(SOURCE)
    extra = {leaf: graph.get(leaf, set()) - allowed for leaf, allowed in LEAVES.items()}
    assert not any(extra.values()), extra
