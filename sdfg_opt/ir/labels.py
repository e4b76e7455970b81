"""Provenance: names of maps and library nodes that remember which ONNX nodes they come from."""

from collections.abc import Iterable

Origin = tuple[tuple[int, ...], bool]
"""The position of a node in the ONNX model, then perhaps of a call in its body, and whether its gradient is meant."""


class Label(str):
    """A name that also carries its origins.

    It compares and serializes as plain text, so origins travel with the name but never reach a cache key or a kernel.
    """

    origins: frozenset[Origin] = frozenset()
    subject: str = ""
    """Of a tiled scope, the name under which its choices are tuned."""


def origins_of(label: str) -> frozenset[Origin]:
    return label.origins if isinstance(label, Label) else frozenset()


def subject_of(label: str) -> str:
    return label.subject if isinstance(label, Label) else ""


def labelled(text: str, origins: Iterable[Origin], subject: str = "") -> Label:
    label = Label(text)
    label.origins, label.subject = frozenset(origins), subject
    return label


def label_of(labels: Iterable[str]) -> str:
    """The label of a fused loop: the words of its parts' labels, and all their origins."""
    labels = list(labels)
    words = list(dict.fromkeys(word for label in labels for word in label.split("_")))
    text = "_".join(words if len(words) <= 6 else [*words[:3], *words[-3:]])
    return labelled(text, frozenset().union(*map(origins_of, labels)))


def gradient_label(label: str) -> str:
    """The label of an operation's gradient."""
    return labelled(f"{label}_gradient", ((node, True) for node, _ in origins_of(label)))
