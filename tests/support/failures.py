"""What a failed cell reports."""

import pytest

import nbdist


def failures(world, code, **options):
    """The findings of a cell that must fail, the root cause first, without the lines where ranks parted."""
    with pytest.raises(nbdist.DistributedError) as raised:
        world.run(code, **options)
    return [each for each in raised.value.report.findings if each.kind != "divergent_path"]


def failure(world, code, **options):
    return failures(world, code, **options)[0]
