"""Compares the public API in two folders of rustdoc's JSON.

An API is a set of facts that a program can rely on, and a release must keep them all. Re-exports
are followed into the workspace's other crates, which cargo-semver-checks does not do.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PUBLIC_CRATES = ("pgretry", "pgretry-lab")
INTERNAL_FEATURES = {"proxy"}
UNSTABLE_TRAITS = {"Freeze", "StructuralPartialEq", "UnsafeUnpin"}
SIGNATURE_FIELDS = ("generics", "sig", "type", "bounds", "is_dyn_compatible")

Json = Any
Fact = tuple[str, str]
"""What the fact is about, and its detail in a form that is only compared."""


class Crate:
    """One crate's documented items. `workspace` has all the crates, by name."""

    def __init__(self, file: Path, workspace: dict[str, "Crate"]) -> None:
        data = json.loads(file.read_text())
        self.items = {int(key): item for key, item in data["index"].items()}
        self.paths = {int(key): summary for key, summary in data["paths"].items()}
        self.root = self.items[data["root"]]
        self.workspace = workspace
        self.exported: set[int] = set()
        for inner in (item["inner"] for item in self.items.values()):
            if "use" in inner:
                self.exported.add(inner["use"]["id"])
            elif "module" in inner and not inner["module"]["is_stripped"]:
                self.exported.update(inner["module"]["items"])

    def facts(self, item: Json, path: str) -> Iterator[Fact]:
        """The facts about an item that users know as `path`, and about its members."""
        [(kind, inner)] = item["inner"].items()
        if kind == "module":
            yield from self.module_facts(inner, path)
            return
        if kind == "trait":
            yield from self.trait_facts(inner, path)
            inner = inner | {"bounds": []}
        yield path, kind + self.signature(kind, inner)
        if kind == "function":
            header = inner["header"]
            yield f"{path}: async or unsafe", str((header["is_async"], header["is_unsafe"]))
            if header["is_const"]:
                yield f"{path}: const", ""
        if kind in ("struct", "enum", "variant", "trait"):
            yield from self.member_facts(item, kind, path)
            for impl in inner.get("impls", inner.get("implementations", [])):
                yield from self.impl_facts(self.items[impl]["inner"]["impl"], path)

    def module_facts(self, module: Json, path: str) -> Iterator[Fact]:
        for item in (self.items[key] for key in module["items"]):
            if use := item["inner"].get("use"):
                yield from self.use_facts(use, path if use["is_glob"] else f"{path}::{use['name']}")
            else:
                yield from self.facts(item, f"{path}::{item['name']}")

    def use_facts(self, use: Json, path: str) -> Iterator[Fact]:
        if use["id"] in self.items:
            yield from self.facts(self.items[use["id"]], path)
            return
        target = self.paths[use["id"]]
        if (owner := self.workspace.get(target["path"][0])) is None:
            yield path, "::".join(target["path"])
            return
        for key, summary in owner.paths.items():
            is_target = (summary["path"], summary["kind"]) == (target["path"], target["kind"])
            if is_target and key in owner.items:
                yield from owner.facts(owner.items[key], path)

    def member_facts(self, item: Json, kind: str, path: str) -> Iterator[Fact]:
        keys, has_hidden = member_keys(kind, item["inner"][kind])
        members = [self.items[key] for key in keys]
        for member in members:
            yield from self.facts(member, f"{path}::{member['name']}")
        # Here a new member breaks a program too.
        if kind != "trait" and not has_hidden and "non_exhaustive" not in item["attrs"]:
            yield f"{path}: the full list of members", str(sorted(m["name"] for m in members))

    def trait_facts(self, trait: Json, path: str) -> Iterator[Fact]:
        bounds = [json.dumps(self.portable(b)) for b in trait["bounds"] if not self.seals(b)]
        for bound in bounds:
            yield f"{path}: a supertrait", bound
        if len(bounds) == len(trait["bounds"]):
            members = [self.items[key] for key in trait["items"]]
            required = [member["name"] for member in members if is_required(member)]
            yield f"{path}: what an implementation needs", str(sorted(bounds + required))

    def seals(self, bound: Json) -> bool:
        """Whether it is a trait of ours that is not exported, which nobody else can implement."""
        if "trait_bound" not in bound:
            return False
        key = bound["trait_bound"]["trait"]["id"]
        return key not in self.exported and self.foreign_path(key) is None

    def foreign_path(self, key: int) -> str | None:
        """The full name of an item, if it is from outside the workspace."""
        if key not in self.paths or self.paths[key]["path"][0] in self.workspace:
            return None
        return "::".join(self.paths[key]["path"])

    def impl_facts(self, impl: Json, path: str) -> Iterator[Fact]:
        if impl["blanket_impl"] or impl["is_negative"]:
            return
        head = json.dumps(self.portable([impl["trait"], impl["for"], impl["generics"]]))
        members = [self.items[key] for key in impl["items"]]
        if impl["trait"]:
            name = self.portable(impl["trait"])["path"].rpartition("::")[2]
            if name in UNSTABLE_TRAITS:
                return
            # The bounds that rustdoc infers for Send and the like can name private types.
            yield f"{path}: impl {name}", "" if impl["is_synthetic"] else head
            members = [member for member in members if "assoc_type" in member["inner"]]
        for member in members:
            for subject, detail in self.facts(member, f"{path}::{member['name']}"):
                yield subject, head + detail

    def signature(self, kind: str, inner: Json) -> str:
        if kind not in ("struct_field", "macro"):
            inner = {field: inner[field] for field in SIGNATURE_FIELDS if field in inner}
        if kind == "function":
            types = [of_type for _name, of_type in inner["sig"]["inputs"]]
            inner["sig"] = [types, inner["sig"]["output"]]
        return json.dumps(self.portable(inner))

    def portable(self, node: Json) -> Json:
        """`node` with names for its ids. Our own types lose their module, so that they can move."""
        if isinstance(node, list):
            return [self.portable(child) for child in node]
        if not isinstance(node, dict):
            return node
        fields = {name: self.portable(child) for name, child in node.items() if name != "id"}
        if "path" in node and "id" in node:
            own_name = self.paths[node["id"]]["path"][-1] if node["id"] in self.paths else None
            written_name = node["path"].rpartition("::")[2]
            fields["path"] = self.foreign_path(node["id"]) or own_name or written_name
        return fields


def member_keys(kind: str, inner: Json) -> tuple[list[int], bool]:
    """The ids of the visible fields, variants or trait items, and whether there are others."""
    if kind == "trait":
        return inner["items"], False
    if kind == "enum":
        return inner["variants"], inner["has_stripped_variants"]
    if isinstance(inner["kind"], str):
        return [], False
    [(form, fields)] = inner["kind"].items()
    if form == "tuple":
        return [key for key in fields if key is not None], None in fields
    return fields["fields"], fields["has_stripped_fields"]


def is_required(trait_item: Json) -> bool:
    [(kind, inner)] = trait_item["inner"].items()
    return not inner[{"function": "has_body", "assoc_type": "type", "assoc_const": "value"}[kind]]


def read_api(folder: Path) -> set[Fact]:
    workspace: dict[str, Crate] = {}
    for file in folder.glob("pgretry*.json"):
        workspace[file.stem] = Crate(file, workspace)
    packages = json.loads((folder / "metadata.json").read_text())["packages"]
    features = {package["name"]: set(package["features"]) for package in packages}
    facts: set[Fact] = set()
    for name in PUBLIC_CRATES:
        crate = workspace[name.replace("-", "_")]
        facts.update(crate.facts(crate.root, crate.root["name"]))
        facts.update((f"{name}: feature {f}", "") for f in features[name] - INTERNAL_FEATURES)
    return facts


def main(released_folder: str, current_folder: str) -> int:
    released, current = read_api(Path(released_folder)), read_api(Path(current_folder))
    subjects = {subject for subject, _ in current}
    broken = sorted({subject for subject, _ in released - current})
    for subject in broken:
        print("changed:" if subject in subjects else "gone:   ", subject)
    print(f"{len(released & current)} of the release's {len(released)} facts still hold.")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
