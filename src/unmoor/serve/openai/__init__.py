"""OpenAI's API, over the models of a registry."""

from unmoor.serve.openai.endpoints import routes

__all__ = ["routes"]
