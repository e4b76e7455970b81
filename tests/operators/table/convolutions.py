"""Convolutions and pooling: a row for each rule. Their many geometries have a test of their own."""

import torch.nn.functional as F

from tests.operators.rows import WIDE, Row, normal

LINE, IMAGE, VOLUME = normal("a4c"), normal("a4bc"), normal("a24bc")


def row(name, function, *samples, **options):
    return Row(name, lambda *tensors: function(*tensors, **options), *samples, dtypes=WIDE, scale=5)


CONVOLUTIONS = [
    row("conv1d", F.conv1d, LINE, normal("623"), stride=2, dilation=2, groups=2),
    row("conv2d", F.conv2d, IMAGE, normal("5432"), normal("5"), padding=(1, 0)),
    row("pointwise conv2d", F.conv2d, IMAGE, normal("5411")),
    row("depthwise conv2d", F.conv2d, IMAGE, normal("4133"), padding=1, groups=4),
    row("conv_transpose1d", F.conv_transpose1d, LINE, normal("423"), normal("2"), stride=2, output_padding=1),
    row("max_pool2d", F.max_pool2d, IMAGE, kernel_size=3, stride=2, padding=1),
    row("max_pool3d with indices", F.max_pool3d, VOLUME, kernel_size=(1, 2, 2), return_indices=True),
    row("avg_pool2d", F.avg_pool2d, IMAGE, kernel_size=2, padding=(0, 1), count_include_pad=False),
    row("avg_pool3d with a divisor", F.avg_pool3d, VOLUME, kernel_size=(2, 1, 2), divisor_override=3),
    row("adaptive_avg_pool2d", F.adaptive_avg_pool2d, IMAGE, output_size=(2, 3)),
    row("adaptive_avg_pool3d", F.adaptive_avg_pool3d, VOLUME, output_size=(2, 1, 3)),
    row("adaptive_max_pool2d", F.adaptive_max_pool2d, IMAGE, output_size=(2, 3), return_indices=True),
    row("adaptive_max_pool3d", F.adaptive_max_pool3d, VOLUME, output_size=(2, 1, 3)),
]
