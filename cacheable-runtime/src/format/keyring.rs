//! XChaCha20-Poly1305 under numbered keys. Its nonce is long enough to be random, so processes need not agree on one.

use chacha20poly1305::aead::{Aead, Generate, KeyInit, Payload};
use chacha20poly1305::{XChaCha20Poly1305, XNonce};

use crate::base::{BoxError, Error};

const DAMAGED: &str = "it was changed, moved from another key, or encrypted with another key of the same id";

/// The first key encrypts.
#[derive(Clone)]
pub(crate) struct Keyring(Vec<(u32, XChaCha20Poly1305)>);

impl Keyring {
    pub fn new(keys: impl IntoIterator<Item = (u32, [u8; 32])>) -> Self {
        Self(keys.into_iter().map(|(id, key)| (id, XChaCha20Poly1305::new(&key.into()))).collect())
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        let mut ids: Vec<u32> = self.0.iter().map(|(id, _)| *id).collect();
        ids.sort_unstable();
        match ids.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => Err(Error::setting("encryption_keys", format_args!("two have the id {}", pair[0]))),
            None if ids.is_empty() => Err(Error::setting("encryption_keys", "needs a key")),
            None => Ok(()),
        }
    }

    /// The key's id, the nonce and the ciphertext.
    pub(super) fn encrypt(&self, plain: &[u8], associated: &[u8]) -> Result<Vec<u8>, BoxError> {
        let (id, cipher) = self.0.first().ok_or("there is no encryption key")?;
        let nonce = XNonce::try_generate().map_err(|error| format!("the system gave no random bytes: {error}"))?;
        let sealed = cipher.encrypt(&nonce, Payload { msg: plain, aad: associated }).map_err(|_| "it is too long")?;
        Ok([&id.to_be_bytes()[..], &nonce, &sealed].concat())
    }

    pub(super) fn decrypt(&self, bytes: &[u8], associated: &[u8]) -> Result<Vec<u8>, BoxError> {
        let (id, rest) = bytes.split_first_chunk().ok_or(DAMAGED)?;
        let (nonce, sealed) = rest.split_first_chunk::<24>().ok_or(DAMAGED)?;
        let id = u32::from_be_bytes(*id);
        let (_, cipher) = self
            .0
            .iter()
            .find(|(known, _)| *known == id)
            .ok_or_else(|| format!("no encryption key has its id, {id}"))?;
        Ok(cipher.decrypt(&(*nonce).into(), Payload { msg: sealed, aad: associated }).map_err(|_| DAMAGED)?)
    }
}
