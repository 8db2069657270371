"""Rewrites a stage's traced function so that all its randomness is determined by an RNG key.

The key is an int64 that differs for each element and each pass. It becomes an argument of the function, and of the
branches, loops and datasets inside it. Each random op becomes its stateless twin, seeded by the key and by a salt of
its own. A seed generator's variable is neither read nor written.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal

import tensorflow as tf

from trainer.backend import data_internals, graphs
from trainer.data.tf_data import stages
from trainer.data.tf_data.python_code import PythonCode
from trainer.data.tf_data.twins import SHUFFLE_FLAGS, TWINS, Seed, keyed_elements, loop_key, shuffle_seed

_KEY = "element_key"
_CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall", "If", "StatelessIf", "Case", "StatelessCase"})
_LOOPS = frozenset({"While", "StatelessWhile"})
_TO_REWRITE = graphs.UNSAVED_RANDOM | graphs.PYTHON | stages.SHUFFLE_OPS
_INT64 = tf.int64.as_datatype_enum
_names = itertools.count()

Keyed = Literal["call", "loop", "element"] | None
"""How a function gets the key: as its last argument, as a loop variable, after its element, or not at all."""


class Rewriter:
    """Rewrites the functions of one pipeline. They stay registered for as long as this object lives."""

    def __init__(self, python: PythonCode) -> None:
        self.unseeded: set[str] = set()
        """The random ops that could not be made stateless."""
        self._python = python
        self._salts: dict[Hashable, int] = {}
        self._draws: collections.Counter[int] = collections.Counter()  # By the id of a seed generator's handle.
        self._library: dict[str, Any] = {}
        self._automatic_seeds: dict[str, int] = {}
        self._is_parallel = False
        self._helpers: list[Any] = []

    def rewritten(self, function: Any, keyed: Keyed, is_parallel: bool) -> str:
        """Registers a rewritten copy of a concrete function, and returns its name."""
        graph, name = function.graph, function.function_def.signature.name
        self._library = {each.signature.name: each for each in graph.as_graph_def().library.function}
        self._library[name] = function.function_def
        self._automatic_seeds = data_internals.automatic_seeds(name, graph)
        self._is_parallel = is_parallel
        handles = set(map(id, stages.seed_handles(graph)))
        generators = [tensor if id(tensor) in handles else None for tensor in function.captured_inputs]
        return self._function(name, generators, keyed)

    def _function(self, name: str, generators: Sequence[Any], keyed: Keyed) -> str:
        """Rewrites one FunctionDef. `generators` gives each trailing argument's seed generator handle, or None."""
        function = type(self._library[name])()
        function.CopyFrom(self._library[name])
        function.signature.name = f"{name}_seeded_{next(_names)}"
        arguments = [argument.name for argument in function.signature.input_arg]
        by_argument = dict(zip(reversed(arguments), reversed(generators), strict=False))
        nodes = list(function.node_def)
        key = keyed and self._add_key(function, keyed, len(generators))
        op_seeds = collections.Counter(_op_seed(node) for node in nodes if node.op in TWINS)
        automatic = self._automatic_seeds.get(name, 0)

        for node in nodes:
            generator = by_argument.get(node.input[0]) if node.input else None
            if node.op in graphs.PYTHON:
                self._call_python(function, node, key)
            elif _called(node):
                self._pass_key_on(function, node, key, by_argument)
            elif key and node.op in TWINS and (generator is not None or node.op in graphs.UNSAVED_RANDOM):
                is_automatic = op_seeds[_op_seed(node)] == 1 and (_op_seed(node) or 0) < automatic
                self._draw(function, node, key, self._salt_of(node, generator, is_automatic))
            elif key and generator is not None and node.op == "AssignVariableOp":
                _become_no_op(node, [])
            elif key and node.op in SHUFFLE_FLAGS:
                self._seed_shuffle(function, node, key)
            elif node.op in graphs.UNSAVED_RANDOM or (generator is not None and node.op in TWINS):
                self.unseeded.add(node.op if generator is None else "a seed generator")

        data_internals.register_function(function)
        weakref.finalize(self, data_internals.unregister_function, function.signature.name).atexit = False
        return function.signature.name

    def _add_key(self, function: Any, keyed: Keyed, captures: int) -> str:
        """Adds the key to the function's arguments. Returns the name of the tensor that holds it."""
        arguments = function.signature.input_arg
        place = len(arguments) - captures if keyed == "element" else len(arguments)
        arguments.insert(place, type(arguments.add())(name=_KEY, type=_INT64))
        arguments.pop()
        function.attr.pop("_input_shapes", None)
        if keyed == "element":  # These fields are indexed by argument position, which has shifted.
            function.ClearField("arg_attr")
            function.ClearField("resource_arg_unique_id")
        if keyed != "loop":
            return _KEY
        function.signature.output_arg.add(name=f"{_KEY}_out", type=_INT64)
        function.ret[f"{_KEY}_out"] = _KEY
        return self._insert(function, loop_key, [(_KEY, _INT64), (arguments[0].name, arguments[0].type)])

    def _salt_of(self, node: Any, generator: Any, is_automatic: bool) -> int:
        """Ops or layers given the same seed share a salt, as an image and its mask need. Others get distinct salts."""
        if generator is not None:
            self._draws[id(generator)] += 1
            dtype = node.attr["dtype"].type if node.op == "ReadVariableOp" else tf.int64
            with tf.init_scope():
                state = tf.raw_ops.ReadVariableOp(resource=generator, dtype=dtype).numpy().tolist()
            return self._salt((*(state[:1] if node.op == "ReadVariableOp" else state), self._draws[id(generator)]))
        return self._salt(None if is_automatic else _op_seed(node))

    def _salt(self, identity: Hashable = None) -> int:
        """Numbers identities in order of appearance, as a randomly drawn seed would differ in the next process."""
        return self._salts.setdefault(object() if identity is None else identity, len(self._salts) + 1)

    def _draw(self, function: Any, node: Any, key: str, salt: int) -> None:
        twin, inputs = TWINS[node.op], [each for each in _inputs(node) if each[1] != tf.resource.as_datatype_enum]

        def draw(key: tf.Tensor, *tensors: tf.Tensor) -> Any:
            return twin(Seed(key, salt), node.attr, *tensors)

        self._replace(function, node, draw, [(key, _INT64), *inputs])

    def _seed_shuffle(self, function: Any, node: Any, key: str) -> None:
        flag, salt = SHUFFLE_FLAGS[node.op], self._salt()
        is_fixed = flag is None or not node.attr[flag].b
        place = 2 if node.op.startswith("Shuffle") else 0
        inputs = [(key, _INT64), *_inputs(node)[place : place + 2]]
        node.input[place] = self._insert(function, functools.partial(shuffle_seed, salt, is_fixed), inputs)

    def _call_python(self, function: Any, node: Any, key: str | None) -> None:
        original = data_internals.python_function(node.attr["token"].s.decode())
        wrapper = self._python.wrapped(original, self._salt() if key else None, self._is_parallel)
        call = tf.py_function if node.op == "EagerPyFunc" else tf.numpy_function
        types = list(map(tf.as_dtype, node.attr["Tout"].list.type))
        inputs = [(key, _INT64), *_inputs(node)] if key else _inputs(node)
        self._replace(function, node, lambda *tensors: call(wrapper, list(tensors), types) if types else (), inputs)

    def _pass_key_on(self, function: Any, node: Any, key: str | None, generators: dict[str, Any]) -> None:
        is_dataset = "Targuments" in node.attr and "f" in node.attr and "Dataset" in node.op and "Reduce" not in node.op
        listed = "Targuments" if is_dataset else "T" if node.op in _LOOPS else "Tin"
        passes = is_dataset or node.op in _CALLS | _LOOPS
        passed = [generators.get(name) for name, _ in _inputs(node, listed if passes else None)]
        if all(each is None for each in passed) and not self._has_work(node):
            return
        key = key if passes else None
        if not passes and any(each is not None for each in passed):
            self.unseeded.add("a seed generator")
        if key and is_dataset:
            arguments = self._library[node.attr["f"].func.name].signature.input_arg
            state = len(node.attr["Tstate"].list.type) if "Tstate" in node.attr else 0
            types = [tf.as_dtype(each.type) for each in arguments[state : len(arguments) - len(passed)]]
            inputs = [(key, _INT64), _inputs(node)[0]]
            node.input[0] = self._insert(function, lambda key, source: keyed_elements(key, source, types), inputs)
        elif key:
            node.input.insert(len(_inputs(node)), key)
            node.attr[listed].list.type.append(_INT64)
            if node.op in _LOOPS:
                node.attr["output_shapes"].list.shape.add()
                node.attr.pop("_output_shapes", None)
                node.ClearField("experimental_type")
        for attribute, called in _called(node):
            keyed: Keyed = "element" if is_dataset else "loop" if attribute == "body" else "call"
            called.name = self._function(called.name, passed if passes else [], keyed if key else None)

    def _has_work(self, node: Any) -> bool:
        inner = (each for _, called in _called(node) for each in self._library[called.name].node_def)
        return node.op in _TO_REWRITE or any(map(self._has_work, inner))

    def _replace(self, function: Any, node: Any, compute: Callable, inputs: list[tuple[str, int]]) -> None:
        """Replaces a node with the ops of `compute`. The node stays as a NoOp, for control dependencies on it."""
        waits_for = [name for name in node.input if name.startswith("^")]
        results, last = self._splice(function, compute, inputs, waits_for)
        outputs = [output.name for output in data_internals.op_signature(node.op).output_arg]
        if len(outputs) == 1:  # It may be a list.
            renamed = {f"{node.name}:{outputs[0]}:{index}": result for index, result in enumerate(results)}
        else:
            renamed = {f"{node.name}:{output}:0": result for output, result in zip(outputs, results, strict=True)}
        _become_no_op(node, last if node.op in graphs.PYTHON else [])
        for other in function.node_def:
            if not renamed.keys().isdisjoint(other.input):
                other.input[:] = [renamed.get(name, name) for name in other.input]
        function.ret.update({output: renamed.get(name, name) for output, name in function.ret.items()})

    def _insert(self, function: Any, compute: Callable, inputs: list[tuple[str, int]]) -> str:
        return self._splice(function, compute, inputs, [])[0][0]

    def _splice(
        self, function: Any, compute: Callable, inputs: list[tuple[str, int]], waits_for: list[str]
    ) -> tuple[list[str], list[str]]:
        """Adds the nodes of `compute` to a function. Returns its results, and the nodes with side effects."""
        specs = [tf.TensorSpec(None, dtype) for _, dtype in inputs]
        helper = tf.function(lambda *tensors: compute(*tensors), autograph=False).get_concrete_function(*specs)
        self._helpers.append(helper)  # It keeps its Python functions alive.
        added, prefix = helper.function_def, f"seeding_{len(function.node_def)}/"
        given = {argument.name: name for argument, (name, _) in zip(added.signature.input_arg, inputs, strict=True)}

        def renamed(name: str) -> str:
            return given.get(name) or (f"^{prefix}{name[1:]}" if name.startswith("^") else prefix + name)

        nodes = {node.name: node for node in added.node_def}
        outputs = [nodes.pop(added.ret[output.name].partition(":")[0]) for output in added.signature.output_arg]
        for original in nodes.values():
            node = function.node_def.add()
            node.CopyFrom(original)
            node.name = prefix + original.name
            node.input[:] = [*map(renamed, original.input), *(waits_for if original.op in graphs.PYTHON else [])]
        results = [renamed(output.input[0]) for output in outputs]  # Each output is an Identity, which can go.
        return results, [renamed(f"^{name}") for name in added.control_ret.values()]


def _become_no_op(node: Any, waits_for: list[str]) -> None:
    node.op = "NoOp"
    node.input[:] = [*(name for name in node.input if name.startswith("^")), *waits_for]
    node.ClearField("attr")


def _called(node: Any) -> list[tuple[str, Any]]:
    """The functions that a node calls, as (attribute name, function) pairs."""
    attributes = sorted(node.attr.items())
    found = [(name, called) for name, value in attributes for called in (value.func, *value.list.func)]
    return [(name, called) for name, called in found if called.name]


def _inputs(node: Any, listed: str | None = None) -> list[tuple[str, int]]:
    """The name and type of each input, or only of the input list whose types are in the attribute `listed`."""
    found, names = [], iter(node.input)
    for argument in data_internals.op_signature(node.op).input_arg:
        if argument.type_list_attr:
            types = list(node.attr[argument.type_list_attr].list.type)
        else:
            count = node.attr[argument.number_attr].i if argument.number_attr else 1
            types = [argument.type or node.attr[argument.type_attr].type] * count
        pairs = [(next(names), dtype) for dtype in types]
        found += pairs if listed in (None, argument.type_list_attr) else []
    return found


def _op_seed(node: Any) -> int | None:
    seed, seed2 = (node.attr[name].i if name in node.attr else 0 for name in ("seed", "seed2"))
    if seed == 0 and seed2 in (0, 2**31 - 1):  # TensorFlow writes seed 0 as (0, 2**31 - 1); (0, 0) is unseeded.
        return 0 if seed2 else None
    return seed2
