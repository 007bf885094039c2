"""Chats as they are stored, exported, imported and rated."""
