"""The private names of TensorFlow that an export uses."""

from typing import Any


def keep_alive(function: Any, owners: Any) -> None:
    """Saves a reference to `owners` with each trace of a `tf.function`, which has no public way to track one.

    A loaded function holds its variables weakly, so without this `tf.saved_model.load(path).serve(x)` may fail.
    """
    find_traces = function._trackable_children

    def traces_with_owners(*arguments: Any, **options: Any) -> dict[str, Any]:
        traces = find_traces(*arguments, **options)
        for trace in traces.values():
            children = trace._trackable_children(*arguments, **options) | {"owners": owners}
            trace._trackable_children = lambda *_, children=children, **__: children
        return traces

    function._trackable_children = traces_with_owners
