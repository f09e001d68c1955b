"""Emulated x86 servers under the kernel's own perf drivers."""
