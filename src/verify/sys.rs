//! Work whose size no compiler can change.

use std::arch::asm;

/// Each loop's body is this many instructions, and it takes two more to go round.
const BODY: u64 = 100;
const ROUNDS: u64 = 40_000;

/// Touches new pages, and gives how many faults that took.
pub fn fault_pages(pages: usize) -> usize {
    // SAFETY: the mapping is new and ours alone, and every access is within it.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let (size, flags) = (pages * page, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let start = libc::mmap(std::ptr::null_mut(), size, access, flags, -1, 0);
        if start == libc::MAP_FAILED {
            return 0;
        }
        libc::madvise(start, size, libc::MADV_NOHUGEPAGE);
        for index in 0..pages {
            start.cast::<u8>().add(index * page).write_volatile(1);
        }
        libc::munmap(start, size);
    }
    pages
}

/// Gives the number of instructions that it ran.
pub fn run_instructions() -> u64 {
    run_cycles();
    ROUNDS * (BODY + 2)
}

/// Runs additions of which each needs the last, at one a cycle on every core, and gives their
/// number. Some cores add a constant in no time, so a register is added.
pub fn run_cycles() -> u64 {
    // SAFETY: the loop ends, and changes only the registers that it names.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "2:", ".rept {body}", "add {sum}, {sum}", ".endr", "dec {left}", "jnz 2b",
            body = const BODY, sum = inout(reg) 1_u64 => _, left = inout(reg) ROUNDS => _,
            options(nomem, nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "2:", ".rept {body}", "add {sum}, {sum}, {sum}", ".endr",
            "subs {left}, {left}, 1", "b.ne 2b",
            body = const BODY, sum = inout(reg) 1_u64 => _, left = inout(reg) ROUNDS => _,
            options(nomem, nostack),
        );
    }
    ROUNDS * BODY
}

/// The time stamp counter, which ticks as `ref_cycles` does. Arm has neither.
pub fn base_clock() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    0
}

/// A loop of one floating-point instruction that this processor has.
pub struct FloatWork {
    pub name: &'static str,
    operations: u64,
    code: fn(),
}

impl FloatWork {
    /// Gives the number of floating-point operations that it ran.
    pub fn run(&self) -> u64 {
        (self.code)();
        ROUNDS * BODY * self.operations
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub fn float_work() -> Vec<FloatWork> {
    Vec::new()
}

/// The SVE loops work on 128 bits, which is the whole width of the cores whose FLOPs are counted.
#[cfg(target_arch = "aarch64")]
pub fn float_work() -> Vec<FloatWork> {
    macro_rules! work {
        ($name:literal, $operations:literal, $feature:tt, $setup:literal, $instruction:literal) => {
            std::arch::is_aarch64_feature_detected!($feature).then_some(FloatWork {
                name: $name,
                operations: $operations,
                // SAFETY: the processor has the instruction, the loop ends, and it changes only
                // registers that a call may.
                code: || unsafe {
                    asm!(
                        ".arch_extension sve", "movi v0.2d, #0", $setup,
                        "2:", ".rept {body}", $instruction, ".endr", "subs x9, x9, 1", "b.ne 2b",
                        body = const BODY, inout("x9") ROUNDS => _,
                        clobber_abi("C"), options(nomem, nostack),
                    )
                },
            })
        };
    }
    let all = [
        work!("scalar_double", 1, "fp", "", "fadd d0, d0, d0"),
        work!("scalar_single", 1, "fp", "", "fadd s0, s0, s0"),
        work!("128_double", 2, "neon", "", "fadd v0.2d, v0.2d, v0.2d"),
        work!("128_single", 4, "neon", "", "fadd v0.4s, v0.4s, v0.4s"),
        work!("128_double_fma", 4, "neon", "", "fmla v0.2d, v0.2d, v0.2d"),
        work!("sve_double", 2, "sve", "ptrue p0.d, vl2", "fadd z0.d, p0/m, z0.d, z0.d"),
        work!("sve_single_fma", 8, "sve", "ptrue p0.s, vl4", "fmla z0.s, p0/m, z0.s, z0.s"),
    ];
    all.into_iter().flatten().collect()
}

#[cfg(target_arch = "x86_64")]
pub fn float_work() -> Vec<FloatWork> {
    macro_rules! work {
        ($name:literal, $operations:literal, $feature:tt, $zero:literal, $instruction:literal) => {
            is_x86_feature_detected!($feature).then_some(FloatWork {
                name: $name,
                operations: $operations,
                // SAFETY: the processor has the instruction, the loop ends, and it changes only
                // registers that a call may. With an input of 0, no operation needs microcode.
                code: || unsafe {
                    asm!(
                        $zero, "2:", ".rept {body}", $instruction, ".endr",
                        "dec rcx", "jnz 2b",
                        body = const BODY, inout("rcx") ROUNDS => _,
                        clobber_abi("C"), options(nomem, nostack),
                    )
                },
            })
        };
    }
    let all = [
        work!("scalar_double", 1, "sse2", "xorps xmm0, xmm0", "addsd xmm0, xmm0"),
        work!("scalar_single", 1, "sse2", "xorps xmm0, xmm0", "addss xmm0, xmm0"),
        work!("128_double", 2, "sse2", "xorps xmm0, xmm0", "addpd xmm0, xmm0"),
        work!("128_single", 4, "sse2", "xorps xmm0, xmm0", "addps xmm0, xmm0"),
        work!("256_double", 4, "avx", "vzeroall", "vaddpd ymm0, ymm0, ymm0"),
        work!("256_single", 8, "avx", "vzeroall", "vaddps ymm0, ymm0, ymm0"),
        work!("256_double_fma", 8, "fma", "vzeroall", "vfmadd231pd ymm0, ymm0, ymm0"),
        work!("512_double", 8, "avx512f", "vzeroall", "vaddpd zmm0, zmm0, zmm0"),
        work!("512_single", 16, "avx512f", "vzeroall", "vaddps zmm0, zmm0, zmm0"),
    ];
    all.into_iter().flatten().collect()
}
