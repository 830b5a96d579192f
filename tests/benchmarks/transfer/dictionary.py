"""Real text: the Collaborative International Dictionary of English, from Debian's `dict-gcide`."""

import collections
import functools
import gzip
import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from lopt.datasets import Dataset
from lopt.datasets.arrays import split_sizes
from lopt.datasets.files import from_string

FILE = Path("/usr/share/dictd/gcide.dict.dz")
SUBJECTS = "Zool.", "Bot.", "Chem.", "Med.", "Anat.", "Naut.", "Law", "Mus."


@functools.cache
def paragraphs():
    """The entries' paragraphs, shuffled, without pronunciations, sources or line breaks."""
    if not FILE.exists():
        raise SystemExit(f"{FILE} is missing. Install Debian's package `dict-gcide`.")
    text = gzip.decompress(FILE.read_bytes()).decode("ascii", "ignore")
    cleaned = (re.sub(r"\\[^\\]*\\|\[[^\]]*\]|[{}]", "", x) for x in text.split("\n\n"))
    found = [" ".join(paragraph.split()) for paragraph in cleaned if len(paragraph) > 40]
    return [found[index] for index in np.random.RandomState(0).permutation(len(found))]


def characters():
    return from_string("\n".join(paragraphs()[:60_000]))


def _split_words(text):
    return re.findall(r"[a-z]+|[,.;]", text.lower())


def _number_words(words, vocabulary):
    """Numbers the commonest words from 1. Any other is to be 0."""
    common = collections.Counter(words).most_common(vocabulary - 1)
    return {word: number for number, (word, _) in enumerate(common, 1)}


def words(vocabulary):
    text = _split_words(" ".join(paragraphs()[:100_000]))
    index = _number_words(text, vocabulary)
    tokens = jnp.asarray([index.get(word, 0) for word in text])
    return Dataset(tokens[:-1], tokens[1:], split_sizes(len(text) - 1, 0.1, 0.1), ("", *index))


def definitions_by_subject():
    """Definitions that the dictionary marks with one of `SUBJECTS`, and each one's subject."""
    mark = re.compile(rf"\(({'|'.join(map(re.escape, SUBJECTS))})\) (.{{30,}})")
    found = [match for paragraph in paragraphs() if (match := mark.search(paragraph))]
    return [match[2] for match in found], np.array([SUBJECTS.index(match[1]) for match in found])


def bags_of_words(texts, vocabulary, length):
    """The numbers of each text's first words, padded with 0."""
    texts = [_split_words(text)[:length] for text in texts]
    index = _number_words((word for text in texts for word in text), vocabulary)
    return np.array(
        [[index.get(x, 0) for x in text] + [0] * (length - len(text)) for text in texts]
    )


def definitions_by_part_of_speech(vocabulary, length):
    """The words of a definition, and the part of speech of what it defines."""
    parts = "n.", "a.", "v. t.", "v. i.", "adv."
    mark = re.compile(rf"^\S+ , ({'|'.join(map(re.escape, parts))}) (.{{20,}})")
    found = [match for paragraph in paragraphs() if (match := mark.search(paragraph))]
    x = bags_of_words([match[2] for match in found], vocabulary, length)
    y = [parts.index(match[1]) for match in found]
    return Dataset(jnp.asarray(x), jnp.asarray(y), split_sizes(len(y), 0.1, 0.1), parts)
