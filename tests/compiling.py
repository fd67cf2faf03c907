"""Compile a function with the CPU's recipe, with no verification or fallback to hide a fault."""

from unittest.mock import patch

import torch

from treadle.compile.backends import cpu, inductor
from treadle.compile.internals import dynamo


def compiled(function, whole=True):
    def backend(graph, examples):
        with patch.object(inductor.log, "info", side_effect=AssertionError("The recipe failed.")):
            return cpu.BACKEND.compile(graph, examples, whole)

    own = dynamo.own_code(lambda *arguments: function(*arguments))
    traced = torch.compile(own, backend=backend, fullgraph=True)

    def call(*arguments):
        with dynamo.dynamo_settings(whole):
            return traced(*arguments)

    return call
