"""Wire APIs: thin translators to one `Conversation` and from one stream of reply events."""
