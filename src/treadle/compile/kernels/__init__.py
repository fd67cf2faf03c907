"""Decompositions and FX passes from which Inductor generates faster or safer code.

A decomposition computes an ATen operator's values, up to rounding, or returns `NotImplemented` to
leave the operator to Inductor. `backends/cpu.py` lists them.
"""
