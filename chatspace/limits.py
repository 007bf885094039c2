"""The most that one request may ask for, on the page and on the API alike."""

BODY_BYTES = 8 * 2**20
UPLOAD_BYTES = 10 * 2**20
MESSAGES = 2000
STOP_STRINGS = 16
STOP_STRING_LENGTH = 256
REPLY_TOKENS = 8192
