"""What the code that Dynamo is tracing has read and changed. Call these from inside a backend."""

from typing import Any

from treadle.compile.internals.compiler import trace_output


def objects_read() -> list[Any]:
    """List the objects whose attributes or items the trace has looked at."""
    return list(trace_output().side_effects.keepalive)


def paths_read() -> list[str]:
    """List the guarded values, each as an expression such as `L['stage'].groups[0]['eps']`."""
    return [guard.name for guard in trace_output().guards]


def objects_changed() -> list[tuple[Any, list[str]]]:
    """List the older objects that the trace changes, each with the attributes that it assigns."""
    effects = trace_output().side_effects
    tracked = [(each, effects.id_to_variable.get(id(each))) for each in effects.keepalive]
    return [
        (each, list(effects.store_attr_mutations.get(variable, ())))
        for each, variable in tracked
        if variable is not None and variable.source and effects.is_modified(variable)
    ]
