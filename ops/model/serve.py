"""Serve SmolLM2 on loopback, as an OpenAI-compatible server that needs no key: serve.py CACHE_FOLDER

Start it with `ops/dev model`. It prints its base URL once it is ready, and stops when its stdin closes, so that it
cannot outlive its caller. llama.cpp's own token counts are at /metrics.
"""

import os
import socket
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import xllamacpp
from convert import convert

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
SLOTS = 4


def fetch(cache: Path) -> Path:
    model = cache / "smollm2-135m-instruct.gguf"
    if model.exists():
        return model
    print(f"Downloading {REPOSITORY} (260 MB, once) to {cache}", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        try:
            for name in FILES:
                huggingface_hub.hf_hub_download(REPOSITORY, name, local_dir=scratch)
        except Exception as error:  # the hub's client raises several unrelated kinds
            sys.exit(f"Cannot download {REPOSITORY}: {type(error).__name__}")
        unfinished = Path(scratch, model.name)
        convert(Path(scratch), unfinished)
        unfinished.replace(model)
    return model


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def main() -> None:
    params = xllamacpp.CommonParams()
    params.model.path = str(fetch(Path(sys.argv[1])))
    params.hostnames = ["127.0.0.1"]
    params.port = free_port()
    params.n_parallel = SLOTS
    params.n_ctx = SLOTS * 2048
    # Its threads spin as they wait for each other, which is ruinous when they share a core with the workers.
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = min(max((os.cpu_count() or 1) // 2, 1), 4)
    params.endpoint_metrics = True
    params.verbosity = 1  # errors only
    server = xllamacpp.Server(params)  # noqa: F841 (it serves for as long as it is referenced)
    print(f"http://127.0.0.1:{params.port}/v1", flush=True)
    try:
        sys.stdin.read()
    finally:
        os._exit(0)  # llama.cpp's own shutdown would wait for open streams


if __name__ == "__main__":
    main()
