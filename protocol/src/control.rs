//! Serialisation of control data: everything but batches.
//!
//! This is the only module that names bincode, which is no longer maintained. The tests fix the
//! bytes, so another library can take its place.

use bincode::config;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Bytes do not hold the expected value.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct DecodeError(bincode::error::DecodeError);

/// Appends `value` to `out`.
pub fn encode(value: &impl Serialize, out: &mut impl bytes::BufMut) {
    let mut writer = bytes::BufMut::writer(out);
    bincode::serde::encode_into_std_write(value, &mut writer, config::standard())
        .expect("control types serialise, and the buffer grows");
}

/// Reads a value from the front of `bytes`, and says how many it took.
///
/// bincode allocates a declared length before it reads that much, so `LIMIT` bounds what a few
/// hostile bytes can cost.
pub fn decode<T: DeserializeOwned, const LIMIT: usize>(
    bytes: &[u8],
) -> Result<(T, usize), DecodeError> {
    bincode::serde::decode_from_slice(bytes, config::standard().with_limit::<LIMIT>())
        .map_err(DecodeError)
}
