"""The headers as a whole: threads, index helpers, what they include, and the generated coefficients."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from .harness import FLAGS, INCLUDE, ROOT, TARGETS, build

NATIVE = TARGETS["native"]


def output_of(source: str, folder: Path, *flags: str) -> list[str]:
    program = build(NATIVE, f'#include "cpu.h"\n#include <stdio.h>\n{source}', folder, *flags)
    return subprocess.run([program], capture_output=True, text=True, check=True).stdout.split()


def check_syntax(source: str, *flags: str) -> str:
    NATIVE.skip_unless_available()
    command = [*NATIVE.command, *FLAGS, *flags, "-fsyntax-only", "-xc++", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[:4000]
    return result.stderr


def test_thread_count_is_set_and_restored_and_atomic_additions_all_arrive(build_folder: Path) -> None:
    source = r"""
    int main() {
        omp_set_dynamic(0);
        omp_set_num_threads(5);
        float sums[4] = {};
        {
            so::Threads scope(2);
            #pragma omp parallel
            for (int i = 0; i < 100000; ++i) {
                so::put<so::Add, true, 4, 1>(sums, i % 2, so::splat<int64_t, 1>(0), so::splat<float, 4>(1), 3);
            }
        }
        printf("%d %g %g %g", omp_get_max_threads(), sums[0], sums[2], sums[3]);
    }"""
    assert output_of(source, build_folder, "-fopenmp") == ["5", "400000", "100000", "0"]


def test_threads_without_openmp() -> None:
    check_syntax('#include "cpu.h"\nvoid f() { so::Threads scope(2); }')


def test_index_helpers() -> None:
    check_syntax("""
    #include "cpu.h"
    constexpr int64_t large = int64_t(1) << 40;
    static_assert(Min(3, large, -2) == -2 && Max(3, large, -2) == large && Max(4) == 4);
    static_assert(min(large, 3) == 3 && max(3, large) == large);
    static_assert(int_ceil(7, 2) == 4 && int_ceil(8, 2) == 4 && int_ceil(-7, 2) == -3 && int_ceil(0, large) == 0);
    static_assert(int_floor(7, 2) == 3 && int_floor(-8, 2) == -4 && int_floor(-7, 2) == -4 && int_floor(7, -2) == -4);
    """)


def test_beside_the_runtime_of_dace() -> None:
    runtime = Path(importlib.util.find_spec("dace").origin).parent / "runtime" / "include"
    source = """
    #include <dace/dace.h>
    #include "cpu.h"
    void f(so::half* p, dace::int64 count) {
        so::lanes<8>(Min(count, int_ceil(count, 2)), [&](auto n) {
            const auto x = so::load<8>(p, n);
            so::store(p, so::pow(so::erf(so::sin(so::abs(x))), so::fmod(so::tanh(x), so::log1p(x))), n);
        });
    }"""
    check_syntax(source, "-std=c++20", "-fopenmp", "-isystem", str(runtime))


def test_no_slow_standard_header_is_included() -> None:
    included = {Path(line).name for line in check_syntax('#include "cpu.h"', "-fopenmp", "-H").splitlines()}
    assert "type_traits" in included
    assert not included & {"algorithm", "arm_neon.h", "cmath", "immintrin.h", "math.h"}


@pytest.mark.parametrize("header", sorted(path.name for path in (INCLUDE / "cpu").glob("*.h")))
def test_header_stands_alone(header: str) -> None:
    check_syntax(f'#include "cpu/{header}"')


@pytest.mark.sweep
def test_coefficients_are_what_the_tool_derives() -> None:
    derived = subprocess.check_output([sys.executable, ROOT / "scripts" / "fit_polynomials.py"], text=True)
    assert derived == (INCLUDE / "cpu" / "coefficients.h").read_text()
