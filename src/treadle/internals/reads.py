"""What the code that Dynamo is tracing has read. Call these from inside a backend."""

from typing import Any

from treadle.internals.compiler import trace_output


def objects_read() -> list[Any]:
    """List the objects whose attributes or items the trace has looked at."""
    return list(trace_output().side_effects.keepalive)


def paths_read() -> list[str]:
    """List the guarded values, each as an expression such as `L['stage'].groups[0]['eps']`."""
    return [guard.name for guard in trace_output().guards]
