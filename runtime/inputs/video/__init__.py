"""Turns a clip into timed pairs of frames."""
