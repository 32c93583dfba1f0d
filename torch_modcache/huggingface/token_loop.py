"""What we know of the loop in which transformers chooses one token after another, greedily or by sampling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

LOOP, UPDATE = "_sample", "_update_model_kwargs_for_generation"
STREAMER, CRITERIA = "streamer", "stopping_criteria"
_GENERATION = "transformers.generation"
# These look at nothing but the tokens and their scores, and call no code of the user's.
_STANDARD_PROCESSORS = {
    *("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor", "ExponentialDecayLengthPenalty"),
    *("TemperatureLogitsWarper", "TopPLogitsWarper", "TopKLogitsWarper", "TopHLogitsWarper", "MinPLogitsWarper"),
    *("TypicalLogitsWarper", "EpsilonLogitsWarper", "EtaLogitsWarper", "LogitNormalization"),
    *("RepetitionPenaltyLogitsProcessor", "EncoderRepetitionPenaltyLogitsProcessor", "InfNanRemoveLogitsProcessor"),
    *("NoRepeatNGramLogitsProcessor", "EncoderNoRepeatNGramLogitsProcessor", "WhisperTimeStampLogitsProcessor"),
    *("SequenceBiasLogitsProcessor", "NoBadWordsLogitsProcessor"),
    *("ForcedBOSTokenLogitsProcessor", "ForcedEOSTokenLogitsProcessor"),
    *("SuppressTokensLogitsProcessor", "SuppressTokensAtBeginLogitsProcessor"),
}
_STANDARD_CRITERIA = {"MaxLengthCriteria", "MaxTimeCriteria", "StopStringCriteria", "EosTokenCriteria"}
_STANDARD_STREAMERS = {"TextStreamer", "TextIteratorStreamer", "AsyncTextIteratorStreamer"}
_COLLECTED = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


class Endings:
    """Tells where the stopping criteria must be asked. After any other token they would let each row go on."""

    def __init__(self, criteria: Any) -> None:
        self._limits = [one for one in criteria if type(one).__name__ == "MaxLengthCriteria"]
        ends = [one for one in criteria if type(one).__name__ == "EosTokenCriteria"]
        self._tokens = {token for one in ends for token in one.eos_token_id.flatten().tolist()}
        self._has_others = len(self._limits) + len(ends) < len(criteria)

    def may_come(self, length: int, tokens: list[int]) -> bool:
        """The `tokens` are the last of rows of this length."""
        for limit in self._limits:  # which warns once the model has run out of positions
            if length >= limit.max_length or length > (limit.max_position_embeddings or length):
                return True
        return self._has_others or not self._tokens.isdisjoint(tokens)


class Loop(NamedTuple):
    """The arguments of one."""

    processors: Any
    criteria: Any
    streamer: Any
    do_sample: bool
    filler: torch.Tensor | None  # for the rows that have ended


def standard_loop(model: torch.nn.Module, kwargs: dict[str, Any], original_of: Callable[[Any], Any]) -> Loop | None:
    """None if the model has a loop of its own, or if this one does more than choose tokens by the usual rules.

    `original_of` gives the processor that one of ours stands for.
    """
    methods = (LOOP, UPDATE, "prepare_inputs_for_generation", "_has_unfinished_sequences")
    if any(getattr(getattr(model, name, None), "__module__", None) != f"{_GENERATION}.utils" for name in methods):
        return None
    processors, criteria, config = map(kwargs.get, ("logits_processor", CRITERIA, "generation_config"))
    if processors is None or criteria is None or config is None or kwargs.get("synced_gpus"):
        return None
    if config.return_dict_in_generate and any(getattr(config, name) for name in _COLLECTED):
        return None
    if not (
        all(_is_among(one, _STANDARD_PROCESSORS) for one in map(original_of, processors))
        and all(_is_among(one, _STANDARD_CRITERIA) for one in criteria)
        and _is_among(processors, {"LogitsProcessorList"})
        and _is_among(criteria, {"StoppingCriteriaList"})
    ):
        return None
    has_end_tokens = any(hasattr(one, "eos_token_id") for one in criteria)
    filler = config._pad_token_tensor if has_end_tokens else None
    return Loop(processors, criteria, kwargs.get(STREAMER), bool(config.do_sample), filler)


def is_standard_streamer(streamer: Any) -> bool:
    """Whether it runs only transformers' own code for a token."""
    if streamer is None or not _is_among(streamer, _STANDARD_STREAMERS):
        return streamer is None
    methods = streamer.put, streamer.on_finalized_text, getattr(streamer.tokenizer, "decode", None)
    return all(str(getattr(method, "__module__", "")).startswith("transformers.") for method in methods)


def _is_among(value: Any, names: set[str]) -> bool:
    return type(value).__name__ in names and type(value).__module__.rpartition(".")[0] == _GENERATION


def note_tokens(model: Any, arguments: dict[str, Any], count: int) -> None:
    """Lengthens the mask and the positions that the loop keeps among its `arguments`."""
    for _ in range(count):  # older versions take a count, and lengthen the mask by one
        getattr(model, UPDATE)({}, arguments, is_encoder_decoder=model.config.is_encoder_decoder)
