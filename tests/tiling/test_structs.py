import ctypes
import json
from dataclasses import FrozenInstanceError, fields

import numpy as np
import pytest

import mc2emu
from mc2emu import MC2HcommCfg, Mc2Msg, MC2ServerCfg, RCSTiling

from support import ROOT

# What gcc makes of the vendor's header: each structure's size, and some fields' offsets.
LAYOUTS = {
    "Mc2Msg": (
        128,
        {
            "send_off": 8,
            "total_cnt": 72,
            "turn_num": 80,
            "stride": 88,
            "notify_end_cnt": 102,
            "data_type": 106,
            "comm_alg": 115,
            "debug_mode": 117,
            "reserve2": 124,
        },
    ),
    "RCSTiling": (
        128,
        {
            "tail_m": 20,
            "nd2nz_work_len": 64,
            "aic_core_num": 92,
            "dynamic_quant_temp_buff_size": 120,
        },
    ),
    "MC2ServerCfg": (16, {"debug_mode": 4, "reserved": 8}),
    "MC2HcommCfg": (288, {"step_size": 2, "op_type": 272, "dst_data_type": 284}),
    "TileL2Tiling": (36, {"m_tail_blocks": 16, "enable_l2_tile": 32}),
    "TileInfo": (16, {"is_hf32": 12}),
}


def filled(kind):
    return kind(
        **{f.name: f"név{i}" if f.type == "str" else i + 1 for i, f in enumerate(fields(kind))}
    )


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_c_layout(name):
    kind, (size, offsets) = getattr(mc2emu, name), LAYOUTS[name]
    for field, offset in offsets.items():
        assert kind(**{field: 7}).to_bytes() == bytes(offset) + b"\7" + bytes(size - offset - 1)
    record = filled(kind)
    assert kind.from_bytes(record.to_bytes()) == record
    assert kind.from_bytes(np.frombuffer(record.to_bytes(), np.uint32)) == record
    with pytest.raises(ValueError, match=f"{name} takes {size} bytes, got 3"):
        kind.from_bytes(b"abc")


@pytest.mark.parametrize("name", [*LAYOUTS, "MC2MatmulV3TilingData"])
def test_json_and_freezing(name):
    record = filled(getattr(mc2emu, name))
    assert type(record).from_json(record.to_json()) == record
    assert type(record).from_json(json.loads(record.to_json())) == record
    with pytest.raises(FrozenInstanceError):
        setattr(record, fields(record)[0].name, 0)


def test_the_headers_names():
    assert Mc2Msg.from_json('{"turnNum": 3, "funID": 2}') == Mc2Msg(turn_num=3, fun_id=2)
    assert RCSTiling.from_json({"nd2NzWorkLen": 5, "rankID": 1}) == RCSTiling(
        nd2nz_work_len=5, rank_id=1
    )
    assert MC2ServerCfg.from_json({"verseion": 2, "reserved": [0, 1]}) == MC2ServerCfg(
        version=2, reserved=256
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(encoding):
    assert Mc2Msg.from_json('{\r\n\t"turn_num": 3.0\r\n}\r\n'.encode(encoding)).turn_num == 3


def test_stored_messages_still_open():
    data = ROOT / "tests" / "data"
    msg = Mc2Msg.from_bytes((data / "version1.msg").read_bytes())
    assert msg == Mc2Msg.from_json((data / "version1.msg.json").read_bytes())
    assert (msg.turn_num, msg.tail_num, msg.send_cnt, msg.tail_send_cnt) == (3, 1, 4 * 32, 2 * 32)


def test_text_ends_at_its_first_nul():
    raw = bytearray(
        MC2HcommCfg(group_name="tp", alg_config="AllReduce=level0:ring;level1:NHR").to_bytes()
    )
    assert ctypes.string_at(bytes(raw[16:])) == b"tp"
    raw[20:24] = b"junk"
    config = MC2HcommCfg.from_bytes(raw)
    assert (config.group_name, config.parse_alg_config()) == ("tp", ("AllReduce", "ring", "NHR"))
    with pytest.raises(ValueError, match="alg_config must read"):
        MC2HcommCfg(alg_config="ring").parse_alg_config()


def test_only_reuse_mode_and_the_notify_counts_saturate():
    big = Mc2Msg(reuse_mode=300, notify_begin_cnt=10**6, notify_end_cnt=10**6)
    assert Mc2Msg.from_bytes(big.to_bytes()) == Mc2Msg(
        reuse_mode=255, notify_begin_cnt=65535, notify_end_cnt=65535
    )
    for record, name in (Mc2Msg(stride=2**32), "stride"), (Mc2Msg(reuse_mode=-1), "reuse_mode"):
        with pytest.raises(ValueError, match=f"Mc2Msg.{name} is"):
            record.to_bytes()
    with pytest.raises(ValueError, match="at most 128 bytes"):
        MC2HcommCfg(group_name="x" * 129).to_bytes()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "must be a JSON object"),
        ('{"turns": 1}', "no field 'turns'"),
        ('{"turnNum": 1, "turn_num": 2}', "turn_num is given twice"),
        ('{"turn_num": 1, "turn_num": 2}', "turn_num is given twice"),
        ('{"turn_num": "8.5"}', "turn_num must be a whole number, got '8.5'"),
        ('{"turn_num": 1.5}', "whole number"),
        ('{"turn_num": 1,}', "line 1"),
    ],
)
def test_bad_json(text, message):
    with pytest.raises(ValueError, match=message):
        Mc2Msg.from_json(text)
