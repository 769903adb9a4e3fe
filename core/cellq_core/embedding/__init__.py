"""Sentence embeddings, for gateways and jobs. Nothing heavy is imported until a text is first embedded."""
