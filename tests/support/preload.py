"""Imported by the fork server, so that the parties forked from it share the imports that a command defers."""

import atexit
import gc
import importlib

MODULE_NAMES = (
    "scipy.optimize",
    "scipy.special",
    "torch._dynamo",
    "secagg.fl.cli.join",
    "secagg.fl.cli.latest_model",
    "secagg.fl.cli.progress",
    "secagg.fl.cli.serve",
    "secagg.fl.cli.site_resources",
    "secagg.fl.cli.statement",
    "secagg.fl.report",
    "secagg.fl.server.durability",
    "secagg.fl.server.metrics",
    "tests.support.deployment",
)

gc.disable()  # a collection during the imports frees almost nothing
for module_name in MODULE_NAMES:
    importlib.import_module(module_name)
gc.freeze()  # a collection in a party would otherwise copy every shared page
gc.enable()
atexit.register(gc.unfreeze)  # extension modules report frozen objects as leaks
