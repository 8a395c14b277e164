"""Builds a package from a checkpoint. Run `python -m compile`: docs/python.md lists the few public names."""
