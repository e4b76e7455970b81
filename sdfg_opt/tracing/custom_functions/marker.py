"""The call that gives the results of a custom function their gradient. Its arguments are:

`name`      The function's, for messages.
`values`    What its `forward` has computed, without a gradient. The call's results are equal to these.
`operands`  Its arguments that need a gradient.
`captured`  What its `backward` reads of the trace.
`backward`  Subtraces from a cotangent for each result, the results and `captured` to gradients. There is one, or else
            one for each set of results that may have cotangents: the set's bit mask, less one, is its position.
`reaches`   For each of those, the positions of the operands whose gradients it returns.

Without any subtrace, it is an error to ask for the gradient.
"""

CUSTOM_GRADIENT = "sdfg_opt.custom_gradient"
