"""Ray's token for all tests of a process. Ray caches the first that it reads, and without one writes to the home."""

import secrets

RAY_AUTH_TOKEN = secrets.token_hex(32)
