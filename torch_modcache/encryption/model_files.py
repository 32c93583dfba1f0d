"""Which of a folder's files transformers, diffusers, sentence-transformers and PEFT read when they load a model.

Only known names count, and what those files refer to, since a training folder also holds secrets under any name.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from torch_modcache.encryption.checkpoints import INDEX, shards_of

_ROOT = PurePosixPath()
_WEIGHTS = re.compile(
    r"(model|pytorch_model|diffusion_pytorch_model|adapter_model|adapter|learned_embeds"
    r"|pytorch_lora_weights|pytorch_custom_diffusion_weights)"
    r"(\.[\w-]+)?\.(safetensors|bin)(\.index(\.[\w-]+)?\.json)?"  # the optional parts are variants, such as fp16
)
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
_PIPELINE_CONFIGS = ("model_index.json", "modular_model_index.json")
_MODEL_CONFIGS = ("config.json", "modules.json", *_PIPELINE_CONFIGS)
_PROCESSOR_CONFIGS = (
    *("tokenizer_config.json", "preprocessor_config.json", "processor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
_CONFIGS = (*_MODEL_CONFIGS, *_PROCESSOR_CONFIGS, "adapter_config.json", "router_config.json")  # may name other files
_SETTINGS = re.compile(
    r"(generation|scheduler|guider|quantize|quantization|quant|hf_quant|sentence_[a-z-]+"
    r"|cnn|lstm|wordembedding|phrasetokenizer|whitespacetokenizer)_config\.json"
    r"|config_sentence_transformers\.json|chat_template\.(jinja|json)"
)
_VOCABULARIES = re.compile(
    r"(tokenizer(\.[\d.]+)?|(entity_|target_)?vocab|vocab-(src|tgt)|added_tokens|special_tokens_map|tekken"
    r"|normalizer|byte_maps|emoji|word_pronunciation|word_shape|idf)\.json"
    r"|(vocab|merges|dict)\.txt|bpe\.codes|prophetnet\.tokenizer|(source|target)\.spm|[\w-]+\.tiktoken"
    r"|(tokenizer|tiktoken|spiece|spm|spm_char|sentencepiece(\.bpe)?)\.model(\.v\d+)?"
)
_TRAINING_STATE = ("trainer_state.json", "optimizer.pt", "optimizer.bin", "scheduler.pt", "random_states_0.pkl")
_TRAINING_FOLDER = re.compile(r"(tmp-)?checkpoint[-_]\d+|global_step\d+")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.([\w.]*)\s+import\s+(\([^)]*\)|.*)", re.MULTILINE)


def needed_files(files: Mapping[str, Path]) -> set[str]:
    """`files` has every file of the folder, by its name there."""
    return {path.as_posix() for path in _Layout(files).needed_in(_ROOT, inside_a_model=False)}


def is_weights(name: str) -> bool:
    return name.endswith(".safetensors") or bool(_WEIGHTS.fullmatch(PurePosixPath(name).name))


class _Layout:
    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = {PurePosixPath(name): path for name, path in files.items()}
        self._names: dict[PurePosixPath, set[str]] = {}  # of the files and folders in each folder
        for file in self._files:
            for path in (file, *file.parents[:-1]):
                self._names.setdefault(path.parent, set()).add(path.name)

    def needed_in(self, folder: PurePosixPath, inside_a_model: bool, is_named: bool = True) -> Iterator[PurePosixPath]:
        """`is_named`: the user or a config has named this folder. Otherwise it must show what it is."""
        names = self._names.get(folder, set())
        weights = list(self._weights_in(folder))
        has_model = any(name in names for name in _MODEL_CONFIGS)
        is_adapter = "adapter_config.json" in names and bool(weights)
        # Inside a model, another one is a backup or a teacher. Otherwise the folder is a collection of models.
        is_model = has_model and not inside_a_model and (bool(weights) or "config.json" not in names)
        is_processor = any(name in names for name in _PROCESSOR_CONFIGS) and not (has_model and weights)
        parts: set[PurePosixPath] = set()
        if is_named or is_adapter or is_model or is_processor:
            references = list(self._references_in(folder))
            parts = {one for one in references if one in self._names and folder in one.parents}
            yield from weights
            yield from self._settings_in(folder)
            yield from self._with_imports([one for one in references if one in self._files])
            inside_a_model = inside_a_model or is_adapter or has_model or bool(weights)
        elif inside_a_model and has_model:
            return
        for part in parts:
            yield from self.needed_in(part, inside_a_model)
        for child in (folder / name for name in names):
            if child in self._names and child not in parts and not self._is_private(child):
                yield from self.needed_in(child, inside_a_model, is_named=False)

    def _is_private(self, folder: PurePosixPath) -> bool:
        is_checkpoint = _TRAINING_FOLDER.fullmatch(folder.name) or not self._names[folder].isdisjoint(_TRAINING_STATE)
        return folder.name.startswith(".") or bool(is_checkpoint)

    def _files_in(self, folder: PurePosixPath) -> list[PurePosixPath]:
        return [folder / name for name in self._names.get(folder, ()) if folder / name in self._files]

    def _settings_in(self, folder: PurePosixPath) -> Iterator[PurePosixPath]:
        for file in self._files_in(folder):
            if file.name in _CONFIGS or _SETTINGS.fullmatch(file.name) or _VOCABULARIES.fullmatch(file.name):
                yield file
        yield from (file for file in self._files_in(folder / "additional_chat_templates") if file.suffix == ".jinja")

    def _weights_in(self, folder: PurePosixPath) -> Iterator[PurePosixPath]:
        """Shards count only if an index lists them, and a pickle only if there is no safetensors file for it."""
        files = self._files_in(folder)
        named = self._json(folder / "config.json", dict).get("transformers_weights")
        found = [one for one in files if one.name == named or _WEIGHTS.fullmatch(one.name)]
        found = [one for one in found if not _SHARD.search(one.name)]
        safe = {_kind_of_weights(one) for one in found if ".safetensors" in one.suffixes}
        for file in found:
            if ".safetensors" in file.suffixes or _kind_of_weights(file) not in safe:
                yield file
                if file.suffix == ".json":
                    shards = {folder / shard.name for shard in shards_of(self._files[file]).values()}
                    yield from shards.intersection(files)

    def _references_in(self, folder: PurePosixPath) -> Iterator[PurePosixPath]:
        """The sub-folders and Python files that its configs name. Those of installed libraries do not exist here."""
        for name in _CONFIGS:
            config = self._json(folder / name, dict)
            classes = [config.get("auto_map"), config.get("custom_pipelines")]
            yield from (_file_of_class(folder, one) for one in _texts_in(classes))
            if name in ("config.json", "router_config.json") and "structure" in config:  # a Router
                for part, kind in _items_of(config.get("types")):
                    yield from (folder / part, _file_of_class(folder, str(kind)))
            if name in _PIPELINE_CONFIGS:
                for part, entry in config.items():
                    if isinstance(entry, list) and entry and isinstance(module := entry[0], str):
                        yield from (folder / part, folder / part / f"{module}.py", folder / f"{module}.py")
        for layer in self._json(folder / "modules.json", list):
            if isinstance(layer, dict):
                yield from (folder / str(layer.get("path")), _file_of_class(folder, str(layer.get("type"))))
        yield from (folder / "custom_generate" / name for name in ("generate.py", "requirements.txt"))

    def _with_imports(self, sources: list[PurePosixPath]) -> set[PurePosixPath]:
        """As transformers does, this follows relative imports only."""
        found: set[PurePosixPath] = set()
        while sources:
            if (source := sources.pop()) in self._files and source not in found:
                found.add(source)
                for module, names in _RELATIVE_IMPORT.findall(self._files[source].read_text("utf-8", "replace")):
                    modules = [module] if module else re.findall(r"\w+", names)
                    sources += [source.parent / f"{one.replace('.', '/')}.py" for one in modules]
        return found

    def _json(self, file: PurePosixPath, kind: type) -> Any:
        try:
            value = json.loads(self._files[file].read_bytes()) if file in self._files else None
        except (ValueError, OSError):  # it names nothing, and is reported if it is taken
            value = None
        return value if isinstance(value, kind) else kind()


def _kind_of_weights(file: PurePosixPath) -> frozenset[str]:
    """The same for one model's weights in either format, whether sharded or not."""
    return frozenset(file.name.removeprefix("pytorch_").split(".")) - {"safetensors", "bin", *INDEX.split(".")}


def _file_of_class(folder: PurePosixPath, reference: str) -> PurePosixPath:
    """A reference is `module.Class`, and may start with the name of a repository and two dashes."""
    return folder / f"{reference.rpartition('--')[2].rpartition('.')[0].replace('.', '/')}.py"


def _items_of(value: Any) -> list[tuple[str, Any]]:
    return list(value.items()) if isinstance(value, dict) else []


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
