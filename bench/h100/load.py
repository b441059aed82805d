"""What a step works on, which its compiled programs do not say."""

from typing import NamedTuple


class Load(NamedTuple):
    rows: int
    context: int  # the tokens that each row has cached
    experts: float  # how many a layer's tokens are expected to choose, if they choose evenly
