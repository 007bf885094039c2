"""The openai engine: a chat page in front of any OpenAI-compatible server."""
