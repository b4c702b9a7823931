//! The calls that move any serde value.

use noderun_transport::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Group;
use super::call::{Call, Kind};
use super::movement::cut;
use crate::collectives::element::DType;
use crate::{Error, Result};

/// The largest encoded value that one rank may pass to a call.
pub const MAX_VALUE_BYTES: usize = 256 << 20;
/// Stands for the length of a value that could not be encoded.
const UNSENDABLE: u64 = u64::MAX;

impl Group {
    /// Every rank's value, in rank order.
    ///
    /// Values travel in a format without field names, so serde's `flatten`, `untagged`, `tag` and
    /// `skip_serializing_if` do not work. If any rank's value cannot be encoded or passes
    /// [`MAX_VALUE_BYTES`], all get an [`Error::Invalid`] and the group stays usable.
    ///
    /// ```
    /// let names = noderun::local(2, |node| node.world().all_gather_value(&format!("r{}", node.rank())))?;
    /// assert_eq!(names[0], ["r0", "r1"]);
    /// # Ok::<(), noderun::Error>(())
    /// ```
    #[track_caller]
    pub fn all_gather_value<V: Serialize + DeserializeOwned>(&self, value: &V) -> Result<Vec<V>> {
        self.collect_values(self.call(Kind::AllGatherValue), value, None)
    }

    /// As [`all_gather_value`](Self::all_gather_value), but only `root` gets the result.
    #[track_caller]
    pub fn gather_value<V: Serialize + DeserializeOwned>(
        &self,
        value: &V,
        root: usize,
    ) -> Result<Option<Vec<V>>> {
        let values =
            self.collect_values(self.call(Kind::GatherValue).with_root(root), value, Some(root))?;
        Ok((self.rank() == root).then_some(values))
    }

    /// Replaces every rank's value with that of `root`. The limits are those of
    /// [`all_gather_value`](Self::all_gather_value).
    #[track_caller]
    pub fn broadcast_value<V: Serialize + DeserializeOwned>(
        &self,
        value: &mut V,
        root: usize,
    ) -> Result<()> {
        let call = self.call(Kind::BroadcastValue).with_root(root);
        let own = if self.rank() == root { encode(value) } else { Ok(Vec::new()) };
        let (mut bytes, lengths) = self.agree_on_lengths(&call, own)?;
        bytes.resize(lengths[root], 0);
        self.broadcast_bytes(&call.on(DType::U8, &[bytes.len()]), &mut bytes, root)?;
        if self.rank() != root {
            *value = decode(&bytes, root)?;
        }
        Ok(())
    }

    fn collect_values<V: Serialize + DeserializeOwned>(
        &self,
        call: Call,
        value: &V,
        root: Option<usize>,
    ) -> Result<Vec<V>> {
        let (own, lengths) = self.agree_on_lengths(&call, encode(value))?;
        let all = self.collect_varied(call, &own, &lengths, root)?;
        if root.is_some_and(|root| root != self.rank()) {
            return Ok(Vec::new());
        }
        cut(&all, &lengths).enumerate().map(|(rank, bytes)| decode(bytes, rank)).collect()
    }

    fn agree_on_lengths(&self, call: &Call, own: Result<Vec<u8>>) -> Result<(Vec<u8>, Vec<usize>)> {
        let len = own.as_ref().map_or(UNSENDABLE, |bytes| bytes.len() as u64);
        let lengths = self.gather_words(call.clone(), [len])?;
        let own = own?;
        if let Some(rank) = lengths.iter().position(|&[len]| len > MAX_VALUE_BYTES as u64) {
            return Err(Error::invalid(format!(
                "the value of rank {rank} cannot be encoded, or passes the limit of 256 MiB"
            )));
        }
        Ok((own, lengths.into_iter().map(|[len]| len as usize).collect()))
    }
}

fn encode<V: Serialize>(value: &V) -> Result<Vec<u8>> {
    match codec::encode(value) {
        Ok(bytes) if bytes.len() <= MAX_VALUE_BYTES => Ok(bytes),
        Ok(bytes) => Err(Error::invalid(format!(
            "a value of {} bytes passes the limit of 256 MiB; send large data as an array",
            bytes.len()
        ))),
        Err(cause) => Err(Error::invalid(format!("this value cannot be encoded: {cause}"))),
    }
}

fn decode<V: DeserializeOwned>(bytes: &[u8], rank: usize) -> Result<V> {
    codec::decode(bytes).map_err(|cause| {
        Error::invalid(format!(
            "the value of rank {rank} is not a {}: {cause}. Every rank must pass the same type",
            std::any::type_name::<V>()
        ))
    })
}
