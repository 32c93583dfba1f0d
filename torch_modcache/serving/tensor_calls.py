"""A packed model as the protocol sees it: tensors and values by name."""

import inspect
import json
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_modcache import huggingface
from torch_modcache.batching.generations import Generation
from torch_modcache.batching.joining import Call
from torch_modcache.errors import InputMismatchError
from torch_modcache.guards.structure import same_value
from torch_modcache.packing.families import Fit
from torch_modcache.packing.matching import closest_match
from torch_modcache.packing.trees import Tree, encode_signature, leaves_of, value_of, with_numbers
from torch_modcache.plan.expressions import evaluate
from torch_modcache.plan.graph import TensorSpec
from torch_modcache.serving import protocol
from torch_modcache.serving.json_answers import BYTES_FOR_A_NUMBER
from torch_modcache.serving.owners import take_owner
from torch_modcache.serving.protocol import BadMessage, Message
from torch_modcache.serving.service import Service

# The parameters that the protocol and Triton's clients use for themselves.
_NOT_FOR_THE_MODEL = ("binary_data_output", "content_type", "priority", "timeout", "generate")
_INPUTS_OF_GENERATE = {*huggingface.PROMPTS, huggingface.MASK}


class Asked(NamedTuple):
    position: int  # among the outputs
    is_json: bool


class TensorCalls:
    def __init__(self, service: Service) -> None:
        self._service, self._limits, self._model = service, service.limits, (model := service.model)
        self._generator = model.generator
        self._plans = [(plan, _by_path(plan.arguments)) for plan in model.entries]
        self._devices = {
            path: plan.router.plan.inputs[leaf["tensor"]].device
            for plan, leaves in self._plans
            for path, leaf in leaves.items()
            if "tensor" in leaf
        }
        self._defaults = {name: one.default for name, one in model.signature.parameters.items()}
        self._required = {name for name, one in model.signature.parameters.items() if _is_required(one)}

    def metadata(self) -> dict[str, Any]:
        inputs, outputs = list[tuple[str, TensorSpec]](), list[tuple[str, TensorSpec]]()
        for packed, leaves in self._plans:
            plan = packed.router.plan
            inputs += [(path, plan.inputs[leaf["tensor"]]) for path, leaf in leaves.items() if "tensor" in leaf]
            specs = packed.output_specs
            outputs += [(name, specs[position]) for name, position in _output_names(packed.result_tree).items()]
        if not self._plans:
            tokens = TensorSpec("int64", "cpu", [-1, -1], [])
            inputs, outputs = [("input_ids", tokens), ("attention_mask", tokens)], [("sequences", tokens)]
            if self._generator and self._generator.config.has_encoder:  # whose input may be audio or an image
                source = self._generator.first_steps()[0].spec_of("source")
                inputs[0] = "input_ids", source._replace(shape=[-1] * len(source.shape))
        own: dict[str, Any] = {"class": self._model.name, "signature": encode_signature(self._model.signature)}
        own |= {"signatures": self._model.signatures(), "generates": bool(self._generator)}
        if text := self._model.text:
            own |= {"chats": text.can_chat, "encodes": bool(text.embedder)}
        if self._generator:
            config = self._generator.config
            own |= {"start_token": config.settings.decoder_start_token_id, "samples": config.settings.do_sample}
            own |= {"is_speech": bool(config.speech)}
        tensors = {"inputs": _described(inputs), "outputs": _described(outputs)}
        return {
            "name": self._service.name,
            "versions": ["1"],
            "platform": "torch_modcache",
            **tensors,
            "parameters": {"modcache": json.dumps(own)},
        }

    def wants_tokens(self, request: Message) -> bool:
        return bool(request.parameters.get("generate", not self._plans and protocol.CALL not in request.parameters))

    def call_for(self, request: Message) -> tuple[Call, dict[str, Asked]]:
        """Whatever can be refused is refused here, before the model runs."""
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
        fit = Fit(plan, match.sizes)
        for path, leaf in next(leaves for one, leaves in self._plans if one is plan).items():
            if "tensor" in leaf and _holds_tokens(plan.router.plan.inputs[leaf["tensor"]]):
                self._limits.require_few_tokens(path, *match.tensors[leaf["tensor"]].shape)
        by_position = {str(position): position for position in range(len(plan.output_specs))}
        asked = self.asked_among(by_position if is_exact else _output_names(plan.result_tree), request)
        self._require_small_answer(fit, asked)
        return Call(fit, match.tensors, [one.position for one in asked.values()]), asked

    def asked_among(self, positions: dict[str, int], request: Message) -> dict[str, Asked]:
        listed = request.fields.get("outputs") or [{"name": name} for name in positions]
        if not (
            isinstance(listed, list) and all(type(one) is dict and str(one.get("name")) in positions for one in listed)
        ):
            raise BadMessage(f"outputs must be a list of objects, each with one of the names {', '.join(positions)}")
        asked, by_default = {}, request.parameters.get("binary_data_output", False)
        for one in listed:
            name, parameters = str(one["name"]), protocol.parameters_of(one)
            if others := [key for key, value in parameters.items() if value and key != "binary_data"]:
                raise BadMessage(f"the parameter {others[0]} of the output {name} is not supported by this server")
            asked[name] = Asked(positions[name], not parameters.get("binary_data", by_default))
        return asked

    def _require_small_answer(self, fit: Fit, asked: dict[str, Asked]) -> None:
        specs, sizes = fit.plan.output_specs, fit.output_bytes()
        self._limits.require_small_answer(sum(sizes), "send fewer or shorter rows")  # the model makes them all
        as_json = sum(fit.count_of(specs[one.position]) * BYTES_FOR_A_NUMBER for one in asked.values() if one.is_json)
        self._limits.require_small_answer(as_json, "ask for binary data, which is smaller")

    def result_of(self, request: Message, call: Call, asked: dict[str, Asked], outputs: list[torch.Tensor]) -> Message:
        fields = {}
        if protocol.CALL in request.parameters:
            plan, sizes = call.fit
            numbers = {int(position): evaluate(one, sizes) for position, one in plan.router.plan.numbers.items()}
            fields = {"parameters": {protocol.RESULT: json.dumps(with_numbers(plan.result_tree, numbers))}}
        return Message(fields, dict(zip(asked, outputs, strict=True)))

    def _may_assume(self, path: str, leaf: Tree) -> bool:
        return "value" in leaf and path.partition(".")[0].partition("[")[0] in self._required

    def generation_for(self, request: Message) -> Generation:
        if self._generator is None:
            raise BadMessage("this model had not generated when it was packed")
        if len(request.tensors.keys() - {huggingface.MASK}) != 1 or request.tensors.keys() - _INPUTS_OF_GENERATE:
            raise BadMessage("generate takes the inputs input_ids and, for padded rows, attention_mask")
        self._require_few_rows(request)
        for name, tensor in request.tensors.items():
            if tensor.ndim == 2 and not tensor.is_floating_point() and not self._generator.config.speech:
                self._limits.require_few_tokens(name, *tensor.shape)
        settings = self._values(request)
        owner = take_owner(settings)
        arguments: dict[str, Any] = {**settings, **request.tensors}
        return Generation(self._service.checked_request(partial(self._generator.request, **arguments), settings), owner)

    def sequences_of(self, job: Generation, columns: list[list[int]]) -> Message:
        head = job.request.head.cpu()
        new = torch.tensor(columns, dtype=torch.long, device="cpu").view(len(columns), len(head))
        return Message({}, {"sequences": torch.cat([head, new.T], 1)})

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
            if tensor.ndim > 1:
                self._limits.require_few_rows(name, len(tensor))


def _holds_tokens(spec: TensorSpec) -> bool:
    return spec.dtype in ("int64", "int32") and len(spec.shape) == 2 and isinstance(spec.shape[1], str)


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
