"""`twinkv bench`: speed over HTTP, against any OpenAI-compatible server."""
