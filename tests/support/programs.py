"""A folder with a `.tb` program, its manifest and its Python handlers."""

import json
import shutil
import textwrap
from pathlib import Path

import jalon

EXAMPLES = Path(__file__).resolve().parents[2] / "examples/programs"
TOKEN = "open-sesame-42"
READS = {"kind": "none"}
HEADER = """\
import asyncio, json, os, sys, threading
import jalon

def mark(text):
    with open(os.path.join(os.path.dirname(__file__), "effects"), "a") as file:
        file.write(f"{text}\\n")

def marks():
    with open(os.path.join(os.path.dirname(__file__), "effects")) as file:
        return file.read().splitlines()

def answer(result):
    return {"action": "answer_directly", "result": result}
"""


def writes(retry_mode="none"):
    return {"kind": "external_write", "retry_mode": retry_mode}


def copy_examples(folder):
    shutil.copytree(EXAMPLES, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.jsonl"))


class Workshop:
    def __init__(self, folder):
        self.folder = folder
        self.options = {}
        self.manifest = {"manifest_version": "touba-manifest-v1", "bindings": {}}

    def write(self, name, text):
        (self.folder / name).write_text(text)

    def source(self, text):
        self.write("t.tb", "module t\n" + textwrap.dedent(text))

    def provider(self, text, name="provider.py"):
        self.write(name, (HEADER if name.endswith(".py") else "") + textwrap.dedent(text))
        self.options["agent_decision_provider"] = name

    def handlers(self, text):
        self.write("handlers.py", HEADER + textwrap.dedent(text))

    def bind(self, tool, contract=READS, **binding):
        handler = {"kind": "python", "target": f"handlers.py:{tool.lower()}"}
        self.manifest["bindings"][f"tool:t/{tool}"] = {"handler": handler, "effect_contract": contract} | binding
        self.save_manifest()

    def save_manifest(self, **keys):
        self.manifest |= keys
        self.write("manifest.json", json.dumps(self.manifest))
        self.options["manifest"] = "manifest.json"

    def secret(self, monkeypatch, value=TOKEN):
        monkeypatch.setenv("THE_TOKEN", value)
        secrets = {"TOKEN": {"source": "env", "name": "THE_TOKEN"}}
        self.write("secrets.json", json.dumps({"secrets_version": "touba-secrets-v1", "secrets": secrets}))
        self.options["secrets"] = "secrets.json"

    def call(self, inputs=None, entry=None, **options):
        return jalon.program("t.tb", entry, inputs, **self.options | options)
