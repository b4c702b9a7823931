//! Whether two models can be paired: the same names, kinds, types and shapes.

use std::collections::BTreeMap;

use sha2::{Digest, Sha256};

use super::agreement::{fail_together, first_difference};
use super::{Fault, Tensors};
use crate::{Group, Result};

/// Stands for a layout, so that ranks that agree need not send theirs.
pub(super) type LayoutDigest = [u8; 32];

impl Tensors {
    fn layout(&self) -> BTreeMap<String, String> {
        self.iter().map(|(name, tensor)| (name.to_owned(), format!("{tensor:?}"))).collect()
    }

    pub(super) fn layout_digest(&self) -> LayoutDigest {
        Sha256::digest(format!("{self:?}")).into()
    }

    /// Requires the layout of `other`. `places` says where each of the two is from, as in
    /// `on rank 2`.
    pub(super) fn pair_with(
        &self,
        other: &Self,
        places: impl FnOnce() -> [String; 2],
    ) -> Result<(), Fault> {
        let outlines = |tensors| {
            Self::iter(tensors)
                .map(|(name, tensor)| (name, tensor.kind, tensor.values.dtype(), &tensor.shape))
        };
        if outlines(self).eq(outlines(other)) {
            return Ok(());
        }
        compare(&self.layout(), &other.layout(), places())
    }

    /// Requires one layout on all ranks, given every rank's digest.
    #[track_caller]
    pub(super) fn pair_across(&self, group: &Group, digests: &[LayoutDigest]) -> Result<()> {
        let Some(odd) = digests.iter().position(|digest| *digest != digests[0]) else {
            return Ok(());
        };
        let layouts = group.all_gather_value(&self.layout())?;
        let places = [odd, 0].map(|rank| format!("on rank {}", group.members()[rank]));
        compare(&layouts[odd], &layouts[0], places).map_err(|fault| fail_together(group, fault))
    }
}

fn compare(
    one: &BTreeMap<String, String>,
    other: &BTreeMap<String, String>,
    [here, there]: [String; 2],
) -> Result<(), Fault> {
    first_difference(one, other).map_or(Ok(()), |(name, ours, theirs)| {
        let problem = format!("is {ours} {here} but {theirs} {there}; use one model throughout");
        Err(Fault::tensor(name, problem))
    })
}
