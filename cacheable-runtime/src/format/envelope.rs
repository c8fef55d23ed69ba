//! Compressing and encrypting an entry's payload. The header says which was done, and `docs/internals/format.md` has the bytes.

use std::borrow::Cow;
use std::sync::Arc;

use super::Header;
#[cfg(feature = "encryption")]
use super::Keyring;
#[cfg(feature = "compression")]
use super::compression::{compress, decompress};
use crate::base::{BoxError, Error};
use crate::key::Key;

#[derive(Clone, Default)]
pub(crate) struct Envelope {
    #[cfg(feature = "compression")]
    pub compress_above: Option<usize>,
    #[cfg(feature = "encryption")]
    pub keyring: Option<Keyring>,
    /// The cache's, which is part of an entry's name.
    prefix: String,
}

#[cfg_attr(not(all(feature = "compression", feature = "encryption")), allow(unused_mut, unused_variables))]
impl Envelope {
    pub fn validate(&self) -> Result<(), Error> {
        #[cfg(feature = "encryption")]
        self.keyring.iter().try_for_each(Keyring::validate)?;
        Ok(())
    }

    pub fn if_used(mut self, prefix: String) -> Option<Arc<Self>> {
        let mut is_used = false;
        #[cfg(feature = "compression")]
        {
            is_used |= self.compress_above.is_some();
        }
        #[cfg(feature = "encryption")]
        {
            is_used |= self.keyring.is_some();
        }
        self.prefix = prefix;
        is_used.then(|| Arc::new(self))
    }

    /// The whole entry.
    pub fn seal(&self, key: &Key, mut header: Header, payload: &[u8]) -> Result<Vec<u8>, BoxError> {
        let mut payload = Cow::Borrowed(payload);
        #[cfg(feature = "compression")]
        if self.compress_above.is_some_and(|limit| payload.len() > limit)
            && let Some(smaller) = compress(&payload)
        {
            header.is_compressed = true;
            payload = smaller.into();
        }
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
            header.is_encrypted = true;
            payload = keyring.encrypt(&payload, &self.associated_data(key, &header))?.into();
        }
        Ok(header.encode(&payload))
    }

    /// The payload as the codec wrote it.
    #[inline]
    pub fn open<'a>(
        own: Option<&Self>,
        key: &Key,
        header: &Header,
        payload: &'a [u8],
    ) -> Result<Cow<'a, [u8]>, BoxError> {
        if own.is_none() && !header.is_compressed && !header.is_encrypted {
            return Ok(payload.into());
        }
        own.unwrap_or(&Self::default()).unseal(key, header, payload)
    }

    fn unseal<'a>(&self, key: &Key, header: &Header, payload: &'a [u8]) -> Result<Cow<'a, [u8]>, BoxError> {
        let payload = self.decrypt(key, header, payload)?;
        match header.is_compressed {
            false => Ok(payload),
            #[cfg(feature = "compression")]
            true => Ok(decompress(&payload)?.into()),
            #[cfg(not(feature = "compression"))]
            true => Err("it is compressed, which needs the `compression` feature".into()),
        }
    }

    fn decrypt<'a>(&self, key: &Key, header: &Header, payload: &'a [u8]) -> Result<Cow<'a, [u8]>, BoxError> {
        #[cfg(feature = "encryption")]
        if let Some(keyring) = &self.keyring {
            // Whoever can write to Redis could make up a plain entry.
            if !header.is_encrypted {
                return Err("it is not encrypted".into());
            }
            return Ok(keyring.decrypt(payload, &self.associated_data(key, header))?.into());
        }
        if header.is_encrypted {
            Err("it is encrypted, and there are no `encryption_keys`".into())
        } else {
            Ok(payload.into())
        }
    }

    /// Binds the payload to its name and its header. The times are left out, since the server writes them.
    #[cfg(feature = "encryption")]
    fn associated_data(&self, key: &Key, header: &Header) -> Vec<u8> {
        let name = format!("{}:{{{key}}}", self.prefix);
        Header { written_at: 0, expires_at: 0, ..header.clone() }.encode(name.as_bytes())
    }
}
