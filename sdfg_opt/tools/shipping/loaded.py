"""The module that `load` returns, and its dispatch to the saved variants."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sdfg_opt import torch_private
from sdfg_opt.errors import DeviceError, UnsupportedError
from sdfg_opt.guards import keys
from sdfg_opt.runtime.targets import Files
from sdfg_opt.tools.shipping import hardware, weights
from sdfg_opt.tools.shipping.arguments import Arguments, described
from sdfg_opt.tools.shipping.serving import SavedVariant, conditions

_MOST_LISTED = 8


class Program:
    """The contents of a saved file, without the weights' values. It is immutable, so copies of a module share it."""

    def __init__(self, files: Files) -> None:
        self.files = {name: content for name, content in files.items() if name != "weights.safetensors"}
        self.manifest = json.loads(files["manifest.json"])
        self.name = str(self.manifest["name"])
        entries = self.manifest["weights"]
        self.variants: list[SavedVariant] = []
        unfit: list[DeviceError] = []
        for entry in self.manifest["variants"]:
            try:
                self.variants.append(SavedVariant(entry, files, entries))
            except DeviceError as error:
                unfit.append(error)
        if not self.variants:
            raise unfit[0]
        self.variants.sort(key=lambda variant: variant.extent)
        self._types = [(weights.layout_of(entry), hardware.device_named(entry["device"])) for entry in entries]
        self._parts = [
            (part["name"].split(".") if part["name"] else [], part["tensors"])
            for part in self.manifest["parts"]
            if part["same_as"] == part["name"]
        ]

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.files,)

    def state_of(self, module: nn.Module) -> tuple[list[Tensor], list[bool]]:
        """The module's weights by number, and each submodule's `training`.

        It checks the weights' types, layouts and ties, which the kernels rely on.
        """
        found: list[Any] = [None] * len(self._types)
        training = []
        for path, tensors in self._parts:
            part: Any = module
            for name in path:
                part = torch_private.children_of(part)[name]
            training.append(part.training)
            for name, kind, number in tensors:
                tensor = (
                    torch_private.parameters_of(part) if kind == "parameter" else torch_private.buffers_of(part)
                ).get(name)
                layout, device = self._types[number]
                if found[number] is not None and tensor is not found[number]:
                    raise UnsupportedError(
                        f"`{'.'.join([*path, name])}` was saved tied to `{self.manifest['weights'][number]['name']}`, "
                        "and no longer is. Change weights in place, as `load_state_dict` does."
                    )
                if tensor is None or tensor.device != device or not layout.describes(tensor):
                    raise UnsupportedError(
                        f"The saved code needs `{'.'.join([*path, name])}` as {layout.dtype} on {device}, with shape "
                        f"{list(layout.shape)} and strides {list(layout.strides)}. Convert the module before saving it."
                    )
                found[number] = tensor
        return found, training

    def files_for(self, module: nn.Module) -> Files:
        """The entries of a file that holds the module's weights and modes as they are now."""
        tensors, _ = self.state_of(module)
        named = {entry["name"]: tensor for entry, tensor in zip(self.manifest["weights"], tensors, strict=True)}
        manifest = self.manifest | {
            "parts": [p | {"training": module.get_submodule(p["name"]).training} for p in self.manifest["parts"]],
            "weights": [w | {"requires_grad": named[w["name"]].requires_grad} for w in self.manifest["weights"]],
        }
        return self.files | {"manifest.json": json.dumps(manifest).encode(), "weights.safetensors": weights.pack(named)}

    def call(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run the first variant that serves this call, or raise an error that lists the variants."""
        if keys.is_transformed():
            raise UnsupportedError("A loaded module cannot run under forward-mode differentiation or torch.func.")
        try:
            arguments = Arguments(self.variants[0].names, args, kwargs)
        except UnsupportedError as error:
            raise UnsupportedError(f"The loaded {self.name} cannot take this call: {error}") from None
        tensors, training = self.state_of(module)
        layouts = tuple([(tensor.shape, tensor.stride()) for tensor in arguments.tensors])
        autocast = [[device, str(dtype)] for device, dtype in keys.autocast_types()]
        lacking: list[str] = []
        for variant in self.variants:
            if (values := variant.symbols(arguments.form, layouts, training, autocast)) is not None:
                held = variant.held(tensors, arguments.tensors)
                lacking = variant.lacks_gradients(held, arguments.tensor_names) if torch.is_grad_enabled() else []
                if not lacking:
                    return variant.run(held, values)
        if lacking:
            raise UnsupportedError(
                f"{self.name} was saved without a gradient for `{lacking[0]}` in such a call. Call it under "
                "torch.no_grad(), or have that tensor require a gradient in a call before saving."
            )
        listed = "".join(f"\n  {variant}" for variant in self.variants[:_MOST_LISTED])
        raise UnsupportedError(
            f"{self.name} was saved with no variant for\n  ({described(arguments.form, layouts)}), "
            f"{conditions(training, torch.is_grad_enabled(), autocast)}\nIt serves:{listed}\n"
            "Make such a call before saving it. With dynamic=True one variant serves all sizes."
        )


class LoadedModule(nn.Module):
    """The parameters and buffers of a saved module, under their old names, and its compiled code as `forward`."""

    def __init__(self, files: Files) -> None:
        super().__init__()
        program = self._sdfg_opt_program = Program(files)
        weights.fill(self, program.manifest["parts"], program.manifest["weights"], files["weights.safetensors"])
        program.state_of(self)
        hardware.install_helpers(files)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._sdfg_opt_program.call(self, args, kwargs)

    def extra_repr(self) -> str:
        return self._sdfg_opt_program.name
