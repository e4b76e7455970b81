"""Embeddings, gathers and scatters."""

import torch
import torch.nn.functional as F

from tests.operators.rows import EVERY, NUMBERS, Row, among, distinct, indices, mask, normal, stepped

X, TABLE = normal("abc"), normal("bc")
ROWS, FROM_END = indices("b", "7"), indices("b", "7", negative=True)
PLACES = (normal("bc"), indices("b", "7c"), normal("7c"))


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def scatter_reduce(reduce, include_self):
    def function(x, index, source):
        return x.scatter_reduce(0, index, source, reduce, include_self=include_self)

    ties = among(-1, 0, 2, axes="bc"), indices("b", "7c"), among(-1, 0, 2, axes="7c")
    return Row(f"scatter_reduce by {reduce}{'' if include_self else ', without self'}", function, *ties, dtypes=NUMBERS)


LOOKUPS = [
    Row("embedding", F.embedding, indices("b", "a7"), TABLE),
    Row("embedding with padding", lambda i, w: F.embedding(i, w, -1).sin(), ROWS.typed(torch.int32), TABLE),
    Row("index_select", lambda x, i: x.index_select(-2, i), X, ROWS, dtypes=EVERY),
    Row("index_select by a scalar", lambda x, i: x.index_select(-1, i), X, indices("c", "")),
    Row("gather", lambda x, i: x.gather(1, i), X, indices("b", "a7c"), dtypes=EVERY),
    Row("gather from a part", lambda x, i: x.gather(-1, i), X, indices("c", "227")),
    Row("gather one of each row", lambda x, i: x.exp().gather(-1, i), X, indices("c", "ab1"), dtypes=NUMBERS),
    Row("take_along_dim", lambda x, i: x.take_along_dim(i, 1), X, indices("b", "171")),
    Row("index", lambda x, i: x[i], X, indices("a", "27", negative=True), dtypes=EVERY),
    Row("index in the middle", lambda x, i, j: x[:, i, j], X, FROM_END, indices("c", "21")),
    Row("index apart", lambda x, i, j: x[i, :, j], X, indices("a", "7"), indices("c", "7").typed(torch.int32)),
    Row("index by a list", lambda x: x[..., [0, -1, 0]], X),
    Row("index by positions", lambda x, i: x[torch.arange(len(x), device=x.device), i], TABLE, indices("c", "b")),
    Row("scatter", lambda x, i, y: x.scatter(-1, i, y), TABLE, distinct("c", "b4"), normal("b4"), dtypes=EVERY),
    Row("scatter a scalar", lambda x, i: x.scatter(0, i, 1), *PLACES[:2], dtypes=EVERY),
    Row("scatter a part", lambda x, i, y: x.scatter(1, i, y), TABLE, distinct("c", "24"), normal("b7").constant()),
    Row("scatter_add", lambda x, i, y: x.scatter_add(0, i, y.sin().type_as(y)), *PLACES, dtypes=NUMBERS),
    Row("scatter_add_", lambda x, i, y: torch.zeros_like(x).scatter_add_(0, i, y), *PLACES, dtypes=NUMBERS),
    *(scatter_reduce(reduce, own) for reduce in ("sum", "mean", "amax", "amin") for own in (True, False)),
    Row("index_add", lambda x, i, y: x.index_add(1, i, y, alpha=2), X, ROWS, stepped("a7c"), dtypes=NUMBERS),
    Row("index_copy", lambda x, i, y: x.index_copy(-1, i, y), X, distinct("c", "4"), normal("ab4"), dtypes=EVERY),
    Row("index_fill", lambda x, i: x.index_fill(1, i, 1), X, FROM_END, dtypes=EVERY),
    Row("index_fill with a tensor", lambda x, i, y: x.index_fill(-2, i, y), X, ROWS, normal("")),
    Row("index_put", lambda x, i, y: assigned(x, (..., i), y), X, distinct("c", "4"), normal("b1"), dtypes=EVERY),
    Row(
        "index_put, adding",
        lambda x, i, j, y: x.index_put((i, j), y, accumulate=True),
        *(X, indices("a", "7"), FROM_END, normal("7c")),
        dtypes=NUMBERS,
    ),
    # PyTorch reads a mask of rank 0 on the host.
    Row("index_put by a mask", lambda x, m: assigned(x, m, 1), X, mask("ab"), dtypes=EVERY, skip=("rank 0",)),
    Row("index_put by an inner mask", lambda x, m: assigned(x, (slice(None), m), 1), X, mask("b")),
    Row("one_hot", lambda i: F.one_hot(i, 7), indices("4", "ab")),
]
