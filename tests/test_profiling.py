import functools

import pytest

from sdfg_opt.profiling import print_time_statistics, time_funcs


def test_the_functions_take_turns_and_warm_ups_are_dropped():
    calls = []
    times = time_funcs([functools.partial(calls.append, name) for name in "abc"], warmups=1, num_iters=2)
    assert "".join(calls) == "abcbcacab"
    assert [len(series) for series in times] == [2, 2, 2]


def test_an_error_names_the_function():
    with pytest.raises(ZeroDivisionError) as error:
        time_funcs([int, lambda: 1 / 0], func_names=["fine", "broken"])
    assert "broken" in error.value.__notes__[0]


@pytest.mark.parametrize("options", [{"func_names": ["a", "b"]}, {"warmups": -1}, {"num_iters": 0}])
def test_bad_arguments(options):
    with pytest.raises(ValueError):
        time_funcs([int], **options)


def test_the_table(capsys):
    print_time_statistics([[1.0, 2.0, 3.0], [6.0, 6.0, 6.0]], ["quick", "slow"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [(row[0], row[2], row[-1]) for row in rows] == [("quick", "2.000", "1.000"), ("slow", "6.000", "3.000")]
