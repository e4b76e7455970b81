"""A launch checks its limits, and lays out arguments as a kernel's parameter space has them."""

import dataclasses
import pickle

import pytest

from sdfg_opt.errors import DeviceError
from sdfg_opt.runtime.cuda_launch import Launch

LARGEST = Launch("k", 2**31 - 1, 1024, (4,), (2**31 - 1,), 32)


@pytest.mark.parametrize(("bits", "sizes"), [(32, "03000000 ffffffff"), (64, "0300000000000000 ffffffffffffffff")])
def test_pointers_come_first_and_nothing_is_padded(bits, sizes):
    launch = Launch("k", 1, 256, (4, 0), (3, -1), bits)
    assert launch.pack([0x7F0000000010, 0]) == bytes.fromhex(f"10000000007f0000 0000000000000000 {sizes}")


def test_launch_is_a_plain_value():
    copy = pickle.loads(pickle.dumps(LARGEST))
    assert {copy} == {LARGEST}
    assert len(copy.pack([16])) == 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks": 2**31}, "blocks"),
        ({"blocks": -1}, "blocks"),
        ({"threads": 0}, "threads"),
        ({"threads": 1025}, "threads"),
        ({"sizes": (2**31,)}, "32-bit"),
        ({"sizes": (2**63,), "index_bits": 64}, "64-bit"),
        ({"index_bits": 16}, "16-bit"),
        ({"extents": (-4,)}, "negative"),
        ({"extents": (4,) * 512}, "4100 bytes"),
    ],
)
def test_limits(change, message):
    with pytest.raises(DeviceError, match=message):
        dataclasses.replace(LARGEST, **change)


@pytest.mark.parametrize("pointers", [[], [16, 32], [-16]])
def test_wrong_addresses(pointers):
    with pytest.raises(DeviceError, match="takes 1 addresses"):
        LARGEST.pack(pointers)
