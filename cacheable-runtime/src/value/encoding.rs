//! Values to bytes and back, within the limits of size and depth.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::decoder::{Decoder, WrittenFields};
use super::{Codec, Limit, MAX_DEPTH, MAX_VALUE_BYTES};
use crate::base::BoxError;

/// serde recurses with large frames. Up to this depth, it fits on any task's stack.
const SHALLOW_DEPTH: usize = 64;
/// Only the pages that are used take memory.
const LARGE_STACK_BYTES: usize = 64 << 20;
const PANICKED: &str = "the type's own code panicked";

/// How one entry's value is written. The numbers are stored in its header.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Encoding {
    MessagePack = 1,
    Json = 2,
    /// MessagePack in which types such as `IpAddr` take their text form.
    ReadableMessagePack = 3,
}

impl From<Codec> for Encoding {
    fn from(codec: Codec) -> Self {
        match codec {
            Codec::MessagePack => Self::MessagePack,
            Codec::Json => Self::Json,
        }
    }
}

impl Encoding {
    pub fn from_id(id: u8) -> Option<Self> {
        [Self::MessagePack, Self::Json, Self::ReadableMessagePack].into_iter().find(|encoding| *encoding as u8 == id)
    }

    pub fn is_human_readable(self) -> bool {
        self != Self::MessagePack
    }

    pub(super) fn encode<T: Serialize>(self, value: &T) -> Result<Vec<u8>, BoxError> {
        let mut out = Capped { bytes: Vec::with_capacity(256), is_full: false };
        let result: Result<(), BoxError> = match self {
            Self::MessagePack => rmp_serde::encode::write_named(&mut out, value).map_err(Into::into),
            Self::Json => serde_json::to_writer(&mut out, value).map_err(Into::into),
            Self::ReadableMessagePack => value
                .serialize(&mut rmp_serde::Serializer::new(&mut out).with_struct_map().with_human_readable())
                .map_err(Into::into),
        };
        if out.is_full { Err(Limit::Size.into()) } else { result.map(|()| out.bytes) }
    }

    pub(super) fn decode_with<T: DeserializeOwned>(self, bytes: &[u8], decoder: &Decoder<'_>) -> Result<T, BoxError> {
        if self != Self::Json {
            return decoder.decode(&mut rmp_serde::Deserializer::from_read_ref(bytes));
        }
        let mut json = serde_json::Deserializer::from_slice(bytes);
        json.disable_recursion_limit();
        let value = decoder.decode(&mut json)?;
        json.end()?;
        Ok(value)
    }

    /// Calls `decode` on this thread, and again on a large stack if the value turns out to be deep.
    pub(super) fn on_enough_stack<T: Send>(
        self,
        written: Option<&WrittenFields>,
        decode: &(dyn Fn(&Decoder<'_>) -> Result<T, BoxError> + Sync),
    ) -> Result<T, BoxError> {
        let attempt = |max_depth| loop {
            let decoder = Decoder::new(self.is_human_readable(), max_depth, written);
            // A type's own code can unwrap the error that interrupts it.
            let result = catch_panic(|| decode(&decoder));
            if !decoder.is_interrupted() {
                return result;
            }
        };
        match attempt(SHALLOW_DEPTH) {
            // An enum's variant is one level of a value, and up to two of its bytes.
            Err(error) if error.is::<Limit>() => run(MAX_DEPTH, || attempt(2 * MAX_DEPTH)),
            result => result,
        }
    }

    /// Decodes a value whose type is known here.
    pub fn decode<T: DeserializeOwned + Send>(self, bytes: &[u8]) -> Result<T, BoxError> {
        self.on_enough_stack(None, &|decoder| self.decode_with(bytes, decoder))
    }
}

/// Runs a type's own serde, `PartialEq` or `Debug` code on a stack that is large enough for a value of this depth.
pub(super) fn run<T: Send>(depth: usize, work: impl FnOnce() -> Result<T, BoxError> + Send) -> Result<T, BoxError> {
    if depth <= SHALLOW_DEPTH {
        return catch_panic(work);
    }
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(LARGE_STACK_BYTES).spawn_scoped(scope, work)?;
        thread.join().map_err(|_| PANICKED)?
    })
}

/// Makes a panic in a type's own code an error, since the program would not have run that code without the cache.
pub(super) fn catch_panic<T>(work: impl FnOnce() -> Result<T, BoxError>) -> Result<T, BoxError> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| PANICKED)?
}

/// Refuses bytes past the size limit, so that a huge value is not encoded to its end.
struct Capped {
    bytes: Vec<u8>,
    is_full: bool,
}

impl io::Write for Capped {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.bytes.len() + bytes.len() > MAX_VALUE_BYTES {
            self.is_full = true;
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
