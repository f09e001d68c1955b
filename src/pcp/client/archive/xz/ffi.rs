//! The stream decoder of liblzma, which PCP itself depends on.

use std::io::{self, BufRead, Read};
use std::ptr;
use std::sync::OnceLock;

use libloading::Library;

const LZMA_OK: u32 = 0;
const LZMA_STREAM_END: u32 = 1;
const LZMA_RUN: u32 = 0;
const LZMA_FINISH: u32 = 3;
const LZMA_CONCATENATED: u32 = 0x08;
/// Twice what `xz -9` needs.
const MEMORY_LIMIT: u64 = 130 << 20;

/// `lzma_stream`.
#[repr(C)]
struct LzmaStream {
    next_in: *const u8,
    avail_in: usize,
    total_in: u64,
    next_out: *mut u8,
    avail_out: usize,
    /// Zero at first, and then liblzma's.
    rest: [u64; 12],
}

struct Liblzma {
    start: unsafe extern "C" fn(*mut LzmaStream, u64, u32) -> u32,
    code: unsafe extern "C" fn(*mut LzmaStream, u32) -> u32,
    end: unsafe extern "C" fn(*mut LzmaStream),
}

fn load() -> Result<Liblzma, libloading::Error> {
    // SAFETY: loading it runs nothing. The signatures follow lzma.h, and it is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(Library::new("liblzma.so.5")?));
        Ok(Liblzma {
            start: *library.get(b"lzma_stream_decoder")?,
            code: *library.get(b"lzma_code")?,
            end: *library.get(b"lzma_end")?,
        })
    }
}

pub struct XzDecoder<R> {
    lzma: &'static Liblzma,
    stream: Box<LzmaStream>,
    input: R,
    has_ended: bool,
    has_failed: bool,
}

impl<R: BufRead> XzDecoder<R> {
    pub fn new(input: R) -> io::Result<Self> {
        static LOADED: OnceLock<Result<Liblzma, String>> = OnceLock::new();
        let lzma = LOADED.get_or_init(|| load().map_err(|cause| cause.to_string()));
        let lzma = lzma.as_ref().map_err(|cause| io::Error::other(cause.clone()))?;
        let (next_in, next_out) = (ptr::null(), ptr::null_mut());
        let stream =
            LzmaStream { next_in, avail_in: 0, total_in: 0, next_out, avail_out: 0, rest: [0; 12] };
        let mut decoder =
            Self { lzma, stream: Box::new(stream), input, has_ended: false, has_failed: false };
        // SAFETY: the stream is as LZMA_STREAM_INIT makes it.
        match unsafe { (lzma.start)(&mut *decoder.stream, MEMORY_LIMIT, LZMA_CONCATENATED) } {
            LZMA_OK => Ok(decoder),
            _ => Err(io::ErrorKind::OutOfMemory.into()),
        }
    }
}

impl<R: BufRead> Read for XzDecoder<R> {
    fn read(&mut self, output: &mut [u8]) -> io::Result<usize> {
        let mut written = 0;
        while written == 0 && !output.is_empty() && !self.has_ended {
            // What was unpacked before the damage has been handed over by now.
            if self.has_failed {
                return Err(io::Error::other("its compressed data is damaged or cut short"));
            }
            let (input, stream) = (self.input.fill_buf()?, &mut *self.stream);
            (stream.next_in, stream.avail_in) = (input.as_ptr(), input.len());
            (stream.next_out, stream.avail_out) = (output.as_mut_ptr(), output.len());
            let action = if input.is_empty() { LZMA_FINISH } else { LZMA_RUN };
            // SAFETY: the stream was started, and points at two buffers with their lengths.
            let status = unsafe { (self.lzma.code)(stream, action) };
            let taken = input.len() - stream.avail_in;
            self.input.consume(taken);
            written = output.len() - stream.avail_out;
            self.has_ended = status == LZMA_STREAM_END;
            self.has_failed = status != LZMA_OK && !self.has_ended;
        }
        Ok(written)
    }
}

impl<R> Drop for XzDecoder<R> {
    fn drop(&mut self) {
        // SAFETY: the stream was started or is as LZMA_STREAM_INIT makes it, and is not used again.
        unsafe { (self.lzma.end)(&mut *self.stream) };
    }
}
