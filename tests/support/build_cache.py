"""Does once in a run what the tiny builds would each repeat. Exporting, tracing and Hydra are most of one."""

import copy
import dataclasses
import functools
import hashlib
import os
import shutil
from unittest import mock

import torch.fx.config
from torch.utils import _pytree as pytree

from compile.backends import eager
from compile.config import overrides
from compile.graph.blocks import Block, Recorder, spec_of


def install(patch, folder):
    """Kernels are kept in `folder`, which both workers share."""
    patch.setattr(eager, "lower", _lower_once(eager.lower, folder))
    patch.setattr(Recorder, "_trace", _trace_once(Recorder._trace))
    compose = functools.cache(overrides._compose)
    patch.setattr(overrides, "_compose", lambda given: copy.deepcopy(compose(tuple(given))))


def _lower_once(lower, folder):
    def lower_once(block, device, path):
        ends = dataclasses.replace(block, uses=[block.uses[0], block.uses[-1]])  # The length between is symbolic.
        kept = folder / hashlib.sha256((ends.definition() + device).encode()).hexdigest()
        if not kept.exists():
            with mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True, create=True):
                lower(block, device, draft := folder / str(os.getpid()))
            draft.replace(kept)
        shutil.copyfile(kept, path)
        return ""

    return lower_once


def _trace_once(trace):
    traces = {}

    def trace_once(recorder, module, method, arguments):
        leaves, structure = pytree.tree_flatten(arguments)
        parameters = dict(module.named_parameters())
        specs = tuple(spec_of(x) for x in (*leaves, *parameters.values()) if x is not None)
        block = Block("", module, method, structure, [x is None for x in leaves], list(parameters), False, [specs])
        if (key := (method, block.definition())) not in traces:
            traces[key] = trace(recorder, module, method, arguments)
        return traces[key]

    return trace_once
