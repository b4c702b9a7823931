//! The traces of XLA's profiler, which JAX writes. No event has a category there.
//!
//! A device shows the same work on several tracks: as modules, as scopes, as operations and as
//! kernels. Only the finest track counts.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::kernels::synchronizes;
use super::{Scan, Slice};
use crate::profile::analysis::activity::{Step, Total};
use crate::profile::trace::text;

/// How the names of operations that communicate begin: XLA's own, then those of JAX's primitives.
const COMMUNICATION: &str = "all-reduce all-gather all-to-all ragged-all-to-all reduce-scatter \
    collective- send recv psum pmax pmin ppermute";
/// These span the operations within them.
const CONTAINERS: [&str; 4] = ["while", "conditional", "cond", "call"];

/// What a track holds.
#[derive(Clone, Copy)]
pub enum Role {
    Host,
    Steps,
    /// A GPU's kernels and copies.
    Stream,
    /// A TPU's operations.
    Operations,
    /// What runs beside a TPU's operations.
    Background,
    /// Another view of work that a finer track holds.
    Summary,
}

impl Role {
    /// Nothing if the track is not known to be XLA's.
    pub fn of(process: &str, thread: &str) -> Option<Self> {
        let is_gpu = process.contains("/device:GPU");
        Some(match thread {
            _ if process.contains("/host:") => Self::Host,
            _ if !process.contains("/device:") => return None,
            "Steps" => Self::Steps,
            _ if thread.starts_with("Stream") => Self::Stream,
            "XLA Ops" if !is_gpu => Self::Operations,
            "Async XLA Ops" if !is_gpu => Self::Background,
            "XLA Ops" | "Async XLA Ops" | "XLA Modules" | "XLA TraceMe" => Self::Summary,
            "Source code" | "Launch Stats" => Self::Summary,
            _ if thread.ends_with("Name Scope") => Self::Summary,
            "Framework Ops" | "TensorFlow Ops" => Self::Summary,
            _ => return None,
        })
    }
}

#[derive(Default, Deserialize)]
struct Args<'a> {
    #[serde(borrow)]
    step_num: Option<&'a RawValue>,
    hlo_op: Option<&'a RawValue>,
    hlo_category: Option<&'a RawValue>,
}

/// The host and each device may all mark a step.
#[derive(Default)]
pub struct Steps {
    on_host: BTreeMap<u64, Step>,
    on_devices: BTreeMap<u64, Step>,
}

impl Steps {
    /// Each step once. The devices' times are the true ones, since the host runs ahead of them.
    pub fn finish(self) -> Vec<Step> {
        if self.on_host.len() == self.on_devices.len() {
            let pairs = self.on_host.into_keys().zip(self.on_devices.into_values());
            return pairs.map(|(number, step)| Step { number, ..step }).collect();
        }
        let steps = if self.on_host.is_empty() { self.on_devices } else { self.on_host };
        steps.into_values().collect()
    }
}

fn add_step(steps: &mut BTreeMap<u64, Step>, number: u64, slice: &Slice) {
    let step = steps.entry(number).or_insert_with(|| slice.step(number));
    let end = step.span.1.max(slice.span.1);
    if slice.span.0 < step.span.0 {
        *step = slice.step(number);
    }
    (step.span.1, step.written.1) = (end, end - step.span.0);
}

impl Scan {
    /// Takes an event without a category, and says whether it was XLA's.
    pub(super) fn xla(&mut self, slice: &Slice, role: Option<Role>) -> bool {
        let Slice { name, span, .. } = *slice;
        let args: Args = slice.args().unwrap_or_default();
        let step = text(args.step_num).parse().ok();
        // `%all-reduce.3 = f32[8] ...` is an `all-reduce`.
        let operation = name.trim_start_matches('%').split(['.', ' ']).next().unwrap_or(name);
        let communicates = || {
            let names = [operation.replace('_', "-").into(), text(args.hlo_category)];
            let begins = |start| names.iter().any(|name| name.starts_with(start));
            // A fusion that hides a transfer behind compute is compute.
            COMMUNICATION.split(' ').any(begins) && !operation.contains("fusion")
        };
        match (role, step) {
            (Some(Role::Steps), _) => {
                if let Some(number) = step.or_else(|| name.rsplit(' ').next()?.parse().ok()) {
                    add_step(&mut self.xla_steps.on_devices, number, slice);
                }
            }
            (Some(Role::Host) | None, Some(number)) => {
                add_step(&mut self.xla_steps.on_host, number, slice);
            }
            (None, None) => return false,
            (Some(Role::Summary), _) => {}
            (Some(Role::Stream), _) if name.starts_with("Memcpy") || name.starts_with("Memset") => {
                self.activity.device.add(span);
            }
            (Some(Role::Stream), _) => self.kernel(slice),
            (Some(Role::Host), _) if args.hlo_op.is_none() => {}
            _ if CONTAINERS.contains(&operation) => {}
            (Some(Role::Host), _) if communicates() => {
                self.transfer(name, synchronizes(operation), span);
            }
            (Some(Role::Host), _) => {
                self.activity.host_work.add(span);
                self.activity.totals.operators.add(operation, Total::of(span));
            }
            _ if communicates() => self.communicating_kernel(operation, span),
            (Some(Role::Operations), _) => self.computing_kernel(operation, span),
            (Some(Role::Background), _) => {}
        }
        true
    }
}
