"""The WebSocket layer. No other package imports `websockets`."""
