"""A packed model as the protocol sees it: tensors and values by name."""

import inspect
import itertools
import json
from collections.abc import Iterator
from typing import Any

import torch

from torch_modcache import huggingface
from torch_modcache.errors import InputMismatchError
from torch_modcache.generation.generator import Request
from torch_modcache.guards.structure import Flattened, same_value
from torch_modcache.packing.matching import closest_match
from torch_modcache.packing.reader import PackedModel
from torch_modcache.packing.trees import Tree, encode_signature, leaves_of, tree_of, value_of
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.serving import protocol
from torch_modcache.serving.protocol import BadMessage, Message

# The parameters that the protocol and Triton's clients use for themselves.
_NOT_FOR_THE_MODEL = ("binary_data_output", "content_type", "priority", "timeout", "generate")
_INPUTS_OF_GENERATE = {*huggingface.PROMPTS, huggingface.MASK}


class Service:
    def __init__(self, model: PackedModel, name: str, most_rows: int, most_new_tokens: int) -> None:
        self.name, self._model, self._generator = name, model, model._generator
        self._most_rows, self._most_new_tokens = most_rows, most_new_tokens
        self._plans = [(plan, _by_path(plan.arguments)) for plan in model._entries]
        self._devices = {
            path: plan.router.plan.inputs[leaf["tensor"]].device
            for plan, leaves in self._plans
            for path, leaf in leaves.items()
            if "tensor" in leaf
        }
        self._defaults = {name: one.default for name, one in model.__signature__.parameters.items()}
        self._required = {name for name, one in model.__signature__.parameters.items() if _is_required(one)}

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
            if self._generator and self._generator.config.has_encoder:  # whose input may be audio or an image
                source = self._generator.first_steps()[0].spec_of("source")
                inputs[0] = "input_ids", source._replace(shape=[-1] * len(source.shape))
        own: dict[str, Any] = {"class": self._model._name, "signature": encode_signature(self._model.__signature__)}
        own |= {"signatures": self._model.signatures(), "generates": bool(self._generator)}
        if self._generator:
            config = self._generator.config
            own |= {"start_token": config.settings.decoder_start_token_id, "samples": config.settings.do_sample}
            own |= {"is_speech": bool(config.speech)}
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
        if not is_exact:  # other clients may leave out a value that has no default and has only ever been one thing
            fixed = [
                {path: leaf for path, leaf in leaves.items() if path not in given and self._may_assume(path, leaf)}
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

    def _may_assume(self, path: str, leaf: Tree) -> bool:
        return "value" in leaf and path.partition(".")[0].partition("[")[0] in self._required

    def tokens(self, request: Message) -> Iterator[torch.Tensor]:
        checked = self._generation(request)
        assert self._generator
        return itertools.islice(self._generator.tokens(checked), self._most_new_tokens)

    def with_prompt(self, request: Message, tokens: list[torch.Tensor]) -> Message:
        columns = [self._generation(request).head, *(token[:, None] for token in tokens)]
        return Message({}, {"sequences": torch.cat(columns, 1)})

    def _generation(self, request: Message) -> Request:
        if self._generator is None:
            raise BadMessage("this model had not generated when it was packed")
        if len(request.tensors.keys() - {huggingface.MASK}) != 1 or request.tensors.keys() - _INPUTS_OF_GENERATE:
            raise BadMessage("generate takes the inputs input_ids and, for padded rows, attention_mask")
        self._require_few_rows(request)
        settings = self._values(request)
        if (seed := settings.get("seed")) is not None and not (type(seed) is int and -(2**63) <= seed < 2**64):
            raise BadMessage("seed must be a whole number of 64 bits")
        arguments: dict[str, Any] = {**settings, **request.tensors}
        try:
            checked = self._generator.request(**arguments)
        except (ValueError, TypeError) as error:  # nothing has run yet, so it tells only of the settings
            raise (error if isinstance(error, InputMismatchError) else BadMessage(str(error))) from None
        has_own_length = any(settings.get(name) is not None for name in ("max_new_tokens", "max_length"))
        if has_own_length and checked.lengths.most - checked.lengths.prompt > self._most_new_tokens:
            raise BadMessage(f"max_new_tokens must be from 0 to {self._most_new_tokens}, and max_length likewise")
        return checked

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
            name: tensors.get(str(value["same as"]))
            for name, value in values.items()
            if isinstance(value, dict) and value
        }
        return {**tensors, **values, **repeats}

    def _values(self, request: Message) -> dict[str, Any]:
        parameters = request.parameters
        if protocol.CALL not in parameters:
            values = {name: value for name, value in parameters.items() if name not in _NOT_FOR_THE_MODEL}
            if any(isinstance(value, dict) for value in values.values()):
                raise BadMessage("a parameter must be a number, a string, a bool, a list or null")
            return values
        try:
            return {name: _literal(value) for name, value in json.loads(parameters[protocol.CALL]).items()}
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError):
            raise BadMessage(f"{protocol.CALL} is malformed") from None

    def _require_few_rows(self, request: Message) -> None:
        for name, tensor in request.tensors.items():
            if tensor.ndim > 1 and len(tensor) > self._most_rows:
                raise BadMessage(f"{name} has {len(tensor)} rows, and this server takes {self._most_rows} at most")


def _is_required(parameter: inspect.Parameter) -> bool:
    is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return is_named and parameter.default is parameter.empty


def _by_path(arguments: dict[str, Tree]) -> dict[str, Tree]:
    """An empty list or dict stays, since a call that leaves it out means something else."""
    leaves: dict[str, Tree] = {}
    for name, tree in arguments.items():
        leaves |= dict(leaves_of(tree, name)) or {name: tree}
    return leaves


def _literal(data: Any) -> Any:
    if not isinstance(data, dict) or not data or "same as" in data:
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
