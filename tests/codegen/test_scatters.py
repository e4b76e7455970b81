"""On the CPU a scatter runs on all threads, and gives the same bits on any number of them."""

import re

import pytest
import torch
import torch.nn.functional as F

import sdfg_opt
from sdfg_opt.codegen.scatters import disjoint_parameters
from sdfg_opt.ir import expr
from sdfg_opt.ir.expr import Access
from sdfg_opt.ir.operations import Store, param
from tests.support.harness import Function, assert_close, optimized


def into(*shape, dim=0):
    return lambda x, at: x.new_zeros(shape).scatter_add(dim, at, x)


def rows_into(*shape):
    return lambda x, at: x.new_zeros(shape).index_add(0, at, x)


# A function, and the shapes of its values and of its indices, which are below 50.
CASES = {
    "by batch": (into(70, 50, dim=1), (70, 2000), (70, 2000)),
    "by the owner of each row": (rows_into(50, 203), (1500, 203), (1500,)),
    "by columns": (into(50, 300), (500, 300), (500, 300)),
    "in shares": (into(50), (150_001,), (150_001,)),
    "short rows in shares": (rows_into(50, 3), (50_003, 3), (50_003,)),
    "maxima in shares": (lambda x, at: x[:50].scatter_reduce(0, at, x, "amax"), (150_001,), (150_001,)),
    "overlapping windows": (lambda x, at: F.fold(x, (40, 40), 3, padding=1), (4, 72, 1600), ()),
}


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", CASES)
def test_the_same_bits_on_any_number_of_threads(name, dynamic, threads):
    function, values, indices = CASES[name]
    x, at, module = torch.randn(values), torch.randint(50, indices), optimized(function, dynamic=dynamic)
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(module(x, at))
    assert all(torch.equal(result, results[0]) for result in results)
    assert_close(results[0], function(x.double(), at).float(), scale=30)
    if not dynamic:
        source = sdfg_opt.build(Function(function), x, at, target="cpu").forward.source
        assert "omp parallel" in next(
            kernel for kernel in re.split(r"namespace \w*kernel_", source) if "so::put" in kernel
        )
    if at.ndim:
        at.view(-1)[-1] = 50
        with pytest.raises(IndexError):
            module(x, at)


def test_which_parameters_are_disjoint():
    i, j, k = map(param, range(3))

    def disjoint(*indices):
        stores = [Store(Access("a", index), expr.constant(1, "float32"), "add") for index in indices]
        return disjoint_parameters(stores, {i: 4, j: 5, k: 3})

    assert disjoint((i, None, 2 * k)) == {i, k}
    assert disjoint((i, 3 * j + k)) == {i, j, k}
    assert disjoint((i, 2 * j + k)) == {i}
    assert disjoint((i, j), (i, j + 1)) == {i}
