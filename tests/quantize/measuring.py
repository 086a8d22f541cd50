from tensorgraft.quantize.accumulator import Accumulator


def measure(values, axis, **options):
    """The statistics of one array, or None if it is not finite."""
    accumulator = Accumulator()
    if sums := accumulator.count(values, axis, **options):
        accumulator.add(sums)
        return accumulator.statistics()
    return None
