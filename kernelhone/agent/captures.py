"""Makes a resumed run's captures again if they are damaged. They keep their ids, which candidates' evidence names."""

import shutil
from pathlib import Path

from kernelhone.errors import StorageError
from kernelhone.evidence import Profile
from kernelhone.manifest import Manifest


def are_intact(folder: Path) -> bool:
    """Captures that have no readable manifest cannot be trusted."""
    try:
        return not Manifest(folder).damaged()
    except StorageError:
        return False


def restore_ids(folder: Path, old: Profile, new: Profile) -> None:
    """Renames each capture of `new` in the folder to the id that the same call has in `old`.

    No evidence names a site's other calls, so `old` is given those of `new`.
    """
    fresh = folder.with_name(f"{folder.name}.new")
    shutil.rmtree(fresh, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    folder.rename(fresh)
    folder.mkdir()
    for site in old.sites:
        unused = [capture for new_site in new.sites if new_site.id == site.id for capture in new_site.captures]
        for capture in site.captures:
            if not (alike := [other for other in unused if other.tensors == capture.tensors]):
                raise StorageError(
                    f"the captures in {folder} are damaged, and the workload no longer calls "
                    f"`{site.root.name}` on {capture}",
                    "Start another run. `kernelhone report` still shows this one's candidates.",
                )
            unused.remove(match := min(alike, key=lambda other: other.scalars != capture.scalars))
            (fresh / match.id).rename(folder / capture.id)
        remade = [call for new_site in new.sites if new_site.id == site.id for call in new_site.other_calls]
        site.other_calls = remade
        for call in remade:
            (fresh / call.id).rename(folder / call.id)
    shutil.rmtree(fresh)
    Manifest(folder).record()
