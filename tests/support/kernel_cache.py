"""Exports each eager kernel once in a run, for all builds and both workers. Exporting is most of a tiny build."""

import hashlib
import os
import shutil


def cached(lower, folder):
    """`lower`, which now keeps its files in `folder`."""

    def lower_once(block, device, path):
        kept = folder / hashlib.sha256((block.definition() + device).encode()).hexdigest()
        if not kept.exists():
            lower(block, device, draft := folder / str(os.getpid()))
            draft.replace(kept)
        shutil.copyfile(kept, path)
        return ""

    return lower_once
