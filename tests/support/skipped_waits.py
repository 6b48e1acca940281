"""Prepares a `Deployment` process so that its steps do not wait for their reply times."""

import os

from secagg.dp import Clock


def enter_directory_without_waits(directory):
    os.chdir(directory)
    Clock.wait_until = lambda *_: None
