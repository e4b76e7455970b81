"""The arguments of `optimized_module`."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Options:
    cuda: bool | None = None
    backward: bool = True
    strict: bool = False
    auto_optimize: bool = True
    dynamic: bool | None = None
    memory_budget: float = 1.0
    freeze: bool = False

    def __post_init__(self) -> None:
        for name in ("cuda", "backward", "strict", "auto_optimize", "dynamic", "freeze"):
            value, optional = getattr(self, name), name in ("cuda", "dynamic")
            if not isinstance(value, bool) and not (optional and value is None):
                raise TypeError(
                    f"`{name}` must be {'True, False or None' if optional else 'True or False'}, not {value!r}."
                )
        if not isinstance(self.memory_budget, int | float) or not 0 <= self.memory_budget <= 1:
            raise ValueError(f"`memory_budget` must be a number from 0 to 1, not {self.memory_budget!r}.")
