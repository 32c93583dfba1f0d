"""A packed model as the protocol sees it: tensors and values by name."""

import json
from collections.abc import Iterator
from typing import Any

import torch

from torch_modcache.errors import InputMismatchError
from torch_modcache.guards.structure import Flattened
from torch_modcache.packing.matching import closest_match
from torch_modcache.packing.reader import PackedModel
from torch_modcache.packing.trees import encode_signature, leaves_of, same_value, tree_of, value_of
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.serving import protocol
from torch_modcache.serving.protocol import BadMessage, Message

# The parameters that the protocol and Triton's clients use for themselves.
_NOT_FOR_THE_MODEL = ("binary_data_output", "content_type", "priority", "timeout", "generate")
_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("max_new_tokens", "min_new_tokens", "top_k", "pad_token_id", "seed"), (int,)),
    **dict.fromkeys(("temperature", "top_p"), (int, float)),
    **{"do_sample": (bool,), "eos_token_id": (int, list)},
}


class Service:
    def __init__(self, model: PackedModel, name: str, most_rows: int, most_new_tokens: int) -> None:
        self.name, self._model, self._generator = name, model, model._generator
        self._most_rows, self._most_new_tokens = most_rows, most_new_tokens
        self._plans = [
            (plan, {path: leaf for name, tree in plan.arguments.items() for path, leaf in leaves_of(tree, name)})
            for plan in model._entries
        ]
        self._devices = {
            path: plan.router.plan.inputs[leaf["tensor"]].device
            for plan, leaves in self._plans
            for path, leaf in leaves.items()
            if "tensor" in leaf
        }
        self._defaults = {name: one.default for name, one in model.__signature__.parameters.items()}

    def metadata(self) -> dict[str, Any]:
        inputs, outputs = list[tuple[str, TensorSpec]](), list[tuple[str, TensorSpec]]()
        for packed, leaves in self._plans:
            plan = packed.router.plan
            inputs += [(path, plan.inputs[leaf["tensor"]]) for path, leaf in leaves.items() if "tensor" in leaf]
            specs = packed.output_specs()
            outputs += [(name, specs[position]) for name, position in _output_names(packed.result_tree).items()]
        if not self._plans:
            tokens = TensorSpec("int64", "cpu", [-1, -1], [])
            inputs, outputs = [("input_ids", tokens), ("attention_mask", tokens)], [("sequences", tokens)]
        own: dict[str, Any] = {"class": self._model._name, "signature": encode_signature(self._model.__signature__)}
        own |= {"signatures": self._model.signatures(), "generates": bool(self._generator)}
        if self._generator:
            own |= {"start_token": self._generator.start_token, "samples": self._generator.samples}
        tensors = {"inputs": _described(inputs), "outputs": _described(outputs)}
        return {
            "name": self.name,
            "versions": ["1"],
            "platform": "torch_modcache",
            **tensors,
            "parameters": {"modcache": json.dumps(own)},
        }

    def wants_tokens(self, request: Message) -> bool:
        return bool(request.parameters.get("generate", not self._plans and protocol.CALL not in request.parameters))

    def call(self, request: Message) -> Message:
        if not self._plans:
            raise InputMismatchError("this model was packed only for generate")
        given, is_exact = self._arguments(request), protocol.CALL in request.parameters
        tries = [(plan, leaves, given) for plan, leaves in self._plans]
        if not is_exact:  # other clients may leave out a value that has only ever been one thing
            fixed = [
                {path: leaf for path, leaf in leaves.items() if "value" in leaf and path not in given}
                for _, leaves in self._plans
            ]
            tries += [
                (plan, {path: leaf for path, leaf in leaves.items() if path not in left_out}, given)
                for (plan, leaves), left_out in zip(self._plans, fixed, strict=True)
                if left_out and all(other.get(path) == leaf for other in fixed for path, leaf in left_out.items())
            ]
        plan, match = closest_match(tries, "None")
        result = Flattened(plan.run(match.tensors, match.sizes))
        tree = tree_of(result.outline, result.leaves)
        if is_exact:
            return Message(
                {"parameters": {protocol.RESULT: json.dumps(tree)}},
                {str(n): one for n, one in enumerate(result.tensors)},
            )
        return Message({}, {name: result.tensors[position] for name, position in _output_names(tree).items()})

    def tokens(self, request: Message) -> Iterator[torch.Tensor]:
        if self._generator is None:
            raise BadMessage("this model had not generated when it was packed")
        settings = self._values(request)
        for name, value in settings.items():
            items = value if isinstance(value, list) else []
            if type(value) not in _SETTINGS.get(name, ()) or not all(type(item) is int for item in items):
                raise BadMessage(f"generate takes these settings, as numbers: {', '.join(_SETTINGS)}")
        if not 0 <= settings.get("max_new_tokens", 0) <= self._most_new_tokens:
            raise BadMessage(f"max_new_tokens must be from 0 to {self._most_new_tokens}")
        if "input_ids" not in request.tensors or not request.tensors.keys() <= {"input_ids", "attention_mask"}:
            raise BadMessage("generate takes the inputs input_ids and, for padded rows, attention_mask")
        self._require_few_rows(request)
        settings.setdefault("max_new_tokens", min(self._generator.max_new_tokens, self._most_new_tokens))
        try:
            ids, mask = request.tensors["input_ids"], request.tensors.get("attention_mask")
            return self._generator.stream(ids, attention_mask=mask, **settings)
        except ValueError as error:  # nothing has run yet, so it tells only of the settings
            raise (error if isinstance(error, InputMismatchError) else BadMessage(str(error))) from None

    def with_prompt(self, request: Message, tokens: list[torch.Tensor]) -> Message:
        assert self._generator
        prompt = self._generator.prompt_for(request.tensors["input_ids"])
        return Message({}, {"sequences": torch.cat([prompt, *(token[:, None] for token in tokens)], 1)})

    def _arguments(self, request: Message) -> dict[str, Any]:
        self._require_few_rows(request)
        values = {
            name: value
            for name, value in self._values(request).items()
            if not same_value(value, self._defaults.get(name, ...))
        }
        tensors = {name: tensor.to(self._devices.get(name, "cpu")) for name, tensor in request.tensors.items()}
        # Our client sends a tensor that is passed twice only once.
        repeats = {
            name: tensors.get(str(value["same as"])) for name, value in values.items() if isinstance(value, dict)
        }
        return {**tensors, **values, **repeats}

    def _values(self, request: Message) -> dict[str, Any]:
        parameters = request.parameters
        if protocol.CALL not in parameters:
            values = {name: value for name, value in parameters.items() if name not in _NOT_FOR_THE_MODEL}
            if not all(isinstance(value, bool | int | float | str) for value in values.values()):
                raise BadMessage("a parameter must be a number, a string or a bool")
            return values
        try:
            return {name: _literal(value) for name, value in json.loads(parameters[protocol.CALL]).items()}
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError):
            raise BadMessage(f"{protocol.CALL} is malformed") from None

    def _require_few_rows(self, request: Message) -> None:
        for name, tensor in request.tensors.items():
            if tensor.ndim > 1 and len(tensor) > self._most_rows:
                raise BadMessage(f"{name} has {len(tensor)} rows, and this server takes {self._most_rows} at most")


def _literal(data: Any) -> Any:
    if not isinstance(data, dict) or "same as" in data:
        return data
    if "torch" in data and data["torch"] not in [
        name for name, one in vars(torch).items() if isinstance(one, torch.dtype)
    ]:
        raise ValueError
    return value_of(data)


def _output_names(tree: Any) -> dict[str, int]:
    leaves = leaves_of(tree, "", with_names=True)
    return {
        f"output{path}" if path[:1] in ("", "[") else path: leaf["tensor"] for path, leaf in leaves if "tensor" in leaf
    }


def _described(specs: list[tuple[str, TensorSpec]]) -> list[dict[str, Any]]:
    """A size is -1 if it varies, within a plan or between plans."""
    described: dict[str, dict[str, Any]] = {}
    for name, spec in specs:
        shape = [size if type(size) is int else -1 for size in spec.shape]
        known = described.setdefault(
            name, {"name": name, "datatype": protocol.NAMES.get(getattr(torch, spec.dtype)), "shape": shape}
        )
        if len(known["shape"]) == len(shape):
            known["shape"] = [old if old == new else -1 for old, new in zip(known["shape"], shape, strict=True)]
    return list(described.values())
