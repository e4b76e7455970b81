"""Names of maps and library nodes that remember which of the model's operators they stand for."""

from collections.abc import Iterable

Origin = tuple[int, bool]
"""The position of a node in the ONNX model, and whether this is about its gradient."""


class Label(str):
    """It compares and is stored as its text, so origins go wherever a name goes, and never reach a key or a kernel."""

    origins: frozenset[Origin] = frozenset()


def origins_of(label: str) -> frozenset[Origin]:
    return label.origins if isinstance(label, Label) else frozenset()


def labelled(text: str, origins: Iterable[Origin]) -> Label:
    label = Label(text)
    label.origins = frozenset(origins)
    return label


def label_of(labels: Iterable[str]) -> str:
    """A name for what is fused from loops with these labels."""
    labels = list(labels)
    words = list(dict.fromkeys(word for label in labels for word in label.split("_")))
    text = "_".join(words if len(words) <= 6 else [*words[:3], *words[-3:]])
    return labelled(text, frozenset().union(*map(origins_of, labels)))


def gradient_label(label: str) -> str:
    return labelled(f"{label}_gradient", ((node, True) for node, _ in origins_of(label)))
