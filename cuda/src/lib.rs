//! `libhwperf_cuda.so`, which runs inside users' CUDA programs. See `docs/cuda.md`.
//!
//! `cupti` and `spans` add GPU time to the `totals`, in the row that `names` gives. The `session`'s
//! thread writes them as a `table` into a file in memory, which `link` has passed to the agent.
//! The agent compiles `table` and `protocol` too.

mod cupti;
mod ffi;
mod guard;
mod link;
mod names;
mod peaks;
mod protocol;
mod session;
mod spans;
mod sys;
#[allow(dead_code, reason = "only the agent reads tables")]
mod table;
mod totals;
mod union;
