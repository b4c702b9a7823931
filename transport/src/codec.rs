//! Values as bytes, and bytes as bounded, versioned frames. Only this module names bincode.
//!
//! A frame is the protocol version (2 bytes), the body's length (4 bytes), both little-endian, and
//! the body. The encoding carries no field names, so any change to a message needs a new version.

use bincode::config::standard;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

/// The version of everything that noderun puts on a wire.
pub const PROTOCOL_VERSION: u16 = 2;
/// The largest control message.
pub const MAX_MESSAGE_BYTES: usize = 4 << 20;
/// A message, and room for its envelope.
const MAX_FRAME_BYTES: usize = MAX_MESSAGE_BYTES + 256;
const HEADER_BYTES: usize = 6;

/// Bytes that are not what they should be.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The peer is another version of noderun.
    #[error(
        "the peer speaks protocol version {0}, this node version {PROTOCOL_VERSION}; use the same \
         release of noderun on every host and in the program"
    )]
    Version(u16),
    /// A frame passes [`MAX_MESSAGE_BYTES`].
    #[error("a message of {0} bytes passes the limit of {MAX_MESSAGE_BYTES}")]
    TooLong(usize),
    /// A value cannot be encoded, or bytes are not one value of the expected type.
    #[error("{0}")]
    Malformed(String),
    /// The stream ended or broke.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

/// Encodes a value, with no frame.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Result<Vec<u8>, Error> {
    bincode::serde::encode_to_vec(value, standard()).map_err(malformed)
}

/// Decodes exactly one value. What a false length in `bytes` can make it allocate is bounded by
/// their number.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    // bincode's limit is a constant, and counts decoded widths: up to 16 for each byte.
    match bytes.len() {
        ..0x1_0000 => decode_within::<T, { 16 << 16 }>(bytes),
        0x1_0000..0x80_0000 => decode_within::<T, { 16 << 23 }>(bytes),
        _ => decode_within::<T, { u32::MAX as usize }>(bytes),
    }
}

fn decode_within<T: DeserializeOwned, const LIMIT: usize>(bytes: &[u8]) -> Result<T, Error> {
    let config = standard().with_limit::<LIMIT>();
    match bincode::serde::decode_from_slice(bytes, config).map_err(malformed)? {
        (value, used) if used == bytes.len() => Ok(value),
        _ => Err(malformed("bytes are left over after the value")),
    }
}

/// Encodes a value as one frame.
pub fn frame<T: Serialize>(value: &T) -> Result<Vec<u8>, Error> {
    let body = encode(value)?;
    if body.len() > MAX_FRAME_BYTES {
        return Err(Error::TooLong(body.len()));
    }
    Ok([&PROTOCOL_VERSION.to_le_bytes()[..], &(body.len() as u32).to_le_bytes(), &body].concat())
}

/// Reads one frame. Not cancel-safe.
pub async fn read_frame<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> Result<T, Error> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header).await?;
    let [v0, v1, length @ ..] = header;
    let (version, length) = (u16::from_le_bytes([v0, v1]), u32::from_le_bytes(length) as usize);
    if version != PROTOCOL_VERSION {
        return Err(Error::Version(version));
    }
    if length > MAX_FRAME_BYTES {
        return Err(Error::TooLong(length));
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await?;
    decode(&body)
}

fn malformed(cause: impl ToString) -> Error {
    Error::Malformed(cause.to_string())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    type Sample = (u32, String, Vec<Option<u64>>);

    fn read(mut bytes: &[u8]) -> Result<Sample, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(read_frame(&mut bytes))
    }

    #[test]
    fn the_wire_format_holds_still() {
        let value: Sample = (300, "hi".into(), vec![None, Some(7)]);
        let golden = [2, 0, 10, 0, 0, 0, 251, 44, 1, 2, b'h', b'i', 2, 0, 1, 7];
        assert_eq!(frame(&value).unwrap(), golden);
        assert_eq!(read(&golden).unwrap(), value);
    }

    #[test]
    fn another_version_and_a_huge_length_are_refused_from_the_header() {
        assert!(matches!(read(&[9, 0, 1, 0, 0, 0]), Err(Error::Version(9))));
        assert!(matches!(read(&[2, 0, 255, 255, 255, 255]), Err(Error::TooLong(_))));
        assert!(matches!(frame(&vec![0u8; 2 * MAX_MESSAGE_BYTES]), Err(Error::TooLong(_))));
    }

    #[test]
    fn trailing_bytes_are_refused() {
        assert!(decode::<u8>(&[1, 2]).is_err());
    }

    #[test]
    fn a_claimed_length_allocates_nothing() {
        let exabytes = [253, 0, 0, 0, 0, 0, 0, 0, 64];
        assert!(decode::<String>(&exabytes).is_err());
        assert!(decode::<Vec<u64>>(&exabytes).is_err());
        assert!(decode::<bytes::Bytes>(&exabytes).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_frame_is_an_error_or_another_value(value: Sample, at: usize, flip in 1..=255u8) {
            let mut bytes = frame(&value).unwrap();
            prop_assert_eq!(&read(&bytes).unwrap(), &value);
            let at = at % bytes.len();
            bytes[at] ^= flip;
            prop_assert!(!read(&bytes).is_ok_and(|damaged| damaged == value));
        }
    }
}
