"""Plays a CUDA program, on the doubles beside this file.

Usage: program.py LIBCUPTI [LIBHWPERF_CUDA]

Runs each line of its input, a JSON string of Python, and answers with the value of `result`.
"""

import ctypes
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_long, c_uint32, c_uint64, c_void_p
from typing import Any

PR_SET_NAME = 15

libc, driver = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
driver.cuInit(0)
cupti = ctypes.CDLL(sys.argv[1])
cupti.double_launch.argtypes = c_long, c_uint64
cupti.double_launch_graph.argtypes = (c_uint64,)
cupti.double_record.argtypes = c_int, c_int, c_uint32, c_uint64, c_uint64
cupti.double_record.restype = c_long
driver.double_stream.restype = c_void_p
driver.double_work.argtypes = c_void_p, c_uint64
driver.double_stall.argtypes = driver.double_capture.argtypes = c_void_p, c_int
launch, call, record = cupti.double_launch, cupti.double_call, cupti.double_record
if len(sys.argv) > 2:
    hwperf = ctypes.CDLL(sys.argv[2])
    hwperf.hwperf_span_begin.argtypes = c_char_p, c_void_p
    hwperf.hwperf_span_begin.restype = c_uint64
    hwperf.hwperf_span_end.argtypes = (c_uint64,)

threads: dict[object, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))


def on(thread: object, function: Callable[..., Any], *arguments: object) -> Any:
    """Calls a function on the lasting thread that has this key."""
    return threads[thread].submit(function, *arguments).result()


def rename(name: bytes) -> None:
    libc.prctl(PR_SET_NAME, name)


def launch_as(name: bytes, count: int, nanoseconds: int) -> None:
    rename(name)
    launch(count, nanoseconds)


def span(name: bytes | None, nanoseconds: int, stream: int | None = None) -> int:
    begun: int = hwperf.hwperf_span_begin(name, stream)
    driver.double_work(stream, nanoseconds)
    hwperf.hwperf_span_end(begun)
    return begun


def variable(library: ctypes.CDLL, name: str) -> c_int:
    return c_int.in_dll(library, name)


for line in sys.stdin:
    result = None
    exec(json.loads(line))
    print(json.dumps(result), flush=True)
