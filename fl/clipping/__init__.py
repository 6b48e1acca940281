"""Per-record clipping for any torch model, without a gradient for each record where a layer allows it."""
