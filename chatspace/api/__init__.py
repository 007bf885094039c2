"""The API, in OpenAI's dialects and in Anthropic's."""
