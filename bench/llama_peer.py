"""llama.cpp as a peer, through the bindings of llama-cpp-python. `make bench` builds that for this processor."""

import contextlib
import ctypes
import http.client
import json
import socket
import subprocess
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy
import torch

SERVER = Path(__file__).parents[1] / "build/llama/bin/llama-server"
FILE_TYPES = {"Q8_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "Q4_0": llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0}


def write_gguf(model, path, tokenizer):
    """In F16. Only a server needs a `tokenizer`, since the other benchmarks pass token numbers."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("gpt2" if tokenizer else "none")
    if tokenizer:
        add_vocabulary(writer, tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers the two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = weight.detach().to(torch.float16 if weight.ndim > 1 else torch.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_vocabulary(writer, tokenizer):
    """SmolLM2's."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    special = {one["id"] for one in definition["added_tokens"]}
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if token in special else kinds.NORMAL for token in range(len(tokenizer))])
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


@contextlib.contextmanager
def llama_server(path, slots, flash_attention):
    """Yields its address on loopback, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = {"model": path, "host": "127.0.0.1", "port": port, "parallel": slots, "ctx-size": 1024 * slots}
    options |= {"threads": torch.get_num_threads(), "flash-attn": flash_attention}
    command = [SERVER, "--offline", *(str(word) for name, value in options.items() for word in (f"--{name}", value))]
    with path.with_suffix(".log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not is_ready(port):
                assert process.poll() is None, path.with_suffix(".log").read_text()
                time.sleep(0.1)
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


def is_ready(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


def gguf_of(model, file_type, folder, tokenizer=None):
    """The folder is for this model alone."""
    plain, path = folder / "F16.gguf", folder / f"{file_type}.gguf"
    if not plain.exists():
        write_gguf(model, plain, tokenizer)
    if not path.exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = FILE_TYPES[file_type]
        assert not llama_cpp.llama_model_quantize(bytes(plain), bytes(path), ctypes.byref(settings))
    return path


class Llama:
    def __init__(self, path, batch, length, flash_attention):
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = batch * (length + 256)
        settings.n_seq_max, settings.flash_attn_type = batch, int(flash_attention)
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        self._batch = llama_cpp.llama_batch_init(settings.n_batch, 0, 1)
        self._words = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    def close(self):
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def logits(self, rows, start=0, for_every_token=False):
        if not start:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch, count, wanted = self._batch, 0, 0
        for sequence, row in enumerate(rows):
            for position, token in enumerate(row):
                batch.token[count], batch.pos[count], batch.n_seq_id[count] = token, start + position, 1
                batch.seq_id[count][0] = sequence
                batch.logits[count] = is_wanted = for_every_token or position == len(row) - 1
                count, wanted = count + 1, wanted + is_wanted
        batch.n_tokens = count
        assert not llama_cpp.llama_decode(self._context, batch)
        return numpy.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (wanted, self._words))

    def token_times(self, ids, tokens):
        """The start, and when each greedy token is known."""
        rows, start, times = ids.tolist(), 0, [time.perf_counter()]
        for _ in range(tokens):
            chosen = self.logits(rows, start).argmax(1)
            rows, start = chosen[:, None].tolist(), start + len(rows[0])
            times.append(time.perf_counter())
        return times
