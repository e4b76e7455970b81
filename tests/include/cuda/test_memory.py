"""The prelude's loads, stores and sums, emulated."""

import pytest
import torch

from sdfg_opt.toolchain.cuda import prelude
from tests.support.cuda_kernels import STORAGE, assert_same, elementwise, kernel, run
from tests.support.emulator import EmulatedModule

LANES = (1, 2, 4, 8, 16)
WIDTHS = [2**power for power in range(9)]


@pytest.mark.parametrize("dtype", STORAGE, ids=str)
def test_copies_with_every_width_tail_and_misalignment(dtype):
    name = STORAGE[dtype]
    module = EmulatedModule(prelude() + "".join(elementwise(f"copy_{n}", name, name, n, "a") for n in LANES))
    generator = torch.Generator().manual_seed(0)
    limit = 2 if dtype == torch.bool else 256
    values = torch.randint(limit, (64 * dtype.itemsize,), dtype=torch.uint8, generator=generator).view(dtype)
    for lanes in LANES:
        for size in {1, lanes, 2 * lanes + 1, 3 * lanes - 1}:
            for source_offset, target_offset in [(0, 0), (1, 0), (0, 1), (2, 2)]:
                source = values[source_offset:][:size]
                target = torch.zeros(64, dtype=dtype)[target_offset:][:size]
                run(module, f"copy_{lanes}", source, source, target, threads=4, sizes=[size])
                assert_same(target, source)


def test_lanes_is_full_exactly_when_whole_and_aligned():
    body = """so::lanes<8>(count, [&](auto n) {
        if constexpr (so::detail::is_same<decltype(n), so::Full>) *out = 100; else *out = n;
    }, wide, narrow);"""
    parameters = "const float* wide, const bool* narrow, int* out, int64_t count"
    module = EmulatedModule(prelude() + kernel("count", parameters, body))
    cases = [(8, 0, 0, 100), (2**32, 4, 8, 100), (2**32, 2, 0, 8), (9, 0, 4, 8), (7, 0, 0, 7), (0, 0, 0, -1)]
    for count, wide, narrow, expected in [*cases, (1 - 2**32, 0, 0, -1)]:
        out = torch.tensor([-1], dtype=torch.int32)
        inputs = torch.zeros(16)[wide:], torch.zeros(16, dtype=torch.bool)[narrow:]
        run(module, "count", *inputs, out, threads=1, sizes=[count], bits=64)
        assert out.item() == expected


def test_strided_accesses_and_atomics():
    parameters = "const so::half* in, double* out, int stride, int n"
    value = "so::cast<double>(so::add(so::gather<4>(in, 2, n), so::broadcast<4>(in + 1)))"
    origin = "so::splat<int64_t, 1>(0)"
    module = EmulatedModule(
        prelude()
        + kernel("scatter", parameters, f"so::scatter(out, stride, {value}, n);")
        + kernel("atomic", parameters, f"so::put<so::Add, true, 4, 1>(out, stride, {origin}, {value}, n);")
    )
    values = torch.tensor([1, 10, 2, 0, 3], dtype=torch.float16)
    for name, stride, expected in [
        ("scatter", 3, [11, 0, 0, 12, 0, 0, 13]),
        ("atomic", 2, [55, 0, 60, 0, 65]),
        ("atomic", 0, [180]),
    ]:
        out = torch.zeros(len(expected), dtype=torch.float64)
        run(module, name, values, out, threads=5, sizes=[stride, 3])
        assert out.tolist() == expected


def test_a_total_ignores_the_lanes_past_a_tail():
    body = """so::Total<so::Add, float, 8> total;
    total.start(0);
    total.include(so::load<8>(in, so::Full{}), n);
    so::store(out, total.result(), 1);"""
    module = EmulatedModule(prelude() + kernel("total", "const float* in, float* out, int n", body))
    out = torch.zeros(1)
    run(module, "total", torch.tensor([1, 2, 4, 8, 16, torch.nan, torch.inf, 1]), out, threads=1, sizes=[5])
    assert out.item() == 31


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_collectives_for_every_block_shape_in_a_loop(dtype):
    name = STORAGE[dtype]
    source = prelude()
    for width in WIDTHS:
        height = 256 // width
        body = f"""const int x = threadIdx.x % {width}, y = threadIdx.x / {width};
        for (int i = 0; i < 3; ++i) {{
            const auto value = so::load<4>(in + (i * 256 + threadIdx.x) * 4, so::Full{{}});
            const auto row = so::across_row<so::Add, {width}, {height}>(so::fold_lanes<so::Add>(value));
            const auto column = so::across_column<so::Add, {width}, {height}>(value);
            if (x == {width - 1}) so::store(rows + i * {height} + y, row, so::Full{{}});
            if (y == 0) so::store(columns + (i * {width} + x) * 4, column, so::Full{{}});
        }}"""
        source += kernel(f"sums_{width}", f"const {name}* in, {name}* rows, {name}* columns", body)
    module = EmulatedModule(source)
    for width in WIDTHS:
        values = torch.randint(-999, 999, (3, 256 // width, width, 4)).to(dtype)
        rows, columns = torch.zeros(3, 256 // width, dtype=dtype), torch.zeros(3, width, 4, dtype=dtype)
        run(module, f"sums_{width}", values, rows, columns)
        assert_same(rows, values.sum((2, 3)))
        assert_same(columns, values.sum(1))
