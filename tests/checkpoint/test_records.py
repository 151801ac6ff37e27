"""A stream's clock and schema are stored as explicit records, and older ones are read through the migration."""

import base64
import json

import pyarrow as pa

from ubik_duck.checkpoint.clock import HeldRow, PartitionState, TimeJump, WatermarkState
from ubik_duck.checkpoint.migrate import streams
from ubik_duck.schema.fields import Field

CLOCK = {
    "tracks": {
        "7": {
            "lines": 1,
            "greatest": 2,
            "watermark": 3,
            "held": {"row": "", "position": 4, "place": "e, line 5", "raw": "{}"},
            "ahead": 10,
            "writer": "a",
            "leap": {"place": "e, line 2", "time": 5, "before": 6},
        }
    },
    "next_lines": {"e": 8},
    "closed": 9,
    "forced_by": "flush",
}
COLUMN = {"type": "DATE", "style": "dmy", "key": "D", "epochs": [["", 3]], "is_required": True, "marks": {"": ["day"]}}


def test_records_keep_their_keys():
    clock = WatermarkState(
        {7: PartitionState(1, 2, 3, HeldRow("", 4, "e, line 5", "{}"), 10, "a", TimeJump("e, line 2", 5, 6))},
        {"e": 8},
        9,
        "flush",
    )
    field = Field("DATE", "dmy", "D", (("", 3),), True, {"": ["day"]})
    assert json.loads(json.dumps([clock.to_record(), field.to_record()])) == [CLOCK, COLUMN]
    assert WatermarkState.from_record(CLOCK) == clock
    assert vars(Field.from_record(COLUMN)) == vars(field)


def test_a_held_row_of_version_1_gets_text_for_its_intervals():
    row, sink = pa.table({"i": pa.array([(0, 0, 7200 * 10**9)], pa.month_day_nano_interval())}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, row.schema) as writer:
        writer.write_table(row)
    held = {"row": base64.b64encode(sink.getvalue()).decode(), "position": 0, "place": "", "raw": ""}
    stored = CLOCK | {"tracks": {"0": {"lines": 1, "greatest": 2, "watermark": 3, "held": held}}}
    migrated = WatermarkState.from_record(streams.clock(1, stored)).partitions[0].held
    assert pa.ipc.open_stream(base64.b64decode(migrated.row)).read_all().to_pylist() == [{"i": "02:00:00"}]
