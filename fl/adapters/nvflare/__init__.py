"""Secure aggregation and client-level DP for NVFlare's FedAvg, enforced by each site (docs/nvflare.md)."""

from secagg.fl.adapters.nvflare.recipe import add_secure_aggregation
from secagg.fl.adapters.nvflare.simulation import SecureSimEnv
from secagg.fl.adapters.nvflare.site import SecureSite

__all__ = ["SecureSimEnv", "SecureSite", "add_secure_aggregation"]
