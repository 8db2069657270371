"""The gradient of a matrix that is applied to [batch, token, width]."""

import tensorflow as tf

_ON_THE_WAY = {"AddN", "AddV2", "Cast", "Identity", "Reshape", "Transpose"}  # From a product to a weight's gradient.


def weight_gradient(gradient: tf.Tensor) -> tf.Tensor:
    """The same gradient in one product, where TensorFlow makes one for each example and adds them up.

    The old ops stay in the graph, and are never run.
    """
    op = gradient.op
    if _sums_a_batch_of_products(op):
        product = op.inputs[0].op.inputs[0].op
        rows, errors = (tf.reshape(each, [-1, each.shape[-1]]) for each in product.inputs)
        new = tf.matmul(rows, errors, transpose_a=True)
    elif op.type in _ON_THE_WAY:
        inputs = [weight_gradient(each) for each in op.inputs]
        if all(ours is theirs for ours, theirs in zip(inputs, op.inputs, strict=True)):
            return gradient
        new = op.graph.create_op(op.type, inputs, attrs=dict(op.node_def.attr)).outputs[0]
    else:
        return gradient
    new.set_shape(gradient.shape)
    return new


def _sums_a_batch_of_products(op: tf.Operation) -> bool:
    """Whether it ends the gradient that TensorFlow builds for the matrix in a broadcast `matmul`."""
    if op.type != "Reshape" or op.outputs[0].shape.rank != 2 or op.inputs[0].op.type != "Sum":
        return False
    product, axes = (each.op for each in op.inputs[0].op.inputs)
    return (
        (product.type, axes.type) == ("BatchMatMulV2", "BroadcastGradientArgs")
        and (product.get_attr("adj_x"), product.get_attr("adj_y")) == (True, False)
        and all(each.dtype.is_floating and each.shape.rank and each.shape[-1] for each in product.inputs)
        and op.outputs[0].shape.as_list() == [each.shape[-1] for each in product.inputs]  # It sums no other axis.
    )
