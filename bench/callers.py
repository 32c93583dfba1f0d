"""Many callers of a server at once. They share its cores, so they are kept light: one thread, and plain aiohttp."""

import asyncio
import base64
import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import numpy
import orjson


@contextlib.contextmanager
def served(path, key, *options):
    """On a loopback port. The log goes to a file beside the model."""
    command = [sys.executable, "-m", "torch_modcache", "serve", path, "--key-file", key, "--listen", "127.0.0.1:0"]
    with (
        path.with_suffix(".log").open("w") as log,
        subprocess.Popen([*command, *options], stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield process, process.stdout.readline().strip().removesuffix(".").partition(" at ")[2]
        finally:
            process.terminate()


def resident_megabytes(process):
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1e3


def in_parallel(address, clients, ask, items):
    """Each client takes the next item when it has its answer. Returns the answers, and the seconds for them all."""

    async def run():
        answers, remaining = [None] * len(items), iter(enumerate(items))

        async def client():
            for position, item in remaining:
                answers[position] = await ask(session, item)

        async with aiohttp.ClientSession(f"http://{address}") as session:
            start = time.perf_counter()
            await asyncio.gather(*(client() for _ in range(clients)))
            return answers, time.perf_counter() - start

    return asyncio.run(run())


def post(session, path, body):
    return session.post(path, data=orjson.dumps(body), headers={"Content-Type": "application/json"})


async def embedding(session, text):
    async with post(session, "/v1/embeddings", {"input": text, "encoding_format": "base64"}) as response:
        response.raise_for_status()
        return vector_in(await response.read())


async def streamed_chat(session, body):
    """The reply, and the number of its tokens."""
    body, text, tokens = {**body, "stream": True, "stream_options": {"include_usage": True}}, "", None
    async with post(session, "/v1/chat/completions", body) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = orjson.loads(line[6:])
                text += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
                tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    return text, tokens


def embeddings_from_bare_clients(address, clients, texts):
    """As `in_parallel` with `embedding`, but with no HTTP library, which would take from the server's cores."""

    async def run():
        answers, remaining = [None] * len(texts), iter(enumerate(texts))

        async def client():
            reader, writer = await asyncio.open_connection(*address.split(":"))
            for position, text in remaining:
                body = orjson.dumps({"input": text, "encoding_format": "base64"})
                writer.write(
                    b"POST /v1/embeddings HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
                )
                length = re.search(rb"Content-Length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
                answers[position] = await reader.readexactly(int(length))
            writer.close()

        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        seconds = time.perf_counter() - start
        return list(map(vector_in, answers)), seconds

    return asyncio.run(run())


def vector_in(answer):
    return numpy.frombuffer(base64.b64decode(orjson.loads(answer)["data"][0]["embedding"]), numpy.float32)
