"""Reads a model's output as it arrives: reasoning, text, and tool calls in each dialect."""
