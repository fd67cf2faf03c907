"""Compile a function with the CPU's recipe, with no verification or fallback to hide a fault."""

from unittest.mock import patch

import torch

from treadle.compile.backends import recipes
from treadle.compile.internals import compiler


def compiled(function, whole=True):
    def backend(graph, examples):
        with patch.object(recipes.log, "info", side_effect=AssertionError("The recipe failed.")):
            return recipes.compile_graph(graph, examples, True, whole)

    own = compiler.own_code(lambda *arguments: function(*arguments))
    traced = torch.compile(own, backend=backend, fullgraph=True)

    def call(*arguments):
        with compiler.dynamo_settings(whole):
            return traced(*arguments)

    return call
