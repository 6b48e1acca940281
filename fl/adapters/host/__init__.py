"""The parts of an adapter that do not depend on its host framework. Nothing here imports one."""
