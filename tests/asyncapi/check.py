"""Check generated documents with the official AsyncAPI parser. Needs Node and npm.

Usage: python tests/asyncapi/check.py [FOLDER]

The parser is installed in FOLDER, or else in a temporary one.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from routers import ROUTERS

import backline

PARSER = "@asyncapi/parser@3"


def parser_errors(documents, folder):
    flags = [
        "--no-save",
        "--no-package-lock",
        "--no-audit",
        "--no-fund",
        "--ignore-scripts",
        "--loglevel=error",
    ]
    subprocess.run(["npm", "install", "--prefix", folder, *flags, PARSER], check=True)
    parsed = subprocess.run(
        ["node", Path(__file__).with_name("parse.cjs")],
        input=json.dumps(documents).encode(),
        stdout=subprocess.PIPE,
        env={**os.environ, "NODE_PATH": str(Path(folder, "node_modules").resolve())},
        check=True,
    )
    return json.loads(parsed.stdout)


def main():
    documents = {name: backline.generate_asyncapi(r, description=name) for name, r in ROUTERS.items()}
    # A parser that found no fault in this one would prove nothing about the others.
    broken = backline.generate_asyncapi(ROUTERS["unions"])
    broken["components"]["schemas"]["Created"]["type"] = "no such type"
    with tempfile.TemporaryDirectory() as scratch:
        errors = parser_errors({**documents, "broken": broken}, sys.argv[1] if sys.argv[1:] else scratch)
    if not errors.pop("broken"):
        sys.exit("the parser accepted a document that was broken on purpose")
    for name, found in errors.items():
        print(f"{name}: {len(found)} errors", *found, sep="\n  ")
    sys.exit(any(errors.values()))


if __name__ == "__main__":
    main()
