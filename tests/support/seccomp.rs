//! A sandbox that forbids one system call, as containers do.

#![allow(unsafe_code)]

use std::ffi::c_long;

use nix::errno::Errno;
use nix::libc::{self, BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};

/// Runs `work` on a thread where `call` fails with `answer`, as it does in every process started there.
pub fn forbidding<T: Send>(call: c_long, answer: Errno, work: impl FnOnce() -> T + Send) -> T {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ, call as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | answer as u32, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let confined = || {
        let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        nix::sys::prctl::set_no_new_privs().unwrap();
        // SAFETY: `filter` points to `steps`, which the kernel copies before the call returns.
        let status =
            unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) };
        Errno::result(status).unwrap();
        work()
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap())
}
