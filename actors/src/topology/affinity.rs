//! The system calls that bind threads to CPUs and memory to nodes.
//!
//! They are made directly: the C library's CPU set stops at 1024 CPUs, and the memory calls are
//! otherwise only in libnuma.

#![allow(unsafe_code)]

use std::collections::HashSet;
use std::ffi::{c_int, c_long, c_ulong};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::libc;

use super::cpu_set::MAX_CPUS;
use super::{CpuSet, sysfs};

const WORD_BITS: usize = c_ulong::BITS as usize;
const CALLING_THREAD: libc::pid_t = 0;
/// How often `pin_process` looks again for threads that started while it worked.
const THREAD_SCANS: usize = 8;

/// A bit mask of CPUs or of nodes, as the kernel takes it.
struct Mask([c_ulong; MAX_CPUS / WORD_BITS]);

impl Mask {
    fn of(ids: impl IntoIterator<Item = usize>) -> Self {
        let mut words = [0; _];
        for id in ids.into_iter().filter(|id| *id < MAX_CPUS) {
            words[id / WORD_BITS] |= 1 << (id % WORD_BITS);
        }
        Self(words)
    }

    fn set_affinity(&self, thread: libc::pid_t) -> io::Result<()> {
        let (bytes, words) = (size_of_val(&self.0), self.0.as_ptr());
        // SAFETY: the kernel reads at most `bytes` bytes from `words`.
        check(unsafe { libc::syscall(libc::SYS_sched_setaffinity, thread, bytes, words) })
    }

    fn set_memory_policy(&self, mode: c_int) -> io::Result<()> {
        // SAFETY: the kernel reads fewer than `MAX_CPUS` bits, which the mask holds.
        check(unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, self.0.as_ptr(), MAX_CPUS) })
    }
}

fn check(status: c_long) -> io::Result<()> {
    if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The CPUs that the calling thread may run on.
pub fn own_cpus() -> io::Result<CpuSet> {
    let mut mask = Mask::of([]);
    let (bytes, words) = (size_of_val(&mask.0), mask.0.as_mut_ptr());
    // SAFETY: the kernel writes at most `bytes` bytes to `words`.
    check(unsafe { libc::syscall(libc::SYS_sched_getaffinity, CALLING_THREAD, bytes, words) })?;
    Ok(CpuSet::from_words(&mask.0))
}

/// Confines the calling thread, and the threads that it starts later, to `cpus`.
pub fn pin_thread(cpus: &CpuSet) -> io::Result<()> {
    Mask::of(cpus.iter()).set_affinity(CALLING_THREAD)
}

/// Confines every thread of this process to `cpus`. After an error, nothing has changed.
pub fn pin_process(cpus: &CpuSet) -> io::Result<()> {
    let mask = Mask::of(cpus.iter());
    mask.set_affinity(CALLING_THREAD)?;
    let mut seen = HashSet::new();
    for _ in 0..THREAD_SCANS {
        let mut threads = sysfs::numbered(Path::new("/proc/self/task"), "");
        threads.retain(|(thread, _)| seen.insert(*thread));
        if threads.is_empty() {
            break;
        }
        for (thread, _) in threads {
            // It may have ended since the listing.
            let _ = mask.set_affinity(thread as libc::pid_t);
        }
    }
    Ok(())
}

/// Makes the calling thread, and the threads that it starts later, take memory from `node` first.
pub fn prefer_node(node: usize) -> io::Result<()> {
    Mask::of([node]).set_memory_policy(libc::MPOL_PREFERRED)
}

/// The node that the calling thread takes memory from first, if it has one.
pub fn preferred_node() -> Option<usize> {
    let (mode, nodes) = memory_policy().ok()?;
    nodes.first().filter(|_| mode == libc::MPOL_PREFERRED)
}

/// Whether the memory policy is still the default, and so ours to choose. It is an error if the
/// system forbids choosing, as container runtimes do.
pub(super) fn may_prefer_node() -> io::Result<bool> {
    if memory_policy()?.0 != libc::MPOL_DEFAULT {
        return Ok(false);
    }
    Mask::of([]).set_memory_policy(libc::MPOL_DEFAULT).map(|()| true)
}

fn memory_policy() -> io::Result<(c_int, CpuSet)> {
    let (mut mode, mut nodes): (c_int, _) = (0, Mask::of([]));
    let (words, no_address, no_flags) = (nodes.0.as_mut_ptr(), 0usize, 0usize);
    // SAFETY: the kernel writes one int to `mode`, and at most `MAX_CPUS` bits to `words`.
    check(unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, words, MAX_CPUS, no_address, no_flags)
    })?;
    Ok((mode, CpuSet::from_words(&nodes.0)))
}

/// Binds the child before its program starts, so that all its threads and pages follow.
pub(super) fn bind_child(command: &mut Command, cpus: &CpuSet, memory_node: Option<usize>) {
    let (cpus, node) = (Mask::of(cpus.iter()), memory_node.map(|node| Mask::of([node])));
    let bind = move || {
        // The plan has tried both calls. They fail now only if the cpuset has shrunk since, and
        // a restarted rank is then better off unpinned than dead.
        let _ = cpus.set_affinity(CALLING_THREAD);
        if let Some(node) = &node {
            let _ = node.set_memory_policy(libc::MPOL_PREFERRED);
        }
        Ok(())
    };
    // SAFETY: between fork and exec, `bind` only makes system calls on masks built beforehand.
    unsafe { command.pre_exec(bind) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_reads_back_its_pinning_and_keeps_it_after_a_refusal() {
        let pinned = std::thread::spawn(|| {
            let last: CpuSet = own_cpus().unwrap().iter().last().into_iter().collect();
            pin_thread(&last).unwrap();
            assert!(pin_thread(&CpuSet::default()).is_err());
            assert_eq!(own_cpus().unwrap(), last);
        });
        pinned.join().unwrap();
    }
}
