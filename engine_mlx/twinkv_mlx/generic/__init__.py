"""Any other text model that mlx-lm loads, through its own forward pass and its own caches.

A plain `KVCache` can be trimmed anywhere, so those caches make up a sequence. Every other kind,
such as a sliding window or a state-space layer's, is copied whole into a checkpoint.
"""
