#!/usr/bin/env bash
# Puts llama-server, a LiteLLM proxy and a small model in the folder given. Each part is fetched once.
set -euo pipefail
folder=$1
mkdir -p "$folder"

if [ ! -x "$folder/llama/bin/llama-server" ]; then
    command -v micromamba >/dev/null || { echo "Install micromamba: it fetches llama.cpp." >&2; exit 1; }
    micromamba create --quiet --yes --prefix "$folder/llama" --channel conda-forge 'llama.cpp=*=cpu*'
fi

if [ ! -e "$folder/proxy/installed" ]; then
    "${PYTHON:-python3}" -m venv "$folder/proxy"
    "$folder/proxy/bin/pip" install --quiet --disable-pip-version-check 'litellm[proxy]' gguf huggingface_hub
    touch "$folder/proxy/installed"
fi

if [ ! -e "$folder/smol.gguf" ]; then
    "$folder/proxy/bin/python" "$(dirname "$0")/to_gguf.py" HuggingFaceTB/SmolLM2-135M-Instruct "$folder/smol.part"
    mv "$folder/smol.part" "$folder/smol.gguf"
fi
