"""What a failed cell reports."""

import pytest

import nbdist


def failure(world, code, **options):
    """The root cause of a cell that must fail."""
    with pytest.raises(nbdist.DistributedError) as raised:
        world.run(code, **options)
    return raised.value.report.findings[0]
