//! Tells from a kernel's name whether it computes or communicates. No trace says so.

use std::collections::HashMap;

/// Names beyond this many are looked up each time.
const MAX_REMEMBERED: usize = 4096;

/// Parts of names, in lower case and without underscores.
const COMMUNICATION: &str = "nccl rccl msccl oneccl nvshmem rocshmem deepep:: internode:: \
    internodell:: intranode:: epdispatch epcombine userbuffers crossdevicereduce allreduce \
    allgather alltoall reducescatter";
const COMPUTE: &str = "gemm gemv matmul mma cijk nvjet cutlass cublas cudnn miopen triton fusion \
    fused at::native cub:: thrust:: rocprim conv grad attention attn flash fmha softmax norm \
    elementwise reduce embedding adam multitensor transpose permute sort topk scan gather scatter \
    index copy cast quant gelu silu relu glu rope rotary dropout entropy loss pool fft";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Compute,
    Communication,
    /// Counted as compute, with a warning if there is much of it.
    Unknown,
}

/// Remembers the kinds, since a trace repeats a few hundred names millions of times.
#[derive(Default)]
pub struct Kinds(HashMap<Box<str>, Kind>);

impl Kinds {
    pub fn of(&mut self, name: &str) -> Kind {
        // A template's arguments may mention anything.
        let name = name.split('<').next().unwrap_or(name);
        if let Some(&kind) = self.0.get(name) {
            return kind;
        }
        let plain = name.to_ascii_lowercase().replace('_', "");
        let has_any = |words: &str| words.split(' ').any(|word| plain.contains(word));
        // DeepEP works out where tokens will go in a kernel that sends nothing.
        let kind = match (plain.contains("getdispatchlayout"), has_any(COMMUNICATION)) {
            (false, true) => Kind::Communication,
            (false, false) if !has_any(COMPUTE) => Kind::Unknown,
            _ => Kind::Compute,
        };
        if self.0.len() < MAX_REMEMBERED {
            self.0.insert(name.into(), kind);
        }
        kind
    }
}

/// Whether a call of this kind ends on no rank before it has begun on all.
pub fn synchronizes(kind: &str) -> bool {
    let kind = kind.to_ascii_lowercase().replace(['_', '-'], "");
    let collectives = ["allreduce", "allgather", "alltoall", "reducescatter", "barrier", "psum"];
    collectives.iter().any(|collective| kind.contains(collective))
        || matches!(&*kind, "sum" | "mean" | "weightedmean")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gives_the_kind() {
        for (name, kind) in [
            (
                "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
                Kind::Communication,
            ),
            ("void deep_ep::internode_ll::combine<7168, 9>(void*)", Kind::Communication),
            ("void dpsk::ep::internode::dispatch<8>(int4*)", Kind::Communication),
            ("void vllm::cross_device_reduce_1stage<half, 8>()", Kind::Communication),
            ("void deep_ep::layout::get_dispatch_layout<256, 32, 8>()", Kind::Compute),
            ("void at::native::reduce_kernel<512, AllReduceOp>()", Kind::Compute),
            ("void acme::shuttle<gemm>()", Kind::Unknown),
        ] {
            assert_eq!(Kinds::default().of(name), kind, "{name}");
        }
    }
}
