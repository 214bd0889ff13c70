"""Writes scalars in TensorBoard's event format.

tensorboardX imports PyTorch wherever that is installed, which takes longer than a small run, and its writer thread
hides a full disk. The three protobuf messages that scalars need are short enough to encode here.
"""

import os
import struct
import time
from collections.abc import Mapping
from pathlib import Path

# Protobuf's wire types.
_VARINT = 0
_FIXED64 = 1
_LENGTH_DELIMITED = 2
_FIXED32 = 5

# Field numbers in the messages Event, SessionLog, Summary and Summary.Value.
_EVENT_WALL_TIME = 1
_EVENT_STEP = 2
_EVENT_FILE_VERSION = 3
_EVENT_SUMMARY = 5
_EVENT_SESSION_LOG = 7
_SESSION_STATUS = 1
_SUMMARY_VALUE = 1
_VALUE_TAG = 1
_VALUE_SIMPLE_VALUE = 2

_STATUS_START = 1
_LARGEST_SCALAR = 3e38  # it must fit in a float32


def _crc_table_entry(value: int) -> int:
    for _ in range(8):
        if value & 1:
            value = (value >> 1) ^ 0x82F63B78
        else:
            value >>= 1
    return value


_CRC_TABLE = [_crc_table_entry(byte) for byte in range(256)]


def _with_crc(data: bytes) -> bytes:
    """Appends the masked CRC-32C that follows each part of a TFRecord."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    masked = (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF
    return data + struct.pack("<I", masked)


def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _field(number: int, wire_type: int, encoded: bytes) -> bytes:
    return bytes([number << 3 | wire_type]) + encoded


def _bytes_field(number: int, content: bytes) -> bytes:
    """Encodes a field that holds text or another message."""
    return _field(number, _LENGTH_DELIMITED, _varint(len(content)) + content)


def _event(step: int, payload: bytes) -> bytes:
    """Encodes an Event as a TFRecord: its length and then itself, each with a checksum."""
    wall_time = _field(_EVENT_WALL_TIME, _FIXED64, struct.pack("<d", time.time()))
    event = wall_time + _field(_EVENT_STEP, _VARINT, _varint(step)) + payload
    return _with_crc(struct.pack("<Q", len(event))) + _with_crc(event)


def start_event_file(folder: Path, first_step: int) -> Path:
    """Makes a new event file, which tells TensorBoard to forget what an earlier one holds from `first_step` on."""
    folder.mkdir(exist_ok=True)
    path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
    version = _bytes_field(_EVENT_FILE_VERSION, b"brain.Event:2")
    session_start = _bytes_field(_EVENT_SESSION_LOG, _field(_SESSION_STATUS, _VARINT, _varint(_STATUS_START)))
    path.write_bytes(_event(0, version) + _event(first_step, session_start))
    return path


def encode_scalars(step: int, values: Mapping[str, float]) -> bytes:
    """Returns the bytes to append to an event file for these values, by their tags."""
    summary = b""
    for tag, value in values.items():
        clipped = max(min(value, _LARGEST_SCALAR), -_LARGEST_SCALAR)
        number = _field(_VALUE_SIMPLE_VALUE, _FIXED32, struct.pack("<f", clipped))
        summary += _bytes_field(_SUMMARY_VALUE, _bytes_field(_VALUE_TAG, tag.encode()) + number)
    return _event(step, _bytes_field(_EVENT_SUMMARY, summary))
