#!/usr/bin/env python3
"""Ask a server a question, and print the answer as it comes. Needs the `openai` package."""

import argparse
from pathlib import Path

from openai import OpenAI

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question")
parser.add_argument("--document", type=Path, help="a UTF-8 text file to put before the question")
parser.add_argument("--max-tokens", type=int, default=256)
parser.add_argument("--url", default="http://127.0.0.1:8000")
options = parser.parse_args()

# With the document first, later questions about it find it in the prefix cache.
document = options.document.read_text("utf-8") + "\n\n" if options.document else ""
client = OpenAI(base_url=f"{options.url}/v1", api_key="unused")
stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": document + options.question}],
    max_tokens=options.max_tokens,
    temperature=0,
    stream=True,
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
