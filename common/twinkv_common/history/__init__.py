"""From a conversation to the tokens that the model sees, and the record of each turn."""
