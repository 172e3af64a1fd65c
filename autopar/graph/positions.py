"""Reads from the traces where a user's own forward takes its positions from, which cp has to replace."""

from autopar.graph.tracing import Trace
from autopar.models.blocks import PositionRead

OUTSIDE = ""  # The part of the forward that lies outside the layers.


def position_reads(trace: Trace, part: str) -> tuple[PositionRead, ...]:
    """List a part's reads of positions. Its other `arange`s are listed too, to be told from those."""
    reads = _reads(trace, part)
    ranges = [read for read, _ in reads if read.op == "arange"]
    tables = dict.fromkeys(read for read, is_length in reads if read.op == "slice" and is_length)
    return (*(ranges if PositionRead("arange", (0,)) in ranges else ()), *tables)


def unsteady_reason(traces: list[Trace]) -> str | None:
    """Say why the runtime could not find the reads again, or return None."""
    for part in (OUTSIDE, *dict.fromkeys(traces[0].traced_as.values())):
        where, reads = part or "its forward", position_reads(traces[0], part)
        if any(position_reads(trace, part) != reads for trace in traces[1:]):
            return f"{where} does not read its positions alike in every call, as when it caches a table"
        if any(
            read in reads and read.op == "slice" and not is_length
            for read, is_length in _reads(traces[0], part)
        ):
            return f"{where} slices tables of one shape both by the length and by another number"
    return None


def table_rows(trace: Trace) -> list[int]:
    """Return how many positions each table holds that the forward slices, or looks up by `arange`."""
    events = trace.recorder.events
    counted = {v.storage for e in events if e.reads_positions and e.op == "arange" for v in e.outputs}
    rows = [e.inputs[0].shape[0] for e in events if e.op == "embedding" and e.inputs[1].storage in counted]
    slices = (read for _, read, stop in trace.recorder.prefix_reads if stop == trace.seq_len)
    return rows + [read.shape[read.dim] for read in slices if read.op == "slice"]


def _reads(trace: Trace, part: str) -> list[tuple[PositionRead, bool]]:
    """Return the part's reads, each with whether it runs to the sequence's length."""
    return [
        (read._replace(shape=(0,)) if is_length and read.op == "arange" else read, is_length)
        for reader, read, stop in trace.recorder.prefix_reads
        if part == (reader if reader in trace.traced_as else OUTSIDE)
        for is_length in [stop == trace.seq_len]
    ]
