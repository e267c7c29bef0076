"""The rules that tell classes and parts from the folders that images lie in."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from pycnn.data.names import listed, part_of, without_part, words
from pycnn.data.tree import File, Folder

Examples = dict[File, str | None]  # each image, with its class if it has one
Entry = TypeVar("Entry", File, Folder)

# Folders that only keep images, and folders that a repository has beside its data.
_STORAGE = re.compile(
    r"((data ?sets?|data|images?|imgs?|parts?|batch|shard|chunk|fold) ?)+\b[a-z]?"
)
_ASIDE = re.compile(
    r"(examples?|samples?|demos?|docs?|assets|figures?|plots|previews?|results?|readme|"
    r"outputs?)( (images?|imgs?))?"
)
_NOT_PICTURES = re.compile("masks?|labels?|annotations?")


def is_storage(name: str) -> bool:
    return bool(_STORAGE.fullmatch(" ".join(words(name))))


def is_aside(name: str) -> bool:
    """Sample001 and Sample002 are classes."""
    return bool(_ASIDE.fullmatch(" ".join(words(name)))) and not name[-1].isdigit()


def examples_by_part(root: Folder) -> dict[str, Examples]:
    root = _unwrapped(root)
    inside = root.image_folders
    if _are_parts(root):
        return {p: _examples(_unwrapped(f)) for p, f in choose_parts(root, inside).items()}
    if inside and all(_has_only_parts(folder) for folder in inside):
        return _by_class_and_part(inside)
    nested = [folder for folder in inside if _is_nested(folder)]
    others = [folder for folder in inside if folder not in nested]
    candidates = [folder for folder in nested if not is_aside(folder.name)] or nested
    beside_no_class = all(_is_no_class(each.name) for each in others)
    if len(candidates) == 1 and (beside_no_class or is_storage(candidates[0].name)):
        return examples_by_part(candidates[0])
    if nested:
        own = _names(_unwrapped(nested[0]).image_folders)
        alone = f"as {nested[0].name} alone, with the classes {own}"
        raise _two_ways(root, f"with the classes {_names(inside)}", alone)
    if len(inside) > 1 and all(is_storage(each.name) for each in inside):
        raise ValueError(
            f"{root} has no labels: {_names(inside)} are named as places to keep images, not as "
            "classes. Rename them, or add a table of file names and labels."
        )
    odd = [each for each in inside if _is_no_class(each.name) or _is_held_out(each.name)]
    if odd and len(inside) > 1 and not any(each.name.lower() == "invalid" for each in inside):
        raise _two_ways(root, f"with {odd[0].name} as a class", "without that folder")
    return {"train": _examples(root)}


def choose_parts(
    origin: object, entries: Sequence[Entry], names: Sequence[str] = ()
) -> dict[str, Entry]:
    """The file or folder of each part. Of test and test_extra, train goes with the first."""
    named: dict[str, list[tuple[Entry, str]]] = defaultdict(list)
    for entry, name in zip(entries, names or [entry.name for entry in entries], strict=True):
        named[part_of(name) or ""].append((entry, name))
    named.pop("", None)
    like = without_part(named["train"][0][1]) if len(named.get("train", ())) == 1 else None
    chosen = {}
    for part, found in named.items():
        alike = [each for each in found if without_part(each[1]) == like]
        if len(found) > 1 and len(alike) != 1:
            raise ValueError(
                f"{origin}: {listed(name for _, name in found)} could each be the {part} part. "
                "Give the path of one, or name one 'train' and one 'test'."
            )
        chosen[part] = (alike or found)[0][0]
    if not chosen:
        raise ValueError(
            f"{origin} holds {_names(entries)}. Give the path of one, or name one 'train' and one "
            "'test'."
        )
    return chosen


def empty_classes(folder: Folder, examples: Examples) -> list[str]:
    """The folders without images that lie among those of the classes."""
    classes = set(examples.values())
    while folder.image_folders:
        if classes == {each.name for each in folder.image_folders}:
            inside = (each for each in folder.entries if isinstance(each, Folder))
            return [each.name for each in inside if not each.images]
        folder = max(folder.image_folders, key=lambda each: sum(i in examples for i in each.images))
    return []


def _unwrapped(folder: Folder) -> Folder:
    """Unpacking an archive often leaves the data in a folder of its own within the folder."""
    while len(inside := folder.image_folders) == 1 and _is_wrapper(folder):
        # A word in a name such as deep_learning makes no part of a folder that has its own.
        if not _is_wrapper(inside[0]) or (part_of(inside[0].name) and not _divides(inside[0])):
            break
        folder = inside[0]
    inside = folder.image_folders
    twice = len(inside) == 1 and not folder.own_images and inside[0].name == folder.name
    return _unwrapped(inside[0]) if twice else folder


def _divides(folder: Folder) -> bool:
    inside = folder.image_folders
    return any(part_of(each.name) == "train" and _is_nested(each) for each in inside)


def _is_wrapper(folder: Folder) -> bool:
    """Whether most of its images lie deeper."""
    return 2 * len(folder.own_images) < len(folder.images)


def _is_nested(folder: Folder) -> bool:
    """Whether it could hold classes of its own. CLASS/images/*.jpg could not."""
    inside = folder.image_folders
    return _is_wrapper(folder) and (len(inside) > 1 or _is_nested(inside[0]))


def _is_no_class(name: str) -> bool:
    return is_aside(name) or is_storage(name)


def _is_held_out(name: str) -> bool:
    return part_of(name) not in (None, "train") and all(map(is_storage, without_part(name)))


def _are_parts(root: Folder) -> bool:
    """Next to "bus", a "train" full of images is a class."""
    inside = root.image_folders
    named = [folder for folder in inside if part_of(folder.name)]
    others = [each for each in inside if each not in named and not is_aside(each.name)]
    parts = {part_of(folder.name) for folder in named}
    nested = any(_is_wrapper(folder) for folder in named)
    if "train" in parts and len(parts) > 1 and (nested or len(others) < 2):
        alike = len({tuple(without_part(folder.name)) for folder in named}) == 1
        return nested or alike or not others
    return bool(named) and not others


def _has_only_parts(folder: Folder) -> bool:
    parts = [part_of(each.name) for each in folder.image_folders if not _is_nested(each)]
    return not folder.own_images and len(parts) == len(folder.image_folders) and all(parts)


def _by_class_and_part(classes: Sequence[Folder]) -> dict[str, Examples]:
    parts: dict[str, Examples] = defaultdict(dict)
    for folder in classes:
        for part, inner in choose_parts(folder, folder.image_folders).items():
            parts[part] |= dict.fromkeys(inner.images, folder.name)
    return dict(parts)


def _examples(folder: Folder) -> Examples:
    """Each subfolder is a class, with all the images below it."""
    inside = folder.image_folders
    if len(inside) == 1 and _is_nested(inside[0]):  # train/train_set/CLASS
        return _examples(inside[0])
    if not inside or all(is_storage(each.name) for each in inside):
        return dict.fromkeys(folder.images)
    if not _is_wrapper(folder):
        if all(_is_no_class(each.name) for each in inside):
            return dict.fromkeys(folder.own_images)
        loose = f"as {len(folder.own_images)} images without labels"
        raise _two_ways(folder, f"with the classes {_names(inside)}", loose, "Move one away.")
    own = [each.name.lower() for each in inside]
    if any(map(is_storage, own)) and any(map(_NOT_PICTURES.fullmatch, own)):
        raise ValueError(f"{folder} holds {_names(inside)}, which are not classes.")
    inner = [{each.name for each in one.image_folders} for one in inside if _is_nested(one)]
    if len(inner) == len(inside) > 1 and all(names == inner[0] for names in inner):
        other = f"with the classes {_names(inside[0].image_folders)}, which each of those has"
        advice = "Give the path of one of them, or a table of file names and labels."
        raise _two_ways(folder, f"with the classes {_names(inside)}", other, advice)
    return {image: each.name for each in inside for image in each.images}


def _names(entries: Sequence[File | Folder]) -> str:
    return listed(entry.name for entry in entries)


def _two_ways(folder: Folder, first: str, second: str, advice: str = "") -> ValueError:
    advice = advice or (
        "For the first, move the class folders into a folder called train. For the second, give "
        "the path of a folder that holds only the classes."
    )
    return ValueError(f"{folder} can be read in two ways: {first}; or {second}. {advice}")
