"""Encoding many short messages leaves nothing behind in the tokenizers library."""

import subprocess
import sys

from tests.support.models import HYBRID

# In a process of its own, where no memory that other tests freed can hide the growth.
ENCODE = """
import sys, psutil
from pathlib import Path
from twinkv_server.tokenizing.vocabularies import load_vocabulary
vocabulary = load_vocabulary(Path(sys.argv[1]), {})
vocabulary.encode("", "Hello.")
before = psutil.Process().memory_info().rss
for number in range(8000):
    vocabulary.encode("", f"{number} " + "Thank you. " * 15)
print((psutil.Process().memory_info().rss - before) >> 20)
"""


def test_a_vocabulary_that_splits_no_words_does_not_keep_every_message():
    grown_mib = subprocess.check_output([sys.executable, "-c", ENCODE, HYBRID])
    assert int(grown_mib) < 5
