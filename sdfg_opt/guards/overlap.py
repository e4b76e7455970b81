"""Which tensors lie in the same memory. Their storages do not tell: NumPy, DLPack and buffers give each its own."""

from collections.abc import Iterator, Sequence

from torch import Tensor


def _bytes_spanned(tensor: Tensor) -> int:
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def overlapping_pairs(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """The positions, the lower one first, of each two tensors whose ranges of addresses meet."""
    ranges = sorted(zip(map(Tensor.data_ptr, tensors), map(_bytes_spanned, tensors), range(len(tensors)), strict=True))
    earlier: list[tuple[int, int]] = []
    furthest = 0
    for start, length, position in ranges:
        if not length:
            continue
        if start < furthest:
            earlier = [(end, other) for end, other in earlier if end > start]
            yield from ((min(other, position), max(other, position)) for _, other in earlier)
            earlier.append((start + length, position))
            furthest = max(furthest, start + length)
        else:
            furthest = start + length
            earlier = [(furthest, position)]


def writes_overlap(written: Sequence[Tensor], only_read: Sequence[Tensor]) -> bool:
    """Whether a tensor that is written overlaps any other."""
    return any(first < len(written) for first, _ in overlapping_pairs([*written, *only_read]))
