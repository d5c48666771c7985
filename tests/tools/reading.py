"""A tiny tokenizer, and a reader that answers the questions of `eval` without a model."""

import re
from functools import cache

import tokenizers
import transformers

from nsa_backend._tools.text import paragraphs


@cache
def tiny_tokenizer():
    """512 tokens. A text begins with <s>."""
    bytes_ = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>"]
    bytes_.train_from_iterator(paragraphs(), 512, special_tokens=special, show_progress=False)
    inner = tokenizers.Tokenizer.from_str(bytes_.to_str())
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")


def look_up(text):
    """Answers the question that ends the text, by reading the rest."""
    document, subject = re.fullmatch(r"(?s)(.*)\nAnswer: The (.*) is", text).groups()
    if not subject.startswith("numeric value of "):
        (code,) = re.findall(rf"The {subject} is (\d+)\.", document)
        return code
    copy = re.search(rf"Let {subject.split()[-1]} = (\w+)\.", document)
    (code,) = re.findall(rf"Let {copy[1]} = (\d+)\.", document[: copy.start()])
    return code
