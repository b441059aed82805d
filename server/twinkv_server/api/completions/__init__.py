"""OpenAI's `/v1/completions`: a bare prompt, in which control strings are control tokens."""
