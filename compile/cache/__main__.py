"""Lists, prunes and fills the cache of packages and kernels."""

import compile.prerequisites  # noqa: F401

# isort: split
import argparse
import functools
import math
import time
from collections.abc import Sequence

import msgspec

from compile.cache.kernels import read_record
from compile.cache.packages import cached_package
from compile.cache.store import Entry, entries, root
from compile.progress import Progress
from runtime.command import command
from runtime.errors import PackageError
from runtime.memory import gigabytes
from runtime.package.folder import read_manifest

_DAY = 24 * 3600


@command
def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="stillframe-cache", description=__doc__, allow_abbrev=False)
    actions = parser.add_subparsers(dest="action")
    action = functools.partial(actions.add_parser, allow_abbrev=False)
    action("list", help="show every entry (the default)")
    prune = action("prune", help="remove entries that have not been used lately")
    prune.add_argument("--days", type=float, default=30, help="how lately; 0 removes all (default: %(default)s)")
    build = action("build", help="build a package unless it is there, and print its folder")
    build.add_argument("overrides", nargs="*", metavar="key=value", help="as for python -m compile")
    options = parser.parse_args(arguments)
    if options.action == "build":
        print(cached_package(options.overrides, Progress(stderr=True)))
    elif options.action == "prune":
        if not 0 <= options.days < math.inf:
            parser.error("--days takes a number from 0.")
        _prune(time.time() - options.days * _DAY)
    else:
        found = entries()
        for entry in found:
            print(_line(entry))
        print(f"{root()} holds {gigabytes(sum(entry.size for entry in found)) if found else 'nothing'}.")


def _prune(before: float) -> None:
    freed = 0
    for entry in entries():
        if entry.used <= before:
            line, size = _line(entry), entry.size
            removed = entry.remove()
            print(f"{'Removed' if removed else 'In use '}  {line}")
            freed += size * removed
    print(f"Freed {gigabytes(freed) if freed else 'nothing'}.")


def _line(entry: Entry) -> str:
    try:
        if entry.kind == "kernels":
            title = read_record(entry.folder).title
        else:
            manifest = read_manifest(entry.folder)
            title = f"{manifest.model.title}, {manifest.workload}, {manifest.dtype} on {manifest.device}"
    except (PackageError, OSError, msgspec.MsgspecError):
        title = "unfinished"
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
    return f"{entry.kind}/{entry.key}  {used}  {gigabytes(entry.size):>9}  {title}"


if __name__ == "__main__":
    main()
