"""A site's side of training."""
