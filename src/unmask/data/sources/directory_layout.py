"""Decide which entries of a source directory are splits, and reject ambiguous layouts."""

from dataclasses import dataclass
from pathlib import Path

from unmask.data.sources.directory_listing import Directory, describe_ignored, join_names
from unmask.data.sources.npz import has_labeled_images
from unmask.data.sources.split_names import is_plain_split_name, parse_split_name, select_splits
from unmask.errors import InputError

MAX_SPLIT_COUNT = 3

Location = Directory | Path  # a directory of images, or an .npz file


@dataclass(frozen=True)
class Layout:
    locations: dict[str, Location]  # of "train", and of "test" if there is one
    ignored: list[str]


def detect_layout(root: Directory) -> Layout:
    directories, archives = root.image_directories, list_archives(root)
    if directories or root.entries.images or len(archives) > 1:
        archives = [
            path for path in archives if is_plain_split_name(path.stem) or has_labeled_images(path)
        ]
    candidates: list[Location] = [*directories, *archives]
    splits = _find_splits(root, candidates)
    if splits:
        locations = {role: splits[split] for role, split in select_splits(splits).items()}
        _check_no_empty_split(root, splits)
    elif not archives or len(directories) > 1:
        _check_not_nested_classes(root)
        return Layout({"train": root}, [])
    elif len(candidates) > 1 or root.entries.images:
        names = join_names([*map(format_location, candidates), *root.entries.images])
        raise InputError(
            f"{root.path} contains several sets of images ({names}); "
            "pass one as the source, or name them train and test"
        )
    else:
        locations = {"train": archives[0]}
    unused = [format_location(entry) for entry in candidates if entry not in locations.values()]
    without_images = [child for child in root.entries.directories if not child.has_images]
    other_files = {*root.entries.other_files} - {path.name for path in archives}
    return Layout(
        locations,
        [
            *describe_ignored([*unused, *root.entries.images], "not the train or test split"),
            *describe_ignored([*map(format_location, without_images)], "no images"),
            *describe_ignored(root.entries.hidden, "hidden"),
            *describe_ignored(sorted(other_files), "not a dataset"),
        ],
    )


def list_archives(root: Directory) -> list[Path]:
    return [root.path / name for name in root.entries.other_files if name.lower().endswith(".npz")]


def format_location(location: Location) -> str:
    return location.relative_path if isinstance(location, Directory) else location.name


def _get_name(location: Location) -> str:
    return location.name if isinstance(location, Directory) else location.stem


def _is_labeled(location: Location) -> bool:
    """Return whether `location` can be a split with labels, as opposed to a single class."""
    return isinstance(location, Path) or len(location.image_directories) > 1


def _find_splits(root: Directory, candidates: list[Location]) -> dict[str, Location]:
    """Return the entries that are splits; none if `root` has class directories or one archive."""
    by_split: dict[str, list[Location]] = {}
    others: list[Location] = []
    for location in candidates:
        name = _get_name(location)
        split, _ = parse_split_name(name)
        if split and (is_plain_split_name(name) or _is_labeled(location)):
            by_split.setdefault(split, []).append(location)
        else:
            others.append(location)
    labeled = _find_labeled_splits(by_split)
    other_directories = [location for location in others if isinstance(location, Directory)]
    if not by_split or (other_directories and not labeled and len(by_split) == 1):
        return {}
    if others and len(labeled) < 2 and (other_directories or "train" not in by_split):
        split_names = [format_location(entry) for group in by_split.values() for entry in group]
        raise InputError(
            f"{root.path} is ambiguous: {join_names(split_names)} may be a split, but "
            f"{join_names([*map(format_location, others)])} is not named like one; pass one of "
            "them as the source, or rename them so that all or none are named like splits"
        )
    if len(labeled) > 1:  # as in ImageNet, whose test images have no labels
        by_split = {split: by_split[split] for split in by_split if split in (*labeled, "train")}
    return {
        split: _select_location(root, split, by_split[split])
        for split in select_splits(by_split).values()
    }


def _find_labeled_splits(by_split: dict[str, list[Location]]) -> list[str]:
    """A split with a single class directory has labels if another split has that class too."""
    pairs = [(split, location) for split, group in by_split.items() for location in group]
    classes = {name for _, entry in pairs if _is_labeled(entry) for name in _list_classes(entry)}
    labeled = (
        split for split, entry in pairs if _is_labeled(entry) or classes & _list_classes(entry)
    )
    return list(dict.fromkeys(labeled))


def _list_classes(location: Location) -> set[str]:
    directories = location.image_directories if isinstance(location, Directory) else []
    return {directory.name for directory in directories}


def _select_location(root: Directory, split: str, locations: list[Location]) -> Location:
    preferred = [entry for entry in locations if is_plain_split_name(_get_name(entry))] or locations
    if len(preferred) > 1:
        raise InputError(
            f"{root.path} has several {split} splits "
            f"({join_names([*map(format_location, preferred)])}); move or rename all but one"
        )
    return preferred[0]


def _check_no_empty_split(root: Directory, splits: dict[str, Location]) -> None:
    """Reject an incomplete copy, in which one split would be used for training and testing."""
    for child in root.entries.directories:
        if len(splits) < 2 and is_plain_split_name(child.name) and not child.has_images:
            raise InputError(f"{child.path} is named like a split but contains no images")


def _check_not_nested_classes(root: Directory) -> None:
    """Reject `a/cat, a/dog, b/cat, b/dog`, in which either level may be the classes."""
    directories = root.image_directories
    inner_names = [_list_classes(directory) for directory in directories]
    if len(directories) < 2:
        return
    common = set.intersection(*inner_names)
    if len(common) < 2:
        return
    # A few splits may each lack some classes. Many directories with differing contents are
    # classes, such as Omniglot's alphabets.
    if len(directories) <= MAX_SPLIT_COUNT or all(names == common for names in inner_names):
        raise InputError(
            f"{root.path} is ambiguous: {join_names([*map(format_location, directories)])} all "
            f"contain {join_names(sorted(common))}, so either level may be the classes; "
            "arrange the images as CLASS/IMAGE, or as train/CLASS/IMAGE and test/CLASS/IMAGE"
        )
